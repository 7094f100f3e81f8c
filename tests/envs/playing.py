"""Plays an environment's first problem with given replies."""

import asyncio
from dataclasses import dataclass

from slicerl.rollout.grading import GradingPool

ROWS = [{"question": "1 + 2?", "answer": "3"}]


@dataclass
class Scripted:
    text: str
    pool: GradingPool
    truncated: bool = False
    sampled_tokens: int = 1
    lead_in: str = ""

    async def reply(self, messages):
        return self.text

    async def run(self, function, *args):
        return await self.pool.run(function, *args)


def play(env, text, truncated=False, processes=0):
    return play_group(env, [text], truncated, processes)[0]


def play_group(env, texts, truncated=False, processes=0):
    async def main():
        pool = GradingPool(processes, 20)
        problem = env.problems("train")[0]
        try:
            return [await env.play(problem, Scripted(text, pool, truncated)) for text in texts]
        finally:
            await pool.close()

    return asyncio.run(main())
