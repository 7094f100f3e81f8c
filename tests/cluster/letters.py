"""An experiment for a tiny model: the reward is the share of a reply's letters that are "z"."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import slicerl


@dataclass
class Letters:
    meeting: str | None
    """A folder in which two rollout workers wait for each other, so that both take part."""

    def problems(self, split):
        return [
            slicerl.Problem(str(n), [{"role": "user", "content": str(n)}])
            for n in range(50)
            if split == "train"
        ]

    async def play(self, problem, policy):
        place = os.environ.get("TPU_NAME", "here")
        if self.meeting:
            Path(self.meeting, place).touch()
            while len(os.listdir(self.meeting)) < 2:
                time.sleep(0.2)
        reply = await policy.reply(problem.messages)
        seen = {
            f"on {place}": 1,
            "secrets": len(os.environ.get("HF_TOKEN", "") + os.environ.get("WANDB_API_KEY", "")),
        }
        return slicerl.Score(reply.count("z") / 8, seen)


config = slicerl.Config(
    sampling=slicerl.SamplingConfig(
        prompts_per_step=4,
        group_size=8,
        max_prompt_tokens=16,
        max_new_tokens=8,
        ignore_eos=True,
        slots=16,
    ),
    learner=slicerl.LearnerConfig(learning_rate=1e-2, microbatch_tokens=128),
    cluster=slicerl.ClusterConfig(platform="cpu"),
)
env = Letters(os.environ.get("MEETING"))

if __name__ == "__main__":
    slicerl.main(config, env)
