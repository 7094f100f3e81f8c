import subprocess
import sys

import pytest

from slicerl.config import EnvConfig
from slicerl.envs.dataset import Dataset
from slicerl.envs.tasks import Arithmetic, make_env
from slicerl.errors import InputError
from slicerl.types import Score
from tests.envs.playing import play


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


def test_nothing_heavy_is_imported():
    light = "slicerl.envs.tasks, slicerl.preflight.grader, slicerl.rollout.grading"
    code = f"import sys, {light}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "ray", "transformers", "sympy", "pyarrow", "huggingface_hub"} & set(modules)
