"""Sandboxes within episodes and runs: the endpoint, the shell tool, their end, and `check`."""

import asyncio
import importlib.util
import json
import os
import runpy
import threading
from concurrent.futures import Future

import pytest

import slicerl
from slicerl.checkpoints.code_hash import code_hashes
from slicerl.preflight.check import check
from tests import runs, tiny
from tests.chat import families
from tests.rollout.scripted import OK, PROBLEM, played_together
from tests.sandbox import boxes
from tests.sandbox.boxes import call

AGENT = """
import http.client, json, os, sys
for url in [os.environ["OPENAI_BASE_URL"], *sys.argv[1:]]:
    _, _, host, path = url.split("/", 3)
    body = {"model": "any", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    connection = http.client.HTTPConnection(host)
    connection.request("POST", f"/{path}/chat/completions", json.dumps(body))
    response = connection.getresponse()
    print(response.status, b"[DONE]" in response.read())
"""


class Own:
    def problems(self, split):
        return [PROBLEM] if split == "train" else []

    async def play(self, problem, policy):
        await policy.reply(problem.messages)
        async with policy.sandbox() as box:
            return (await box.run("true")).exit_code


def test_a_program_inside_reaches_its_own_episode_and_no_other(model):
    boxes.require()
    other_url, is_done = Future(), threading.Event()

    async def other(problem, policy):
        other_url.set_result((policy.base_url, policy.shared_endpoint()[0]))
        await asyncio.to_thread(is_done.wait, 60)

    async def play(problem, policy):
        try:
            async with policy.sandbox() as box:
                urls = await asyncio.wrap_future(other_url)
                result = await box.run(["python3", "-I", "-S", "-c", AGENT, *urls])
        finally:
            is_done.set()
        return float(result.output == "200 True\n403 False\n403 False\n")

    (idle, episode), requests = played_together(model, [other, play])
    (trace,) = episode.traces
    assert (episode.reward, trace.tokens[trace.sampled].tolist()) == (1, OK)
    assert (len(requests), len(idle.traces)) == (1, 0)


@pytest.mark.parametrize("ending", ["returns", pytest.param("blocks", marks=pytest.mark.slow)])
def test_a_sandbox_that_is_never_closed_ends_with_its_episode(model, ending):
    boxes.require()
    sleep, kept = boxes.marked_sleep(), []

    async def play(problem, policy):
        await policy.reply(problem.messages)
        kept.append(policy.sandbox())
        await (await kept[0].__aenter__()).run(boxes.escaping(sleep))
        kept.append(boxes.wait_until_running(sleep, 1))
        if ending == "blocks":
            threading.Event().wait()
        return 1

    values = {"env.episode_timeout": 8} if ending == "blocks" else {}
    (episode,), _ = played_together(
        model, [play], values, after=lambda: boxes.wait_until_running(sleep, 0)
    )
    assert (len(kept), episode.reward) == (2, 1 if ending == "returns" else None)


def test_the_shell_tool_keeps_files_and_tells_the_model_how_a_command_ended(tmp_path):
    class Shell(Own):
        max_turns = 5

        async def play(self, problem, policy):
            async with policy.sandbox() as box:
                await slicerl.reply_with_tools(policy, problem.messages, [box.shell])
                return float(await box.read("a") == "kept\n")

    config = {"model.name": families.make_model(tmp_path, families.FAMILIES["qwen2.5"])}
    config |= {"sampling.max_prompt_tokens": 1500, "sampling.max_new_tokens": 150}
    config |= {"env.sandbox": "none", "sampling.max_episode_tokens": 4000}
    script = [
        call("shell", "echo kept > a"),
        call("shell", "cat a"),
        call("shell", "echo no; exit 3"),
        "done",
    ]
    (episode,) = slicerl.play_scripted(Shell(), [script], config=config)
    told = [message["content"] for message in episode.messages if message["role"] == "tool"]
    assert (episode.reward, told) == (1, ["[exit code 0]", "kept\n", "no\n\n[exit code 3]"])


def test_the_shell_tool_cuts_long_output_and_long_commands():
    async def use(box):
        return await box.shell("seq 9999")

    output = boxes.in_box(use, sandbox="none")
    assert len(output) < 4100 and output.startswith("1\n") and output.endswith("9999\n")
    hung = boxes.in_box(lambda box: box.shell("sleep 600"), sandbox="none", grader_timeout=0.1)
    assert hung == "[killed after 0.09 s]"


def code_values(model, folder, **changes):
    values = runs.values(model, folder, env__type="code", **changes)
    rows = [{"prompt": f"set x {number}", "tests": "assert x == 1"} for number in range(8)]
    for name, part in (("train", rows[:6]), ("eval", rows[6:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    del values["env.grader"]
    return values


@pytest.fixture
def bwrap(tmp_path, monkeypatch):
    """The path at which alone a `bwrap` is looked for."""
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path / "bwrap"


@pytest.mark.parametrize(
    ("says", "remedy"),
    [
        (None, "apt-get install bubblewrap"),
        ("Unknown option --size", "0.8 or newer"),
        ("No permissions to create a new namespace", "Kubernetes pod must allow"),
    ],
)
def test_check_refuses_where_no_sandbox_can_be_had(model, tmp_path, bwrap, says, remedy):
    if says:
        bwrap.write_text(f"#!/bin/sh\necho 'bwrap: {says}' >&2; exit 1")
        bwrap.chmod(0o755)
    (error,) = check(code_values(model, tmp_path)).errors
    assert (says or "not installed") in error.cause
    assert remedy in error.remedy and "env.sandbox to none" in error.remedy


def test_a_host_that_is_out_of_processes_for_now_costs_only_the_grade(model, bwrap):
    bwrap.write_text("#!/bin/sh\necho 'bwrap: Resource temporarily unavailable' >&2; exit 1")
    bwrap.chmod(0o755)
    (episode,), _ = played_together(model, [Own().play])
    assert episode.reward is None and "temporarily unavailable" in episode.error


def test_other_rows_are_no_other_grader():
    envs = [slicerl.Code(train=path) for path in ("a.jsonl", "b.jsonl")]
    assert len(set(code_hashes(dict(zip("ab", envs, strict=True))).values())) == 1


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_tests_are_no_replies_to_train_on(model, tmp_path, algorithm):
    values = code_values(model, tmp_path, learner__algorithm=algorithm, env__sandbox="none")
    assert any("rows hold tests" in error.cause for error in check(values).errors)


def test_only_none_runs_unprotected_and_other_tasks_need_no_sandbox(model, tmp_path, bwrap):
    found = check(code_values(model, tmp_path, env__sandbox="none"))
    assert found.errors == [] and "with its files" in " ".join(found.warnings)
    with pytest.raises(slicerl.InputError, match="not installed"):
        played_together(model, [Own().play])


@pytest.mark.slow
def test_check_refuses_a_play_that_opens_a_sandbox(model, tmp_path, bwrap):
    values = {"run_dir": str(tmp_path / "run"), "model.name": model, "cluster.mode": "debug"}
    (error,) = check(values | {"sampling.max_prompt_tokens": 32}, Own()).errors
    assert "not installed" in error.cause and "env.sandbox to none" in error.remedy


def test_a_code_task_grades_the_last_block_after_the_thinking(tmp_path):
    boxes.require()
    config = {"model.name": families.make_model(tmp_path, families.FAMILIES["qwen2.5"])}
    env = slicerl.Code(train=[{"prompt": "Set x.", "tests": "assert x == 1"}])
    right, wrong = "```python\nx = 1\n```\n", "```python\nx = 2\n```\n"
    scripts = [wrong + right, right + wrong, f"<think>{right}</think>x = 1"]
    episodes = slicerl.play_scripted(env, scripts, config=config)
    graded = [(one.reward, one.metrics["has_code"], one.top_reward) for one in episodes]
    assert graded == [(1, 1, 1), (0, 1, 1), (0, 0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["debug", "local"])
def test_a_code_task_trains_from_the_command_line(tmp_path, mode):
    boxes.require()
    model = tiny.make_model(tmp_path / "model", special=[f"\n```\nx = {n}\n```\n" for n in (1, 2)])
    values = code_values(model, tmp_path, steps=6, cluster__mode=mode, eval__samples=16)
    runs.finish(runs.start("train", *runs.flags(values)))
    steps = runs.History.open(values["run_dir"]).steps()
    assert [step["ungraded"] for step in steps] == [0] * 6
    assert steps[-1]["reward"] > steps[0]["reward"] + 0.2


@pytest.mark.slow
def test_a_scorer_of_reasoning_gym_evaluates_replies_in_the_sandbox(tmp_path):
    gym = pytest.importorskip("reasoning_gym")
    boxes.require()
    config = {"model.name": families.make_model(tmp_path, families.FAMILIES["qwen2.5"])}
    config |= {"sampling.max_prompt_tokens": 1500, "sampling.max_new_tokens": 400}
    config |= {"sampling.max_episode_tokens": 4000, "env.max_open_episodes": 1}

    def task(name):
        return slicerl.make_env(slicerl.EnvConfig(type="reasoning_gym", task=name))

    evaluating = ["puzzle24", "countdown", "n_queens", "spiral_matrix", "composite"]
    assert [task(name).needs_sandbox for name in [*evaluating, "chain_sum"]] == [True] * 5 + [False]
    entry = gym.create_dataset("spiral_matrix", seed=0, size=1, max_n=3)[0]
    problem = slicerl.Problem("p", PROBLEM.messages, entry)
    right = [int(word) for word in entry["answer"].split()]
    secret = tmp_path / "secret"
    secret.write_text(str(right))
    replies = [entry["answer"], str(right), f"eval(open('{secret}').read())"]
    replies += [f"open('left', 'w').write('{right}') and []", "eval(open('left').read())"]
    episodes = slicerl.play_scripted(task("spiral_matrix"), replies, config=config, problem=problem)
    rewards = [episode.reward for episode in episodes]
    assert rewards[0] == 1 > rewards[1] > max(rewards[2:])
    config["env.sandbox"] = "none"
    (read,) = slicerl.play_scripted(
        task("spiral_matrix"), [replies[2]], config=config, problem=problem
    )
    assert read.reward == rewards[1]
    assert not os.path.exists("left")


@pytest.mark.slow
def test_the_stock_agent_of_the_example_runs_inside_and_cannot_edit_its_way_to_a_reward(tmp_path):
    if not importlib.util.find_spec("minisweagent"):
        pytest.skip("needs the dependency group `clients`")
    boxes.require()
    example = runpy.run_path(str(runs.ROOT / "experiments/coding_agent.py"))
    config = {"model.name": families.make_model(tmp_path, families.FAMILIES["qwen2.5"])}
    config |= {"sampling.max_prompt_tokens": 7000, "sampling.max_new_tokens": 200}
    config |= {"sampling.max_episode_tokens": 8000}
    submit = call("bash", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    edits = ["sed -i s,//,/, solution.py", "echo > test_solution.py"]
    scripts = [[call("bash", f"{edit} && python test_solution.py"), submit] for edit in edits]
    episodes = slicerl.play_scripted(example["env"], scripts, config=config)
    outcomes = [(one.error, one.reward, len(one.traces)) for one in episodes]
    assert outcomes == [(None, 1, 1), (None, 0, 1)]


def test_the_example_holds_out_whole_functions():
    env = runpy.run_path(str(runs.ROOT / "experiments/coding.py"))["env"]
    train, held_out = ({one.answer for one in env.problems(split)} for split in ("train", "eval"))
    assert (len(train), len(held_out), train & held_out) == (42, 14, set())


@pytest.mark.slow
def test_one_worker_holds_256_open(model):
    boxes.require()
    all_open = asyncio.Barrier(256)

    async def play(problem, policy):
        await policy.reply(problem.messages)
        async with policy.sandbox() as box:
            await box.write("mine", policy.base_url)
            await all_open.wait()
            return float((await box.run("cat mine")).output == policy.base_url)

    episodes, _ = played_together(model, [play] * 256, {"env.episode_timeout": 300})
    assert [episode.reward for episode in episodes] == [1] * 256
