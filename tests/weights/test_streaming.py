"""A model as the host of a slice reads it."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
import pytest

from slicerl import storage
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.model.architecture import EMBEDDING
from slicerl.weights import streaming
from slicerl.weights.source import resolve
from tests import mock_hub, s3, tiny

REPO = "acme/tiny"
WEIGHTS = "model.safetensors"
EXPECTED = tiny.make_weights(tiny.make_config(vocab_size=4096))[EMBEDDING]
ROWS = slice(1024, 2048)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(streaming, "_LONGEST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(streaming, "PATIENCE_SECONDS", 20)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"), vocab_size=4096)


@pytest.fixture
def repo(folder, tmp_path, monkeypatch):
    repo = mock_hub.Repo(folder, gated="*.safetensors", signature="first")
    with mock_hub.serve({REPO: repo}, tmp_path):
        monkeypatch.setenv("HF_TOKEN", mock_hub.TOKEN)
        yield repo


@pytest.fixture
def source(repo):
    return resolve(ModelConfig(name=REPO), streams=True)


def assert_reads_rows(tensors):
    np.testing.assert_array_equal(tensors[EMBEDDING][(ROWS,)], EXPECTED[ROWS])


@pytest.mark.parametrize("signature", ["first", None])
def test_only_the_rows_travel_and_nothing_is_kept(repo, source, tmp_path, signature):
    repo.signature = signature
    repo.seen.clear()
    repo.sent.clear()
    assert_reads_rows(source.tensors())
    assert repo.sent[WEIGHTS] <= 1.25 * EXPECTED[ROWS].nbytes
    assert repo.seen["look-ups"] <= 1 and repo.seen["tokens"] == 0
    assert not list(tmp_path.rglob(WEIGHTS))


def test_a_run_on_one_host_fills_the_cache_and_a_slice_uses_it(repo, source):
    dataclasses.replace(source, streams=False).tensors()
    repo.status = 503
    repo.sent.clear()
    assert_reads_rows(source.tensors())
    assert not repo.sent


def test_an_outage_is_waited_out_with_one_warning(repo, source, caplog, monkeypatch):
    repo.status = 503
    with monkeypatch.context() as patch:
        patch.setattr(streaming.log, "filters", [lambda _: setattr(repo, "status", None) or True])
        tensors = source.tensors()
    faults = [500, "cut", 429, 503]
    repo.fault = lambda: faults.pop() if faults else None
    assert_reads_rows(tensors)
    (warning,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert not faults and f"Cannot load {REPO}" in warning.message


def test_an_outage_that_lasts_ends_the_run(repo, source, monkeypatch):
    monkeypatch.setattr(streaming, "PATIENCE_SECONDS", 0.05)
    repo.fault = lambda: 503
    with pytest.raises(storage.StorageError, match="Gave up on acme/tiny"):
        source.tensors()


def test_an_expired_address_is_renewed_and_lost_access_fails_at_once(repo, source, monkeypatch):
    tensors = source.tensors()
    repo.signature = "second"
    assert_reads_rows(tensors)
    repo.fault = lambda: 403
    with pytest.raises(InputError, match="refused") as caught:
        assert_reads_rows(tensors)
    assert "second" not in str(caught.value)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="is gated"):
        assert_reads_rows(tensors)
    with pytest.raises(InputError, match="not found on the Hub"):
        dataclasses.replace(source, name="acme/gone").tensors()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        source.tensors()


def test_a_server_with_no_ranges_is_downloaded_from_with_a_warning(repo, source, caplog):
    repo.ranges = False
    assert_reads_rows(source.tensors())
    assert "sends no ranges" in caplog.text


def test_a_buckets_outage_is_waited_out_too(folder, monkeypatch, caplog):
    monkeypatch.setattr(storage.files, "RETRY_SECONDS", 1e-9)
    with s3.serving() as bucket:
        for path in Path(folder).iterdir():
            storage.write(f"{bucket.url}/model/{path.name}", path.read_bytes())
        source = resolve(ModelConfig(name=f"{bucket.url}/model"), streams=True)
        left = bucket.fail((500, "InternalError"), times=4)
        assert_reads_rows(source.tensors())
        assert not left and "Cannot load" in caplog.text
        storage.remove(f"{bucket.url}/model/{WEIGHTS}")
        with pytest.raises(InputError, match="Cannot read the model"):
            source.tensors()
