"""The process that the user starts: it loads an experiment, launches it, and exports it."""
