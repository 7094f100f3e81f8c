import pytest

import slicerl
from slicerl.config import settings
from slicerl.config.suggestions import COUNTERPARTS
from tests.config.loading import load


def refusal(*words):
    with pytest.raises(slicerl.InputError) as raised:
        load(*words)
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("learner.beta", "Did you mean learner.kl_coef?"),
        ("learner.epsilon", "Did you mean learner.clip_low?"),
        ("max_completion_length", "Did you mean sampling.max_new_tokens?"),
        ("max-completion-lenght", "Did you mean sampling.max_new_tokens?"),
        ("num_generations", "Did you mean sampling.group_size?"),
        ("lr", "Did you mean learner.learning_rate?"),
        ("learner.algo", "Did you mean learner.algorithm?"),
        ("sampling.n", "Did you mean sampling.group_size?"),
        ("eval.n", "Did you mean eval.samples?"),
        ("sampling.top_p", "Remove it. Training samples from the whole distribution"),
        ("actor.optim.betas", "Did you mean learner.beta1 or learner.beta2?"),
        ("learner.kl", "Did you mean learner.kl_coef?"),
        ("critic.optim.lr", "There is no value model"),
        ("sampling.temprature", "Did you mean sampling.temperature?"),
        ("temperature", "Did you mean sampling.temperature or eval.temperature?"),
        ("env.sampling.group_size", "sampling belongs at the top level"),
    ],
)
def test_a_name_from_elsewhere_gets_ours(name, said):
    assert said in refusal(None, f"--{name}", "1")


@pytest.mark.parametrize(
    "name",
    ["quiet", "learner.momentum", "env.path", "per_device_eval_batch_size", "x" * 100_000],
    ids=len,
)
def test_there_is_no_guess_when_nothing_is_close(name):
    assert "Did you mean" not in refusal(None, f"--{name}", "1")


def test_every_name_of_the_table_leads_to_its_own_row():
    for row in COUNTERPARTS:
        assert row.ours is None or row.ours in settings.SETTINGS
        prefixed = [f"actor_rollout_ref.{name}" for name in row.verl.split()]
        for name in row.names + prefixed:
            said = f"mean {row.ours}?" if row.ours else row.note.replace("`", "")
            assert said in refusal(None, f"--{name}", "1"), name


def test_in_python_too():
    with pytest.raises(TypeError, match=r"no setting beta\. Did you mean learner\.kl_coef\?"):
        slicerl.LearnerConfig(beta=0.04)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("env:\n  sampling:\n    group_size: 4", "`sampling:` stands inside `env:`"),
        ("env:\n  eval:\n    every: 4", "`eval:` stands inside `env:`"),
        ("sampler:\n  group_size: 4", "sampling"),
        ("actor_rollout_ref:\n  rollout:\n    n: 4", "Did you mean sampling.group_size?"),
    ],
)
def test_a_block_in_the_wrong_place(tmp_path, text, said):
    (tmp_path / "a.yaml").write_text(text)
    assert said in refusal(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["learner.learning_rate=1e-5"], "--learner.learning_rate 1e-5"),
        (["a.yaml", "+env.system_prompt=Be brief"], "--env.system_prompt 'Be brief'"),
        (["-steps", "3"], "--steps VALUE"),
        (["data.train_files=a/b.parquet"], "Did you mean env.train?"),
    ],
)
def test_a_setting_without_its_dashes(words, said):
    assert said in refusal(None, *words)


def test_rows_come_as_a_path_a_list_or_sets_by_name(tmp_path):
    (tmp_path / "a.yaml").write_text("env: {train: [a, 007], eval: {samples: a, '2024': [b, c]}}")
    flags = ["--env.train", "[a, 007]", "--env.eval", "{samples: a, 2024: [b, c]}"]
    for config in load(tmp_path / "a.yaml"), load(None, *flags):
        assert config.env.train == ["a", "007"]
        assert config.env.eval == {"samples": "a", "2024": ["b", "c"]}
    assert load(None, "--env.eval", "[ab].jsonl").env.eval == "[ab].jsonl"
    assert "letters, digits" in refusal(None, "--env.eval", "{a/b: c}")
    assert "Give each name a path" in refusal(None, "--env.eval", "{a: }")
