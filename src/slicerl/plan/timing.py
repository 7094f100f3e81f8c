"""Models the seconds that the chips take to train, decode, prefill and pass on weights.

Each part runs at a stated share of its published peak rate. Nothing here was measured on a TPU,
and docs/renting.md says what the shares rest on.
"""

import bisect
import functools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from slicerl.devices.hardware import SliceType
from slicerl.learner.sizes import LearnerSizes, learner_sizes
from slicerl.model.architecture import Architecture
from slicerl.plan.bounds import full_lengths, training_attention_flops, training_flops
from slicerl.plan.target import GENERATIONS
from slicerl.sampler.sizes import CacheBytes, bytes_per_weight, sampler_sizes
from slicerl.worker.job import Job

EFFICIENCIES = {"arithmetic": 0.4, "memory": 0.55, "links": 0.6}
"""The share of its peak rate at which each part of a chip is taken to run."""
_ROW_FILL = 0.9
"""The share of a packed row that is not padding."""
_COLLECTIVE_SECONDS = 10e-6
"""What a sum over several chips takes, beside its bytes."""
_HOST_BYTES_PER_SECOND = 2e9
"""The rate at which a host sends or receives weights through Ray's object store."""
_CHIPS_ON_A_HOST = 4
_LINKS = {
    # Published bytes a second: one way over a link between chips, and a chip's part of the network.
    "v4": (45e9, 6.25e9),
    "v5litepod": (45e9, 3.125e9),
    "v5p": (90e9, 6.25e9),
    "v6e": (90e9, 12.5e9),
    "v7x": (90e9, 12.5e9),
}


class _Rates(NamedTuple):
    """The FLOPs or bytes that one device of a slice is taken to reach in a second."""

    flops: float
    memory: float
    links: float
    network: float

    @staticmethod
    def of(kind: SliceType) -> "_Rates":
        chip = kind.chip
        peak = GENERATIONS[chip.generation]
        link, network = _LINKS[chip.generation]
        # A collective uses one link along each axis. Few slices have the links that close a ring.
        axes = max(1, sum(side > 1 for side in chip.topologies()[kind.chips]))
        return _Rates(
            EFFICIENCIES["arithmetic"] * peak.flops / chip.devices,
            EFFICIENCIES["memory"] * peak.bandwidth / chip.devices,
            EFFICIENCIES["links"] * axes * link / chip.devices,
            EFFICIENCIES["links"] * network / chip.devices,
        )


class TrainingTime(NamedTuple):
    """The learner's seconds for one step. Its traffic is taken not to overlap its arithmetic."""

    arithmetic: float
    between_chips: float
    between_slices: float
    microbatches: float
    """How many the episodes of one update fill. The last one is padded."""

    @property
    def seconds(self) -> float:
        return self.arithmetic + self.between_chips + self.between_slices


def training_time(job: Job, kind: SliceType, lengths: Sequence[int]) -> TrainingTime:
    """Returns the learner's time for a step whose replies' lengths are distributed like these."""
    config = job.config
    slices = config.cluster.learner_slices
    hardware = kind.hardware(slices)
    sizes = learner_sizes(job, hardware)
    rates = _Rates.of(kind)
    keep, row = sizes.layout.keep, max(sizes.lengths)
    prompt, _ = full_lengths(job)

    # A row holds a group's prompt once, so a group has it in each row that it takes.
    groups = config.sampling.prompts_per_step
    group = job.episodes_per_step // groups
    replies = group * fmean(lengths)
    prompts = min(group, math.ceil(replies / (row - prompt)))
    rows = min(job.episodes_per_step, groups * (replies + prompts * prompt) / (_ROW_FILL * row))
    filled = rows / (sizes.rows * config.learner.minibatches)
    passes = config.learner.updates_per_step
    updates = passes * config.learner.minibatches
    microbatches = updates * math.ceil(filled)

    attention = functools.partial(training_attention_flops, job, keep)
    flops = microbatches * sizes.rows * row * training_flops(job, keep)
    for_replies = fmean(length * attention(prompt + length / 2) for length in lengths)
    flops += passes * groups * (group * for_replies + prompts * prompt * attention(prompt / 2))
    gradient_bytes = 4 * job.trained_parameters / (sizes.mesh.data * sizes.mesh.model)
    return TrainingTime(
        flops / (hardware.devices * rates.flops),
        microbatches * _microbatch_traffic(job, sizes) / rates.links,
        updates * 2 * _from_others(slices) * gradient_bytes / rates.network,
        filled,
    )


def _microbatch_traffic(job: Job, sizes: LearnerSizes) -> float:
    """Returns the bytes that a device receives from the others of its slice for one microbatch."""
    model, mesh, layout = job.architecture, sizes.mesh, sizes.layout
    row = max(sizes.lengths)
    # Weights are gathered for the forward and the backward pass, and their gradient is scattered.
    passes = (2 if job.lora else 3) + job.extra_passes
    weights = (model.parameters - model.expert_parameters) * _from_others(mesh.data)
    experts = model.expert_parameters / layout.expert_parallel
    weights += experts * _from_others(mesh.data // layout.expert_parallel)

    # The rest is exchanged in the forward pass, in its recomputation and in the backward pass.
    activations = row / layout.sequence_parallel * model.hidden
    summed = _sums(model) * 2 * _from_others(mesh.model) * activations
    routed = model.routed_layers * 2 * (layout.expert_parallel - 1) * activations
    keys_and_values = 2 * sum(it.kv_heads * it.head_dim for it in model.attentions) / mesh.model
    along_row = row * keys_and_values + len(model.deltas) * 2 * activations
    exchanged = summed + routed + _from_others(layout.sequence_parallel) * along_row
    return job.item_bytes * (passes * weights / mesh.model + (3 + job.extra_passes) * exchanged)


def _sums(model: Architecture) -> int:
    """Returns how often tensor-parallel chips add up their parts: after each mixer and each MLP."""
    return sum(bool(layer.mixer) + bool(layer.mlp) for layer in model.layers)


class SamplerTime:
    """The seconds that one data-parallel rank of a rollout worker takes."""

    def __init__(self, job: Job, kind: SliceType) -> None:
        self.sizes = sizes = sampler_sizes(job, kind.hardware())
        model = job.architecture
        rates = _Rates.of(kind)
        devices = sizes.mesh.model
        self._model = model
        self._flops = devices * rates.flops
        self._memory = devices * rates.memory
        self._cache = CacheBytes.of(job, sizes, as_read=True)
        self._weight_bytes = bytes_per_weight(job)
        self._head = model.vocab_size * model.hidden
        self._layer_weights = functools.cache(model.layer_weights)
        sums = _sums(model) if devices > 1 else 0
        self._sums_latency = sums * _COLLECTIVE_SECONDS
        token_bytes = 2 * _from_others(devices) * model.hidden * job.item_bytes
        self._sums_of_token = sums * token_bytes / rates.links

    def decode(self, running: int, cached: float) -> float:
        """Returns the seconds of a step of `running` sequences, which read `cached` tokens in all.

        The matmuls take as long as reading their weights or as their arithmetic, whichever is more.
        """
        widths = self.sizes.widths
        at = bisect.bisect_left(widths, running)
        width = widths[at] if at < len(widths) else running
        read = self._weight_bytes * (self._layer_weights(running) + self._head) / self._memory
        arithmetic = 2 * width * (self._layer_weights(1) + self._head) / self._flops
        in_window = min(cached, running * (self.sizes.window or 0))
        cache = self._cache
        cache_bytes = cached * cache.token + in_window * cache.window_token
        cache_bytes += 2 * running * cache.state
        sums = self._sums_latency + width * self._sums_of_token
        return max(read, arithmetic) + cache_bytes / self._memory + sums

    def prefill(self, start: int, tokens: int) -> float:
        """Returns the seconds for so many tokens of a sequence, from position `start` on."""
        attention = self._model.attention_matmul_flops(start + tokens / 2, is_cached=True)
        flops = 2 * (self._layer_weights(1) + attention)
        return tokens * (flops / self._flops + self._sums_of_token)


def transfer_seconds(job: Job, learner: SliceType, rollout: SliceType, rank_devices: int) -> float:
    """Returns the seconds from an update until the workers have its weights.

    The learner's hosts each hand over their part, and a worker's host fetches what its chips hold.
    """
    sent = 1 / max(1, learner.chips // _CHIPS_ON_A_HOST)
    fetched = min(1, _CHIPS_ON_A_HOST * rollout.chip.devices / rank_devices)
    item_bytes = job.item_bytes if job.lora else bytes_per_weight(job)
    return (sent + fetched) * item_bytes * job.trained_parameters / _HOST_BYTES_PER_SECOND


def _from_others(devices: int) -> float:
    """Returns the share of an array that a device lacks, if it is divided among so many."""
    return 1 - 1 / devices
