"""Two lessons, on two CPU cores: sums of two numbers, and once those go well, sums of three."""

import itertools
import random

import slicerl


def sums(terms: int, largest: int) -> slicerl.Dataset:
    """Returns a task of sums. A held-out sum is not trained on in any order of its terms."""
    chosen = list(itertools.combinations_with_replacement(range(1, largest + 1), terms))
    random.Random(0).shuffle(chosen)
    rows = []
    for numbers in chosen:
        written = " + ".join(map(str, numbers))
        rows.append({"question": f"What is {written}?", "answer": sum(numbers)})
    return slicerl.Dataset(train=rows[30:], eval=rows[:30], grader="math_answer")


env = slicerl.Mixture(
    {
        "two": slicerl.Lesson(sums(terms=2, largest=20)),
        "three": slicerl.Lesson(sums(terms=3, largest=9), after={"two": 0.6}),
    },
    adaptive=True,
)
config = slicerl.Config(
    run_dir="runs/curriculum",
    steps=30,
    model=slicerl.ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    sampling=slicerl.SamplingConfig(
        prompts_per_step=4, group_size=8, max_prompt_tokens=64, max_new_tokens=16
    ),
    learner=slicerl.LearnerConfig(learning_rate=1e-5),
    eval=slicerl.EvalConfig(samples=4),
)

if __name__ == "__main__":
    slicerl.main(config, env)
