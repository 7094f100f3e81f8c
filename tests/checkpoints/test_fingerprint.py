"""A fingerprint follows all that decides a run's results, and nothing else."""

import dataclasses
import functools
import os
import subprocess
import sys

import optax
import pytest

import slicerl
from slicerl.checkpoints.basis import Bases, compared_parts, score_differences
from slicerl.checkpoints.code_hash import code_hashes
from slicerl.checkpoints.fingerprint import fingerprint
from slicerl.envs import graders
from slicerl.errors import InputError
from slicerl.monitor.comparison import check_comparable
from tests import engines

PROBLEMS = [slicerl.Problem("0", [{"role": "user", "content": "1 + 1"}], "2")]
SCRIPT = """
import argparse, dataclasses, enum, functools, os, re, threading
import numpy as np

args = argparse.Namespace(bonus=101, steps=901)
TABLE = {"a": [102], "calls": 0}
WORDS = {"w103", "x", "y", "z"}
BY_WORD = {word: len(word) for word in WORDS}
ARRAY = np.array([104.0])
FIND = re.compile("105").search
HERE = os.path.dirname(__file__)
CACHE, SEEN, LOCK = {}, [], threading.Lock()
count, client = 0, None
unused = 902

class Level(enum.Enum):
    LOW = 106

@functools.cache
def helper(text, *, scale=107):
    "DOC"
    return len(text) * scale + 108

def doubled(function):
    @functools.wraps(function)
    def wrapper(*given):
        return 109 * function(*given)
    return wrapper

@doubled
def wrapped(text):
    return [110 for _ in text][0]

def make(limit):
    calls = 0
    def inner(text):
        nonlocal calls
        calls += 1
        return len(text) < limit
    return inner

@dataclasses.dataclass(slots=True)
class Rule:
    weight: int

class Base:
    FLOOR = 111
    def score(self, text):
        return self.FLOOR + 112

class Judge(Base):
    "DOC"
    def __init__(self, threshold, path):
        self._threshold, self.path = threshold, path
        self.rule, self.memo, self.calls = Rule(113), {}, 0
    @functools.cached_property
    def model(self):
        return 114
    def rows(self):
        return self.path, 903
    def score(self, text):
        return super().score(text) + self._threshold + self.rule.weight + self.model
    def __call__(self, text):
        self.calls += 1
        memo = self.memo
        memo[text] = self.score(text)
        return memo[text]

judge, short = Judge(115, "904"), make(116)

def reward(text, answer, extra, offset=117, seen=set()):
    "DOC"
    global count, client
    count += 1
    client = client or object()
    TABLE["calls"] += 1
    SEEN.append(text)
    seen.add(text)
    with LOCK:
        CACHE[text] = helper(text) + wrapped(text) + judge(text) + short(text)
    parts = args.bonus, TABLE["a"], WORDS, BY_WORD, ARRAY, FIND(text), Level.LOW, HERE
    return CACHE[text] + len(parts) + offset + extra

grade = functools.partial(reward, extra=118)
"""


def defined(script, file="/a/task.py"):
    names = {"__name__": "__main__", "__file__": file}
    exec(compile(script, file, "exec"), names)
    return names["grade"]


def hash_of(value):
    return code_hashes({"": value})[""]


@pytest.mark.parametrize("constant", range(101, 119))
def test_every_constant_that_the_code_reaches_counts(constant):
    assert SCRIPT.count(str(constant)) == 1
    assert hash_of(defined(SCRIPT.replace(str(constant), "7"))) != hash_of(defined(SCRIPT))


@pytest.mark.parametrize(
    "edit",
    [
        ('    "DOC"\n', ""),
        ("DOC", "Other words."),
        ("\n\n", "\n\n# A comment.\n"),
        ("parts", "renamed"),
        *((str(unused), "7") for unused in range(901, 905)),
    ],
)
def test_comments_docstrings_and_what_is_not_used_do_not(edit):
    assert hash_of(defined(SCRIPT.replace(*edit), "/b/moved.py")) == hash_of(defined(SCRIPT))


def test_calling_it_changes_nothing():
    grade = defined(SCRIPT)
    before = hash_of(grade)
    grade("some", None)
    grade("more", None)
    assert hash_of(grade) == before


def test_another_process_and_hash_seed_change_nothing(tmp_path):
    shown = "from slicerl.checkpoints.code_hash import code_hashes as h; print(h({'': grade})[''])"
    (tmp_path / "task.py").write_text(SCRIPT + shown)
    env = os.environ | {"PYTHONHASHSEED": "7"}
    found = subprocess.check_output([sys.executable, tmp_path / "task.py"], env=env, text=True)
    assert found.strip() == hash_of(defined(SCRIPT))


@pytest.mark.parametrize(
    "script",
    [
        "import {0}\ndef grade(text): return {0}.limit()",
        "def grade(text):\n    from {0} import limit\n    return limit()",
    ],
)
def test_a_helper_in_another_file_counts(script, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    found = []
    for number, text in enumerate(["return 1", "'A docstring.'; return 1", "return 2"]):
        (tmp_path / str(number)).mkdir()
        (tmp_path / f"{number}/limits_of_a_task.py").write_text(f"def limit(): {text}")
        monkeypatch.syspath_prepend(tmp_path / str(number))
        found.append(hash_of(defined(script.format("limits_of_a_task"))))
        sys.modules.pop("limits_of_a_task", None)
    assert found[0] == found[1] != found[2]


def test_optimisers_differ_by_kind_and_by_every_argument():
    makers = [
        lambda: optax.lion(1e-3),
        lambda: optax.lion(1e-6),
        lambda: optax.lion(1e-3, b1=0.8),
        lambda: optax.adam(1e-3),
        lambda: optax.adam(optax.linear_schedule(1e-3, 0, 10)),
        lambda: optax.adam(optax.linear_schedule(1e-3, 0, 20)),
        lambda: optax.adam(lambda step: 1e-3),
        lambda: optax.adam(lambda step: 1e-4),
        lambda: optax.inject_hyperparams(optax.sgd)(1e-3),
        lambda: optax.inject_hyperparams(optax.sgd)(1e-4),
        lambda: optax.MultiSteps(optax.sgd(1e-3), 2),
        lambda: optax.MultiSteps(optax.sgd(1e-4), 2),
        lambda: optax.MultiSteps(optax.sgd(1e-3), 3),
        lambda: optax.contrib.muon(1e-3),
        lambda: optax.contrib.muon(1e-4),
    ]
    found = [hash_of(make()) for make in makers]
    assert len(set(found)) == len(makers)
    assert found == [hash_of(make()) for make in makers]


@pytest.fixture
def of(model):
    def make(env=None, values=None, problems=PROBLEMS):
        return fingerprint(engines.make_job(model, values), env or slicerl.Dataset(), problems)

    return make


def changed(before, after):
    return [name for name, is_same in compared_parts(before, after).items() if not is_same]


def test_each_way_to_give_a_reward_is_the_grader(of):
    @dataclasses.dataclass
    class Task:
        bonus: float
        penalty: float

        async def play(self, problem, policy):
            return self.bonus

        async def score_group(self, problem, outcomes, run):
            return [self.penalty] * len(outcomes)

    one, two = (lambda completions: [1]), (lambda completions: [2])
    specs = ("math_answer", "exact_match", "regex:a", "regex:b", "1*regex:a", "2*regex:a")
    envs = [slicerl.Dataset(grader=spec) for spec in specs]
    envs += [slicerl.Dataset(grader=functools.partial(graders.exact_match, answer=x)) for x in "ab"]
    envs += [slicerl.Dataset(reward_funcs=functions) for functions in ([one], [two], [one, two])]
    envs += [slicerl.Dataset(reward_funcs=[one, two], reward_weights=[1, 2])]
    envs += [Task(0, 0), Task(1, 0), Task(0, 1)]
    found = [of(env) for env in envs]
    assert len({one["hashes"]["grader"] for one in found}) == len(envs)
    assert all(changed(found[0], other) == ["grader"] for other in found[1:])
    assert of(slicerl.Dataset(reward_funcs=[one], reward_weights=[1])) == found[8]


def test_a_tool_counts_by_its_code_and_by_what_the_model_reads_of_it(of):
    script = 'def grade() -> int:\n    "Gives the tide."\n    return 1'
    edits = [("", ""), ("", ""), ("1", "2"), ("tide", "wind")]
    first, *others = (of(slicerl.Dataset(tools=[defined(script.replace(*e))])) for e in edits)
    assert [changed(first, other) for other in others] == [[], ["tools"], ["tools"]]


@pytest.mark.parametrize("name", ["loss", "advantages", "optimizer"])
def test_the_learners_functions_are_parts_that_leave_evaluations_comparable(of, name):
    first, second = (of(values={f"learner.{name}": lambda x, k=k: k * x}) for k in (1, 2))
    assert changed(first, second) == [name]
    assert score_differences(first, second) == []


def test_answers_and_the_columns_that_a_grader_reads_count(of):
    def with_problem(**fields):
        return of(problems=[dataclasses.replace(PROBLEMS[0], **fields)])

    assert changed(of(), with_problem(origin="moved.jsonl")) == []
    assert changed(of(), with_problem(answer="3")) == ["problems"]
    assert changed(with_problem(row={"tests": 1}), with_problem(row={"tests": 2})) == ["eval_rows"]


@pytest.mark.parametrize(
    "values",
    [
        {"sampling.temperature": 0.5},
        {"eval.temperature": 0.0},
        {"eval.top_k": 3},
        {"eval.max_new_tokens": 3},
        {"sampling.stop": ["x"]},
        {"sampling.max_turns": 3},
        {"env.limit_reward": -1.0},
        {"model.template_args": {"enable_thinking": False}},
    ],
)
def test_a_saved_result_that_was_sampled_in_another_way_is_refused(of, values):
    with pytest.raises(InputError, match=f"they differ in {next(iter(values))}"):
        check_comparable("saved.json", of(values=values), of())


def test_settings_that_an_evaluation_does_not_use_leave_it_comparable(of):
    first = of(values={"eval.temperature": 1.0, "sampling.temperature": 0.5, "eval.samples": 3})
    assert score_differences(first, of()) == []
    assert score_differences(first, of(), "reward") == ["sampling.temperature"]
    other_top = of(values={"alarms.top_reward": 2.0})
    assert score_differences(other_top, of()) == []
    assert score_differences(other_top, of(), "eval_pass@1") == ["alarms.top_reward"]


def test_a_releases_scores_rank_with_new_ones_until_something_changes(of):
    first, second = (of(slicerl.Dataset(reward_funcs=[lambda k=k: k])) for k in (1, 2))
    released = {name: first[name] for name in ("problems", "grader")}
    bases = Bases("eval_reward")
    assert [bases.number(one) for one in (released, first, second, first)] == [0, 0, 1, 0]


def test_a_renewed_key_changes_nothing_and_a_games_secret_does():
    script = "API_KEY, SECRET = 'a1' * 20, 'pear'\ndef grade(): return API_KEY, SECRET"
    edits = [("", ""), ("a1", "b2"), ("pear", "fig")]
    first, renewed, other = (hash_of(defined(script.replace(*edit))) for edit in edits)
    assert first == renewed != other


def test_columns_that_a_row_lacks_are_filled_in_one_order():
    """The order of a set would differ between processes, and with it the hash of the rows."""
    rows = [{"prompt": "a", name: 1} for name in "bcdefghij"]
    problems = slicerl.Dataset(train=rows, reward_funcs=[lambda completions: []]).problems("train")
    assert list(problems[0].row) == ["prompt", *"bcdefghij"]
