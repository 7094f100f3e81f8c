"""GRPO as a loop of one's own. It teaches SmolLM2-135M to add, as arithmetic.py does."""

import random
import re

import numpy as np

import slicerl

config = {
    "run_dir": "runs/grpo_loop",
    "steps": 60,
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sampling": {"max_prompt_tokens": 128, "max_new_tokens": 16},
    "learner": {"learning_rate": 2e-5, "decay": "linear"},
    "replay.max_lag": 0,
}
PROMPTS, REPLIES = 4, 8
task = slicerl.make_env(slicerl.EnvConfig(type="arithmetic"))


def play(trainer: slicerl.Trainer, problems: list[slicerl.Problem], n: int) -> tuple:
    """Returns the prompts, their replies, and the rewards: 0.5 if right, 1 if it also stopped."""
    prompts = [trainer.encode(problem.messages) for problem in problems]
    groups = trainer.sample(prompts, n)
    rewards = np.zeros((len(problems), n))
    for row, problem, replies in zip(rewards, problems, groups, strict=True):
        for column, reply in enumerate(replies):
            is_right = re.findall(r"-?\d+(?:\.\d+)?", reply.text)[-1:] == [str(problem.answer)]
            row[column] = is_right * (1.0 if reply.finish == "stop" else 0.5)
    return prompts, groups, rewards


def train(trainer: slicerl.Trainer) -> None:
    while trainer.step < trainer.config.steps:
        problems = random.Random(trainer.step).sample(task.problems("train"), PROMPTS)
        prompts, groups, rewards = play(trainer, problems, REPLIES)
        spreads = rewards.std(1, ddof=1, keepdims=True) + 1e-6
        advantages = (rewards - rewards.mean(1, keepdims=True)) / spreads
        datums = []
        for row, column in np.argwhere(advantages):  # Without an advantage there is no gradient.
            prompt, reply = prompts[row], groups[row][column]
            zeros, length = [0.0] * len(prompt), len(reply.tokens)
            weights = zeros + [1 / (rewards.size * length)] * length
            tokens, logprobs = prompt + reply.tokens, zeros + reply.logprobs
            datums.append(slicerl.Datum(tokens, weights, advantages[row, column], logprobs))
        trainer.forward_backward(datums, loss="ppo")
        trainer.optim_step()
        trainer.sync()
        trainer.log({"reward": rewards.mean()})
        print(f"step {trainer.step}  reward {rewards.mean():.2f}")


if __name__ == "__main__":
    with slicerl.open_trainer(config) as trainer:
        train(trainer)
        print(f"held-out reward {play(trainer, task.problems('eval'), 4)[2].mean():.2f}")
