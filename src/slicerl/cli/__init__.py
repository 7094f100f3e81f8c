"""The command line."""

from slicerl.cli.commands import run, run_script, with_exit_status

__all__ = ["run", "run_script", "with_exit_status"]
