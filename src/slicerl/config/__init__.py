"""The settings of a run: their schema, and how files and flags are decoded into it."""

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
