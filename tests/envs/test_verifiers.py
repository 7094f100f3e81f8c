"""Environments of the real verifiers package, against an episode's endpoint."""

import os
import shutil
import statistics
import sys
from pathlib import Path

import cloudpickle
import pytest

import slicerl
from slicerl import EnvConfig, InputError, make_env
from slicerl.types import Ticket
from tests import runs, tiny
from tests.chat import families
from tests.rollout.scripted import OK, play_groups, played_group
from tests.sandbox import boxes
from tests.sandbox.boxes import call

TASKS = str(Path(__file__).with_name("verifiers_tasks"))


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.syspath_prepend(TASKS)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([TASKS, os.environ["PYTHONPATH"]]))


def load(task, /, **options):
    env = make_env(EnvConfig(type="verifiers", task=task, task_args=options))
    return cloudpickle.loads(cloudpickle.dumps(env))


def test_a_single_turn_gets_the_weighted_reward_and_its_parts(model):
    env = load("letters-task", words=["owl"], eval={"words": ["ant", "bee"]})
    assert [len(env.problems(split)) for split in ("train", "eval")] == [1, 2]
    assert (load("letters-task").problems("eval"), env.max_turns) == ([], 1)
    episodes, _ = played_group(model, env, range(2))
    for episode in episodes:
        assert (episode.reward, episode.metrics) == (2.5, {"vowels": 1, "spoke": 1, "letters": 2})
        assert [message["content"] for message in episode.messages] == ["be brief", "say owl", "ok"]


@pytest.mark.parametrize(("index", "seat", "reward"), [(0, "left", 4), (1, "right", -4)])
def test_of_opposed_agents_each_task_trains_one_with_its_own_reward(model, index, seat, reward):
    def says(request):
        return [*tiny.ids("ok" * (1 + (request.tokens[2] == tiny.ids("l")[0]))), tiny.END]

    env = load("duel-task")
    ticket = Ticket("eval", 0, 0, env.problems("eval")[index])
    (episode,), requests = played_group(model, env, [0], None, ticket, turns=4, says=says)
    (trace,) = episode.traces
    assert (len(requests), episode.reward, episode.messages[0]["content"]) == (4, reward, seat)
    assert trace.tokens[trace.sampled].tolist().count(tiny.END) == 2


def test_a_seat_that_had_no_turn_has_no_grade_and_says_so(model):
    env = load("duel-task")
    ticket = Ticket("eval", 0, 0, env.problems("eval")[1])
    (episode,), _ = played_group(model, env, [0], None, ticket, turns=4, says=[tiny.END])
    assert episode.reward is None
    assert "before right had a turn" in episode.error


def test_a_reusable_env_can_be_paired_with_a_taskset(model):
    env = load("letters-task", id="best-of-n", n=2)
    (episode,), _ = played_group(model, env, [0], turns=env.max_turns)
    assert [trace.tokens[trace.sampled].tolist() for trace in episode.traces] == [OK, OK]
    assert episode.reward == 2.5


@pytest.mark.parametrize(
    ("task", "options", "words"),
    [
        (None, {}, "needs env.task"),
        ("no-such-task", {}, "cannot load"),
        ("letters-task", {"wrods": []}, "wrods"),
        ("letters-task", {"judge": {}}, "judge would call a hosted model"),
        ("letters-task", {"agent": {"model": "other"}}, "has no client"),
        ("letters-task", {"agent": {"client": {"type": "eval"}}}, "hosted model"),
        ("running-task", {"image": "tools:1"}, "needs the image tools:1"),
    ],
)
def test_what_is_wrong_or_would_reach_a_hosted_service_is_refused(task, options, words):
    with pytest.raises(InputError, match=words):
        load(task, **options).problems("train")


def test_a_missing_package_and_one_that_clashes_are_named(monkeypatch, tmp_path):
    legacy = tmp_path / "connect_python-0.9.0.dist-info"
    legacy.mkdir()
    (legacy / "METADATA").write_text("Name: connect-python\nVersion: 0.9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="pip uninstall connect-python"):
        load("letters-task").problems("train")
    monkeypatch.setitem(sys.modules, "verifiers", None)
    with pytest.raises(InputError, match="the extra `verifiers`"):
        _ = load("letters-task").max_turns


@pytest.mark.slow
@pytest.mark.parametrize(("turns", "reward", "finish"), [(2, 1, "stop"), (1, 0, "turn_limit")])
def test_a_tool_is_run_and_a_limit_leaves_the_scoring_to_the_task(
    tmp_path, caplog, turns, reward, finish
):
    boxes.require()
    family = families.FAMILIES["qwen2.5"]
    model = families.make_model(tmp_path, family)

    def says(request):
        has_result = "<tool_response>" in families.make_tokenizer(family.end).decode(request.tokens)
        return families.ids(family, (family.answer if has_result else family.call) + family.end)

    values = {"sampling.max_prompt_tokens": 1500, "sampling.max_new_tokens": 100}
    values |= {"sampling.max_turns": turns, "env.limit_reward": -1}
    episodes, _ = play_groups(
        model, load("adding-task"), [[0], [1]], values, turns=turns, says=says
    )
    for episode in episodes:
        assert (episode.reward, episode.finish, len(episode.traces)) == (reward, finish, 1)
    assert "model call failed" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["debug", "local"])
def test_it_trains_from_the_command_line(model, tmp_path, mode):
    values = runs.values(model, tmp_path, steps=2, cluster__mode=mode)
    values = {name: value for name, value in values.items() if not name.startswith("env.")}
    values |= {"env.type": "verifiers", "env.task": "letters-task", "sampling.prompts_per_step": 2}
    runs.finish(runs.start("train", *runs.flags(values)))
    for step in runs.History.open(values["run_dir"]).steps():
        assert step["reward"] == pytest.approx(2 * step["env/vowels"] + 0.5)
        assert step["mismatch_kl"] < 1e-9 < step["grad_norm"]


@pytest.fixture
def hosts_reached():
    """The hosts that this process looks up or connects to. Any but loopback is refused."""
    hosts = set()
    is_over = False

    def note(event, arguments):
        if is_over or event not in ("socket.getaddrinfo", "socket.connect"):
            return
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if isinstance(address, tuple):
            hosts.add(address[0])
            if address[0] != "127.0.0.1":
                raise OSError(f"{address[0]} is not loopback")

    sys.addaudithook(note)
    yield hosts
    is_over = True


@pytest.mark.slow
def test_the_hangman_that_verifiers_ships_trains_and_reaches_only_loopback(
    tmp_path, monkeypatch, hosts_reached
):
    import nltk

    # The game would download NLTK's list of words, so it is given a short one.
    words = tmp_path / "corpora" / "words"
    words.mkdir(parents=True)
    (words / "en-basic").write_text("tea\neat\nate\n")
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    monkeypatch.setattr(nltk, "download", lambda *_, **__: True)
    # With a token for each of four moves, a random model sometimes makes one.
    moves = ["[a]", "[e]", "[t]", "[z]"]
    # The rules mean nothing to it, and would take a thousand tokens.
    shortened = "(message.content if message.role == 'assistant' else message.content[-9:])"
    brief = tiny.TEMPLATE.replace("message.content", shortened)
    model = tiny.make_model(tmp_path / "model", special=moves, template=brief)
    values = runs.values(model, tmp_path, steps=14, eval__problems=0)
    values = {name: value for name, value in values.items() if not name.startswith("env.")}
    values |= {
        "env.type": "verifiers",
        "env.task": "textarena",
        "env.task_args": {"game": "Hangman-v0"},
        "sampling.prompts_per_step": 2,
        "sampling.max_turns": 5,
        "sampling.max_episode_tokens": 128,
    }
    steps = slicerl.train(values).metrics()
    for step in steps:
        assert (step["ungraded"], step["env/game_reward"]) == (0, pytest.approx(step["reward"]))
        assert step["mismatch_kl"] < 1e-9
    rewards = [step["reward"] for step in steps]
    assert statistics.fmean(rewards[-3:]) > statistics.fmean(rewards[:3]) + 0.2
    rows = slicerl.open_run(values["run_dir"]).rollouts(0)
    assert [row["part"] for row in rows] == [0] * 16
    assert max(len(row["messages"]) for row in rows) > 5
    assert hosts_reached == {"127.0.0.1"}


def scripted(env, scripts, folder, **settings):
    config = {"model.name": families.make_model(folder, families.FAMILIES["qwen2.5"])}
    config |= {"sampling.max_prompt_tokens": 3000, "sampling.max_new_tokens": 400}
    config |= {"sampling.max_episode_tokens": 4000, "sampling.max_turns": 3}
    return slicerl.play_scripted(env, scripts, config=config | settings)


def test_a_task_runs_the_models_code_in_the_sandbox(tmp_path):
    boxes.require()
    episodes = scripted(load("running-task"), ["test -f command.sh", f"ls {tmp_path}"], tmp_path)
    assert [episode.reward for episode in episodes] == [1, 0]


def test_only_tasks_that_may_run_code_need_a_sandbox_and_none_runs_without(tmp_path, monkeypatch):
    running = [load("running-task"), load("adding-task")]
    running += [load("letters-task", agent={"harness": {"id": "bash"}})]
    running += [load("running-task", agent={"runtime": {"type": "subprocess"}})]
    others = [load("letters-task"), load("duel-task")]
    assert [env.needs_sandbox for env in running + others] == [True] * 4 + [False] * 2
    (tmp_path / "sh").symlink_to(shutil.which("sh"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("verifiers.v1.runtimes.subprocess.CACHE_DIR", tmp_path)
    command = f"test -d {tmp_path}"
    with pytest.raises(InputError, match="bubblewrap"):
        scripted(load("running-task"), [command], tmp_path)
    (episode,) = scripted(load("running-task"), [command], tmp_path, **{"env.sandbox": "none"})
    assert episode.reward == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tool"),
    [
        ({"task": {"tool": {}}}, "execute"),
        ({"task": {"tool": {"colocated": True}}}, "execute"),
        ({"agent": {"harness": {"id": "bash"}}}, "bash"),
        ({"agent": {"harness": {"id": "bash"}}, "task": {"tool": {}}}, "execute"),
    ],
)
def test_tools_and_the_bash_harness_run_in_the_sandbox(tmp_path, options, tool):
    boxes.require()
    env = make_env(EnvConfig(type="verifiers", task="running-task", task_args=options))
    script = [call(tool, f"test -d {tmp_path} || echo $USER"), "true"]
    (episode,) = scripted(env, [script], tmp_path)
    (told,) = [message["content"] for message in episode.messages if message["role"] == "tool"]
    assert (episode.error, episode.reward, told.strip(), len(episode.traces)) == (
        *(None, 1, "sandbox", 1),
    )


@pytest.mark.slow
def test_harbor_trains_with_the_bash_harness_in_the_sandbox(tmp_path, monkeypatch, hosts_reached):
    pytest.importorskip("harbor", reason="needs `uv run --with harbor==0.24.0`")
    boxes.require()
    # Harbor would download a data set, so one in its format is put where it keeps those.
    monkeypatch.setattr("verifiers.v1.tasksets.harbor.taskset.CACHE", tmp_path)
    task = tmp_path / "own_files" / "greeting"
    (task / "tests").mkdir(parents=True)
    (task / "environment").mkdir()
    (task / "task.toml").write_text('version = "1.0"\n')
    (task / "instruction.md").write_text("write hi")
    verdict = "grep -qx hi /app/hi.txt; echo $((!$?)) > /logs/verifier/reward.txt"
    (task / "tests/test.sh").write_text(verdict)
    # With a token for a right call and one for a wrong one, a random model sometimes makes them.
    calls = [call("bash", f"echo {word} > hi.txt") for word in ("hi", "no")]
    shortened = "(message.content or '' if message.role == 'assistant' else message.content[-8:])"
    brief = tiny.TEMPLATE.replace("message.content", shortened)
    model = tiny.make_model(tmp_path / "model", special=calls, template=brief)
    values = runs.values(model, tmp_path, steps=2, eval__problems=0)
    values = {name: value for name, value in values.items() if not name.startswith("env.")}
    values |= {"env.type": "verifiers", "env.task": "harbor", "env.max_open_episodes": 4}
    values |= {"env.task_args": {"dataset": "own/files"}, "sampling.prompts_per_step": 1}
    values |= {"sampling.max_turns": 2, "sampling.max_prompt_tokens": 64}
    values |= {"sampling.max_new_tokens": 16, "sampling.max_episode_tokens": 128}
    steps = slicerl.train(values).metrics()
    assert [step["ungraded"] for step in steps] == [0, 0]
    assert steps[0]["mismatch_kl"] < 1e-9 < steps[0]["grad_norm"]
    for row in slicerl.open_run(values["run_dir"]).rollouts(0):
        assert not row["reward"] or "echo hi" in str(row["messages"])
    assert hosts_reached == {"127.0.0.1"}
