import pickle
import shutil
import sys

import cloudpickle
import pytest

from slicerl.envs.dataset import Dataset
from slicerl.envs.graders import weighted_sum
from slicerl.types import Score
from tests.envs.playing import ROWS, play, play_group


def test_ids_follow_content_and_tell_copies_apart():
    rows = [{"question": "a", "answer": answer} for answer in ("3", 3, 3.0, 4)]
    env = Dataset(train=rows, eval=[{"question": "b", "answer": 3}, rows[3]])
    first, second, third, other = (problem.id for problem in env.problems("train"))
    assert (second, third) == (f"{first}-2", f"{first}-3")
    new, same = (problem.id for problem in env.problems("eval"))
    assert same == other and len({first, other, new}) == 3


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
