"""`env.type: verifiers`. The package plays and scores each episode, against its endpoint."""

import asyncio
import contextlib
import contextvars
import functools
import importlib.metadata
import importlib.util
import inspect
import itertools
import json
import statistics
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from slicerl.envs.data.prompts import conversation
from slicerl.errors import GradingError, InputError, raise_all
from slicerl.sandbox.opening import Sandboxes
from slicerl.sandbox.spec import SandboxSpec
from slicerl.types import Message, Problem, Score, Split

_TURNS = 8
_ENDLESS_TASK_RANGES: dict[Split, tuple[int, int]] = {"eval": (0, 100), "train": (100, 10_100)}


@dataclass(frozen=True)
class Verifiers:
    """An installed `verifiers` environment, as a slicerl environment.

    `task_args["eval"]` holds the options that differ for evaluation, such as {"split": "test"}.
    """

    task: str | None = None
    task_args: dict[str, Any] = field(default_factory=dict)
    shared_process: ClassVar[bool] = True
    """The package's servers are started once, and serve all episodes of a worker."""

    @property
    def max_turns(self) -> int:
        env = self._unserved  # First, since it says what to install.
        from verifiers.v1 import SingleAgentEnv

        from slicerl.envs.verifiers.loading import HARNESS, roles

        agents = roles(env).values()
        is_plain = type(env) is SingleAgentEnv and not self._toolsets()
        is_plain = is_plain and all(agent.harness.id == HARNESS for agent in agents)
        return 1 if is_plain else sum(agent.max_turns or _TURNS for agent in agents)

    @property
    def needs_sandbox(self) -> bool:
        """Whether a harness, a tool or a hook of the task may run what the model wrote."""
        env = self._unserved
        import verifiers.v1 as vf

        from slicerl.envs.verifiers.runtime import is_sandboxed

        own = [one for one in env.taskset.task_type().__mro__ if one not in vf.Task.__mro__]
        hooks = [hook for one in own for hook in vars(one).values() if inspect.isfunction(hook)]
        has_hook = any("runtime" in inspect.signature(hook).parameters for hook in hooks)
        harnesses = [vf.load_harness(agent.harness) for agent in self._sandboxed_agents()]
        runs_code = any(has_hook or harness.EXECUTES_CODE for harness in harnesses)
        return runs_code or any(map(is_sandboxed, self._toolsets()))

    def problems(self, split: Split) -> list[Problem]:
        tasks = self._unserved.taskset
        if split == "eval" and "eval" in self.task_args:
            tasks = self._load(self.task_args["eval"] or {}).taskset
        elif split == "eval" and tasks.bounded:
            return []
        if not tasks.bounded:
            tasks = itertools.islice(tasks, *_ENDLESS_TASK_RANGES[split])
        from slicerl.envs.verifiers.runtime import refuse_image

        tasks = list(tasks)
        for task in tasks if self._sandboxed_agents() else ():
            refuse_image(task.data.image)
        return [
            Problem(task.key, _shown(task.data), task.data.model_dump(mode="json"))
            for task in tasks
        ]

    async def play(self, problem: Problem, policy: Any) -> Score:
        """Has the package play one episode. Of several agents, each task trains one, in turn.

        Their rewards may be opposed, so only the same role at the same task is comparable.
        """
        env = await asyncio.shield(self._serving(policy.sandboxes.spec))
        from verifiers.v1.clients import EvalClientConfig, ModelContext

        from slicerl.envs.verifiers.loading import roles

        kind = env.taskset.task_type()
        task = kind(kind.data_type().model_validate(problem.answer), env.config.taskset.task)
        # verifiers keeps a client for each address that it meets, so all episodes share one.
        base_url, model = policy.shared_endpoint()
        client = EvalClientConfig(base_url=base_url, api_key_var="SLICERL_NO_KEY")
        (slot,) = env.slots(task)
        with _providing(env, policy.sandboxes):
            episode = await env.run_slot(slot, ModelContext(model=model, client=client))
        if not env.complete(episode):
            errors = [episode.last_error, *(trace.last_error for trace in episode.traces)]
            causes = [f"{error.type}: {error.message}" for error in errors if error]
            raise GradingError(f"The episode of {self.task} failed. {' '.join(causes):.2000}")

        by_role = {
            role: traces
            for role, traces in episode.by_agent.items()
            if role in roles(env) and traces[0].agent.trainable
        }
        if not by_role:
            raise GradingError(f"No agent of {self.task} that is to be trained has played.")
        role = sorted(by_role)[(task.data.idx or 0) % len(by_role)]
        traces = by_role[role]
        if not any(trace.num_turns for trace in traces) and not policy.was_refused:
            raise GradingError(f"The episode of {self.task} ended before {role} had a turn.")
        policy.train_only({trace.id for trace in traces})
        return _score(traces)

    def __getstate__(self) -> dict[str, object]:
        return {"task": self.task, "task_args": self.task_args}

    @functools.cached_property
    def _unserved(self) -> Any:
        """The package's environment with no server running, for reading its tasks and config."""
        return self._load({})

    def _toolsets(self) -> list[Any]:
        return _toolsets_of(self._unserved.taskset)

    def _sandboxed_agents(self) -> list[Any]:
        from verifiers.v1.configs.agent import agent_config_fields

        from slicerl.envs.verifiers.runtime import SandboxConfig

        agents = agent_config_fields(self._unserved.config).values()
        return [agent for agent in agents if isinstance(agent.runtime, SandboxConfig)]

    def _load(self, changes: dict[str, Any], is_sandboxed: bool = True) -> Any:
        _check_installed()
        if not self.task:
            cause = "env.type verifiers needs env.task."
            raise InputError(cause, "Set it to the name of an installed environment.")
        from slicerl.envs.verifiers.loading import load

        options = {name: value for name, value in self.task_args.items() if name != "eval"}
        return load(self.task, options | changes, is_sandboxed)

    def _serving(self, sandbox: SandboxSpec) -> asyncio.Future[Any]:
        """Returns the package's environment with its servers, which run until this loop ends."""
        loop = asyncio.get_running_loop()
        served = _served.setdefault(loop, {})
        key = json.dumps([self.task, self.task_args, sandbox], default=str)
        if key not in served:
            ready = loop.create_future()
            # In a context of its own, so that it is no part of the episode that came first.
            holder = loop.create_task(self._serve(ready, sandbox), context=contextvars.Context())
            holder.add_done_callback(lambda _: served.pop(key))
            served[key] = _Served(ready, holder)
        return served[key].ready

    async def _serve(self, ready: asyncio.Future[Any], sandbox: SandboxSpec) -> None:
        try:
            env = await asyncio.to_thread(self._load, {}, sandbox.kind != "none")
            with _providing(env, Sandboxes(sandbox)):
                async with env.serving():
                    ready.set_result(env)
                    await asyncio.Event().wait()
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)


@dataclass(frozen=True)
class _Served:
    ready: asyncio.Future[Any]
    holder: asyncio.Task[None]


_served: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, _Served]] = (
    weakref.WeakKeyDictionary()
)


def _toolsets_of(taskset: Any) -> list[Any]:
    return taskset.toolsets(taskset.config) + taskset.task_type().toolsets(taskset.config.task)


@contextlib.contextmanager
def _providing(env: Any, sandboxes: Sandboxes) -> Iterator[None]:
    """Has the runtimes of the block use `sandboxes`. Raises if this host could give them none."""
    from slicerl.envs.verifiers.runtime import PROVIDER, Provider

    provider = Provider(sandboxes, _tool_packages(env))
    PROVIDER.set(None if sandboxes.spec.kind == "none" else provider)
    try:
        yield
    finally:
        raise_all(provider.refusals[:1])


@functools.lru_cache(16)
def _tool_packages(env: Any) -> tuple[str, ...]:
    """Returns the folder or file of each top-level module that a tool server is started from."""
    names = {type(one).__module__.partition(".")[0] for one in _toolsets_of(env.taskset)}
    modules = [sys.modules[name] for name in sorted(names)]
    paths = [next(iter(getattr(one, "__path__", ())), one.__file__) for one in modules]
    return tuple(path for path in paths if path and not path.startswith(sys.prefix))


def _check_installed() -> None:
    if importlib.util.find_spec("verifiers") is None:
        raise InputError(
            "env.type verifiers needs the package verifiers.",
            "Install slicerl with the extra `verifiers`, on every node.",
        )
    # pip brings it with Levanter. It is connectrpc's old name, and overwrites that one's files.
    if any(importlib.metadata.distributions(name="connect-python")):
        raise InputError(
            "verifiers cannot be imported while the package connect-python is installed.",
            "On every node, run `pip uninstall connect-python`, and then "
            "`pip install --force-reinstall --no-deps 'connectrpc<0.12'`.",
        )


def _shown(data: Any) -> list[Message]:
    """Returns a task's prompt for checks and transcripts, or its name if it has none."""
    if not isinstance(data.prompt, list):
        return conversation(data.prompt or data.name or "task", data.system_prompt)
    from verifiers.v1.dialects.chat import message_to_wire

    system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    return system + [message_to_wire(message) for message in data.prompt]


def _score(traces: list[Any]) -> Score:
    """Returns the mean over an agent's runs. Its parts are the metrics and unweighted rewards."""
    parts = defaultdict(list)
    for trace in traces:
        rewards = {name: reward.score for name, reward in trace.rewards.items() if reward}
        for name, value in (trace.metrics | rewards).items():
            if value is not None:
                parts[name].append(value)
    rewarded = [trace.reward for trace in traces if any(trace.rewards.values())]
    means = {name: statistics.fmean(values) for name, values in parts.items()}
    return Score(statistics.fmean(rewarded) if rewarded else None, means)
