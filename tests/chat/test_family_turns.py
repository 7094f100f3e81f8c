"""What each family's template makes of a round of tool use, in a prompt and in fine-tuning."""

import functools

import pytest

from slicerl import InputError
from slicerl.chat.demonstration import DemonstrationEncoder
from slicerl.chat.messages import after_thinking, is_still_thinking
from slicerl.chat.tool_calls import ToolCall, read_reply
from slicerl.preflight.template import check_template
from tests import engines
from tests.chat import families
from tests.chat.families import FAMILIES, TOOLS, Family

ADD = ToolCall("add", {"a": 1, "b": 2})
QUESTION = {"role": "user", "content": "1 + 2?"}
CALL = {"role": "assistant", "content": "", "tool_calls": [ADD.in_message("abcdefghi")]}
RESULT = {"role": "tool", "content": "RESULT"}
ANSWER = {"role": "assistant", "content": "3"}
THINKS = {"chat_template_kwargs": {"enable_thinking": True}}
OTHERS = {
    "r1": Family("deepseekv3", FAMILIES["deepseek"].end, ""),
    "mixtral": Family("mistral", "</s>", ""),
}
NAMES = ["deepseek", "deepseek3.1", "kimi", "glm4.5", "glm4.7", "minimax", "gemma4"]
NAMES += ["gemma4_first", "nemotron2", "nemotron3", "r1"]


@pytest.fixture(scope="module")
def chat_of(tmp_path_factory):
    @functools.cache
    def make(name):
        family = (FAMILIES | OTHERS)[name]
        return engines.make_job(families.make_model(tmp_path_factory.mktemp("m"), family)).chat()

    return make


def learned(chat, messages, tools=TOOLS):
    """Each learned reply as a sampled one would be read, and its stop token."""
    replies = []
    for example in DemonstrationEncoder(chat).encode_conversation(messages, tools):
        ids = []
        for token in example.tokens[example.trained].tolist():
            ids.append(token)
            if token in chat.stop_ids:
                text = chat.opened_thinking(messages[: 2 * len(replies) + 1], tools)
                said = read_reply(text + chat.decode(ids), tools, chat.call_format.syntax)
                stop = chat.tokenizer.decode([token])
                replies.append((said.thinking or "", said.content.strip(), said.calls, stop))
                ids = []
    return replies


@pytest.mark.parametrize(
    ("name", "thinks"),
    [*((name, False) for name in NAMES), *((name, True) for name in NAMES if name != "deepseek")],
)
def test_a_row_with_a_call_is_learned_as_it_would_be_sampled(chat_of, name, thinks):
    family = (FAMILIES | OTHERS)[name]
    first, second = ("hm", "so") if thinks else ("", "")
    text = "" if name == "gemma4_first" else "Wait."
    call = CALL | {"reasoning_content": first, "content": text}
    row = [
        QUESTION | (THINKS if thinks else {}),
        call,
        RESULT,
        ANSWER | {"reasoning_content": second},
    ]
    assert learned(chat_of(name), row) == [
        (first, text, (ADD,), family.end_of_call or family.end),
        (second, "3", (), family.end),
    ]


@pytest.mark.parametrize("name", ["glm4.5", "glm4.7"])
def test_glm_s_turns_end_with_the_next_role_in_one_sequence(chat_of, name):
    chat = chat_of(name)
    row = [
        QUESTION,
        CALL | {"reasoning_content": "hm"},
        RESULT,
        ANSWER | {"reasoning_content": "so"},
    ]
    (example,) = DemonstrationEncoder(chat).encode_conversation(row, TOOLS)
    whole = chat.render(row, TOOLS, open_reply=False)
    assert chat.tokenizer.decode(example.tokens) == whole + "<|user|>"


def test_thinking_is_refused_where_the_prompt_has_closed_it(chat_of):
    with pytest.raises(InputError, match="drops the thinking"):
        learned(chat_of("gemma4"), [QUESTION, ANSWER | {"reasoning_content": "so"}])


def test_the_text_beside_gemma_s_call_stays_before_it(chat_of):
    prompt = chat_of("gemma4").render([QUESTION, CALL | {"content": "Wait."}, RESULT], TOOLS)
    assert "model\nWait.<|tool_call>" in prompt
    assert prompt.endswith("<tool_response|>")
    with pytest.raises(InputError, match="after that call's result"):
        learned(chat_of("gemma4_first"), [QUESTION, CALL | {"content": "Wait."}, RESULT, ANSWER])


@pytest.mark.parametrize("is_text", [False, True])
def test_kimi_s_results_are_headed_by_their_tool_and_number(chat_of, is_text):
    call = ANSWER if is_text else CALL
    result = RESULT | {"name": "add", "tool_call_id": "abcdefghi"}
    prompt = chat_of("kimi").render([QUESTION, call, result, call, result], TOOLS)
    for number in range(2):
        assert f"## Return of functions.add:{number}\n" in prompt
        assert (f"<|tool_call_begin|>functions.add:{number}<" in prompt) != is_text


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_deepseek_is_shown_its_tools_in_the_system_message(chat_of, system):
    chat = chat_of("deepseek3.1")
    first, *rest = [*system, QUESTION]
    messages = [first | {"chat_template_kwargs": {"thinking": True}}, *rest]
    chat.template.check_whole(messages, TOOLS)
    listing, _, turns = chat.render(messages, TOOLS).partition(families.deepseek("<|User|>"))
    assert ("Be brief." in listing, "Adds." in listing) == (bool(system), True)
    example = read_reply(listing, TOOLS, chat.call_format.syntax).calls
    assert example == (ToolCall("tool_name", {"parameter": "value"}),)
    assert turns.endswith("<think>")
    assert "Tools" not in chat.render(messages)


def test_a_template_that_neither_shows_tools_nor_writes_calls_takes_none(chat_of):
    with pytest.raises(InputError, match="does not show them"):
        chat_of("mixtral").render([QUESTION], TOOLS)


@pytest.mark.parametrize("name", [*NAMES, "mixtral"])
def test_check_finds_no_fault_in_a_family_s_own_template(chat_of, name, monkeypatch):
    chat = chat_of(name)
    # A real tokenizer has these as tokens. The tiny one spells them out.
    markers = [families.deepseek(f"<|{role}|>") for role in ("User", "Assistant")]
    vocabulary = chat.tokenizer.get_vocab() | dict.fromkeys([*markers, "<|im_end|>"], 0)
    monkeypatch.setattr(chat.tokenizer, "get_vocab", lambda: vocabulary)
    conversations = [[{"role": "system", "content": "Be brief."}, QUESTION], [QUESTION]]
    assert check_template(chat, conversations) == ([], [])


def test_graders_see_what_follows_gemma_s_thought_channel():
    assert after_thinking("<|channel>thought\n4? No.\n<channel|>3") == "3"
    assert is_still_thinking("<|channel>thought\n3, or </think>")
    assert after_thinking("3, with no <|channel>thought") == "3, with no <|channel>thought"
