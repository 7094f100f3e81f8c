from slicerl.envs.graders.maths import final_answer, marked_answer

__all__ = ["final_answer", "marked_answer"]
