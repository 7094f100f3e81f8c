import json
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from slicerl.chat import Chat, read_template
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.weights.source import resolve
from tests import tiny
from tests.tiny import ASSISTANT, BOS, END, EOS, SYSTEM, TOOL, USER, ids

NO_BOS = tiny.TEMPLATE.replace("{{ bos_token }}", "")
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
]


def make(settings=None, **options):
    return Chat(tiny.make_files(**options), ModelConfig(name="tiny", **settings or {}))


def say(role, content):
    return {"role": role, "content": content}


def turn(marker, text):
    return [marker, *ids(text), END, *ids("\n")]


def only(condition):
    return tiny.TEMPLATE.replace("in messages", f"in messages if {condition}")


HI = [say("user", "hi")]
HI_IDS = [BOS, *turn(USER, "hi"), ASSISTANT]


@pytest.fixture(scope="module")
def chat():
    return make(merges=[("a", "b")], special=["<think>"])


def test_a_prompt_is_the_templates_text(chat):
    assert chat.render(HI) == "<|bos|><|user|>hi<|end|>\n<|assistant|>"
    assert chat.encode([say("system", "s"), *HI]) == [BOS, *turn(SYSTEM, "s"), *HI_IDS[1:]]
    assert chat.encode(HI, TOOLS) == [BOS, *turn(TOOL, "add"), *HI_IDS[1:]]
    assert (
        chat.encode([say("user", [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}])])
        == HI_IDS
    )
    many = chat.encode_many([[say("user", str(number))] for number in range(1100)])
    assert many == [[BOS, *turn(USER, str(number)), ASSISTANT] for number in range(1100)]


@pytest.mark.parametrize(
    ("adds_bos", "template", "bos"),
    [
        (True, tiny.TEMPLATE, [BOS]),
        (True, NO_BOS, [BOS]),
        (True, " {{ bos_token }}\n" + tiny.TEMPLATE, [BOS]),
        (False, tiny.TEMPLATE, [BOS]),
        (False, NO_BOS, []),
    ],
)
def test_one_bos_or_none(adds_bos, template, bos):
    assert make(adds_bos=adds_bos, template=template).encode(HI) == bos + HI_IDS[1:]
    assert make({"chat_template": "none"}, adds_bos=adds_bos, template=template).encode(
        HI
    ) == bos + ids("hi")


def test_stop_ids_come_from_all_three_places(chat):
    assert chat.stop_ids == (1, 6)
    assert make(eos_token_id=[7]).stop_ids == (1, 6, 7)


def test_padding_rows_are_not_tokens_and_tokens_need_a_row():
    assert make().vocab_size == 60
    cramped = make(special=["<x>"], vocab_size=60)
    assert cramped.vocab_size == 60
    with pytest.raises(InputError, match="'<x>', for which the model has no embedding"):
        cramped.encode([say("user", "<x>")])


def test_decode_drops_only_the_final_stop(chat):
    think = chat.tokenize(["<think>"])[0]
    assert chat.decode([*think, *ids("a , b"), END]) == "<think>a , b"
    assert chat.decode([9, 6]) == chat.decode([9]) == "1"
    assert chat.decode([]) == ""


@pytest.mark.parametrize(
    "template",
    [
        only("message.role != 'system'"),
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
        + tiny.TEMPLATE,
    ],
)
def test_a_system_message_never_vanishes(template):
    chat = make(template=template)
    # The same words in both, so that finding them in the text proves nothing.
    assert chat.encode([say("system", "hi"), *HI]) == [BOS, *turn(USER, "hi\n\nhi"), ASSISTANT]
    assert chat.encode([say("system", "hi")]) == HI_IDS


def test_a_late_system_message_is_folded_where_it_stands():
    chat = make(template=only("message.role != 'system' or message == messages[0]"))
    messages = [
        say("system", "s"),
        *HI,
        say("assistant", "x"),
        say("system", "t"),
        say("user", "u"),
    ]
    expected = [*turn(SYSTEM, "s"), *turn(USER, "hi"), *turn(ASSISTANT, "x"), *turn(USER, "t\n\nu")]
    assert chat.encode(messages) == [BOS, *expected, ASSISTANT]


@pytest.mark.parametrize(
    ("template", "messages", "tools", "named"),
    [
        (None, HI, None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", HI, None, "roles must alternate"),
        ("\n{% for %}", HI, None, "line 2"),
        ("{{ messages[0].content }}", HI, TOOLS, "tools"),
        (only("message.role != 'tool'"), [*HI, say("tool", "3")], None, "drops the last message"),
        (tiny.TEMPLATE, [], None, "not a conversation"),
        (tiny.TEMPLATE, [say("user", [{"type": "image"}])], None, "not text"),
        (tiny.TEMPLATE, [say("user", "\ud800")], None, "Unicode"),
    ],
)
def test_bad_templates_and_messages(template, messages, tools, named):
    with pytest.raises(InputError, match=named):
        make(template=template).encode(messages, tools)


def test_a_template_file_with_arguments_and_a_fixed_date(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text(
        "{{ strftime_now('%Y') }} {{ mood }} {{ messages[0].content }}", encoding="utf-8-sig"
    )
    config = ModelConfig(chat_template=str(path), template_args={"mood": "calm"})
    text = read_template(config)
    path.unlink()
    assert Chat(tiny.make_files(), config, text).render(HI) == "<|bos|>2025 calm hi"
    dated = ModelConfig(template_args={"strftime_now": "2031-05-06"})
    assert Chat(tiny.make_files(), dated, text).render(HI) == "<|bos|>2031  hi"
    assert read_template(ModelConfig()) is read_template(ModelConfig(chat_template="none")) is None
    with pytest.raises(InputError, match=r"template\.jinja"):
        read_template(config)


@pytest.mark.parametrize(("stop", "joint"), [([END], []), ([], [END]), ([EOS], [END])])
def test_extend_keeps_the_sampled_ids(chat, stop, joint):
    reply = [*ids("ab"), *stop]
    assert len(chat.tokenize(["ab"])[0]) == 1
    after = [*HI, say("assistant", chat.decode(reply)), say("user", "go")]
    seen = chat.extend(HI_IDS, HI, reply, after)
    assert seen == [*HI_IDS, *reply, *joint, *ids("\n"), *turn(USER, "go"), ASSISTANT]
    third = chat.extend(seen, after, [END], [*after, say("assistant", ""), say("tool", "3")])
    assert third == [*seen, END, *ids("\n"), *turn(TOOL, "3"), ASSISTANT]


@pytest.mark.parametrize(
    ("template", "question", "answer"),
    [
        (only("message.role != 'assistant'"), "hi", "ab "),
        (tiny.TEMPLATE.replace("message.content", "(message.content | trim)"), "hi", "ab "),
        (tiny.TEMPLATE, "edited", "ab "),
        (tiny.TEMPLATE, "hi", "ab and more"),
    ],
)
def test_rewritten_history_is_encoded_afresh(template, question, answer):
    chat = make(template=template, merges=[("a", "b")])
    after = [say("user", question), say("assistant", answer), say("user", "go")]
    assert chat.extend(HI_IDS, HI, [*ids("ab "), END], after) == chat.encode(after)


def test_extend_with_a_tokenizer_that_marks_the_start_of_text():
    tokens = [*tiny.SPECIAL, *"▁higo[]", "hi"]
    tokenizer = Tokenizer(
        models.BPE({token: i for i, token in enumerate(tokens)}, [("h", "i")], unk_token="<unk>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens(tiny.SPECIAL)
    template = (
        "{{ bos_token }}{% for m in messages %}"
        "{{ '[' + m.content + ']' if m.role == 'user' else ' ' + m.content + eos_token }}"
        "{% endfor %}"
    )
    chat = Chat(
        tiny.make_files(template=template) | {"tokenizer.json": tokenizer.to_str().encode()},
        ModelConfig(),
    )
    seen, reply = chat.encode(HI), [*map(tokens.index, "▁hi"), EOS]
    after = [*HI, say("assistant", chat.decode(reply)), say("user", "go")]
    assert chat.extend(seen, HI, reply, after) == [*seen, *reply, *map(tokens.index, "[go]")]


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    trap = tmp_path / "ran"
    files = tiny.make_files(auto_map={"AutoConfig": "own.Config"})
    files["own.py"] = (
        f"open({str(trap)!r}, 'w').close()\n"
        "from transformers import PreTrainedTokenizerFast\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    ).encode()
    settings = json.loads(files["tokenizer_config.json"]) | {
        "auto_map": {"AutoTokenizer": [None, "own.Own"]}
    }
    files["tokenizer_config.json"] = json.dumps(settings).encode()
    assert Chat(files, ModelConfig()).encode(HI) == HI_IDS
    files["tokenizer_config.json"] = json.dumps(settings | {"tokenizer_class": "Own"}).encode()
    with pytest.raises(InputError, match="trust_remote_code"):
        Chat(files, ModelConfig())
    assert not trap.exists()
    assert Chat(files, ModelConfig(trust_remote_code=True)).encode(HI) == HI_IDS
    assert trap.exists()


def test_a_missing_or_damaged_tokenizer():
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        Chat({"config.json": tiny.make_files()["config.json"]}, ModelConfig())
    with pytest.raises(InputError, match="does not load"):
        Chat(tiny.make_files() | {"tokenizer.json": b"{}"}, ModelConfig())


def test_a_fresh_process_prints_nothing_and_imports_no_jax(tmp_path):
    script = f"""
import sys
from slicerl.chat import Chat
from slicerl.config import ModelConfig
from slicerl.weights.source import resolve
from slicerl.preflight.template import check_template
assert "transformers" not in sys.modules
config = ModelConfig(name={tiny.make_model(tmp_path, "yarn")!r})
chat = Chat(resolve(config).files, config)
assert chat.encode({HI}) == {HI_IDS} and check_template(chat, [{HI}]) == ([], [])
assert not {{"jax", "levanter", "ray"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.slow
def test_smollm2_agrees_with_transformers():
    from transformers import AutoTokenizer

    source = resolve(ModelConfig())
    chat = Chat(source.files, ModelConfig())
    theirs = AutoTokenizer.from_pretrained(Path(source.weight_files()[0]).parent)
    after = [*HI, say("assistant", "Hello, é!"), say("user", "2 + 2?")]
    expected = [
        theirs.apply_chat_template(each, add_generation_prompt=True)["input_ids"]
        for each in (HI, after)
    ]
    assert chat.encode_many([HI, after]) == expected
    assert chat.extend(expected[0], HI, [*theirs.encode("Hello, é!"), 2], after) == expected[1]
    assert (chat.stop_ids, chat.vocab_size, chat.bos_id, chat.supports_tools) == (
        (2,),
        49152,
        None,
        False,
    )
    assert Chat(source.files, ModelConfig(chat_template="none")).encode(HI) == theirs.encode("hi")
