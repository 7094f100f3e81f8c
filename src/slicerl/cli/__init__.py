"""The command line."""

from slicerl.cli.commands import run, settings_help, with_exit_status

__all__ = ["run", "settings_help", "with_exit_status"]
