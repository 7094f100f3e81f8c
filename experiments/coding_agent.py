"""Trains a stock coding agent, mini-swe-agent, to repair functions so that their tests pass.

The whole agent runs in the episode's sandbox, and reaches only the model. It sees one test. Its
solution is graded against all of them in another sandbox, which it cannot touch.

    uv run --no-default-groups --group clients experiments/coding_agent.py

A model wrote the tasks. The model to train must have a chat template with tools.
"""

import slicerl

# Each is a broken function, and its tests.
TASKS = {
    "mean": (
        "def mean(xs):\n    return sum(xs) // len(xs)",
        ["mean([1, 2]) == 1.5", "mean([4]) == 4", "mean([0, 0, 3, 2]) == 1.25"],
    ),
    "clamp": (
        "def clamp(x, low, high):\n    return min(low, max(x, high))",
        ["clamp(5, 0, 9) == 5", "clamp(-1, 0, 9) == 0", "clamp(12, 0, 9) == 9"],
    ),
    "factorial": (
        "def factorial(n):\n    return 0 if n == 0 else n * factorial(n - 1)",
        ["factorial(3) == 6", "factorial(0) == 1", "factorial(5) == 120"],
    ),
    "initials": (
        "def initials(name):\n    return ''.join(word[1] for word in name.split())",
        ["initials('red fox') == 'rf'", "initials('a b c') == 'abc'", "initials('') == ''"],
    ),
    "unique": (
        "def unique(xs):\n    return sorted(set(xs))",
        ["unique([3, 1, 3]) == [3, 1]", "unique([]) == []", "unique([2, 2, 9, 0]) == [2, 9, 0]"],
    ),
    "count_to": (
        "def count_to(n):\n    return list(range(1, n))",
        ["count_to(2) == [1, 2]", "count_to(0) == []", "count_to(4) == [1, 2, 3, 4]"],
    ),
}
HELD_OUT = ("unique", "count_to")
AGENT = [
    "python3",
    "-m",
    "minisweagent",
    "--model",
    "openai/policy",
    "--yolo",
    "--exit-immediately",
]
AGENT_VARIABLES = {
    "MSWEA_CONFIGURED": "true",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


class Repair:
    max_turns = 8

    def problems(self, split: str) -> list[slicerl.Problem]:
        names = [name for name in TASKS if (name in HELD_OUT) == (split == "eval")]
        task = "Repair {} in solution.py. `python test_solution.py` must then pass."
        return [
            slicerl.Problem(name, [{"role": "user", "content": task.format(name)}], TASKS[name])
            for name in names
        ]

    async def play(self, problem: slicerl.Problem, policy: slicerl.Policy) -> slicerl.Score:
        broken, checks = problem.answer
        tests = ["from solution import *", *(f"assert {check}" for check in checks)]
        async with policy.sandbox() as box:
            await box.write("solution.py", broken + "\n")
            await box.write("test_solution.py", "\n".join(tests[:2]) + "\n")
            command = [*AGENT, "--task", problem.messages[0]["content"]]
            result = await box.run(command, env=AGENT_VARIABLES)
            if not policy.sampled_tokens:
                raise slicerl.GradingError(f"The agent did not start: {result.output[-500:]}")
            try:
                solution = await box.read("solution.py")
            except OSError:  # The agent has removed it.
                solution = ""
        return await slicerl.run_tests(policy, solution, "\n".join(tests))


env = Repair()
config = slicerl.Config(
    run_dir="runs/coding_agent",
    steps=20,
    model=slicerl.ModelConfig(name="Qwen/Qwen3-1.7B", template_args={"enable_thinking": False}),
    # Each open episode holds an agent's process, which takes some 300 MiB.
    env=slicerl.EnvConfig(max_open_episodes=32),
    sampling=slicerl.SamplingConfig(
        max_prompt_tokens=2048, max_new_tokens=256, max_episode_tokens=8192
    ),
    eval=slicerl.EvalConfig(samples=8),
)

if __name__ == "__main__":
    slicerl.main(config, env)
