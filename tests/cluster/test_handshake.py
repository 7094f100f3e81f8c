import dataclasses
import importlib.metadata

import pytest

from slicerl.cluster.handshake import Handshake, shared_variables
from slicerl.errors import InputError


def test_settings_travel_and_paths_of_this_host_do_not():
    travel = [
        "HF_TOKEN",
        "HF_ENDPOINT",
        "WANDB_API_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_ENDPOINT_URL",
        "FSSPEC_S3_ANON",
    ]
    stay = [
        "HF_HOME",
        "HF_HUB_CACHE",
        "WANDB_DIR",
        "AWS_CONFIG_FILE",
        "PATH",
        "JAX_PLATFORMS",
        "TPU_NAME",
    ]
    assert list(shared_variables(dict.fromkeys(travel + stay, "x"))) == travel


def test_the_users_compile_cache_travels_only_if_it_is_a_bucket():
    in_bucket = {"JAX_COMPILATION_CACHE_DIR": "gs://bucket/compiled"}
    assert shared_variables(in_bucket) == in_bucket
    assert shared_variables({"JAX_COMPILATION_CACHE_DIR": "/home/me/compiled"}) == {}


def test_every_version_that_differs_is_named_and_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_madeup")
    ours = Handshake.of_driver(compare_source=True)
    assert ours.variables["HF_TOKEN"] == "hf_madeup" and "madeup" not in repr(ours)
    other_source = ours.versions["levanter"][:-9] + "00000000)"
    theirs = dataclasses.replace(
        ours, versions=ours.versions | {"jax": "0.1", "levanter": other_source}
    )
    with pytest.raises(InputError) as caught:
        theirs.adopt("host 1")
    assert caught.value.cause == (
        "The software of host 1 differs: "
        f"jax is {importlib.metadata.version('jax')} there and 0.1 on the driver; "
        f"levanter is {ours.versions['levanter']} there and {other_source} on the driver."
    )
