import random
from collections import Counter

import pytest

from slicerl.replay.buffer import ReplayBuffer, WorkerStatus
from slicerl.replay.schedule import Schedule
from slicerl.types import Group, Manifest, Problem, Ticket, Version

PROBLEMS = [Problem(str(number), []) for number in range(7)]
SAMPLES = {"train": 2, "eval": 1}


class World:
    """A learner and three workers that move in random order, repeat themselves and die.

    An episode is just the versions that its worker held while it was played. Every fourth version
    is evaluated.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lag = self.random.randrange(4)
        self.width = self.random.randint(1, 4)
        self.steps = 12
        self.schedule = Schedule(None, PROBLEMS, seed, self.width)
        self.loaded = dict.fromkeys("abc")
        self.known = dict.fromkeys("abc")
        self.held = {name: [] for name in self.loaded}
        self.sent = []
        self.history = []
        self.evaluated = set()
        self.incarnation = self.saved = 0
        self.restart()

    def restart(self):
        self.incarnation += 1
        self.buffer = ReplayBuffer(self.incarnation, self.lag, SAMPLES, self.random.randint(1, 4))
        self.evaluating = None
        self.step = self.opened = self.saved
        del self.history[self.saved :]
        self.publish()

    def publish(self):
        until = min(self.step + self.lag + 1, self.steps)
        tickets = []
        for step in range(self.opened, until):
            tickets += self.schedule.tickets(step)
        if self.step % 4 == 0:
            self.evaluating = self.step
            tickets += [Ticket("eval", self.step, index, PROBLEMS[0]) for index in range(5)]
        self.opened = max(self.opened, until)
        self.buffer.publish(Manifest(Version(self.incarnation, self.step), ()), tickets)

    def load(self, worker):
        self.loaded[worker] = self.known[worker]
        for incarnation, _, versions in self.held[worker]:
            # A worker that knows of a newer incarnation has dropped this ticket, or is about to.
            if self.loaded[worker].incarnation == incarnation:
                versions.append(self.loaded[worker])

    def lease(self, worker):
        loaded = self.loaded[worker]
        is_evaluating = any(ticket.split == "eval" for _, ticket, _ in self.held[worker])
        status = WorkerStatus(loaded, self.known[worker], self.random.randint(0, 5), is_evaluating)
        deal = self.buffer.lease(worker, status)
        if deal.manifest and self.known[worker] == loaded:
            self.known[worker] = deal.manifest.version
        self.held[worker] += [(self.incarnation, ticket, [loaded]) for ticket in deal.tickets]

    def finish(self, worker):
        if held := self.held[worker]:
            incarnation, ticket, versions = held.pop(self.random.randrange(len(held)))
            self.sent.append((worker, incarnation, Group(ticket, tuple(versions))))
            assert self.buffer.submit(*self.sent[-1]) == (incarnation == self.incarnation)

    def repeat(self, _):
        if self.sent:
            assert not self.buffer.submit(*self.random.choice(self.sent))

    def die(self, worker):
        self.buffer.release(worker)
        self.buffer.release(worker)
        self.sent += [
            (worker, number, Group(ticket, ("late",)))
            for number, ticket, _ in self.held.pop(worker)
        ]
        del self.loaded[worker]
        self.loaded[worker + "'"] = self.known[worker + "'"] = None
        self.held[worker + "'"] = []

    def evaluate(self, _):
        if self.evaluating is not None and self.buffer.is_complete("eval", self.evaluating):
            for group in self.buffer.take("eval", self.evaluating).groups:
                assert set(group.episodes) <= {Version(self.incarnation, self.evaluating)}
            self.evaluated.add(self.evaluating)
            self.evaluating = None

    def train(self, _):
        if self.step == self.steps or not self.buffer.is_complete("train", self.step):
            return
        if self.evaluating is not None and (self.step + 1) % 4 == 0:
            return
        groups = self.buffer.take("train", self.step).groups
        for version in (version for group in groups for version in group.episodes):
            assert version.incarnation == self.incarnation
            assert 0 <= self.step - version.step <= self.lag
        self.history.append([group.ticket for group in groups])
        self.step += 1
        self.saved = self.step if self.step % 3 == 0 else self.saved
        self.publish()


@pytest.mark.parametrize("seed", range(60))
def test_every_ticket_is_trained_once_within_the_lag_whatever_happens(seed):
    world = World(seed)
    moves = {
        world.load: 20,
        world.lease: 20,
        world.finish: 25,
        world.train: 20,
        world.evaluate: 5,
        world.repeat: 10,
        world.die: 4,
    }
    moves[lambda _: world.restart()] = 1
    for _ in range(300):
        (move,) = world.random.choices(list(moves), list(moves.values()))
        move(world.random.choice(list(world.loaded)))
        leased = sum(
            number == world.incarnation and ticket.split == "train"
            for held in world.held.values()
            for number, ticket, _ in held
        )
        assert leased <= (world.lag + 1) * world.width

    # From wherever that left it, healthy workers must be able to finish the run.
    for _ in range(500):
        for move in (world.load, world.lease, world.finish, world.train, world.evaluate):
            for worker in world.loaded:
                move(worker)
    undisturbed = Schedule(None, PROBLEMS, seed, world.width)
    assert world.history == [undisturbed.tickets(step) for step in range(world.steps)]
    assert world.evaluating is None and world.steps in world.evaluated


def test_no_problem_repeats_within_an_epoch_and_epochs_and_seeds_differ():
    def order(seed):
        schedule = Schedule(None, PROBLEMS, seed, 3)
        return [ticket.problem.id for step in range(7) for ticket in schedule.tickets(step)]

    epochs = [order(0)[start : start + 7] for start in (0, 7, 14)]
    assert all(Counter(epoch) == Counter("0123456") for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert order(0) != order(1)


def opened(tickets, workers=1):
    buffer = ReplayBuffer(1, 1, SAMPLES, workers)
    buffer.publish(Manifest(Version(1, 4), ()), tickets)
    return buffer


def at(step, free_slots=99, incarnation=1, is_evaluating=False):
    version = Version(incarnation, step)
    return WorkerStatus(version, version, free_slots, is_evaluating)


def some(split, step, count):
    return [Ticket(split, step, index, PROBLEMS[0]) for index in range(count)]


def test_the_gate_is_the_version_that_a_worker_has_loaded():
    buffer = opened(some("train", 5, 1) + some("train", 4, 1))
    assert buffer.lease("a", at(2)).tickets == []
    assert buffer.lease("a", at(4, incarnation=0)).tickets == []
    assert [ticket.step for ticket in buffer.lease("a", at(3)).tickets] == [4]
    assert [ticket.step for ticket in buffer.lease("a", at(4)).tickets] == [5]


def test_an_evaluation_fills_the_slots_that_training_leaves_and_needs_its_own_version():
    training, evaluation = some("train", 4, 2), some("eval", 4, 3)
    buffer = opened(training + evaluation)
    assert buffer.lease("a", at(3, free_slots=1)).tickets == training[:1]
    assert buffer.lease("a", at(4, free_slots=4)).tickets == training[1:] + evaluation[:2]


def test_half_of_the_workers_stay_for_an_evaluation_and_the_others_go_on():
    buffer = opened(some("train", 5, 1) + some("eval", 4, 8), workers=4)
    buffer.publish(Manifest(Version(1, 5), ()), [])
    deals = [buffer.lease(worker, at(4, free_slots=0)) for worker in "abcd"]
    assert [deal.manifest and deal.manifest.version.step for deal in deals] == [None, None, 5, 5]
    assert len(buffer.lease("a", at(4)).tickets) == 9
    assert buffer.lease("a", at(4, is_evaluating=True)).manifest is None
    assert buffer.lease("a", at(4)).manifest.version.step == 5


def test_a_worker_goes_back_for_a_lost_evaluation_once_its_own_tickets_allow():
    buffer = opened(some("train", 5, 1) + some("eval", 4, 1), workers=2)
    buffer.lease("a", at(4))
    buffer.publish(Manifest(Version(1, 5), ()), some("train", 6, 2))
    (late,) = buffer.lease("b", at(5, free_slots=1)).tickets
    buffer.release("a")
    deal = buffer.lease("b", at(5))
    assert ([ticket.step for ticket in deal.tickets], deal.manifest) == ([5], None)
    buffer.submit("b", 1, Group(late, ("played",)))
    assert buffer.lease("b", at(5)).manifest.version.step == 4


def test_a_ticket_lost_three_times_becomes_a_failed_group():
    (ticket,) = some("train", 4, 1)
    buffer = opened([ticket])
    for worker in "abc":
        assert buffer.lease(worker, at(4)).tickets == [ticket]
        buffer.release(worker)
    batch = buffer.take("train", 4)
    assert (batch.groups, batch.redone) == ([Group(ticket, ())], 2)
