"""A model on the Hugging Face Hub, through its cache. Every failure is one short InputError."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import httpx
import huggingface_hub as hf
from huggingface_hub import errors, utils

from slicerl.errors import InputError

CONFIGS = ("config.json", "adapter_config.json")
"""A model has the first of these files, and a PEFT adapter the second."""

_TIMEOUT = 10.0
_THREADS = 8
_PASS_TOKEN = (
    "set HF_TOKEN to a token of that account. For `ray job submit`, put it in infra/secrets.env "
    "before `ray up`, or in the env_vars of --runtime-env-json, where `ray job list` shows it."
)
_UNREACHABLE = (httpx.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)


@dataclass(frozen=True)
class RepoSnapshot:
    """One commit of a repository. When not `online`, `names` lists what the cache holds."""

    repo: str
    commit: str
    names: tuple[str, ...]
    online: bool


@dataclass(frozen=True)
class FileAddress:
    """Where a file's bytes are served. The URL may be signed, and then expires."""

    url: str = field(repr=False)
    size: int | None
    headers: dict[str, str] = field(repr=False)


class OutageError(InputError):
    """The Hub is down or out of reach, which may pass."""


def pin(repo: str, revision: str | None) -> RepoSnapshot:
    """Turns a branch, tag or commit into a commit, so that every host loads the same files."""
    with _explained(repo, revision):
        try:
            info = hf.HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT)
        except (*_UNREACHABLE, errors.HfHubHTTPError) as error:
            config = next(filter(None, (cached(repo, revision, name) for name in CONFIGS)), None)
            if not _is_outage(error) or config is None:
                raise
            return _cached_snapshot(repo, Path(config).parent)
        names = sorted(file.rfilename for file in info.siblings or ())
        commit = str(info.sha)
        if config := next((name for name in CONFIGS if name in names), None):
            # A download by branch name records the commit that is found offline.
            commit = Path(hf.hf_hub_download(repo, config, revision=revision)).parent.name
        return RepoSnapshot(repo, commit, tuple(names), online=True)


def download(repo: str, commit: str, names: Sequence[str]) -> list[str]:
    """Returns the local paths of these files, and downloads those that are not cached."""
    with _explained(repo, commit), ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(lambda name: hf.hf_hub_download(repo, name, revision=commit), names))


def cached(repo: str, commit: str | None, name: str) -> str | None:
    """Returns the path of a file, if the cache has it."""
    path = hf.try_to_load_from_cache(repo, name, revision=commit)
    return path if isinstance(path, str) else None


def find(repo: str, commit: str, name: str) -> FileAddress:
    """Asks the Hub where a file is served. That also checks that the token gives access."""
    with _explained(repo, commit):
        url = hf.hf_hub_url(repo, name, revision=commit)
        found = hf.get_hf_file_metadata(url, timeout=_TIMEOUT)
        # The token is for the Hub alone, and not for the network that delivers its large files.
        is_on_hub = httpx.URL(found.location).netloc == httpx.URL(url).netloc
        return FileAddress(
            found.location, found.size, utils.build_hf_headers() if is_on_hub else {}
        )


def remote_shapes(
    snapshot: RepoSnapshot, names: Sequence[str]
) -> dict[str, tuple[int, ...]] | None:
    """Returns the shapes of these files' tensors, or None if the server sends only whole files."""
    repo = snapshot.repo
    commit = snapshot.commit
    with _explained(repo, commit), ThreadPoolExecutor(_THREADS) as pool:
        url = hf.hf_hub_url(repo, names[0], revision=commit)
        head = utils.get_session().head(
            url, headers=utils.build_hf_headers(), timeout=_TIMEOUT, follow_redirects=False
        )
        if head.headers.get("Accept-Ranges") != "bytes":
            return None
        read_header = partial(hf.HfApi().parse_safetensors_file_metadata, repo, revision=commit)
        shapes = {}
        for header in pool.map(read_header, names):
            for name, tensor in header.tensors.items():
                shapes[name] = tuple(tensor.shape)
        return shapes


def _cached_snapshot(repo: str, folder: Path) -> RepoSnapshot:
    files = filter(Path.is_file, folder.rglob("*"))
    names = sorted(file.relative_to(folder).as_posix() for file in files)
    return RepoSnapshot(repo, folder.name, tuple(names), online=False)


def _status(error: BaseException | None) -> int:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, _UNREACHABLE) or _status(error) == 429 or _status(error) >= 500


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    """Silences the client, and rewords its errors: they are long, and can quote a token."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    had_bars = not utils.are_progress_bars_disabled()
    with warnings.catch_warnings(action="ignore"):
        logger.setLevel(logging.CRITICAL)
        utils.disable_progress_bars()
        try:
            yield
        except errors.SafetensorsParsingError:
            raise InputError(
                f"A safetensors file of {repo} is damaged.", "Use another revision or model."
            ) from None
        except errors.HFValidationError:
            raise InputError(
                f"{repo} is neither a folder nor a Hub id.", "Correct model.name."
            ) from None
        except UnicodeEncodeError:
            raise InputError(
                "HF_TOKEN holds characters that no token has.", "Copy the token again."
            ) from None
        except (httpx.HTTPError, *_UNREACHABLE) as error:
            # A download wraps a refusal in a complaint about the cache.
            reason = error.__cause__ if error.__cause__ and _status(error.__cause__) else error
            raise _explain(reason, repo, revision) from None
        finally:
            logger.setLevel(level)
            if had_bars:
                utils.enable_progress_bars()


def _explain(error: BaseException, repo: str, revision: str | None) -> InputError:
    page = f"{hf.constants.ENDPOINT}/{repo}"
    token = (
        "the Hugging Face token in use has no access" if hf.get_token() else "no HF_TOKEN is set"
    )
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{repo} is gated, and {token}.", f"Ask for access at {page}, then {_PASS_TOKEN}"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(
            f"{repo} has no revision {revision or 'main'!r}.",
            f"Set model.revision to a branch, tag or commit of {page}",
        )
    if isinstance(error, errors.RemoteEntryNotFoundError):
        file = error.response.url.path.rpartition("/")[2]
        return InputError(f"{repo} has no file {file}.", "Use another revision or model.")
    if _is_outage(error):
        reason = f"HTTP {_status(error)}" if _status(error) else type(error).__name__
        state = (
            "HF_HUB_OFFLINE is set"
            if hf.is_offline_mode()
            else f"the Hub cannot be reached ({reason})"
        )
        cause = f"{repo} is not a folder and is not in the Hugging Face cache, and {state}."
        remedy = (
            "Go online once to download it, "
            "or set model.name to a folder or bucket that holds the model."
        )
        return (InputError if hf.is_offline_mode() else OutageError)(cause, remedy)
    if isinstance(error, errors.RepositoryNotFoundError) or _status(error) == 404:
        return InputError(
            f"{repo} is not a folder, and was not found on the Hub: "
            f"it is misspelt, or it is private and {token}.",
            "Check model.name. For a private model, "
            f"get an account that can read it and {_PASS_TOKEN}",
        )
    if _status(error) in (401, 403):
        return InputError(
            f"The Hub refused to send {repo} (HTTP {_status(error)}), and {token}.",
            f"Check that your account can read {page}, then {_PASS_TOKEN}",
        )
    return InputError(
        f"The Hub did not send {repo} ({_status(error) or type(error).__name__}).",
        f"Check that {page} opens.",
    )
