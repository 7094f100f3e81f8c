"""The settings of each trainer: the server's own, with the adapters that a client asks for."""

import re
import sys

from tinker import types

from slicerl import storage
from slicerl.checkpoints.origins import find_model
from slicerl.config import settings
from slicerl.driver.experiment import Experiment
from slicerl.driver.serving import served_context
from slicerl.errors import InputError, raise_all
from slicerl.learner.own_loop.inputs import number
from slicerl.model.architecture import HEAD
from slicerl.preflight.trainer import check_trainer
from slicerl.redaction import without_secrets
from slicerl.tinker.wire import TokenLimits
from slicerl.worker.job import Job, Trainable

SMALLEST = types.LoraConfig(rank=1, train_mlp=False, train_unembed=False)
"""The adapters of a trainer that is opened just to sample the base model."""
_ALPHA = 32.0
"""Tinker's, at every rank. The cookbook's learning rates are chosen for it."""
_OF_CLIENTS = re.compile(
    r"checkpoint_minutes|keep_(best|every)|sampling\.(temperature|stop|ignore_eos)"
    r"|learner\.(optimizer|freeze|kl_coef|entropy_coef|reference_logprobs)"
)
"""The settings that would change what a client's calls mean."""


class ServedExperiment:
    """The one model that a server has, and where it computes. Making it checks its settings."""

    def __init__(self, values: settings.Flat) -> None:
        given = settings.build(values)
        self.name = without_secrets(given.model.name)
        self.root = storage.absolute(given.run_dir)
        self.architecture = find_model(given.model).architecture
        self._seed = given.seed
        context = served_context(given.sampling, self.architecture)
        kept = {name: value for name, value in values.items() if not _OF_CLIENTS.fullmatch(name)}
        self._values = kept | {
            "sampling.max_prompt_tokens": context - 1,
            "sampling.max_new_tokens": context - 1,
            "sampling.max_episode_tokens": context,
            "learner.lora_alpha": given.learner.lora_alpha or _ALPHA,
            # Only clients save and delete checkpoints.
            "checkpoint_every": sys.maxsize,
            "keep_checkpoints": sys.maxsize,
        }
        job = _checked(self._with_adapters(SMALLEST, f"{self.root}/first"))
        self.limits = TokenLimits(job.real_tokens, context)

    def check_base_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise InputError(
                f"This server has only the model {self.name}, and not {name!r:.200}.",
                "Ask for it by that name, or start a server with another --model.name.",
            )

    def for_adapters(self, lora: types.LoraConfig, run_dir: str) -> Experiment:
        """Returns the experiment of a trainer with these adapters, once that is known to fit."""
        values = self._with_adapters(lora, run_dir)
        _checked(values)
        return Experiment(values)

    def _with_adapters(self, lora: types.LoraConfig, run_dir: str) -> settings.Flat:
        return self._values | {
            "run_dir": run_dir,
            "seed": self._seed if lora.seed is None else lora.seed % 2**32,
            "learner.lora_rank": number("rank", lora.rank, 1, self.architecture.hidden, whole=True),
            "learner.lora_targets": self._targets(lora),
        }

    def _targets(self, lora: types.LoraConfig) -> list[str]:
        def is_wanted(name: str) -> bool:
            if name == HEAD:
                return lora.train_unembed
            _, _, index, own = name.split(".", 3)
            layer = self.architecture.layers[int(index)]
            if layer.mixer and own.startswith(f"{layer.names.mixer}."):
                return lora.train_attn and Trainable(has_lora=True).adapts(name)
            return lora.train_mlp

        wanted = filter(is_wanted, self.architecture.adaptable())
        patterns = {re.sub(r"^model\.layers\.\d+", "*", name) for name in wanted}
        if not patterns:
            remedy = "Set train_attn, train_mlp or train_unembed."
            raise InputError("The client asks for adapters on no matrix.", remedy)
        return sorted(patterns)


def _checked(values: settings.Flat) -> Job:
    found = check_trainer(values)
    raise_all(found.errors)
    assert found.job
    return found.job
