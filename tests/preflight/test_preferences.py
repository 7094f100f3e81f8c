"""What `check` and `plan` make of preference pairs and of reward models."""

import csv
import json

import pytest

import slicerl
from slicerl.preflight.check import check
from slicerl.preflight.summary import as_json, describe
from tests import runs
from tests.reference import preferences


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


ASK, YES, NO = say("user", "why?"), say("assistant", "so."), say("assistant", "no")
PROMPT = "<|bos|><|user|>why?<|end|>\n<|assistant|>"


@pytest.fixture
def checked(model, tmp_path):
    def run(*rows, **changes):
        path = tmp_path / "pairs.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        given = {"model.name": model, "learner.algorithm": "dpo", "env.train": str(path)}
        given |= {"run_dir": str(tmp_path / "run"), "sampling.max_episode_tokens": 100}
        return check(given | {name.replace("__", "."): value for name, value in changes.items()})

    return run


def errors_of(found):
    return "\n".join(map(str, found.errors))


def sides(found):
    """The first pair's sequences, each as its whole text and the text that is trained on."""
    assert not errors_of(found)
    decode = found.chat.tokenizer.decode
    examples = found.problems["train"][0].examples
    return [(decode(tokens), decode(tokens[trained])) for tokens, trained in examples]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "why?", "chosen": "so.", "rejected": "no"},
        {"question": "why?", "Chosen": "so.<|eos|>", "Rejected": "no", "margin": 2},
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"prompt": [ASK], "chosen": "so.", "rejected": NO},
        {"prompt": "why?", "chosen": [YES], "rejected": json.dumps([NO])},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "why? ", "chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": [ASK], "chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"chosen": "why? so.", "rejected": "why? no"},
    ],
)
def test_every_shape_gives_the_same_tokens(checked, row):
    found = checked(row)
    is_one_text = row["chosen" if "chosen" in row else "Chosen"] == "why? so."
    replies = [" " * is_one_text + f"{text}<|end|>" for text in ("so.", "no")]
    assert sides(found) == [(PROMPT + reply, reply) for reply in replies]
    assert any("model.chat_template to none" in one for one in found.warnings) == is_one_text
    assert [as_json(found)[key] for key in ("prompt", "rejected")] == [PROMPT + r for r in replies]
    assert f"<|assistant|>{replies[1]}" in describe(found).partition("Its rejected side")[2]


def test_a_prompt_may_hold_just_what_comes_before_the_question(checked):
    row = {"prompt": [say("system", "a")], "chosen": [ASK, YES], "rejected": [ASK, NO]}
    assert sides(checked(row))[1][0] == "<|bos|><|system|>a<|end|>\n" + PROMPT[7:] + "no<|end|>"


def test_raw_texts_part_at_a_word(checked):
    row = {"chosen": "the sky is grey.", "rejected": "the sky is green."}
    found = checked(row, model__chat_template="none")
    assert sides(found) == [
        (f"<|bos|>the sky is {word}.<|eos|>", f" {word}.<|eos|>") for word in ("grey", "green")
    ]
    assert not found.warnings


def test_columns_and_turns_reach_both_sides_and_only_later_replies_are_trained(checked):
    again, result = say("user", "more"), say("tool", "42")
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    row = {
        "chosen": [ASK, YES, again, NO, result, YES],
        "rejected": [ASK, YES, again, say("assistant", "")],
    }
    chosen, rejected = sides(checked(row | {"system": "be kind", "tools": tools}))
    start = "<|bos|><|tool|>add<|end|>\n<|system|>be kind<|end|>\n<|user|>why?"
    assert chosen[0].startswith(start) and rejected[0].startswith(start) and "42" in chosen[0]
    assert (chosen[1], rejected[1]) == ("no<|end|>so.<|end|>", "<|end|>")


def test_a_csv_and_a_scripts_table_with_other_names(checked, model, tmp_path):
    with open(tmp_path / "pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows([("ask", "chosen", "rejected"), ("why?", "so.", "no")])
    expected = sides(checked({"prompt": "why?", "chosen": "so.", "rejected": "no"}))
    given = {"env__train": str(tmp_path / "pairs.csv")}
    assert sides(checked(**given, env__prompt_field="ask")) == expected
    assert sides(checked(**given, env__prompt_template="{ask}")) == expected
    table = slicerl.Dataset(train={"chosen": [[ASK, YES]], "rejected": [[ASK, NO]]})
    given = {"model.name": model, "learner.algorithm": "dpo", "sampling.max_episode_tokens": 100}
    assert sides(check(given | {"run_dir": str(tmp_path / "run")}, table)) == expected


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "a", "chosen": "b"}, "there is no field 'rejected'"),
        ({"prompt": "a", "chosen": "b", "rejected": None}, "the field 'rejected' is None"),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, "are the same to the model"),
        ({"prompt": "a", "chosen": "", "rejected": "b"}, "The chosen side: A reply of the"),
        ({"prompt": "a", "chosen": "b", "rejected": "c" * 99}, "longer than 100 tokens"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "images": ["x.png"]}, "holds images"),
        ({"instruction": "a", "chosen": "b", "rejected": "c"}, "name its field in env.prompt_f"),
        ({"prompt": "a", "chosen": [ASK, YES], "rejected": [ASK, NO]}, "the prompt is not in"),
        (
            {"prompt": [say("system", "a"), ASK], "chosen": [ASK, YES], "rejected": [ASK, NO]},
            "the prompt is not in",
        ),
        ({"chosen": [ASK, YES], "rejected": [say("user", "a"), NO]}, "with the same prompt"),
        ({"prompt": [ASK, YES], "chosen": [YES], "rejected": [NO]}, "set env.prefill to true"),
        (
            {"prompt": [ASK], "chosen": [YES], "rejected": [NO | {"reasoning_content": "hm"}]},
            "The rejected side: The chat template drops the thinking",
        ),
    ],
)
def test_a_bad_pair_is_refused_by_name_or_dropped(checked, row, expected):
    good = {"prompt": "why?", "chosen": "so.", "rejected": "no"}
    refusal = errors_of(checked(good, row))
    assert expected in refusal and "pairs.jsonl, line 2" in refusal
    dropped = checked(good, row, env__bad_rows="drop")
    assert not dropped.errors and len(dropped.problems["train"]) == 1


def test_settings_without_an_effect_are_refused(checked):
    row = {"prompt": "why?", "chosen": "so.", "rejected": "no"}
    assert "DPO's beta is learner.dpo_beta" in errors_of(checked(row, learner__kl_coef=0.1))
    other = checked(row, learner__algorithm="sft", learner__dpo_beta=0.3)
    assert "learner.dpo_beta would have no effect" in errors_of(other)
    assert "no preference pair" in errors_of(checked(env__train=None, env__type="arithmetic"))


@pytest.mark.slow
def test_plan_needs_no_sampler_and_counts_both_sides_and_the_reference(model, capsys):
    def planned(algorithm):
        flags = ["--model.name", model, "--learner.algorithm", algorithm, "--reply-tokens", 32]
        flags += ["--sampling.max_prompt_tokens", 64, "--sampling.prompts_per_step", 4096]
        flags += ["--cluster.learner_slice", "v6e-1", "--json"]
        return json.loads(runs.command(capsys, "plan", *flags))["step_seconds"]

    assert 1.5 < planned("dpo") / planned("sft") < 10 / 3


@pytest.mark.parametrize(
    ("change", "settings", "expected"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, {}, "Use a ...ForSequenceClassification model"),
        ({"id2label": {0: "a", 1: "b"}}, {}, "2 labels, and a reward is one number"),
        ({"model_type": "deberta-v2"}, {}, "The reward model: config.json has model_type"),
        ({"max_position_embeddings": 16}, {}, "The reward model: A sequence can reach 40 tokens"),
        ({"template": "{{ messages[-1].content }}"}, {}, "cannot read"),
        ({}, {"env.reward_model": "/nowhere"}, "Set env.reward_model to a Hub id"),
        ({}, {"env.reward_model": None, "env.reward_model_weight": 2}, "would have no effect"),
        ({}, {"teacher.slice": "v6e-1"}, "but the learner runs on this host"),
        ({}, {"learner.algorithm": "distill"}, "env.reward_model would have no effect"),
        ({}, {"learner.algorithm": "sft", "env.eval": None}, "no evaluation samples replies"),
    ],
)
def test_a_wrong_reward_model_is_refused(model, tmp_path, change, settings, expected):
    scorer = preferences.make_reward_model(tmp_path / "scorer", **change)
    given = runs.values(model, tmp_path, env__reward_model=scorer)
    assert expected in errors_of(check(given | settings))


def test_a_reward_model_joins_a_named_grader_and_is_no_policy(model, tmp_path):
    scorer = preferences.make_reward_model(tmp_path / "scorer", template=None)
    given = runs.values(model, tmp_path, env__reward_model=scorer, env__grader="math_answer")
    found = check(given)
    assert not found.errors and "Its score is added to the task's reward" in describe(found)
    assert found.warnings == ["The reward model has no chat template, so it scores raw text."]
    assert "Use a model that generates text" in errors_of(check(given | {"model.name": scorer}))
