"""What the speed benchmarks run: SmolLM2-135M in float32 on GSM8K, with replies of fixed length.

The peers import this too, from an environment that has no slicerl.
"""

import json
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    prompts: int
    samples: int
    new_tokens: int
    longest_prompt: int
    fills_prompts: bool = False
    """Whether questions are run together until each prompt is that long."""

    @property
    def sampled_tokens(self) -> int:
        return self.prompts * self.samples * self.new_tokens

    def conversations(self, gsm8k: Path) -> list[list[dict[str, str]]]:
        questions = [
            json.loads(line)["question"] for line in gsm8k.read_text(encoding="utf-8").splitlines()
        ]
        texts = questions[: self.prompts]
        if self.fills_prompts:
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(MODEL)
            empty = tokenizer.apply_chat_template(
                _asking(""), add_generation_prompt=True, return_dict=False
            )
            joined = (
                " ".join(questions[20 * number : 20 * number + 20])
                for number in range(self.prompts)
            )
            texts = [
                tokenizer.decode(tokenizer.encode(text)[: self.longest_prompt - len(empty)])
                for text in joined
            ]
        return [_asking(text) for text in texts]


def length(response: str, answer: object) -> float:
    """The reward. It differs within every group, so that no group is skipped."""
    return len(response)


def _asking(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


WORKLOADS = {
    "reference": Workload(prompts=4, samples=8, new_tokens=64, longest_prompt=96),
    "long_prompts": Workload(
        prompts=1, samples=16, new_tokens=64, longest_prompt=512, fills_prompts=True
    ),
}
