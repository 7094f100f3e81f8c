"""Conversations as token ids."""

from slicerl.chat.conversation import Chat, read_template
from slicerl.chat.messages import is_continued, prefill, with_reply

__all__ = ["Chat", "is_continued", "prefill", "read_template", "with_reply"]
