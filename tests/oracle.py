"""A decoder's forward pass in plain NumPy, for sequences that only exist once a test has run.

It shares no arithmetic with the product, and is itself tested against torch's stored logits.
"""

import numpy as np

from tests import tiny


def logits(job, weights, tokens):
    """Of one whole sequence, in float64: no cache, packing or chunks."""
    architecture = job.architecture
    weights = {name: np.asarray(weight, np.float64) for name, weight in weights.items()}
    eps = architecture.layer.norm_eps
    head_dim = architecture.layer.attention.head_dim
    rope = architecture.layer.attention.rope
    angles = np.arange(len(tokens))[:, None, None] * np.array(rope.frequencies)

    def norm(name, x):
        if f"{name}.weight" not in weights:
            return x
        return weights[f"{name}.weight"] * x / np.sqrt((x**2).mean(-1, keepdims=True) + eps)

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def heads(name, x):
        return linear(name, x).reshape(len(tokens), -1, head_dim)

    def rotated(x):
        real, imaginary = np.split(x, 2, -1)
        turned = (real + 1j * imaginary) * np.exp(1j * angles) * rope.scale
        return np.concatenate([turned.real, turned.imag], -1)

    def attention(name, x):
        q = rotated(norm(f"{name}.q_norm", heads(f"{name}.q_proj", x)))
        k = rotated(norm(f"{name}.k_norm", heads(f"{name}.k_proj", x)))
        v = heads(f"{name}.v_proj", x)
        k, v = np.repeat([k, v], q.shape[1] // k.shape[1], axis=2)
        masses = np.tril(np.exp(np.einsum("qhd,thd->hqt", q, k) / np.sqrt(head_dim)))
        mixed = np.einsum("hqt,thd->qhd", masses / masses.sum(-1, keepdims=True), v)
        return linear(f"{name}.o_proj", mixed.reshape(len(tokens), -1))

    def mlp(name, x):
        gate = linear(f"{name}.gate_proj", x)
        activated = gate / (1 + np.exp(-gate))
        return linear(f"{name}.down_proj", activated * linear(f"{name}.up_proj", x))

    embedding = weights["model.embed_tokens.weight"]
    x = embedding[np.asarray(tokens)]
    for index in range(len(architecture.layers)):
        layer = f"model.layers.{index}"
        x = x + attention(f"{layer}.self_attn", norm(f"{layer}.input_layernorm", x))
        x = x + mlp(f"{layer}.mlp", norm(f"{layer}.post_attention_layernorm", x))
    return norm("model.norm", x) @ weights.get("lm_head.weight", embedding).T


def logprobs(job, weights, asked, said, temperature=1.0):
    scaled = logits(job, weights, [*asked, *said])[len(asked) - 1 : -1, : tiny.TOKENS] / temperature
    return scaled[np.arange(len(said)), said] - np.log(np.exp(scaled).sum(-1))
