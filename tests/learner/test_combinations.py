"""The learner's features in combination, against the slope of the NumPy pass's loss."""

import numpy as np
import pytest

from tests import engines, oracle, tiny
from tests.learner import batches

pytestmark = pytest.mark.slow

SHAPES = [(120, 40, 3), (128, 39), (100, 40, 1, 37), (125, 38), (70, 39), (90, 20)]
"""The lengths of each prompt and its replies. They take an accelerator more than one row."""


def sequences():
    random = np.random.RandomState(0)
    for group, (length, *replies) in enumerate(SHAPES):
        asked = random.randint(8, tiny.TOKENS, length)
        for count in replies:
            yield asked, random.randint(8, tiny.TOKENS, count), random.normal(), group


def own_loss(tokens):
    return -tokens.advantages * tokens.logprobs


def merged(job, weights):
    weights = dict(weights)
    for name in [name for name in weights if ".lora_A." in name]:
        update = weights[name.replace("lora_A", "lora_B")] @ weights[name]
        base = name.replace(".lora_A", "")
        weights[base] = weights[base] + update * job.lora.alpha / job.lora.rank
    return weights


def logprobs_of(job, weights):
    weights = merged(job, weights)
    return np.concatenate([oracle.logprobs(job, weights, *each[:2]) for each in sequences()])


KL = {"kl_coef": 0.5}
LORA = {"lora_rank": 2}
TP = {"tensor_parallel": 2}
POOLS = {"expert_parallel": 2}
SHARED_ROWS = {"sequence_parallel": 2}


@pytest.mark.parametrize(
    ("family", "kernels", "devices", "slices", "learner"),
    [
        ("tied", "gpu", 1, 1, KL | {"freeze": ["*.0.*", "*.k_proj.*"]}),
        ("tied", "gpu", 4, 2, KL | TP),
        ("granitemoe", "tpu", 1, 1, {"freeze": ["*.up_proj.*"], "keep_activations": "inputs"}),
        ("granitemoe", "cpu", 4, 2, SHARED_ROWS | POOLS | {"offload_activations": True}),
        ("gpt_oss", "gpu", 1, 1, KL | LORA | {"keep_activations": "attention"}),
        ("gpt_oss", "tpu", 1, 1, {"offload_activations": True, "keep_activations": "gate"}),
        ("gpt_oss", "gpu", 4, 1, TP | POOLS | {"freeze": ["*.self_attn.*_proj.*", "*embed*"]}),
        ("gpt_oss", "cpu", 1, 1, {"freeze": ["*embed*", "*norm*", "*.self_attn.*", "*router*"]}),
        ("olmo3", "gpu", 4, 2, LORA | SHARED_ROWS | {"lora_targets": ["*.1.*.v_proj", "*.mlp.*"]}),
        ("qwen3_5", "gpu", 2, 1, KL | LORA | TP | {"keep_activations": "projections"}),
        ("qwen3_5", "cpu", 2, 1, KL | TP | {"freeze": ["*.in_proj_qkv.*"]}),
        ("deepseek_v3", "cpu", 4, 1, KL | LORA | TP | SHARED_ROWS),
        ("gemma4_text", "cpu", 4, 1, TP | SHARED_ROWS | {"offload_activations": True}),
        ("nemotron_h", "xla", 4, 1, KL | TP | SHARED_ROWS | {"keep_activations": "inputs"}),
        ("nemotron_h_latent", "cpu", 4, 1, LORA | TP | POOLS),
    ],
)
def test_the_gradient_is_the_slope_of_the_loss(tmp_path, family, kernels, devices, slices, learner):
    values = {f"learner.{name}": value for name, value in learner.items()}
    values |= batches.SGD | {"model.kernels": kernels, "learner.loss": own_loss}
    values = {"learner.microbatch_tokens": 256, "learner.replay_routing": False} | values
    job = engines.make_job(tiny.make_model(tmp_path, family), values)
    datums = [
        engines.datum(asked, said, [-4] * len(said), advantage, 0.003, group)
        for asked, said, advantage, group in sequences()
    ]
    advantages = np.concatenate([[each[2]] * len(each[1]) for each in sequences()])
    start = {name: array.astype(np.float64) for name, array in engines.file_weights(job).items()}
    reference = logprobs_of(job, start)

    def loss(weights):
        logprobs = logprobs_of(job, weights)
        kl = np.expm1(reference - logprobs) - (reference - logprobs)
        return 0.003 * (job.config.learner.kl_coef * kl - advantages * logprobs).sum()

    engine = engines.Learner(job, devices, slices=slices)
    engine.train(datums, 0.3)  # The adapters are then not zero, nor is the policy its reference.
    before = {name: array.astype(np.float64) for name, array in engine.weights().items()}
    metrics = engine.train(datums, 1.0)
    gradient = {name: before[name] - array for name, array in engine.weights().items()}
    assert all(name in job.trainable for name in gradient)
    assert metrics.loss == pytest.approx(loss(start | before), abs=2e-5)
    norm = np.sqrt(sum((array**2).sum() for array in gradient.values()))
    assert metrics.grad_norm == pytest.approx(norm, rel=1e-3)

    # Each tensor adds about as much to this slope, so an error in any one of them shows.
    random = np.random.RandomState(1)
    direction = {}
    for name, array in gradient.items():
        assert array.any(), name
        size = np.linalg.norm(array)
        noise = random.normal(size=array.shape) / 4
        direction[name] = (array / size + noise) / size * random.choice([-1, 1])
    step = 1e-9
    ends = [
        loss(start | {name: before[name] + sign * step * direction[name] for name in before})
        for sign in (1, -1)
    ]
    slope = sum((gradient[name] * direction[name]).sum() for name in gradient)
    assert slope == pytest.approx((ends[0] - ends[1]) / (2 * step), abs=0.01)
