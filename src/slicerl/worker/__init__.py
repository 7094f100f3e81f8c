"""What the learner and the rollout workers have in common, which is why neither package has it."""
