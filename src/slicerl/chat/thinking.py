from slicerl.chat.messages import CLOSING, OPENING, after_thinking

__all__ = ["CLOSING", "OPENING", "after_thinking"]
