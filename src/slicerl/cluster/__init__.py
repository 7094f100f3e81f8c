"""Runs the controllers and engines on Ray. No other package imports Ray.

connection     Starts a private Ray on this host, or attaches to a cluster.
supervisor     Keeps every worker running, and restarts those that are lost.
slices         Reserves whole TPU slices, and asks the autoscaler for missing ones.
inventory      Works out a cluster's slices from its nodes.
infra          Writes the YAML of a cluster for an experiment's slices.
gang           Sends one call to all hosts of a worker, and notices when they fail or hang.
host           The actor that owns one host's devices, and holds an engine.
colocated      The engines that share one host's devices. Debug mode uses it too.
selftest       Runs `slicerl selftest` on slices.
bench          One host's part of that. It needs no Ray.
rollout_actor  The actor that holds a rollout worker's controller.
buffer         The replay buffer's actor, and its clients.
object_store   Carries published weights from host to host.
handshake      What the driver sends each new process before anything else.
calls          Turns Ray's errors into this project's.
watchdog       Finds frozen processes.
ray_compat     Every use of Ray's private modules.
"""

import os

# Ray reads this on import. Under `uv run`, it would otherwise build a new environment for workers.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
