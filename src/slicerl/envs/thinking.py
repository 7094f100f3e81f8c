"""Tells a reply's thinking from what it says."""


def is_still_thinking(reply: str) -> bool:
    """Whether the reply ends inside a <think> block."""
    return reply.rfind("<think>") > reply.rfind("</think>")


def after_thinking(reply: str) -> str:
    """What follows the last </think>. A reply that is still thinking has said nothing."""
    return "" if is_still_thinking(reply) else reply.rpartition("</think>")[2]
