"""What every HTTP server here has in common: its address, its API key and its limits on bodies."""

import contextlib
import ipaddress
import re
import resource
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

from aiohttp import web

from slicerl.chat.arguments import parse_json
from slicerl.errors import InputError

MOST_BODY_BYTES = 16 * 2**20
MOST_VALUES = 2**19
"""The most values in a body. Once it is parsed, each takes many times its size in the text."""
_BACKLOG = 4096
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class ApiError(Exception):
    """A refused request, which each protocol reports in its own shape."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.param = param
        self.code = code


class LargeBodyError(ApiError):
    """A body is too large to be read."""


@contextlib.contextmanager
def listening(host: str, port: int, api_key: str | None) -> Iterator[tuple[socket.socket, str]]:
    """Yields a listening socket and its URL. Any host but loopback needs an API key."""
    if not api_key and not _is_loopback(host):
        raise InputError(
            f"Anybody who can reach {host or 'this host'} could use the model.",
            "Set an API key, with SLICERL_API_KEY or --api-key, or leave out --host.",
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        bound = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = f"Cannot listen on {host}, port {port}: {error.strerror or error}."
        raise InputError(cause, "Choose another --port or --host.") from None
    with bound:
        shown = f"[{host}]" if ":" in host else host
        yield bound, f"http://{shown}:{bound.getsockname()[1]}"


@contextlib.asynccontextmanager
async def serving(app: web.Application, bound: socket.socket) -> AsyncIterator[None]:
    """Serves `app` on the running event loop while the block lasts."""
    _allow_many_connections()
    # A client that hangs up cancels its handler, and with it the sampling.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, bound, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()


def admit(request: web.Request, api_key: str | None) -> None:
    """Raises ApiError unless the request has the API key, or none is needed."""
    if not api_key:
        # A web page could otherwise reach it, under a name that it points at 127.0.0.1.
        if not _is_loopback(request.url.host or ""):
            raise ApiError("Without an API key, only localhost is served.", status=403)
        return
    for header, wanted in (("Authorization", f"Bearer {api_key}"), ("X-API-Key", api_key)):
        given = request.headers.get(header, "").encode(errors="replace")
        if secrets.compare_digest(given, wanted.encode()):
            return
    raise ApiError("The API key is wrong.", status=401, code="invalid_api_key")


async def read_body(request: web.Request) -> bytes:
    """Returns the body of a request, or raises ApiError."""
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        message = f"The body is over {request.client_max_size // 2**20} MiB."
        raise LargeBodyError(message, status=413) from None
    except web.RequestPayloadError:
        raise ApiError("The body is not encoded as its headers say.") from None


def read_json(data: bytes) -> dict[str, Any]:
    """Returns the fields of a JSON body, or raises ApiError. A null field counts as left out."""
    if _has_too_many_values(data):
        raise LargeBodyError(f"The body holds more than {MOST_VALUES:,} values.")
    try:
        fields = parse_json(data.decode(), allow_nan=True)
    except ValueError as error:
        raise ApiError(f"The body cannot be read, because {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError("The body is not a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


def _has_too_many_values(data: bytes) -> bool:
    """Counts the values of a JSON text without parsing it, by the marks that come before one."""
    if sum(map(data.count, b",[{")) <= MOST_VALUES:
        return False
    outside_strings = _STRING.sub(b"", data, count=2 * MOST_VALUES)
    return sum(map(outside_strings.count, b",[{")) > MOST_VALUES


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _allow_many_connections() -> None:
    """Lifts the limit on open files. It is often 1,024, and an episode needs two or more."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
