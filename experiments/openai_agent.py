"""An agent that knows only the `openai` client. SmolLM2-135M learns to look things up with a tool.

A box's count is known only to the tool, so a right answer takes a right call. Needs `openai`.
"""

import json
import random
import re
from pathlib import Path

from openai import AsyncOpenAI

import slicerl

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "count",
            "description": "How many things a box holds.",
            "parameters": {"type": "object", "properties": {"box": {"type": "string"}}},
        },
    }
]
CALL = {"name": "count", "arguments": '{"box": "K4"}'}
EXAMPLE = [
    {"role": "user", "content": "How many things are in box K4?"},
    {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "52"},
    {"role": "assistant", "content": "52"},
]


def count(box: str) -> str:
    return str(random.Random(box).randrange(100, 1000))


async def agent(client: AsyncOpenAI, question: str) -> str:
    """Nothing in here knows that it is being trained."""
    messages = [*EXAMPLE, {"role": "user", "content": question}]
    while True:
        response = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
        message = response.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            box = json.loads(call.function.arguments).get("box")
            result = count(str(box)) if call.function.name == "count" and box else "Error"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


class Boxes:
    max_turns = 2

    def problems(self, split: str) -> list[slicerl.Problem]:
        boxes = [f"{letter}{digit}" for letter in "ABCDEFGHJLMNPQRSTUVW" for digit in range(10)]
        random.Random(0).shuffle(boxes)
        return [
            slicerl.Problem(
                box, [{"role": "user", "content": f"How many things are in box {box}?"}], count(box)
            )
            for box in (boxes[:32] if split == "eval" else boxes[32:])
        ]

    async def play(self, problem: slicerl.Problem, policy: slicerl.Policy) -> float:
        async with AsyncOpenAI(base_url=policy.base_url, api_key="any") as client:
            answer = await agent(client, problem.messages[0]["content"])
        return float(re.findall(r"\b\d+\b", answer)[-1:] == [problem.answer])


env = Boxes()
config = slicerl.Config(
    run_dir="runs/openai_agent",
    steps=12,
    model=slicerl.ModelConfig(
        name="HuggingFaceTB/SmolLM2-135M-Instruct",
        chat_template=str(Path(__file__).with_name("tools.jinja")),
    ),
    sampling=slicerl.SamplingConfig(
        prompts_per_step=4,
        group_size=8,
        max_prompt_tokens=128,
        max_new_tokens=32,
        max_episode_tokens=192,
    ),
    learner=slicerl.LearnerConfig(learning_rate=1e-5),
    eval=slicerl.EvalConfig(samples=2),
    alarms=slicerl.AlarmConfig(top_reward=1),
)

if __name__ == "__main__":
    slicerl.main(config, env)
