"""What the learner and the rollout workers have in common."""
