"""Conversations as token ids."""

from slicerl.chat.conversation import Chat, read_template

__all__ = ["Chat", "read_template"]
