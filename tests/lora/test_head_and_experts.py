"""LoRA on the head and on routed experts, against what PEFT computes."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from slicerl.checkpoints import tensors
from slicerl.checkpoints.export import export
from slicerl.checkpoints.origins import find_model
from slicerl.checkpoints.store import Checkpoint
from slicerl.config import ModelConfig
from slicerl.devices.mesh import distribute_own_rows
from slicerl.errors import InputError
from slicerl.learner.packing import empty_microbatch
from slicerl.learner.programs import LearnerPrograms, LearnerSpec
from slicerl.preflight.settings import check_recipe
from slicerl.types import Piece
from slicerl.weights import peft, pieces
from slicerl.weights.source import read_architecture
from tests import engines, oracle, reference, runs, tiny
from tests.checkpoints.handmade import run_with
from tests.kernels.helpers import slow
from tests.learner import batches
from tests.lora import stored
from tests.plan.cases import plan, results, sequences_of
from tests.reference import adapters, cases

EVERYTHING = ["*", "lm_head", "*.experts.*"]


def job_of(case, folder, values):
    trained = adapters.TRAINED[case]
    lora = {
        "learner.lora_rank": adapters.RANK,
        "learner.lora_alpha": adapters.ALPHA,
        "learner.lora_targets": EVERYTHING,
        "learner.kl_coef": trained.kl_coef,
        "learner.entropy_coef": trained.entropy_coef,
        "learner.microbatch_tokens": 168,
    }
    model = tiny.make_model(folder / "model", trained.variant)
    return engines.make_job(model, batches.SGD | batches.AT_TEMPERATURE | lora | values)


def factors_of(job):
    shapes = job.architecture.adapter_shapes(adapters.RANK)
    return {name: adapters.factor(name, shape) for name, shape in shapes.items()}


def learner_of(job, folder, devices):
    shards = [(Piece(name, pieces.whole(a.shape)), a) for name, a in factors_of(job).items()]
    files = tensors.to_folder(shards, str(folder / "policy"), "host-0000")
    return engines.Learner(job, devices, Checkpoint(str(folder / "policy"), 0, tuple(files), {}))


def datums_of(case):
    sequences = cases.batch()
    ends = np.cumsum([len(sequence.said) for sequence in sequences])
    recorded = np.split(stored.results(case)["recorded"], ends[:-1])
    return [
        engines.datum(s.asked, s.said, logprobs, s.advantage, 1 / (12 * len(s.said)), s.group)
        for s, logprobs in zip(sequences, recorded, strict=True)
    ]


@pytest.mark.parametrize(
    ("case", "kernels", "devices", "layout"),
    [
        ("granitemoe", "cpu", 1, {}),
        slow("tied", "cpu", 4, {"tensor_parallel": 2, "sequence_parallel": 2}),
        slow("gpt_oss", "cpu", 4, {"tensor_parallel": 2, "expert_parallel": 2}),
        slow("qwen3_moe_mixed", "xla", 1, {}),
        slow("granitemoe", "tpu", 1, {}),
        slow("granitemoe", "tpu", 4, {"tensor_parallel": 2, "expert_parallel": 2}),
        slow("granitemoe", "gpu", 1, {}),
        slow("tied", "gpu", 4, {"tensor_parallel": 2}),
        pytest.param("gpt_oss", "auto", 1, {}, marks=[pytest.mark.slow, pytest.mark.accelerator]),
    ],
)
def test_the_learner_has_pefts_loss_and_gradient(tmp_path, case, kernels, devices, layout):
    values = {f"learner.{name}": size for name, size in layout.items()}
    job = job_of(case, tmp_path, values | {"model.kernels": kernels})
    learner = learner_of(job, tmp_path, devices)
    wanted = stored.results(case)
    metrics = learner.train(datums_of(case), 1.0)
    assert metrics.loss == pytest.approx(float(wanted["loss"]), abs=1e-5)
    gradient = reference.under(wanted, "gradient/")
    before, after = factors_of(job), learner.weights()
    assert after.keys() == gradient.keys()
    for name, expected in gradient.items():
        np.testing.assert_allclose(before[name] - after[name], expected, atol=3e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "kernels", "chips"),
    [("gpt_oss", "cpu", 1), ("tied", "xla", 4), ("granitemoe", "tpu", 2), ("granitemoe", "gpu", 2)],
)
def test_learner_and_sampler_have_pefts_logprobs(tmp_path, case, kernels, chips):
    values = {"model.kernels": kernels, "sampling.tensor_parallel": chips, "sampling.slots": 4}
    job = job_of(case, tmp_path, values | {"sampling.temperature": 1.0})
    learner = learner_of(job, tmp_path, 2)
    sampler = engines.make_sampler(job, learner.publish(), chips)
    logits = stored.results(case)["logits"][:, : tiny.TOKENS]
    wanted = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    tokens = reference.load("logits")["tokens"][: len(logits)].tolist()

    requests = [engines.request(end, tokens[:end], 1) for end in (2, 7, 12)]
    replies, _ = engines.generate(sampler, requests)
    for end, reply in replies.items():
        assert reply.logprobs[0] == pytest.approx(wanted[end - 1, reply.tokens[0]], abs=1e-4)
    (found,) = learner.forward([engines.datum(tokens[:1], tokens[1:], [0.0] * 11)])
    np.testing.assert_allclose(found[1:], wanted[np.arange(11), tokens[1:]], atol=1e-4)


@pytest.mark.parametrize("case", adapters.TRAINED)
def test_an_export_has_the_tensors_that_peft_itself_saves(tmp_path, case):
    job = job_of(case, tmp_path, {})
    factors = factors_of(job)
    changes = {}
    for name in job.architecture.adaptable():
        down, up = (factors[name.replace(".weight", f".lora_{part}.weight")] for part in "AB")
        changes[name] = peft.LowRank(down, up, 1.5)
    written, config = peft.to_peft(job.architecture, changes, job.lora)
    pefts = stored.tensors(case)
    np.testing.assert_equal({name: written[name] for name in pefts}, pefts)
    assert all("put_linear" in name for name in written.keys() - pefts.keys())
    config |= {"peft_type": "LORA", "base_model_name_or_path": str(tmp_path / "model")}
    adapter = stored.write(tmp_path, case, {name: one.copy() for name, one in written.items()})
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config))
    stored.assert_has_pefts_logits(stored.source(adapter), case)


@pytest.mark.parametrize(
    "variant", [one if one == "qwen3_5_moe" else slow(one) for one in ["tied", *tiny.FAMILIES]]
)
def test_both_exports_of_any_family_hold_the_adapters(tmp_path, variant):
    """tests/reference/exports.py holds what this leaves against PEFT."""
    model = tiny.make_model(tmp_path / "model", variant)
    base = stored.source(model)
    targets = ["*", "lm_head", "*.0.*.experts.*", "*.1.*.experts.up_proj"]
    lora = {"learner.lora_rank": adapters.RANK, "learner.lora_targets": targets}
    job = engines.make_job(model, lora)
    factors = factors_of(job)
    run_dir = run_with(model, factors, tmp_path, **lora)
    export(run_dir, f"{tmp_path}/export")
    export(run_dir, f"{tmp_path}/adapter", adapter=True)

    wanted = stored.weights(base)
    wanted.setdefault("lm_head.weight", wanted["model.embed_tokens.weight"])
    for name in filter(job.trainable.adapts, base.architecture.adaptable()):
        down, up = (factors[name.replace(".weight", f".lora_{part}.weight")] for part in "AB")
        wanted[name] = wanted[name] + 2 * up @ down
    for name in f"{tmp_path}/export", f"{tmp_path}/adapter":
        found = stored.weights(stored.source(name))
        assert found.keys() == wanted.keys()
        for tensor in wanted:
            np.testing.assert_allclose(found[tensor], wanted[tensor], atol=1e-6, err_msg=tensor)
    assert not find_model(ModelConfig(name=run_dir)).architecture.tied
    logits = oracle.logits(stored.source(name), wanted, reference.load("logits")["tokens"])
    np.save(tmp_path / "logits.npy", logits)


@pytest.mark.parametrize(
    ("targets", "adapted"),
    [
        (None, "down_proj gate_proj up_proj"),
        (["*", "*.mlp.*", "*_proj", "*head*"], "down_proj gate_proj up_proj"),
        (["*.down_proj", "lm_head"], "down_proj lm_head"),
        (["*.experts.up_proj", "*.gate_proj"], "experts.up_proj gate_proj"),
    ],
)
def test_only_a_pattern_that_spells_them_out_reaches_head_and_experts(tmp_path, targets, adapted):
    model = tiny.make_model(tmp_path, "qwen3_moe_mixed")
    job = engines.make_job(model, {"learner.lora_rank": 2, "learner.lora_targets": targets})
    names = filter(job.trainable.adapts, job.architecture.adaptable())
    found = {name.split("mlp.")[-1].removesuffix(".weight") for name in names if "attn" not in name}
    assert sorted(found) == adapted.split()


def test_a_pattern_that_would_reach_only_experts_is_told_to_name_them(tmp_path):
    values = {"learner.lora_rank": 2, "learner.lora_targets": ["*.q_proj", "*.up_proj"]}
    job = engines.make_job(tiny.make_model(tmp_path, "qwen3_moe"), values)
    (error,) = check_recipe(job, has_held_out=False)
    assert isinstance(error, InputError) and "'*.up_proj', which adapts nothing" in error.cause
    assert "model.layers.0.mlp.experts.up_proj.weight" in error.remedy


@pytest.mark.parametrize("targets", [None, ["*.0.*.q_proj", "lm_head", "*.experts.down_proj"]])
def test_plans_count_the_adapters_that_the_learner_holds(tmp_path, targets):
    job = job_of("granitemoe", tmp_path, {"learner.lora_targets": targets})
    programs = LearnerPrograms(LearnerSpec.of(job), engines.make_kernels("cpu"))
    assert job.trained_parameters == sum(one.size for one in jax.tree.leaves(programs.trained))


@pytest.mark.slow
def test_they_are_lowered_for_a_slice_of_tpus():
    lora = sequences_of(2048, lora_rank=8, lora_targets=EVERYTHING, expert_parallel=2)
    slices = {"cluster.learner_slice": "v6e-8", "cluster.rollout_slice": "v6e-4"}
    model = runs.ROOT / "benchmarks/configs/qwen3-30b-a3b-cut"
    planned = plan({"model.name": str(model)} | slices | lora)
    assert {"gmm_forward", "gmm_grad_weight"} <= set(planned.learner.kernels)
    assert planned.learner.fits and planned.rollout.fits


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_no_matmul_makes_the_gradient_of_a_frozen_head_or_expert(tmp_path, rank):
    model = tiny.make_model(tmp_path, "granitemoe", vocab_size=72, intermediate_size=40)
    targets = {"learner.lora_targets": EVERYTHING} if rank else {}
    job = engines.make_job(model, {"learner.lora_rank": rank} | targets)
    kernels = engines.make_kernels("cpu", data=2)
    programs = LearnerPrograms(LearnerSpec.of(job), kernels)
    batch = distribute_own_rows(empty_microbatch(2, 256, 0), kernels.mesh)
    accumulate, arguments = programs.calls(batch)["accumulate"]
    text = accumulate.lower(*arguments).compile().as_text()
    made = {tuple(sorted(shape)) for shape in results(text, "dot")}
    assert made & {(32, 72), (32, 40)} == (set() if rank else {(32, 72), (32, 40)})


@pytest.mark.slow
def test_a_run_on_a_tied_model_exports_untied_or_as_an_adapter(tmp_path):
    model = tiny.make_model(tmp_path / "model", "granitemoe")
    targets = ["lm_head", "*.1.*.experts.*", "*.0.*.experts.up_proj", "*.v_proj"]
    lora = {"learner__lora_rank": 2, "learner__lora_targets": targets, "learner__kl_coef": 0.01}
    given = runs.values(model, tmp_path, env__eval=None, learner__learning_rate=0.05, **lora)
    runs.train(given | {"steps": 3})
    export(given["run_dir"], f"{tmp_path}/merged")
    export(given["run_dir"], f"{tmp_path}/adapter", adapter=True)
    history = runs.train(given | {"steps": 4})
    steps = list(history.steps())
    assert steps[-1]["kl"] > 0.02
    assert all(row["mismatch_kl"] < 1e-8 for row in steps)

    merged = stored.source(tmp_path / "merged")
    assert not merged.architecture.tied
    assert read_architecture(ModelConfig(name=f"{tmp_path}/adapter")) == merged.architecture
    weights = stored.weights(merged)
    embedding = "model.embed_tokens.weight"
    np.testing.assert_equal(weights[embedding], load_file(f"{model}/model.safetensors")[embedding])
    for name, tensor in stored.weights(stored.source(tmp_path / "adapter")).items():
        np.testing.assert_allclose(tensor, weights[name], atol=1e-6, err_msg=name)
    for row in history.rollouts(3):
        start = row["sampled"].index(True)
        wanted = oracle.logprobs(merged, weights, row["tokens"][:start], row["tokens"][start:])
        np.testing.assert_allclose(row["logprobs"][start:], wanted, atol=1e-4)


def test_mambas_output_projection_which_peft_refuses_is_adapted_only_by_name(tmp_path):
    model = tiny.make_model(tmp_path, "nemotron_h")
    for targets, expected in (None, {"in_proj"}), (["*.out_proj"], {"out_proj"}):
        job = engines.make_job(model, {"learner.lora_rank": 2, "learner.lora_targets": targets})
        adapted = filter(job.trainable.adapts, job.architecture.adaptable())
        assert {name.split(".")[-2] for name in adapted if ".0." in name} == expected
