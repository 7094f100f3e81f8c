"""The only code that imports Ray."""

import os

# Read on Ray's import. Under `uv run`, Ray would otherwise build a new environment for workers.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
