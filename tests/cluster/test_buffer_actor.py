import asyncio
from types import SimpleNamespace

import numpy as np

from slicerl.cluster.buffer import BufferActor, LeaseRequest, WorkerBufferClient, deserialize_group
from slicerl.config import Config
from slicerl.replay.buffer import WorkerStatus
from slicerl.types import Group, Manifest, Problem, Ticket, Version
from tests import engines

VERSION = Version(1, 0)
TICKETS = [Ticket("train", 0, index, Problem(str(index), [])) for index in range(2)]


async def opened():
    buffer = BufferActor(Config())
    await buffer.reset(1)
    await buffer.publish(Manifest(VERSION, ()), TICKETS)

    async def lease(number, worker):
        return (
            await buffer.lease_once(LeaseRequest(number, worker, WorkerStatus(VERSION, VERSION, 1)))
        ).tickets

    return buffer, lease


def test_a_lease_that_is_asked_for_again_strands_no_ticket():
    async def play():
        _, lease = await opened()
        assert [await lease(number, "a") for number in (0, 0, 1)] == [
            TICKETS[:1],
            TICKETS[:1],
            TICKETS[1:],
        ]

    asyncio.run(play())


def test_a_retired_worker_costs_one_loss_and_gets_nothing_more():
    async def play():
        buffer, lease = await opened()
        assert await lease(0, "a") == TICKETS[:1]
        for number in range(1, 5):
            await buffer.retire(["a"])
            assert await lease(number, "a") == []
        assert await lease(0, "b") == TICKETS[:1]

    asyncio.run(play())


def test_small_groups_share_a_call_and_each_arrives_with_its_own_episodes():
    lengths = [5, 6, 40_000, 7, 8]
    arrived = {}
    calls = []

    class Buffer(BufferActor):
        async def submit(self, worker, incarnation, group):
            (episode,) = deserialize_group(group).episodes
            arrived[group.ticket.index] = episode.traces[0].tokens

    async def call(headers, *frames):
        calls.append([header.group.ticket.index for header in headers])
        await asyncio.sleep(0)
        await Buffer(Config()).submit_serialized(headers, *frames)

    async def submit(client, index):
        episode = engines.episode(range(lengths[index] - 1), [lengths[index] - 1], [0.0])
        await client.submit("a", 1, Group(Ticket("train", 0, index, Problem("", [])), (episode,)))
        np.testing.assert_array_equal(arrived[index], np.arange(lengths[index]))

    async def play():
        client = WorkerBufferClient(SimpleNamespace(submit_serialized=SimpleNamespace(remote=call)))
        await asyncio.gather(*(submit(client, index) for index in range(len(lengths))))

    asyncio.run(play())
    assert calls == [[2], [0, 1, 3, 4]]
