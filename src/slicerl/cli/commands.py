"""The `slicerl` commands, and how their errors become a message and an exit status.

Each command imports what it needs when it runs, so that --help is instant.
"""

import contextlib
import functools
import importlib.util
import json
import os
import select
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TextIO

import click

from slicerl.cli.flags import Flags, SettingsCommand
from slicerl.config.settings import Flat
from slicerl.errors import AlarmError, InputError, RunError, raise_all
from slicerl.monitor.output import discard, ignoring_output_errors
from slicerl.redaction import redacted, without_secrets

_COUNT = click.IntRange(min=1)


class _AbbreviableCommand(click.Command):
    """A command that accepts an unambiguous prefix of an option, such as --adapt for --adapter."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [name for param in self.get_params(ctx) for name in param.opts]
        words = list(args)
        for index, word in enumerate(args):
            if word == "--" or word in getattr(self, "commands", ()):
                break
            start, equals, value = word.partition("=")
            matches = [name for name in options if name.startswith(start)]
            if start.startswith("--") and len(matches) == 1:
                words[index] = matches[0] + equals + value
        return super().parse_args(ctx, words)


class _OrderedGroup(_AbbreviableCommand, click.Group):
    """A group whose help lists the commands in the order in which they are defined."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_OrderedGroup)
@click.version_option(package_name="slicerl", message="slicerl %(version)s")
def slicerl() -> None:
    """Asynchronous reinforcement learning for language models on TPU pods."""


def _plain_command(function: Callable[..., None]) -> click.Command:
    """Registers a command that takes no settings, and prints the warnings that it logs."""

    @functools.wraps(function)
    def command(**arguments: object) -> None:
        from slicerl.monitor.progress import showing_logs

        with showing_logs():
            function(**arguments)

    return slicerl.command(cls=_AbbreviableCommand)(command)


def _experiment_command(function: Callable[..., None]) -> click.Command:
    """Registers a command that takes an experiment and any setting, as its argument `flags`."""
    return slicerl.command(
        cls=SettingsCommand,
        options_metavar="[EXPERIMENT] [--dotted.name VALUE]...",
        epilog="EXPERIMENT is a YAML file, or a Python script that defines `config`.",
    )(function)


@_experiment_command
def train(flags: Flags) -> None:
    """Check an experiment, then train. Using the same run_dir again resumes the run."""
    from slicerl.driver import launch

    with ignoring_output_errors():
        launch.train(flags.experiment())


@_experiment_command
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def check(flags: Flags, as_json: bool) -> None:
    """Find in seconds what would fail the run. Starts no Ray and uses no accelerator."""
    from slicerl.preflight import summary
    from slicerl.preflight.check import Findings, check

    found = Findings()
    with found.collecting(), contextlib.redirect_stdout(sys.stderr):
        experiment = flags.experiment()
        found = check(experiment.values, experiment.env, folder=experiment.folder)
    if as_json:
        findings = summary.as_json(found)
        print(json.dumps(findings | {"warnings": redacted(findings["warnings"])}))
    else:
        for line in filter(None, summary.describe(found).split("\n")):
            # The quoted lines are the prompt, exactly as the model sees it.
            _say(line, is_verbatim=line.startswith("  | "))
        for warning in found.warnings:
            _say(f"Warning: {warning}")
        if not found.errors:
            _say("No problems found.")
    raise_all(found.errors)


@_experiment_command
@click.option("--json", "as_json", is_flag=True, help="Print the scores and replies as JSON.")
@click.option(
    "--against",
    metavar="MODEL",
    help="Compare problem by problem with this model, or with a .json file of --json's output.",
)
def eval_command(flags: Flags, as_json: bool, against: str | None) -> None:
    """Score model.name on the evaluation split. Prints the mean reward and pass@k.

    In place of EXPERIMENT, RUN_DIR[@STEP] scores that checkpoint with the run's own settings.
    Those that run code, such as a grader's file, must be given again as flags.
    """
    from slicerl.driver.evaluation import describe, evaluate
    from slicerl.driver.stored_experiment import of_run

    with contextlib.redirect_stdout(sys.stderr):
        overrides = flags.overrides()
        paths = flags.paths(at_most=1)
        stored = of_run(paths[0], overrides) if paths else None
        result = evaluate(stored or flags.experiment(), against)
    if as_json:
        print(json.dumps(result))
    else:
        _say(describe(result))


@_experiment_command
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
@click.option(
    "--reply-tokens",
    type=int,
    metavar="N",
    help="The median reply. The plan then also models the run's time and chip-hours.",
)
@click.option("--price-per-chip-hour", type=float, metavar="P", help="Also model the run's cost.")
@click.option(
    "--search",
    metavar="GENERATION",
    help="Rank the slices and numbers of workers of a TPU generation, such as v6e, by cost.",
)
def plan(
    flags: Flags,
    as_json: bool,
    reply_tokens: int | None,
    price_per_chip_hour: float | None,
    search: str | None,
) -> None:
    """Say whether a run fits its TPU slices, what it costs, and what to rent. Needs no TPU."""
    from slicerl.plan.forecast import Assumptions
    from slicerl.plan.planner import make_plan
    from slicerl.plan.search import rank_options
    from slicerl.preflight.check import job_from_config_json

    experiment = flags.experiment()
    job = job_from_config_json(experiment.values, experiment.env)
    assumed = None
    if (reply_tokens, price_per_chip_hour, search) != (None, None, None):
        assumed = Assumptions.of(job, reply_tokens, price_per_chip_hour)
    if assumed and search is not None:
        ranking = rank_options(job, search, assumed)
        _say(json.dumps(ranking.as_json()) if as_json else ranking.as_text())
        return
    planned = make_plan(job, lambda news: print(news, file=sys.stderr), assumed)
    _say(json.dumps(planned.as_json()) if as_json else planned.as_text())
    planned.require_fit()


@_experiment_command
@click.option(
    "--for",
    "provider",
    type=click.Choice(["gcp", "kuberay"]),
    required=True,
    help="gcp: a file for `ray up`. kuberay: a manifest for GKE.",
)
@click.option("--project", default="PROJECT_ID", help="For gcp: the project's id.")
@click.option("--zone", help="Default: one that has the learner's generation.")
@click.option("--image", default="IMAGE", help="For kuberay: the image of infra/Dockerfile.")
@click.option("--name", default="slicerl", show_default=True, help="The cluster's name.")
@click.option("--on-demand", is_flag=True, help="Slices that are not spot ones.")
@click.option(
    "--extra",
    "extras",
    type=click.Choice(["gym", "tinker", "verifiers"]),
    multiple=True,
    help="An extra for the nodes, besides the one that env.type needs.",
)
def infra(
    flags: Flags,
    provider: str,
    project: str,
    zone: str | None,
    image: str,
    name: str,
    on_demand: bool,
    extras: tuple[str, ...],
) -> None:
    """Print the YAML of a cluster that has the experiment's slices and extras."""
    from slicerl.cluster.infra.manifest import Site, manifest
    from slicerl.config import settings
    from slicerl.monitor.progress import showing_logs

    site = Site(name=name, project=project, zone=zone, image=image, spot=not on_demand)
    config = settings.build(flags.experiment().values)
    with showing_logs():
        text = manifest(config, provider, site, extras)
    print(text.rstrip())


@_experiment_command
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def selftest(flags: Flags, as_json: bool) -> None:
    """Check, time and tune the kernels on this host's devices, or on the named slices."""
    from slicerl.driver.selftest import self_test
    from slicerl.selftest.report import as_text

    with contextlib.redirect_stdout(sys.stderr):
        result = self_test(flags.experiment())
    _say(json.dumps(result) if as_json else as_text(result))
    if not result["ok"]:
        raise RunError("The self-test failed.")


@_plain_command
@click.argument("run_dir")
@click.argument("out_dir")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    default="float32",
    show_default=True,
)
@click.option("--adapter", is_flag=True, help="For a LoRA run: a PEFT adapter, not a merged model.")
@click.option(
    "--step",
    metavar="N|best",
    help="The checkpoint after N steps, or the best one. Default: the newest.",
)
@click.option(
    "--format",
    type=click.Choice(["huggingface", "levanter"]),
    default="huggingface",
    show_default=True,
    help="levanter: a checkpoint that Levanter's load_checkpoint reads, at the subpath model.",
)
def export(
    run_dir: str, out_dir: str, dtype: str, adapter: bool, step: str | None, format: str
) -> None:
    """Write a checkpoint as a Hugging Face model, or for Levanter. OUT_DIR is new or empty."""
    from slicerl.checkpoints.export import export
    from slicerl.checkpoints.store import parse_choice

    # Levanter starts JAX, which must not take the accelerator from a live run.
    os.environ["JAX_PLATFORMS"] = "cpu"
    choice = None if step is None else parse_choice(step)
    steps = export(run_dir, out_dir, dtype, adapter, choice, format)
    _say(f"Wrote the weights after {steps} steps to {out_dir}")


@_plain_command
@click.argument("run_dir")
@click.option(
    "--keys",
    "key_lists",
    multiple=True,
    metavar="KEY,...",
    help="Only these, as in 'reward,env/*,eval_reward'.",
)
@click.option("--table", "as_table", is_flag=True, help="Print a table to read.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def metrics(run_dir: str, key_lists: tuple[str, ...], as_table: bool, as_csv: bool) -> None:
    """Print the metrics of a run, as one line of JSON for each step.

    Steps that were rolled back are left out.
    """
    from slicerl.monitor import text
    from slicerl.rundir.history import History

    _at_most_one(table=as_table, csv=as_csv)
    rows = History.open(run_dir).metrics()
    if patterns := [key.strip() for key in ",".join(key_lists).split(",") if key.strip()]:
        keys = text.matching_keys(rows, patterns)
        rows = [{key: row.get(key) for key in keys} for row in rows]
    else:
        keys = text.default_keys(rows) if as_table else text.all_keys(rows)

    if as_csv:
        text.write_csv(rows, keys, sys.stdout)
    else:
        for line in text.format_table(rows, keys) if as_table else map(json.dumps, rows):
            print(line)


@_plain_command
@click.argument("run_dir")
@click.option("--step", type=int, help="Only this step.")
@click.option("--last", is_flag=True, help="Only the newest step.")
@click.option("--problem", metavar="ID", help="Only the replies to this problem.")
@click.option("--worst", type=_COUNT, metavar="N", help="Only the N with the lowest reward.")
@click.option("--best", type=_COUNT, metavar="N", help="Only the N with the highest reward.")
@click.option("--eval", "is_eval", is_flag=True, help="Show evaluations, not training steps.")
@click.option("--eval-set", metavar="NAME", help="The replies on this evaluation set.")
@click.option(
    "--regressed",
    is_flag=True,
    help="The held-out problems that got worse by --step, or by the newest evaluation.",
)
@click.option(
    "--against",
    type=int,
    metavar="STEP",
    help="For --regressed: the evaluation to compare with. Default: the first.",
)
@click.option("--json", "as_json", is_flag=True, help="A line for each sequence, with its tokens.")
def rollouts(
    run_dir: str,
    step: int | None,
    last: bool,
    problem: str | None,
    worst: int | None,
    best: int | None,
    is_eval: bool,
    eval_set: str | None,
    regressed: bool,
    against: int | None,
    as_json: bool,
) -> None:
    """Show a run's transcripts, with the reward of each and its parts."""
    from slicerl.monitor.replies import Replies, Selection, print_regressions, print_replies
    from slicerl.rundir.history import History

    _at_most_one(step=step is not None, last=last)
    _at_most_one(worst=worst, best=best)
    _at_most_one(regressed=regressed, best=best)
    if against is not None and not regressed:
        raise InputError("--against says what --regressed compares with.", "Add --regressed.")
    is_held_out = is_eval or regressed or eval_set is not None
    replies = Replies(History.open(run_dir), "eval" if is_held_out else "train")
    selection = Selection(problem=problem, eval_set=eval_set, worst=worst, best=best)
    if regressed:
        print_regressions(replies, selection, against, step, as_json=as_json)
    else:
        print_replies(replies, selection, replies.select_steps(step, last), as_json=as_json)


@_plain_command
@click.argument("run_dir", nargs=-1, required=True)
@click.option("--out", metavar="FILE", help="Where the page goes.")
def report(run_dir: tuple[str, ...], out: str | None) -> None:
    """Write one self-contained HTML page about a run, or one that compares several.

    A single run's page goes into its directory, and a comparison into the current directory.
    """
    from slicerl.monitor.report.page import report_on

    _say(report_on(run_dir, out))


@_experiment_command
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="Any host but loopback needs --api-key."
)
@click.option(
    "--api-key", envvar="SLICERL_API_KEY", show_envvar=True, help="The key that clients must send."
)
@click.option("--tinker", is_flag=True, help="Serve the Tinker SDK, which also trains the model.")
def serve(flags: Flags, port: int, host: str, api_key: str | None, tinker: bool) -> None:
    """Serve model.name through OpenAI's and Anthropic's APIs, or Tinker's. Ctrl-C ends it."""
    from slicerl.monitor.progress import showing_logs

    if not tinker:
        from slicerl.driver.serving import serve as serve_model
    elif importlib.util.find_spec("tinker"):
        from slicerl.tinker.server import serve as serve_model
    else:
        raise InputError(
            "--tinker needs the tinker package.",
            "Install the tinker extra: `uv run --extra tinker slicerl ...`, or "
            "`pip install '.[tinker]'`.",
        )
    with showing_logs():
        values = flags.experiment().values
        serve_model(values, host, port, api_key, lambda url: _say(f"Serving at {url}"))


@_plain_command
@click.argument("folder", type=Path)
def init(folder: Path) -> None:
    """Write a small working experiment to start from. It has a script, data and a grader."""
    from slicerl.cli.starter import write_starter

    script = write_starter(folder)
    _say(f"Wrote {script}, with its data and grader.")
    _say(f"Next: slicerl check {script}, then slicerl train {script}")


def run(words: Sequence[str] | None = None) -> NoReturn:
    """Runs `slicerl` with these arguments, or with those of the process, and exits."""
    words = sys.argv[1:] if words is None else words
    with_exit_status(lambda: _invoke(slicerl, "slicerl", words or ["--help"]))
    sys.exit(0 if words else 2)


def run_script(argv: Sequence[str], launch: Callable[[Flat], object]) -> None:
    """Parses an experiment script's command line, which has only settings, and calls `launch`."""

    @click.command(cls=SettingsCommand, options_metavar="[--dotted.name VALUE]...")
    def script(flags: Flags) -> None:
        """Check this experiment, then train. Using the same run_dir again resumes the run."""
        overrides = flags.overrides()
        flags.paths(at_most=0)
        launch(overrides)

    with_exit_status(lambda: _invoke(script, f"python {argv[0]}", argv[1:]))


def with_exit_status(command: Callable[[], None]) -> None:
    """Runs `command`. If it raises one of our errors, prints that and exits with its status."""
    try:
        command()
        print(end="", flush=True)
    except InputError as error:
        _fail(error, 2)
    except AlarmError as error:
        _fail(error, 3)
    except RunError as error:
        _fail(error, 1)
    except KeyboardInterrupt:
        _fail("Stopped. Run the same command again to resume.", 1)
    except BrokenPipeError:
        if _has_reader():
            raise
        discard(sys.stdout)  # The reader has had enough, as with `| head`.
    except Exception:
        sys.excepthook = _print_traceback  # Ray stores what a job prints.
        raise


def _invoke(command: click.Command, name: str, words: Sequence[str]) -> None:
    """Runs a click command. `command.main` would print errors and choose exit statuses itself."""
    try:
        with command.make_context(
            name, list(words), help_option_names=["-h", "--help"], max_content_width=100
        ) as context:
            command.invoke(context)
    except click.exceptions.Exit:  # After --help or --version.
        pass
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else name
        raise InputError(error.format_message(), f"See `{path} --help`.") from None


def _has_reader() -> bool:
    """Whether standard output is still open at its other end."""
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR | select.POLLHUP)
    return not poll.poll(0)


def _fail(message: object, status: int) -> NoReturn:
    with ignoring_output_errors():
        _say(f"slicerl: {message}", sys.stderr)
    sys.exit(status)


def _print_traceback(_kind: object, error: BaseException, _traceback: object) -> None:
    _say("".join(traceback.format_exception(error)).rstrip(), sys.stderr)


def _say(text: str, file: TextIO | None = None, *, is_verbatim: bool = False) -> None:
    """Prints `text` without secrets, and with control characters escaped."""
    from slicerl.monitor.text import escape_controls

    print(escape_controls(text if is_verbatim else without_secrets(text)), file=file, flush=True)


def _at_most_one(**flags: object) -> None:
    given = [f"--{name}" for name, value in flags.items() if value]
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} do not go together.", "Give one of them.")
