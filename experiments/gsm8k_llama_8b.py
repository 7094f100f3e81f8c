r"""Llama-3.1-8B-Instruct on GSM8K: a v5litepod-32 learner and four v5litepod-8 rollout workers.

The model is gated, so the cluster needs an HF_TOKEN. docs/tpus.md sets everything up.

    ray job submit --working-dir . -- python experiments/gsm8k_llama_8b.py \
        --run_dir gs://BUCKET/gsm8k-llama-8b
"""

import slicerl

config = slicerl.Config(
    run_dir="runs/gsm8k-llama-8b",
    steps=200,
    checkpoint_minutes=15,  # Spot slices are taken away at any time.
    model=slicerl.ModelConfig(name="meta-llama/Llama-3.1-8B-Instruct"),
    env=slicerl.EnvConfig(
        train="hub:openai/gsm8k:main:train",
        eval="hub:openai/gsm8k:main:test",
        prompt_template="{question}\nWork step by step, and put the final answer in \\boxed{}.",
        grader="math_answer",
    ),
    sampling=slicerl.SamplingConfig(
        prompts_per_step=64, group_size=8, max_prompt_tokens=512, max_new_tokens=1536
    ),
    learner=slicerl.LearnerConfig(learning_rate=1e-6, warmup_steps=10),
    eval=slicerl.EvalConfig(every=25, temperature=0),
    cluster=slicerl.ClusterConfig(
        learner_slice="v5litepod-32", rollout_slice="v5litepod-8", rollout_workers=4
    ),
)

if __name__ == "__main__":
    slicerl.main(config)
