"""What is remembered of self-tests: which kernels passed, and which blocks were the fastest.

Those lie beside the compiled programs, and losing one costs only time. A repeatable run also keeps
its own choices, since other blocks would round differently.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import re
from concurrent.futures import wait
from pathlib import Path

import jax

from slicerl import storage
from slicerl.concurrency import in_background
from slicerl.devices.compile_cache import cache_folders
from slicerl.redaction import without_secrets
from slicerl.rundir.records import read_record_if_sound, write_record
from slicerl.selftest.blocks import USUAL, Choices, labels
from slicerl.selftest.suite import Suite

_STORAGE_SECONDS = 10.0
"""How long a cache may take to answer. No run waits out an outage for it."""
_THREAD = "selftest-records"

log = logging.getLogger(__name__)


def passed(suite: Suite, choices: Choices) -> set[str]:
    """Returns the kernels that have passed with these choices, on this kind of chip."""
    return set(_read({name: _pass_key(suite, name, label) for name, label in choices.items()}))


def keep_passes(suite: Suite, choices: Choices) -> None:
    _write({_pass_key(suite, name, label): {name: label} for name, label in choices.items()})


def fastest(suite: Suite) -> dict[str, str]:
    """Returns the blocks that tuning has found for each kernel, or else its usual ones."""
    found = _read({name: _blocks_key(suite, name) for name in suite.names})
    return _known(suite, {name: record.get(name) for name, record in found.items()})


def keep_fastest(suite: Suite, choices: Choices) -> None:
    _write({_blocks_key(suite, name): {name: label} for name, label in choices.items()})


def choices_of_run(suite: Suite) -> dict[str, str] | None:
    """Returns what a repeatable run has used on this kind of chip so far."""
    url = _run_url(suite)
    record = read_record_if_sound(url) if url else None
    return None if record is None else _known(suite, record)


def keep_choices_of_run(suite: Suite, choices: Choices) -> None:
    url = _run_url(suite)
    if url and jax.process_index() == 0 and storage.exists(f"{suite.job.config.run_dir}/run.json"):
        _write_all({url: dict(choices)})


def _known(suite: Suite, stored: dict[str, object]) -> dict[str, str]:
    """Returns a choice for each kernel. Another version may have stored ones that are gone."""
    return {
        name: str(stored[name]) if stored.get(name) in labels(suite.kernels, name) else USUAL
        for name in suite.names
    }


def _run_url(suite: Suite) -> str | None:
    run_dir = suite.job.config.run_dir
    if not (run_dir and suite.job.is_repeatable):
        return None
    chip = re.sub(r"\W+", "-", suite.chip.device_kind.lower())
    return f"{run_dir}/kernels/{suite.role}-{chip}.json"


def _pass_key(suite: Suite, name: str, label: str) -> str:
    sizes = [case.sizes for case in suite.cases_of(name)]
    compiler = suite.chip.client.platform_version, importlib.metadata.version("jaxlib")
    flags = os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")
    return _key("passed", suite, name, label, sizes, jax.__version__, compiler, flags)


def _blocks_key(suite: Suite, name: str) -> str:
    """It leaves out the batch's sizes, so that tuning outlasts a change of them."""
    model, sampling = suite.job.architecture, suite.job.config.sampling
    heads = {(one.heads, one.kv_heads, one.head_dim, one.cached_dims) for one in model.attentions}
    attention = sorted(heads), model.window
    eight_bits = (sampling.quantize_weights, sampling.quantize_cache) * (suite.role == "sampler")
    sizes = model.hidden, attention, model.delta, model.experts
    return _key("blocks", suite, name, sizes, eight_bits)


def _key(kind: str, suite: Suite, name: str, *facts: object) -> str:
    about = suite.chip.device_kind, suite.kernels.name, str(suite.dtype), _source_hash(), facts
    return f"{name}-{kind}-{hashlib.sha256(repr(about).encode()).hexdigest()[:24]}.json"


@functools.cache
def _source_hash() -> str:
    """Returns a hash of the kernels and their cases, which change more often than the version."""
    own = Path(__file__).parent
    files = sorted([*own.glob("*.py"), *own.with_name("kernels").rglob("*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _read(keys: dict[str, str]) -> dict[str, dict[str, object]]:
    """Returns the record of each key that has a sound one, from the first cache that has it."""
    reads = [
        (name, in_background(_THREAD, storage.read, f"{folder}/selftest/{key}"))
        for folder in cache_folders()
        for name, key in keys.items()
    ]
    wait([read for _, read in reads], _STORAGE_SECONDS)
    found: dict[str, dict[str, object]] = {}
    for name, read in reads:
        if read.done() and not read.exception():
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(read.result()), dict):
                    found.setdefault(name, record)
    return found


def _write(records: dict[str, dict[str, str]]) -> None:
    folders = cache_folders()
    # The hosts of a slice have the same records, and a bucket limits the writes to one name.
    folders = folders if jax.process_index() == 0 else folders[-1:]
    _write_all({f"{folder}/selftest/{key}": records[key] for folder in folders for key in records})


def _write_all(records: dict[str, dict[str, str]]) -> None:
    writes = {url: in_background(_THREAD, write_record, url, records[url]) for url in records}
    wait(writes.values(), _STORAGE_SECONDS)
    if failed := [url for url, write in writes.items() if not write.done() or write.exception()]:
        log.warning("Cannot store the self-test's results, as in %s.", without_secrets(failed[0]))
