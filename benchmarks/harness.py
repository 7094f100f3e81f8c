"""What the benchmarks that drive an engine directly share: its job, requests and page counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slicerl.preflight.check import check
from slicerl.sampler.requests import DispatchResult, Request, SamplingParams
from slicerl.worker.job import Job


def checked_job(settings: dict[str, Any]) -> Job:
    """Returns the job for these settings, on a built-in task that needs no files."""
    # That task's own run_dir may hold the README's run, which this would have to resume.
    found = check(settings | {"env.type": "arithmetic", "run_dir": "runs/benchmark"}, None)
    if found.errors:
        raise found.errors[0]
    return found.job


def request(episode: int, prompt: Sequence[int], new_tokens: int) -> Request:
    """Returns a request whose whole prompt may be shared with its group."""
    params = SamplingParams(max_new_tokens=new_tokens, seed=(0, episode), temperature=1.0)
    return Request(episode=episode, tokens=tuple(prompt), shared=len(prompt) - 1, params=params)


def pool_use(
    dispatches: Sequence[DispatchResult], requests: Sequence[Request], pool_tokens: int
) -> dict[str, float]:
    """Returns how well the dispatches used the pool of cache pages.

    Whatever is prefilled beyond each distinct prompt's own tokens counts as prefilled again.
    """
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
