from slicerl.chat.tool_calls import Said, read_reply, read_unfinished

__all__ = ["Said", "read_reply", "read_unfinished"]
