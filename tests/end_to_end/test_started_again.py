"""A run that is started again, with other code or with fewer flags."""

import optax
import pytest

import slicerl
from tests import runs


def length_reward(scale):
    def length(completions, **_):
        return [scale * len(str(completion)) for completion in completions]

    return length


@pytest.mark.slow
def test_a_finished_run_refuses_other_code_and_a_resume_names_it(model, tmp_path, capsys):
    given = runs.values(model, tmp_path, steps=3, checkpoint_every=1, keep_best="reward")
    del given["learner.learning_rate"]

    def train(scale=1.0, weight=1.0, rate=1e-3, **changes):
        env = slicerl.Dataset(
            train=given["env.train"],
            eval=given["env.eval"],
            prompt_field="question",
            reward_funcs=[length_reward(scale)],
            reward_weights=[weight],
        )
        runs.train(given | {"learner.optimizer": optax.lion(rate)} | changes, env)
        return slicerl.open_run(given["run_dir"])

    train(keep_checkpoints=10)
    assert train().checkpoints() == [1, 2, 3]
    for change in ({"scale": 2.0}, {"weight": 2.0}):
        with pytest.raises(slicerl.InputError, match="the grader has changed"):
            train(**change)
    with pytest.raises(slicerl.InputError, match=r"learner\.optimizer has changed"):
        train(rate=1e-6)

    capsys.readouterr()
    run = train(scale=0.001, steps=5)
    assert "Since the last start: the grader has changed" in "".join(capsys.readouterr())
    assert run.checkpoints() == [1, 2, 3, 4, 5]
    assert run.best().step > 3
