"""The experiment of test_pod.py. It goes on only while there are two rollout workers."""

import asyncio
import os
from pathlib import Path

import psutil

import slicerl
from benchmarks.faults_experiment import Letters, make_config


class TwoWorkers(Letters):
    def __setstate__(self, state):
        vars(self).update(state)
        if "TPU_NAME" in os.environ:
            (self.signals / f"worker-{os.environ['TPU_NAME']}-{os.getpid()}").touch()

    async def play(self, problem, policy):
        if "TPU_NAME" not in os.environ:  # The check's episode.
            return await super().play(problem, policy)
        (self.signals / f"player-{os.environ['TPU_NAME']}").touch()
        # Under env.max_open_episodes, the first worker meanwhile leaves tickets to the second.
        while len(list(self.signals.glob("player-*"))) < 2 or self._live_workers() < 2:
            await asyncio.sleep(0.2)
        reward = await super().play(problem, policy)
        secrets = os.environ.get("HF_TOKEN", "") + os.environ.get("WANDB_API_KEY", "")
        return slicerl.Score(reward, {f"on {os.environ['TPU_NAME']}": 1, "secrets": len(secrets)})

    def _live_workers(self):
        """Counts slices, since several processes of one worker unpickle the environment."""
        marks = [file.name.split("-") for file in self.signals.glob("worker-*")]
        return len({name for _, name, pid in marks if psutil.pid_exists(int(pid))})


if __name__ == "__main__":
    signals = Path(os.environ["FAULT_SIGNALS"])
    slicerl.main(make_config(signals), TwoWorkers(signals))
