"""Suites for tiny models, and sets whose kernels are broken on purpose."""

import dataclasses

import jax
import jax.numpy as jnp

from slicerl.devices.hardware import Hardware
from slicerl.kernels.xla import XlaKernels
from slicerl.learner.sizes import learner_sizes
from slicerl.sampler.sizes import sampler_sizes
from slicerl.selftest.suite import Suite
from tests import engines

CPU = Hardware("cpu", 1)
SMALL = {"sampling.slots": 8, "learner.microbatch_tokens": 256}


def suites(model, kernels="xla", values=None):
    """The learner's and the sampler's. `kernels` is a set's name, or a class."""
    name = kernels if isinstance(kernels, str) else kernels.name
    job = engines.make_job(model, {"model.kernels": name, **SMALL, **(values or {})})
    chosen = engines.make_kernels(name)
    if not isinstance(kernels, str):
        chosen = kernels(chosen.mesh, "cpu")
    learner = Suite.of_learner(job, chosen, learner_sizes(job, CPU))
    return learner, Suite.of_sampler(job, chosen, sampler_sizes(job, CPU))


def only(name, *both):
    """The suite of that one kernel."""
    (suite,) = [one for one in both if name in one.names]
    return dataclasses.replace(suite, make_cases=lambda: suite.cases_of(name))


class SeesOneTooMany(XlaKernels):
    """The first token of each reply also sees the reply before it."""

    def packed_attention(self, visible_until, longest, window=None):
        return super().packed_attention(visible_until + 1, longest, window)


class WrongGradient(XlaKernels):
    """The output is right, and the keys' gradient is a twentieth too large."""

    def packed_attention(self, *arguments):
        attend = super().packed_attention(*arguments)

        def wrong(q, k, v, sinks=None):
            return attend(q, k + 0.05 * (k - jax.lax.stop_gradient(k)), v, sinks)

        return wrong


class DoesNotCompile(XlaKernels):
    def attention_metadata(self, contexts):
        if contexts.is_decoding:
            raise NotImplementedError("unsupported shape cast")
        return super().attention_metadata(contexts)


class WritesAnotherPage(XlaKernels):
    """The output is right, and one token of another sequence is lost."""

    def paged_attention(self, *arguments):
        output, cache = super().paged_attention(*arguments)
        return output, cache._replace(entries=cache.entries.at[7, :, :, 3].set(0))


class OneNan(XlaKernels):
    def head_logprobs(self, *arguments, **options):
        scores = super().head_logprobs(*arguments, **options)
        return scores._replace(entropy=scores.entropy.at[0, 9].set(jnp.nan))


class RoundsToBfloat16(XlaKernels):
    def head_logprobs(self, targets, *arguments, **options):
        rounded = jax.lax.reduce_precision(targets.hidden, 8, 7)
        return super().head_logprobs(targets._replace(hidden=rounded), *arguments, **options)


class LosesAPair(XlaKernels):
    def training_experts(self, x, ids, *arguments):
        return super().training_experts(x, ids.at[0, 3].set(-1), *arguments)


class KeepsOldStates(XlaKernels):
    def decoding_delta(self, inputs, filters, pool, indices):
        output, new = super().decoding_delta(inputs, filters, pool, indices)
        return output, new._replace(recent=pool.recent)
