"""The errors that slicerl raises. Their messages hold no secrets."""

from collections.abc import Iterable

from slicerl.redaction import without_secrets


class InputError(Exception):
    """The user's input is wrong. It has a cause and a remedy. Exit status 2, no traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause = without_secrets(cause)
        self.remedy = without_secrets(remedy)
        super().__init__(self.cause, self.remedy)

    def __str__(self) -> str:
        return f"{self.cause}\n  Fix: {self.remedy}"

    def parts(self) -> list["InputError"]:
        """Returns the single mistakes that this error reports."""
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


class DamageError(InputError):
    """A stored file is not as it was written."""


def raise_all(errors: Iterable[InputError]) -> None:
    """Raises all of `errors` as one error, or returns if there are none."""
    parts = []
    for error in errors:
        parts += error.parts()
    if parts:
        raise parts[0] if len(parts) == 1 else InputErrors(parts)


class AlarmError(Exception):
    """A health alarm stopped the run. Exit status 3."""


class RunError(Exception):
    """The run ended early, and the message says why. Exit status 1, no traceback."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class LostError(RunError):
    """A process or machine died, froze or was preempted, so trying again may succeed."""


class LearnerLostError(RunError):
    """A `Trainer`'s learner was lost, and with it all since the checkpoint after `step` steps."""

    def __init__(self, cause: str, step: int) -> None:
        super().__init__(cause, step)
        self.step = step

    def __str__(self) -> str:
        return without_secrets(
            f"The learner was lost: {self.args[0]}. Go on from step {self.step}, with this trainer "
            "or with one that you open on the same run_dir."
        )


class StaleWeightsError(Exception):
    """Published weights cannot be fetched, since the learner host that held them is gone."""


class LimitError(Exception):
    """An episode has run out of turns or tokens. If uncaught, its reward is `env.limit_reward`."""


class GradingError(Exception):
    """A grader or tool raised, ran out of time or crashed its process."""
