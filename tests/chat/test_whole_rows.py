"""All that a row holds reaches the model, or the row is refused by name.

Seeded conversations are written in each trainer's shape and each kind of file, and are rendered
with the real chat templates that TRL ships. Every piece is a word of its own, so a search finds it.
"""

import importlib.util
import itertools
import json
import random
import re
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from slicerl import Dataset, InputError, ModelConfig
from slicerl.chat.conversation import Chat
from slicerl.chat.template import ChatTemplate
from slicerl.config import settings
from slicerl.preflight.problems import whole_prompts
from slicerl.preflight.recipes import demonstrations
from tests.chat.families import make_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# What these must take, so that refusing everything cannot pass.
ABLE = {
    "qwen3": {"thinking", "calls"},
    "qwen3_5_think": {"thinking", "calls"},
    "qwen2_5": {"calls"},
    "gptoss": {"thinking"},
    "deepseek_r1_distill": {"thinking"},
    "gemma3": set(),
    "gemma4_v5": {"thinking", "calls"},
    "gemma4_v10": {"calls"},
    "glm4_7": {"thinking", "calls"},
    "deepseekv3_v5": {"calls"},
}
SAMPLE = {*ABLE, "llama3_1", "smollm2", *random.Random(0).sample(TEMPLATES, 4)}
CONFIG = settings.build({})
JOB = SimpleNamespace(config=CONFIG, episode_tokens=100_000)
WORD = re.compile(r"w\d{4}x")


def make_conversation(seed):
    """Returns messages and tools in TRL's form, and which features they have."""
    rng = random.Random(seed)
    words = (f"w{number}x" for number in rng.sample(range(1000, 10000), 200))
    features = {name for bit, name in enumerate(("thinking", "calls")) if seed >> bit & 1}

    def say(role, **fields):
        if role == "assistant" and "thinking" in features:
            fields["reasoning_content"] = next(words)
        return {"role": role, "content": f'{next(words)} "é"\n{next(words)}', **fields}

    messages = [say("system")] * (rng.random() < 0.5)
    tools = []
    for _ in range(rng.randint(1, 2)):
        messages.append(say("user"))
        if "calls" in features:
            calls = []
            for _ in range(rng.randint(1, 2)):
                name, key = next(words), next(words)
                value = rng.choice([next(words), {next(words): [next(words)]}])
                kind = "string" if isinstance(value, str) else "object"
                properties = {key: {"type": kind, "description": "A value."}}
                schema = {"type": "object", "properties": properties}
                function = {"name": name, "description": next(words), "parameters": schema}
                tools.append({"type": "function", "function": function})
                function = {"name": name, "arguments": {key: value}}
                calls.append({"type": "function", "function": function})
            messages.append(say("assistant", tool_calls=calls) | {"content": ""})
            messages += [say("tool") for _ in calls]
        messages.append(say("assistant"))
    return messages, tools, features


def as_trl(messages, tools):
    return {"messages": messages, "tools": tools}


def as_openai(messages, tools):
    written = json.loads(json.dumps(messages))
    for message in written:
        message["role"] = message["role"].replace("system", "developer")
        text = message["content"]
        message["content"] = [{"type": "text", "text": text}] if text else None
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return {"messages": written, "tools": tools}


def as_sharegpt(messages, tools):
    roles = {"user": "human", "assistant": "gpt", "tool": "observation"}
    row = {"messages": [], "system": "", "tools": json.dumps([tool["function"] for tool in tools])}
    for message in messages:
        if message["role"] == "system":
            row["system"] = message["content"]
            continue
        turn = {"from": roles[message["role"]], "value": message["content"]}
        if calls := [call["function"] for call in message.get("tool_calls", ())]:
            turn = {"from": "function_call", "value": json.dumps(calls if calls[1:] else calls[0])}
        row["messages"].append(turn | {"thinking": message.get("reasoning_content")})
    return row


def as_verl(messages, tools):
    """verl's rows for fine-tuning are TRL's, beside columns of its own."""
    return as_trl(messages, tools) | {"data_source": "a", "extra_info": {"index": len(messages)}}


def to_jsonl(rows, path):
    path.write_text("\n".join(map(json.dumps, rows)))


def to_parquet(rows, path):
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), path)


def to_folder(rows, path):
    import datasets

    datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk(path)


SHAPES = (as_trl, as_openai, as_sharegpt, as_verl)
CONVERSATIONS = [make_conversation(seed) for seed in range(8)]


@pytest.fixture(scope="module")
def readings(tmp_path_factory):
    """The conversations' problems, for each shape and each kind of file."""
    found = []
    for shape, write in itertools.product(SHAPES, (to_jsonl, to_parquet, to_folder)):
        path = tmp_path_factory.mktemp(shape.__name__) / write.__name__.replace("to_", "rows.")
        write([shape(messages, tools) for messages, tools, _ in CONVERSATIONS], path)
        dataset = Dataset(train=path, prompt_field="messages", answer_field=None)
        found.append(dataset.problems("train"))
    return found


def make_chat(name):
    """Returns a chat with a token for each byte, which stops where the template ends a reply."""
    text = (FOLDER / f"{name}.jinja").read_text()
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    probe = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "zzz"}]
    try:
        closing = ChatTemplate(text, None, special, ModelConfig()).render(probe, open_reply=False)
    except InputError:
        closing = ""
    ends = re.findall(r"<[^<>]+>", closing.partition("zzz")[2]) or ["</s>"]
    tokenizer = make_tokenizer(ends[-1])
    tokenizer.add_special_tokens(["</s>"])
    stops = {"eos_token_id": tokenizer.token_to_id(ends[-1])}
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "TokenizersBackend", **special}),
        "generation_config.json": json.dumps(stops),
    }
    return Chat({file: content.encode() for file, content in files.items()}, ModelConfig(), text)


def words_in(value):
    return set(WORD.findall(json.dumps(value)))


def fine_tuned(chat, problem):
    """Returns the text of a row's examples and the part that is learned, or None if refused."""
    try:
        (row,) = demonstrations([problem], "train", JOB, chat, {}, [])
    except InputError as error:
        assert error.cause.startswith(problem.origin)
        return None
    whole = [chat.tokenizer.decode(tokens) for tokens, _ in row.examples]
    learned = [chat.tokenizer.decode(tokens[trained]) for tokens, trained in row.examples]
    return "\n".join(whole), "\n".join(learned)


def prompted(chat, problem):
    """Returns the prompt for a row's last reply, or None if it is refused."""
    problem = type(problem)(**vars(problem) | {"messages": problem.messages[:-1]})
    try:
        whole_prompts([problem], "train", CONFIG, chat, {}, [])
    except InputError as error:
        assert error.cause.startswith(problem.origin)
        return None
    return chat.render(problem.messages, problem.tools)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in SAMPLE)) for name in TEMPLATES],
)
def test_a_row_reaches_the_model_whole_or_is_refused_by_name(name, readings):
    chat = make_chat(name)
    for number, (messages, tools, features) in enumerate(CONVERSATIONS):
        first = readings[0][number]
        replies = [message for message in messages if message["role"] == "assistant"]
        if texts := fine_tuned(chat, first):
            whole, learned = texts
            assert words_in(whole) == words_in([messages, tools])
            assert words_in(learned) == words_in(replies)
            assert not re.search(r'\\"w\d|\{.w\d{4}x.: (null|None)', learned)
        if prompt := prompted(chat, first):
            thinking = words_in([reply.get("reasoning_content") for reply in replies])
            assert words_in([messages[:-1], tools]) - thinking <= words_in(prompt)
        if name in ABLE and features <= ABLE[name]:
            assert texts
            assert prompt


def test_every_shape_in_every_kind_of_file_gives_the_same_tokens(readings):
    chat = make_chat("qwen3")
    wanted = [fine_tuned(chat, problem) for problem in readings[0]]
    assert len(wanted) == len(CONVERSATIONS)
    for problems in readings[1:]:
        assert [fine_tuned(chat, problem) for problem in problems] == wanted


def test_harmonys_answer_after_a_call_has_its_channels(readings):
    messages, _, _ = CONVERSATIONS[7]
    _, learned = fine_tuned(make_chat("gptoss"), readings[0][7])
    assert learned.endswith(
        f"<|channel|>analysis<|message|>{messages[-1]['reasoning_content']}<|end|>"
        f"<|start|>assistant<|channel|>final<|message|>{messages[-1]['content']}<|return|>"
    )


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think"])
def test_the_text_is_the_one_that_transformers_renders(name, readings):
    chat = make_chat(name)
    messages, tools, _ = CONVERSATIONS[2]
    text = chat.tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=chat.template.text, tokenize=False
    )
    (row,) = demonstrations([readings[4][2]], "train", JOB, chat, {}, [])
    assert chat.tokenizer.decode(row.examples[-1].tokens) == text.rstrip()
