"""`env.type: code`. `task.py` runs on the worker, and `judge.py` in the sandbox."""
