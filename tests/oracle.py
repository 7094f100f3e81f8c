"""A decoder's forward pass in plain NumPy, for sequences that only exist once a test has run.

It shares no arithmetic with the product, and is itself tested against torch's stored logits.
"""

import numpy as np

from slicerl.model.spec import AttentionSpec, DeltaSpec, ExpertsSpec, LatentSpec, MambaSpec
from tests import tiny


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    masses = np.exp(x - x.max(-1, keepdims=True))
    return masses / masses.sum(-1, keepdims=True)


def rotated(rope, y):
    if rope is None:
        return y
    half = len(rope.frequencies)
    angles = np.arange(len(y))[:, None, None] * np.array(rope.frequencies)
    real, imaginary, rest = np.split(y, [half, 2 * half], -1)
    turned = (real + 1j * imaginary) * np.exp(1j * angles) * rope.scale
    return np.concatenate([turned.real, turned.imag, rest], -1)


ACTIVATIONS = {
    "silu": lambda x: x * sigmoid(x),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "gelu_new": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


class Pass:
    """Of one whole sequence, in float64: no cache, packing or chunks.

    `routing` gives each token's experts in each layer that has them, or -1 to leave them to the
    router. `choices` are the router's own.
    """

    def __init__(self, architecture, weights, tokens, routing=None):
        self.weights = {name: np.asarray(weight, np.float64) for name, weight in weights.items()}
        self.spec = architecture.norm
        self.routing = routing
        self.choices = []
        embedding = self.weights["model.embed_tokens.weight"]
        x = embedding[np.asarray(tokens)] * architecture.embedding_scale
        self.keys_and_values = {}
        mixers = {
            AttentionSpec: self.attention,
            LatentSpec: self.latent_attention,
            DeltaSpec: self.delta,
            MambaSpec: self.mamba,
        }
        if width := architecture.layer_embedding:
            rows = self.weights["model.embed_tokens_per_layer.weight"][np.asarray(tokens)]
            mixed = self.linear("model.per_layer_model_projection", x) / np.sqrt(x.shape[1])
            mixed = self.norm("model.per_layer_projection_norm", mixed) + rows * np.sqrt(width)
            by_layer = mixed.reshape(len(x), -1, width) / np.sqrt(2)
        for index, layer in enumerate(architecture.layers):
            at = f"model.layers.{index}"
            names = layer.names
            if layer.mixer:
                y = self.norm(f"{at}.{names.before_mixer}", x)
                y = mixers[type(layer.mixer)](f"{at}.{names.mixer}", layer.mixer, y)
                x = x + layer.residual_scale * self.norm(f"{at}.{names.after_mixer}", y)
            if layer.mlp:
                y = self.norm(f"{at}.{names.before_mlp}", x)
                if isinstance(layer.mlp, ExpertsSpec):
                    y = self.mixture(at, names, layer.mlp, y)
                else:
                    y = self.mlp(f"{at}.{names.mlp}", layer.mlp, y)
                x = x + layer.residual_scale * self.norm(f"{at}.{names.after_mlp}", y)
            if layer.per_layer:
                gate = self.linear(f"{at}.per_layer_input_gate", x)
                y = ACTIVATIONS[layer.per_layer.activation](gate) * by_layer[:, index]
                y = self.linear(f"{at}.per_layer_projection", y)
                x = x + self.norm(f"{at}.post_per_layer_input_norm", y)
            x = x * self.weights.get(f"{at}.layer_scalar", 1)
        head = self.weights.get("lm_head.weight", embedding)
        self.logits = self.norm("model.norm", x) @ head.T * architecture.logit_scale
        if cap := architecture.logit_cap:
            self.logits = cap * np.tanh(self.logits / cap)

    def norm(self, name, x, plain=False, eps=None):
        """Over as many of the last entries as its weight has."""
        if f"{name}.weight" not in self.weights:
            return x
        weight = self.weights[f"{name}.weight"] + (self.spec.plus_one and not plain)
        return (weight * self.unit(x.reshape(-1, len(weight)), eps)).reshape(x.shape)

    def unit(self, x, eps=None):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + (eps or self.spec.eps))

    def linear(self, name, x, expert=...):
        y = x @ self.weights[f"{name}.weight"][expert].T
        return y + self.weights[f"{name}.bias"][expert] if f"{name}.bias" in self.weights else y

    def attention(self, name, spec, x):
        def heads(part, count):
            return self.linear(f"{name}.{part}_proj", x).reshape(len(x), count, -1)

        q, gate = np.split(heads("q", spec.heads), [spec.head_dim], -1)
        q = rotated(spec.rope, self.norm(f"{name}.q_norm", q))
        if spec.kv_layer is None:
            k = rotated(spec.rope, self.norm(f"{name}.k_norm", heads("k", spec.kv_heads)))
            v = heads("k" if spec.values_from_keys else "v", spec.kv_heads)
            self.keys_and_values[name] = k, self.unit(v) if spec.value_norm else v
        own = name if spec.kv_layer is None else f"model.layers.{spec.kv_layer}.self_attn"
        k, v = np.repeat(self.keys_and_values[own], spec.heads // spec.kv_heads, axis=2)
        masses = np.tril(np.exp(np.einsum("qhd,thd->hqt", q, k) * spec.scale))
        masses = np.triu(masses, 1 - (spec.window or len(x)))
        sunk = np.exp(self.weights[f"{name}.sinks"])[:, None, None] if spec.sinks else 0
        mixed = np.einsum("hqt,thd->qhd", masses / (masses.sum(-1, keepdims=True) + sunk), v)
        if spec.gated:
            mixed = mixed * sigmoid(gate)
        return self.linear(f"{name}.o_proj", mixed.reshape(len(x), -1))

    def latent_attention(self, name, spec, x):
        def turned(y):
            return rotated(
                spec.rope, np.dstack([y[..., ::2], y[..., 1::2]]) if spec.interleaved else y
            )

        def heads(part, y):
            by_head = self.linear(f"{name}.{part}_proj", y).reshape(len(x), spec.heads, -1)
            return np.split(by_head, [spec.plain_dim], -1)

        if spec.query_rank:
            narrow = self.linear(f"{name}.q_a_proj", x)
            q, q_rope = heads("q_b", self.norm(f"{name}.q_a_layernorm", narrow, eps=1e-6))
        else:
            q, q_rope = heads("q", x)
        latent, k_rope = np.split(self.linear(f"{name}.kv_a_proj_with_mqa", x), [spec.rank], -1)
        k, v = heads("kv_b", self.norm(f"{name}.kv_a_layernorm", latent, eps=1e-6))
        scores = np.einsum("qhd,thd->hqt", q, k)
        scores += np.einsum("qhd,td->hqt", turned(q_rope), turned(k_rope[:, None])[:, 0])
        shares = softmax(np.where(np.tri(len(x)), scores * spec.scale, -np.inf))
        return self.linear(
            f"{name}.o_proj", np.einsum("hqt,thd->qhd", shares, v).reshape(len(x), -1)
        )

    def convolved(self, name, spec, x):
        padded = np.pad(x, [(spec.taps - 1, 0), (0, 0)])
        recent = np.lib.stride_tricks.sliding_window_view(padded, spec.taps, 0)
        total = (recent * self.weights[f"{name}.conv1d.weight"][:, 0]).sum(-1)
        return ACTIVATIONS["silu"](total + self.weights.get(f"{name}.conv1d.bias", 0))

    def mamba(self, name, spec, x):
        """In the quadratic form, which has no state at all."""
        values, heads = spec.value_heads * spec.value_dim, spec.value_heads
        z, channels, dt = np.split(self.linear(f"{name}.in_proj", x), [values, -heads], -1)
        v, both = np.split(self.convolved(name, spec, channels), [values], -1)
        b, c = np.repeat(both.reshape(len(x), 2, spec.key_heads, -1), spec.group, 2).swapaxes(0, 1)
        v = v.reshape(len(x), heads, -1)
        step = np.logaddexp(0, dt + self.weights[f"{name}.dt_bias"])
        elapsed = (step * np.exp(self.weights[f"{name}.A_log"])).cumsum(0).T
        decay = np.exp(np.where(np.tri(len(x)), elapsed[:, None] - elapsed[:, :, None], -np.inf))
        mixed = np.einsum("hqt,th,thv->qhv", decay * np.einsum("qhk,thk->hqt", c, b), step, v)
        mixed += self.weights[f"{name}.D"][:, None] * v
        gated = mixed.reshape(z.shape) * ACTIVATIONS["silu"](z)
        normed = self.unit(gated.reshape(len(x), spec.key_heads, -1)).reshape(z.shape)
        return self.linear(f"{name}.out_proj", normed * self.weights[f"{name}.norm.weight"])

    def delta(self, name, spec, x):
        def unit(y):
            y = np.repeat(y.reshape(len(x), spec.key_heads, -1), spec.group, 1)
            return y / np.sqrt((y**2).sum(-1, keepdims=True) + 1e-6)

        convolved = self.convolved(name, spec, self.linear(f"{name}.in_proj_qkv", x))
        keys = spec.key_heads * spec.key_dim
        q, k, v = np.split(convolved, [keys, 2 * keys], -1)
        q, k, v = unit(q) / np.sqrt(spec.key_dim), unit(k), v.reshape(len(x), spec.value_heads, -1)
        beta = sigmoid(self.linear(f"{name}.in_proj_b", x))
        step = np.logaddexp(
            0, self.linear(f"{name}.in_proj_a", x) + self.weights[f"{name}.dt_bias"]
        )
        decay = np.exp(-np.exp(self.weights[f"{name}.A_log"]) * step)
        state = np.zeros((spec.value_heads, spec.key_dim, spec.value_dim))
        mixed = np.zeros_like(v)
        for t in range(len(x)):
            state = state * decay[t, :, None, None]
            error = v[t] - np.einsum("hkv,hk->hv", state, k[t])
            state = state + np.einsum("hk,h,hv->hkv", k[t], beta[t], error)
            mixed[t] = np.einsum("hkv,hk->hv", state, q[t])
        normed = self.norm(f"{name}.norm", mixed, plain=True).reshape(len(x), -1)
        gate = ACTIVATIONS["silu"](self.linear(f"{name}.in_proj_z", x))
        return self.linear(f"{name}.out_proj", normed * gate)

    def mlp(self, name, spec, x, expert=...):
        up = self.linear(f"{name}.up_proj", x, expert)
        if not spec.gated:
            return self.linear(f"{name}.down_proj", ACTIVATIONS[spec.activation](up), expert)
        gate = self.linear(f"{name}.gate_proj", x, expert)
        if clamp := getattr(spec, "clamp", None):
            gate = np.minimum(gate, clamp.limit)
            inner = gate * sigmoid(clamp.slope * gate) * (up.clip(-clamp.limit, clamp.limit) + 1)
        else:
            inner = ACTIVATIONS[spec.activation](gate) * up
        return self.linear(f"{name}.down_proj", inner, expert)

    def mixture(self, at, names, spec, x):
        def name(part):
            return f"{at}.{names.of(f'mlp.{part}')}"

        seen = x
        if spec.norm:
            seen = self.unit(x) * self.weights[name("router_scale")] / np.sqrt(x.shape[1])
        ranked = scores = self.linear(name("router"), seen)
        if spec.sigmoid:
            ranked = sigmoid(scores) + self.weights[name("selection_bias")]
            for row in ranked.reshape(len(x), spec.sigmoid.groups, -1):
                row[np.argsort(-np.sort(row)[:, -2:].sum(1))[spec.sigmoid.open_groups :]] = -np.inf
        used = own = np.argsort(-ranked, -1, kind="stable")[:, : spec.chosen]
        if self.routing is not None:
            forced = np.asarray(self.routing)[:, len(self.choices)]
            used = np.where(forced < 0, own, forced)
        self.choices.append(own)
        is_used = (used[..., None] == np.arange(spec.count)).any(1)
        shares = (sigmoid if spec.sigmoid else softmax)(scores) * is_used
        if spec.normalised:
            shares /= shares.sum(-1, keepdims=True)
        shares *= spec.sigmoid.scale if spec.sigmoid else self.weights.get(name("expert_scale"), 1)
        y = (
            self.linear(name("to_latent"), x)
            if spec.latent
            else self.norm(name("before_experts"), x)
        )
        outputs = [self.mlp(name("experts"), spec, y, expert) for expert in range(spec.count)]
        mixed = self.norm(name("after_experts"), np.einsum("te,etd->td", shares, outputs))
        if spec.latent:
            mixed = self.linear(name("from_latent"), mixed)
        if spec.shared:
            gate = sigmoid(self.linear(name("shared_expert_gate"), x)) if spec.shared_gate else 1
            y = self.mlp(name("shared_expert"), spec.shared, self.norm(name("before_shared"), x))
            mixed += gate * self.norm(name("after_shared"), y)
        return mixed


def logits(job, weights, tokens, routing=None):
    return Pass(job.architecture, weights, tokens, routing).logits


def choices(job, weights, tokens, routing=None):
    """By token, layer and choice, the likeliest first."""
    return np.stack(Pass(job.architecture, weights, tokens, routing).choices, 1)


def logprobs(job, weights, asked, said, temperature=1.0, routing=None):
    """`routing` has a row for each token but the last."""
    found = logits(job, weights, [*asked, *said][:-1], routing)
    scaled = found[len(asked) - 1 :, : tiny.TOKENS] / temperature
    return scaled[np.arange(len(said)), said] - np.log(np.exp(scaled).sum(-1))
