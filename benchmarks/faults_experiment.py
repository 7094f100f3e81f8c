"""The experiment that faults.py runs. It holds a host in a save, read-back or transfer."""

import asyncio
import contextlib
import importlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import slicerl

HOLD_SECONDS = 1.5
PROBLEMS = 50
TRAPS = {
    "save": "checkpoints.tensors.to_folder",
    "read-back": "checkpoints.tensors.check_files",
    "upload": "weights.published.to_store",
    "fetch": "weights.published.from_store",
}
"""For each moment, the function of `slicerl` after which a host is held."""


@dataclass
class Letters:
    """A task that rewards the letter "z". It is slow while the file `slow` exists."""

    signals: Path

    def problems(self, split: str) -> list[slicerl.Problem]:
        numbers = map(str, range(PROBLEMS if split == "train" else 0))
        return [slicerl.Problem(n, [{"role": "user", "content": n}]) for n in numbers]

    async def play(self, problem: slicerl.Problem, policy: slicerl.Policy) -> float:
        reply = await policy.reply(problem.messages)
        if (self.signals / "slow").exists():
            await asyncio.sleep(2)
        return reply.count("z") / 8


@dataclass
class Centred:
    """An advantage function that also installs the fault hooks on each host that unpickles it."""

    signals: Path

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        return rewards - rewards.mean()

    def __setstate__(self, state: dict[str, Path]) -> None:
        self.signals = state["signals"]
        for moment, function in TRAPS.items():
            self._trap(moment, function)

    def _trap(self, moment: str, dotted: str) -> None:
        module_name, function = dotted.rsplit(".", 1)
        module = importlib.import_module(f"slicerl.{module_name}")
        real = getattr(module, function)

        def held(*args: object, **options: object) -> object:
            result = real(*args, **options)
            # Files are written but not committed, or chunks are stored but not fetched.
            with contextlib.suppress(FileNotFoundError):
                (self.signals / f"await-{moment}").rename(self.signals / f"reached-{os.getpid()}")
                time.sleep(HOLD_SECONDS)
            return result

        setattr(module, function, held)


def make_config(signals: Path) -> slicerl.Config:
    return slicerl.Config(
        checkpoint_every=3,
        sampling=slicerl.SamplingConfig(
            prompts_per_step=2,
            group_size=8,
            max_prompt_tokens=16,
            max_new_tokens=8,
            ignore_eos=True,
            slots=16,
        ),
        learner=slicerl.LearnerConfig(
            learning_rate=1e-3, microbatch_tokens=128, advantages=Centred(signals)
        ),
        cluster=slicerl.ClusterConfig(mode="attach", platform="cpu"),
    )


if __name__ == "__main__":
    signals = Path(os.environ["FAULT_SIGNALS"])
    slicerl.main(make_config(signals), Letters(signals))
