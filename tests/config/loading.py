"""Loads settings the way the command line does."""

from slicerl.cli import commands
from slicerl.config import settings


def load(path, *flags):
    """Returns the config that `slicerl train [PATH] FLAGS` would run."""
    words = [str(path), *flags] if path else list(flags)
    given = commands.train.make_context("train", words).params["flags"]
    return settings.build(given.experiment().values)
