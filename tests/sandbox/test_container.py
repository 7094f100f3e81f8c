"""`image=`, with the real Docker SDK against a stand-in. No test runs a real engine."""

import pytest

from slicerl import InputError
from tests.sandbox import boxes, engine


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    with engine.running() as running:
        for name in ("DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH", "DOCKER_CONTEXT"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("DOCKER_HOST", running.url)
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        monkeypatch.setenv("HOME", str(tmp_path))
        yield running


async def use(box):
    await box.write("a.txt", "text")
    return (await box.run("cat a.txt; env")).output


def test_an_image_is_pulled_and_run_within_the_limits_and_then_removed(stand_in, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "canary")
    limits = {"sandbox_memory_mb": 96, "sandbox_disk_mb": 4, "sandbox_processes": 20}
    output = boxes.in_box(use, "tools:1", **limits)
    assert output.startswith("text") and "canary" not in output
    (container,), (process,) = stand_in.created, stand_in.processes
    assert (container["Image"], container["User"]) == ("tools:1", "65534:65534")
    host = container["HostConfig"]
    wanted = {"NetworkMode": "none", "ReadonlyRootfs": True, "CapDrop": ["ALL"], "PidsLimit": 20}
    wanted |= {"Memory": 100 * 2**20, "AutoRemove": True, "SecurityOpt": ["no-new-privileges"]}
    assert {name: host[name] for name in wanted} == wanted
    assert [f"size={4 * 2**20}" in options for options in host["Tmpfs"].values()] == [True] * 2
    assert [mount["ReadOnly"] for mount in host["Mounts"]] == [True] * 2
    # The stand-in kills nothing, so it was the closed socket that ended the container's process.
    assert (process.wait(60), len(stand_in.pulled), len(stand_in.removed)) == (0, 1, 1)


def test_env_sandbox_container_uses_the_settings_image(stand_in):
    boxes.in_box(use, sandbox="container", sandbox_image="usual:2")
    assert stand_in.created[0]["Image"] == "usual:2"


def test_what_cannot_be_had_is_refused_with_the_remedy(stand_in, monkeypatch, tmp_path):
    with pytest.raises(InputError, match=r"(?s)access denied.*every worker can pull"):
        boxes.in_box(use, "missing:1")
    with pytest.raises(InputError, match=r"env\.sandbox is local"):
        boxes.in_box(use, "tools:1", sandbox="local")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/nothing")
    with pytest.raises(InputError, match=r"(?s)needs a container engine.*Start Docker"):
        boxes.in_box(use, "tools:1")
