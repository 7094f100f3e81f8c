"""The order of a training client's requests, and the turns of work that needs another trainer."""

import asyncio

import pytest

from slicerl.errors import InputError
from slicerl.tinker import futures
from slicerl.tinker.futures import RequestOrder, Turns


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def test_a_request_behind_a_gap_is_refused_and_so_is_the_late_one(monkeypatch):
    monkeypatch.setattr(futures, "GAP_SECONDS", 0)
    applied = []

    async def main():
        order = RequestOrder()

        async def request(seq_id):
            async with order.turn(seq_id):
                applied.append(seq_id)

        first = await asyncio.gather(*map(request, (1, 3, 4)), return_exceptions=True)
        assert "Request 2 never arrived, so request 3 was not applied" in str(first[1])
        with pytest.raises(InputError, match="turn of request 2 has passed"):
            await request(2)

    asyncio.run(main())
    assert applied == [1, 4]


def test_equal_keys_run_together_and_no_key_starves():
    running = []

    async def main():
        turns = Turns()
        may_end = {name: asyncio.Event() for name in ("a1", "b1", "c1", "a2", "b2")}

        async def work(name):
            async with turns.turn(name[0]):
                running.append(name)
                await may_end[name].wait()
                running.remove(name)

        tasks = {name: asyncio.create_task(work(name)) for name in may_end}
        await settle()
        tasks.pop("c1").cancel()
        for expected in (["a1"], ["b1", "b2"], ["a2"]):
            await settle()
            assert running == expected
            for name in expected:
                may_end[name].set()
        await asyncio.gather(*tasks.values())

    asyncio.run(main())
