"""The routes of the HTTP endpoint, for the agents of episodes and for `slicerl serve`.

It runs on the event loop that drives the sampler. A `Front` speaks a route's protocol, and a
`Backend` samples what it asks for.
"""

import asyncio
import contextlib
import dataclasses
import functools
import json
import logging
import secrets
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any, Protocol

from aiohttp import web

from slicerl.chat.conversation import Chat
from slicerl.chat.tool_calls import ParsedReply
from slicerl.errors import InputError, LimitError
from slicerl.redaction import without_secrets
from slicerl.rollout.apis.body import NEUTRAL, Body, Json, SamplingFields
from slicerl.rollout.apis.chat_completions import (
    ChatBody,
    ChatFront,
    CompletionBody,
    CompletionFront,
)
from slicerl.rollout.apis.front import Front, openai_error
from slicerl.rollout.apis.messages import (
    CountTokensBody,
    MessagesBody,
    MessagesFront,
    anthropic_error,
)
from slicerl.rollout.apis.responses import ResponsesBody, ResponsesFront, ResponseStore
from slicerl.rollout.apis.transport import (
    MOST_BODY_BYTES,
    ApiError,
    LargeBodyError,
    listening,
    read_body,
    serving,
)
from slicerl.rollout.completions import Completion, CompletionRequest
from slicerl.rollout.policy import BY_MODEL, ContextError, LongPromptError
from slicerl.rollout.recorder import EpisodeSampling, Exchange, Listener, Recorder
from slicerl.rollout.server import EpisodeServer
from slicerl.sampler.client import SamplerClient, SamplerHost
from slicerl.sampler.requests import SamplingParams, safe_temperature
from slicerl.types import Manifest, Version
from slicerl.worker.gang import Gang
from slicerl.worker.job import Job

_TOO_LONG = "prompt is too long"
"""LiteLLM, LangChain and OpenHands all know a full context by these words, and do not retry."""
_SAMPLING_ROUTES: dict[str, type[Body]] = {
    "chat/completions": ChatBody,
    "completions": CompletionBody,
    "responses": ResponsesBody,
    "messages": MessagesBody,
}
_COUNTING_ROUTES: dict[str, type[Body]] = {
    "responses/input_tokens": ResponsesBody,
    "messages/count_tokens": CountTokensBody,
}

log = logging.getLogger(__name__)


class Backend(Protocol):
    """What samples the requests to one base URL: an episode, or a served model."""

    job: Job
    chat: Chat
    responses: ResponseStore

    def overridden(self, body: Body) -> Json:
        """Returns the body's sampling fields that will not be honoured."""

    def count_tokens(self, request: CompletionRequest) -> int: ...

    async def complete(
        self, body: Body, exchange: Exchange, listener: Listener | None
    ) -> list[Completion]: ...


type FindBackend = Callable[[web.Request, str], Backend]
"""Gets an HTTP request and the model that it names. Raises ApiError if it may not be served."""
type _Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@contextlib.asynccontextmanager
async def serve_episodes(job: Job, servers: Mapping[str, EpisodeServer]) -> AsyncIterator[str]:
    """Serves each of `servers` on loopback, under its key. Yields the address before the key."""
    stores: weakref.WeakKeyDictionary[EpisodeServer, ResponseStore] = weakref.WeakKeyDictionary()

    def server_of(http: web.Request, model: str = "") -> EpisodeServer:
        key = http.match_info["key"]
        server = servers.get(model if key == BY_MODEL else key)
        if server is None:
            raise _episode_is_over()
        return server

    def find(http: web.Request, model: str) -> Backend:
        server = server_of(http, model)
        responses = stores.setdefault(server, ResponseStore())
        return _EpisodeBackend(job, server.recorder.chat, responses, server)

    async def status(http: web.Request) -> web.Response:
        return web.json_response(server_of(http).status())

    @web.middleware
    async def noting_overflow(request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except LargeBodyError:
            if server := servers.get(request.match_info["key"]):
                server.refuse_as_too_long()
            raise

    app = make_app(find, "/{key}")
    app.middlewares.append(noting_overflow)
    app.router.add_get("/{key}/status", status)
    with listening("127.0.0.1", 0, None) as (bound, address):
        async with serving(app, bound):
            yield address


@dataclasses.dataclass
class _EpisodeBackend:
    job: Job
    chat: Chat
    responses: ResponseStore
    server: EpisodeServer

    def overridden(self, body: Body) -> Json:
        params = self.server.recorder.sampling.params
        used = NEUTRAL | {"temperature": params.temperature, "top_p": params.top_p}
        used["top_k"] = params.top_k or -1
        asked = {name: getattr(body, name) for name in SamplingFields.model_fields}
        return {name: asked[name] for name in asked if asked[name] not in (None, used.get(name))}

    def count_tokens(self, request: CompletionRequest) -> int:
        return self.server.count_tokens(request)

    async def complete(
        self, body: Body, exchange: Exchange, listener: Listener | None
    ) -> list[Completion]:
        # A task of its own, since the episode cancels it when it ends.
        sampling = asyncio.create_task(self.server.complete(exchange, listener))
        try:
            await asyncio.wait([sampling])
        finally:
            sampling.cancel()
        if sampling.cancelled():
            raise _episode_is_over()
        return sampling.result()


def _episode_is_over() -> ApiError:
    return ApiError("No episode has this address. It ends with its episode.", status=404)


class ServedModel:
    """The `Backend` of `slicerl serve`. Each request samples as it asks to, and is not recorded."""

    def __init__(self, job: Job, gang: Gang[SamplerHost]) -> None:
        self.job = job
        self.chat = job.chat()
        self.responses = ResponseStore()
        self._gang = gang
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

    def overridden(self, body: Body) -> Json:
        return {}

    def count_tokens(self, request: CompletionRequest) -> int:
        with self._recorder(Body()) as recorder:
            return recorder.count_tokens(request)

    async def complete(
        self, body: Body, exchange: Exchange, listener: Listener | None
    ) -> list[Completion]:
        with self._recorder(body) as recorder:
            return await recorder.complete(exchange, listener)

    @contextlib.contextmanager
    def _recorder(self, body: Body) -> Iterator[Recorder]:
        params = self._params(body)
        seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
        episode = self._sampler.open()
        context = self.job.episode_tokens
        sampling = EpisodeSampling(episode=episode, params=params, context=context, entropy=[seed])
        try:
            yield Recorder(self.job, self.chat, self._sampler, sampling)
        except LongPromptError as error:  # Here the limit on prompts follows from the context.
            remedy = "Serve with a higher sampling.max_episode_tokens."
            raise LongPromptError(error.cause, remedy) from None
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
            temperature=safe_temperature(temperature),
            top_p=body.top_p or 1.0,
            stop=tuple(sampling.stop),
        )
        if body.top_k is not None and body.top_k > 0:
            return dataclasses.replace(params, top_k=min(body.top_k, self.job.real_tokens))
        return params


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
    handlers = _Handlers(find)
    for path, kind in _SAMPLING_ROUTES.items():
        app.router.add_post(f"{root}/{path}", functools.partial(handlers.complete, kind))
    for path, kind in _COUNTING_ROUTES.items():
        app.router.add_post(f"{root}/{path}", functools.partial(handlers.count_tokens, kind))
    app.router.add_get(f"{root}/responses/{{id}}", handlers.stored_response)
    app.router.add_get(f"{root}/models", handlers.models)
    app.router.add_get(f"{root}/models/{{name:.+}}", handlers.models)
    return app


@web.middleware
async def _with_errors(request: web.Request, handler: _Handler) -> web.StreamResponse:
    """Reports each refusal in the shape of the client's protocol."""
    try:
        return await handler(request)
    except LargeBodyError as error:
        refusal = _too_long(error.message, error.status)
    except ApiError as error:
        refusal = error
    except (InputError, LimitError) as error:
        refusal = _refusal(error)
    except web.HTTPClientError as error:
        refusal = ApiError(f"{error.reason}. {_where_to_go(request.path)}", status=error.status)
    is_anthropic = "anthropic-version" in request.headers or "/v1/messages" in request.path
    shaped = anthropic_error(refusal) if is_anthropic else openai_error(refusal)
    response = web.json_response(shaped, status=refusal.status)
    if request.content.exception():  # aiohttp drops the connection, so no client may reuse it.
        response.force_close()
    return response


def _refusal(error: InputError | LimitError) -> ApiError:
    message = f"{error.cause} {error.remedy}" if isinstance(error, InputError) else str(error)
    if isinstance(error, ContextError | LongPromptError):
        return _too_long(message)
    if isinstance(error, LimitError):
        # Without these words, mini-swe-agent would ask again for four minutes.
        return ApiError(f"{message} Any further {_TOO_LONG}.", code="turn_limit_exceeded")
    return ApiError(message)


def _too_long(why: str, status: int = 400) -> ApiError:
    message = f"The {_TOO_LONG}. {why}"
    return ApiError(message, status=status, param="messages", code="context_length_exceeded")


def _where_to_go(path: str) -> str:
    if "/v1/v1/" in path:
        return "Give an Anthropic client the base URL without /v1."
    posts = ", ".join([*_SAMPLING_ROUTES, *_COUNTING_ROUTES])
    return f"The routes under /v1 are POST {posts}, and GET models and responses/ID."


class _Handlers:
    """The handlers of one server."""

    def __init__(self, find: FindBackend) -> None:
        self._find = find
        self._warned: set[str] = set()
        """The fields that this server has warned of."""

    async def models(self, http: web.Request) -> web.Response:
        job = self._find(http, "").job
        name, context = _name(job), job.episode_tokens
        model: Json = {"id": name, "object": "model", "created": 0, "owned_by": "slicerl"}
        model["max_model_len"] = context
        # Anthropic's clients read other fields.
        model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        model["max_input_tokens"] = context
        listed = {"object": "list", "data": [model], "has_more": False}
        return web.json_response(model if "name" in http.match_info else listed)

    async def stored_response(self, http: web.Request) -> web.Response:
        stored = self._find(http, "").responses.get(http.match_info["id"])
        if stored is None:
            raise ApiError("No response is stored under this id.", status=404)
        return web.json_response(stored.response)

    async def count_tokens(self, kind: type[Body], http: web.Request) -> web.Response:
        backend, front, request = await self._read(kind, http)
        named = {"object": "response.input_tokens"} if isinstance(front, ResponsesFront) else {}
        return web.json_response({**named, "input_tokens": backend.count_tokens(request)})

    async def complete(self, kind: type[Body], http: web.Request) -> web.StreamResponse:
        backend, front, request = await self._read(kind, http)
        exchange = Exchange(request)
        content_type = "text/event-stream" if front.body.stream else "application/json"
        headers = {"Content-Type": content_type, "Cache-Control": "no-cache"}
        out = web.StreamResponse(headers=headers)
        is_sent = False
        try:
            if front.body.stream:
                last = await _stream(backend, front, exchange, http, out)
            else:
                completions = await backend.complete(front.body, exchange, None)
                last = json.dumps(front.whole(completions)).encode()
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

    async def _read(
        self, kind: type[Body], http: web.Request
    ) -> tuple[Backend, Front[Any], CompletionRequest]:
        body = kind.read(await read_body(http))
        backend = self._find(http, body.model)
        front = _front(body, backend)
        variables, unmet = body.template_variables(backend.chat.template)
        request = dataclasses.replace(
            front.request(),
            variables=variables,
            is_parsed=True,
            session=http.headers.get("x-session-id", ""),
            is_retry=http.headers.get("x-stainless-retry-count", "0") != "0",
        )
        self._warn_once(backend.overridden(body), unmet)
        return backend, front, request

    def _warn_once(self, sampling: Json, unmet: Json) -> None:
        asked = sampling | unmet
        if self._warned.issuperset(asked):
            return
        self._warned.update(asked)
        reasons = [
            "Replies are sampled with the run's settings, which the learner's ratio counts on."
        ] * bool(sampling)
        reasons += [
            f"The chat template cannot honour {', '.join(unmet)}, or model.template_args decides."
        ] * bool(unmet)
        fields = ", ".join(f"{name}={value!r:.40}" for name, value in asked.items())
        log.warning("An agent asks for %s, which is overridden. %s", fields, " ".join(reasons))


def _name(job: Job) -> str:
    return without_secrets(job.config.model.name)


def _front(body: Body, backend: Backend) -> Front[Any]:
    chat, name = backend.chat, _name(backend.job)
    match body:
        case ChatBody():
            return ChatFront(body, chat, name)
        case CompletionBody():
            return CompletionFront(body, chat, name)
        case ResponsesBody():
            return ResponsesFront(body, chat, name, backend.responses)
    assert isinstance(body, CountTokensBody)
    return MessagesFront(body, chat, name)


async def _stream(
    backend: Backend,
    front: Front[Any],
    exchange: Exchange,
    http: web.Request,
    out: web.StreamResponse,
) -> bytes:
    """Streams a reply, and returns its last events unwritten.

    The status line waits for the first event, so that it can still be an error's.
    """
    updates: asyncio.Queue[tuple[int, ParsedReply] | None] = asyncio.Queue()

    def listener(choice: int, said: ParsedReply) -> None:
        updates.put_nowait((choice, said))

    sampling = asyncio.create_task(backend.complete(front.body, exchange, listener))
    sampling.add_done_callback(lambda _: updates.put_nowait(None))
    try:
        update = await updates.get()
        front.prompt_tokens = exchange.prompt_tokens
        while update:
            await out.prepare(http)
            if events := front.next_events(*update):
                await out.write(front.encode(events))
            update = await updates.get()
        return front.encode(front.last_events(sampling.result()), is_last=True)
    except ApiError as refusal:
        if not out.prepared:
            raise
        return front.encode([front.error_event(refusal)])
    finally:
        sampling.cancel()
