"""LoRA on reasoning-gym's chain_sum, with that package's own scorer. It runs on two CPU cores.

Run it with `uv run --extra gym slicerl train experiments/lora_chain_sum.py`.
"""

import slicerl

config = slicerl.Config(
    run_dir="runs/lora-chain-sum",
    steps=20,
    model=slicerl.ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    env=slicerl.EnvConfig(
        type="reasoning_gym",
        task="chain_sum",
        task_args={"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 2},
        # A model this small does not use the tags that the default prompt asks for.
        system_prompt="Answer with one number.",
    ),
    sampling=slicerl.SamplingConfig(
        prompts_per_step=4, group_size=8, max_prompt_tokens=64, max_new_tokens=12
    ),
    learner=slicerl.LearnerConfig(lora_rank=8, learning_rate=3e-4),
    eval=slicerl.EvalConfig(samples=2),
)

if __name__ == "__main__":
    slicerl.main(config)
