# /// script
# requires-python = ">=3.12"
# ///
"""Pins Levanter to a commit of your own, or returns to the release. See README.md here.

A pin has two parts. Lines in pyproject.toml make uv install the clone. Links at the top of the
project put the clone's code into what `ray job submit --working-dir .` ships.
"""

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
MODULES = {LEVANTER: "levanter", "marin-haliax": "haliax"}
"""The packages that are pinned. Haliax shares Levanter's repository, and must match its commit."""

_BEGIN = (
    "# Written by submodules/pin.py, and removed by its --release. "
    "It works only where the clone is.\n"
)
_END = "# End of the pin.\n"
_SEE_GIT = "Resolve what git reports."


class PinError(Exception):
    """A failure, whose arguments are its cause and its remedy."""


def pin(source: str, ref: str) -> None:
    """Checks out `ref` of `source` and installs it. If that fails, the earlier state returns."""
    for link in (ROOT / module for module in MODULES.values()):
        if link.exists() and not link.is_symlink():
            raise PinError(f"{link} exists, and the pin needs that name for a link.", "Move it.")
    source = _fetch(source, ref)
    folders = _package_folders("FETCH_HEAD")
    if LEVANTER not in folders:
        raise PinError(
            f"{source} has no package named {LEVANTER} at {ref}, at its top or under lib/.",
            "Use a commit of the marin repository, or a fork of its lib/levanter.",
        )
    sources = "".join(
        f'[tool.uv.sources.{name}]\npath = "{folder.relative_to(ROOT).as_posix()}"\n'
        "editable = true\n"
        for name, folder in folders.items()
    )

    pyproject_before = PYPROJECT.read_text()
    commit_before = _git("rev-list", "--max-count=1", "--ignore-missing", "HEAD")
    _git("checkout", "--detach", "FETCH_HEAD")
    try:
        modules = [_module_folder(folder, MODULES[name]) for name, folder in folders.items()]
        PYPROJECT.write_text(f"{_without_pin()}\n{_BEGIN}{sources}{_END}")
        _install()
    except BaseException:
        PYPROJECT.write_text(pyproject_before)
        if commit_before:
            _git("checkout", "--detach", commit_before)
        raise
    _set_links(modules)
    commit = _git("rev-parse", "--short", "HEAD")
    print(f"Levanter is now commit {commit} of {source}, in {folders[LEVANTER]}.")


def release() -> None:
    """Removes the pin, and installs the release again."""
    PYPROJECT.write_text(_without_pin())
    _set_links([])
    _install()
    kept = f" {CLONE} is kept, and no longer used." if CLONE.exists() else ""
    print(f"Levanter is now the release.{kept}")


def _fetch(source: str, ref: str) -> str:
    """Fetches `ref` into the clone as FETCH_HEAD, and returns the repository that it came from."""
    if Path(source).is_dir():
        remedy = "Give a git checkout or a git URL."
        source = _run("git", "-C", source, "rev-parse", "--show-toplevel", fix=remedy)
        if _has_edits(source):
            print(f"{source} has uncommitted edits, which the pin leaves out.", file=sys.stderr)
    if not (CLONE / ".git").exists():
        _run("git", "init", "--quiet", str(CLONE))
    if _has_edits(str(CLONE)):
        raise PinError(f"{CLONE} has uncommitted edits.", "Commit or discard them first.")
    remedy = "Check the source. REF is a branch, a tag or a whole commit hash."
    _git("fetch", "--", source, ref, fix=remedy)
    return source


def _package_folders(commit: str) -> dict[str, Path]:
    """Finds the packages to pin: at the top of a commit, or under lib/ as in marin's repository."""
    found = {}
    for file in _git("ls-tree", "-r", "--name-only", commit).splitlines():
        if re.fullmatch(r"(lib/[\w-]+/)?pyproject\.toml", file):
            name = tomllib.loads(_git("show", f"{commit}:{file}")).get("project", {}).get("name")
            if name in MODULES:
                found[name] = (CLONE / file).parent
    return found


def _module_folder(package: Path, module: str) -> Path:
    for folder in package / "src" / module, package / module:
        if folder.is_dir():
            return folder
    raise PinError(f"{package} has neither src/{module} nor {module}.", "Use another commit.")


def _set_links(modules: list[Path]) -> None:
    """Links these modules, and no others, from the top of the project.

    Ray follows the links when it packs a working directory, and puts that first on the path of
    every process of the job. It skips what .gitignore names, so git is told elsewhere to skip them.
    """
    for link in (ROOT / module for module in MODULES.values()):
        if link.is_symlink():
            link.unlink()
    for folder in modules:
        (ROOT / folder.name).symlink_to(folder.relative_to(ROOT))
    if (ROOT / ".git").exists():
        exclude = ROOT / _run("git", "-C", str(ROOT), "rev-parse", "--git-path", "info/exclude")
        ours = [f"/{module}" for module in MODULES.values()]
        lines = exclude.read_text().splitlines() if exclude.exists() else []
        lines = [line for line in lines if line not in ours] + (ours if modules else [])
        exclude.parent.mkdir(exist_ok=True)
        exclude.write_text("".join(f"{line}\n" for line in lines))


def _without_pin() -> str:
    """Returns the text of pyproject.toml without the lines of a pin."""
    lines = f"\n?{re.escape(_BEGIN)}.*?{re.escape(_END)}"
    return re.sub(lines, "", PYPROJECT.read_text(), flags=re.DOTALL)


def _install() -> None:
    """Updates the environment with `uv run`, which unlike `uv sync` leaves other packages in it."""
    uv = os.environ.get("UV", "uv")
    fix = "Resolve what uv reports, then run this again."
    _run(uv, "--directory", str(ROOT), "run", "python", "-c", "", fix=fix)


def _has_edits(checkout: str) -> bool:
    return bool(_run("git", "-C", checkout, "status", "--porcelain", "--untracked-files=no"))


def _git(*words: str, fix: str = _SEE_GIT) -> str:
    return _run("git", "-C", str(CLONE), *words, fix=fix)


def _run(*command: str, fix: str = _SEE_GIT) -> str:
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
