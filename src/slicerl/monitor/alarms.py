"""Watches each step for the ways in which a run goes on while learning nothing, and names the likely cause."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence

from slicerl.config import Config
from slicerl.errors import AlarmError
from slicerl.monitor.text import number, shortened, transcript
from slicerl.rundir.records import Record
from slicerl.types import Episode, Group

_GRADING_STEPS = 3
_EARLY_STEPS = 5
_MOST = 0.8
_SHOWN = 3
_SHOWN_CHARACTERS = 600

log = logging.getLogger(__name__)


class Alarms:
    """`earlier` is the history so far. Streaks start anew, so that a run can be corrected and resumed."""

    def __init__(self, config: Config, is_exact: bool, earlier: Sequence[Record]) -> None:
        self._config, self._limits = config, config.alarms
        limit = self._limits.mismatch_kl
        self.mismatch_limit = (1e-4 if is_exact else 0.02) if limit is None else limit or math.inf
        self._early_rewards = [row["reward"] for row in earlier if row["reward"] is not None][
            :_EARLY_STEPS
        ]
        self._had_signal = any(row["signal"] for row in earlier)
        self._gradings: deque[tuple[int, int]] = deque(maxlen=_GRADING_STEPS)
        self._flat_rewards: list[float] = []
        self._not_finite = 0

    def watch(self, metrics: Record, groups: Sequence[Group], mismatch_limit: float) -> None:
        """Raises AlarmError. `mismatch_limit` is infinite for a step whose tokens may lag."""
        episodes = [episode for group in groups for episode in group.episodes]
        if metrics["reward"] is not None and len(self._early_rewards) < _EARLY_STEPS:
            self._early_rewards.append(metrics["reward"])
        diagnosis = (
            self._numbers(metrics)
            or self._mismatch(metrics, mismatch_limit)
            or self._grading(metrics, episodes)
            or self._signal(metrics, groups, episodes)
        )
        if diagnosis:
            shown = [group.episodes[0] for group in groups if group.episodes][:_SHOWN]
            head = f"An alarm stopped the run after step {metrics['step']}, at a reward of {number(metrics['reward'])}."
            raise AlarmError("\n\n".join([f"{head}\n{diagnosis}", *map(_sample, shown)]))

    def _numbers(self, metrics: Record) -> str | None:
        # Weights that have blown up give flat groups and so no gradient at all, but their log-probs tell.
        if not math.isfinite(metrics["grad_norm"] + (metrics["entropy"] or 0)):
            self._not_finite += 1
        elif metrics["trained_tokens"]:
            self._not_finite = 0
        if not 0 < self._limits.not_finite_steps <= self._not_finite:
            return None
        return (
            f"The gradient or the model's output was not finite {self._not_finite} times in a row.\n"
            "  Fix: Lower learner.learning_rate, and check your own loss, the size of the rewards, and the model's "
            "weights for NaN. alarms.not_finite_steps tunes this alarm."
        )

    def _mismatch(self, metrics: Record, limit: float) -> str | None:
        if not metrics["mismatch_kl"] > limit:
            return None
        return (
            f"Sampler and learner disagree on the log-probs of the same weights: the mismatch KL at lag 0 is "
            f"{metrics['mismatch_kl']:.2g}, and {limit:.2g} is allowed. The weights were not updated. The fault lies "
            "in rounding, decoding, packing or the transfer of weights, and not in the task.\n"
            "  Fix: Try model.dtype float32. If the mismatch stays, report it as a bug. "
            "alarms.mismatch_kl tunes this alarm."
        )

    def _grading(self, metrics: Record, episodes: Sequence[Episode]) -> str | None:
        self._gradings.append((metrics["ungraded"], metrics["episodes"]))
        failed, total = map(sum, zip(*self._gradings, strict=True))
        error = next((episode.error for episode in episodes if episode.error), None)
        share = self._limits.ungraded_share
        if not (
            share and error and len(self._gradings) == _GRADING_STEPS and failed > share * total
        ):
            return None
        return (
            f"{failed} of the last {total} gradings failed, for example: {error}\n"
            "  Fix: Correct the grader, or raise env.grader_timeout. alarms.ungraded_share tunes this alarm."
        )

    def _signal(
        self, metrics: Record, groups: Sequence[Group], episodes: Sequence[Episode]
    ) -> str | None:
        if metrics["signal"]:
            self._had_signal, self._flat_rewards = True, []
            return None
        if metrics["reward"] is None:
            return None
        self._flat_rewards.append(metrics["reward"])
        # A rare reward leaves gaps by chance, so a run that has had some gets longer.
        steps, patience = (
            len(self._flat_rewards),
            self._limits.no_signal_steps * (1 + self._had_signal),
        )
        if not 0 < patience <= steps:
            return None
        reward = statistics.fmean(self._flat_rewards[-patience:])
        is_masked = metrics["flat_groups"] < metrics["groups"] - metrics["failed_groups"]
        if not is_masked and self._is_solved(reward):
            if steps == patience:
                log.warning(
                    "The task looks solved: %d steps had only flat groups, at a reward of %s.",
                    steps,
                    number(reward),
                )
            return None
        causes = list(_causes(self._config, groups, episodes, is_masked)) or [
            "Every reply to a problem got the same reward. The task may be too hard, or the grader may want "
            "another format: compare the replies below with their answers."
        ]
        return "\n".join(
            [
                f"{steps} steps in a row had no signal: no reply did better than another to the same problem.",
                *(f"  - {cause}" for cause in causes),
                "  Fix: `slicerl check` shows the prompt that the model sees. alarms.no_signal_steps tunes this alarm.",
            ]
        )

    def _is_solved(self, reward: float) -> bool:
        early = statistics.fmean(self._early_rewards)
        has_risen = self._had_signal and reward - early > 0.1 * max(abs(early), abs(reward))
        return has_risen or math.isclose(reward, self._limits.top_reward)


def _causes(
    config: Config, groups: Sequence[Group], episodes: Sequence[Episode], is_masked: bool
) -> Iterator[str]:
    def mostly(flags: Sequence[bool]) -> bool:
        return sum(flags) >= _MOST * len(flags) > 0

    if is_masked or (
        mostly([episode.truncated for episode in episodes]) and not config.sampling.ignore_eos
    ):
        masked = ", and learner.mask_truncated leaves them out of the loss" if is_masked else ""
        yield (
            f"All or nearly all replies were truncated at sampling.max_new_tokens ({config.sampling.max_new_tokens})"
            f"{masked}. Raise it, or check that the chat template is the model's own."
        )
    if mostly([_repeats(episode) for episode in episodes]):
        yield "Repetition: the replies say one thing over and over. Check the template, or lower the learning rate."
    if mostly(
        [
            len({_reply(episode) for episode in group.episodes}) == 1
            for group in groups
            if group.episodes
        ]
    ):
        yield "Identical samples: a group's replies are all the same. Raise sampling.temperature."
    if mostly(
        [
            _lacks_answer(_reply(e), group.ticket.problem.answer)
            for group in groups
            for e in group.episodes
        ]
    ):
        yield "No answer found: the replies are empty, or lack the number that is wanted. Say how to answer."


def _reply(episode: Episode) -> str:
    return str(episode.messages[-1].get("content") or "") if episode.messages else ""


def _repeats(episode: Episode) -> bool:
    tokens = [token for trace in episode.traces for token in trace.tokens[trace.sampled].tolist()]
    triples = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return len(triples) >= 4 and len(set(triples)) <= len(triples) / 2


def _lacks_answer(reply: str, answer: object) -> bool:
    is_numeric = isinstance(answer, str | int | float) and str(answer).rstrip()[-1:].isdigit()
    return not reply.strip() or (is_numeric and not any(character.isdigit() for character in reply))


def _sample(episode: Episode) -> str:
    messages = [
        message | {"content": shortened(message.get("content") or "", _SHOWN_CHARACTERS)}
        for message in episode.messages
    ]
    return f"A transcript (reward {number(episode.reward)}, finish: {episode.finish}):\n{transcript(messages)}"
