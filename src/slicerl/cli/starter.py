"""Writes a small working experiment to start from."""

from pathlib import Path

from slicerl.errors import InputError

_SCRIPT = '''"""Teach a small model to subtract. Put in rows and a grader of your own."""

from pathlib import Path

import slicerl

HERE = Path(__file__).parent

config = slicerl.Config(
    run_dir=str(HERE / "run"),
    steps=40,
    model=slicerl.ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
    env=slicerl.EnvConfig(
        train=str(HERE / "train.csv"),
        eval=str(HERE / "eval.csv"),
        grader=f"{HERE / 'grader.py'}:grade",
    ),
    sampling=slicerl.SamplingConfig(
        prompts_per_step=4, group_size=8, max_prompt_tokens=128, max_new_tokens=16
    ),
    learner=slicerl.LearnerConfig(learning_rate=1e-5),
    eval=slicerl.EvalConfig(samples=4),
    alarms=slicerl.AlarmConfig(top_reward=1),  # A reply with this reward counts as a pass.
)

if __name__ == "__main__":
    slicerl.main(config)
'''

_GRADER = '''import re


def grade(response: str, answer: str) -> float | None:
    """1 if the reply's last number is the answer. Return None if it cannot be graded."""
    numbers = re.findall(r"-?\\d+", response)
    return float(numbers[-1:] == [answer])
'''

_HEADER = "question,answer\n"


def write_starter(folder: Path) -> Path:
    """Writes the experiment's files into `folder`, replacing none, and returns the script."""
    rows = []
    for a in range(2, 21):
        rows += [f"What is {a} - {b}?,{a - b}\n" for b in range(1, a)]
    held_out = rows[::8]
    del rows[::8]
    files = {
        "experiment.py": _SCRIPT,
        "grader.py": _GRADER,
        "train.csv": "".join([_HEADER, *rows]),
        "eval.csv": "".join([_HEADER, *held_out]),
    }
    for name in files:
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists already.", "Choose a new folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text)
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}.", "Choose a folder that you may write to."
        ) from error
    return folder / "experiment.py"
