"""What the pass through the layers leaves for the backward pass, and what that pass makes."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

from slicerl.devices.mesh import weight_sharding
from slicerl.kernels.accumulation import TrainingWeight
from slicerl.kernels.interface import Targets
from slicerl.kernels.keep import Keep
from slicerl.learner.memory import RowLayout
from slicerl.learner.packing import empty_microbatch
from slicerl.learner.programs import LearnerPrograms, LearnerSpec
from slicerl.model.decoder import PolicyLogits
from tests import engines, tiny


def traced(programs):
    """The program of one microbatch, without what is never used."""
    _, arguments = programs.calls(empty_microbatch(1, 512))["accumulate"]
    return used(jax.make_jaxpr(lambda *given: programs._accumulate(*given)[0])(*arguments).jaxpr)


def used(program):
    return partial_eval.dce_jaxpr(program, [True] * len(program.outvars))[0]


def operations(program):
    for step in program.eqns:
        yield step
        for inner in jaxprs_in_params(step.params):
            yield from operations(inner)


@pytest.mark.parametrize(
    ("kernels", "values"),
    [
        ("tpu", {"model.dtype": "bfloat16"}),
        ("tpu", {"learner.lora_rank": 2}),
        ("cpu", {"learner.lora_rank": 2}),
        ("cpu", {}),
    ],
)
def test_no_second_copy_of_the_layers_weights_is_kept(tmp_path, kernels, values):
    job = engines.make_job(tiny.make_model(tmp_path, "qwen3_moe"), values)
    programs = LearnerPrograms(LearnerSpec.of(job), engines.make_kernels(kernels))
    program = traced(programs)
    matrices = {leaf.shape for leaf in programs.leaves.values() if leaf.stacked}
    matrices = {shape for shape in matrices if len(shape) > 2}
    layers = next(iter(matrices))[0]
    scans = [step for step in program.eqns if step.primitive.name == "scan"]
    forward = next(scan for scan in scans if scan.params["length"] == layers)
    # What has an axis more than in one layer's step is stacked up. The rest is only carried along.
    pairs = zip(forward.outvars, forward.params["jaxpr"].outvars, strict=True)
    kept = {whole.aval.shape for whole, step in pairs if whole.aval.ndim > step.aval.ndim}
    assert kept
    assert not kept & matrices


def dense_programs(folder, keep, values=None):
    job = engines.make_job(tiny.make_model(folder, "qwen3"), values or {})
    return LearnerPrograms(LearnerSpec.of(job), engines.make_kernels("gpu"), RowLayout(keep=keep))


def test_each_level_spares_the_backward_pass_more_matmuls(tmp_path):
    def matmuls(keep):
        steps = operations(traced(dense_programs(tmp_path / keep.name, keep)))
        return sum(step.primitive.name == "dot_general" for step in steps)

    # Of a layer's seven, the backward pass never needs the result of the MLP's down projection.
    least = matmuls(Keep.MATMULS)
    levels = Keep.ATTENTION, Keep.PROJECTIONS, Keep.GATE
    assert [matmuls(keep) - least for keep in levels] == [6, 2, 1]


def test_no_whole_weight_is_cast_zeroed_or_added(tmp_path):
    programs = dense_programs(tmp_path, Keep.MATMULS, {"model.dtype": "bfloat16"})
    whole = {weight.shape for weight in programs.trained.values() if weight.ndim > 2}
    made_by = {
        step.primitive.name
        for step in operations(traced(programs))
        if any(getattr(result.aval, "shape", None) in whole for result in step.outvars)
    }
    assert "dynamic_update_slice" in made_by
    assert not made_by & {"convert_element_type", "broadcast_in_dim", "add", "add_any"}


@pytest.mark.parametrize("chips", [1, 2])
def test_the_tpus_head_adds_each_slices_gradient_where_it_lies_in_the_sum(chips):
    """No array as large as the head is made, such as a padded copy or a whole gradient."""
    vocab, embed = 5000, 24
    kernels = engines.make_kernels("tpu", chips, chips)
    sharding = weight_sharding([("vocab", vocab), ("embed", embed)], kernels.mesh, fsdp=True)
    ids = jnp.zeros((chips, 1024), int)

    def added(total, hidden, values):
        total = jax.new_ref(total)

        def loss(hidden, values):
            head = TrainingWeight(values, total, sharding=sharding if chips > 1 else None)
            targets, to_logits = Targets(hidden, ids, ids == 0), PolicyLogits(1, vocab, vocab)
            return kernels.head_logprobs(targets, head, to_logits, with_entropy=False)[0].sum()

        return jax.grad(loss, (0, 1))(hidden, values)[0], jax.freeze(total)

    hidden = jnp.zeros((chips, 1024, embed), jnp.bfloat16)
    values = jnp.zeros((vocab, embed), jnp.bfloat16)
    program = used(jax.make_jaxpr(added)(values.astype(jnp.float32), hidden, values).jaxpr)
    made_by = {
        step.primitive.name
        for step in operations(program)
        for result in step.outvars
        if result.aval.shape[-1:] == (embed,) and result.aval.size >= vocab * embed
    }
    views = {"new_ref", "get", "swap", "freeze", "reshape", "sharding_constraint"}
    assert made_by - views - {"scan", "custom_vjp_call"} == {"dynamic_update_slice"}
