from slicerl.envs.tasks import make_env

__all__ = ["make_env"]
