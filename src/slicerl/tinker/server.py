"""The HTTP routes that the Tinker SDK calls.

A request for work is answered at once with the id of a future, for which the client then polls.
"""

import asyncio
import logging
import secrets
import signal
import socket
from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime
from functools import partial
from typing import Any

import pydantic
from aiohttp import web
from tinker import types

from slicerl.config import settings
from slicerl.driver.trainer import Trainer
from slicerl.errors import AlarmError, InputError, RunError
from slicerl.redaction import without_secrets
from slicerl.rollout.apis.transport import (
    MOST_BODY_BYTES,
    ApiError,
    admit,
    listening,
    read_body,
    read_json,
    serving,
)
from slicerl.tinker import verbs, wire
from slicerl.tinker.clients import Clients, SamplingSession
from slicerl.tinker.experiment import ServedExperiment
from slicerl.tinker.futures import Futures
from slicerl.tinker.saves import FOR_SAMPLER, STATE, path_of
from slicerl.tinker.wire import parse

POLL_SECONDS = 30.0
"""How long a poll waits for its result. The SDK gives up on a poll after 45 s."""
_FIXED_ANSWERS: dict[str, dict[str, object]] = {
    # Chunks then come in order, so a gap in the seq_ids means that a request has failed.
    "client/config": {"parallel_fwdbwd_chunks": False},
    "client/dynamic_config": {"sample_cancel_enabled": True},
    "telemetry": {"status": "accepted"},
    "healthz": {"status": "ok"},
}

type Json = dict[str, Any]
type _Result = Json | bytes
type _Route = Callable[[web.Request], Awaitable[_Result | web.Response]]
type _Work = Callable[[Trainer], Coroutine[Any, Any, _Result]]

log = logging.getLogger(__name__)


def serve(
    values: settings.Flat, host: str, port: int, api_key: str | None, on_url: Callable[[str], None]
) -> None:
    """Serves until Ctrl-C or SIGTERM. The model loads for the first client."""
    if api_key and not api_key.startswith("tml-"):
        raise InputError("The SDK sends only keys that begin with tml-.", "Put that before yours.")
    with listening(host, port, api_key) as (bound, url):
        asyncio.run(_until_signal(ServedExperiment(values), bound, api_key, lambda: on_url(url)))


async def _until_signal(
    experiment: ServedExperiment,
    bound: socket.socket,
    api_key: str | None,
    on_up: Callable[[], None],
) -> None:
    stopped = asyncio.Event()

    def take_signals() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)

    take_signals()
    on_up()
    # Ray takes SIGTERM over whenever it starts.
    await serve_until(stopped, Clients(experiment, on_open=take_signals), bound, api_key)


async def serve_until(
    stopped: asyncio.Event, clients: Clients, bound: socket.socket, api_key: str | None
) -> None:
    routes = _Routes(clients)
    try:
        async with serving(routes.app(api_key), bound):
            await stopped.wait()
    finally:
        await routes.futures.close()
        await clients.close("the server has stopped")


class _Sequenced(pydantic.BaseModel):
    """What places a request in its training client's order, even if the rest of it is wrong."""

    model_id: str
    seq_id: int


class _Routes:
    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._saves = clients.saves
        self._experiment = clients.experiment
        self._samplers: dict[str, SamplingSession] = {}
        self.futures: Futures[_Result] = Futures()

    def app(self, api_key: str | None) -> web.Application:
        run = "training_runs/{run}"
        table: list[tuple[str, str, _Route]] = [
            *(("*", path, _fixed_answer) for path in _FIXED_ANSWERS),
            ("GET", "get_server_capabilities", self._capabilities),
            ("POST", "create_session", _create_session),
            ("POST", "session_heartbeat", self._heartbeat),
            ("POST", "sessions/{session}/finish", self._finish),
            ("POST", "create_model", self._create_model),
            ("POST", "load_weights", self._load_weights),
            ("POST", "get_info", self._info),
            ("POST", "forward_backward", self._forward_backward),
            ("POST", "optim_step", self._optim_step),
            ("POST", "save_weights", self._save_state),
            ("POST", "save_weights_for_sampler", self._save_for_sampler),
            ("POST", "save_weights_external", self._save_external),
            ("POST", "create_sampling_session", self._create_sampler),
            ("GET", "samplers/{sampler}", self._describe_sampler),
            ("POST", "asample", self._sample),
            ("POST", "retrieve_future", self._retrieve),
            ("POST", "cancel_future", self._cancel),
            ("POST", "weights_info", self._weights_info),
            ("GET", run, self._describe_run),
            ("GET", f"{run}/checkpoints", self._list_saved),
            ("DELETE", f"{run}/checkpoints/{{kind}}/{{name}}", self._delete_saved),
        ]

        app = web.Application(client_max_size=MOST_BODY_BYTES)
        for method, path, route in table:
            app.router.add_route(method, f"/api/v1/{path}", partial(_answer, api_key, route))
        app.router.add_route("*", "/{other:.*}", partial(_answer, api_key, _not_served))
        return app

    async def _capabilities(self, http: web.Request) -> Json:
        model = {"model_name": self._experiment.name, "trainable": True, "sampleable": True}
        context = self._experiment.limits.context
        return {"supported_models": [model | {"max_context_length": context}]}

    async def _heartbeat(self, http: web.Request) -> Json:
        self._clients.hear((await _body(http, types.SessionHeartbeatRequest)).session_id)
        return {}

    async def _finish(self, http: web.Request) -> Json:
        self._clients.hear(http.match_info["session"], has_ended=True)
        return {}

    async def _create_model(self, http: web.Request) -> Json:
        request = await _body(http, types.CreateModelRequest)
        run_id = f"{request.session_id}:train:{request.model_seq_id}"

        async def create() -> Json:
            await self._clients.create(run_id, request)
            return {"model_id": run_id}

        return await self._started(http, run_id, create)

    async def _load_weights(self, http: web.Request) -> Json:
        request = await _body(http, types.LoadWeightsRequest)
        run_id = f"{request.session_id}:train:{request.model_seq_id}"

        async def load() -> Json:
            self._experiment.check_base_model(request.base_model)
            start = await asyncio.to_thread(self._saves.find, request.path)
            await asyncio.to_thread(self._saves.checkpoint, start)
            first = await asyncio.to_thread(self._saves.run, start.run_id)
            changes = request.model_dump(include={"session_id", "model_seq_id", "user_metadata"})
            changes["optimizer_config"] = request.optimizer_config or first.optimizer_config
            again = first.model_copy(update=changes)
            await self._clients.create(run_id, again, start, request.optimizer)
            return {"model_id": run_id, "path": request.path}

        return await self._started(http, run_id, load)

    async def _info(self, http: web.Request) -> Json:
        run_id = (await _body(http, types.GetInfoRequest)).model_id
        name = self._experiment.name
        lora = _lora_fields(self._clients.run(run_id).request)
        data = {"model_name": name, "tokenizer_id": name}
        return {"model_id": run_id, "model_name": name, "model_data": data, **lora}

    async def _forward_backward(self, http: web.Request) -> Json:
        request = wire.parse_pass(await read_body(http))

        async def run_pass(trainer: Trainer) -> bytes:
            read = await asyncio.to_thread(wire.read_pass, request, self._experiment.limits)
            verb = verbs.forward if request.forward_only else verbs.forward_backward
            return await verb(trainer, *read)

        place = _Sequenced(model_id=request.model_id, seq_id=request.seq_id)
        return await self._in_order(http, run_pass, place)

    async def _optim_step(self, http: web.Request) -> Json:
        async def step(trainer: Trainer) -> Json:
            request = await _body(http, types.OptimStepRequest)
            return {"metrics": await verbs.optim_step(trainer, request.optim_params)}

        return await self._in_order(http, step)

    async def _save_state(self, http: web.Request) -> Json:
        async def save(trainer: Trainer) -> Json:
            request = await _body(http, types.SaveWeightsRequest)
            path = path_of(request.model_id, STATE, request.path or "")
            if not request.overwrite:
                await asyncio.to_thread(self._saves.check_free, path)
            await self._clients.save(trainer, path, request.user_metadata)
            return {"path": path}

        return await self._in_order(http, save)

    async def _save_for_sampler(self, http: web.Request) -> Json:
        async def save(trainer: Trainer) -> Json:
            request = await _body(http, types.SaveWeightsForSamplerRequest)
            run_id = request.model_id
            if request.path is None:
                sampler = f"{run_id}:sample:{request.seq_id}"
                is_inflight = request.kind == "inflight"
                session = await self._clients.freeze(trainer, run_id, is_inflight=is_inflight)
                self._samplers[sampler] = session
                return {"sampling_session_id": sampler}
            path = path_of(run_id, FOR_SAMPLER, request.path)
            await asyncio.to_thread(self._saves.check_free, path)
            await self._clients.save(trainer, path, request.user_metadata)
            return {"path": path}

        return await self._in_order(http, save)

    async def _save_external(self, http: web.Request) -> Json:
        async def refuse(trainer: Trainer) -> Json:
            raise InputError(
                "Weights are not served for download.",
                f"Call save_state, and then run `slicerl export {trainer.config.run_dir} OUT_DIR`.",
            )

        return await self._in_order(http, refuse)

    async def _create_sampler(self, http: web.Request) -> Json:
        request = await _body(http, types.CreateSamplingSessionRequest)
        self._experiment.check_base_model(request.base_model)
        run_step = None
        if request.model_path is not None:
            run_step = await asyncio.to_thread(self._saves.find, request.model_path)
            run = await asyncio.to_thread(self._saves.run, run_step.run_id)
            self._experiment.check_base_model(run.base_model)
        sampler = f"{request.session_id:.64}:sample:{request.sampling_session_seq_id}"
        self._samplers.setdefault(sampler, SamplingSession(run_step, request.model_path))
        return {"sampling_session_id": sampler}

    async def _describe_sampler(self, http: web.Request) -> Json:
        sampler = http.match_info["sampler"]
        path = self._sampler(sampler).path
        return {"sampler_id": sampler, "base_model": self._experiment.name, "model_path": path}

    async def _sample(self, http: web.Request) -> Json:
        request = await _body(http, types.SampleRequest)
        session = self._sampler(request.sampling_session_id)
        prompt = wire.read_prompt(request, self._experiment.limits)
        # `compute_logprobs` asks for one token too, and throws it away.
        only_scores = http.headers.get("x-sdk-method") == "SamplingClient.compute_logprobs"
        count = 0 if only_scores else request.num_samples
        if count:
            self._experiment.limits.checked([*prompt, 0], "The prompt, with a reply of one token,")
        request_id = f"{request.sampling_session_id}:reply:{request.seq_id}"
        promise = await self._started(
            http, request_id, lambda: self._clients.sample(session, request, prompt, count)
        )
        return promise | {"sample_sequence_ids": [f"{request_id}:{n}" for n in range(count)]}

    async def _retrieve(self, http: web.Request) -> _Result | web.Response:
        request_id = (await _body(http, types.FutureRetrieveRequest)).request_id
        task = self.futures.find(request_id)
        if task is None:
            raise ApiError("This server has no such request, or no longer.", status=404)
        await asyncio.wait([task], timeout=POLL_SECONDS)
        if not task.done():
            waiting = {"type": "try_again", "request_id": request_id, "queue_state": "active"}
            return web.json_response(waiting, status=408)
        if task.cancelled():
            return {"error": "The request was cancelled.", "category": "user"}
        if (error := task.exception()) is None:
            return task.result()
        if not isinstance(error, InputError | AlarmError | RunError):
            log.error("The request %s failed.", request_id, exc_info=error)
        category = "user" if isinstance(error, InputError) else "server"
        return {"error": _text(error), "category": category}

    async def _cancel(self, http: web.Request) -> Json:
        request_id = (await _body(http, types.FutureRetrieveRequest)).request_id
        if ":reply:" in request_id and (task := self.futures.find(request_id)):
            task.cancel()
        return {}

    async def _weights_info(self, http: web.Request) -> Json:
        path = str(read_json(await read_body(http)).get("tinker_path"))
        run_step = await asyncio.to_thread(self._saves.find, path)
        request = await asyncio.to_thread(self._saves.run, run_step.run_id)
        return {"base_model": request.base_model, **_lora_fields(request)}

    async def _describe_run(self, http: web.Request) -> Json:
        run_id = http.match_info["run"]
        request = await asyncio.to_thread(self._saves.run, run_id)
        saved = (await self._list_saved(http))["checkpoints"]
        newest = {one["checkpoint_type"]: one for one in reversed(saved)}
        return {
            "training_run_id": run_id,
            "base_model": request.base_model,
            "model_owner": "slicerl",
            "last_request_time": saved[0]["time"] if saved else datetime.now(UTC).isoformat(),
            "last_checkpoint": newest.get("training"),
            "last_sampler_checkpoint": newest.get("sampler"),
            "user_metadata": request.user_metadata,
            **_lora_fields(request),
        }

    async def _list_saved(self, http: web.Request) -> Json:
        saved = await asyncio.to_thread(self._saves.listed, http.match_info["run"])
        return {"checkpoints": [one.model_dump(mode="json") for one in saved]}

    async def _delete_saved(self, http: web.Request) -> Json:
        path = path_of(*(http.match_info[part] for part in ("run", "kind", "name")))
        await asyncio.to_thread(self._saves.remove, path)
        return {}

    def _sampler(self, sampler: str | None) -> SamplingSession:
        if sampler not in self._samplers:
            cause = f"There is no sampling client {sampler!r:.100}. None outlasts its server."
            raise InputError(cause, "Make one with create_sampling_client.")
        return self._samplers[sampler]

    async def _in_order(self, http: web.Request, work: _Work, at: _Sequenced | None = None) -> Json:
        """Starts work that waits for its turn among a training client's requests."""
        place = at or await _body(http, _Sequenced)
        self._clients.run(place.model_id)

        async def in_turn() -> _Result:
            async with self._clients.training(place.model_id, place.seq_id) as trainer:
                return await work(trainer)

        return await self._started(http, f"{place.model_id}:{place.seq_id}", in_turn)

    async def _started(
        self, http: web.Request, request_id: str, work: Callable[[], Coroutine[Any, Any, _Result]]
    ) -> Json:
        self.futures.start(request_id, await read_body(http), work)
        return {"request_id": request_id}


async def _answer(api_key: str | None, route: _Route, http: web.Request) -> web.Response:
    """Admits a request, and returns its route's result or refusal as the SDK reads those."""
    try:
        admit(http, api_key)
        if "Origin" in http.headers:  # Any web page could post to localhost unasked.
            raise ApiError("Web pages are not served.", status=403)
        result = await route(http)
    except ApiError as error:
        return web.json_response({"detail": error.message}, status=error.status)
    except (InputError, RunError) as error:
        return web.json_response({"detail": _text(error)}, status=400)
    if isinstance(result, bytes):
        return web.Response(body=result, content_type="application/x-protobuf")
    return web.json_response(result) if isinstance(result, dict) else result


async def _not_served(http: web.Request) -> Json:
    raise ApiError(f"slicerl does not serve {http.method} {http.path:.200}.", status=404)


async def _fixed_answer(http: web.Request) -> Json:
    return _FIXED_ANSWERS[http.path.removeprefix("/api/v1/")]


async def _create_session(http: web.Request) -> Json:
    """The id begins the names of its run directories, which then sort by their age."""
    return {"session_id": f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"}


async def _body[Body: pydantic.BaseModel](http: web.Request, kind: type[Body]) -> Body:
    return parse(kind, read_json(await read_body(http)))


def _lora_fields(request: types.CreateModelRequest) -> Json:
    assert request.lora_config
    matrices = request.lora_config.model_dump(exclude={"rank", "seed"})
    return {"is_lora": True, "lora_rank": request.lora_config.rank, **matrices}


def _text(error: BaseException) -> str:
    """The SDK shows an error on one line."""
    if isinstance(error, InputError):
        return " ".join(f"{part.cause} {part.remedy}" for part in error.parts())
    return str(error) if isinstance(error, AlarmError | RunError) else without_secrets(repr(error))
