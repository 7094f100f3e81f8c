import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from slicerl.driver import export
from tests import runs

STORED = runs.ROOT / "tests/stored/format-1"


def test_a_large_model_is_exported_in_several_files(tmp_path, monkeypatch):
    export.export(f"{STORED}/run", f"{tmp_path}/whole")
    whole = load_file(tmp_path / "whole/model.safetensors")
    monkeypatch.setattr(export, "_FILE_BYTES", 30_000)
    export.export(f"{STORED}/run", f"{tmp_path}/parts")
    index = json.loads(Path(tmp_path, "parts/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    assert index["metadata"]["total_size"] == sum(value.nbytes for value in whole.values())
    for name, value in whole.items():
        part = load_file(tmp_path / "parts" / index["weight_map"][name])
        np.testing.assert_array_equal(part[name], value)
