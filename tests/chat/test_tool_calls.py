import json
import time

import pytest

from slicerl.chat.messages import after_thinking
from slicerl.chat.tool_calls import (
    ANY_SYNTAX,
    CALL_OPENINGS,
    BrokenCall,
    CallSyntax,
    ToolCall,
    find_calls,
)
from tests.chat.families import deepseek

TYPES = {
    "x": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "counts": {"type": "array", "items": {"type": "integer"}},
    "maybe": {"type": "integer", "nullable": True},
    "either": {"anyOf": [{"type": "array"}, {"type": "string"}]},
    "anything": {},
    "berth": {"$ref": "#/$defs/Berth"},
    "ship": {"allOf": [{"$ref": "#/$defs/Ship"}]},
    "maybe_ship": {"anyOf": [{"$ref": "#/$defs/Ship"}, {"type": "null"}]},
    "one_of": {"oneOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"enum": ["14", "true", 15]},
    "fixed": {"const": "7"},
    "loop": {"$ref": "#/$defs/Loop"},
}
DEFINED = {
    "Berth": {"type": "string"},
    "Ship": {
        "type": "object",
        "properties": {"berth": {"$ref": "#/$defs/Berth"}, "tug": {"$ref": "#/$defs/Ship"}},
    },
    "Loop": {"$ref": "#/$defs/Loop"},
}
PARAMETERS = {"properties": TYPES, "$defs": DEFINED}
PYTHON = CallSyntax(frozenset({"python"}), "<function_calls>")
PAIRS = CallSyntax(frozenset({"pairs"}), "<tool_call>")
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
CALL = '{"name": "f", "arguments": {"x": "}"}}'


def xml(key, text):
    return f"<function=f><parameter={key}>{text}</parameter></function>"


@pytest.mark.parametrize(
    "reply",
    [
        f"Let {{me}} see. <call>\n{CALL}\n</call>",
        '{"name": "f", "parameters": {"x": "}"}}',
        '{"arguments": {"x": "}"}, "name": "f"}',
        f"[CALLS] [{CALL}]",
        f"<think>a</think>{CALL}<think>b</think>",
        f"[TOOL_CALLS] [{CALL}]",
        f"<tool_call>\n{CALL}\n</tool_call>",
        f'<think>{{"name": "g", "arguments": {{}}}}</think>{CALL} {{"name": "g", "argu',
        r'{"type": "function", "function": {"name": "f", "arguments": "{\"x\": \"}\"}"}}',
        xml("x", "}"),
        f"I need no <think> block. {CALL}",
        f"<think>a</think>Write:\n<think>\n{CALL}",
        f"{CALL} and no `</think>`",
        f"<think>a</thinking>{CALL}</think>{CALL}\n</think>",
        "<tool_call>\n<function=f>\n<parameter=x>\n}\n</parameter>\n</function>\n</tool_call>",
        '<function=f>{"x": "}"}</function>',
        '[TOOL_CALLS]f[ARGS]{"x": "}"}',
        '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": "}"}',
    ],
)
def test_calls_are_found_in_any_wrapping(reply):
    assert find_calls(reply, TOOLS) == [ToolCall("f", {"x": "}"})]


@pytest.mark.parametrize(
    "reply",
    [
        f"<think>{CALL}",
        f"[THINK]{CALL}[/THINK]4",
        f"<tool_call>{CALL}</tool_call></think>4",
        f"<think>{CALL}</think>4",
        f"<think>a</think><think>{xml('x', 1)}",
        r"So \frac{1}{2}, or {'a': 1}.",
        '{"name": "Ada", "age": 36}',
        '{"name": "Ada", "age": }',
        '{"name": "f", "is": "a tool"}',
    ],
)
def test_what_is_no_call(reply):
    assert find_calls(reply, TOOLS) == []


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>{"name": "f", "arguments": {"x": 1}</tool_call>',
        '{"name": "f", "arguments": {"x": 2*3}}',
        "{'name': 'f', 'arguments': {'x': 1}}",
        '{name: "f", arguments: {x: 1}}',
        '{"name": "f", "arguments": [1]}',
        '<tool_call>{"name": "f", "args": {"x": 1}}</tool_call>',
        "<tool_call>f(x=1)</tool_call>",
        '{"name": "f", "arguments": {"x": ' + "[" * 50_000 + "]" * 50_000 + "}}",
        "<function=f><parameter=x>1</function>",
        "<function=f><parameter=x>1</parameter>",
        xml("count", "many"),
        xml("ratio", "nan"),
        xml("x", "1\n<parameter=count>2"),
        "<function= ></function>",
        '{"name": "f", "arguments": {"ratio": 1e999}}',
        '{"name": "f", "arguments": {"x": ' + "[" * 100 + "]" * 100 + "}}",
        xml("count", "true"),
        "[TOOL_CALLS]f[ARGS]{x: 1}",
    ],
    ids=lambda reply: reply[:50],
)
def test_a_broken_call_is_reported_and_spoils_no_other(reply):
    broken, sound = find_calls(f"{reply}\n<tool_call>{CALL}", TOOLS)
    assert isinstance(broken, BrokenCall)
    assert sound == ToolCall("f", {"x": "}"})


@pytest.mark.parametrize("whole", [f"<tool_call>{CALL}", xml("x", 1), "[TOOL_CALLS]f[ARGS]{}"])
def test_a_call_that_is_cut_off_is_broken(whole):
    for length in range(len("[TOOL_CALLS]"), len(whole)):
        assert [type(call) for call in find_calls(whole[:length], TOOLS)] == [BrokenCall]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("x", "007", "007"),
        ("x", '"1"', '"1"'),
        ("x", "\n  a < b\n\n", "  a < b\n"),
        ("count", " 1 ", 1),
        ("count", "2.0", 2),
        ("ratio", "1", 1.0),
        ("flag", "False", False),
        ("items", '[1, "\\ud83d"]', [1, "\ufffd"]),
        ("maybe", "null", None),
        ("either", "[1]", [1]),
        ("either", "1", "1"),
        ("anything", "1", 1),
        ("anything", "a", "a"),
        ("berth", "14", "14"),
        ("ship", '{"tug": {"berth": 14}}', {"tug": {"berth": "14"}}),
        ("maybe_ship", '{"berth": "a"}', {"berth": "a"}),
        ("one_of", "14", "14"),
        ("code", "14", "14"),
        ("code", "true", "true"),
        ("code", "15", 15),
        ("fixed", "7", "7"),
        ("loop", "1", 1),
    ],
)
def test_xml_arguments_get_their_declared_types(key, text, value):
    (call,) = find_calls(xml(key, text), TOOLS)
    assert repr(call.arguments[key]) == repr(value)


def test_json_arguments_get_their_declared_types():
    (call,) = find_calls('[TOOL_CALLS]f[ARGS]{"x": 1, "count": "2", "flag": "true"}', TOOLS)
    assert call.arguments == {"x": "1", "count": 2, "flag": True}


@pytest.mark.parametrize(
    "piece",
    [
        CALL,
        "{",
        '{"a": ',
        '{"a" x ',
        '{"a\\',
        "{'",
        "{ \n",
        '{"name": "f", "arguments": * ',
        "<function=",
        "<function=f><parameter=x>",
        "[TOOL_CALLS]f",
        "[TOOL_CALLS]f[ARGS]{",
        "<think>",
        "<function=f><parameter=x></parameter> ",
        "<function_calls>f(x=[",
        "<function_calls>f(x='",
        "<tool_call>f<arg_key>x</arg_key><arg_value>",
        '<invoke name="f"><parameter name="x">',
        "<|tool_call>call:f{x:[",
        '<|tool_call>call:f{x:<|"|> ',
        "<|tool_call>call:f",
        "<|tool_call_begin|>f:0<|tool_call_argument_begin|>{",
    ],
)
def test_reading_takes_linear_time(piece):
    syntax = PYTHON if "(" in piece else PAIRS if "arg_key" in piece else ANY_SYNTAX
    if piece.startswith(("<invoke", "<|")):
        syntax = CallSyntax(frozenset(CALL_OPENINGS))

    def seconds(characters):
        reply = piece * (characters // len(piece))
        start = time.process_time()
        find_calls(reply, TOOLS, syntax)
        return time.process_time() - start

    # Quadratic work would take 100 times as long. The slack is for a busy machine.
    assert min(seconds(50_000), seconds(50_000)) < 25 * seconds(5_000) + 0.005


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("count", "007", 7),
        ("ratio", ".5", 0.5),
        ("flag", "FALSE", False),
        ("counts", '["1", 2]', [1, 2]),
        ("x", "<think>", "<think>"),
        ("x", "a</think>b", "a</think>b"),
        ("x", "End with </parameter>.", "End with </parameter>."),
        ("x", "</parameter>", "</parameter>"),
        ("x", "<parameter=y>1</parameter> </function", "<parameter=y>1</parameter> </function"),
        ("x", "a </function> b", "a </function> b"),
    ],
)
def test_an_argument_need_not_be_spelt_as_json(key, text, value):
    assert find_calls(xml(key, text), TOOLS) == [ToolCall("f", {key: value})]


def test_calls_in_python_s_form_are_read_after_their_marker_only():
    calls = """f(x="a, b)\\n", flag=true, items=['c', None])\nf()\nf(count='2',)"""
    assert find_calls(f"<function_calls>{calls}</function_calls> f(x=1)", TOOLS, PYTHON) == [
        ToolCall("f", {"x": "a, b)\n", "flag": True, "items": ["c", None]}),
        ToolCall("f", {}),
        ToolCall("f", {"count": 2}),
    ]


@pytest.mark.parametrize("call", ["f(1)", "f(x=a)", "f(x=1", "f(x={1})", "f(x=9**9**9)", "f", ""])
def test_a_broken_call_in_python_s_form(call):
    (found,) = find_calls(f"<function_calls>{call}</function_calls>", TOOLS, PYTHON)
    assert isinstance(found, BrokenCall)


@pytest.mark.parametrize("answer", ["With no <think> tag, 4", "4, after `</think>`"])
def test_a_grader_sees_an_answer_that_mentions_a_tag(answer):
    assert after_thinking(answer) == after_thinking(f"<think>a </think>{answer}") == answer


def gemma(arguments):
    return f"<|tool_call>call:f{{{arguments}}}<tool_call|>".replace("'", '<|"|>')


def invoke(key, text):
    return f'<invoke name="f">\n<parameter name="{key}">{text}</parameter>\n</invoke>'


def kimi(arguments):
    return (
        f"<|tool_call_begin|>functions.f:12<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
    )


OWN_FORMS = {
    "gemma": lambda text: gemma("x:'TEXT'").replace("TEXT", text),
    "invoke": lambda text: invoke("x", text),
    "kimi": lambda text: kimi(json.dumps({"x": text})),
    "deepseek": lambda text: deepseek("<|tool call begin|>f<|tool sep|>") + json.dumps({"x": text}),
    "fenced": lambda text: (
        deepseek("<|tool call begin|>function<|tool sep|>f\n```json\n") + json.dumps({"x": text})
    ),
}


def own_calls(reply, kind):
    return find_calls(reply, TOOLS, CallSyntax(frozenset({kind})).with_bare_json())


@pytest.mark.parametrize("kind", OWN_FORMS)
def test_markers_in_a_value_are_text_in_every_form(kind):
    texts = ["", "007", "\na\n", "a:1,b}]", "\\n", CALL, "</think>", "<channel|>", "</invoke> a"]
    texts += ['a <|"|> b', "</parameter>.", "<|tool_call>call:g{}<tool_call|>", kimi("{}"), "```"]
    reply = "".join(map(OWN_FORMS[kind], texts))
    assert own_calls(reply, kind) == [ToolCall("f", {"x": text}) for text in texts]


@pytest.mark.parametrize("kind", OWN_FORMS)
def test_a_call_in_any_form_is_broken_if_cut_off_and_ignored_in_thinking(kind):
    whole = OWN_FORMS[kind]("a").removesuffix("<tool_call|>").removesuffix("<|tool_call_end|>")
    for length in range(len(CALL_OPENINGS[kind]), len(whole)):
        assert [type(call) for call in own_calls(whole[:length], kind)] == [BrokenCall]
    assert own_calls(f"<|channel>thought\n{whole}<channel|>3", kind) == []


@pytest.mark.parametrize(
    ("kind", "reply", "arguments"),
    [
        ("gemma", gemma(""), {}),
        ("gemma", gemma("x:7, count:'2', maybe:None"), {"x": "7", "count": 2, "maybe": None}),
        (
            "gemma",
            gemma("items:[-1e-07,null,{a b:[],'c:':true}]"),
            {"items": [-1e-7, None, {"a b": [], "c:": True}]},
        ),
        ("gemma", gemma("ship:{tug:{berth:14}}"), {"ship": {"tug": {"berth": "14"}}}),
        ("invoke", invoke("code", "14"), {"code": "14"}),
        ("invoke", invoke("counts", '["1", 2]'), {"counts": [1, 2]}),
        ("kimi", kimi('{"count": "2"}'), {"count": 2}),
    ],
)
def test_arguments_get_their_declared_types_in_every_form(kind, reply, arguments):
    assert own_calls(reply, kind) == [ToolCall("f", arguments)]


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        *(("gemma", gemma(text)) for text in ("x:a", "x", "ratio:NaN", "items:[1", "x:'a',")),
        ("gemma", gemma("items:" + "[" * 5000 + "]" * 5000)),
        ("invoke", invoke("count", "many")),
        ("invoke", invoke("x", '1<parameter name="count">2')),
        ("invoke", '<invoke name=""></invoke>'),
        ("kimi", kimi("[1]")),
        ("kimi", kimi("")),
    ],
    ids=lambda text: text[:40],
)
def test_a_broken_call_in_a_family_s_form_spoils_no_other(kind, reply):
    broken, sound = own_calls(reply + OWN_FORMS[kind]("a"), kind)
    assert isinstance(broken, BrokenCall)
    assert sound == ToolCall("f", {"x": "a"})
