"""The commands of submodules/README.md, with real git and uv, on a project that needs no index."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import numpy as np
import pytest

import slicerl
from slicerl.devices.backend import LIBTPU
from tests import engines, oracle, tiny

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")

# The small project takes these two settings from the real one.
PYPROJECT = (ROOT / "pyproject.toml").read_text()
TPU_EXTRA = re.search(r"^tpu = .*", PYPROJECT, re.MULTILINE)[0]
EXCLUSION = re.search(r"(?ms)^exclude-dependencies = .*?^]", PYPROJECT)[0]


def package(folder, name, module, text="", version="0.2.0", needs=(), more=""):
    (folder / "src" / module).mkdir(parents=True, exist_ok=True)
    (folder / "src" / module / "__init__.py").write_text(f"ORIGIN = {text!r}\n")
    (folder / "pyproject.toml").write_text(
        f'[project]\nname = "{name}"\nversion = "{version}"\nrequires-python = ">=3.12"\n'
        f"dependencies = {[*needs]}\n{more}\n"
        '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
        f'[tool.uv.build-backend]\nmodule-name = "{module}"\n'
    )


def release(folder, module, name, version):
    """A wheel with nothing in it but a mark of where it came from."""
    stem = f"{name.replace('-', '_')}-{version}"
    info = f"{stem}.dist-info"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{module}/__init__.py", "ORIGIN = 'release'\n")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", "")


class Project:
    def __init__(self, scratch):
        self.folder = scratch / "project"
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("UV_", "GIT_", "VIRTUAL_"))
        }
        self.variables = kept | {
            "UV_OFFLINE": "1",
            "UV_CACHE_DIR": str(scratch / "cache"),
            "UV_PYTHON": os.path.realpath(sys.executable),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        for module in ("levanter", "haliax"):
            release(scratch, module, f"marin-{module}", "1.0")
        release(scratch, "libtpu", *LIBTPU.split("=="))
        more = (
            f"[project.optional-dependencies]\n{TPU_EXTRA}\ngcp = []\n"
            f"[tool.uv]\nno-index = true\nfind-links = ['{scratch}']\n{EXCLUSION}"
        )
        package(
            self.folder,
            "slicerl",
            "project",
            needs=["marin-levanter==1.0", "marin-haliax==1.0"],
            more=more,
        )
        for name in (
            "submodules/pin.py",
            "submodules/.gitignore",
            "infra/install.sh",
            "infra/install_sandbox.sh",
            "infra/export_constraints.sh",
        ):
            (self.folder / name).parent.mkdir(exist_ok=True)
            shutil.copy(ROOT / name, self.folder / name)
        (self.folder / "infra/constraints.txt").write_text(
            "marin-levanter==1.0\nmarin-haliax==1.0\n"
        )
        (self.folder / ".gitignore").write_text("uv.lock\n")
        self.commit(self.folder)

    def run(self, *command, status=0, cwd=None, **variables):
        result = subprocess.run(
            command,
            cwd=cwd or self.folder,
            env=self.variables | variables,
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert result.returncode == status, result.stderr
        return result

    def commit(self, folder):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Change"]):
            self.run("git", *words, cwd=folder)
        return self.run("git", "rev-parse", "HEAD", cwd=folder).stdout.strip()

    def pin(self, *words, status=0):
        return self.run("uv", "run", "submodules/pin.py", *words, status=status).stderr

    def origins(self, python=("uv", "run", "python")):
        return self.run(
            *python, "-c", "import levanter, haliax; print(levanter.ORIGIN, haliax.ORIGIN)"
        ).stdout.split()

    def origins_on_a_node(self, node):
        """Copies the project elsewhere as `ray up` does, and installs it there with libtpu."""
        shutil.copytree(
            self.folder, node, ignore=shutil.ignore_patterns(".git", ".venv", "uv.lock")
        )
        self.run("uv", "venv", node / "venv", cwd=node)
        self.run("sh", node / "infra/install.sh", UV_PYTHON=str(node / "venv"))
        self.run(node / "venv/bin/python", "-c", "import libtpu")
        return self.origins([node / "venv/bin/python"])

    def shipped(self, job):
        """Packs and unpacks the project as Ray does with a job's working directory."""
        from ray._private.runtime_env.packaging import create_package

        archive = job.with_suffix(".zip")
        excludes = [".git", ".venv"]  # Ray's own defaults.
        create_package(str(self.folder), archive, include_gitignore=True, excludes=excludes)
        shutil.unpack_archive(archive, job)
        return job

    def changes(self):
        return self.run("git", "status", "--porcelain").stdout.splitlines()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_the_commands_for_a_tpu_vm_bring_libtpu_and_the_extra_alone_does_not(project):
    imports_libtpu = ("python", "-c", "import libtpu")
    project.run("uv", "run", "--extra", "tpu", *imports_libtpu, status=1)

    (install,) = re.findall(r"^uv .*libtpu.*", (ROOT / "docs/tpus.md").read_text(), re.MULTILINE)
    project.run("sh", "-c", install, UV_PYTHON=str(project.folder / ".venv"))
    project.run("uv", "run", *imports_libtpu)


def test_exported_constraints_pin_libtpu(project):
    project.run("sh", "infra/export_constraints.sh")
    header, *pins = (project.folder / "infra/constraints.txt").read_text().splitlines()
    assert header == (ROOT / "infra/constraints.txt").read_text().splitlines()[0]
    assert pins == ["marin-haliax==1.0", "marin-levanter==1.0", LIBTPU]


def test_a_monorepo_is_pinned_reaches_a_node_and_is_released(project, tmp_path):
    marin = tmp_path / "marin"
    workspace = (
        "[tool.uv.workspace]\nmembers = ['lib/*']\n"
        "[tool.uv.sources]\nmarin-haliax = {workspace = true}"
    )
    package(marin, "marin-root", "marin", more=workspace)
    package(marin / "lib/haliax", "marin-haliax", "haliax", "mine")
    package(marin / "lib/levanter", "marin-levanter", "levanter", "mine", needs=["marin-haliax"])
    project.commit(marin)
    assert project.origins() == ["release", "release"]

    project.pin(marin / "lib/levanter")
    assert project.origins() == ["mine", "mine"]
    assert project.changes() == [" M pyproject.toml"]
    (project.folder / "submodules/levanter/lib/levanter/src/levanter/__init__.py").write_text(
        "ORIGIN = 'edited'"
    )
    assert project.origins() == project.origins_on_a_node(tmp_path / "node") == ["edited", "mine"]
    job = project.shipped(tmp_path / "job")
    assert "edited" in (job / "levanter/__init__.py").read_text()
    assert "mine" in (job / "haliax/__init__.py").read_text()
    assert "has uncommitted edits" in project.pin(marin, status=2)

    project.pin("--release")
    assert project.origins([project.folder / ".venv/bin/python"]) == ["release", "release"]
    assert project.origins_on_a_node(tmp_path / "other-node") == ["release", "release"]
    assert project.changes() == []
    assert not {"levanter", "haliax"} & set(os.listdir(project.shipped(tmp_path / "other-job")))

    (project.folder / "levanter").mkdir()
    assert "the pin needs that name" in project.pin(marin, status=2)


def test_a_url_is_pinned_at_a_commit_and_a_bad_pin_changes_nothing(project, tmp_path):
    fork, commits = tmp_path / "fork", {}
    for text, name, needs in [
        ("first", "marin-levanter", []),
        ("renamed", "levanter", []),
        ("impossible", "marin-levanter", ["marin-haliax>5"]),
        ("last", "marin-levanter", []),
    ]:
        package(fork, name, "levanter", text, needs=needs)
        commits[text] = project.commit(fork)

    project.pin(fork.as_uri(), commits["first"])
    pinned = (project.folder / "pyproject.toml").read_text()
    for words, message in [
        ([fork.as_uri(), commits["renamed"]], "has no package named marin-levanter"),
        ([fork.as_uri(), commits["impossible"]], "marin-haliax>5"),
        ([fork.as_uri(), "no-such-branch"], "no-such-branch"),
        ([tmp_path / "nowhere"], "Check the source"),
    ]:
        assert message in project.pin(*words, status=2)
        assert (project.folder / "pyproject.toml").read_text() == pinned
    assert project.origins() == ["first", "release"]

    package(fork, "marin-levanter", "levanter", "uncommitted")
    assert "leaves out" in project.pin(fork)
    assert project.origins() == ["last", "release"]


ENGINES = """
import json, sys
from tests import engines

job = engines.make_job(sys.argv[1])
learner = engines.Learner(job)
sampler = engines.make_sampler(job, learner.publish())
replies, _ = engines.generate(sampler, [engines.request(0, [9, 10, 11])])
said = [int(token) for token in replies[0].tokens]
sampled = [float(logprob) for logprob in replies[0].logprobs]
(scored,) = learner.forward([engines.datum([9, 10, 11], said, sampled)])
print(json.dumps([said, sampled, scored[-len(said) :].tolist()]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("where", ["here", "in a job"])
def test_an_edit_in_the_pinned_levanter_changes_what_both_engines_compute(
    project, tmp_path, model, where
):
    installed = Path(sysconfig.get_path("purelib"))
    fork = tmp_path / "fork"
    package(fork, "marin-levanter", "levanter")
    no_bytecode = shutil.ignore_patterns("__pycache__")
    real = Path(importlib.util.find_spec("levanter").origin).parent
    shutil.copytree(real, fork / "src/levanter", ignore=no_bytecode, dirs_exist_ok=True)
    project.commit(fork)
    project.pin(fork)
    edited = project.folder / "submodules/levanter/src/levanter/utils/activation.py"
    edited.write_text(edited.read_text().replace("silu: hnn.silu", "silu: hnn.gelu"))

    ours = [str(ROOT), str(Path(slicerl.__file__).parents[1])]
    if where == "here":
        # The small project's environment has the pin. It borrows all other packages from this one.
        packages = next(project.folder.glob(".venv/lib/*/site-packages"))
        shutil.rmtree(packages / "haliax")
        (packages / "zz_borrowed.pth").write_text(str(installed))
        python, path = project.folder / ".venv/bin/python", ours
    else:
        # This environment has the release, as a node does. Ray puts the job's folder first.
        python, path = sys.executable, [str(project.shipped(tmp_path / "job")), *ours]
    done = project.run(python, "-c", ENGINES, model, cwd=tmp_path, PYTHONPATH=os.pathsep.join(path))
    said, sampled, scored = json.loads(done.stdout.splitlines()[-1])

    def expected(activation):
        job = engines.make_job(tiny.make_model(tmp_path / activation, hidden_act=activation))
        return oracle.logprobs(job, engines.file_weights(job), [9, 10, 11], said)

    assert np.abs(expected("gelu_new") - expected("silu")).max() > 0.01
    np.testing.assert_allclose([sampled, scored], [expected("gelu_new")] * 2, atol=1e-4)
