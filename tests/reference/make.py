"""Stores what torch computes for the tiny models. Run it again after changing tests/tiny.py.

It needs torch, which the project does not install. From the repository's root:

    python -m venv /tmp/reference
    /tmp/reference/bin/pip install torch transformers==5.27.1 peft accelerate
    /tmp/reference/bin/python -m tests.reference.make

transformers 5.12 will not do: it scales the rope of all OLMo 3's layers, and ignores swiglu_limit.

logits.npz holds "tokens", "positions", and for each variant the float32 logits at those positions.
"VARIANT/rope" is the variant's inverse frequencies followed by the factor on cos and sin.

gradients.npz holds "loss", "logprobs", "recorded" and "gradient/TENSOR" under the name of each
case, and under "run" for the episodes of run.json. Those are the first step of the run in
tests/end_to_end/test_kernels.py, as `slicerl rollouts --json` prints them.

families.npz holds the same for each of tiny.FAMILIES, with each gradient as its `sketch` and under
slicerl's name, "logits" at the tokens and positions of logits.npz, and "next": the log-prob of each
of those tokens but the first, among the tokenizer's ids.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model

from tests import tiny
from tests.reference import FOLDER, cases, sketch


def load(variant, **overrides):
    with tempfile.TemporaryDirectory() as folder:
        return load_folder(tiny.make_model(folder, variant, **overrides))


def load_folder(folder):
    config = json.loads(Path(folder, "config.json").read_text())
    widened = {}
    if quantization := config.get("quantization_config"):
        is_fp8 = quantization["quant_method"] == "fp8"
        kind = transformers.FineGrainedFP8Config if is_fp8 else transformers.Mxfp4Config
        widened["quantization_config"] = kind(dequantize=True)
    model, loading = getattr(transformers, config["architectures"][0]).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
        **widened,
    )
    # The tiny models have one tensor each of a draft layer, and of Gemma 4's tower.
    extra = ("eh_proj", "q_proj.linear")
    unexpected = loading.pop("unexpected_keys")
    assert all(any(part in name for part in extra) for name in unexpected), unexpected
    assert not any(loading.values()), loading
    return model.float()


@torch.no_grad()
def logits():
    tokens = np.random.RandomState(0).randint(0, tiny.TOKENS, 200).astype(np.int32)
    positions = [0, 1, 2, 3, 7, 15, 31, 50, 64, 99, 127, 128, 160, 190, 198, 199]
    arrays = {"tokens": tokens, "positions": np.array(positions, np.int32)}
    for variant in tiny.VARIANTS:
        model = load(variant)
        arrays[variant] = model(torch.tensor(tokens[None]).long()).logits[0].numpy()[positions]
        rope = model.model.rotary_emb
        arrays[f"{variant}/rope"] = np.append(rope.inv_freq.numpy(), rope.attention_scaling)
    return arrays


def distributions(model, sequence):
    tokens = torch.tensor([sequence.asked + sequence.said])
    scores = model(tokens, use_cache=False).logits[0, len(sequence.asked) - 1 : -1, : tiny.TOKENS]
    return torch.log_softmax(scores / cases.TEMPERATURE, -1)


def policy_of(case):
    """The model, and its trained parameters under the names of a checkpoint."""
    model = load(case.variant, **case.overrides)
    if case.lora_rank:
        rank = case.lora_rank
        adapters = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = get_peft_model(model, adapters)
    trained = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            trained[name.removeprefix("base_model.model.").replace(".default", "")] = parameter
    values = case.policy()
    assert values.keys() == trained.keys()
    for name, parameter in trained.items():
        parameter.data = torch.tensor(values[name])
    return model, trained


def gradient(case, sequences, staleness, policy_of=policy_of):
    """GRPO as its paper writes it, one sequence at a time."""
    policy, trained = policy_of(case)
    reference = load(case.variant, **case.overrides).requires_grad_(False)
    random = np.random.RandomState(2)
    loss = 0
    found = {"logprobs": [], "recorded": []}
    for sequence in sequences:
        chosen = range(len(sequence.said)), sequence.said
        all_logprobs = distributions(policy, sequence)
        logprobs = all_logprobs[chosen]
        noise = random.normal(0, staleness, len(sequence.said))
        recorded = logprobs.detach() + torch.tensor(noise).float()
        ratio = torch.exp(logprobs - recorded)
        advantage = sequence.advantage
        objective = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        gap = distributions(reference, sequence)[chosen] - logprobs
        objective = objective - case.kl_coef * (gap.exp() - gap - 1)
        objective = objective - case.entropy_coef * (all_logprobs.exp() * all_logprobs).sum(-1)
        loss = loss - objective.mean() / len(sequences)
        found["logprobs"].append(logprobs.detach().numpy())
        found["recorded"].append(recorded.numpy())
    loss.backward()
    return {
        "loss": loss.detach().numpy(),
        **{name: np.concatenate(parts) for name, parts in found.items()},
        **{f"gradient/{name}": parameter.grad.numpy() for name, parameter in trained.items()},
    }


def as_it_loads(case):
    model = load(case.variant).requires_grad_(True)
    parameters = model.named_parameters()
    towers = ("visual", "vision_tower", "multi_modal_projector")
    return model, {name: p for name, p in parameters if name.split(".")[1] not in towers}


def under_our_names(name, array, interleaved):
    """slicerl keeps the gate apart from `up_proj`, and outputs before inputs."""
    name = name.replace("language_model.", "")
    name = name.replace(".embeddings.", ".embed_tokens.").replace(".norm_f.", ".norm.")
    layer, _, inner = name.partition(".experts.")
    if not inner:
        return {name: array}
    kind = "bias" if inner.endswith("_bias") else "weight"
    if interleaved and kind == "weight":
        array = array.swapaxes(1, 2)
    if not inner.startswith("gate_up_proj"):
        return {f"{layer}.experts.{inner.removesuffix('_bias')}.{kind}": array}
    gate, up = (array[:, ::2], array[:, 1::2]) if interleaved else np.split(array, 2, 1)
    return {f"{layer}.experts.gate_proj.{kind}": gate, f"{layer}.experts.up_proj.{kind}": up}


def family(variant, tokens, positions):
    arrays = {}
    for name, array in gradient(cases.Case(variant), cases.batch(), 0.2, as_it_loads).items():
        if not name.startswith("gradient/"):
            arrays[name] = array
            continue
        for ours, part in under_our_names(name, array, variant.startswith("gpt_oss")).items():
            arrays[ours] = sketch(part)
    with torch.no_grad():
        logits = load(variant)(torch.tensor(tokens[None]).long(), use_cache=False).logits
    logprobs = torch.log_softmax(logits[0, :-1, : tiny.TOKENS], -1).numpy()
    arrays["next"] = logprobs[np.arange(len(logprobs)), tokens[1:]]
    return arrays | {"logits": logits[0].numpy()[positions]}


def run_sequences():
    rows = json.loads((FOLDER / "run.json").read_text())
    for row in rows:
        rewards = np.array([other["reward"] for other in rows if other["index"] == row["index"]])
        advantage = (row["reward"] - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
        start = row["sampled"].index(True)
        yield cases.Sequence(row["index"], row["tokens"][:start], row["tokens"][start:], advantage)


def save(file, results):
    arrays = {}
    for case, result in results.items():
        arrays |= {f"{case}/{name}": array for name, array in result.items()}
    np.savez_compressed(FOLDER / f"{file}.npz", **arrays)


def main():
    dense = logits()
    np.savez_compressed(FOLDER / "logits.npz", **dense)
    save(
        "families",
        {name: family(name, dense["tokens"], dense["positions"]) for name in tiny.FAMILIES},
    )
    # Stale log-probs, so that some ratios are clipped.
    results = {name: gradient(case, cases.batch(), 0.2) for name, case in cases.CASES.items()}
    results["run"] = gradient(cases.CASES["grpo"], list(run_sequences()), 0)
    save("gradients", results)


if __name__ == "__main__":
    main()
