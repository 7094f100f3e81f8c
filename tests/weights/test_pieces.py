import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from slicerl import storage
from slicerl.errors import InputError, RunError
from slicerl.types import Piece
from slicerl.weights import folders, pieces, tensor_file
from slicerl.weights.tensor_file import StorageFile, read_header, write_tensors
from tests import runs

MATRIX = np.arange(48, dtype=np.float32).reshape(8, 6)
LEFT = (Piece("w", ((0, 8), (0, 2))), MATRIX[:, :2])
RIGHT = (Piece("w", ((0, 8), (2, 6))), MATRIX[:, 2:])


def test_files_agree_with_the_safetensors_package(tmp_path):
    tensors = {"a": MATRIX, "b": MATRIX.astype(ml_dtypes.bfloat16), "n": np.array(3, np.int32)}
    write_tensors(f"{tmp_path}/ours", tensors)
    np.testing.assert_equal(load_file(tmp_path / "ours"), tensors)
    save_file(tensors, tmp_path / "theirs")
    for name, stored in read_header(StorageFile(f"{tmp_path}/theirs")).items():
        np.testing.assert_array_equal(stored[(slice(None),)], tensors[name], strict=True)


def test_a_box_is_put_together_from_its_own_rows_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "_BLOCK_BYTES", 16)
    files = folders.to_folder([LEFT, RIGHT], str(tmp_path), "host")
    saved = folders.from_folder(str(tmp_path), files)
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
    files = folders.to_folder([RIGHT], str(tmp_path), "host")
    assert "do not add up to w" in folders.find_damage(str(tmp_path), files)
    saved = folders.from_folder(str(tmp_path), files)
    with pytest.raises(RunError, match="do not cover w"):
        saved.read("w", pieces.whole((8, 6)))


@pytest.mark.parametrize("blocked", [0, 2])
def test_a_save_fails_whichever_of_its_files_cannot_be_written(tmp_path, monkeypatch, blocked):
    monkeypatch.setattr(folders, "_FILE_BYTES", 3 * 6 * 4)
    shards = [(Piece("w", pieces.whole(MATRIX.shape)), MATRIX)]
    files = folders.to_folder(shards, f"{tmp_path}/good", "host")
    saved = folders.from_folder(f"{tmp_path}/good", files)
    np.testing.assert_array_equal(saved.read("w", pieces.whole(MATRIX.shape)), MATRIX)
    (tmp_path / "bad" / files[blocked]).mkdir(parents=True)
    with pytest.raises(IsADirectoryError):
        folders.to_folder(shards, f"{tmp_path}/bad", "host")


def test_a_large_shard_is_cut_by_rows():
    batches = list(pieces.batched([RIGHT], limit=3 * 4 * 4))
    assert [piece.box[0] for (piece,) in batches] == [(0, 3), (3, 6), (6, 8)]
    for batch in batches:
        ((piece, part),) = batch.items()
        np.testing.assert_array_equal(part, MATRIX[pieces.within(piece.box, ((0, 8), (0, 6)))])


def overwrite(file, start, data):
    with file.open("r+b") as opened:
        opened.seek(start)
        opened.write(data)


@pytest.mark.parametrize(
    ("harm", "named"),
    [
        (lambda file: overwrite(file, 2**21, bytes(4096)), "do not match their checksum"),
        (lambda file: overwrite(file, file.stat().st_size - 1, b"x"), "do not match"),
        (lambda file: overwrite(file, 0, bytes(4096)), "not a safetensors file"),
        (lambda file: overwrite(file, file.read_bytes().rindex(b"w@["), b"v"), "is damaged"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "cut short, at"),
        (lambda file: file.write_bytes(b""), "cut short"),
        (lambda file: file.unlink(), "is missing"),
    ],
)
def test_damage_is_named_and_never_loaded(tmp_path, harm, named):
    folder = str(tmp_path)
    weight = np.arange(1, 900_001, dtype=np.float32).reshape(900, 1000)
    shards = [(Piece("w", pieces.whole(weight.shape)), weight), (Piece("n", ()), np.int32(3))]
    files = folders.to_folder(shards[::-1], folder, "host")
    assert folders.find_damage(folder, files) is None
    rows = folders.from_folder(folder, files).read("w", ((250, 600), (0, 1000)))
    np.testing.assert_array_equal(rows, weight[250:600])

    harm(tmp_path / files[0])
    damage = folders.find_damage(folder, files)
    assert named in damage and files[0] in damage
    with pytest.raises(InputError, match=named):
        folders.from_folder(folder, files).read("w", pieces.whole(weight.shape))


def test_a_checkpoint_with_no_checksums_is_sound_until_it_is_cut_short(tmp_path):
    (stored,) = (runs.ROOT / "tests/stored/format-1/run/checkpoints").iterdir()
    folder = shutil.copytree(stored, tmp_path / "checkpoint")
    (file,) = folder.glob("*.safetensors")
    assert folders.find_damage(str(folder), [file.name]) is None
    file.write_bytes(file.read_bytes()[:-4096])
    assert "cut short" in folders.find_damage(str(folder), [file.name])
