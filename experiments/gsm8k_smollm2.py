"""SmolLM2-360M-Instruct on GSM8K, on the TPU chips or GPUs of one host.

It needs no cluster, bucket or token. Run it with `python experiments/gsm8k_smollm2.py`.
"""

import slicerl

config = slicerl.Config(
    run_dir="runs/gsm8k-smollm2",
    steps=200,
    model=slicerl.ModelConfig(name="HuggingFaceTB/SmolLM2-360M-Instruct"),
    env=slicerl.EnvConfig(
        train="hub:openai/gsm8k:main:train",
        eval="hub:openai/gsm8k:main:test",
        prompt_template="{question}\nWork step by step, and end with the final answer.",
        grader="math_answer",
    ),
    # A model this small is seldom right, and a group with no right answer teaches nothing.
    sampling=slicerl.SamplingConfig(
        prompts_per_step=16, group_size=16, max_prompt_tokens=384, max_new_tokens=256
    ),
    learner=slicerl.LearnerConfig(learning_rate=5e-6, warmup_steps=10),
    eval=slicerl.EvalConfig(every=50, problems=256, temperature=0),
)

if __name__ == "__main__":
    slicerl.main(config)
