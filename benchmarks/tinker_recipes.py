"""Runs three recipes of the unmodified Tinker cookbook against `slicerl serve --tinker`.

    uv venv ../cookbook && uv pip install --python ../cookbook tinker-cookbook==0.8.1
    uv run --extra tinker benchmarks/tinker_recipes.py ../cookbook/bin/python FOLDER

It writes the data, starts a server on loopback, and scores the model before and after each recipe.
FOLDER gets the data, the logs and the runs.
"""

import argparse
import calendar
import contextlib
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import tinker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVER = ["--model.name", MODEL, "--sampling.max_episode_tokens", "128", "--port", "0"]
# SmolLM2 has the chat format of Qwen3's instruct models. The cookbook does not know its name.
COMMON = [f"model_name={MODEL}", "renderer_name=qwen3_instruct"]
RECIPES = {
    "supervised": "chat_sl.train dataset=dates.jsonl batch_size=8 learning_rate=1e-3 max_steps=12",
    "rl": "preference.shorter.train batch_size=2 group_size=8 max_tokens=48 learning_rate=6e-4 "
    "max_steps=12",
    "preferences": "preference.dpo.train dataset=hhh batch_size=4 learning_rate=1e-4 max_steps=8",
}
HELD_OUT = 48


def dates(count: int, seed: int, years: range) -> Iterator[tuple[str, str, str]]:
    """Yields dates in words, in ISO's form, and in that form with day and month swapped."""
    rng = random.Random(seed)
    for _ in range(count):
        year, (month, day) = rng.choice(years), rng.sample(range(1, 13), 2)
        words = f"{calendar.month_name[month]} {day}, {year}"
        yield words, f"{year}-{month:02}-{day:02}", f"{year}-{day:02}-{month:02}"


def write_data(folder: Path) -> None:
    def write(name: str, rows: list[dict]) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    known = list(dates(96, 0, range(1900, 2000)))
    roles = ("user", "assistant")
    turns = [zip(roles, date, strict=False) for date in known]
    write("dates.jsonl", [{"messages": [{"role": r, "content": c} for r, c in t]} for t in turns])
    turn = "\n\nHuman: {}\n\nAssistant: {}".format
    pairs = [
        {"chosen": turn(words, iso), "rejected": turn(words, bad)} for words, iso, bad in known
    ]
    # The recipe takes no file. `datasets` reads a local folder that has its data set's name.
    write("Anthropic/hh-rlhf/train.jsonl", pairs[:32])
    write("Anthropic/hh-rlhf/test.jsonl", pairs[-4:])


def chat(sampler: tinker.SamplingClient, asked: str, reply: str = "") -> tinker.ModelInput:
    """Renders a prompt as the cookbook's renderer does."""
    text = f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n{reply}"
    return tinker.ModelInput.from_ints(sampler.get_tokenizer().encode(text))


def exact_dates(sampler: tinker.SamplingClient) -> float:
    """Returns the share of greedy replies that are just the date in ISO's form."""
    asked = list(dates(HELD_OUT, 1, range(2000, 2030)))
    params = tinker.SamplingParams(max_tokens=12, temperature=0)
    futures = [sampler.sample(chat(sampler, words), 1, params) for words, _, _ in asked]
    said = [sampler.get_tokenizer().decode(one.result().sequences[0].tokens) for one in futures]
    return sum(s == f"{date[1]}<|im_end|>" for s, date in zip(said, asked, strict=True)) / HELD_OUT


def reply_tokens(sampler: tinker.SamplingClient) -> float:
    """Returns the mean length of sampled replies to the recipe's one question."""
    params = tinker.SamplingParams(max_tokens=48, seed=0)
    response = sampler.sample(chat(sampler, "Who are you?"), HELD_OUT, params).result()
    return sum(len(sequence.tokens) for sequence in response.sequences) / HELD_OUT


def lead_of_chosen(sampler: tinker.SamplingClient) -> float:
    """Returns by how much the chosen reply's log-prob exceeds the rejected one's, on average."""
    futures = [
        [sampler.compute_logprobs(chat(sampler, words, reply=reply)) for reply in pair]
        for words, *pair in dates(HELD_OUT // 2, 1, range(2000, 2030))
    ]
    totals = [[sum(future.result()[1:]) for future in pair] for pair in futures]
    return sum(chosen - rejected for chosen, rejected in totals) / len(totals)


SCORES: dict[str, Callable[[tinker.SamplingClient], float]] = {
    "supervised": exact_dates,
    "rl": reply_tokens,
    "preferences": lead_of_chosen,
}


@contextlib.contextmanager
def server(folder: Path, flags: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "slicerl", "serve", "--tinker", "--run_dir", f"{folder}/runs"]
    with subprocess.Popen([*command, *SERVER, *flags], stdout=subprocess.PIPE, text=True) as served:
        try:
            assert served.stdout
            yield next(line for line in served.stdout if line.startswith("Serving at")).split()[-1]
        finally:
            served.terminate()


def run(name: str, python: str, folder: Path) -> None:
    module, *options = RECIPES[name].split()
    options += [*COMMON, f"log_path={folder / name}", "behavior_if_log_dir_exists=raise"]
    began = time.monotonic()
    with (folder / f"{name}.log").open("w") as log:
        command = [python, "-m", f"tinker_cookbook.recipes.{module}", *options]
        subprocess.run(command, cwd=folder, stdout=log, stderr=log, check=True)
    seconds = round(time.monotonic() - began)
    saved = json.loads((folder / name / "checkpoints.jsonl").read_text().splitlines()[-1])
    with tinker.ServiceClient() as service:
        before = SCORES[name](service.create_sampling_client(base_model=MODEL).result())
        after = SCORES[name](service.create_sampling_client(saved["sampler_path"]).result())
    scores = {"before": round(before, 3), "after": round(after, 3)}
    print(json.dumps({"recipe": name, **scores, "seconds": seconds}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("python", help="the Python of the cookbook's environment")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    args, flags = parser.parse_known_args()
    folder = args.folder.absolute()
    write_data(folder)
    with server(folder, flags) as url:
        # Without the base URL, the SDK would call the hosted service.
        os.environ.update(TINKER_BASE_URL=url, TINKER_API_KEY="tml-local")
        for name in args.recipes:
            run(name, os.path.abspath(args.python), folder)


if __name__ == "__main__":
    main()
