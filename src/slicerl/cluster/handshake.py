"""What the driver tells each process first: versions to match, and its Hub and bucket settings.

It travels in the arguments of a call, which Ray stores nowhere. A runtime environment is stored,
and shown.
"""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from slicerl.errors import InputError

_DISTRIBUTIONS = {
    "slicerl": "slicerl",
    "jax": "jax",
    "jaxlib": "jaxlib",
    "levanter": "marin-levanter",
}
# These may be checkouts, whose code changes while their version does not.
_EDITABLE = ("slicerl", "levanter")
_SHARED = (
    "HF_",
    "WANDB_",
    "AWS_",
    "FSSPEC_",
    "GCSFS_",
    "STORAGE_EMULATOR_HOST",
    "GOOGLE_CLOUD_PROJECT",
)
_COMPILE_CACHE = "JAX_COMPILATION_CACHE_DIR"
_OF_THIS_HOST = (
    "_HOME",
    "_CACHE",
    "_DIR",
    "_PATH",
    "_FILE",
    "_BUNDLE",
    "_PROFILE",
    "WANDB_SERVICE",
)


@dataclass(frozen=True)
class Briefing:
    versions: dict[str, str]
    compares_source: bool
    path: list[str]
    variables: dict[str, str] = field(repr=False)

    @staticmethod
    def of_driver(*, compare_source: bool) -> "Briefing":
        """The driver's own host has one copy of the source, which may be edited during a run."""
        from huggingface_hub import get_token

        variables = shared_variables(os.environ)
        if token := get_token():  # It may come from `hf auth login`.
            variables["HF_TOKEN"] = token
        path = [entry for entry in sys.path if os.path.isabs(entry)]
        return Briefing(_versions(compare_source), compare_source, path, variables)

    def adopt(self, who: str) -> None:
        """Call it before the libraries that read the variables are imported."""
        differences = [
            f"{name} is {version} there and {self.versions.get(name)} on the driver"
            for name, version in _versions(self.compares_source).items()
            if version != self.versions.get(name)
        ]
        if differences:
            cause = f"The software of {who} differs: {'; '.join(differences)}."
            raise InputError(
                cause, "Install the same versions on every node, then start Ray there again."
            )
        os.environ.update(self.variables)
        # For modules beside the experiment. Ray unpacks a job at the same path on every node.
        sys.path += [entry for entry in self.path if entry not in sys.path and os.path.isdir(entry)]


def shared_variables(environment: Mapping[str, str]) -> dict[str, str]:
    shared = {
        key: value
        for key, value in environment.items()
        if key.startswith(_SHARED) and not key.endswith(_OF_THIS_HOST)
    }
    if "://" in environment.get(_COMPILE_CACHE, ""):
        shared[_COMPILE_CACHE] = environment[_COMPILE_CACHE]
    return shared


def _versions(with_source: bool) -> dict[str, str]:
    return {
        package: _version(package, with_source and package in _EDITABLE)
        for package in _DISTRIBUTIONS
    }


def _version(package: str, with_source: bool) -> str:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return "missing"
    try:
        version = importlib.metadata.version(_DISTRIBUTIONS[package])
    except importlib.metadata.PackageNotFoundError:
        version = "unversioned"
    if not with_source:
        return version
    digest = hashlib.sha256()
    for file in sorted(Path(spec.origin).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return f"{version} (source {digest.hexdigest()[:8]})"


def unpack(parcel: bytes, who: str) -> Any:
    """Users' objects travel as bytes, so they load after the briefing and fail in plain words."""
    try:
        return cloudpickle.loads(parcel)
    except Exception as error:
        raise InputError(
            f"The environment or a function in the config cannot be loaded by {who}: "
            f"{type(error).__name__}: {error}",
            "Define it in the experiment script, keep it in the job's --working-dir, or install "
            "it on every node.",
        ) from error


def regain_working_directory() -> None:
    """Pretend nodes share a session folder, where each deletes the job and unpacks it anew."""
    try:
        os.getcwd()
    except FileNotFoundError:
        with contextlib.suppress(OSError):
            os.chdir(os.environ.get("PWD", "/"))
