"""The process that the user starts. It loads an experiment, and trains, evaluates or serves it."""
