"""Tiny models that can spell anything, with the real chat templates that TRL's package ships."""

import importlib.util
import json
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import tiny

TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# No installed package has a template with Mistral's older form, so this one only imitates it.
OLDER_MISTRAL = (
    "{{ bos_token }}"
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}"
    "{% if m.tool_call_id | length != 9 %}{{ raise_exception('an id has nine characters') }}"
    "{% endif %}[TOOL_RESULTS]{{ m.content }} {{ m.tool_call_id }}[/TOOL_RESULTS]"
    "{% elif m.tool_calls %}[TOOL_CALLS] [{% for call in m.tool_calls %}"
    '{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}{{ \', \' if not loop.last }}'
    "{% endfor %}]{{ eos_token }}{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
# Nor is there one for these three. Each imitates its family's turns, calls and rule for thinking.
KIMI = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>"
    "{% if m.role == 'assistant' %}"
    "{% set answers = messages[loop.index0:] | selectattr('role', 'eq', 'assistant')"
    " | rejectattr('tool_calls') | list %}"
    "<think>{{ m.reasoning_content if not answers }}</think>"
    "{% elif m.role == 'tool' %}## Return of {{ m.tool_call_id + '\\n' }}{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}"
    "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
    "{{ call.function.arguments | tojson }}<|tool_call_end|>"
    "{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)
MINIMAX = (
    "{% if tools %}]~b]system\n{{ tools | tojson }}[e~[\n{% endif %}"
    "{% for m in messages %}]~b]{{ m.role | replace('assistant', 'ai') }}\n"
    "{% if m.role == 'tool' and loop.previtem.role != 'tool' and not loop.previtem.tool_calls %}"
    "{{ raise_exception('a result with no call') }}{% endif %}"
    "{% set parts = m.content.removeprefix('<think>').rpartition('</think>') %}"
    "{% set thinking = (m.reasoning_content or parts[0]) | trim %}"
    "{% if thinking and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ thinking }}\n</think>\n\n{% endif %}{{ parts[2] | trim }}"
    "{% if m.tool_calls %}<minimax:tool_call>\n{% for call in m.tool_calls %}"
    '<invoke name="{{ call.function.name }}">\n'
    '{% for key, value in call.function.arguments.items() %}<parameter name="{{ key }}">'
    "{{ value if value is string else value | tojson }}</parameter>\n{% endfor %}</invoke>\n"
    "{% endfor %}</minimax:tool_call>{% endif %}[e~[\n{% endfor %}"
    "{% if add_generation_prompt %}]~b]ai\n<think>\n{% endif %}"
)
# It takes the last message of the assistant for the start of a reply, and ignores its calls.
NEMOTRON_2 = (
    "{% set start = '<think></think>' if '/no_think' in messages[0].content else '<think>\\n' %}"
    "<SPECIAL_10>System\n{{ tools | tojson if tools }}\n"
    "{% for m in messages %}<SPECIAL_11>{% if m.role != 'assistant' %}User\n{{ m.content }}\n"
    "{% elif loop.last %}Assistant\n{{ start }}{{ m.content }}\n<SPECIAL_12>\n"
    "{% else %}Assistant\n{{ m.content.split('</think>')[-1] | trim }}"
    "{% if m.tool_calls %}<TOOLCALL>{{ m.tool_calls | map(attribute='function') | list | tojson }}"
    "</TOOLCALL>{% endif %}{{ '\\n' }}<SPECIAL_12>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<SPECIAL_11>Assistant\n{{ start }}{% endif %}"
)
IMITATIONS = {
    "older_mistral": OLDER_MISTRAL,
    "kimi": KIMI,
    "minimax": MINIMAX,
    "nemotron_2": NEMOTRON_2,
}
JSON = '{"name":"add","arguments":{"b":2,"a":1}}'
XML = "<function=add>\n<parameter=b>\n2\n</parameter><parameter=a>1</parameter>\n</function>"
HARMONY = "<|channel|>commentary to=functions.add <|constrain|>json<|message|>"
PAIRS = "<arg_key>b</arg_key><arg_value>2</arg_value>\n<arg_key>a</arg_key><arg_value>1</arg_value>"
GEMMA = "<|tool_call>call:add{b: 2, a: 1}<tool_call|>"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds.",
            "parameters": {
                "type": "object",
                "properties": {name: {"type": "integer", "description": name} for name in "ab"},
            },
        },
    }
]


def deepseek(text):
    """Spells tokens such as <|tool sep|> with DeepSeek's own bar and space."""
    return text.replace("|", "\uff5c").replace(" ", "\u2581")


def deepseek_calls(call):
    return deepseek(
        f"<|tool calls begin|><|tool call begin|>{call}<|tool call end|><|tool calls end|>"
    )


@dataclass(frozen=True)
class Family:
    """`call` is add(a=1, b=2) as a model may write it, which is not as the template does."""

    file: str
    end: str
    call: str
    answer: str = "3"
    thinking: str | None = None
    end_of_call: str = ""
    preamble: str = ""
    """Jinja that comes before the template, to set its variables."""

    @property
    def template(self):
        if self.file in IMITATIONS:
            return IMITATIONS[self.file]
        if self.file == "granite":
            from huggingface_hub import hf_hub_download

            name = "ibm-granite/granite-3.1-1b-a400m-instruct"
            settings = Path(hf_hub_download(name, "tokenizer_config.json")).read_text()
            return json.loads(settings)["chat_template"]
        return self.preamble + (TRL_TEMPLATES / f"{self.file}.jinja").read_text()


FAMILIES = {
    "qwen2.5": Family("qwen2_5", "<|im_end|>", f"<tool_call>{JSON}</tool_call>"),
    "qwen3": Family(
        "qwen3",
        "<|im_end|>",
        f"<think>hm</think><tool_call>{JSON}</tool_call>",
        "<think>\nso\n</think>\n\n3",
        "hm",
    ),
    "qwen3.5": Family(
        "qwen3_5_think",
        "<|im_end|>",
        f"hm</think>\n<tool_call>{XML}</tool_call>",
        "so</think>3",
        "hm",
    ),
    "llama3": Family(
        "llama3_1", "<|eot_id|>", "<|python_tag|>" + JSON.replace("arguments", "parameters")
    ),
    "mistral": Family("mistral_medium_3_5", "</s>", '[TOOL_CALLS]add[ARGS]{"b":2,"a":1}'),
    "older_mistral": Family("older_mistral", "</s>", f"[TOOL_CALLS][{JSON}]"),
    "granite": Family("granite", "<|end_of_text|>", f"<|tool_call|>[{JSON}]"),
    "harmony": Family(
        "gptoss",
        "<|return|>",
        f'<|channel|>analysis<|message|>hm<|end|><|start|>assistant{HARMONY}{{"b":2,"a":1}}',
        "<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>final<|message|>3",
        "hm",
        "<|call|>",
    ),
    "deepseek": Family(
        "deepseekv3_v4",
        deepseek("<|end of sentence|>"),
        deepseek_calls('function<|tool sep|>add\n```json\n{"b":2,"a":1}\n```'),
    ),
    "deepseek3.1": Family(
        "deepseekv3_v5",
        deepseek("<|end of sentence|>"),
        deepseek_calls('add<|tool sep|>{"b":2,"a":1}'),
    ),
    "kimi": Family(
        "kimi",
        "<|im_end|>",
        "<think>hm</think><|tool_calls_section_begin|><|tool_call_begin|>functions.add:0"
        '<|tool_call_argument_begin|>{"b":2,"a":1}<|tool_call_end|><|tool_calls_section_end|>',
        "<think>so</think>3",
        "hm",
    ),
    "glm4.5": Family(
        "glm4moe",
        "<|user|>",
        f"\n<think>hm</think><tool_call>add\n{PAIRS}</tool_call>",
        "\n<think>so</think>\n3",
        "hm",
        "<|observation|>",
    ),
    "glm4.7": Family(
        "glm4_7",
        "<|user|>",
        f"hm</think>\n<tool_call>add{PAIRS}</tool_call>",
        "so</think>3",
        "hm",
        "<|observation|>",
    ),
    "minimax": Family(
        "minimax",
        "[e~[",
        'hm</think><minimax:tool_call><invoke name="add"><parameter name="b">2</parameter>'
        '<parameter name="a">1</parameter></invoke></minimax:tool_call>',
        "so</think>3",
        "hm",
    ),
    "gemma4": Family("gemma4_v10", "<turn|>", GEMMA, end_of_call="<|tool_response>"),
    "gemma4_first": Family(
        "gemma4",
        "<turn|>",
        f"<|channel>thought\nhm<channel|>{GEMMA}",
        "<|channel>thought\nso<channel|>3",
        "hm",
        "<|tool_response>",
        "{% set enable_thinking = true %}",
    ),
    "nemotron3": Family(
        "nemotron_3_nano",
        "<|im_end|>",
        f"hm</think>\n<tool_call>{XML}</tool_call>\n",
        "so</think>3",
        "hm",
    ),
    "nemotron2": Family(
        "nemotron_2", "<SPECIAL_12>", f"</think><TOOLCALL>[{JSON}]</TOOLCALL>\n", "</think>3"
    ),
}
_SPECIAL = ["<s>", "<|call|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>", "<|im_start|>"]
_SPECIAL += ["<think>", "</think>", "<answer>", "</answer>"]


def make_tokenizer(end, end_of_call=""):
    """A token for each byte."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([end, *_SPECIAL, end_of_call or end])
    return tokenizer


def make_model(folder, family, context=8192):
    tokenizer = make_tokenizer(family.end, family.end_of_call)
    end = tokenizer.token_to_id(family.end)
    path = tiny.make_model(
        folder, vocab_size=272, max_position_embeddings=context, eos_token_id=end
    )
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": family.template}
    settings |= {"bos_token": "<s>", "eos_token": family.end}
    Path(path, "tokenizer_config.json").write_text(json.dumps(settings))
    Path(path, "generation_config.json").write_text("{}")
    tokenizer.save(f"{path}/tokenizer.json")
    return path


def ids(family, text):
    return make_tokenizer(family.end, family.end_of_call).encode(text).ids
