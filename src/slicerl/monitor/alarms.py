"""Stops a run that goes on while it learns nothing, and says what the likely cause is."""

import logging
import math
import shlex
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import chain

from slicerl.algorithms.credit import compared_rewards, entries_of
from slicerl.checkpoints.ranking import is_mostly_ungraded
from slicerl.config import Config, SamplingConfig
from slicerl.errors import AlarmError
from slicerl.monitor.metrics import reaches, top_reward
from slicerl.monitor.text import (
    format_number,
    format_transcript,
    main_score,
    message_text,
    speaker,
    truncate_middle,
    ungraded_note,
)
from slicerl.rundir.records import Record
from slicerl.types import Episode, Group, Message

_MOSTLY = 0.8
"""The share of replies that must show a symptom for it to be named as a cause."""
_GRADING_STEPS = 3
_FEWEST_FAILURES = 3
"""Fewer failed gradings in an evaluation may be chance, and do not stop a run."""
_EARLY_STEPS = 5
_SHOWN_EPISODES = 3
_SHOWN_CHARACTERS = 600
_FIX_GRADER = (
    "  Fix: Correct the grader, or raise env.grader_timeout. "
    "alarms.ungraded_share tunes this alarm."
)
_UNKNOWN_TOP = "If no reward is higher, the task is solved: set alarms.top_reward to this one."
_DEFAULT_CAUSE = (
    "Every reply to a problem got the same reward. The task may be too hard, or the grader may "
    "want another format: compare the replies below with their answers."
)

log = logging.getLogger(__name__)


class Alarms:
    """Checks each step's metrics and episodes. Each `_check` method returns a diagnosis or None.

    `is_exact` says that matmuls are in full float32. `earlier` holds the metrics of the steps so
    far. Streaks are counted from this start, so that a corrected run can resume.
    """

    def __init__(self, config: Config, is_exact: bool, earlier: Sequence[Record]) -> None:
        self._config = config
        self._sampling = config.sampling
        self._limits = config.alarms
        self._limit_reward = config.env.limit_reward
        self._has_warned_of_limits = False
        self._learns_from_rewards = config.learner.learns_from_rewards
        if self._limits.mismatch_kl is not None:
            self.mismatch_limit = self._limits.mismatch_kl or math.inf
        elif self._sampling.is_quantized:
            self.mismatch_limit = 0.1
        else:
            self.mismatch_limit = 1e-4 if is_exact else 0.02
        rewards = [row["reward"] for row in earlier if row["reward"] is not None]
        self._early_rewards = rewards[:_EARLY_STEPS]
        self._had_signal = any(row.get("signal") for row in earlier)
        self._recent: deque[Record] = deque(maxlen=_GRADING_STEPS)
        self._rewards_without_signal: list[float | None] = []
        self._not_finite = 0

    def watch(self, metrics: Record, groups: Sequence[Group], mismatch_limit: float) -> None:
        """Raises AlarmError if this step trips an alarm.

        `mismatch_limit` is infinite for a step whose tokens may come from older weights.
        """
        if metrics["reward"] is not None and len(self._early_rewards) < _EARLY_STEPS:
            self._early_rewards.append(metrics["reward"])
        diagnosis = self._check_finite(metrics) or self._check_mismatch(metrics, mismatch_limit)
        if self._learns_from_rewards:
            self._warn_if_limits_are_rewarded(metrics["step"], groups)
            diagnosis = diagnosis or self._check_grading(metrics, groups)
            diagnosis = diagnosis or self._check_signal(metrics, groups)
        if diagnosis:
            main = main_score(metrics) if not self._learns_from_rewards else "reward"
            head = (
                f"An alarm stopped the run after step {metrics['step']}, "
                f"at a {main} of {format_number(metrics.get(main))}.\n{diagnosis}"
            )
            firsts = [group.episodes[0] for group in groups if group.episodes]
            raise AlarmError(
                "\n\n".join([head, *map(_example_transcript, firsts[:_SHOWN_EPISODES])])
            )

    def _warn_if_limits_are_rewarded(self, step: int, groups: Sequence[Group]) -> None:
        reward = self._limit_reward
        if not isinstance(reward, float) or self._has_warned_of_limits:
            return
        for group in groups:
            got_limit_reward = any(e.hit_a_limit and e.reward == reward for e in group.episodes)
            graded = [entry.reward for entry in entries_of(group.episodes)]
            if got_limit_reward and min(graded, default=reward) < reward:
                self._has_warned_of_limits = True
                log.warning(
                    "Step %d: an episode that ran into a limit of turns or tokens got %s, and so "
                    "beat one that was graded %s. That teaches the model never to finish. Set "
                    "env.limit_reward to auto, or to your lowest reward.",
                    step,
                    format_number(reward),
                    format_number(min(graded)),
                )
                return

    def _check_finite(self, metrics: Record) -> str | None:
        # Diverged weights give zero-variance groups and so no gradient, but non-finite log-probs.
        if not math.isfinite(metrics["grad_norm"] + (metrics["entropy"] or 0)):
            self._not_finite += 1
        elif metrics["trained_tokens"]:
            self._not_finite = 0
        if not 0 < self._limits.not_finite_steps <= self._not_finite:
            return None
        return (
            "The gradient or the model's output was not finite "
            f"{self._not_finite} times in a row.\n"
            "  Fix: Lower learner.learning_rate, and check your own loss, the size of the rewards, "
            "and the model's weights for NaN. alarms.not_finite_steps tunes this alarm."
        )

    def _check_mismatch(self, metrics: Record, limit: float) -> str | None:
        if not (metrics.get("mismatch_kl") or 0) > limit:
            return None
        remedy = "model.dtype float32"
        if self._sampling.is_quantized:
            remedy = "int8 or null for sampling.quantize_weights and sampling.quantize_cache"
        return (
            "Sampler and learner disagree on the log-probs of the same weights: the mismatch KL at "
            f"lag 0 is {metrics['mismatch_kl']:.2g}, and {limit:.2g} is allowed. The weights were "
            "not updated. The fault lies in rounding, decoding, packing or the transfer of "
            "weights, and not in the task.\n"
            f"  Fix: Try {remedy}. If the mismatch stays, report it as a bug. "
            "alarms.mismatch_kl tunes this alarm."
        )

    def _check_grading(self, metrics: Record, groups: Sequence[Group]) -> str | None:
        self._recent.append(metrics)
        if not self._limits.ungraded_share or len(self._recent) < _GRADING_STEPS:
            return None
        failed = sum(row["ungraded"] for row in self._recent)
        total = sum(row["episodes"] for row in self._recent)
        episodes = chain.from_iterable(group.episodes for group in groups)
        error = next((episode.error for episode in episodes if episode.error), None)
        if error is None or failed <= self._limits.ungraded_share * total:
            return None
        return f"{failed} of the last {total} gradings failed, for example: {error}\n{_FIX_GRADER}"

    def _check_signal(self, metrics: Record, groups: Sequence[Group]) -> str | None:
        if metrics["signal"]:
            self._had_signal = True
            self._rewards_without_signal.clear()
            return None
        episodes = [episode for group in groups for episode in group.episodes]
        if metrics["reward"] is None and not any(one.takes_worst_reward for one in episodes):
            return None
        self._rewards_without_signal.append(metrics["reward"])
        steps = len(self._rewards_without_signal)
        # A rare reward leaves gaps by chance, so a run that has had signal gets more time.
        patience = self._limits.no_signal_steps * (2 if self._had_signal else 1)
        if not 0 < patience <= steps:
            return None
        rewards = [one for one in self._rewards_without_signal[-patience:] if one is not None]
        tops = [top_reward(episode, self._config) for episode in episodes]
        is_masked = metrics["flat_groups"] < metrics["groups"] - metrics["failed_groups"]
        if rewards and not is_masked and (verdict := self._good_end(rewards, tops)):
            if steps == patience:
                warning = "%s: %d steps had only flat groups, at a reward of %s."
                log.warning(warning, verdict, steps, format_number(statistics.fmean(rewards)))
            return None
        causes = list(_causes_of_no_signal(self._sampling, groups, is_masked)) or [_DEFAULT_CAUSE]
        if rewards and None in tops:
            causes.append(_UNKNOWN_TOP)
        lines = [
            f"{steps} steps in a row had no signal: "
            "no reply did better than another to the same problem.",
            *(f"  - {cause}" for cause in causes),
            "  Fix: `slicerl check` shows the prompt that the model sees. "
            "alarms.no_signal_steps tunes this alarm.",
        ]
        return "\n".join(lines)

    def _good_end(self, rewards: list[float], tops: list[float | None]) -> str | None:
        """Says why there is no need to stop: the reward is at its top, or has risen by a tenth."""
        reward = statistics.fmean(rewards)
        known = [top for top in tops if top is not None]
        if known and known == tops and reaches(reward, statistics.fmean(known)):
            return "The task looks solved"
        early = statistics.fmean(self._early_rewards)
        if self._had_signal and reward - early > 0.1 * max(abs(early), abs(reward)):
            return "The task looks solved, or else the model has stopped exploring"
        return None


def check_evaluation(config: Config, version: int, groups: Sequence[Group]) -> str | None:
    """Returns a diagnosis if too many gradings of an evaluation failed, or of one of its sets."""
    limit = config.alarms.ungraded_share
    if not limit or not config.learner.learns_from_rewards:
        return None
    sets: dict[str, list[Episode]] = defaultdict(list)
    for group in groups:
        sets[group.ticket.problem.eval_set] += group.episodes
    for name, episodes in sets.items():
        errors = [episode.error for episode in episodes if episode.error]
        if len(errors) >= _FEWEST_FAILURES and len(errors) > limit * len(episodes):
            where = f" on {name}" if name else ""
            return (
                f"An alarm stopped the run at the evaluation after {version} steps.\n"
                f"{len(errors)} of its {len(episodes)} gradings failed{where}, "
                f"for example: {errors[0]}\n{_FIX_GRADER}"
            )
    return None


def warn_of_weak_scores(config: Config, evaluation: Record) -> None:
    """Warns if a score rests on few grades, or pass@k suffers from how a pass is defined.

    A shaped reward may never reach its top, however often the answer is right.
    """
    for scores in evaluation.get("sets", {}).values() or [evaluation["scores"]]:
        if is_mostly_ungraded(scores) and (note := ungraded_note(scores)):
            log.warning("This score says little, and cannot count as the best: %s.", note)
    parts = evaluation.get("top_parts")
    named = config.eval.pass_metric
    if named and f"env/{named.removeprefix('env/')}" not in evaluation["scores"]:
        known = [name[4:] for name in evaluation["scores"] if name.startswith("env/")]
        log.warning(
            "There is no pass@k: no reward has the part %r that eval.pass_metric names. Parts: %s.",
            named,
            ", ".join(known) or "none",
        )
    if config.eval.pass_metric is None and evaluation["scores"].get("pass@1") == 0 and parts:
        log.warning(
            "pass@k is 0, since no reply had the top reward, but some had 1 for %s. If such a part "
            "says that a reply is right, name it, as in --eval.pass_metric %s.",
            " and for ".join(parts),
            shlex.quote(parts[0]),
        )


def _example_transcript(episode: Episode) -> str:
    messages: list[Message] = []
    for message in episode.messages:
        content = truncate_middle(message_text(message), _SHOWN_CHARACTERS)
        messages.append({"role": speaker(message), "content": content})
    result = f"reward {format_number(episode.reward)}, finish: {episode.finish}"
    return f"A transcript ({result}):\n{format_transcript(messages)}"


def _causes_of_no_signal(
    sampling: SamplingConfig, groups: Sequence[Group], is_masked: bool
) -> Iterator[str]:
    """Yields the likely reasons why no reply beat another, judging by the replies themselves.

    `is_masked` says that rewards did differ, but only for replies that the loss left out.
    """
    episodes: list[Episode] = []
    identical = []
    unanswered = []
    for group in groups:
        episodes += group.episodes
        replies = [_last_reply(episode) for episode in group.episodes]
        if replies:
            identical.append(len(set(replies)) == 1)
        unanswered += [_lacks_answer(reply, group.ticket.problem.answer) for reply in replies]

    is_cut_off = _mostly([episode.truncated for episode in episodes]) and not sampling.ignore_eos
    if is_masked or is_cut_off:
        masked = ", and learner.mask_truncated leaves them out of the loss" if is_masked else ""
        yield (
            "All or nearly all replies were truncated at sampling.max_new_tokens "
            f"({sampling.max_new_tokens}){masked}. "
            "Raise it, or check that the chat template is the model's own."
        )
    credited = [group.episodes for group in groups if any(e.replies for e in group.episodes)]
    if _mostly([max(map(len, compared_rewards(own)), default=0) < 2 for own in credited]):
        yield (
            "No reply has another of its role to be compared with: reply_rewards are None, or "
            "roles differ between the episodes of a group."
        )
    if _mostly([episode.hit_a_limit for episode in episodes]):
        yield (
            "All or nearly all episodes ran into a limit. "
            "Raise sampling.max_turns or sampling.max_episode_tokens."
        )
    if _mostly([_is_repetitive(episode) for episode in episodes]):
        yield (
            "Repetition: the replies say one thing over and over. "
            "Check the template, or lower the learning rate."
        )
    if _mostly(identical):
        yield "Identical samples: a group's replies are all the same. Raise sampling.temperature."
    if _mostly(unanswered):
        yield (
            "No answer found: the replies are empty, or lack the number that is wanted. "
            "Say how to answer."
        )


def _mostly(flags: Sequence[bool]) -> bool:
    return sum(flags) >= _MOSTLY * len(flags) > 0


def _last_reply(episode: Episode) -> str:
    return str(episode.messages[-1].get("content") or "") if episode.messages else ""


def _is_repetitive(episode: Episode) -> bool:
    """Whether at least half of the sampled token trigrams are repeats."""
    tokens = []
    for trace in episode.traces:
        tokens += trace.tokens[trace.sampled].tolist()
    triples = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return len(triples) >= 4 and len(set(triples)) <= len(triples) / 2


def _lacks_answer(reply: str, answer: object) -> bool:
    is_numeric = isinstance(answer, str | int | float) and str(answer).rstrip()[-1:].isdigit()
    has_digit = any(character.isdigit() for character in reply)
    return not reply.strip() or (is_numeric and not has_digit)
