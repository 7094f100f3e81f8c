"""Stores what PEFT computes with the adapters of adapters.py, in the environment of make.py:

    /tmp/reference/bin/python -m tests.reference.make_adapters

For each case, adapters.npz holds the files that PEFT saved, as "config" and "tensor/NAME", and the
"logits" of the model that it loaded from them, at the first `TOKENS` tokens of logits.npz. A
trained case also has what gradients.npz has, under slicerl's names.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.numpy import load_file

from tests import reference
from tests.reference import adapters, cases, make
from tests.reference.adapters import ALPHA, RANK

TOKENS = 12


def views(name, array, model):
    """Yields each of slicerl's tensors in one of PEFT's, as a view that can be written to.

    PEFT's adapter on `gate_up_proj` has twice the rank: its first half is the gate's.
    """
    name = name.removeprefix("base_model.model.").replace(".default", "")
    module, factor, _ = name.rsplit(".", 2)
    if ".experts" not in module:
        yield name, array
        return
    count = getattr(model.config, "num_local_experts", None) or model.config.num_experts
    projections = ["gate_proj", "up_proj"] if module.endswith("base_layer") else ["down_proj"]
    for part, projection in enumerate(projections):
        ranks = slice(part * RANK, (part + 1) * RANK)
        if factor == "lora_A":
            view = array.reshape(count, -1, array.shape[1])[:, ranks]
        else:
            both = array.reshape(len(array), -1, count).transpose(2, 0, 1)[..., ranks]
            is_interleaved = model.config.model_type == "gpt_oss"
            parts = len(projections)
            view = both[:, part::parts] if is_interleaved else np.split(both, parts, 1)[part]
        yield f"{module.removesuffix('.base_layer')}.{projection}.{factor}.weight", view


def trained(case):
    base = make.load(case.variant)
    linears = [name for name, one in base.named_modules() if isinstance(one, torch.nn.Linear)]
    fused = [name for name, one in base.named_parameters() if one.ndim == 3]
    config = LoraConfig(
        r=RANK,
        lora_alpha=ALPHA,
        target_modules=linears,
        target_parameters=fused or None,
        rank_pattern={"gate_up_proj": 2 * RANK} if fused else {},
        alpha_pattern={"gate_up_proj": 2 * ALPHA} if fused else {},
    )
    model = get_peft_model(base, config)
    parameters = {name: one for name, one in model.named_parameters() if one.requires_grad}
    for name, parameter in parameters.items():
        parameter.data.zero_()
        for ours, view in views(name, parameter.data.numpy(), model):
            view[...] = adapters.factor(ours, view.shape)

    arrays = {}
    for name, array in make.gradient(
        case, cases.batch(), 0.2, lambda _: (model, parameters)
    ).items():
        if not name.startswith("gradient/"):
            arrays[name] = array
            continue
        for ours, view in views(name.removeprefix("gradient/"), array, model):
            arrays[f"gradient/{ours}"] = view
    return arrays | files_and_logits(model, make.load(case.variant), save_embedding_layers=False)


def saved(variant, fields):
    fields = dict(fields)
    vocab_size = fields.pop("vocab_size", None)

    def load():
        model = make.load(variant)
        if vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        return model

    torch.manual_seed(0)
    config = LoraConfig(r=RANK, lora_alpha=ALPHA, task_type="CAUSAL_LM", **fields)
    model = get_peft_model(load(), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return files_and_logits(model, load(), save_embedding_layers=bool(vocab_size) or "auto")


@torch.no_grad()
def files_and_logits(model, base, **options):
    with tempfile.TemporaryDirectory() as folder:
        model.peft_config["default"].base_model_name_or_path = None
        model.save_pretrained(folder, **options)
        config = json.loads(Path(folder, "adapter_config.json").read_text())
        tensors = load_file(Path(folder, "adapter_model.safetensors"))
        loaded = PeftModel.from_pretrained(base, folder)
    tokens = torch.tensor(reference.load("logits")["tokens"][None, :TOKENS]).long()
    return {
        "config": np.array(json.dumps(config | {"base_model_name_or_path": None})),
        "logits": loaded(tokens, use_cache=False).logits[0].numpy(),
        **{f"tensor/{name}": tensor for name, tensor in tensors.items()},
    }


if __name__ == "__main__":
    results = {name: trained(case) for name, case in adapters.TRAINED.items()}
    make.save("adapters", results | {name: saved(*case) for name, case in adapters.SAVED.items()})
