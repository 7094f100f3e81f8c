"""Plays a run's first steps on the real scheduler, with modelled time in place of chips.

To be quick at any length of reply, one of the scheduler's tokens stands for several real ones. Of
many workers only a few are played, with their share of the tickets and the step's longest reply.
"""

import dataclasses
import math
import random
from collections import Counter
from statistics import NormalDist, fmean

from slicerl.plan.bounds import full_lengths
from slicerl.plan.timing import SamplerTime
from slicerl.sampler.requests import DispatchResult, Request, SamplingParams
from slicerl.sampler.scheduler import Scheduler, SchedulerOutput
from slicerl.sampler.sizes import SamplerSizes
from slicerl.types import Version
from slicerl.worker.job import Job

_STOP = 0
_TOKENS_IN_A_REPLY = 16
"""About how many of the scheduler's tokens a reply of the mean length has."""
_EPISODES_PLAYED = 256
"""No more workers are played than it takes to have this many episodes in a step."""
_MOST_LAG = 8
"""A greater `replay.max_lag` is played as this, which can only make the step seem longer."""
_LEAST_STEPS_TIMED = 3


def long_tailed(count: int, median: int, longest: int) -> list[int]:
    """Returns log-normal lengths with a sigma of 1, in a fixed random order."""
    spread = NormalDist()
    quantiles = [spread.inv_cdf((number + 0.5) / count) for number in range(count)]
    lengths = [min(longest, math.ceil(median * math.exp(quantile))) for quantile in quantiles]
    random.Random(0).shuffle(lengths)
    return lengths


class SimulatedWorker:
    """A rollout worker's scheduler and its clock. Each of its tokens stands for `unit` tokens."""

    def __init__(self, job: Job, time: SamplerTime, unit: int = 1) -> None:
        prompt, longest = full_lengths(job)
        self._time = time
        self._unit = unit
        self._shared = math.ceil((prompt - 1) / unit)
        self._longest = math.ceil(longest / unit)
        self._group = job.config.sampling.group_size
        self._sizes = _coarser(time.sizes, unit, self._shared + 1, self._longest)
        # A reply ends with a stop token, so the scheduler does not know its length in advance.
        self._scheduler = Scheduler(self._sizes, [_STOP], detokenize=str)
        self.unfinished: dict[int, int] = {}
        """The length that each episode's reply will have."""
        self.seconds = 0.0

    def submit(self, episode: int, length: int) -> Request:
        """Asks for a reply that will have this many real tokens."""
        self.unfinished[episode] = max(1, round(length / self._unit))
        request = Request(
            episode=episode,
            tokens=(1 + episode // self._group,) * (self._shared + 1),
            params=SamplingParams(max_new_tokens=self._longest, seed=(0, episode), temperature=1),
            shared=self._shared,
        )
        self._scheduler.submit(request)
        return request

    def dispatch(self, version: Version) -> DispatchResult:
        """Runs one dispatch. The ranks run one program together, so all wait for the slowest."""
        unit = self._unit
        ranks = self._scheduler.schedule(version)
        result = self._scheduler.progress()
        self.seconds += max(
            sum(self._time.prefill(unit * it.start, unit * len(it.tokens)) for it in rank.prefills)
            for rank in ranks
        )
        self.seconds += max(self._decode(rank, version, result) for rank in ranks)
        return result

    def _decode(self, rank: SchedulerOutput, version: Version, result: DispatchResult) -> float:
        """Advances a rank's sequences, adds their replies to `result`, and returns the seconds."""
        if not rank.decodes:
            return 0
        steps, own_tokens = 0, 0.0
        for seq in rank.decodes:
            episode = seq.request.episode
            known = seq.cached - self._shared
            left = self.unfinished[episode] - known
            count = min(self._sizes.decode_steps, left)
            tokens = [1 + episode] * count
            if count == left:
                tokens[-1] = _STOP
            if reply := self._scheduler.record(seq, tokens, [0.0] * count, version):
                del self.unfinished[episode]
                result.replies.append(reply)
            own_tokens += count * (known + count / 2)
            steps = max(steps, count)
        # Attention reads a group's prompt once.
        groups = len({seq.request.episode // self._group for seq in rank.decodes})
        cached = self._unit * (own_tokens / steps + groups * self._shared)
        return self._unit * steps * self._time.decode(len(rank.decodes), cached)


def step_seconds(
    job: Job, time: SamplerTime, lengths: list[int], training: float, transfer: float
) -> float:
    """Returns the seconds between two updates of a run that is under way.

    `lengths` are those of a step's replies. The learner takes `training` seconds for a step, and
    its weights reach the workers `transfer` seconds later.
    """
    group = job.config.sampling.group_size
    count, tickets = _played(job)
    lag, timed = _steps_played(job)
    unit = 2 ** max(0, round(math.log2(fmean(lengths) / _TOKENS_IN_A_REPLY)))
    workers = [SimulatedWorker(job, time, unit) for _ in range(count)]
    lengths = _thinned(lengths, tickets * group)
    shuffler = random.Random(0)

    opened = 0
    """How many steps' tickets have gone out."""
    replies: Counter[int] = Counter()
    sampled: dict[int, float] = {}
    updates: list[float] = []
    while len(updates) <= lag + timed:
        busy = [worker for worker in workers if worker.unfinished]
        earliest = min(busy, key=lambda worker: worker.seconds, default=None)
        # The tickets of a step go out once the version that is `lag` steps older has arrived.
        arrivals = [0.0] * (lag + 1) + [update + transfer for update in updates]
        opens = arrivals[opened] if opened < len(arrivals) else math.inf
        if earliest is None or opens <= earliest.seconds:
            shuffler.shuffle(lengths)
            for episode, length in enumerate(lengths, opened * len(lengths)):
                worker = workers[episode // group % count]
                worker.seconds = max(worker.seconds, opens)
                worker.submit(episode, length)
            opened += 1
            continue
        for reply in earliest.dispatch(Version(1, max(0, opened - 1 - lag))).replies:
            step = reply.episode // len(lengths)
            replies[step] += 1
            sampled[step] = max(sampled.get(step, 0), earliest.seconds)
        while replies[len(updates)] == len(lengths):
            updates.append(max([sampled[len(updates)], *updates[-1:]]) + training)
    return (updates[lag + timed] - updates[lag]) / timed


def episodes_played(job: Job) -> int:
    """Returns about how many episodes `step_seconds` plays, which decides how long it takes."""
    lag, timed = _steps_played(job)
    return (2 * lag + 1 + timed) * _played(job)[1] * job.config.sampling.group_size


def _played(job: Job) -> tuple[int, int]:
    """Returns how many workers are played, and how many tickets of each step they get."""
    workers = job.rollout_workers
    count = min(workers, _EPISODES_PLAYED)
    count = min(count, math.ceil(_EPISODES_PLAYED * workers / job.episodes_per_step))
    return count, math.ceil(job.config.sampling.prompts_per_step * count / workers)


def _steps_played(job: Job) -> tuple[int, int]:
    """Returns the lag, and how many steps are timed after the first `lag + 1`.

    Those start together, so steps end in waves of that many. Only whole waves are timed.
    """
    lag = min(job.config.replay.max_lag, _MOST_LAG)
    return lag, (lag + 1) * math.ceil(_LEAST_STEPS_TIMED / (lag + 1))


def _thinned(lengths: list[int], count: int) -> list[int]:
    """Returns `count` of the lengths, evenly spread over their order, with the longest."""
    ordered = sorted(lengths)
    spread = [ordered[int((number + 0.5) * len(ordered) / count)] for number in range(count - 1)]
    return [*spread, ordered[-1]]


def _coarser(sizes: SamplerSizes, unit: int, prompt: int, longest: int) -> SamplerSizes:
    """Returns the sizes in tokens that each stand for `unit`, as `prompt` and `longest` do."""
    page_tokens = max(1, sizes.page_tokens // unit)
    decode_steps = max(1, sizes.decode_steps // unit)
    coarse = dataclasses.replace(
        sizes,
        page_tokens=page_tokens,
        sequence_tokens=prompt + longest,
        prompt_tokens=prompt,
        decode_steps=decode_steps,
        prefill_budget=math.ceil(sizes.prefill_budget * decode_steps / sizes.decode_steps),
        window=sizes.window and math.ceil(sizes.window / unit),
        delta_tokens=max(1, sizes.delta_tokens // unit),
    )
    windows = sizes.window_pages / max(1, sizes.window_span)
    return dataclasses.replace(
        coarse,
        pages=max(coarse.sequence_pages, sizes.pool_tokens // (unit * page_tokens)),
        window_pages=math.ceil(windows * coarse.window_span),
    )
