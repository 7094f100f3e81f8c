"""Teach SmolLM2-135M to add and then stop. It takes a few minutes on two CPU cores."""

import slicerl

config = slicerl.Config(
    run_dir="runs/arithmetic",
    steps=60,
    model=slicerl.ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    env=slicerl.EnvConfig(type="arithmetic"),
    sampling=slicerl.SamplingConfig(
        prompts_per_step=4, group_size=8, max_prompt_tokens=128, max_new_tokens=16
    ),
    # Steps of 32 replies are noisy. A rate that falls to zero lets the last weights settle.
    learner=slicerl.LearnerConfig(learning_rate=2e-5, decay="linear"),
    eval=slicerl.EvalConfig(samples=4),
)

if __name__ == "__main__":
    slicerl.main(config)
