"""The HTTP server with OpenAI's routes, for the agents of episodes and for `slicerl serve`.

It runs on the event loop that drives the sampler. What stands behind a route is a `Backend`.
"""

import asyncio
import contextlib
import dataclasses
import functools
import ipaddress
import json
import logging
import resource
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Protocol

from aiohttp import web

from slicerl.chat.tool_calls import ParsedReply
from slicerl.errors import InputError, LimitError
from slicerl.redaction import without_secrets
from slicerl.rollout.completions import Completion
from slicerl.rollout.openai_api import (
    NEUTRAL,
    ApiError,
    ApiRequest,
    ApiResponse,
    Body,
    Json,
    LargeBodyError,
    SamplingFields,
    read_request,
)
from slicerl.rollout.policy import BY_MODEL
from slicerl.rollout.recorder import EpisodeSampling, Exchange, Listener, Recorder
from slicerl.rollout.server import EpisodeServer
from slicerl.sampler.client import SamplerClient, SamplerHost
from slicerl.sampler.requests import SamplingParams
from slicerl.types import Manifest, Version
from slicerl.worker.gang import Gang
from slicerl.worker.job import Job

MOST_BODY_BYTES = 16 * 2**20
BACKLOG = 4096
_COLDEST = 1e-5
"""Any lower temperature counts as greedy, since dividing by it could overflow."""
_USE_CHAT = (
    "The Responses API is not supported. Use chat completions: in openai-agents, give the agent "
    "an OpenAIChatCompletionsModel."
)


log = logging.getLogger(__name__)


class Backend(Protocol):
    """What samples the requests to one base URL: an episode, or a served model."""

    job: Job

    async def complete(
        self, request: ApiRequest, exchange: Exchange, listener: Listener | None
    ) -> list[Completion]: ...


type FindBackend = Callable[[web.Request, str], Backend]
"""Gets an HTTP request and the model that it names. Raises ApiError if it may not be served."""
type _Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@contextlib.asynccontextmanager
async def serve_episodes(job: Job, servers: Mapping[str, EpisodeServer]) -> AsyncIterator[str]:
    """Serves each of `servers` on loopback, under its key. Yields the address before the key."""
    warned: set[str] = set()

    def server_of(http: web.Request, model: str = "") -> EpisodeServer:
        key = http.match_info["key"]
        server = servers.get(model if key == BY_MODEL else key)
        if server is None:
            raise _episode_is_over()
        return server

    def find(http: web.Request, model: str) -> Backend:
        return _EpisodeBackend(job, server_of(http, model), warned)

    async def status(http: web.Request) -> web.Response:
        return web.json_response(server_of(http).status())

    @web.middleware
    async def noting_overflow(request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except (LargeBodyError, web.HTTPRequestEntityTooLarge):
            if server := servers.get(request.match_info["key"]):
                server.refuse_as_too_long()
            raise

    app = make_app(find, "/{key}")
    app.middlewares.append(noting_overflow)
    app.router.add_get("/{key}/status", status)
    with socket.create_server(("127.0.0.1", 0), backlog=BACKLOG) as listening:
        async with serving(app, listening):
            yield "http://{}:{}".format(*listening.getsockname())


@dataclasses.dataclass
class _EpisodeBackend:
    job: Job
    server: EpisodeServer
    warned: set[str]
    """The sampling fields that this worker has warned of."""

    async def complete(
        self, request: ApiRequest, exchange: Exchange, listener: Listener | None
    ) -> list[Completion]:
        self._warn_of_overrides(request.body)
        # A task of its own, since the episode cancels it when it ends.
        sampling = asyncio.create_task(self.server.complete(exchange, listener))
        try:
            await asyncio.wait([sampling])
        finally:
            sampling.cancel()
        if sampling.cancelled():
            raise _episode_is_over()
        return sampling.result()

    def _warn_of_overrides(self, body: Body) -> None:
        params = self.server.recorder.sampling.params
        used = NEUTRAL | {"temperature": params.temperature, "top_p": params.top_p}
        used["top_k"] = params.top_k or -1
        asked = {name: getattr(body, name) for name in SamplingFields.model_fields}
        differing = [name for name in asked if asked[name] not in (None, used.get(name))]
        if self.warned.issuperset(differing):
            return
        self.warned.update(differing)
        log.warning(
            "An agent asks for %s, which is overridden. Replies are sampled with the run's "
            "settings, which the learner's ratio counts on.",
            ", ".join(f"{name}={asked[name]!s:.40}" for name in differing),
        )


def _episode_is_over() -> ApiError:
    return ApiError("No episode has this address. It ends with its episode.", status=404)


class ServedModel:
    """The `Backend` of `slicerl serve`. Each request samples as it asks to, and is not recorded."""

    def __init__(self, job: Job, gang: Gang[SamplerHost], api_key: str | None) -> None:
        self.job = job
        self._chat = job.chat()
        self._gang = gang
        self._api_key = api_key
        self._wake = asyncio.Event()

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Loads the model and compiles its programs, and then samples until it is cancelled."""
        self._sampler = await SamplerClient.start(self._gang, self._wake.set)
        files = Manifest(Version(0, 0), ())
        await self._sampler.stage(files)
        await self._sampler.swap(files.version)
        params = SamplingParams(max_new_tokens=1, seed=(0, 0))
        episode = self._sampler.open()
        warm_up = asyncio.create_task(self._sampler.generate([0, 0], params, episode=episode))
        warm_up.add_done_callback(lambda task: None if task.cancelled() else on_ready())
        while True:
            self._wake.clear()
            if not await self._sampler.dispatch():
                await self._wake.wait()

    def admit(self, request: web.Request) -> None:
        """Raises ApiError unless the request has the API key, or none is needed."""
        if self._api_key is None:
            # A web page could otherwise reach it, under a name that it points at 127.0.0.1.
            if not is_loopback(request.url.host or ""):
                raise ApiError("Without an API key, only localhost is served.", status=403)
            return
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not secrets.compare_digest(given, f"Bearer {self._api_key}".encode()):
            raise ApiError("The API key is wrong.", status=401, code="invalid_api_key")

    async def complete(
        self, request: ApiRequest, exchange: Exchange, listener: Listener | None
    ) -> list[Completion]:
        params = self._params(request.body)
        seed = secrets.randbits(64) if request.body.seed is None else request.body.seed % 2**64
        episode = self._sampler.open()
        context = self.job.episode_tokens
        sampling = EpisodeSampling(episode=episode, params=params, context=context, entropy=[seed])
        try:
            recorder = Recorder(self.job, self._chat, self._sampler, sampling)
            return await recorder.complete(exchange, listener)
        finally:
            self._sampler.close(episode)

    def _params(self, body: Body) -> SamplingParams:
        for name, neutral in NEUTRAL.items():
            if getattr(body, name) not in (None, neutral):
                message = f"The field {name} is not supported."
                raise ApiError(message, param=name, code="unsupported_parameter")
        sampling = self.job.config.sampling
        temperature = sampling.temperature if body.temperature is None else body.temperature
        params = SamplingParams(
            max_new_tokens=sampling.max_new_tokens,
            seed=(0, 0),
            temperature=0.0 if temperature < _COLDEST else temperature,
            top_p=body.top_p or 1.0,
            stop=tuple(sampling.stop),
        )
        if body.top_k is not None and body.top_k > 0:
            return dataclasses.replace(params, top_k=min(body.top_k, self.job.real_tokens))
        return params


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def make_app(
    find: FindBackend, prefix: str, admit: Callable[[web.Request], None] = lambda _: None
) -> web.Application:
    """Returns the routes under `prefix`/v1. `admit` may raise ApiError, before a body is read."""

    @web.middleware
    async def if_admitted(request: web.Request, handler: _Handler) -> web.StreamResponse:
        admit(request)
        return await handler(request)

    app = web.Application(client_max_size=MOST_BODY_BYTES, middlewares=[_with_errors, if_admitted])
    root = f"{prefix}/v1"
    app.router.add_post(f"{root}/chat/completions", functools.partial(_complete, find, True))
    app.router.add_post(f"{root}/completions", functools.partial(_complete, find, False))
    app.router.add_get(f"{root}/models", functools.partial(_models, find))
    app.router.add_get(f"{root}/models/{{name:.+}}", functools.partial(_models, find))
    return app


@contextlib.asynccontextmanager
async def serving(app: web.Application, listening: socket.socket) -> AsyncIterator[None]:
    """Serves `app` on the running event loop while the block lasts."""
    _allow_many_connections()
    # A client that hangs up cancels its handler, and with it the sampling.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listening, backlog=BACKLOG).start()
        yield
    finally:
        await runner.cleanup()


def _allow_many_connections() -> None:
    """Lifts the limit on open files. It is often 1,024, and an episode needs two or more."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@web.middleware
async def _with_errors(request: web.Request, handler: _Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        refusal = error
    except (InputError, LimitError) as error:
        refusal = ApiError.of(error)
    except web.HTTPRequestEntityTooLarge:
        refusal = ApiError(f"The body is over {MOST_BODY_BYTES // 2**20} MiB.", status=413)
    except web.RequestPayloadError:
        refusal = ApiError("The body is not encoded as its headers say.")
    except web.HTTPClientError as error:
        routes = "The routes are POST chat/completions, POST completions and GET models."
        message = _USE_CHAT if request.path.endswith("/responses") else f"{error.reason}. {routes}"
        refusal = ApiError(message, status=error.status)
    response = web.json_response(refusal.body, status=refusal.status)
    if request.content.exception():  # aiohttp drops the connection, so no client may reuse it.
        response.force_close()
    return response


def _name(job: Job) -> str:
    return without_secrets(job.config.model.name)


async def _models(find: FindBackend, request: web.Request) -> web.Response:
    job = find(request, "").job
    model = {"id": _name(job), "object": "model", "created": 0, "owned_by": "slicerl"}
    model["max_model_len"] = job.episode_tokens
    listed = {"object": "list", "data": [model]}
    return web.json_response(model if "name" in request.match_info else listed)


async def _complete(find: FindBackend, is_chat: bool, http: web.Request) -> web.StreamResponse:
    request = read_request(await http.read(), http.headers, is_chat=is_chat)
    backend = find(http, request.body.model)
    exchange = Exchange(request.wanted)
    response = ApiResponse(request, _name(backend.job))
    content_type = "text/event-stream" if request.body.stream else "application/json"
    out = web.StreamResponse(headers={"Content-Type": content_type, "Cache-Control": "no-cache"})
    is_sent = False
    try:
        if request.body.stream:
            last = await _stream(backend, request, exchange, response, http, out)
        else:
            last = json.dumps(
                response.whole(await backend.complete(request, exchange, None))
            ).encode()
            out.content_length = len(last)
        await out.prepare(http)
        is_sent = True  # A client may hang up the moment that it has this.
        await out.write_eof(last)
    except ConnectionError:
        is_sent = False
    finally:
        if not is_sent:
            exchange.lose()
    return out


async def _stream(
    backend: Backend,
    request: ApiRequest,
    exchange: Exchange,
    response: ApiResponse,
    http: web.Request,
    out: web.StreamResponse,
) -> bytes:
    """Streams a reply, and returns its last events unwritten.

    The status line waits for the first event, so that it can still be an error's.
    """
    updates: asyncio.Queue[tuple[int, ParsedReply] | None] = asyncio.Queue()

    def listener(choice: int, said: ParsedReply) -> None:
        updates.put_nowait((choice, said))

    sampling = asyncio.create_task(backend.complete(request, exchange, listener))
    sampling.add_done_callback(lambda _: updates.put_nowait(None))
    try:
        while update := await updates.get():
            await out.prepare(http)
            if chunks := response.next_chunks(*update):
                await out.write(_events(chunks))
        return _events(response.last_chunks(sampling.result())) + b"data: [DONE]\n\n"
    except ApiError as refusal:
        if not out.prepared:
            raise
        return _events([refusal.body])
    finally:
        sampling.cancel()


def _events(chunks: list[Json]) -> bytes:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()
