"""The rollout controller with the real buffer, and a scripted sampler."""

import asyncio
import threading

import pytest

from slicerl.concurrency import until_done
from slicerl.errors import StaleWeightsError
from slicerl.replay.service import BufferService
from slicerl.rollout import controller
from slicerl.rollout.runner import LoopThread
from slicerl.sampler import client
from slicerl.types import Manifest, Problem, Ticket, Version
from tests import engines, tiny
from tests.rollout.scripted import Playing, ScriptedSampler

VALUES = {
    "sampling.prompts_per_step": 2,
    "sampling.slots": 8,
    "env.grader_processes": 0,
    "replay.max_lag": 1,
}


async def length_of_a_reply(problem, policy):
    return len(await policy.reply(problem.messages))


class Rig:
    def __init__(self, model, play=length_of_a_reply, turns=1, **values):
        self.job = engines.make_job(model, VALUES | values, turns)
        self.sampler = ScriptedSampler(self.job)
        self.buffer = BufferService(self.job.config)
        self.env = Playing(play)

    def run(self, learner):
        async def main(thread):
            await self.buffer.reset(1)
            worker = controller.RolloutWorker(
                "w", self.job, self.env, self.sampler, self.buffer, thread
            )
            return await asyncio.wait_for(until_done(learner(), worker.run()), 30)

        with LoopThread() as thread:
            return asyncio.run(main(thread))

    async def publish(self, step, incarnation=1, count=2):
        problems = [Problem(f"p{n}", [{"role": "user", "content": str(n)}]) for n in range(count)]
        tickets = [Ticket("train", step, n, problem) for n, problem in enumerate(problems)]
        await self.buffer.publish(Manifest(Version(incarnation, step), ()), tickets)

    async def take(self, step, incarnation=1):
        while (batch := await self.buffer.take(incarnation, "train", step)) is None:
            pass
        return [episode for group in batch.groups for episode in group.episodes]

    async def one_step(self):
        await self.publish(0)
        return await self.take(0)


def test_each_step_is_played_by_its_version_and_its_episodes_start_in_one_dispatch(model):
    rig = Rig(model)

    async def learner():
        first = await rig.one_step()
        await rig.publish(1, count=0)
        await rig.publish(2)
        return first, await rig.take(2)

    first, later = rig.run(learner)
    assert [(episode.sample, episode.reward) for episode in first] == [(n % 4, 2) for n in range(8)]
    assert {episode.traces[0].versions[-1] for episode in first} == {0}
    assert {episode.traces[0].versions[-1] for episode in later} == {2}
    assert [len(command.admit) for command in rig.sampler.commands if command.admit] == [8, 8]


def test_it_leases_no_more_than_its_slots_can_start(model):
    rig = Rig(model, **{"sampling.slots": 4})
    assert len(rig.run(rig.one_step)) == 8
    assert [len(command.admit) for command in rig.sampler.commands if command.admit] == [4, 4]


@pytest.mark.parametrize("cap", [1, 3, 6])
def test_no_more_episodes_are_open_than_the_cap_in_training_or_evaluation(model, cap):
    open_now, counts = [], []

    async def play(problem, policy):
        open_now.append(policy)
        counts.append(len(open_now))
        while len(counts) < cap:
            await asyncio.sleep(0.001)
        await policy.reply(problem.messages)
        await asyncio.sleep(0.01)
        open_now.remove(policy)
        return 1

    rig = Rig(model, play, **{"env.max_open_episodes": cap, "eval.samples": 4})

    async def learner():
        held_out = Ticket("eval", 0, 0, Problem("held out", [{"role": "user", "content": "?"}]))
        await rig.buffer.publish(Manifest(Version(1, 0), ()), [held_out])
        await rig.publish(1)
        trained = await rig.take(1)
        while (batch := await rig.buffer.take(1, "eval", 0)) is None:
            pass
        return trained, batch.groups[0].episodes

    trained, evaluated = rig.run(learner)
    assert (len(trained), len(counts), max(counts)) == (8, 12, cap)
    assert [episode.traces[0].versions[-1] for episode in evaluated] == [0] * 4


def test_a_new_incarnation_ends_the_episodes_of_the_old_and_frees_their_slots(model):
    waiting = []

    async def play(problem, policy):
        await policy.reply(problem.messages)
        if len(waiting) < 8:
            waiting.append(asyncio.get_running_loop().create_future())
            await waiting[-1]
        return 1

    rig = Rig(model, play, turns=2)

    async def learner():
        await rig.publish(0)
        while len(waiting) < 8:
            await asyncio.sleep(0.001)
        await rig.buffer.reset(2)
        await rig.publish(0, incarnation=2)
        return await rig.take(0, incarnation=2)

    assert [episode.reward for episode in rig.run(learner)] == [1] * 8
    assert all(future.cancelled() for future in waiting)
    assert rig.sampler.version == Version(2, 0)


def test_weights_that_could_not_be_fetched_are_asked_for_again(model, monkeypatch):
    monkeypatch.setattr(controller, "REFETCH_SECONDS", 0)
    rig = Rig(model)
    stage = rig.sampler.stage

    def failing_once(manifest):
        stage(manifest)
        if len(rig.sampler.staged) == 1:
            raise StaleWeightsError("OwnerDiedError")

    rig.sampler.stage = failing_once
    assert len(rig.run(rig.one_step)) == 8
    assert rig.sampler.staged == [Version(1, 0)] * 2


def test_episodes_that_wait_for_their_environment_give_up_their_slots(model, monkeypatch):
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 0)
    everybody = asyncio.Barrier(8)

    async def play(problem, policy):
        said = await policy.reply(problem.messages)
        await everybody.wait()
        more = [{"role": "assistant", "content": said}, {"role": "user", "content": "more"}]
        return len(said + await policy.reply(problem.messages + more))

    rig = Rig(model, play, turns=2, **{"sampling.slots": 4})
    assert [episode.reward for episode in rig.run(rig.one_step)] == [4] * 8


def test_an_error_in_the_environment_ends_the_worker(model):
    async def play(problem, policy):
        raise KeyError("typo")

    rig = Rig(model, play)
    with pytest.raises(KeyError, match="typo"):
        rig.run(rig.one_step)


def test_a_reply_to_a_cancelled_request_never_reaches_its_successor(model):
    job = engines.make_job(model)
    gang = ScriptedSampler(job, lambda request: [request.tokens[0]])
    gang.version = Version(1, 0)
    params = engines.request(0, [0], new=1).params

    async def main():
        sampler = await client.SamplerClient.start(gang, lambda: None)
        episode = sampler.open()
        first = asyncio.create_task(sampler.generate(tiny.ids("a"), params, episode=episode))

        async def ask_again():
            await asyncio.wait([first])
            return await sampler.generate(tiny.ids("b"), params, episode=episode)

        second = asyncio.create_task(ask_again())
        run = gang.run
        gang.run = lambda command: (first.cancel(), run(command))[1]
        while await sampler.dispatch():
            pass
        return await second, sampler.free_slots

    reply, free_slots = asyncio.run(main())
    assert reply.tokens == tiny.ids("b")
    assert free_slots == gang.slots()


def test_an_evaluation_holds_its_version_until_its_last_reply_and_not_while_it_is_graded(model):
    graded = threading.Event()

    async def play(problem, policy):
        await policy.reply(problem.messages)
        if problem.id == "held out":
            await asyncio.to_thread(graded.wait)
        return 1

    rig = Rig(model, play)

    async def learner():
        ticket = Ticket("eval", 0, 0, Problem("held out", [{"role": "user", "content": "?"}]))
        await rig.buffer.publish(Manifest(Version(1, 0), ()), [ticket])
        while not rig.sampler.requests:
            await asyncio.sleep(0.001)
        await rig.publish(1, count=0)
        await rig.publish(2)
        trained = await rig.take(2)
        graded.set()
        while (batch := await rig.buffer.take(1, "eval", 0)) is None:
            pass
        return trained, batch.groups[0].episodes

    trained, (evaluated,) = rig.run(learner)
    assert len(trained) == 8
    assert set(evaluated.traces[0].versions) == {0}
