"""An environment of several turns, and settings that leave room for it."""

from dataclasses import dataclass

import slicerl
from tests import runs


@dataclass
class Chatter:
    replies: int = 3
    max_turns: int = 3

    def problems(self, split):
        return [
            slicerl.Problem(f"p{n}", [{"role": "user", "content": f"hi {n}"}], n)
            for n in range(4 * (split == "train"))
        ]

    async def play(self, problem, policy):
        messages, reward = list(problem.messages), 0
        for _ in range(self.replies):
            reply = await policy.reply(messages)
            reward += len(reply)
            messages += [
                {"role": "assistant", "content": reply},
                {"role": "user", "content": await self.answer(problem)},
            ]
        return reward

    async def answer(self, problem):
        return "go on"


def settings(model, folder, **changes):
    return runs.values(
        model, folder, **({"steps": 2, "sampling__max_episode_tokens": 96} | changes)
    )
