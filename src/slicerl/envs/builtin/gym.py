"""Any task of the reasoning-gym package, scored by its own scorer."""

from dataclasses import dataclass
from typing import Any

from slicerl.envs.protocol import Policy
from slicerl.errors import InputError
from slicerl.types import Problem, Split

_COUNTS = {"eval": 100, "train": 2000}
_INSTRUCTION = "Give your final answer between <answer> and </answer>."


def _gym() -> Any:
    try:
        import reasoning_gym
    except ImportError as error:
        remedy = (
            "Install the gym extra: `uv run --extra gym slicerl ...`, or `pip install '.[gym]'`."
        )
        raise InputError(
            "env.type reasoning_gym needs the reasoning-gym package.", remedy
        ) from error
    return reasoning_gym


@dataclass(frozen=True)
class ReasoningGym:
    """The answer is what the reply's last <answer> tag holds, or else the whole reply."""

    task: str | None = None
    task_args: dict[str, Any] | None = None
    system_prompt: str | None = _INSTRUCTION

    def problems(self, split: Split) -> list[Problem]:
        """A question that comes up twice is kept once, so no evaluation problem is also trained on."""
        entries = list(
            {entry["question"]: entry for entry in self._tasks(sum(_COUNTS.values()))}.values()
        )
        held_out = min(_COUNTS["eval"], len(entries) // 5)
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        return [
            Problem(
                f"{self.task}-{number}",
                [*system, {"role": "user", "content": entry["question"]}],
                entry,
            )
            for number, entry in enumerate(entries)
            if (number < held_out) == (split == "eval")
        ]

    async def play(self, problem: Problem, policy: Policy) -> float:
        return await policy.run(self._score, await policy.reply(problem.messages), problem.answer)

    def _score(self, reply: str, entry: dict[str, Any]) -> float:
        tagged = _gym().utils.extract_answer(reply)
        return self._tasks(1).score_answer(reply.strip() if tagged is None else tagged, entry)

    def _tasks(self, size: int) -> Any:
        gym = _gym()
        if self.task not in gym.factory.DATASETS:
            raise InputError(
                f"env.task is {self.task!r}.",
                f"Use one of {', '.join(sorted(gym.factory.DATASETS))}.",
            )
        try:
            return gym.create_dataset(
                self.task, **({"seed": 0, "size": size} | (self.task_args or {}))
            )
        except (TypeError, ValueError, AssertionError) as error:
            cause = f"env.task_args do not suit {self.task}: {error}."
            raise InputError(cause, "See the task's config class in reasoning-gym.") from error
