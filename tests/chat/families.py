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
JSON = '{"name":"add","arguments":{"b":2,"a":1}}'
XML = "<function=add>\n<parameter=b>\n2\n</parameter><parameter=a>1</parameter>\n</function>"
HARMONY = "<|channel|>commentary to=functions.add <|constrain|>json<|message|>"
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


@dataclass(frozen=True)
class Family:
    """`call` is add(a=1, b=2) as a model may write it, which is not as the template does."""

    file: str
    end: str
    call: str
    answer: str = "3"
    thinking: str | None = None
    end_of_call: str = ""

    @property
    def template(self):
        if self.file == "older_mistral":
            return OLDER_MISTRAL
        if self.file == "granite":
            from huggingface_hub import hf_hub_download

            name = "ibm-granite/granite-3.1-1b-a400m-instruct"
            settings = Path(hf_hub_download(name, "tokenizer_config.json")).read_text()
            return json.loads(settings)["chat_template"]
        return (TRL_TEMPLATES / f"{self.file}.jinja").read_text()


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
}
_SPECIAL = ["<s>", "<|call|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>", "<|im_start|>"]
_SPECIAL += ["<think>", "</think>", "<answer>", "</answer>"]


def make_tokenizer(end):
    """A token for each byte."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([end, *_SPECIAL])
    return tokenizer


def make_model(folder, family, context=8192):
    tokenizer = make_tokenizer(family.end)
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
    return make_tokenizer(family.end).encode(text).ids
