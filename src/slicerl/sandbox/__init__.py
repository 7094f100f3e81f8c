"""Sandboxes, in which an episode runs what the model wrote.

`opening.py` starts one, under bubblewrap or in a container. Its first process is `supervisor.py`,
and `box.py` is the episode's handle on it. Nothing that comes out of a sandbox is trusted.
"""
