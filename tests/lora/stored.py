"""The adapters that PEFT has saved, as folders, and what PEFT computed with them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from slicerl.config import ModelConfig
from slicerl.weights.source import resolve
from tests import oracle, reference, tiny
from tests.reference import adapters


def results(case):
    return reference.under(reference.load("adapters"), f"{case}/")


def tensors(case):
    return reference.under(results(case), "tensor/")


def config(case):
    return json.loads(str(results(case)["config"]))


def write(folder, case, own_tensors=None, **fields):
    """Writes the case's base and its adapter, with other `fields`, and returns the adapter."""
    variant = (
        adapters.TRAINED[case].variant if case in adapters.TRAINED else adapters.SAVED[case][0]
    )
    base = tiny.make_model(Path(folder, "model"), variant)
    adapter = Path(folder, "adapter")
    adapter.mkdir(exist_ok=True)
    fields = config(case) | {"base_model_name_or_path": base} | fields
    (adapter / "adapter_config.json").write_text(json.dumps(fields))
    held = tensors(case) if own_tensors is None else own_tensors
    save_file(held, adapter / "adapter_model.safetensors")
    return str(adapter)


def source(name, **settings):
    return resolve(ModelConfig(name=str(name), **settings))


def weights(model):
    return {name: tensor[(slice(None),)] for name, tensor in model.tensors().items()}


def assert_has_pefts_logits(model, case):
    wanted = results(case)["logits"]
    tokens = reference.load("logits")["tokens"][: len(wanted)]
    held = weights(model)
    assert {name: one.shape for name, one in held.items()} == model.architecture.tensor_shapes()
    found = oracle.Pass(model.architecture, held, tokens).logits
    np.testing.assert_allclose(found, wanted, atol=3e-5)
