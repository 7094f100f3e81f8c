"""What a run of dispatches says of the pool of pages."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def pool_use(
    dispatches: Sequence[Any], requests: Sequence[Any], pool_tokens: int
) -> dict[str, float]:
    """Whatever is prefilled beyond each distinct prompt's own tokens counts as prefilled again."""
    replies = [reply for progress in dispatches for reply in progress.replies]
    prompts = {request.tokens[:-1] for request in requests}
    once = len(_prefix_tree(prompts))
    sampled = sum(len(reply.tokens) for reply in replies)
    prefilled = sum(reply.prefilled_tokens for reply in replies)
    live = [progress.live_tokens for progress in dispatches if progress.waiting]
    return {
        "live_while_waiting": float(np.mean(live)) / pool_tokens if live else float("nan"),
        "prefilled_again": (prefilled - once) / (once + sampled),
        "preempted": sum(reply.preempted for reply in replies),
    }


def _prefix_tree(prompts: set[tuple[int, ...]]) -> dict[tuple[int, int], int]:
    nodes: dict[tuple[int, int], int] = {}
    for prompt in prompts:
        node = -1
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes))
    return nodes
