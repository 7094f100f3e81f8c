import asyncio

from slicerl.cluster.buffer import BufferActor, LeaseRequest
from slicerl.config import Config
from slicerl.replay.buffer import WorkerStatus
from slicerl.types import Manifest, Problem, Ticket, Version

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
