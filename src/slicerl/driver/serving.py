"""`slicerl serve`: the endpoint in front of `model.name`, on this host's devices."""

import asyncio
import dataclasses
import logging
import signal
import socket
from collections.abc import Callable

from slicerl.chat.conversation import Chat, read_template
from slicerl.checkpoints.export import borrowed_weights
from slicerl.checkpoints.origins import RunModel, find_model
from slicerl.concurrency import until_done
from slicerl.config import ClusterConfig, Config, SamplingConfig, settings
from slicerl.devices.backend import keep_freed_memory, local_platform
from slicerl.driver.debug import Process
from slicerl.errors import raise_all
from slicerl.model.architecture import Architecture
from slicerl.preflight.settings import check_8_bit_types
from slicerl.preflight.template import check_template
from slicerl.rollout.apis.transport import admit, listening, serving
from slicerl.rollout.endpoint import ServedModel, make_app
from slicerl.worker.job import Job

CONTEXT = 4096
"""The default context. sampling.max_episode_tokens overrides it, and the model's own caps it."""

log = logging.getLogger(__name__)


def serve(
    values: settings.Flat, host: str, port: int, api_key: str | None, on_url: Callable[[str], None]
) -> None:
    """Serves the model until Ctrl-C or SIGTERM. `on_url` gets the base URL once it is warm."""
    with listening(host, port, api_key) as (bound, address):
        job = _job(settings.build(values))
        if local_platform(job.config.cluster.platform) == "cpu":
            keep_freed_memory()
        with borrowed_weights(job) as job, Process(job) as process:
            log.info("Loading %s, for up to %d tokens.", job.config.model.name, job.episode_tokens)
            model = ServedModel(job, process.sampler())
            asyncio.run(_serve(model, bound, api_key, lambda: on_url(f"{address}/v1")))


def served_context(sampling: SamplingConfig, architecture: Architecture) -> int:
    """Returns the most tokens of a served sequence. Raises InputError if the model has fewer."""
    for_training = sampling.max_prompt_tokens + sampling.max_new_tokens
    usual = min(max(CONTEXT, for_training), architecture.context)
    context = sampling.max_episode_tokens or usual
    raise_all(architecture.check_length(context))
    return context


def _job(given: Config) -> Job:
    """Returns the job for serving: an experiment's model and sampling, with longer sequences."""
    source = find_model(given.model, streams=False)
    if isinstance(source, RunModel):
        given = dataclasses.replace(given, model=source.prompted_as_trained(given.model))
    template = read_template(given.model)
    chat = Chat(source.files, given.model, template)
    errors, warnings = check_template(chat, [])
    for warning in warnings:
        log.warning(warning)
    sampling = given.sampling
    raise_all(errors)
    context = served_context(sampling, source.architecture)
    sampling = dataclasses.replace(
        sampling,
        max_prompt_tokens=context - 1,
        max_new_tokens=context - 1,
        max_episode_tokens=context,
        max_turns=1,
    )
    cluster = ClusterConfig(
        mode="debug",
        platform=given.cluster.platform,
        check_fit=given.cluster.check_fit,
        self_test=given.cluster.self_test,
    )
    config = Config(model=given.model, sampling=sampling, cluster=cluster)
    raise_all(check_8_bit_types(config))
    return Job(config, source, template, chat.stop_ids, chat.vocab_size, 1)


async def _serve(
    model: ServedModel, bound: socket.socket, api_key: str | None, on_up: Callable[[], None]
) -> None:
    ready = asyncio.Event()
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)

    async def listen() -> None:
        await ready.wait()
        app = make_app(lambda _request, _name: model, "", lambda request: admit(request, api_key))
        async with serving(app, bound):
            on_up()
            await stopped.wait()

    await until_done(stopped.wait(), listen(), model.run(ready.set))
