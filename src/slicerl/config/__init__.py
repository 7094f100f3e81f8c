"""The settings of a run."""

from slicerl.config.schema import (
    AlarmConfig,
    ClusterConfig,
    Config,
    EnvConfig,
    EvalConfig,
    LearnerConfig,
    ModelConfig,
    ReplayConfig,
    SamplingConfig,
    TeacherConfig,
    TrackerConfig,
)

__all__ = [
    "AlarmConfig",
    "ClusterConfig",
    "Config",
    "EnvConfig",
    "EvalConfig",
    "LearnerConfig",
    "ModelConfig",
    "ReplayConfig",
    "SamplingConfig",
    "TeacherConfig",
    "TrackerConfig",
]
