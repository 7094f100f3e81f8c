"""A fault in the user's code is no loss: it ends the run at once, and is not tried again."""

import subprocess
import sys

from tests import tiny

SCRIPT = """
import sys, types
import slicerl

class Task:
    def problems(self, split):
        return [slicerl.Problem(str(n), [dict(role="user", content=str(n))]) for n in range(8) if split == "train"]

    async def play(self, problem, policy):
        raise KeyError("no such tool")

config = dict(run_dir="run", model=dict(name="model"), sampling=dict(max_prompt_tokens=16, max_new_tokens=8))

def attempt(env):
    try:
        slicerl.train(config, env)
    except (slicerl.InputError, slicerl.RunError) as error:
        print(type(error).__name__, error)

attempt(Task())

# A module that only this process has.
module = sys.modules["only_here"] = types.ModuleType("only_here")
module.Task, Task.__module__ = Task, "only_here"
attempt(Task())
"""


def test_an_environment_that_raises_or_cannot_be_imported_ends_the_run(tmp_path):
    tiny.make_model(tmp_path / "model")
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    raised, unloadable = done.stdout.split("InputError ")
    assert "RunError An error in rollout-0 ended the run." in raised
    assert 'script.py", line 10, in play' in raised and "KeyError: 'no such tool'" in raised
    assert (
        "cannot be loaded by rollout-0: ModuleNotFoundError: No module named 'only_here'"
        in unloadable
    )
    assert "Warning" not in done.stderr
