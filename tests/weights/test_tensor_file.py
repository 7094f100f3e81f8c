import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from slicerl.weights.tensor_file import StorageFile, read_header, write_tensors

MATRIX = np.arange(48, dtype=np.float32).reshape(8, 6)


def test_files_agree_with_the_safetensors_package(tmp_path):
    tensors = {"a": MATRIX, "b": MATRIX.astype(ml_dtypes.bfloat16), "n": np.array(3, np.int32)}
    write_tensors(f"{tmp_path}/ours", tensors)
    np.testing.assert_equal(load_file(tmp_path / "ours"), tensors)
    save_file(tensors, tmp_path / "theirs")
    for name, stored in read_header(StorageFile(f"{tmp_path}/theirs")).items():
        np.testing.assert_array_equal(stored[(slice(None),)], tensors[name], strict=True)
