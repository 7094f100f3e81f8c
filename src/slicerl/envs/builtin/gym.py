"""Any task of the reasoning-gym package, scored by its own scorer."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

from slicerl.chat.thinking import after_thinking
from slicerl.envs.data.prompts import conversation
from slicerl.envs.protocol import Policy
from slicerl.errors import InputError
from slicerl.types import Problem, Split

_COUNTS = {"eval": 100, "train": 2000}
_INSTRUCTION = "Give your final answer between <answer> and </answer>."


def _gym() -> ModuleType:
    try:
        import reasoning_gym
    except ImportError as error:
        raise InputError(
            "env.type reasoning_gym needs the reasoning-gym package.",
            "Install the gym extra: `uv run --extra gym slicerl ...`, or `pip install '.[gym]'`.",
        ) from error
    return reasoning_gym


@dataclass(frozen=True)
class ReasoningGym:
    """The answer is what the reply's last <answer> tag holds, or else the whole reply."""

    task: str | None = None
    task_args: dict[str, object] | None = None
    system_prompt: str | None = _INSTRUCTION

    def problems(self, split: Split) -> list[Problem]:
        """A question that comes up twice is kept once, so none is both held out and trained on."""
        generated = self._tasks(sum(_COUNTS.values()))
        by_question = {entry["question"]: entry for entry in generated}
        problems = []
        for number, (question, entry) in enumerate(by_question.items()):
            messages = conversation(question, self.system_prompt)
            problems.append(Problem(f"{self.task}-{number}", messages, entry))
        held_out = min(_COUNTS["eval"], len(problems) // 5)
        return problems[:held_out] if split == "eval" else problems[held_out:]

    async def play(self, problem: Problem, policy: Policy) -> float:
        reply = await policy.reply(problem.messages)
        return await policy.run(self._score, after_thinking(reply), problem.answer)

    def _score(self, reply: str, entry: dict[str, object]) -> float:
        tagged = _gym().utils.extract_answer(reply)
        answer = reply.strip() if tagged is None else tagged
        return self._tasks(1).score_answer(answer, entry)

    def _tasks(self, size: int) -> Any:
        gym = _gym()
        if self.task not in gym.factory.DATASETS:
            known = ", ".join(sorted(gym.factory.DATASETS))
            raise InputError(f"env.task is {self.task!r}.", f"Use one of {known}.")
        try:
            arguments = {"seed": 0, "size": size} | (self.task_args or {})
            return gym.create_dataset(self.task, **arguments)
        except (TypeError, ValueError, AssertionError) as error:
            cause = f"env.task_args do not suit {self.task}: {error}."
            raise InputError(cause, "See the task's config class in reasoning-gym.") from error
