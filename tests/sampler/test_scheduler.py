"""The scheduler alone. A dict stands for the cache, to show what each slot would attend to."""

import random

import pytest

from slicerl.devices.hardware import MeshShape
from slicerl.sampler.scheduler import Scheduler
from slicerl.sampler.sizes import SamplerSizes
from slicerl.types import Version
from tests.engines import request

STOP = 0
OLD, NEW = Version(1, 0), Version(1, 1)
PIECES = [b"", b"a", b"</ans", b"wer>", b"wer> and", b"<", b"\xe2\x82", b"\xac"]


def spell(tokens):
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace")


def scheduler_with(slots=4, prompts=2, fanout=2, dp_ranks=1):
    sizes = SamplerSizes(
        mesh=MeshShape(1, dp_ranks, 1),
        slots=slots,
        prompts=prompts,
        fanout=fanout,
        prompt_tokens=8,
        slot_tokens=64,
        prompt_block=8,
        slot_block=8,
        head_size=8,
        prefill_tokens=8,
        decode_steps=4,
    )
    return Scheduler(sizes, [STOP], spell)


def admit(scheduler, *requests, version=OLD):
    for asked in requests:
        scheduler.submit(asked)
    return [(work.slot, work.start, work.tokens) for work in scheduler.schedule(version)]


def say(scheduler, episode, *tokens, version=OLD):
    slot = scheduler.running[episode]
    return scheduler.record(slot, list(tokens), [-1.0] * len(tokens), version)


def test_a_group_shares_one_prefill_but_not_across_versions_or_beyond_its_seats():
    scheduler = scheduler_with(slots=8, prompts=4)
    prompt = [5, 6, 7]
    assert admit(scheduler, request(0, prompt), request(1, prompt)) == [(None, 0, (5, 6))]
    assert admit(scheduler, request(2, prompt)) == [(None, 0, (5, 6))]
    assert admit(scheduler, request(3, prompt), version=NEW) == [(None, 0, (5, 6))]
    rows = [scheduler.running[episode].prompt.index for episode in range(4)]
    assert rows == [0, 0, 1, 2]


def test_what_is_not_shared_or_exceeds_a_prompt_row_goes_into_the_slot():
    scheduler = scheduler_with()
    assert admit(scheduler, request(0, range(1, 6), shared=2)) == [
        (None, 0, (1, 2)),
        (0, 0, (3, 4)),
    ]
    assert admit(scheduler, request(1, range(11, 23)))[1] == (1, 0, (19, 20, 21))


def test_requests_wait_in_order_and_go_to_the_emptiest_rank():
    scheduler = scheduler_with(slots=1, dp_ranks=2)
    admit(scheduler, *(request(n, [n + 1, 9]) for n in range(4)))
    assert {n: slot.dp_rank for n, slot in scheduler.running.items()} == {0: 0, 1: 1}
    say(scheduler, 1, STOP)
    admit(scheduler)
    assert {n: slot.dp_rank for n, slot in scheduler.running.items()} == {0: 0, 2: 1}


def test_a_reply_ends_at_a_stop_token_or_its_length_and_marks_each_version():
    scheduler = scheduler_with()
    admit(scheduler, request(0, [1], new=3), request(1, [1], new=3))
    assert say(scheduler, 0, 4, 4) is None
    cut = say(scheduler, 0, 4, version=NEW)
    assert (cut.tokens, cut.versions, cut.finish) == ([4, 4, 4], [0, 0, 1], "length")
    assert say(scheduler, 1, 4, 4, STOP).finish == "stop"
    assert not scheduler.running


def test_a_later_turn_keeps_its_slot_goes_first_and_prefills_only_what_is_new():
    scheduler = scheduler_with(slots=1)
    admit(scheduler, request(0, [1, 2], may_continue=True), request(1, [3]))
    say(scheduler, 0, 4, STOP)
    assert (admit(scheduler), scheduler.running) == ([], {})
    assert admit(scheduler, request(0, [1, 2, 4, STOP, 5, 6], shared=1)) == [(0, 2, (STOP, 5))]
    assert list(scheduler.running) == [0]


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
    scheduler = scheduler_with()
    admit(scheduler, request(0, [1], new=40, stop=("never", stop)))
    *unfinished, reply = (say(scheduler, 0, *tokens) for tokens in dispatches)
    assert not any(unfinished)
    assert reply.tokens == [token for tokens in dispatches for token in tokens][:length]
    assert (reply.finish, len(reply.logprobs), len(reply.versions)) == ("stop", length, length)


def test_a_request_that_no_slot_can_hold_is_refused():
    with pytest.raises(ValueError, match="needs 65 tokens"):
        scheduler_with().submit(request(0, [1], new=65))


class World:
    """Plays random episodes, and keeps the cache that the scheduler's decisions would fill."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.scheduler = scheduler_with(slots=3, prompts=2, dp_ranks=2)
        self.cache = {}
        self.open = {}
        self.version = OLD

    def ask(self, episode, tokens, shared):
        may_continue = len(tokens) < 30 and self.chance.random() < 0.6
        new = self.chance.randint(1, 9)
        self.open[episode] = request(episode, tokens, new, shared=shared, may_continue=may_continue)
        self.scheduler.submit(self.open[episode])

    def write(self, row, start, tokens):
        assert len(self.cache.get(row, ())) >= start
        self.cache[row] = (*self.cache.get(row, ())[:start], *tokens)

    def step(self):
        for work in self.scheduler.schedule(self.version):
            part = ("prompt", work.prompt.index) if work.slot is None else ("slot", work.slot)
            self.write((work.prompt.dp_rank, *part), work.start, work.tokens)
        running = list(self.scheduler.running.values())
        assert len({(slot.dp_rank, slot.index) for slot in running}) == len(running)
        assert len({(id(slot.prompt), slot.seat) for slot in running}) == len(running)
        for slot in running:
            self.decode(slot)

    def decode(self, slot):
        own = (slot.dp_rank, "slot", slot.index)
        self.write(own, slot.cached, [slot.next_input])
        prompt = self.cache.get((slot.dp_rank, "prompt", slot.prompt.index), ())
        seen = (*prompt[: len(slot.prompt.tokens)], *self.cache[own])
        assert seen == (*slot.request.tokens, *slot.reply.tokens)
        if reply := self.scheduler.record(slot, [self.chance.randrange(6)], [-1.0], self.version):
            asked = self.open.pop(reply.episode)
            if asked.may_continue:
                history = [*asked.tokens, *reply.tokens]
                kept = self.chance.choice([len(history), self.chance.randint(0, len(history))])
                self.ask(reply.episode, [*history[:kept], 7, 8], asked.shared)


@pytest.mark.parametrize("seed", range(20))
def test_each_slot_sees_its_own_tokens_every_request_ends_and_every_slot_comes_back(seed):
    world = World(seed)
    for episode in range(60):
        group = episode // 3
        world.ask(episode, [1 + group % 4] * (1 + group % 11), shared=group % 11)
        if world.chance.random() < 0.1:
            cancelled = world.chance.choice(list(world.open))
            world.scheduler.cancel([cancelled])
            del world.open[cancelled]
        if world.chance.random() < 0.1:
            world.version = Version(1, world.version.step + 1)
        world.step()
    for _ in range(2000):
        world.step()
    assert not world.open
    admit(world.scheduler, *(request(n, [1, 2]) for n in range(6)))
    assert len(world.scheduler.running) == 6
