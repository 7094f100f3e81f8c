"""`slicerl.open_trainer` in debug mode. tests/cluster/test_trainer.py has it on Ray."""

import asyncio
import gc
import json
import logging
import re
import runpy
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import slicerl
from slicerl.driver import debug
from slicerl.learner.engine import LearnerEngine
from slicerl.learner.own_loop import calls as own_calls
from slicerl.learner.own_loop import samples
from slicerl.sampler.engine import SamplerEngine
from tests import letters, reference, runs, tiny, trainers
from tests.reference import trainer as calls
from tests.trainers import HELLO, assert_sampled_from, learn, reply_datum


@pytest.fixture(scope="module")
def shared(model, tmp_path_factory):
    start_devices = debug.start_devices
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(debug, "start_devices", lambda platform: start_devices(platform)[:1])
        opened = slicerl.open_trainer(trainers.config(model, tmp_path_factory.mktemp("shared")))
    yield opened
    opened.close()


@pytest.fixture
def trainer(shared):
    """One trainer for many tests, with the model's own weights."""
    shared.load("initial")
    shared.sync()
    return shared


def own_loss(tokens, beta):
    gap = tokens.logprobs - tokens.sampler_logprobs
    return beta * gap**2 - tokens.advantages * tokens.entropy, {"lag": tokens.lag}


@pytest.mark.parametrize("case", calls.LOSSES)
def test_losses_and_gradients_are_torchs(trainer, case):
    stored = reference.load("trainer")
    name, parameters = calls.LOSSES[case]
    datums = trainers.datums()
    parts = [
        trainer.forward_backward(some, name or own_loss, parameters=parameters, with_logprobs=True)
        for some in (datums[:4], datums[4:])
    ]
    assert sum(part["loss"] for part in parts) == pytest.approx(stored[f"{case}/loss"], rel=1e-4)
    assert (parts[1]["clipped"] > 0) == ("ppo" in case or "cispo" in case) or name is None
    assert ("loss/lag" in parts[1]) == (name is None)
    for number, logprobs in enumerate(parts[0]["logprobs"] + parts[1]["logprobs"]):
        expected = stored[f"logprobs/{number}"] * (datums[number].weights != 0)
        np.testing.assert_allclose(logprobs, expected, atol=1e-4)
    trainers.assert_gradient_is_torchs(trainer, case)


def test_updates_with_their_own_settings_are_torchs(trainer):
    for update, limit in zip(calls.UPDATES, calls.MAX_GRAD_NORMS, strict=True):
        trainer.forward_backward(trainers.datums())
        assert trainer.optim_step(**update, max_grad_norm=limit)["updated"]
    trainers.assert_sketches(trainers.saved(trainer), "weights/")


def test_logprobs_are_torchs_also_where_nothing_is_trained(trainer):
    sequences = [one["tokens"] for one in calls.sequences()]
    *found, lone = trainer.logprobs([*map(np.array, sequences), [9]])
    assert lone.tolist() == [0]
    datums = [slicerl.Datum(tokens, weights=0, scored_from=0) for tokens in sequences]
    metrics = trainer.forward_backward(datums, with_logprobs=True)
    assert (metrics["loss"], metrics["grad_norm"], metrics["trained_tokens"]) == (0, 0, 0)
    for number, pair in enumerate(zip(found, metrics["logprobs"], strict=True)):
        np.testing.assert_allclose(
            pair, 2 * [reference.load("trainer")[f"logprobs/{number}"]], atol=1e-4
        )


def test_a_prompt_is_packed_once_for_its_replies(trainer, monkeypatch):
    inputs = []
    for_each = LearnerEngine._for_each

    def counting(engine, run, microbatches):
        inputs.append(sum(batch.is_input.sum() for batch in microbatches))
        return for_each(engine, run, microbatches)

    monkeypatch.setattr(LearnerEngine, "_for_each", counting)
    prompts = [tiny.ids("a" * 30), tiny.ids("b" * 30)]
    groups = trainer.sample(prompts, n=4, max_new_tokens=1)
    datums = [reply_datum(prompts[at], groups[at][one]) for one in range(4) for at in range(2)]
    trainer.forward_backward(datums)
    assert_sampled_from(trainer, prompts[0], groups[0])
    assert inputs == [2 * (29 + 4), 30 + 29 + 3]


def test_the_sampler_has_the_weights_of_the_last_sync(trainer):
    prompt = trainer.encode(HELLO)
    (before,) = trainer.sample([prompt], n=3, seed=1)
    assert_sampled_from(trainer, prompt, before)
    learn(trainer)
    assert trainer.sample([prompt], n=3, seed=1) == [before]
    trainer.background.sync()
    (after,) = trainer.sample([prompt], n=3, seed=1)
    assert_sampled_from(trainer, prompt, after)
    assert {*after[0].versions} == {trainer.step} == {before[0].versions[0] + 1}
    datums = [reply_datum(prompt, before[0])]
    assert trainer.forward_backward(datums, own_loss, parameters={"beta": 1})["loss/lag"] == 1


def test_how_replies_are_drawn_and_ended(trainer):
    prompt = trainer.encode(HELLO)

    def tokens(**options):
        return [reply.tokens for reply in trainer.sample([prompt], n=4, **options)[0]]

    assert tokens() != tokens()
    assert tokens(seed=5) == tokens(seed=5) != tokens(seed=6)
    greedy = tokens(temperature=0)
    assert greedy == tokens(top_k=1) == tokens(top_p=1e-6) == tokens(temperature=1e-30)
    assert greedy == 4 * greedy[:1]
    reply = next(one for one in trainer.sample([prompt], n=4, seed=5)[0] if len(one.tokens) == 8)
    assert reply.text == trainer.decode(reply.tokens)
    for stop in reply.tokens[3], trainer.decode(reply.tokens[3:4]):
        (ended,) = trainer.sample([prompt], n=4, seed=5, stop=[stop])
        cut = reply.tokens[: reply.tokens.index(reply.tokens[3]) + 1]
        assert (cut, "stop") in [(one.tokens, one.finish) for one in ended]
    many = trainer.sample([prompt] * 20, n=5, max_new_tokens=2)  # More than there are slots.
    assert [len(replies) for replies in many] == [5] * 20


def test_training_on_the_log_probs_of_a_cut_vocabulary_gets_a_warning(trainer, monkeypatch):
    warnings = []
    monkeypatch.setattr(samples.log, "warning", warnings.append)
    prompt = trainer.encode(HELLO)
    for top_p, is_cut in (1, False), (0.5, True):
        ((reply,),) = trainer.sample([prompt], top_p=top_p, seed=0)
        metrics = trainer.forward_backward([reply_datum(prompt, reply)], "ppo")
        assert (metrics["mismatch_kl"] > 1e-3) == bool(warnings) == is_cut


def test_snapshots_are_sampled_and_scored_while_training_goes_on(trainer, monkeypatch):
    prompt = trainer.encode(HELLO)
    (first,) = trainer.sample([prompt], n=2, seed=0)
    learn(trainer)
    middle = trainer.snapshot()
    trainer.save("middle")
    learn(trainer)
    trainer.sync()
    versions = [trainer.snapshot("initial"), None, middle, trainer.snapshot("middle")] * 2
    futures = [trainer.background.sample([prompt], n=2, seed=0, weights=one) for one in versions]
    groups = [future.result()[0] for future in futures]
    for weights, replies in zip(versions, groups, strict=True):
        assert_sampled_from(trainer, prompt, replies, weights)
    logprobs = [replies[0].logprobs for replies in groups]
    assert first[0].logprobs == logprobs[0] != logprobs[1] != logprobs[2] == logprobs[3]

    released = []
    monkeypatch.setattr(LearnerEngine, "release", lambda _, key: released.append(key))
    key = trainer.snapshot()._key
    trainer.log({})  # The call that made it has now been let go.
    gc.collect()
    trainer.log({})
    assert key in released and middle._key not in released


def test_it_samples_while_the_learner_is_busy(trainer, monkeypatch):
    """Here the engines share a thread, so the learner's call is held up before it gets there."""
    from slicerl.learner import client

    has_sampled = threading.Event()
    pack = client._pack
    monkeypatch.setattr(client, "_pack", lambda *given: has_sampled.wait(300) and pack(*given))
    step = trainer.step
    gradient = trainer.background.forward_backward(trainers.datums())
    update = trainer.background.optim_step(0.01)
    ((reply,),) = trainer.sample([trainer.encode(HELLO)])
    assert not gradient.done() and reply.versions[0] == step
    has_sampled.set()
    assert update.result()["loss"] == gradient.result()["loss"] > 0


def test_a_cancelled_sample_frees_the_sampler(trainer, monkeypatch):
    has_begun, may_go_on = threading.Event(), threading.Event()
    run = SamplerEngine.run

    def held_up(engine, command):
        has_begun.set()
        may_go_on.wait(300)
        return run(engine, command)

    monkeypatch.setattr(SamplerEngine, "run", held_up)
    prompt = trainer.encode(HELLO)
    future = trainer.background.sample([prompt] * 5000, n=4)
    has_begun.wait(300)
    assert future.cancel()
    may_go_on.set()
    (replies,) = trainer.sample([prompt], weights=trainer.snapshot())
    trainer.optim_step()
    trainer.save()
    step = slicerl.open_run(trainer.config.run_dir).metrics()[-1]
    assert step["sampled_tokens"] == len(replies[0].tokens)


def test_calls_that_a_lost_learner_refuses_do_not_change_the_next_replies(trainer):
    prompts = [trainer.encode(HELLO)]
    first, rollbacks = trainer.sample(prompts, n=4), trainer.rollbacks
    trainer._verbs.calls.fail(slicerl.LearnerLostError("it was preempted", trainer.step))
    trainer.background.optim_step()
    with pytest.raises(slicerl.LearnerLostError):
        trainer.sample(prompts, n=4)
    assert trainer.rollbacks == rollbacks + 1
    assert trainer.sample(prompts, n=4) == first != trainer.sample(prompts, n=4)


def test_an_update_is_cancelled_before_the_passes_that_it_would_use():
    async def main():
        open_calls, cancelled = own_calls.Calls(), []
        open_calls.attach()
        futures = [open_calls.submit(id) for _ in range(20)]
        for future in futures:
            future.add_done_callback(cancelled.append)
        open_calls.cancel()
        assert cancelled == futures[::-1] and not open_calls.are_open

    asyncio.run(main())


def test_named_saves_are_kept_and_load_with_or_without_the_optimiser(trainer):
    learn(trainer)
    step = trainer.save("kept")
    state = trainers.saved(trainer)
    for _ in range(3):
        learn(trainer)
        trainer.save()
    assert trainer.saves()["kept"] == step
    trainer.load("kept")
    np.testing.assert_equal(trainers.saved(trainer), state)
    trainer.load(step, optimizer=False)
    fresh = {name: 0 * one if "optimizer/" in name else one for name, one in state.items()}
    np.testing.assert_equal(trainers.saved(trainer), fresh)
    trainer.forget("kept")
    assert step not in slicerl.open_run(trainer.config.run_dir).checkpoints()


@pytest.mark.slow
def test_an_empty_or_not_finite_step_changes_nothing(trainer):
    learn(trainer)
    state = trainers.saved(trainer)
    assert trainer.forward_backward([])["trained_tokens"] == 0
    assert not trainer.optim_step(1)["updated"]
    trainer.forward_backward(trainers.datums(), lambda tokens: tokens.logprobs / 0)
    assert not trainer.optim_step(1)["updated"]
    np.testing.assert_equal(trainers.saved(trainer), state)


def datum(**fields):
    return [slicerl.Datum(**{"tokens": [9, 10, 11], "weights": [0, 1, 1]} | fields)]


MISTAKES = {
    "no list of token ids": lambda t: t.sample([9, 10]),
    "prompts is 'hi'": lambda t: t.sample("hi"),
    r"prompts\[0\] is \[\]": lambda t: t.sample([[]]),
    "has the token id 60": lambda t: t.logprobs([[9, tiny.TOKENS]]),
    "has 33 tokens, its reply may have 8": lambda t: t.sample([[9] * 33]),
    "n is 0": lambda t: t.sample([[9]], n=0),
    "n is 1000000000": lambda t: t.sample([[9]], n=10**9),
    "temperature is nan": lambda t: t.sample([[9]], temperature=np.nan),
    "empty string": lambda t: t.sample([[9]], stop=[""]),
    "weights is 3": lambda t: t.sample([[9]], weights=3),
    "Did you mean ppo": lambda t: t.forward_backward([], "pop"),
    "has no parameter 'beta'": lambda t: t.forward_backward([], "ppo", parameters={"beta": 1}),
    "Give a slicerl.Datum": lambda t: t.forward_backward([{"tokens": [9]}]),
    "weights has 2 entries": lambda t: t.forward_backward(datum(weights=[1, 1])),
    "has no weights": lambda t: t.forward_backward(datum(weights=None)),
    "has no logprobs": lambda t: t.forward_backward(datum(advantages=1), "ppo"),
    "not finite": lambda t: t.forward_backward(datum(advantages=np.nan, logprobs=0), "cispo"),
    "above 0": lambda t: t.forward_backward(datum(advantages=1, logprobs=0.5), "ppo"),
    "one value for each token": lambda t: t.forward_backward(datum(), lambda x: x.logprobs.sum()),
    "no attribute 'logits'": lambda t: t.forward_backward(datum(), lambda x: x.logits),
    "learner.reference_logprobs": lambda t: t.forward_backward(
        datum(), lambda x: x.reference_logprobs
    ),
    "Reverse-mode differentiation": lambda t: t.forward_backward(
        datum(), lambda x: jax.lax.while_loop(lambda y: y.min() < -1, lambda y: y / 2, x.logprobs)
    ),
    "learning_rate is -1": lambda t: t.optim_step(-1),
    "beta2 is 1": lambda t: t.optim_step(beta2=1),
    "has no save 'lost'": lambda t: t.load("lost"),
    "no checkpoint after 9999 steps": lambda t: t.snapshot(9999),
    "cannot have the name 'initial'": lambda t: t.save("initial"),
    "cannot have the name 'step'": lambda t: t.log({"step": 1}),
    "The metric reward is": lambda t: t.log({"reward": [1, 2]}),
    "Another run is live": lambda t: slicerl.open_trainer(t.config),
}


def test_mistakes_are_refused_and_harm_nothing(trainer):
    trainer.save()
    step = trainer.step
    trainer.forward_backward(trainers.datums())
    for words, mistake in MISTAKES.items():
        with pytest.raises(slicerl.InputError, match=words):
            mistake(trainer)
    assert trainer.step == step
    trainers.assert_gradient_is_torchs(trainer, "cross_entropy")


def test_a_refusal_that_nobody_reads_is_logged(trainer, monkeypatch):
    warnings = []
    monkeypatch.setattr(own_calls.log, "warning", lambda *parts: warnings.append(str(parts[1])))
    trainer.background.log({}, step=9999)
    trainer.log({})  # The learner has now let go of the call before it.
    gc.collect()
    assert ["Step 9999 takes no" in one for one in warnings] == [True]


def test_the_manuals_example_leaves_an_ordinary_run(model, tmp_path, capsys):
    page = (runs.ROOT / "docs/own-loop.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    config = trainers.config(
        model, tmp_path, sampling__max_prompt_tokens=8, sampling__max_new_tokens=32
    )
    config |= {"sampling.max_episode_tokens": 48}
    names = {"slicerl": slicerl, "config": config}
    exec(example, names)
    assert names["metrics"]["loss"] == pytest.approx(
        -names["logprobs"][len(names["prompt"]) :].sum()
    )
    with pytest.raises(slicerl.RunError, match="closed"):
        names["trainer"].sync()

    with pytest.raises(KeyError), slicerl.open_trainer(config) as trainer:
        assert trainer.step == 1
        trainer.forward_backward([names["datum"]])
        trainer.log({"reward": np.float32(0.5)})
        trainer.optim_step(0.01)
        trainer.log({"late": 2})
        logprobs = trainer.logprobs([names["ids"]])
        raise KeyError
    run = slicerl.open_run(config["run_dir"])
    first, second = run.metrics()
    assert first["loss"] == names["metrics"]["loss"] and first["learning_rate"] == 1e-5
    assert first["sampled_tokens"] == sum(len(reply.tokens) for reply in names["replies"])
    assert (second["reward"], second["late"], run.checkpoints()) == (0.5, 2, [1, 2])
    assert json.loads(runs.command(capsys, "metrics", run.run_dir).splitlines()[1]) == second
    assert Path(runs.command(capsys, "report", run.run_dir).split()[-1]).exists()
    runs.command(capsys, "export", run.run_dir, tmp_path / "out")
    for number, name in enumerate([run.run_dir, tmp_path / "out"]):
        child = config | {"model.name": str(name), "run_dir": str(tmp_path / str(number))}
        with slicerl.open_trainer(child, sampler=False) as trainer:
            np.testing.assert_array_equal(trainer.logprobs([names["ids"]]), logprobs)
    with pytest.raises(slicerl.InputError, match=r"made by slicerl\.open_trainer"):
        runs.train(runs.values(model, tmp_path))
    with pytest.raises(slicerl.InputError, match="other LoRA settings"):
        slicerl.open_trainer(config | {"learner.lora_rank": 2})


@pytest.mark.slow
def test_a_resumed_loop_ends_with_the_same_bits(model, tmp_path):
    def run(folder, *ends):
        for end in ends:
            with slicerl.open_trainer(trainers.config(model, tmp_path / folder)) as trainer:
                prompt = trainer.encode(HELLO)
                while trainer.step < end:
                    (replies,) = trainer.sample([prompt], n=4)
                    datums = [reply_datum(prompt, one, one.text.count("a") - 1) for one in replies]
                    trainer.forward_backward(datums, "ppo")
                    trainer.optim_step(0.01)
                    trainer.sync()
        return runs.final_state(trainer.config.run_dir)

    assert run("whole", 4) == run("cut", 1, 4)


@pytest.mark.slow
@pytest.mark.mesh
def test_adapters_train_and_pass_to_another_run(model, tmp_path):
    config = trainers.config(model, tmp_path, learner__lora_rank=2, learner__sequence_parallel=2)
    with slicerl.open_trainer(config) as trainer:
        first = trainer.forward_backward(trainers.datums(), with_logprobs=True)
        assert first["loss"] == pytest.approx(reference.load("trainer")["cross_entropy/loss"], 1e-4)
        np.testing.assert_allclose(
            first["logprobs"][5][20:], reference.load("trainer")["logprobs/5"][20:], atol=1e-4
        )
        trainer.optim_step(0.01)
        assert learn(trainer)["loss"] < first["loss"]
        trainer.sync()
        prompt = trainer.encode(HELLO)
        (replies,) = trainer.sample([prompt], n=2)
        assert_sampled_from(trainer, prompt, replies)
        base = trainer.snapshot("initial")
        assert_sampled_from(trainer, prompt, trainer.sample([prompt], weights=base)[0], base)
        assert all(".lora_" in name or "count" in name for name in trainers.saved(trainer))
        trainer.save("two")
    with slicerl.open_trainer(
        config | {"run_dir": str(tmp_path / "other")}, sampler=False
    ) as other:
        other.load("two", run_dir=config["run_dir"])
        assert_sampled_from(other, prompt, replies)
        with pytest.raises(slicerl.InputError, match="another trainer's"):
            other.logprobs([prompt], weights=base)
        with pytest.raises(slicerl.InputError, match="no sampler"):
            other.sample([prompt])


@pytest.mark.slow
def test_the_samplers_experts_are_replayed(tmp_path, caplog, monkeypatch):
    config = trainers.config(tiny.make_model(tmp_path / "model", "qwen3_moe"), tmp_path)
    with slicerl.open_trainer(config) as trainer:
        monkeypatch.setattr(logging.getLogger("slicerl"), "propagate", True)
        prompt = trainer.encode(HELLO)
        datums = [reply_datum(prompt, one) for one in trainer.sample([prompt], n=8)[0]]
        assert trainer.forward_backward(datums, "ppo")["routing_differed"] == 0
        trainer.optim_step(0.05)
        own = trainer.logprobs([one.tokens for one in datums])
        replayed = trainer.forward_backward(datums, "ppo", with_logprobs=True)
        assert replayed["routing_differed"] > 0.2
        gaps = [
            np.abs(a - b)[len(prompt) :].max()
            for a, b in zip(own, replayed["logprobs"], strict=True)
        ]
        assert max(gaps) > 1e-2
        assert "no sample" not in caplog.text

        # A sample that is cut or goes on is replayed too, and a stranger beside it is routed anew.
        whole = max(datums, key=lambda one: len(one.tokens))
        expected = replayed["logprobs"][datums.index(whole)][:-1]
        stranger = trainers.datums()[1]
        mixed = [
            slicerl.Datum(tokens, weights=np.arange(len(tokens)) >= len(prompt), logprobs=0)
            for tokens in (whole.tokens[:-1], [*whole.tokens, 9, 9])
        ]
        found = trainer.forward_backward([*mixed, stranger], with_logprobs=True)["logprobs"]
        np.testing.assert_allclose([found[0], found[1][:-3]], [expected, expected], atol=1e-4)
        alone = trainer.logprobs([stranger.tokens])[0] * (stranger.weights != 0)
        np.testing.assert_allclose(found[2], alone, atol=1e-4)
        assert "no sample" in caplog.text


@pytest.mark.slow
def test_an_optimiser_of_ones_own_keeps_its_settings(model, tmp_path):
    config = trainers.config(model, tmp_path, learner__optimizer=optax.sgd(0.01))
    with slicerl.open_trainer(config, sampler=False) as trainer:
        with pytest.raises(slicerl.InputError, match="learning_rate would have no effect"):
            trainer.optim_step(0.1)
        first = learn(trainer, None)
        assert "learning_rate" not in first and learn(trainer, None)["loss"] < first["loss"]


@pytest.mark.slow
def test_the_settings_that_apply_and_those_that_do_not(model, tmp_path, capsys):
    changes = {"learner.kl_coef": 0.5, "learner.learning_rate": 0.01, "learner.warmup_steps": 2}
    changes |= {"learner.algorithm": "dapo", "steps": 2, "checkpoint_every": 4}
    changes |= {"keep_best": "reward", "keep_checkpoints": 1, "trackers.tensorboard": True}
    config = trainers.config(model, tmp_path) | changes
    with slicerl.open_trainer(config, sampler=False) as trainer:
        for reward in 0, 3, 1, 2, 1:
            trainer.log({"reward": reward}, step=trainer.step)
            logprobs = trainer.logprobs([[9, 10]])[0][1]
            metrics = trainer.forward_backward([slicerl.Datum([9, 10], weights=1)])
            assert metrics["loss"] == pytest.approx(0.5 * metrics["kl"] - logprobs, rel=1e-4)
            trainer.optim_step()
        assert metrics["kl"] > 0.1
    assert "Your own loop takes the place of learner.algorithm." in capsys.readouterr().err
    run = slicerl.open_run(config["run_dir"])
    assert [row["learning_rate"] for row in run.metrics()] == [0.005] + [0.01] * 4
    assert run.best().step == 2 and {2, 5} <= set(run.checkpoints())
    assert list(Path(run.run_dir, "tensorboard").rglob("events.*"))


@pytest.mark.slow
def test_threads_sample_side_by_side_and_two_samplers_share_the_work(model, tmp_path, monkeypatch):
    admitted = Counter()
    run = SamplerEngine.run

    def counting(engine, command):
        admitted[engine] += len(command.admit)
        return run(engine, command)

    monkeypatch.setattr(SamplerEngine, "run", counting)
    config = trainers.config(model, tmp_path, cluster__rollout_workers=2, sampling__slots=32)
    with slicerl.open_trainer(config) as trainer, ThreadPoolExecutor(8) as threads:
        prompts = [tiny.ids("ab" * length) for length in range(1, 9)]
        groups = threads.map(lambda prompt: trainer.sample([prompt], n=2)[0], prompts)
        for prompt, replies in zip(prompts, groups, strict=True):
            assert_sampled_from(trainer, prompt, replies)
        members = trainer._verbs.pool._members
        runs.wait_for(lambda: [one._loaded is not None for one in list(members)] == [True, True])
        admitted.clear()
        trainer.sample(prompts, n=2)
    assert list(admitted.values()) == [8, 8]


def test_a_command_does_not_run_a_script_with_a_loop_of_its_own(tmp_path, capsys):
    (tmp_path / "loop.py").write_text("import slicerl\nslicerl.open_trainer({})")
    assert "Run it with `python`" in runs.command(capsys, "check", tmp_path / "loop.py", status=2)


@pytest.mark.slow
def test_the_grpo_loop_makes_the_steps_of_the_built_in_one(model, tmp_path):
    path = runs.ROOT / "experiments/grpo_loop.py"
    assert len(path.read_text().splitlines()) < 60
    given = runs.values(model, tmp_path, steps=3, learner__adam_epsilon=1e-4, eval__problems=0)
    built_in = runs.train(given)
    script = runpy.run_path(str(path))["train"].__globals__
    play = script["play"]

    def same_task(trainer, _, n):
        rows = list(built_in.rollouts(trainer.step))[::n]
        problems = [slicerl.Problem(row["problem"], row["messages"][:-1]) for row in rows]
        prompts, groups, _ = play(trainer, problems, n)
        rewards = [[letters.share_of_a(one.text, None) for one in some] for some in groups]
        return prompts, groups, np.array(rewards)

    script["play"] = same_task
    with slicerl.open_trainer(given | {"run_dir": str(tmp_path / "own")}) as trainer:
        script["train"](trainer)
    own = slicerl.open_run(tmp_path / "own").metrics()
    for name in "reward", "sampled_tokens", "trained_tokens", "grad_norm", "entropy":
        expected = [row[name] for row in built_in.steps()]
        assert [row[name] for row in own] == pytest.approx(expected, rel=1e-3) and all(expected)
