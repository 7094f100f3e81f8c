from slicerl.envs.tasks import calculate

__all__ = ["calculate"]
