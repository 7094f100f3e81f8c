"""Levanter's optimiser configs as `learner.optimizer`. Only runs that have one import this.

The learning rate, its schedule, weight decay and clipping are each set in one place: in the config
if it names them, and otherwise by the settings under `learner.`. Setting one in both is an error.
So a mapping never gets Levanter's defaults for them, which are meant for pre-training. A config
object names all of its fields.
"""

import copy
import dataclasses
import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import draccus
import jax
import jax.numpy as jnp
import optax
from levanter.optim.config import OptimizerConfig

from slicerl.algorithms.presets import scheduled_rate
from slicerl.config import Config, LearnerConfig, settings
from slicerl.errors import InputError, raise_all
from slicerl.learner.optimizer import PREFIX, ModuleTreeView, Optimizer, OptimizerSpec, Scalar, View
from slicerl.model.skeleton import Leaf, Skeleton
from slicerl.worker.job import Job, Trainable

_SCHEDULE_FIELDS = {
    "lr_schedule",
    "warmup",
    "decay",
    "min_lr_ratio",
    "rewarmup",
    "cooldown",
    "cycle_length",
    "cycles",
    "haps",
}
_SCHEDULE_SETTINGS = ("warmup_steps", "decay", "min_learning_rate")
_SHARED_SETTINGS = ("learning_rate", "weight_decay", "max_grad_norm")
_ADAMW_SETTINGS = {"beta1": "beta1", "beta2": "beta2", "adam_epsilon": "epsilon"}
"""For each setting that only the built-in AdamW reads, Levanter's name for it."""

_WEIGHT_DECAY_FIELDS = ("weight_decay", "weight_decay_modules", "default_weight_decay_mask")
_UNREAD_FIELDS = {
    "adamH": _WEIGHT_DECAY_FIELDS,
    "adopt": ("schedule_list",),
    "cautious": ("gamma",),
    "lion": ("epsilon",),
    "mini": ("lr", "nesterov"),
    "muon": ("lr",),
    "muonH": _WEIGHT_DECAY_FIELDS,
    "scion": ("lr",),
    "soap": ("schedule_list",),
}
"""Fields that Levanter declares and never reads."""

_FOR_OTHER_MODELS = "grug_muon"
_KEEP_NORMS = ("adamH", "muonH")
_MIX_EXPERTS = ("adamH", "kron", "mini", "muonH", "soap")
"""These take only the first axis of an array for a stack, and so cannot tell experts apart."""

# Levanter's scion and rmsprop call `jax.tree.map` by an old name, which JAX has removed.
vars(jax).setdefault("tree_map", jax.tree.map)


class LevanterOptimizer(OptimizerSpec):
    """The Levanter config in a run's settings. Raises InputError for all that is wrong with it."""

    def __init__(self, run: Config) -> None:
        learner = run.learner
        given = learner.optimizer
        if isinstance(given, Mapping):
            config = _decode(given)
            named = set(given)
        else:
            config = given
            named = _field_names(config)
        self.type = _type_name(config)
        raise_all([*_check_fields(config, self.type), *_check_conflicts(learner, config, named)])

        # Levanter's own clipping stays off unless it is named, since the learner has clipped.
        inherited = {
            "learning_rate": learner.learning_rate,
            "weight_decay": learner.weight_decay,
            "adam_lr": config.learning_rate if "learning_rate" in named else learner.learning_rate,
            "max_grad_norm": None,
        }
        missing = (_field_names(config) - named) & inherited.keys()
        self.config = dataclasses.replace(config, **{name: inherited[name] for name in missing})
        # Several optimisers have state of one layout, and must not resume from each other's.
        self.prefix = f"{PREFIX}{self.type}/"
        self.clips_gradient = "max_grad_norm" in named
        self._has_own_schedule = bool(named & _SCHEDULE_FIELDS)
        self._learner = dataclasses.replace(learner, learning_rate=self.config.learning_rate)
        self._steps = run.steps

    def learning_rate(self, step: int) -> float:
        if self._has_own_schedule:
            return float(self.config.lr_scheduler(self._steps)(step))
        return scheduled_rate(self._learner, step, self._steps)

    def build(self, learning_rate: Scalar) -> optax.GradientTransformation:
        """Builds it with `learning_rate` in place of its schedule.

        Levanter's schedule would count updates, and fall behind the run when a step makes none.
        """
        peak = self.config.learning_rate

        def constant_schedule(steps: int, override_lr: float | None = None) -> optax.Schedule:
            # `override_lr` is the peak of a second rate, such as Muon's `adam_lr`.
            ratio = 1.0 if override_lr in (None, peak) else override_lr / peak
            return lambda count: jnp.float32(ratio) * learning_rate

        config = copy.copy(self.config)
        vars(config)["lr_scheduler"] = constant_schedule
        return config.build(self._steps)

    def view(self, skeleton: Skeleton, trained: list[Leaf], trainable: Trainable) -> View:
        return ModuleTreeView(skeleton, trained)

    def check_on_model(self, job: Job) -> None:
        """Raises InputError unless it can train the job's model. It starts no JAX back end."""
        skeleton = Skeleton(job.architecture, stacked=True, lora=job.lora)
        trainable = job.trainable
        trained = [leaf for leaf in skeleton.leaves.values() if trainable.any_of(leaf.tensor_names)]
        if job.lora and self.type in _KEEP_NORMS:
            raise InputError(
                f"The optimiser {self.type} keeps each matrix's norm, so LoRA's second factor "
                "would stay at zero.",
                f"Use {self.type.removesuffix('H')}, or set learner.lora_rank to 0.",
            )
        if self.type in _MIX_EXPERTS and any("expert" in dict(leaf.axes) for leaf in trained):
            raise InputError(
                f"The optimiser {self.type} would treat all the experts of a layer as one tensor.",
                "Use another, such as muon or adam, or put the experts in learner.freeze.",
            )

        def first_update(weights: dict[str, jax.Array]) -> object:
            if self._has_own_schedule:
                self.config.lr_scheduler(self._steps)(0)
            optimizer = Optimizer.abstract(self, job)
            return optimizer.update(weights, optimizer.init(weights), weights, 1.0, 0.0)

        weights = {leaf.name: jax.ShapeDtypeStruct(leaf.shape, jnp.float32) for leaf in trained}
        try:
            jax.eval_shape(first_update, weights)
        except Exception as error:  # Levanter checks most values only by using them.
            raise InputError(
                f"The optimiser {self.type} cannot make an update: "
                f"{type(error).__name__}: {error!s:.300}",
                f"Check the fields of learner.optimizer against {_class_name(type(self.config))}.",
            ) from error


def _decode(given: Mapping[str, Any]) -> OptimizerConfig:
    """Returns the config that a mapping with a `type` describes."""
    classes = OptimizerConfig.get_known_choices()
    fields = dict(given)
    kind = fields.pop("type")
    if kind not in classes:
        usable = sorted(classes.keys() - {_FOR_OTHER_MODELS})
        cause = f"learner.optimizer has the type {kind!r:.60}, which Levanter does not know."
        raise InputError(cause, f"{_suggestion(kind, usable)}The types are {', '.join(usable)}.")
    raise_all(_check_mapping(kind, classes[kind], fields))
    try:
        return draccus.decode(classes[kind], fields)
    except Exception as error:  # Each config's `__post_init__` raises what it likes.
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(
            f"learner.optimizer is not a valid {kind} config: {cause:.300}",
            f"Check its fields against {_class_name(classes[kind])}.",
        ) from error


def _check_mapping(kind: str, cls: type, given: Mapping[str, Any]) -> Iterator[InputError]:
    """Finds unknown fields, and the wrong values that draccus would let pass."""
    types = {field.name: field.type for field in dataclasses.fields(cls)}
    usable = sorted(types.keys() - set(_UNREAD_FIELDS.get(kind, ())))
    for name, value in given.items():
        if name not in types:
            hint = _suggestion("learning_rate" if name == "lr" else name, usable)
            cause = f"learner.optimizer.{name:.60} is not a field of {kind}."
            yield InputError(cause, f"{hint}Its fields are {', '.join(usable)}.")
        elif types[name] in (int, float) and name != "max_grad_norm" and not _is_amount(value):
            cause = f"learner.optimizer.{name} is {value!r:.60}."
            yield InputError(cause, "Give a number that is not negative.")


def _check_fields(config: OptimizerConfig, kind: str) -> Iterator[InputError]:
    """Finds what Levanter would ignore in a config, and what cannot work here."""
    if kind == _FOR_OTHER_MODELS:
        yield InputError(
            f"The optimiser {kind} is for models of plain arrays, and would take this model's "
            "stacked norms for matrices.",
            "Use muon.",
        )
    for name in _UNREAD_FIELDS.get(kind, ()):
        if getattr(config, name) != getattr(type(config), name):
            cause = f"learner.optimizer.{name} would have no effect: {kind} never reads it."
            yield InputError(cause, "Set learning_rate instead." if name == "lr" else "Remove it.")
    if getattr(config, "skip_bad_steps", False):
        yield InputError(
            "learner.optimizer.skip_bad_steps judges a step by its loss, "
            "which in RL does not say whether the step is bad.",
            "Remove it. A step whose gradient is not finite is always skipped.",
        )


def _check_conflicts(
    learner: LearnerConfig, config: OptimizerConfig, named: Collection[str]
) -> Iterator[InputError]:
    """Finds the settings under `learner.` that the config would leave without effect."""
    written = settings.written(learner)
    kind = _type_name(config)
    reasons = {}
    for name in _SHARED_SETTINGS:
        if name in named and written.get(name) not in (None, getattr(config, name)):
            reasons[name] = f"learner.optimizer has its own {name}, {getattr(config, name)}"
    if "weight_decay" in _UNREAD_FIELDS.get(kind, ()) and learner.weight_decay:
        reasons["weight_decay"] = f"{kind} has no weight decay"
    if own := sorted(_SCHEDULE_FIELDS.intersection(named)):
        which = f" ({', '.join(own)})" if isinstance(learner.optimizer, Mapping) else ""
        reason = f"learner.optimizer has a schedule of its own{which}"
        reasons |= dict.fromkeys(written.keys() & _SCHEDULE_SETTINGS, reason)
    for name, reason in sorted(reasons.items()):
        cause = f"learner.{name} would have no effect, because {reason}."
        yield InputError(cause, "Set it in only one of the two places.")

    for name in sorted(written.keys() & _ADAMW_SETTINGS.keys()):
        field = _ADAMW_SETTINGS[name]
        remedy = (
            f"Set learner.optimizer.{field} instead." if hasattr(config, field) else "Remove it."
        )
        cause = f"learner.{name} would have no effect, because it is the built-in AdamW's."
        yield InputError(cause, remedy)


def _type_name(config: OptimizerConfig) -> str:
    """Returns the name that its class is registered under, or else the class's own."""
    names = {cls: name for name, cls in OptimizerConfig.get_known_choices().items()}
    return names.get(type(config), type(config).__name__)


def _field_names(config: OptimizerConfig) -> set[str]:
    return {field.name for field in dataclasses.fields(config)}


def _class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= 0


def _suggestion(name: str, known: list[str]) -> str:
    by_lower_case = {one.lower(): one for one in known}
    close = difflib.get_close_matches(name.lower()[:60], by_lower_case, n=1)
    return f"Did you mean {by_lower_case[close[0]]}? " if close else ""
