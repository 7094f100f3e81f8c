"""Which ids of a conversation are learned, and in what context."""

import pytest

from slicerl import InputError, ModelConfig
from slicerl.chat.conversation import Chat
from slicerl.chat.demonstration import DemonstrationEncoder
from tests import tiny

EACH = "{{ bos_token }}{% for message in messages %}{% set text = message.content %}"
WRITTEN = (
    "{{ '<|' + message.role + '|>' + text }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.name }}(){% endfor %}"
    "{{ '<|end|>\\n' }}{% endfor %}{% if add_generation_prompt %}<|assistant|>"
)
KEEPS = EACH + WRITTEN + "{% endif %}"
# It drops thinking before the last question, and gives a last reply with none an empty block.
DROPS_EARLIER = (
    EACH + "{% if 'user' in messages[loop.index:] | map(attribute='role') %}"
    "{% set text = text.split('</think>')[-1] %}"
    "{% elif loop.last and message.role == 'assistant' and '</think>' not in text %}"
    "{% set text = '<think></think>' + text %}{% endif %}" + WRITTEN + "{% endif %}"
)
OPENS_AND_DROPS = (
    EACH + "{% set text = text.split('</think>')[-1] %}" + WRITTEN + "<think>{% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def chat_with(template, **settings):
    special = ("<think>", "</think>")
    files = tiny.make_files(template=template, special=special, merges=[("a", "b")])
    return Chat(files, ModelConfig(**settings))


def marked(chat, example):
    """The text, with what is learned in brackets."""
    text = ""
    for token, is_learned in zip(*example, strict=True):
        spelt = chat.tokenizer.decode([token])
        text += f"[{spelt}]" if is_learned else spelt
    return text.replace("][", "").removeprefix("<|bos|>")


def learned(chat, messages):
    return [
        marked(chat, one) for one in DemonstrationEncoder(chat).encode_conversation(messages, None)
    ]


@pytest.mark.parametrize("template", [KEEPS, DROPS_EARLIER])
@pytest.mark.parametrize("thought", ["<think>hm</think>", ""])
def test_thinking_a_call_and_two_results_have_the_templates_ids(template, thought):
    chat = chat_with(template)
    call = assistant(thought, tool_calls=[{"function": {"name": "add", "arguments": {}}}])
    results = [{"role": "tool", "content": "1"}, {"role": "tool", "content": "2"}]
    messages = [user("ab?"), call, *results, assistant("<think>so</think>3"), user("thanks")]
    (example,) = DemonstrationEncoder(chat).encode_conversation(messages, None)
    assert marked(chat, example) == (
        f"<|user|>ab?<|end|>\n<|assistant|>[{thought}add()<|end|>]\n"
        "<|tool|>1<|end|>\n<|tool|>2<|end|>\n<|assistant|>[<think>so</think>3<|end|>]"
    )
    whole = chat.tokenizer.apply_chat_template(messages[:-1])["input_ids"]
    assert example.tokens.tolist() == whole[:-1]


def test_where_earlier_thinking_is_dropped_each_turn_has_the_context_of_sampling():
    chat = chat_with(DROPS_EARLIER)
    messages = [
        user("a"),
        assistant("<think>x</think>1"),
        user("c"),
        assistant("<think>y</think>2"),
    ]
    assert learned(chat, messages) == [
        "<|user|>a<|end|>\n<|assistant|>[<think>x</think>1<|end|>]",
        "<|user|>a<|end|>\n<|assistant|>1<|end|>\n<|user|>c<|end|>\n"
        "<|assistant|>[<think>y</think>2<|end|>]",
    ]
    second = DemonstrationEncoder(chat).encode_conversation(messages, None)[1]
    assert second.tokens[~second.trained].tolist() == chat.encode(messages[:3])


@pytest.mark.parametrize(
    ("reply", "wanted"), [("<think>x</think>1", "x</think>1"), ("1", "</think>\n\n1")]
)
def test_thinking_is_learned_though_the_template_opens_it_and_never_keeps_it(reply, wanted):
    found = learned(chat_with(OPENS_AND_DROPS), [user("a"), assistant(reply)])
    assert found == [f"<|user|>a<|end|>\n<|assistant|><think>[{wanted}<|end|>]"]


def test_a_reply_never_shares_a_token_with_its_prompt():
    raw = chat_with(KEEPS, chat_template="none")
    example = DemonstrationEncoder(raw).encode_reply([user("a")], assistant("b"), None)
    assert marked(raw, example) == "a[b<|eos|>]"
    chat = chat_with(KEEPS)
    prompt = [user("q"), assistant("old"), user("r"), assistant("a")]
    example = DemonstrationEncoder(chat).encode_reply(prompt, assistant("b"), None)
    assert marked(chat, example).endswith("old<|end|>\n<|user|>r<|end|>\n<|assistant|>a[b<|end|>]")


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([assistant("hi"), user("a")], "no reply of the assistant"),
        ([user("a"), assistant("b"), assistant("c")], "two messages in a row"),
        ([user("a"), assistant("b<|end|>c")], "sampling would stop"),
    ],
)
def test_what_no_model_could_have_written_is_refused(messages, words):
    with pytest.raises(InputError, match=words):
        learned(chat_with(KEEPS), messages)
