import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from slicerl import storage
from slicerl.errors import RunError
from slicerl.types import Piece
from slicerl.weights import pieces
from slicerl.weights.tensor_file import read_header, write_tensors

MATRIX = np.arange(48, dtype=np.float32).reshape(8, 6)
LEFT = (Piece("w", ((0, 8), (0, 2))), MATRIX[:, :2])
RIGHT = (Piece("w", ((0, 8), (2, 6))), MATRIX[:, 2:])


def test_files_agree_with_the_safetensors_package(tmp_path):
    tensors = {"a": MATRIX, "b": MATRIX.astype(ml_dtypes.bfloat16), "n": np.array(3, np.int32)}
    write_tensors(f"{tmp_path}/ours", tensors)
    np.testing.assert_equal(load_file(tmp_path / "ours"), tensors)
    save_file(tensors, tmp_path / "theirs")
    for name, stored in read_header(f"{tmp_path}/theirs").items():
        np.testing.assert_array_equal(stored[(slice(None),)], tensors[name], strict=True)


def test_a_box_is_put_together_from_its_own_rows_alone(tmp_path, monkeypatch):
    files = pieces.to_folder([LEFT, RIGHT], str(tmp_path), "host")
    saved = pieces.from_folder(str(tmp_path), files)
    sizes = []
    read = storage.read

    def counting(url, start, stop):
        sizes.append(stop - start)
        return read(url, start, stop)

    monkeypatch.setattr(storage, "read", counting)
    assert saved.shapes() == {"w": (8, 6)}
    np.testing.assert_array_equal(saved.read("w", ((2, 4), (1, 5))), MATRIX[2:4, 1:5])
    assert sum(sizes) == MATRIX[2:4].nbytes


def test_a_gap_between_pieces_is_an_error(tmp_path):
    saved = pieces.from_folder(str(tmp_path), pieces.to_folder([RIGHT], str(tmp_path), "host"))
    with pytest.raises(RunError, match="do not cover w"):
        saved.read("w", pieces.whole((8, 6)))


def test_a_large_shard_is_cut_by_rows():
    batches = list(pieces.batched([RIGHT], limit=3 * 4 * 4))
    assert [piece.box[0] for (piece,) in batches] == [(0, 3), (3, 6), (6, 8)]
    for batch in batches:
        ((piece, part),) = batch.items()
        np.testing.assert_array_equal(part, MATRIX[pieces.within(piece.box, ((0, 8), (0, 6)))])
