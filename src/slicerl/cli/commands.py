"""The command line. Each command imports what it needs when it runs, so that --help is instant."""

import argparse
import contextlib
import json
import os
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from slicerl.errors import AlarmError, InputError, RunError, raise_all

if TYPE_CHECKING:
    from slicerl.driver.experiment import Experiment


def run(words: Sequence[str] | None = None) -> NoReturn:
    words = sys.argv[1:] if words is None else words
    parser = _parser()
    if not words:
        parser.print_help()
        sys.exit(2)

    def command() -> None:
        own, flags = _split(words) if words[0] in _TAKE_SETTINGS else (words, [])
        arguments = parser.parse_args(own)
        arguments.flags = flags
        arguments.command(arguments)

    with_exit_status(command)
    sys.exit(0)


def with_exit_status(command: Callable[[], None]) -> None:
    """Turns the failures that explain themselves into a message and an exit status."""
    from slicerl.monitor.text import harmless

    try:
        command()
        sys.stdout.flush()
    except (InputError, AlarmError, RunError) as error:
        print(f"slicerl: {harmless(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 3 if isinstance(error, AlarmError) else 1)
    except KeyboardInterrupt:
        print("slicerl: Stopped. Run the same command again to resume.", file=sys.stderr)
        sys.exit(1)
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def settings_help() -> str:
    from slicerl.config.settings import SETTINGS

    lines = ["settings, each given as --dotted.name value:"]
    for name, setting in SETTINGS.items():
        if not setting.metadata.get("code"):
            choices = "|".join(setting.metadata.get("choices", ()))
            lines.append(
                f"  --{name} {choices}".rstrip() + f"  (default: {json.dumps(setting.default)})"
            )
            lines += textwrap.wrap(
                setting.metadata["help"], 100, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
    return "\n".join(lines)


_TAKE_SETTINGS = ("train", "check", "plan", "eval")
_SWITCHES = ("-h", "--help", "--json")


def _split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Takes the settings out, since argparse would misread a value that starts with a dash."""
    own, flags = [], []
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("--") or word in _SWITCHES:
            own.append(word)
            continue
        flags.append(word)
        if "=" not in word and (value := next(remaining, None)) is not None:
            flags.append(value)
    return own, flags


class _Parser(argparse.ArgumentParser):
    takes_settings = False

    def format_help(self) -> str:
        return super().format_help() + (f"\n{settings_help()}\n" if self.takes_settings else "")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}.", f"See `{self.prog} --help`.")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"slicerl {version('slicerl')}")
        parser.exit()


def _parser() -> _Parser:
    parser = _Parser(
        "slicerl",
        description="Asynchronous reinforcement learning for language models on TPU pods.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[argparse.Namespace], None]) -> _Parser:
        sub = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        sub.set_defaults(command=command)
        if name in _TAKE_SETTINGS:
            sub.takes_settings = True
            sub.add_argument(
                "experiment",
                nargs="?",
                help="a YAML file, or a Python script that defines `config`",
            )
        return sub

    add("train", _train)
    add("check", _check).add_argument(
        "--json", action="store_true", help="print the findings as JSON"
    )
    add("eval", _evaluate).add_argument(
        "--json", action="store_true", help="print the scores and replies as JSON"
    )
    add("plan", _plan).add_argument("--json", action="store_true", help="print the plan as JSON")
    export = add("export", _export)
    export.add_argument("run_dir")
    export.add_argument("out_dir", help="a new or empty folder")
    export.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    export.add_argument(
        "--adapter", action="store_true", help="for a LoRA run: a PEFT adapter, not a merged model"
    )
    add("metrics", _metrics).add_argument("run_dir")
    rollouts = add("rollouts", _rollouts)
    rollouts.add_argument("run_dir")
    rollouts.add_argument("--step", type=int, help="only this step")
    rollouts.add_argument(
        "--json", action="store_true", help="one line of JSON for each sequence, with its tokens"
    )
    add("report", _report).add_argument("run_dir")
    add("init", _init).add_argument("folder", type=Path)
    return parser


def _experiment(arguments: argparse.Namespace) -> "Experiment":
    from slicerl.driver.experiment import load

    with contextlib.redirect_stdout(sys.stderr):  # What a script prints must not get into the JSON.
        return load(arguments.experiment, arguments.flags)


def _train(arguments: argparse.Namespace) -> None:
    """Check an experiment, then train. The same run_dir again resumes."""
    from slicerl.driver.launch import train

    train(_experiment(arguments))


def _check(arguments: argparse.Namespace) -> None:
    """Find in seconds what would fail the run. Starts no Ray and uses no accelerator."""
    from slicerl.monitor.text import harmless
    from slicerl.preflight.check import Findings, check
    from slicerl.preflight.outline import as_json, describe

    found = Findings()
    with found.collecting(), contextlib.redirect_stdout(sys.stderr):
        experiment = _experiment(arguments)
        found = check(experiment.values, experiment.env)
    if arguments.json:
        print(json.dumps(as_json(found)))
    else:
        lines = [describe(found), *(f"Warning: {warning}" for warning in found.warnings)]
        print(
            harmless(
                "\n".join(filter(None, [*lines, "" if found.errors else "No problems found."]))
            )
        )
    raise_all(found.errors)


def _evaluate(arguments: argparse.Namespace) -> None:
    """Score model.name on the evaluation split: mean reward and pass@k."""
    from slicerl.driver.launch import evaluate
    from slicerl.monitor.progress import scores_line
    from slicerl.monitor.text import harmless, number

    with contextlib.redirect_stdout(sys.stderr):
        record = evaluate(_experiment(arguments))
    scores = record["scores"]
    if arguments.json:
        print(json.dumps(scores | {"examples": record["examples"]}))
        return
    print(f"{harmless(scores_line(scores))} on {scores['problems']} problems")
    shares = [name for name in scores if name.startswith("pass@") or name == "truncated"]
    print(
        ", ".join(f"{name} {number(scores[name])}" for name in shares)
        + f", {scores['ungraded']} not graded"
    )


def _report(arguments: argparse.Namespace) -> None:
    """Write one self-contained HTML page about a run into its directory."""
    from slicerl.monitor.report.page import write_report

    print(write_report(arguments.run_dir))


def _init(arguments: argparse.Namespace) -> None:
    """Write a small working experiment to start from: a script, data and a grader."""
    from slicerl.cli.starter import write_starter

    script = write_starter(arguments.folder)
    print(
        f"Wrote {script}, with its data and grader. Next: slicerl check {script}, then slicerl train {script}"
    )


def _plan(arguments: argparse.Namespace) -> None:
    """Compile the programs for the named TPU slices with no TPU, and say whether they fit."""
    from slicerl.monitor.text import harmless
    from slicerl.plan.planner import plan
    from slicerl.plan.text import as_text

    experiment = _experiment(arguments)
    planned = plan(experiment.values, experiment.env, lambda news: print(news, file=sys.stderr))
    print(
        json.dumps(planned.as_json()) if arguments.json else harmless(as_text(planned)), flush=True
    )
    planned.require_fit()


def _export(arguments: argparse.Namespace) -> None:
    """Write the newest checkpoint as a Hugging Face model folder."""
    from slicerl.driver.export import export

    step = export(arguments.run_dir, arguments.out_dir, arguments.dtype, arguments.adapter)
    print(f"Wrote the weights after {step} steps to {arguments.out_dir}")


def _metrics(arguments: argparse.Namespace) -> None:
    """Print one line of JSON for each step that made the current weights."""
    from slicerl.rundir.history import History

    for row in History.open(arguments.run_dir).metrics():
        print(json.dumps(row))


def _rollouts(arguments: argparse.Namespace) -> None:
    """Show the transcripts of those steps."""
    from slicerl.monitor.text import harmless, number, transcript
    from slicerl.rundir.history import History

    for row in History.open(arguments.run_dir).rollouts(arguments.step):
        if arguments.json:
            print(json.dumps(row))
        elif row["part"] == 0:
            where = f"step {row['step']}, group {row['index']}, sample {row['sample']}, problem {row['problem']}"
            error = f" ({row['error']})" if row["error"] else ""
            print(
                harmless(f"{where}: reward {number(row['reward'])}{error}, finish: {row['finish']}")
            )
            print(transcript(row["messages"]), end="\n\n")
