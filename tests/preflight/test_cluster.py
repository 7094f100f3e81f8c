import pytest

from slicerl.cluster.connection import connect
from slicerl.config import ClusterConfig, Config, ModelConfig
from slicerl.errors import InputError
from slicerl.preflight.settings import check_cluster

POD = {"learner_slice": "v5litepod-32", "rollout_slice": "v6e-8"}


def errors(run_dir="s3://bucket/run", model="owner/model", **cluster):
    config = Config(
        run_dir=run_dir, model=ModelConfig(name=model), cluster=ClusterConfig(**cluster)
    )
    return [str(error) for error in check_cluster(config)]


@pytest.mark.parametrize(
    "cluster", [{}, {"mode": "debug"}, POD, POD | {"mode": "attach", "learner_slices": 2}]
)
def test_sound_settings_pass(cluster):
    assert errors(**cluster) == []


@pytest.mark.parametrize(
    ("cluster", "expected"),
    [
        (POD | {"mode": "local"}, "cluster.mode is local"),
        (POD | {"mode": "debug"}, "cluster.mode is debug"),
        ({"learner_slice": "v4-8"}, "cluster.rollout_slice is not"),
        ({"rollout_slice": "v4-8"}, "cluster.learner_slice is not"),
        ({"learner_slices": 2}, "no type of slice is named"),
        (POD | {"learner_slice": "v5e-12"}, "Use v5litepod-8 or v5litepod-16."),
        (POD | {"rollout_slice": "v5e-12"}, "cluster.rollout_slice is v5e-12"),
        (POD | {"learner_slice": "v6e-512"}, "Use v6e-256."),
        (POD | {"rollout_slice": "v5p-4"}, "Use v5p-8."),
        (POD | {"rollout_slice": "a100"}, "not a TPU type"),
    ],
)
def test_each_mistake_is_one_error(cluster, expected):
    (error,) = errors(**cluster)
    assert expected in error


def test_only_real_slices_need_shared_storage(tmp_path):
    run_dir, model = errors(str(tmp_path), str(tmp_path), **POD)
    assert run_dir.startswith("run_dir is the local folder")
    assert model.startswith("model.name is the local folder")
    assert errors(str(tmp_path), str(tmp_path), **POD, platform="cpu") == []


def test_a_rehearsal_must_not_run_in_the_folder_that_ray_deletes():
    (error,) = errors(
        "/ray/session/runtime_resources/working_dir_files/_ray_pkg_1/runs/a", **POD, platform="cpu"
    )
    assert "absolute path" in error


def test_slices_outside_a_job_are_refused_before_any_ray_starts():
    with (
        pytest.raises(InputError, match="ray job submit"),
        connect(Config(cluster=ClusterConfig(**POD))),
    ):
        pass
