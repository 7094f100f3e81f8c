from slicerl.envs.graders.notation import as_text

__all__ = ["as_text"]
