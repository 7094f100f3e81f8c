"""The failures that have an exit status of their own."""

from collections.abc import Iterable


class InputError(Exception):
    """The user's input is wrong. Exit status 2, no traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n  Fix: {self.remedy}"

    def parts(self) -> list["InputError"]:
        return [self]


class InputErrors(InputError):
    """Several mistakes, reported together so that one round of edits fixes them all."""

    def __init__(self, errors: list[InputError]) -> None:
        super().__init__(f"There are {len(errors)} problems.", "Fix each of them.")
        self.args = (errors,)
        self.errors = errors

    def __str__(self) -> str:
        numbered = [f"{number}. {error}" for number, error in enumerate(self.errors, 1)]
        return "\n".join([self.cause, *numbered])

    def parts(self) -> list[InputError]:
        return self.errors


def raise_all(errors: Iterable[InputError]) -> None:
    """Raises whatever `errors` holds as one error, and returns if it is empty."""
    parts = []
    for error in errors:
        parts += error.parts()
    if parts:
        raise parts[0] if len(parts) == 1 else InputErrors(parts)


class AlarmError(Exception):
    """A health alarm stopped the run. Exit status 3."""


class RunError(Exception):
    """The run ended early, and the message says why. Exit status 1, no traceback."""


class LostError(RunError):
    """A process or machine died, froze or was taken away, so another try is worth it."""


class StaleWeightsError(Exception):
    """Published weights cannot be fetched, since the learner host that held them is gone."""


class LimitError(Exception):
    """An episode has no turn or token left. Left uncaught, it gives a reward of 0."""


class GradingError(Exception):
    """A grader or tool raised, ran out of time or crashed its process."""
