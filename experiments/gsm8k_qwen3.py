r"""Qwen3-1.7B on GSM8K: a v5litepod-8 learner and one v5litepod-8 rollout worker.

Each slice is one host, and the model needs no token. docs/tpus.md sets the cluster up.

    ray job submit --working-dir . -- python experiments/gsm8k_qwen3.py \
        --run_dir gs://BUCKET/gsm8k-qwen3
"""

import slicerl

config = slicerl.Config(
    run_dir="runs/gsm8k-qwen3",
    steps=200,
    checkpoint_minutes=15,  # Spot slices are taken away at any time.
    # Thinking would often outlast max_new_tokens.
    model=slicerl.ModelConfig(name="Qwen/Qwen3-1.7B", template_args={"enable_thinking": False}),
    env=slicerl.EnvConfig(
        train="hub:openai/gsm8k:main:train",
        eval="hub:openai/gsm8k:main:test",
        prompt_template="{question}\nWork step by step, and put the final answer in \\boxed{}.",
        grader="math_answer",
    ),
    sampling=slicerl.SamplingConfig(
        prompts_per_step=32, group_size=8, max_prompt_tokens=384, max_new_tokens=640
    ),
    learner=slicerl.LearnerConfig(learning_rate=2e-6, warmup_steps=10),
    eval=slicerl.EvalConfig(every=25, temperature=0),
    cluster=slicerl.ClusterConfig(learner_slice="v5litepod-8", rollout_slice="v5litepod-8"),
)

if __name__ == "__main__":
    slicerl.main(config)
