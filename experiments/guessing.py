"""A game of three turns, on two CPU cores: SmolLM2-135M learns to find a number from hints."""

import slicerl

config = slicerl.Config(
    run_dir="runs/guessing",
    steps=30,
    model=slicerl.ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    env=slicerl.EnvConfig(type="guessing", system_prompt="Answer with one number."),
    sampling=slicerl.SamplingConfig(
        prompts_per_step=4,
        group_size=8,
        max_prompt_tokens=64,
        max_new_tokens=8,
        max_episode_tokens=128,
    ),
    learner=slicerl.LearnerConfig(learning_rate=1e-5),
    eval=slicerl.EvalConfig(samples=4),
)

if __name__ == "__main__":
    slicerl.main(config)
