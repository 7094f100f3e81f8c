import shutil
import threading

import numpy as np
import pytest

from slicerl import storage
from slicerl.checkpoints import store, tensors
from slicerl.errors import DamageError, InputError, RunError
from slicerl.types import Piece
from slicerl.weights import pieces, tensor_file
from tests import runs, s3

MATRIX = np.arange(48, dtype=np.float32).reshape(8, 6)
LEFT = (Piece("w", ((0, 8), (0, 2))), MATRIX[:, :2])
RIGHT = (Piece("w", ((0, 8), (2, 6))), MATRIX[:, 2:])


def test_a_box_is_put_together_from_its_own_rows_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "_BLOCK_BYTES", 16)
    files = tensors.to_folder([LEFT, RIGHT], str(tmp_path), "host")
    saved = tensors.from_folder(str(tmp_path), files)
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
    files = tensors.to_folder([RIGHT], str(tmp_path), "host")
    assert "do not add up to w" in tensors.find_damage(str(tmp_path), files)
    saved = tensors.from_folder(str(tmp_path), files)
    with pytest.raises(RunError, match="do not cover w"):
        saved.read("w", pieces.whole((8, 6)))


@pytest.mark.parametrize("blocked", [0, 2])
def test_a_save_fails_whichever_of_its_files_cannot_be_written(tmp_path, monkeypatch, blocked):
    monkeypatch.setattr(tensors, "_FILE_BYTES", 3 * 6 * 4)
    shards = [(Piece("w", pieces.whole(MATRIX.shape)), MATRIX)]
    files = tensors.to_folder(shards, f"{tmp_path}/good", "host")
    saved = tensors.from_folder(f"{tmp_path}/good", files)
    np.testing.assert_array_equal(saved.read("w", pieces.whole(MATRIX.shape)), MATRIX)
    (tmp_path / "bad" / files[blocked]).mkdir(parents=True)
    with pytest.raises(IsADirectoryError):
        tensors.to_folder(shards, f"{tmp_path}/bad", "host")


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
    files = tensors.to_folder(shards[::-1], folder, "host")
    assert tensors.find_damage(folder, files) is None
    rows = tensors.from_folder(folder, files).read("w", ((250, 600), (0, 1000)))
    np.testing.assert_array_equal(rows, weight[250:600])

    harm(tmp_path / files[0])
    damage = tensors.find_damage(folder, files)
    assert named in damage and files[0] in damage
    with pytest.raises(InputError, match=named):
        tensors.from_folder(folder, files).read("w", pieces.whole(weight.shape))


def test_a_checkpoint_with_no_checksums_is_sound_until_it_is_cut_short(tmp_path):
    (stored,) = (runs.ROOT / "tests/stored/format-1/run/checkpoints").iterdir()
    folder = shutil.copytree(stored, tmp_path / "checkpoint")
    (file,) = folder.glob("*.safetensors")
    assert tensors.find_damage(str(folder), [file.name]) is None
    file.write_bytes(file.read_bytes()[:-4096])
    assert "cut short" in tensors.find_damage(str(folder), [file.name])


def layers(count, value=1.0):
    matrix = np.full((64, 256), value, np.float32)
    return [(Piece(f"w{number}", pieces.whole(matrix.shape)), matrix) for number in range(count)]


@pytest.fixture
def reads(monkeypatch):
    """Each read of a checkpoint's tensors, as its file and size. A file holds two `layers`."""
    monkeypatch.setattr(tensors, "_FILE_BYTES", 2**17)
    monkeypatch.setattr(tensor_file, "_OPENING_BYTES", 2**10)
    made = []
    read = storage.read

    def counting(url, *span):
        data = read(url, *span)
        if url.endswith(".safetensors") and data:
            made.append((url.rpartition("/")[2], len(data)))
        return data

    monkeypatch.setattr(storage, "read", counting)
    return made


def test_files_are_written_at_once_and_shards_taken_no_faster(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_FILE_BYTES", 2**16)
    monkeypatch.setattr(storage, "CONNECTIONS", 4)
    together = threading.Barrier(4, timeout=30)
    written = []
    write = storage.write

    def writing(url, *parts, **options):
        if url.endswith(".safetensors"):
            together.wait()
        write(url, *parts, **options)
        written.append(url)

    def shards():
        for taken, shard in enumerate(layers(16)):
            assert taken - len(written) <= 4 + 1
            yield shard

    monkeypatch.setattr(storage, "write", writing)
    files = tensors.to_folder(shards(), str(tmp_path), "host")
    assert len(files) == 16 and tensors.find_damage(str(tmp_path), files) is None


@pytest.mark.parametrize("index", ["sound", "missing", "damaged"])
def test_only_the_files_that_are_needed_are_opened(tmp_path, reads, caplog, index):
    files = tensors.to_folder(layers(8), str(tmp_path), "host")
    if index == "missing":
        (tmp_path / "host.index.json.gz").unlink()
    if index == "damaged":
        overwrite(tmp_path / "host.index.json.gz", 30, b"??")
    saved = tensors.from_folder(str(tmp_path), files)
    assert len(saved.shapes()) == 8 and saved.read("w5", ((0, 64), (0, 256))).all()
    assert {file for file, _ in reads} == ({files[2]} if index == "sound" else set(files))
    assert ("is damaged" in caplog.text) == (index == "damaged")


def test_neighbouring_pieces_take_one_request(tmp_path, reads):
    saved = tensors.from_folder(str(tmp_path), tensors.to_folder(layers(4), str(tmp_path), "host"))
    parts = [saved.parts(name, ((0, 64), (0, 256)))[0] for name in ("w1", "w3", "w0")]
    reads.clear()
    assert len(list(pieces.read_parts(parts))) == 3
    assert sorted(size for _, size in reads) == [2**16, 2**17]


def test_in_a_bucket_the_driver_reads_a_checkpoint_once_unless_it_changes(reads):
    def saved(name, shards):
        folder = f"{bucket.url}/{name}"
        files = tensors.to_folder(shards, folder, "host")
        return store.Checkpoint(folder, 1, tuple(files), {})

    with s3.serving() as bucket:
        good = saved("good", layers(4))
        for _ in range(2):
            assert store.read_back(good)
        assert 4 * 2**16 <= sum(size for _, size in reads) <= 1.01 * 4 * 2**16

        url = f"{good.folder}/{good.files[1]}"
        storage.write(url, storage.read(url)[:-1] + b"x")
        with pytest.raises(DamageError, match="do not match their checksum"):
            store.read_back(good)
        storage.remove(url)
        with pytest.raises(DamageError, match="is missing"):
            store.read_back(good)

        diverged = saved("diverged", layers(1, np.nan))
        assert not store.read_back(diverged)
