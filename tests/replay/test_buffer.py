import random
from collections import Counter

import pytest

from slicerl.replay.buffer import ReplayBuffer
from slicerl.replay.schedule import Schedule
from slicerl.types import Group, Manifest, Problem, Ticket, Version

PROBLEMS = [Problem(str(number), []) for number in range(7)]
SAMPLES = {"train": 2, "eval": 1}


class World:
    """A learner and three workers that move in random order, repeat themselves and die.

    An episode is just the version that played it.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lag = self.random.randrange(4)
        self.width = self.random.randint(1, 4)
        self.steps = 12
        self.schedule = Schedule(None, PROBLEMS, seed, self.width)
        self.loaded = dict.fromkeys("abc")
        self.held = {name: [] for name in self.loaded}
        self.sent = []
        self.history = []
        self.incarnation = self.saved = 0
        self.restart()

    def restart(self):
        self.incarnation += 1
        self.buffer = ReplayBuffer(self.incarnation, self.lag, SAMPLES)
        self.step = self.opened = self.saved
        del self.history[self.saved :]
        self.publish()

    def publish(self):
        until = min(self.step + self.lag + 1, self.steps)
        tickets = []
        for step in range(self.opened, until):
            tickets += self.schedule.tickets(step)
        self.opened = max(self.opened, until)
        self.buffer.publish(Manifest(Version(self.incarnation, self.step), ()), tickets)

    def load(self, worker):
        self.loaded[worker] = self.buffer.manifest.version

    def lease(self, worker):
        for ticket in self.buffer.lease(worker, self.loaded[worker], self.random.randint(0, 5)):
            self.held[worker].append((self.incarnation, ticket, self.loaded[worker]))

    def finish(self, worker):
        if self.held[worker]:
            incarnation, ticket, first = self.held[worker].pop(
                self.random.randrange(len(self.held[worker]))
            )
            # A worker that knows of a newer incarnation has dropped this ticket, or is about to.
            last = self.loaded[worker] if self.loaded[worker].incarnation == incarnation else first
            self.sent.append((worker, incarnation, Group(ticket, (first, last))))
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
        self.loaded[worker + "'"] = None
        self.held[worker + "'"] = []

    def train(self, _):
        if self.step == self.steps or not self.buffer.is_complete("train", self.step):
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
        world.repeat: 10,
        world.die: 4,
    }
    moves[lambda _: world.restart()] = 1
    for _ in range(300):
        (move,) = world.random.choices(list(moves), list(moves.values()))
        move(world.random.choice(list(world.loaded)))
        leased = sum(
            number == world.incarnation for held in world.held.values() for number, _, _ in held
        )
        assert leased <= (world.lag + 1) * world.width

    # From wherever that left it, healthy workers must be able to finish the run.
    for _ in range(500):
        for move in (world.load, world.lease, world.finish, world.train):
            for worker in world.loaded:
                move(worker)
    undisturbed = Schedule(None, PROBLEMS, seed, world.width)
    assert world.history == [undisturbed.tickets(step) for step in range(world.steps)]


def test_no_problem_repeats_within_an_epoch_and_epochs_and_seeds_differ():
    def order(seed):
        schedule = Schedule(None, PROBLEMS, seed, 3)
        return [ticket.problem.id for step in range(7) for ticket in schedule.tickets(step)]

    epochs = [order(0)[start : start + 7] for start in (0, 7, 14)]
    assert all(Counter(epoch) == Counter("0123456") for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert order(0) != order(1)


def opened(tickets, lag=1):
    buffer = ReplayBuffer(1, lag, SAMPLES)
    buffer.publish(Manifest(Version(1, 4), ()), tickets)
    return buffer


def test_the_gate_is_the_version_that_a_worker_has_loaded():
    buffer = opened([Ticket("train", step, 0, PROBLEMS[0]) for step in (5, 4)])
    assert buffer.lease("a", Version(1, 2), 99) == []
    assert buffer.lease("a", Version(0, 4), 99) == []
    assert [ticket.step for ticket in buffer.lease("a", Version(1, 3), 99)] == [4]
    assert [ticket.step for ticket in buffer.lease("a", Version(1, 4), 99)] == [5]


def test_an_evaluation_goes_first_and_only_to_its_own_version():
    tickets = [
        Ticket(split, 4, index, PROBLEMS[0]) for split in ("train", "eval") for index in range(2)
    ]
    buffer = opened(tickets)
    assert buffer.lease("old", Version(1, 3), 1) == tickets[:1]
    assert buffer.lease("new", Version(1, 4), 2) == tickets[2:]


def test_a_ticket_lost_three_times_becomes_a_failed_group():
    ticket = Ticket("train", 4, 0, PROBLEMS[0])
    buffer = opened([ticket])
    for worker in "abc":
        assert buffer.lease(worker, Version(1, 4), 1) == [ticket]
        buffer.release(worker)
    batch = buffer.take("train", 4)
    assert (batch.groups, batch.redone) == ([Group(ticket, ())], 2)
