"""Each `new_host` has an empty cache of its own, as the host of a new slice does."""

import threading
import time
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compilation_cache, compiler, distributed

from slicerl import storage
from slicerl.devices import compile_cache
from tests import s3

_SETTINGS = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")
_INPUT = np.arange(4.0, dtype=np.float32)


@pytest.fixture
def new_host(tmp_path, monkeypatch):
    before = {name: getattr(jax.config, name) for name in _SETTINGS}
    own_cache = compilation_cache.get_file_cache
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    def start(name, folder, files=storage):
        monkeypatch.setattr(compilation_cache, "get_file_cache", own_cache)
        compilation_cache.reset_cache()
        jax.config.update("jax_compilation_cache_dir", str(tmp_path / name))
        monkeypatch.setattr(compile_cache, "storage", files)
        compile_cache.share_compile_cache(folder)

    yield start
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def compiles(*, settle=True):
    """Runs a program as a new process would. Whether it had to be compiled."""
    events = []

    def listen(event, **_):
        events.append(event)

    def program(x):
        return jnp.sin(x) * 3

    jax.monitoring.register_event_listener(listen)
    try:
        np.testing.assert_allclose(jax.jit(program)(_INPUT), np.sin(_INPUT) * 3, rtol=1e-6)
    finally:
        jax.monitoring.unregister_event_listener(listen)
    for thread in threading.enumerate():
        if settle and thread.name == "compile-cache":
            thread.join()
    return "/jax/compilation_cache/cache_hits" not in events


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path / "run/compiled")


@pytest.fixture(params=["disk", "s3"])
def any_folder(request, folder):
    if request.param == "disk":
        yield folder
        return
    with s3.serving() as bucket:
        yield f"{bucket.url}/run/compiled"


def test_a_new_host_does_not_compile_what_another_has(new_host, any_folder):
    new_host("first", any_folder)
    assert compiles()
    new_host("second", any_folder)
    assert not compiles()


def test_what_an_earlier_run_compiled_on_this_host_reaches_the_next_slice(new_host, folder):
    new_host("first", f"{folder}-of-an-earlier-run")
    assert compiles()
    new_host("first", folder)
    assert not compiles()
    new_host("second", folder)
    assert not compiles()


def test_a_damaged_program_is_compiled_and_stored_again(new_host, folder, caplog):
    new_host("first", folder)
    compiles()
    (name,) = storage.names(folder)
    storage.write(f"{folder}/{name}", storage.read(f"{folder}/{name}")[:-1], b"?")
    new_host("second", folder)
    assert compiles()
    assert "is damaged, and is compiled again" in caplog.text
    new_host("third", folder)
    assert not compiles()


def test_a_storage_that_refuses_costs_only_a_compile(new_host, tmp_path, caplog):
    (tmp_path / "file").touch()
    new_host("first", str(tmp_path / "file/compiled"))
    assert compiles()
    assert "Cannot read compiled programs" in caplog.text
    assert "Cannot write compiled programs" in caplog.text


def test_a_silent_storage_is_waited_for_once_and_briefly(new_host, folder, monkeypatch):
    monkeypatch.setattr(compile_cache, "_READ_SECONDS", 0.1)
    back = threading.Event()
    reads = []
    silent = types.SimpleNamespace(
        read=lambda url: reads.append(url) or back.wait(60), write=lambda *_: back.wait(60)
    )
    new_host("first", folder, silent)
    began = time.monotonic()
    try:
        assert compiles(settle=False)
        assert not compiles(settle=False)  # From the host's own cache.
    finally:
        back.set()
    assert len(reads) == 1 and time.monotonic() - began < 30


def test_a_later_host_of_a_gang_writes_only_what_is_missing(new_host, folder, monkeypatch):
    monkeypatch.setattr(compile_cache, "_HEAD_START_SECONDS", 0)
    monkeypatch.setattr(compiler, "_cache_write", compiler._cache_write)
    monkeypatch.setattr(distributed.global_state, "process_id", 1)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    files = mock.Mock(wraps=storage)
    new_host("first", folder, files)
    assert compiles() and files.write.call_count == 1
    new_host("second", folder, files)
    assert not compiles()
    # As when the first host has stored it in the meantime.
    files.read.side_effect = FileNotFoundError
    new_host("third", folder, files)
    assert compiles() and files.write.call_count == 1


def test_the_users_own_cache_wins(new_host, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "mine"))
    new_host("mine", folder)
    assert compiles()
    assert storage.names(str(tmp_path / "mine")) and not storage.names(folder)
