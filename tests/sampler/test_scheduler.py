"""The scheduler alone, in a world where dicts stand for the caches."""

import random

import pytest

from slicerl.types import Version
from tests.engines import request
from tests.sampler.world import NEW, STOP, World


def test_a_group_is_prefilled_once_whenever_it_arrives_but_not_across_versions():
    world = World()
    prompt = [1, 2, 3, 4, 5, 6, 7]
    assert world.schedule(request(0, prompt), request(1, prompt)) == [(0, prompt[:-1])]
    world.decode()
    assert world.schedule(request(2, prompt)) == []
    world.decode()
    world.version = NEW
    assert world.schedule(request(3, prompt)) == [(0, prompt[:-1])]
    world.decode()


def test_requests_that_arrive_together_share_the_whole_pages_of_a_system_prompt():
    system = [7] * 9
    prefills = World().schedule(*(request(n, [*system, n, n, 9]) for n in (1, 2)))
    assert prefills == [(0, [*system, 1, 1]), (8, [7, 2, 2])]


def test_a_group_stays_on_one_rank_and_another_goes_to_the_emptiest():
    world = World(slots=3, dp_ranks=2)
    world.schedule(*(request(n, [7] * 8 + [1 + n // 2, 9]) for n in range(7)))
    ranks = [seq.dp_rank for _, seq in sorted(world.decoding.items())]
    assert ranks[:4] == [0, 0, 1, 1] and sorted(ranks[4:]) == [0, 1]


def test_a_reply_ends_at_a_stop_token_or_its_length_and_marks_each_version():
    world = World()
    world.schedule(request(0, [1], new=3), request(1, [1], new=3))
    assert world.say(0, 4, 4) is None
    assert world.say(1, 4, 4, STOP).finish == "stop"
    world.version = NEW
    world.schedule()
    cut = world.say(0, 4)
    assert (cut.tokens, cut.versions, cut.finish) == ([4, 4, 4], [0, 0, 1], "length")


def test_a_later_turn_goes_first_and_prefills_only_what_is_new():
    world = World(slots=1)
    world.schedule(request(0, [1, 2, 3, 4, 5]), request(1, [3]))
    world.say(0, 4, STOP)
    assert world.schedule(request(0, [1, 2, 3, 4, 5, 4, STOP, 5, 6], shared=4)) == [(6, [STOP, 5])]
    assert list(world.decoding) == [0]


def test_a_long_prompt_is_prefilled_over_several_dispatches_while_others_decode():
    world = World(prefill_budget=8)
    assert len(world.schedule(request(0, [1] * 20))[0][1]) == 19, "nothing is held up yet"
    world.decode()
    world.scheduler.submit(request(1, [2] * 20))
    world.scheduler.submit(request(2, [2] * 20))
    for start, count, decoding in (0, 8, [0]), (8, 8, [0]), (16, 3, [0, 1, 2]):
        assert world.schedule() == [(start, [2] * count)]
        assert list(world.decoding) == decoding
        world.decode()


def test_the_youngest_is_preempted_keeps_its_reply_and_has_it_prefilled_again():
    world = World(pages=12)
    world.schedule(*(request(n, [1 + n] * 3, new=45) for n in range(2)))
    world.decode()
    world.finish()
    old, young = world.replies[0], world.replies[1]
    assert len(old.tokens) == len(young.tokens) == 45
    assert (old.preempted, old.prefilled_tokens) == (0, 2)
    assert young.preempted == 1 and young.prefilled_tokens > 20


@pytest.mark.parametrize(
    ("stop", "dispatches", "length"),
    [
        ("</answer>", [[1, 2, 3, 1]], 3),
        ("</answer>", [[1] * 30 + [2], [4, 1, STOP]], 32),
        ("€", [[1, 6], [7, 6, 7]], 3),
        ("aaa", [[1], [1], [5, 1, 1], [1, 1]], 6),
        ("</answer>", [[2, 1, 3], [5, STOP]], 5),
    ],
)
def test_a_stop_string_ends_a_reply_at_the_token_that_completes_it(stop, dispatches, length):
    world = World(decode_steps=40)
    world.schedule(request(0, [1], new=40, stop=("never", stop)))
    *unfinished, reply = (world.say(0, *tokens) for tokens in dispatches)
    assert not any(unfinished)
    assert reply.tokens == [token for tokens in dispatches for token in tokens][:length]
    assert (reply.finish, len(reply.logprobs), len(reply.versions)) == ("stop", length, length)


def test_a_request_that_is_longer_than_any_sequence_is_refused():
    with pytest.raises(ValueError, match="can reach 49 tokens"):
        World().schedule(request(0, [1], new=48))


LAYERS = {
    "full": {},
    "window": {"window": 6, "window_pages": 7},
    "delta": {"states": 12, "delta_tokens": 2},
    "all": {"window": 9, "window_pages": 9, "states": 12, "delta_tokens": 4},
}


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.parametrize(
    ("layers", "seed"), [(name, n) for name in LAYERS for n in range(12 if name == "full" else 4)]
)
def test_each_request_sees_its_own_tokens_ends_once_and_every_page_comes_back(
    layers, seed, repeatable, overlaps
):
    chance = random.Random(seed)
    pages = chance.choice([12, 14, 16])
    world = World(
        slots=6,
        pages=pages,
        dp_ranks=1 + seed % 2,
        prefill_budget=9,
        repeatable=repeatable,
        overlaps=overlaps,
        **LAYERS[layers],
    )
    asked = {}
    arrivals = {}
    continued = set()
    preempted = 0

    def choose(episode, index):
        """With so few kinds of token, sequences often begin alike."""
        number = random.Random(f"{seed} {episode} {index}").random()
        return STOP if number < 0.03 else 1 + (number < 0.2)

    def ask(episode, tokens):
        stop = ("</ans</ans",) if episode % 3 == 0 else ()
        asked[episode] = request(episode, tokens, chance.randint(1, 48 - len(tokens)), stop=stop)
        world.scheduler.submit(asked[episode])

    for dispatch in range(2000):
        if dispatch < 60:
            group = dispatch // 3
            ask(dispatch, [1] * (group % 9) + [1 + group % 2] * (1 + group % 5))
            if chance.random() < 0.1:
                world.scheduler.cancel([asked.pop(chance.choice(list(asked))).episode])
            if chance.random() < 0.1:
                world.version = Version(1, world.version.step + 1)
        elif not asked:
            break
        for episode, asking in asked.items():
            arrivals.setdefault((episode, asking.tokens), world.version)
        world.schedule()
        for episode, seq in world.decoding.items():
            entries = world.seen(seq)
            arrival = arrivals[episode, seq.request.tokens]
            assert all(version >= arrival for _, _, version, _ in entries)
            if repeatable:
                prefilled = len(seq.request.tokens) - 1
                ways = ["prefill"] * prefilled + ["decode"] * (len(entries) - prefilled)
                assert [how for _, how, _, _ in entries] == ways
        (world.decode_ahead if overlaps else world.decode)(choose)
        while world.replies:
            episode, reply = world.replies.popitem()
            ended = asked.pop(episode)
            assert reply.tokens == [choose(episode, index) for index in range(len(reply.tokens))]
            is_cut = ended.params.stop and reply.tokens[-2:] == [2, 2]
            is_full = len(reply.tokens) == ended.params.max_new_tokens
            assert reply.tokens[-1] == STOP or is_cut or is_full
            preempted += reply.preempted
            history = [*ended.tokens, *reply.tokens]
            if len(history) < 30 and episode not in continued:
                continued.add(episode)
                ask(episode, [*history[: chance.choice([99, chance.randint(0, 30)])], 7, 8])
    assert not asked and preempted
    assert world.schedule() == [] and not world.decoding
    for rank in world.scheduler._ranks:
        assert rank.pool.available == pages
        assert not rank.windows or rank.windows.pool.available == world.sizes.window_pages
        assert not rank.states or rank.states.pool.available == world.sizes.states
