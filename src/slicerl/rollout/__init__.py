"""A rollout worker's controller, its episodes and its pool of graders."""
