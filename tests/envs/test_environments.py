import asyncio
import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pytest

from slicerl.config import EnvConfig
from slicerl.envs.builtin.arithmetic import Arithmetic
from slicerl.envs.dataset import Dataset
from slicerl.envs.graders import math_answer, weighted_sum
from slicerl.envs.registry import make_env
from slicerl.errors import InputError
from slicerl.preflight.grader import check_grader
from slicerl.rollout.grading import GradingPool
from slicerl.types import Score

ROWS = [{"question": "1 + 2?", "answer": "3"}]
USER = {"role": "user", "content": "Hi"}


@dataclass
class Scripted:
    text: str
    pool: GradingPool
    truncated: bool = False

    async def reply(self, messages):
        return self.text

    async def run(self, function, *args):
        return await self.pool.run(function, *args)


def play(env, text, truncated=False, processes=0):
    return play_group(env, [text], truncated, processes)[0]


def play_group(env, texts, truncated=False, processes=0):
    async def main():
        pool = GradingPool(processes, 20)
        problem = env.problems("train")[0]
        try:
            return [await env.play(problem, Scripted(text, pool, truncated)) for text in texts]
        finally:
            await pool.close()

    return asyncio.run(main())


def check(grader, rows=ROWS, timeout=20, **settings):
    env = Dataset(train=rows, grader=grader, **settings)
    errors = asyncio.run(check_grader(env, env.problems("train"), GradingPool(0, timeout).run))
    return [str(error) for error in errors]


def test_arithmetic_holds_out_both_orders_of_twenty_sums():
    train = {problem.id for problem in Arithmetic().problems("train")}
    held_out = {problem.id for problem in Arithmetic().problems("eval")}
    assert (len(train), len(held_out), len(train | held_out)) == (360, 40, 400)
    assert held_out == {"+".join(reversed(name.split("+"))) for name in held_out}
    assert Arithmetic("Be brief.").problems("train")[0].messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is 1 + 1?"},
    ]


def test_arithmetic_rewards():
    assert play(Arithmetic(), "1 + 1 = 2.") == Score(1, {"solved": 1})
    assert play(Arithmetic(), "1 + 1 = 2. So", truncated=True) == Score(0.5, {"solved": 0})
    for wrong in ("<think>2", "2 is 1 + 1", "-2", "2.5", ""):
        assert play(Arithmetic(), wrong).reward == 0


def test_settings_that_a_task_cannot_use_are_refused():
    arithmetic = EnvConfig(type="arithmetic", system_prompt="a", grader_timeout=1)
    assert make_env(arithmetic) == Arithmetic("a")
    whole_rows = EnvConfig(train="a.csv", answer_field=None)
    assert make_env(whole_rows) == Dataset(train="a.csv", answer_field=None)
    with pytest.raises(InputError, match=r"(?s)env\.train is set.*env\.grader is set"):
        make_env(EnvConfig(type="arithmetic", train="a.csv", grader="exact_match"))


def test_ids_follow_content_and_tell_copies_apart():
    rows = [{"question": "a", "answer": answer} for answer in ("3", 3, 3.0, 4)]
    env = Dataset(train=rows, eval=[{"question": "b", "answer": 3}, rows[3]])
    first, second, third, other = (problem.id for problem in env.problems("train"))
    assert (second, third) == (f"{first}-2", f"{first}-3")
    new, same = (problem.id for problem in env.problems("eval"))
    assert same == other and len({first, other, new}) == 3


@pytest.mark.parametrize(
    "prompt",
    [
        "Hi",
        [USER],
        json.dumps([USER]),
        repr([USER]),
        np.array([USER]),
        [{"from": "human", "value": "Hi"}],
        [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}],
    ],
)
def test_forms_of_a_prompt(prompt):
    (problem,) = Dataset(train=[{"question": prompt, "answer": 1}], system_prompt="Add.").problems(
        "train"
    )
    assert problem.messages == [{"role": "system", "content": "Add."}, USER]


def messages_of(prompt):
    return Dataset(train=[{"question": prompt, "answer": 1}]).problems("train")[0].messages


@pytest.mark.parametrize("write", [str, repr])
def test_messages_as_numpy_prints_them(write):
    question = """Is it {1} {2}, or "array(3, dtype=object)"? I can't tell."""
    parts = np.array([{"type": "text", "text": "Add."}])
    saved = np.array([{"role": "system", "content": parts}, {"role": "user", "content": question}])
    assert [message["content"] for message in messages_of(write(saved))] == ["Add.", question]


def test_messages_saved_in_another_shape_are_not_taken_for_text():
    assert messages_of(str((USER, USER))) == [USER, USER]
    with pytest.raises(InputError, match="Give text, or a list"):
        messages_of(str(USER))


def test_a_question_about_a_list_stays_text():
    for question in (f"{[USER]} Who speaks here?", '[{"value": 3}]'):
        assert messages_of(question) == [{"role": "user", "content": question}]


def test_a_row_may_start_the_reply():
    messages = [USER, {"role": "assistant", "content": "The answer is"}]
    assert messages_of(messages) == messages


def test_what_the_user_wrote_wins_over_a_preset():
    env = make_env(EnvConfig(type="math", answer_field="answer", eval=None))
    assert (env.answer_field, env.eval) == ("answer", None)
    assert env.train.startswith("hub:")
    assert make_env(EnvConfig(type="math")).answer_field == "solution"
    assert make_env(EnvConfig(type="math", prompt_template=None)).prompt_template is None
    env = make_env(EnvConfig(type="math", prompt_field="question"))
    assert env.prompt_template.startswith("{question} Think")
    assert make_env(EnvConfig(type="reasoning_gym", system_prompt=None)).system_prompt is None
    assert make_env(EnvConfig(type="arithmetic", train=None, episode_timeout=5)) == Arithmetic()


def test_a_template_keeps_latex_braces():
    template = r"{Question} {n} \boxed{} \frac{1}{\sqrt{2}} {{n}} \boxed{{}} \text{{{n}}}"
    (problem,) = Dataset(
        train=[{"question": "{n}", "n": 2.0, "answer": 1}], prompt_template=template
    ).problems("train")
    assert (
        problem.messages[0]["content"] == r"{n} 2 \boxed{} \frac{1}{\sqrt{2}} {n} \boxed{} \text{2}"
    )


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([USER], {"prompt_template": "Solve: {question}"}, "Set env.prompt_field to question"),
        (repr([USER]), {"prompt_template": "{question}"}, "Set env.prompt_field to question"),
        (repr([USER])[:-4], {}, "looks like a list of messages"),
        (f"[{USER} ... {USER}]", {}, "looks like a list of messages"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "not a message"),
        (["Hi"], {}, "not a message"),
        ([{"role": "system", "content": "a"}, USER], {"system_prompt": "b"}, "gives another"),
        ("Hi", {"prompt_template": "{{question}}"}, "names no field"),
        ("Hi", {"prompt_template": "{questoin}"}, "Did you mean 'question'"),
        ("Hi", {"prompt_template": r"{question} \boxed{answer}"}, "show the model the answer"),
        (
            "Hi",
            {"prompt_template": "{question}", "prompt_field": "text"},
            "does not use that field",
        ),
    ],
)
def test_bad_prompts(prompt, settings, message):
    with pytest.raises(InputError, match=message):
        Dataset(train=[{"question": prompt, "answer": 1}], **settings).problems("train")


def test_a_grader_can_get_the_whole_row():
    env = Dataset(
        train=[{"Question": "a", "Top Score": 4}],
        answer_field=None,
        grader=lambda _, row: row["top_score"],
    )
    assert play(env, "", processes=1) == Score(4)


def test_a_grader_cannot_change_the_answer_for_other_replies():
    async def takes(response, answer):
        return answer["points"].pop()

    rows = [{"question": "a", "answer": {"points": [1, 2]}}]
    env = Dataset(train=rows, grader=weighted_sum(a=(1, takes), b=(1, takes)))
    assert [score.reward for score in play_group(env, ["", ""])] == [4, 4]


def test_a_grader_is_pickled_once_and_keeps_its_state():
    pickled = []

    class Counted:
        def __reduce__(self):
            pickled.append(self)
            return list, ()

    calls = Counted()

    def grade(response, answer):
        calls.append(response)
        return len(calls)

    scores = play_group(Dataset(train=ROWS, grader=grade), ["a", "b", "c"], processes=1)
    assert [score.reward for score in scores] == [1, 2, 3]
    assert len(pickled) == 1


def test_a_part_with_no_finite_value_is_left_out():
    parts = {"a": float("nan"), "b": None, "c": float("inf"), "d": True, "e": "0.5"}
    dataset = Dataset(train=ROWS, grader=lambda *_: Score(1, parts))
    assert play(dataset, "") == Score(1, {"d": 1, "e": 0.5})


def test_a_file_grader_travels_without_its_file_or_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for folder in ("gone", "kept"):
        (tmp_path / folder).mkdir()
    (tmp_path / "rows.csv").write_text("question,answer\nA rare prompt,3\n")
    (tmp_path / "gone/a.py").write_text("def length(response, answer):\n    return len(response)\n")
    (tmp_path / "kept/beside_the_grader.py").write_text("BONUS = 10")
    (tmp_path / "kept/b.py").write_text(
        "from beside_the_grader import BONUS\ndef bonus(*_):\n    return BONUS\n"
    )
    env = Dataset(
        train=tmp_path / "rows.csv",
        grader=f"1*{tmp_path}/gone/a.py:length - .5*{tmp_path}/kept/b.py:bonus",
    )
    env.problems("train")
    sent = cloudpickle.dumps(env)
    assert b"A rare prompt" not in sent
    shutil.rmtree(tmp_path / "gone")
    sys.path.remove(str(tmp_path / "kept"))
    assert play(pickle.loads(sent), "abc", processes=1) == Score(-2, {"length": 3, "bonus": 10})


def test_sums_from_text_and_with_async_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_judge.py").write_text("async def judge(response, answer):\n    return True\n")
    env = Dataset(
        train=ROWS,
        grader=r"0.5 * math_answer + 0.25*regex:\d+ \+ \d + 2*regex:^x + 1*my_judge:judge",
    )
    assert play(env, "1 + 2 = 3") == Score(
        1.75, {"math_answer": 1, "regex": 1, "regex_3": 0, "judge": 1}
    )


@pytest.mark.parametrize("result", [None, float("nan"), float("inf")])
def test_no_finite_reward_means_not_graded(result):
    assert play(Dataset(train=ROWS, grader=lambda *_: result), "") == Score(None)


@pytest.mark.parametrize(
    "grader", ["math_answer", "exact_match", r"regex:(\d+)", lambda reply, answer: None]
)
def test_the_check_passes_sound_graders(grader):
    assert check(grader) == []


@pytest.mark.parametrize(
    ("grader", "settings", "message"),
    [
        ("math_anwser", {}, "Did you mean math_answer?"),
        ("no_such_package.graders:grade", {}, "ModuleNotFoundError"),
        ("no_such_file.py:grade", {}, "cannot read"),
        ("slicerl.envs.graders:exact_mach", {}, "Did you mean exact_match?"),
        (lambda reply, answer: int(reply) == 3, {}, "raised ValueError"),
        (lambda reply: 1, {}, "raised TypeError"),
        (lambda reply, answer: "1", {}, "returned '1', which is not a number"),
        (lambda *_: Score(1, {"why": "short"}), {}, "part 'why' is 'short', which is not a number"),
        (lambda *_: Score(1, {"judge": {"a": 1}}), {}, "part 'judge' is {'a': 1}"),
        (lambda *_: Score(1, [0.5]), {}, "parts are [0.5], not a dict"),
        ("regex:.*", {}, "gives an empty reply 1"),
        ("math_answer", {"answer_field": None}, "does not accept the gold answer"),
        (
            weighted_sum(a=(1, math_answer)),
            {"rows": [*ROWS, {"question": "a", "answer": "Paris"}]},
            "'Paris'",
        ),
    ],
)
def test_the_check_finds_faults(grader, settings, message):
    (error,) = check(grader, **settings)
    assert message in error


def test_the_check_only_warns_of_a_slow_grader(caplog):
    async def slow(response, answer):
        await asyncio.sleep(60)

    assert check(slow, timeout=0.01) == []
    assert "did not answer in time" in caplog.text


def test_the_check_warns_of_a_pattern_that_thinking_would_never_match(caplog):
    assert check("regex:(?s)<think>.*</think>") == []
    assert not caplog.text
    assert check("regex:<think>.*</think>") == []
    assert "Start it with (?s)" in caplog.text


def test_nothing_heavy_is_imported():
    light = "slicerl.envs.registry, slicerl.preflight.grader, slicerl.rollout.grading"
    code = f"import sys, {light}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "ray", "transformers", "sympy", "pyarrow", "huggingface_hub"} & set(modules)
