# /// script
# requires-python = ">=3.12"
# ///
"""Pins Levanter to a commit of your own, or returns to the release. See README.md here."""

import argparse
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYPROJECT = ROOT / "pyproject.toml"
CLONE = ROOT / "submodules" / "levanter"
LEVANTER = "marin-levanter"

_BEGIN = (
    "# Written by submodules/pin.py, and removed by its --release. "
    "It works only where the clone is.\n"
)
_END = "# End of the pin.\n"


class PinError(Exception):
    """A cause and a remedy."""


def pin(source: str, ref: str) -> None:
    if Path(source).is_dir():
        source = _run(
            "git",
            "-C",
            source,
            "rev-parse",
            "--show-toplevel",
            fix="Give a git checkout or a git URL.",
        )
        if _has_edits(source):
            print(f"{source} has uncommitted edits, which the pin leaves out.", file=sys.stderr)
    if not (CLONE / ".git").exists():
        _run("git", "init", "--quiet", str(CLONE))
    if _has_edits(str(CLONE)):
        raise PinError(f"{CLONE} has uncommitted edits.", "Commit or discard them first.")
    _git(
        "fetch",
        "--",
        source,
        ref,
        fix="Check the source. REF is a branch, a tag or a whole commit hash.",
    )
    folders = _packages("FETCH_HEAD")
    if LEVANTER not in folders:
        cause = (
            f"{source} has no package named {LEVANTER} at {ref}, neither at its top nor under lib/."
        )
        raise PinError(
            cause, "Use a commit of the marin repository, or a fork of its lib/levanter."
        )

    released = _without_pin()
    needed = {
        re.split(r"[^\w.-]", line)[0] for line in tomllib.loads(released)["project"]["dependencies"]
    }
    # Haliax lives in the same repository, and must come from the same commit.
    sources = "".join(
        f'[tool.uv.sources.{name}]\npath = "{folder.relative_to(ROOT).as_posix()}"\n'
        "editable = true\n"
        for name, folder in folders.items()
        if name in needed
    )
    before, commit_before = (
        PYPROJECT.read_text(),
        _git("rev-list", "--max-count=1", "--ignore-missing", "HEAD"),
    )
    _git("checkout", "--detach", "FETCH_HEAD")
    try:
        PYPROJECT.write_text(f"{released}\n{_BEGIN}{sources}{_END}")
        _install()
    except BaseException:
        PYPROJECT.write_text(before)
        if commit_before:
            _git("checkout", "--detach", commit_before)
        raise
    print(
        f"Levanter is now commit {_git('rev-parse', '--short', 'HEAD')} of {source}, "
        f"in {folders[LEVANTER]}."
    )


def release() -> None:
    PYPROJECT.write_text(_without_pin())
    _install()
    print(
        "Levanter is now the release."
        + (f" {CLONE} is kept, and no longer used." if CLONE.exists() else "")
    )


def _packages(commit: str) -> dict[str, Path]:
    """Where each package of a commit lies: at the top, or under lib/ as in the marin repository."""
    found = {}
    for file in _git("ls-tree", "-r", "--name-only", commit).splitlines():
        if re.fullmatch(r"(lib/[\w-]+/)?pyproject\.toml", file):
            name = tomllib.loads(_git("show", f"{commit}:{file}")).get("project", {}).get("name")
            found[name] = (CLONE / file).parent
    return found


def _without_pin() -> str:
    return re.sub(
        f"\n?{re.escape(_BEGIN)}.*?{re.escape(_END)}", "", PYPROJECT.read_text(), flags=re.DOTALL
    )


def _install() -> None:
    """Any `uv run` brings the environment up to date, and leaves what else is in it alone."""
    uv = os.environ.get("UV", "uv")
    fix = "Resolve what uv reports, then run this again."
    _run(uv, "--directory", str(ROOT), "run", "python", "-c", "", fix=fix)


def _has_edits(checkout: str) -> bool:
    return bool(_run("git", "-C", checkout, "status", "--porcelain", "--untracked-files=no"))


def _git(*words: str, fix: str = "Resolve what git reports.") -> str:
    return _run("git", "-C", str(CLONE), *words, fix=fix)


def _run(*command: str, fix: str = "Resolve what git reports.") -> str:
    # This script has an environment of its own, which uv would warn about.
    variables = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    try:
        return subprocess.run(
            command, env=variables, capture_output=True, text=True, check=True
        ).stdout.strip()
    except FileNotFoundError as error:
        raise PinError(f"{command[0]} is not installed.", "Install it.") from error
    except subprocess.CalledProcessError as error:
        raise PinError(error.stderr.strip(), fix) from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("source", nargs="?", metavar="SOURCE", help="a git checkout or a git URL")
    choice.add_argument(
        "--release", action="store_true", help="return to the version in pyproject.toml"
    )
    parser.add_argument(
        "ref", nargs="?", default="HEAD", metavar="REF", help="a branch, tag or whole commit hash"
    )
    arguments = parser.parse_args()
    try:
        release() if arguments.release else pin(arguments.source, arguments.ref)
    except PinError as error:
        parser.exit(2, "pin.py: {}\n  Fix: {}\n".format(*error.args))
