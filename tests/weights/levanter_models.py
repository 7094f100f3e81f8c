"""Levanter's own classes, as an independent reference: built, saved, loaded and run by Levanter."""

import dataclasses
import functools

import equinox as eqx
import haliax as hax
import jax
import numpy as np
import tensorstore
import transformers
from jax.sharding import Mesh
from levanter.checkpoint import load_checkpoint, save_checkpoint
from levanter.layers.attention import AttentionBackend, AttentionMask
from levanter.models import llama, mistral, olmo, olmo3, qwen, qwen3_moe

CONFIGS = {
    "llama": llama.LlamaConfig,
    "mistral": mistral.MistralConfig,
    "olmo2": olmo.Olmo2Config,
    "olmo3": olmo3.Olmo3Config,
    "qwen2": qwen.QwenConfig,
    "qwen3": qwen.Qwen3Config,
    "qwen3_moe": qwen3_moe.Qwen3MoeConfig,
}
SHARDED = {"embed": "data", "mlp": "model", "heads": "model", "vocab": "model"}
TOKENS = np.random.RandomState(0).randint(0, 60, 40)


def mesh_of(data=1, model=1):
    devices = np.array(jax.devices()[: data * model]).reshape(1, data, model)
    return Mesh(devices, ("replica", "data", "model"))


def template(base, rows=None, **changes):
    """Returns Levanter's model for a Hugging Face folder, with shapes in place of weights."""
    hf_config = transformers.AutoConfig.from_pretrained(base)
    config = CONFIGS[hf_config.model_type].from_hf_config(hf_config)
    if hasattr(config, "use_flash_attention"):
        changes["use_flash_attention"] = False
    config = dataclasses.replace(config, attn_backend=AttentionBackend.VANILLA, **changes)
    vocab = hax.Axis("vocab", rows or hf_config.vocab_size)
    return eqx.filter_eval_shape(config.build, vocab, key=jax.random.key(0))


def random_model(base, *, seed=0, dtype=np.float32, **changes):
    """Every weight is random, the norms' and biases too, and none is the base's."""
    random = np.random.RandomState(seed)

    def filled(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return jax.device_put((0.3 * random.standard_normal(leaf.shape)).astype(dtype))

    return jax.tree.map(filled, template(base, **changes))


def save(model, folder, mesh=None, *, step=7, in_state=True):
    """Saves it as a trainer would, beside other state, or bare."""
    mesh = mesh or mesh_of()
    with jax.set_mesh(mesh):
        model = hax.shard(model, SHARDED, mesh)
        state = {"model": model, "opt_state": {"mu": model.get_lm_head()}, "step": np.int32(step)}
        save_checkpoint(state if in_state else model, step, str(folder))
    return str(folder)


def load(folder, base, mesh=None):
    mesh = mesh or mesh_of()
    with jax.set_mesh(mesh):
        load = functools.partial(load_checkpoint, subpath="model", axis_mapping=SHARDED, mesh=mesh)
        return load(template(base), str(folder))


def logits(model, mesh=None):
    """Works on any LmHeadModel, Levanter's or slicerl's."""
    with jax.set_mesh(mesh or mesh_of()):
        tokens = hax.named(TOKENS, "position")
        found = eqx.filter_jit(lambda model: model(tokens, AttentionMask.causal()))(model)
        return np.asarray(found.rearrange(("position", "vocab")).array)


def tensorstore_count(name):
    """Returns one of TensorStore's own counters of this process, such as "file/bytes_read"."""
    name = f"/tensorstore/kvstore/{name}"
    metrics = tensorstore.experimental_collect_matching_metrics(name, include_zero_metrics=True)
    (metric,) = (metric for metric in metrics if metric["name"] == name)
    return metric["values"][0]["value"]
