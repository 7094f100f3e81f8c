import asyncio
import json
import time

import pytest

import slicerl
from slicerl.chat.template import ChatTemplate
from slicerl.chat.tool_calls import ANY_SYNTAX
from slicerl.envs.tasks import calculate
from slicerl.envs.tools import tool_schema
from slicerl.rollout.grading import GradingPool


class Scripted:
    """A policy whose replies are given, since no tiny model can write a tool call."""

    truncated = False
    sampled_tokens = 0
    lead_in = ""
    call_syntax = ANY_SYNTAX

    def __init__(self, *replies, processes=0):
        self.replies = iter(replies)
        self.processes = processes

    async def reply(self, messages, tools=None):
        self.messages = list(messages)
        self.tools = tools
        return next(self.replies)

    def play(self, env, problem):
        async def play():
            pool = GradingPool(self.processes, 1.0)
            self.run = pool.run
            try:
                return await env.play(problem, self)
            finally:
                await pool.close()

        return asyncio.run(play())


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def built_in(kind, **settings):
    return slicerl.make_env(slicerl.EnvConfig(type=kind, **settings))


def echo(text: str) -> str:
    """Says it again, with half a character after it.

    Args:
        text: What to say.
    """
    return text + "\ude00"


ECHO = slicerl.Dataset(train=[{"question": "?", "answer": 4}], tools=[echo])
# The rules of Mistral's templates.
STRICT_TEMPLATE = """
{{- tools | tojson }}
{%- set count = namespace(turns=0) %}
{%- for message in messages %}
  {%- if message.role == "tool" %}
    {%- if message.tool_call_id | length != 9 or not message.tool_call_id.isalnum() %}
      {{- raise_exception("An id has nine letters and digits") }}
    {%- endif %}[RESULT {{ message.tool_call_id }}]{{ message.content }}
  {%- elif message.tool_calls is defined %}
    {%- for call in message.tool_calls %}[CALL {{ call.id }}]{{ call.function.name }}{% endfor %}
  {%- else %}
    {%- if (message.role == "user") != (count.turns % 2 == 0) %}
      {{- raise_exception("Roles must alternate") }}
    {%- endif %}
    {%- set count.turns = count.turns + 1 %}{{ message.content }}
  {%- endif %}
{%- endfor %}"""


def test_a_broken_call_is_not_graded_but_reported():
    policy = Scripted('{"name": "echo", "arguments": {"text": 4,}}', "5")
    score = policy.play(ECHO, ECHO.problems("train")[0])
    assert score == slicerl.Score(0)
    assert "JSON is not valid" in policy.messages[-1]["content"]


def test_lone_surrogates_are_replaced_in_arguments_and_results():
    policy = Scripted(call("echo", text="😀\ud83d"), "4")
    assert policy.play(ECHO, ECHO.problems("train")[0]).reward == 1
    assert policy.messages[-1]["content"] == "😀\ufffd\ufffd"


def test_a_template_that_wants_ids_and_alternating_roles():
    template = ChatTemplate(STRICT_TEMPLATE, None, {}, slicerl.ModelConfig())
    prompts = []

    class Rendering(Scripted):
        async def reply(self, messages, tools=None):
            prompts.append(template.render(messages, tools))
            return await super().reply(messages, tools)

    sound = '[TOOL_CALLS]echo[ARGS]{"text": "a"}'
    policy = Rendering(sound, sound, "[TOOL_CALLS]echo[ARGS]{", "4")
    assert policy.play(ECHO, ECHO.problems("train")[0]).reward == 1
    assert prompts[1].endswith(f"?{sound}[RESULT call00001]a\ufffd")
    assert prompts[2].endswith("[CALL call00002]echo[RESULT call00002]a\ufffd")
    assert "was not run" in prompts[3]


def test_the_calculator_parses_and_never_runs(tmp_path):
    assert [calculate(text) for text in ("12 * (3 + 4)", "0.1 + 0.2", " -7 / 2")] == [
        "84",
        "0.3",
        "-3.5",
    ]
    for text in (
        f"open('{tmp_path.name}', 'w')",
        "9**9**9",
        "1/0",
        "1 +",
        "x",
        "'a' * 9",
        "1+" * 200 + "1",
    ):
        with pytest.raises(ValueError):
            calculate(text)


def test_the_calculator_task():
    env = built_in("calculator")
    problem = env.problems("eval")[0]
    policy = Scripted(call("calculate", expression=problem.id), f"It is {problem.answer}.")
    assert policy.play(env, problem) == 1
    assert policy.messages[-1] == {
        "role": "tool",
        "name": "calculate",
        "tool_call_id": "call00001",
        "content": str(problem.answer),
    }
    assert policy.tools[0]["function"]["parameters"]["required"] == ["expression"]


def test_a_tool_that_fails_or_hangs_is_reported_to_the_model():
    def nap(seconds: float) -> str:
        """Sleeps.

        Args:
            seconds: How long.
        """
        time.sleep(seconds)
        return "awake"

    env = slicerl.Dataset(train=[{"question": "?", "answer": 4}], tools=[nap])
    calls = call("nap", seconds=600) + call("nap", hours=1) + call("run") + call("nap", seconds=0)
    policy = Scripted(calls, "4", processes=2)
    assert policy.play(env, env.problems("train")[0]).reward == 1
    late, wrong, unknown, right = (message["content"] for message in policy.messages[2:])
    assert "in time" in late
    assert "hours" in wrong
    assert "no tool run" in unknown
    assert right == "awake"
    with pytest.raises(slicerl.InputError, match="docstring"):
        tool_schema(lambda x: x)


def test_the_guessing_game():
    env = built_in("guessing")
    problem = next(problem for problem in env.problems("train") if problem.id == "1:4")
    policy = Scripted("hm", "I say 3", "4")
    assert policy.play(env, problem) == slicerl.Score(1.0, {"turns": 3})
    assert [message["content"][:12] for message in policy.messages[2::2]] == [
        "That is not ",
        "It is higher",
    ]
    assert Scripted("5", "5", "5").play(env, problem).reward == 0


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("gsm8k", {"question": "Q", "answer": "So.\n#### 72"}),
        ("math", {"problem": "Q", "solution": r"So $\boxed{72}$."}),
    ],
)
def test_the_ready_maths_tasks_read_their_datasets_rows(tmp_path, kind, row):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    env = built_in(kind, train=str(tmp_path / "rows.jsonl"))
    (problem,) = env.problems("train")
    assert (
        problem.messages[0]["content"]
        == r"Q Think step by step, and put the final answer in \boxed{}."
    )
    assert [Scripted(rf"\boxed{{{n}}}").play(env, problem).reward for n in (72, 7)] == [1, 0]


@pytest.mark.slow
def test_reasoning_gym():
    """Needs the gym extra, which needs a C compiler."""
    env = built_in("reasoning_gym", task="chain_sum", task_args={"max_terms": 2, "max_digits": 2})
    train = {problem.messages[-1]["content"] for problem in env.problems("train")}
    held_out = {problem.messages[-1]["content"] for problem in env.problems("eval")}
    assert len(held_out) == 100
    assert not train & held_out
    problem = env.problems("train")[0]
    assert Scripted(f"So <answer>{problem.answer['answer']}</answer>").play(env, problem) == 1
    assert Scripted("no idea").play(env, problem) == 0
    with pytest.raises(slicerl.InputError, match="chain_sum"):
        built_in("reasoning_gym", task="chainsum").problems("train")
