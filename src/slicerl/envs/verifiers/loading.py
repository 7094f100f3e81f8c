"""Loads an environment with each default that would reach a hosted service replaced or refused."""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic
import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import DEFAULT_PRIME_INFERENCE_URL, BaseClientConfig
from verifiers.v1.runtimes import E2BConfig, ModalConfig, PrimeConfig, SubprocessConfig
from verifiers.v1.tasksets.harbor import HarborTaskset
from verifiers.v1.utils import loaders
from verifiers.v1.utils.compile import validate_pairing

from slicerl.envs.verifiers import harness
from slicerl.envs.verifiers.runtime import SandboxConfig
from slicerl.errors import InputError

HARNESS = "slicerl_chat"
_HOSTED = (PrimeConfig, ModalConfig, E2BConfig)
_NO_SERVICE = "unset://give-this-client-a-base_url"

# verifiers finds a harness by the name of a top-level module.
sys.modules[HARNESS] = harness


def load(task: str, options: Mapping[str, Any], is_sandboxed: bool) -> vf.Env:
    """Loads a task's environment. `options` mixes those of its taskset and of the env itself."""
    # The default address of a judge that a task makes in its own code, which no setting shows.
    os.environ.setdefault("PRIME_INFERENCE_URL", _NO_SERVICE)
    try:
        config = _on_this_host(loaders.resolve_env_config(_nested(task, options)), is_sandboxed)
        for where, part in _parts(config, "env.task_args"):
            _refuse_if_hosted(where.replace(".taskset.", "."), part, options)
        env = loaders.load_environment(config)
        for agent in roles(env).values():
            chosen = loaders.load_harness(agent.harness)
            validate_pairing(chosen, type(env.taskset).task_type(), agent.runtime)
    except InputError:
        raise
    except pydantic.ValidationError as error:
        faults = [f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()]
        cause = f"env.task_args does not suit {task}: {'; '.join(faults)}."
        raise InputError(cause, "Give the options that the environment declares.") from None
    except Exception as error:
        raise InputError(
            f"verifiers cannot load env.task {task!r}: {type(error).__name__}: {error}",
            "Install the environment's package on every node. It must be written for verifiers.v1.",
        ) from error
    return env


def roles(env: vf.Env) -> dict[str, vf.AgentConfig]:
    """Returns the agents that the policy plays. The others have a client of their own."""
    agents = agent_config_fields(env.config)
    return {name: agent for name, agent in agents.items() if agent.client is None}


def _nested(task: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options as verifiers takes them, with the taskset's under `taskset`."""
    taskset_fields = loaders.taskset_config_type(task).model_fields.keys() - {"id"}
    env_fields = (
        loaders.env_config_type(task, options.get("id", "")).model_fields.keys() - taskset_fields
    )
    outer = {name: value for name, value in options.items() if name in env_fields}
    inner = {name: value for name, value in options.items() if name not in env_fields}
    return outer | {"taskset": {**inner, **outer.get("taskset", {}), "id": task}}


def _on_this_host(config: vf.EnvConfig, is_sandboxed: bool) -> vf.EnvConfig:
    """Puts the agents in our sandbox, and replaces their default harness by `ChatHarness`."""
    taskset = loaders.taskset_class(config.taskset.id)
    is_for_shell = issubclass(taskset, HarborTaskset) or taskset.task_type().NEEDS_CONTAINER
    changed = {}
    harnesses = config.agent_harnesses()
    for name, agent in agent_config_fields(config).items():
        if agent.model is not None and agent.client is None:
            raise InputError(
                f"The agent {name} is to be played by {agent.model}, and has no client for that.",
                f"Set env.task_args.{name}.client.base_url, or its model to null.",
            )
        chosen = harnesses[name]
        runtime = agent.runtime
        if isinstance(runtime, (*_HOSTED, SubprocessConfig)):
            runtime = SandboxConfig() if is_sandboxed else SubprocessConfig()
            is_default = chosen.id == "bash" and agent.harness is None
            if chosen.id == "null" or (is_default and not is_for_shell):
                chosen = vf.HarnessConfig(id=HARNESS, tool_timeout=chosen.tool_timeout)
        changed[name] = agent.model_copy(update={"harness": chosen, "runtime": runtime})
    return config.model_copy(update=changed)


def _parts(value: object, where: str) -> Iterator[tuple[str, object]]:
    """Yields a config and everything nested in it, each with its dotted name."""
    yield where, value
    if isinstance(value, pydantic.BaseModel | Mapping):
        for name, inner in dict(value).items():
            yield from _parts(inner, f"{where}.{name}")
    elif isinstance(value, list | tuple):
        for index, inner in enumerate(value):
            yield from _parts(inner, f"{where}.{index}")


def _refuse_if_hosted(where: str, part: object, options: Mapping[str, Any]) -> None:
    if isinstance(part, _HOSTED):
        raise InputError(
            f"{where} is a sandbox of a hosted service.",
            "Set its type to subprocess, which stands for env.sandbox, or to docker.",
        )
    if not isinstance(part, BaseClientConfig) or part.base_url in str(options):
        return
    if part.base_url in (DEFAULT_PRIME_INFERENCE_URL, _NO_SERVICE):
        raise InputError(
            f"{where} would call a hosted model, since it has no address of its own.",
            f"Set {where}.base_url to a server that you choose.",
        )
