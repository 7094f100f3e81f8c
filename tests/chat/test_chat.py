import json
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from slicerl.chat.conversation import Chat, read_template
from slicerl.chat.messages import prefill, with_reply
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
    parts = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]
    assert chat.encode([say("user", parts)]) == chat.encode([say("user", "h\ni")])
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
        (only("message.role != 'assistant'"), [*HI, say("assistant", "a")], None, "drops the last"),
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


def test_a_tokenizer_that_marks_the_start_of_text():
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

    begun = [*HI, say("assistant", "go")]
    assert chat.render(begun) == "<|bos|>[hi] go"
    assert with_reply(begun, chat.decode(reply, continues=True))[-1]["content"] == "go hi"


@pytest.mark.parametrize("start", ["the answer is ", "", " a\n"])
@pytest.mark.parametrize("content", ["message.content", "(message.content | trim)"])
def test_a_last_assistant_message_is_continued(start, content):
    chat = make(template=tiny.TEMPLATE.replace("message.content", content))
    begun = [*HI, say("assistant", start)]
    assert chat.encode(begun) == [*HI_IDS, *ids(start)]
    assert prefill(begun) == start
    assert with_reply(begun, "5") == [*HI, say("assistant", f"{start}5")]
    assert with_reply(HI, "5") == [*HI, say("assistant", "5")]


def test_a_last_message_that_calls_a_tool_is_complete(chat):
    call = say("assistant", "x") | {"tool_calls": [{"name": "add"}]}
    assert chat.encode([*HI, call]) == [*HI_IDS, *ids("x"), END, *ids("\n"), ASSISTANT]


@pytest.mark.parametrize("stop", [[], [END]])
@pytest.mark.parametrize("added", ["", " wait"])
def test_a_reply_is_continued_from_the_ids_that_were_sampled(chat, stop, added):
    after = [*HI, say("assistant", f"ab{added}")]
    seen = chat.extend(HI_IDS, HI, [*ids("ab"), *stop], after)
    assert seen == [*HI_IDS, *ids(f"ab{added}")]
    again = with_reply(after, "ab!")
    assert chat.extend(seen, after, ids("ab"), again) == [*seen, *ids("ab!")]


@pytest.mark.parametrize("stop", [[END], [EOS]])
@pytest.mark.parametrize("parts", [["1 ab"], ["1 ", "ab"]])
def test_a_turn_follows_a_continued_one(chat, stop, parts):
    begun = [*HI, say("assistant", "1 ")]
    after = [*HI, *(say("assistant", part) for part in parts), say("user", "go")]
    seen = chat.encode(begun)
    closing = [*stop, END] if stop == [EOS] else stop
    expected = [*seen, *ids("ab"), *closing, *ids("\n"), *turn(USER, "go"), ASSISTANT]
    assert chat.extend(seen, begun, [*ids("ab"), *stop], after) == expected


def thinking(opening):
    """As reasoning models' templates do, it drops the thinking of each message."""
    template = tiny.TEMPLATE.replace("message.content", "message.content.split('</think>')[-1]")
    template += f"{{{{ {opening!r} if add_generation_prompt }}}}"
    return make(template=template, special=["<think>", "</think>"])


@pytest.mark.parametrize(
    ("opening", "opened"),
    [
        ("", ""),
        ("<think>\n", "<think>\n"),
        ("\n<think>well,", "<think>well,"),
        ("<think>\n\n</think>\n\n", ""),
    ],
)
@pytest.mark.parametrize("question", ["hi", "begin with <think>"])
def test_thinking_that_the_template_opens(opening, opened, question):
    assert thinking(opening).opened_thinking([say("user", question)]) == opened


def test_raw_text_opens_thinking_only_at_its_end():
    raw = make({"chat_template": "none"})
    assert raw.opened_thinking([say("user", "hi <think>\n")]) == "<think>\n"
    assert raw.opened_thinking([say("user", "use <think> tags")]) == ""


@pytest.mark.parametrize(
    ("start", "written", "opened"),
    [
        ("<think>\nso", "<think>\nso", ""),
        ("so</think>it is", "<think>\nso</think>it is", "<think>\n"),
        ("it is", "it is", ""),
    ],
)
def test_continued_thinking_is_opened_once_and_kept(start, written, opened):
    chat = thinking("<think>\n")
    begun = [*HI, say("assistant", start)]
    assert chat.render(begun).endswith(f"<|assistant|>{written}")
    assert chat.opened_thinking(begun) == opened


@pytest.mark.parametrize("content", ["ab", "<think>\nab"])
def test_thinking_that_was_cut_off_goes_on_with_or_without_its_opening(content):
    chat = thinking("<think>\n")
    seen = chat.encode(HI)
    assert chat.extend(seen, HI, ids("ab"), [*HI, say("assistant", content)]) == seen + ids("ab")


def test_lone_surrogates_are_replaced_wherever_they_stand():
    chat = make(template=tiny.TEMPLATE + "{{ messages[-1].name }}")
    broken = [say("user", "a\ud83d \ud83d\ude00") | {"name": "\udc00"}]
    mended = [say("user", "a\ufffd \U0001f600") | {"name": "\ufffd"}]
    assert chat.render(broken) == chat.render(mended)
    assert chat.encode(broken) == chat.encode(mended)
    answered = [*HI, say("assistant", "")]
    extended = chat.extend(HI_IDS, HI, [END], [*answered, *broken])
    assert extended == chat.encode([*answered, *mended])


def test_stop_tokens_are_named_by_their_text():
    chat = make({"stop_tokens": ["<|tool|>", "\n"]})
    assert chat.stop_ids == (EOS, END, TOOL, *ids("\n"))
    assert chat.decode([*ids("a"), TOOL]) == "a"


@pytest.mark.parametrize("token", ["<|im_end|>", "ab", "A", "", "<x>"])
def test_a_stop_token_that_the_model_cannot_sample_is_refused(token):
    with pytest.raises(InputError, match=r"(?s)not one token.*sampling\.stop"):
        make({"stop_tokens": [token]}, special=["<x>"], vocab_size=60)


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral"])
@pytest.mark.parametrize(
    "named", ["LlamaTokenizerFast", "LlamaTokenizer", "Qwen2Tokenizer", "GemmaTokenizer", None]
)
def test_the_ids_are_those_of_tokenizer_json_whichever_class_is_named(family, named):
    files = tiny.make_files(model_type=family, merges=[("1", "2")])
    stored = Tokenizer.from_str(files["tokenizer.json"].decode())
    stored.normalizer = normalizers.Replace("?", "!")
    settings = json.loads(files["tokenizer_config.json"]) | {"tokenizer_class": named}
    files["tokenizer.json"] = stored.to_str().encode()
    files["tokenizer_config.json"] = json.dumps(settings).encode()
    chat = Chat(files, ModelConfig())
    question = [say("user", "is it  12?\n")]
    encoded = chat.encode(question)
    assert encoded == stored.encode(chat.render(question), add_special_tokens=False).ids
    assert chat.decode(encoded[2:-2]) == "is it  12!\n"


def test_special_tokens_that_only_the_class_names_are_kept():
    files = tiny.make_files(special=["<s>", "</s>"])
    settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": tiny.TEMPLATE}
    chat = Chat(files | {"tokenizer_config.json": json.dumps(settings).encode()}, ModelConfig())
    assert chat.render(HI).startswith("<s><|user|>")
    assert tiny.TOKENS + 1 in chat.stop_ids


def test_a_sentencepiece_model_alone_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    files = tiny.make_files() | {"tokenizer.model": b"\n\x0e"}
    assert Chat(files, ModelConfig()).encode(HI) == HI_IDS
    del files["tokenizer.json"]
    with pytest.raises(InputError, match="pip install sentencepiece"):
        Chat(files, ModelConfig())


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
from slicerl.chat.conversation import Chat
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
