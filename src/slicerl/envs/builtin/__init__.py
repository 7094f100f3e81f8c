"""The tasks that `env.type` names."""
