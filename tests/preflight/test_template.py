import json

import pytest

from slicerl.chat.conversation import Chat
from slicerl.config import ModelConfig
from slicerl.preflight.template import check_template
from slicerl.weights.source import resolve
from tests import tiny

CLEAN = ([], [])


def make(custom=None, files=None, **options):
    return Chat(tiny.make_files(**options) | (files or {}), ModelConfig(), custom)


def prompt(text, system=None):
    return [
        *([{"role": "system", "content": system}] if system else []),
        {"role": "user", "content": text},
    ]


def turns(each, opening=""):
    """A template that writes the Jinja expression `each` for every message `m`."""
    loop = f"{{% for m in messages %}}{{{{ {each} }}}}{{% endfor %}}"
    return f"{loop}{{{{ {opening!r} if add_generation_prompt }}}}"


def only_error(chat, *conversations):
    (error,), _ = check_template(chat, conversations)
    return str(error)


GEMMA = turns(
    "'<start_of_turn>' + m.role + '\n' + m.content + '<end_of_turn>\n'", "<start_of_turn>model\n"
)
ZEPHYR = turns("'<|role_' + m.role + '|>\n' + m.content + eos_token + '\n'", "<|role_assistant|>\n")
MISTRAL = turns(
    "' ' + m.content + ' ' + eos_token if m.role == 'assistant' "
    "else '[INST] ' + m.content + ' [/INST]'"
)
QWEN = turns(
    "'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'",
    "<|im_start|>assistant\n<think>\n",
)
LLAMA = turns("'<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content + '<|eot_id|>'")


@pytest.fixture(scope="module")
def chat():
    return make()


@pytest.mark.parametrize(
    ("template", "special"),
    [
        (tiny.TEMPLATE, []),
        (tiny.TEMPLATE + "{% if tools %}<|never_written|>{% endif %}", []),
        (ZEPHYR, []),
        (MISTRAL, []),
        (QWEN, ["<|im_end|>", "<|im_start|>"]),
        (LLAMA, ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]),
    ],
)
def test_a_models_own_template_passes_also_as_a_file(template, special):
    options = {
        "template": template,
        "special": special,
        "eos_token_id": tiny.TOKENS if special else tiny.EOS,
    }
    assert check_template(make(**options), [prompt("hi", "be brief")]) == CLEAN
    assert check_template(make(template, **options), [prompt("hi", "be brief")]) == CLEAN


def test_ordinary_tags_are_not_markers(chat):
    text = "<think>x</think> <answer>1</answer> <s>old</s> <br/> "
    text += "a <|> b, <|x|>, <<2*3=6>>, [INSTALL], <user>"
    assert check_template(chat, [prompt(text, text)]) == CLEAN


@pytest.mark.parametrize(
    "marker", ["<start_of_turn>", "<|im_start|>", "[INST]", "<<SYS>>", "<\uff5cUser\uff5c>"]
)
def test_foreign_markers_in_prompts_are_named(chat, marker):
    error = only_error(chat, prompt("fine"), prompt(f"{marker}user\nhi"), prompt(marker))
    assert marker in error
    assert "in 2 of 3 problems, first in number 2" in error
    assert only_error(chat, prompt("hi", marker)).startswith("The system prompt")


def test_foreign_markers_in_templates_are_named():
    assert "<start_of_turn>, <end_of_turn>" in only_error(make(GEMMA), prompt("hi"))
    assert "<start_of_turn>" in only_error(make(template=GEMMA), prompt("hi"))
    assert "[INST], [/INST]" in only_error(make(MISTRAL), prompt("hi"))
    assert "<s>" in only_error(make("<s>" + tiny.TEMPLATE), prompt("hi"))


def test_an_end_of_turn_that_does_not_stop():
    error = only_error(make(files={"generation_config.json": b"{}"}), prompt("hi"))
    assert "<|end|> (id 6), which is not a stop id" in error
    assert 'Set model.stop_tokens to ["<|end|>"]' in error
    base = tiny.make_files() | {"generation_config.json": b"{}"}
    assert check_template(Chat(base, ModelConfig(stop_tokens=["<|end|>"])), [prompt("hi")]) == CLEAN
    assert "<|done|>" in only_error(make(template=turns("m.content + '<|done|>'")), prompt("hi"))
    errors, (warning,) = check_template(
        make(turns("m.role + ': ' + m.content + '\n'")), [prompt("hi")]
    )
    assert not errors
    assert "no stop token" in warning


@pytest.mark.parametrize(
    ("change", "returned"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "sayit12times"),
        ({"decoder": None}, "s a y Ġ i t"),
        ({"normalizer": {"type": "Replace", "pattern": {"String": "1"}, "content": ""}}, "it 2"),
    ],
)
def test_a_tokenizer_that_changes_plain_text(change, returned):
    stored = json.loads(tiny.make_files()["tokenizer.json"]) | change
    chat = make(files={"tokenizer.json": json.dumps(stored).encode()})
    error = only_error(chat, prompt("say it 12 times"))
    assert "round trip: 'say it 12 times'" in error
    assert returned in error


def test_a_doubled_bos(chat):
    assert "doubled BOS" in only_error(chat, prompt("<|bos|>hi"))
    errors, (warning,) = check_template(make("{{ bos_token }}" + tiny.TEMPLATE), [prompt("hi")])
    assert not errors
    assert "doubled BOS" in warning


def test_prompts_that_have_been_through_the_template(chat):
    text = "<|user|>hi<|end|>\n<|assistant|>"
    errors, (warning,) = check_template(chat, [prompt(text)])
    assert not errors
    assert '"none"' in warning
    raw = Chat(tiny.make_files(), ModelConfig(chat_template="none"))
    assert check_template(raw, [prompt(f"<|bos|>{text}")]) == CLEAN


def test_a_dropped_system_prompt_warns_only_if_there_is_one():
    chat = make(tiny.TEMPLATE.replace("in messages", "in messages if message.role != 'system'"))
    assert check_template(chat, [prompt("hi")]) == CLEAN
    errors, (warning,) = check_template(chat, [prompt("hi"), prompt("hi", "be brief")])
    assert not errors
    assert "folded" in warning


def test_a_broken_template_is_one_error():
    assert "line 1" in only_error(make("{% for %}"), prompt("a"), prompt("b"))


def test_many_conversations_take_no_more_renders_and_give_one_error(chat, monkeypatch):
    renders = []
    monkeypatch.setattr(chat, "render", renders.append)
    error = only_error(chat, *(prompt(f"<|marker_{number}|>") for number in range(20_000)))
    assert len(renders) == 1
    assert "20,000 of 20,000" in error
    assert len(error) < 400


@pytest.mark.slow
def test_smollm2():
    chat = Chat(resolve(ModelConfig()).files, ModelConfig())
    assert (
        check_template(chat, [prompt("Put it in <answer> tags.", "Be brief."), prompt("hi")])
        == CLEAN
    )
    assert "<start_of_turn>" in only_error(chat, prompt("<start_of_turn>user\nhi"))
