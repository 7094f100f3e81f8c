"""Marks a grader that is sent to each grader process only once."""

import functools


class Resident(functools.partial[object]):
    """A function that is sent to each grader process once, and keeps its state there."""

    def load_before_call(self) -> None:
        if hasattr(self.func, "load_before_call"):
            self.func.load_before_call()
