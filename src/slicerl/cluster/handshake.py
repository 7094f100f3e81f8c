"""What the driver sends each new process first, so that it works as the driver does.

The handshake holds secrets, such as tokens for the Hub and for buckets. It therefore travels in the
arguments of a call, which Ray stores nowhere. A runtime environment would be stored and shown.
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
_EDITABLE = ("slicerl", "levanter")
"""These may be checkouts, whose code changes while their version does not."""
_SHARED_PREFIXES = (
    "HF_",
    "WANDB_",
    "AWS_",
    "FSSPEC_",
    "GCSFS_",
    "STORAGE_EMULATOR_HOST",
    "GOOGLE_CLOUD_PROJECT",
)
"""The environment variables that begin like this are sent to every process."""
_COMPILE_CACHE = "JAX_COMPILATION_CACHE_DIR"
_LOCAL_SUFFIXES = (
    "_HOME",
    "_CACHE",
    "_DIR",
    "_PATH",
    "_FILE",
    "_BUNDLE",
    "_PROFILE",
    "WANDB_SERVICE",
)
"""But not those that end like this, which name something on the driver's host."""


@dataclass(frozen=True)
class Handshake:
    """The driver's package versions, import path, and settings for the Hub, W&B and buckets."""

    versions: dict[str, str]
    compares_source: bool
    """Whether the versions of editable packages include a hash of their source."""
    path: list[str]
    """The driver's `sys.path`."""
    variables: dict[str, str] = field(repr=False)
    access: frozenset[tuple[str, bool]]
    """The driver's access to buckets, so that a new host waits for its own credentials."""

    @staticmethod
    def of_driver(*, compare_source: bool) -> "Handshake":
        """Returns the handshake of this process.

        A local run compares no source, since its one copy may be edited while it runs.
        """
        from huggingface_hub import get_token

        from slicerl import storage

        variables = shared_variables(os.environ)
        if token := get_token():  # It may come from `hf auth login`.
            variables["HF_TOKEN"] = token
        path = [entry for entry in sys.path if os.path.isabs(entry)]
        return Handshake(
            _versions(compare_source), compare_source, path, variables, storage.granted()
        )

    def adopt(self, who: str) -> None:
        """Raises InputError if this process's versions differ, and else takes on the settings.

        Call it before importing any library that reads the variables.
        """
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
        from slicerl import storage  # Only now, since fsspec reads the variables on import.

        storage.count_on(self.access)


def shared_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns those of the driver's environment variables that other processes need."""
    shared = {
        key: value
        for key, value in environment.items()
        if key.startswith(_SHARED_PREFIXES) and not key.endswith(_LOCAL_SUFFIXES)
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


def unpack(pickled: bytes, who: str) -> Any:
    """Unpickles a job or an environment, and raises a plain InputError if that fails.

    Ray would unpickle an argument before the handshake, so users' objects travel as bytes.
    """
    try:
        return cloudpickle.loads(pickled)
    except Exception as error:
        raise InputError(
            f"The environment or a function in the config cannot be loaded by {who}: "
            f"{type(error).__name__}: {error}",
            "Define it in the experiment script, keep it in the job's --working-dir, or install "
            "it on every node.",
        ) from error


def regain_working_directory() -> None:
    """Enters the working directory again if it has been deleted and made anew.

    That happens when several Ray nodes run on one machine, since each unpacks the job in one place.
    """
    try:
        os.getcwd()
    except FileNotFoundError:
        with contextlib.suppress(OSError):
            os.chdir(os.environ.get("PWD", "/"))
