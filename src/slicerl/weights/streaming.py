"""A model's files as the host of a slice reads them: by range, with no disk, through outages.

`HfFileSystem` reads ranges too, but asks the Hub's API and its resolver for each, and both ration
their answers. Here a file is looked up once, and its ranges come from the delivery network.
"""

import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import httpx
import tenacity

from slicerl.errors import InputError
from slicerl.storage import StorageError
from slicerl.weights import hub
from slicerl.weights.tensor_file import File, StorageFile

# Half of the default cluster.call_timeout_minutes, after which a slice counts as hung.
PATIENCE_SECONDS = 1800.0
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0
_REMIND_SECONDS = 60.0
_SILENCE_SECONDS = 30.0
_TRANSIENT_STATUSES = (408, 429)
_LOOKING_UP = threading.Lock()  # `hub` silences its client for the whole process while it asks.

log = logging.getLogger(__name__)


def open_files(model: str, commit: str | None, names: Sequence[str]) -> list[File]:
    """Opens a model's files. With a `commit`, `model` is a Hub id, and the cache is tried first."""
    retries = _OutageRetries(model)
    files: list[File] = []
    for name in names:
        if commit is None:
            file: File = StorageFile(f"{model}/{name}")
        else:
            file = retries.run(functools.partial(_open_on_hub, model, commit, name))
        files.append(_RetriedFile(file, retries))
    return files


def _open_on_hub(repo: str, commit: str, name: str) -> File:
    if path := hub.cached(repo, commit, name):
        return StorageFile(path)
    file = _HubFile(repo, commit, name)
    if file.serves_ranges():
        return file
    log.warning("The server of %s sends no ranges, so all of it goes to this disk.", file.url)
    (path,) = hub.download(repo, commit, [name])
    return StorageFile(path)


class _OutageRetries:
    """Retries an operation while the source is down. All readers of a model share one warning."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._warned_at = -math.inf

    def run[T](self, attempt: Callable[[], T]) -> T:
        outages = (StorageError, hub.OutageError)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(outages),
            # At random, so that the hosts of a pod do not all come back at once.
            wait=tenacity.wait_random_exponential(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS),
            stop=tenacity.stop_after_delay(PATIENCE_SECONDS),
            before_sleep=self._warn,
            reraise=True,
        )
        try:
            return retrying(attempt)
        except outages as error:
            raise StorageError(
                f"Gave up on {self._model} after {PATIENCE_SECONDS / 60:.0f} minutes: "
                f"{_reason(error)}. Once it works again, run the same command again."
            ) from error

    def _warn(self, state: tenacity.RetryCallState) -> None:
        if state.outcome and time.monotonic() - self._warned_at > _REMIND_SECONDS:
            self._warned_at = time.monotonic()
            reason = _reason(state.outcome.exception())
            minutes = (PATIENCE_SECONDS - (state.seconds_since_start or 0)) / 60
            message = "Cannot load %s: %s. Trying again for %.0f minutes."
            log.warning(message, self._model, reason, minutes)


def _reason(outage: BaseException | None) -> str:
    if isinstance(outage, hub.OutageError):
        return "the Hub cannot be reached"
    return str(outage).partition(". ")[0]


class _RetriedFile:
    """A file whose reads are retried through an outage."""

    def __init__(self, file: File, retries: _OutageRetries) -> None:
        self.url = file.url
        self._file = file
        self._retries = retries

    def size(self) -> int:
        return self._retries.run(self._file.size)

    def read(self, start: int, stop: int) -> bytes | memoryview:
        return self._retries.run(lambda: self._file.read(start, stop))


class _HubFile:
    """A file on the Hub, read by range from the address where the Hub serves it."""

    def __init__(self, repo: str, commit: str, name: str) -> None:
        self.url = f"{repo}/{name}"
        self._find = functools.partial(hub.find, repo, commit, name)
        with _LOOKING_UP:
            self._address = self._find()

    def serves_ranges(self) -> bool:
        if self._address.size is None:
            return False
        with self._request(0, 1) as response:
            return response.status_code == httpx.codes.PARTIAL_CONTENT

    def size(self) -> int:
        return self._address.size or 0

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size())
        if stop <= start:
            return b""
        with self._request(start, stop) as response:
            is_the_range = response.headers.get("Content-Range", "").startswith(f"bytes {start}-")
            data = response.read() if is_the_range else b""
        if len(data) != stop - start:
            raise StorageError(f"the server did not send the range of {self.url} that was asked")
        return data

    @contextlib.contextmanager
    def _request(self, start: int, stop: int) -> Iterator[httpx.Response]:
        try:
            address = self._address
            response = _send(address, start, stop)
            if _is_refusal(response):
                # A signed address has expired. If access is really gone, the Hub says why.
                response.close()
                with _LOOKING_UP:
                    if self._address is address:
                        self._address = self._find()
                response = _send(self._address, start, stop)
            with contextlib.closing(response):
                if _is_refusal(response):
                    raise InputError(
                        f"The Hub's server refused {self.url} (HTTP {response.status_code}).",
                        "Check that every host may reach the Hub's delivery network, "
                        "or copy the model to a bucket.",
                    )
                if not response.is_success:
                    raise StorageError(f"the Hub answers HTTP {response.status_code}")
                yield response
        except httpx.TransportError as error:
            raise StorageError(f"the Hub cannot be reached ({type(error).__name__})") from None


def _send(address: hub.FileAddress, start: int, stop: int) -> httpx.Response:
    wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    request = _client().build_request("GET", address.url, headers=address.headers | wanted)
    return _client().send(request, stream=True)


def _is_refusal(response: httpx.Response) -> bool:
    return response.is_client_error and response.status_code not in _TRANSIENT_STATUSES


@functools.cache
def _client() -> httpx.Client:
    """Returns a shared client. The Hub's own closes for all threads when one cannot connect."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    return httpx.Client(follow_redirects=True, timeout=_SILENCE_SECONDS, limits=limits)
