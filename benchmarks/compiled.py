"""Compiles the engines' programs for H100s on a host with no GPU, and says what they cost.

    uv run --group cuda-compiler benchmarks/compiled.py benchmarks/configs/qwen3-1.7b 8,8,256,768

The folder needs only config.json. The workload is GROUPS,SAMPLES,PROMPT,NEW, and any setting may
follow as a flag. The last line is a JSON object with all figures. They are for one chip, and for
one microbatch or one step of decoding, halfway through the replies. Nothing is run, so each time
is modelled. docs/planning.md says how.
"""

import dataclasses
import importlib.util
import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import hlo
import hlo_costs
import numpy as np
from hlo_costs import Launch, Pool, Work

from slicerl.cli.flags import Flags, SettingsCommand
from slicerl.devices.backend import environment
from slicerl.devices.hardware import GIB, Hardware, MeshShape
from slicerl.errors import InputError
from slicerl.learner.budget import Budget, divide
from slicerl.learner.packing import pack
from slicerl.learner.sizes import LearnerSizes, learner_memory, learner_sizes
from slicerl.plan.target import absent_gpus, without_chips
from slicerl.preflight.check import job_from_config_json
from slicerl.sampler.sizes import SamplerSizes, sampler_memory, sampler_sizes
from slicerl.types import Datum
from slicerl.worker.job import Job

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from slicerl.plan.programs import Program, Workload

H100 = Path(__file__).with_name("h100.txtpb")
H100_GIB = 0.94 * 79.18
"""What JAX is given of an H100's memory."""

type Figures = dict[str, Any]


def has_compiler() -> bool:
    return importlib.util.find_spec("jax_cuda13_plugin") is not None


def make_job(
    folder: str, workload: str, settings: dict[str, Any], chips: int, layers: int | None = None
) -> Job:
    names = "prompts_per_step", "group_size", "max_prompt_tokens", "max_new_tokens"
    if len(workload.split(",")) != len(names):
        raise InputError(f"{workload!r} is not a workload.", "Write GROUPS,SAMPLES,PROMPT,NEW.")
    sampling = {f"sampling.{n}": size for n, size in zip(names, workload.split(","), strict=True)}
    given = {"model.name": str(Path(folder).resolve())} | sampling | settings
    # A group of one teaches nothing and is refused, but it has a cost like any other.
    is_single = given["sampling.group_size"] == "1"
    # The settings are checked against this host, so it has to seem to have as many devices.
    with environment({"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(chips)}):
        job = job_from_config_json(given | ({"sampling.group_size": 2} if is_single else {}))
    if is_single:
        single = dataclasses.replace(job.config.sampling, group_size=1)
        job = dataclasses.replace(job, config=dataclasses.replace(job.config, sampling=single))
    model = dataclasses.replace(job.architecture, layers=job.architecture.layers[:layers])
    return dataclasses.replace(job, source=dataclasses.replace(job.source, architecture=model))


@dataclass(frozen=True)
class Report:
    """Compiles the `programs` that are named, or all, and lists the `top` of their launches."""

    programs: tuple[str, ...] = ()
    top: int = 0
    hlo_folder: Path | None = None

    def both(
        self, job: Job, hardware: Hardware, live: int | None = None, shared: bool = False
    ) -> Figures:
        """Each engine has the chips to itself, unless they are `shared`, as on one host."""
        budget = divide(job, hardware) if shared else Budget(hardware, hardware, 0)
        figures = {"available_gib": hardware.room() / GIB, **self._learner(job, budget.learner)}
        return figures | {"sampler": self._sampler(job, budget.sampler, live)}

    def _learner(self, job: Job, hardware: Hardware) -> Figures:
        from slicerl.plan.programs import learner_workload

        sizes = learner_sizes(job, hardware)
        workload = self._chosen(learner_workload(job, sizes, _mesh(sizes.mesh)))
        figures = {"row_tokens": max(sizes.lengths), "layout": dataclasses.asdict(sizes.layout)}
        figures["layout"]["keep"] = sizes.layout.keep.name.lower()
        figures |= _memory(workload, learner_memory(job, hardware))
        rows = _Rows.of(job, sizes)
        for name, program in workload.programs.items():
            is_pass = name == "accumulate"
            work = rows.work if is_pass else Work(model=job.architecture, tokens=0)
            more = rows.figures if is_pass else lambda _: {}
            figures[name] = self._costs(name, program, work, more)
        return figures

    def _sampler(self, job: Job, hardware: Hardware, live: int | None) -> Figures:
        """`decode` is the widest. With fewer replies `live`, `decode_live` is the one they get."""
        from slicerl.plan.programs import sampler_workload

        sizes = sampler_sizes(job, hardware)
        whole = sampler_workload(job, sizes, _mesh(sizes.mesh))
        everyone = min(sizes.widths[-1], math.ceil(job.episodes_per_step / sizes.dp_ranks))
        replies = {"decode": everyone}
        # A name that ends in a width is that of a narrower copy.
        programs = {name: one for name, one in whole.programs.items() if not name[-1].isdigit()}
        if live:
            replies["decode_live"] = min(everyone, math.ceil(live / sizes.dp_ranks))
            width = next(width for width in sizes.widths if width >= replies["decode_live"])
            programs["decode_live"] = whole.programs.get(f"decode_{width}", programs["decode"])
        workload = self._chosen(dataclasses.replace(whole, programs=programs))
        figures = {"slots": sizes.slots, "widths": sizes.widths, "cache_tokens": sizes.pool_tokens}
        figures |= _memory(workload, sampler_memory(job, hardware))
        for name, program in workload.programs.items():
            if name in replies:
                step = _Step(job, sizes, whole, replies[name])
                figures[name] = self._costs(name, program, step.work, step.figures)
            else:
                work = Work(model=job.architecture, tokens=sizes.prefill_tokens)
                prompts = math.ceil(sizes.prefill_tokens / sizes.prompt_tokens)
                pools = _pools(
                    job, whole, sizes, sizes.prefill_tokens, sizes.prefill_tokens, prompts
                )
                work = dataclasses.replace(work, model_chips=sizes.mesh.model, pools=pools)
                figures[name] = self._costs(name, program, work, lambda _: {})
        return figures

    def _chosen(self, workload: "Workload") -> "Workload":
        wanted = {*(self.programs or workload.programs), "decode_live"}
        programs = {name: one for name, one in workload.programs.items() if name in wanted}
        return dataclasses.replace(workload, programs=programs)

    def _costs(
        self, name: str, program: "Program", work: Work, more: Callable[[list[Launch]], Figures]
    ) -> Figures:
        text = program.compiled.as_text() or ""
        if self.hlo_folder:
            self.hlo_folder.mkdir(parents=True, exist_ok=True)
            (self.hlo_folder / f"{name}.hlo").write_text(text)
        launches = hlo_costs.launches(text, work)
        kernels = [launch for launch in launches if launch.kind != "collective"]
        figures = {
            "working_gib": program.working_bytes() / GIB,
            "launches": sum(math.ceil(launch.times) for launch in kernels),
            "tflop": _flops(kernels) / 1e12,
            "gb": _bytes(kernels) / 1e9,
            "gb_outside_matmuls": _bytes_outside_matmuls(kernels) / 1e9,
            "modelled_ms": 1e3 * _seconds(launches),
            **more(launches),
        }
        collectives = _collectives(launches)
        if self.top:
            print(
                f"\n{name}: " + ", ".join(f"{key} {value:,.6g}" for key, value in figures.items())
            )
            _print_busiest(launches, self.top)
            for found in collectives[: self.top]:
                print("  {times:8.0f} x {operation} of {arrays}: {gb:.3f} GB".format(**found))
        return figures | {"collectives": collectives}


@dataclass(frozen=True)
class _Rows:
    """The microbatches of a step in which every prompt and reply is as long as it may be."""

    job: Job
    work: Work
    microbatches: int
    padding: float

    @staticmethod
    def of(job: Job, sizes: LearnerSizes) -> "_Rows":
        sampling = job.config.sampling
        length = sampling.max_prompt_tokens + sampling.max_new_tokens
        zeros = np.zeros(length, np.int32)
        given = dict.fromkeys(("tokens", "weights", "advantages", "sampler_logprobs", "lag"), zeros)
        trained = np.arange(length) >= sampling.max_prompt_tokens
        groups = np.arange(job.episodes_per_step) % sampling.prompts_per_step
        datums = [Datum(**given, trained=trained, group=group) for group in groups]
        batches = pack(datums, sizes.rows, sizes.lengths[-1:], sizes.sparsity).microbatches
        seen = np.concatenate([batch.positions[batch.is_input] for batch in batches]) + 1
        model = job.architecture
        contexts, counts = np.unique(seen, return_counts=True)
        flops = sum(counts * [float(model.attention_matmul_flops(int(n))) for n in contexts])
        parts = len(batches) * sizes.mesh.rows
        tokens = sizes.lengths[-1] / sizes.layout.sequence_parallel
        work = Work(
            model=model,
            tokens=tokens,
            targets=len(datums) * sampling.max_new_tokens / parts,
            attention_flops=flops / (len(model.attentions) * parts * sizes.mesh.model),
            model_chips=sizes.mesh.model,
        )
        return _Rows(job, work, len(batches), 1 - len(seen) / (parts * tokens))

    def figures(self, launches: list[Launch]) -> Figures:
        """The least FLOPs leave out the delta rule, and take attention's backward pass as it is."""
        work = self.work
        model = work.model
        passes = (2 if self.job.lora else 3) + self.job.has_reference
        layers = 2 * passes * model.layer_weights() * work.tokens / work.model_chips
        head = 2 * passes * model.vocab_size * model.hidden * work.targets / work.model_chips
        forward = 2 * len(model.attentions) * work.attention_flops
        backward = _flops(launch for launch in launches if launch.is_backward) or 2 * forward
        least = layers + head + (1 + self.job.has_reference) * forward + backward
        useful = (1 - self.padding) * layers + head + 3 * forward
        seconds = _seconds(launches)
        trained = self.job.episodes_per_step * self.job.config.sampling.max_new_tokens
        return {
            "flops_over_least": _flops(launches) / least,
            "mb_outside_matmuls_per_token": _bytes_outside_matmuls(launches) / work.tokens / 1e6,
            "microbatches": self.microbatches,
            "padding": self.padding,
            "modelled_tokens_per_second": trained / (self.microbatches * seconds),
            "modelled_mfu": useful / seconds / hlo_costs.PEAK_FLOPS,
        }


@dataclass(frozen=True)
class _Step:
    """A step of decoding in which each rank has `replies` live ones, in whole groups."""

    job: Job
    sizes: SamplerSizes
    workload: "Workload"
    replies: int

    @property
    def work(self) -> Work:
        return Work(
            model=self.job.architecture,
            tokens=self.replies,
            model_chips=self.sizes.mesh.model,
            pools=self._pools(),
            steps=self.sizes.decode_steps,
        )

    def figures(self, launches: list[Launch]) -> Figures:
        """The floor is a read of the weights and the live cache, and an update of live states."""
        model = self.job.architecture
        used = model.layer_weights(self.replies) + model.vocab_size * model.hidden
        weights = self.workload.resident["weights"] * min(1, used / model.parameters)
        floor = weights + sum(pool.moved for pool in self._pools())
        moved = _bytes(launch for launch in launches if launch.kind != "collective")
        context = self.sizes.prompt_tokens + self.job.config.sampling.max_new_tokens / 2
        least = self.replies * 2 * (model.layer_weights() + model.vocab_size * model.hidden)
        return {
            "live": self.replies,
            "context": context,
            "flops_over_least": _flops(launches) * self.sizes.mesh.model / least,
            "floor_gb": floor / 1e9,
            "bytes_over_floor": moved / floor,
            "modelled_tokens_per_second": self.replies * self.sizes.dp_ranks / _seconds(launches),
        }

    def _pools(self) -> list[Pool]:
        """A group reads its prompt once."""
        sampling = self.job.config.sampling
        groups = math.ceil(self.replies / sampling.group_size)
        tokens = groups * sampling.max_prompt_tokens + self.replies * sampling.max_new_tokens / 2
        in_window = min(tokens, self.replies * (self.sizes.window or 0))
        return _pools(self.job, self.workload, self.sizes, tokens, in_window, self.replies)


def _pools(
    job: Job,
    workload: "Workload",
    sizes: SamplerSizes,
    tokens: float,
    in_window: float,
    states: int,
) -> list[Pool]:
    """Returns the cache's pools, if so many tokens are read and states are read and written."""
    import jax

    from slicerl.kernels.interface import DeltaState

    moved: Counter[tuple[int, int]] = Counter()
    borrowers = Counter(attention.kv_layer for attention in job.architecture.attentions)
    for number, layer in enumerate(workload.arrays["cache"]):
        for array in jax.tree.leaves(layer):
            entries, *rest = array.sharding.shard_shape(array.shape)
            slides = sizes.window and entries == 1 + sizes.window_pages != 1 + sizes.pages
            pages = (in_window if slides else tokens) / sizes.page_tokens
            live = 2 * states if isinstance(layer, DeltaState) else (1 + borrowers[number]) * pages
            item_bytes = array.dtype.itemsize
            moved[entries * math.prod(rest), item_bytes] += live * math.prod(rest) * item_bytes
    return [Pool(*key, total) for key, total in moved.items()]


def _mesh(shape: MeshShape) -> "Mesh":
    from slicerl.devices.mesh import build_mesh

    return build_mesh(absent_gpus(H100.read_text(), math.prod(shape)), shape)


def _memory(workload: "Workload", estimated: float) -> Figures:
    compiled = sum(workload.resident.values()) + workload.working_bytes()
    return {
        "compiled_gib": compiled / GIB if workload.programs else None,
        "estimated_gib": estimated / GIB,
        "resident_gib": {name: size / GIB for name, size in workload.resident.items() if size},
    }


def _collectives(launches: list[Launch]) -> list[Figures]:
    """Lists each kind of collective with its results, those that move most first."""
    alike = defaultdict(list)
    for launch in launches:
        if operation := launch.instruction.collective:
            alike[operation, " ".join(map(str, hlo.results_of(launch.instruction)))].append(launch)
    found = []
    for (operation, arrays), group in alike.items():
        times = sum(launch.times for launch in group)
        gb = _bytes(group) / 1e9
        found.append({"operation": operation, "arrays": arrays, "times": times, "gb": gb})
    return sorted(found, key=lambda one: -one["gb"])


def _print_busiest(launches: list[Launch], top: int) -> None:
    """Prints the totals of each kind of launch, and then the launches that move most bytes."""
    print(f"  {'launches':>8} {'GB':>8} {'TFLOP':>7} {'ms':>7}")
    for key in (lambda launch: f"all of kind {launch.kind}"), Launch.describe:
        alike = defaultdict(list)
        for launch in launches:
            alike[key(launch)].append(launch)
        for name, group in sorted(alike.items(), key=lambda item: -_bytes(item[1]))[:top]:
            times = sum(launch.times for launch in group)
            costs = f"{_bytes(group) / 1e9:8.3f} {_flops(group) / 1e12:7.2f}"
            print(f"  {times:8.0f} {costs} {1e3 * _seconds(group):7.2f}  {name}")


def _flops(launches: Iterable[Launch]) -> float:
    return sum(launch.times * launch.flops for launch in launches)


def _bytes(launches: Iterable[Launch]) -> float:
    return sum(launch.times * launch.bytes for launch in launches)


def _bytes_outside_matmuls(launches: Iterable[Launch]) -> float:
    return _bytes(launch for launch in launches if launch.kind in ("other", "kernel"))


def _seconds(launches: Iterable[Launch]) -> float:
    return sum(launch.seconds for launch in launches)


def _rounded(figures: Any) -> Any:
    return json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.5g}"))


@click.command(cls=SettingsCommand, help=__doc__)
@click.argument("folder")
@click.argument("workload")
@click.option("--hlo", type=Path, help="A folder to write each compiled program's text to.")
@click.option("--programs", default="", help="Such as accumulate,decode. Default: all.")
@click.option("--chips", default=1, help="The H100s of each engine.")
@click.option("--layers", type=int, help="Keep only the model's first layers.")
@click.option("--live", type=int, help="Also cost a step of decoding with so few replies left.")
@click.option("--shared", is_flag=True, help="Put both engines on the same chips.")
@click.option("--gib", default=H100_GIB, help="The memory that JAX has on each chip.")
@click.option("--top", default=15, help="How many launches to list for each program.")
def main(
    flags: Flags,
    folder: str,
    workload: str,
    hlo: Path | None,
    programs: str,
    chips: int,
    layers: int | None,
    live: int | None,
    shared: bool,
    gib: float,
    top: int,
) -> None:
    if not has_compiler():
        sys.exit(
            "XLA's compiler for GPUs is missing. Run this with `uv run --group cuda-compiler`."
        )
    report = Report(tuple(filter(None, programs.split(","))), top, hlo)
    hardware = Hardware("gpu", chips, int(gib * GIB))
    try:
        flags.paths(at_most=0)
        job = make_job(folder, workload, flags.overrides(), chips, layers)
        with without_chips():
            figures = report.both(job, hardware, live, shared)
    except InputError as error:
        sys.exit(str(error))
    if unknown := set(report.programs) - {*figures, *figures["sampler"]}:
        sys.exit(f"There is no program {min(unknown)!r}. Leave out --programs to see them all.")
    print(json.dumps(_rounded(figures)))


if __name__ == "__main__":
    main()
