"""Episodes of several turns, through the real worker and sampler."""

import asyncio
import itertools

import pytest

import slicerl
from slicerl.sampler import client
from slicerl.sampler.engine import SamplerEngine
from tests import runs, tiny
from tests.end_to_end.chatter import Chatter, settings


def tokens_to_prefill(rows):
    """Each different prompt of a step is prefilled once, from where its last turn ended.

    The last token of a prompt is left to decoding, and that of a reply to the next prefill.
    """
    counts = {}
    for row in rows:
        cached = 0
        for position, (before, sampled) in enumerate(itertools.pairwise(row["sampled"]), 1):
            if sampled and not before:
                counts[row["step"], *row["tokens"][:position]] = position - 1 - cached
            elif before and not sampled:
                cached = position - 1
    return sum(counts.values())


@pytest.mark.mesh
def test_turns_share_one_sequence_and_one_cache_and_only_sampled_tokens_are_trained(
    model, tmp_path, monkeypatch
):
    prefilled, run = [], SamplerEngine.run

    def counting(self, command):
        progress = run(self, command)
        prefilled.append(progress.prefilled_tokens)
        return progress

    monkeypatch.setattr(SamplerEngine, "run", counting)
    # A prompt that comes a dispatch late can copy part of a page, so all must come together.
    monkeypatch.setattr(client, "_GRACE_SECONDS", 60)
    history = runs.train(settings(model, tmp_path), Chatter())
    rows = list(history.rollouts())
    assert len(rows) == 2 * 32
    for row in rows:
        unsampled = [
            token
            for token, sampled in zip(row["tokens"], row["sampled"], strict=True)
            if not sampled
        ]
        assert unsampled.count(tiny.USER) == unsampled.count(tiny.ASSISTANT) == 3
        assert [message["role"] for message in row["messages"]] == ["user", "assistant"] * 3
    assert sum(prefilled) == tokens_to_prefill(rows)
    assert sum(step["prefilled_tokens"] for step in history.steps()) == sum(prefilled)
    for step in history.steps():
        assert step["mismatch_kl"] < 1e-9
        assert 0 < step["trained_tokens"] <= step["sampled_tokens"]


def test_a_template_that_rewrites_earlier_turns_gives_a_sequence_for_each(model, tmp_path):
    template = tmp_path / "forgetful.jinja"
    template.write_text(
        tiny.TEMPLATE.replace(
            "message.content", "('-' if message.role == 'assistant' else message.content)"
        )
    )
    history = runs.train(
        settings(model, tmp_path, steps=1, model__chat_template=str(template)), Chatter()
    )
    first = [row for row in history.rollouts() if (row["index"], row["sample"]) == (0, 0)]
    assert [row["part"] for row in first] == [0, 1, 2]
    seen = first[2]["tokens"][: first[2]["sampled"].index(True)]
    assert seen.count(*tiny.ids("-")) == 2
    assert history.steps()[0]["mismatch_kl"] < 1e-9


@pytest.mark.parametrize(
    ("limit", "changes"), [("turn_limit", {}), ("token_limit", {"sampling__max_turns": 99})]
)
def test_limits_end_an_episode_with_a_reason(model, tmp_path, limit, changes):
    rows = list(
        runs.train(settings(model, tmp_path, steps=1, **changes), Chatter(replies=50)).rollouts()
    )
    assert {(row["finish"], row["reward"]) for row in rows} == {(limit, 0)}
    assert max(len(row["tokens"]) for row in rows) <= 96


def test_a_second_turn_that_was_not_declared_is_refused(model, tmp_path):
    with pytest.raises(slicerl.InputError, match="max_turns"):
        runs.train(runs.values(model, tmp_path), Chatter(max_turns=1))


def test_episodes_that_wait_hold_up_no_others_even_with_every_slot_taken(
    model, tmp_path, monkeypatch
):
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 0.05)
    arrived = []

    async def answer(self, problem):
        """Nobody goes on until all 32 episodes have had a turn, and there are 8 slots."""
        arrived.append(problem.id)
        async with asyncio.timeout(200):
            while len(arrived) < 32:
                await asyncio.sleep(0.01)
        return "go on"

    monkeypatch.setattr(Chatter, "answer", answer)
    (step,) = runs.train(settings(model, tmp_path, steps=1, sampling__slots=8), Chatter()).steps()
    assert step["episodes"] == 32
    assert step["mismatch_kl"] < 1e-9
