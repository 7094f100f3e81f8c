"""What a compiled program costs on an H100 for some work: launches, FLOPs, bytes and time.

The compiler cannot see into a Pallas kernel, nor know what depends on the data. So the work is
stated, and attention, the grouped matmul and the pools of the cache are counted from it.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import hlo

from slicerl.model.architecture import Architecture

PEAK_FLOPS = 989e12
BYTES_PER_SECOND = 3.0e12
"""The rate at which an H100 was measured to copy."""

_FLOPS = {"matmul": 715e12, "attention": 400e12, "gmm": 360e12}
"""The rates at which an H100 was measured to run each kind of kernel."""
_LINK_BYTES_PER_SECOND = 450e9
"""NVLink's published rate in one direction."""
_LAUNCH_SECONDS = 2e-6
_ATTENTION = re.compile("flash|fmha", re.IGNORECASE)
_ATTENTION_MATMULS = {"dq|grad_q": 3, "dkv|grad_k": 4, "backward|bwd": 5, "forward|fwd|fmha": 2}


class Pool(NamedTuple):
    """Some layers' arrays of one size in the cache, and the bytes that kernels move of them all."""

    size: int
    item_bytes: int
    moved: float


@dataclass(frozen=True, kw_only=True)
class Work:
    """What one chip does in one call of a program, or in one step of decoding."""

    model: Architecture
    tokens: float
    """The tokens that go through the layers."""
    targets: float = 0
    """The tokens that the learner's head scores."""
    attention_flops: float = 0
    """Of one matmul of one layer's attention in training, over the pairs that see each other."""
    model_chips: int = 1
    """The chips that share a layer."""
    pools: list[Pool] = field(default_factory=list)
    steps: int = 0
    """The steps of decoding in one call. What is outside their loop is shared among them."""


class Launch(NamedTuple):
    """A kernel or a collective, with the cost of one of the `times` that it runs."""

    instruction: hlo.Instruction
    times: float
    kind: str
    """matmul, gmm, attention, kernel (any other of Pallas's), collective or other."""
    flops: float
    bytes: float

    @property
    def seconds(self) -> float:
        rate = _LINK_BYTES_PER_SECOND if self.kind == "collective" else BYTES_PER_SECOND
        computing = self.flops / _FLOPS.get(self.kind, _FLOPS["matmul"])
        return self.times * (_LAUNCH_SECONDS + max(computing, self.bytes / rate))

    @property
    def is_backward(self) -> bool:
        return self.kind == "attention" and _attention_matmuls(self.instruction) != 2

    def describe(self) -> str:
        """Says what it is, what it makes, and where in the program it comes from."""
        instruction = self.instruction
        inner = [*instruction.called.values()][-1:] if "fusion" in instruction.opcode else []
        roots = [found.opcode for body in inner for found in body if found.opcode not in _DULL]
        name = instruction.kernel or "+".join(dict.fromkeys(roots[-3:])) or instruction.opcode
        source = re.sub(r"jit\(\w*\)/|while/body/|eval_jaxpr/|checkpoint/", "", instruction.source)
        made = " ".join(map(str, hlo.results_of(instruction)[:3]))
        return f"{name} -> {made}  {source[:110]}"


_DULL = ("parameter", "constant", "bitcast", "tuple")


def launches(text: str, work: Work) -> list[Launch]:
    """Returns all that the program with this text launches."""
    entry = hlo.parse(text)
    loops = [instruction for instruction in entry if instruction.opcode == "while"]
    over_steps = max(loops, key=_length) if work.steps else None

    def trips(loop: hlo.Instruction) -> float:
        return work.steps if loop is over_steps else _head_chunks(loop, work)

    def branch(options: list[hlo.Computation]) -> hlo.Computation:
        # The learner's branches skip padding. The sampler's add top-k and top-p, which are off.
        # Evenly loaded experts take no second round.
        inner = (one for body in options for outer in body for one in outer.within())
        is_round = any("gmm" in (one.kernel or "") for one in inner)
        choose = max if work.targets and not is_round else min
        return choose(options, key=lambda body: sum(map(_length, body)))

    found = [(one, times / (work.steps or 1)) for one, times in hlo.launches(entry, trips, branch)]
    uses: Counter[Pool] = Counter()
    for instruction, times in found:
        for pool in _pools_of(instruction, work):
            uses[pool] += times
    return [_launch(instruction, times, work, uses) for instruction, times in found]


def _launch(instruction: hlo.Instruction, times: float, work: Work, uses: Counter[Pool]) -> Launch:
    if instruction.collective:
        moved = max(_bytes(instruction.inputs), _bytes(hlo.results_of(instruction)))
        return Launch(instruction, times, "collective", 0, moved)
    name = instruction.kernel
    if name is None or "cublas" in name or "cub_" in name:
        flops = hlo.matmul_flops(instruction)
        kind = "matmul" if flops else "other"
        return Launch(instruction, times, kind, flops, hlo.bytes_moved(instruction))
    if "gmm" in name:
        return Launch(instruction, times, "gmm", *_gmm_costs(instruction, work))
    arrays = instruction.inputs + instruction.results
    if _ATTENTION.search(name) and work.attention_flops:
        flops = _attention_matmuls(instruction) * work.attention_flops
        return Launch(instruction, times, "attention", flops, _bytes(arrays))
    others = [array for array in arrays if not any(_is_of(array, pool) for pool in work.pools)]
    moved = _bytes(others) + sum(pool.moved / uses[pool] for pool in _pools_of(instruction, work))
    return Launch(instruction, times, "kernel", 0, moved)


def _attention_matmuls(instruction: hlo.Instruction) -> int:
    for pattern, matmuls in _ATTENTION_MATMULS.items():
        if re.search(pattern, instruction.kernel or "", re.IGNORECASE):
            return matmuls
    return 0


def _gmm_costs(instruction: hlo.Instruction, work: Work) -> tuple[float, float]:
    """Returns the FLOPs and bytes of a grouped matmul. Tokens are taken to be routed evenly."""
    experts = work.model.experts
    assert experts is not None
    pairs = work.tokens * experts.chosen / work.model_chips
    reached = 1 - (1 - experts.chosen / experts.count) ** work.tokens
    sides = {experts.inputs(work.model.hidden), experts.width, 2 * experts.width}
    moved, matrices = 0.0, []
    for array in instruction.inputs + instruction.results:
        if len(array.shape) > 2 and sides.issuperset(array.shape[-2:]):
            # Of a stack of all layers' experts, the kernel touches one layer's.
            held = array.size / math.prod(array.shape[-2:])
            moved += reached * array.bytes * min(1, experts.count / held)
            matrices.append(math.prod(array.shape[-2:]))
        else:
            moved += array.bytes * min(1, pairs / array.shape[0] if len(array.shape) == 2 else 1)
    updated = len(re.findall(r"\}: \(\d+", instruction.find(r"aliasing=(.*?\)\})") or ""))
    return 2 * pairs * sum(matrices[: len(matrices) - updated] or matrices), moved


def _head_chunks(loop: hlo.Instruction, work: Work) -> float:
    """Returns the trips of a loop over the head's chunks of tokens. Any other is counted once."""
    whole = work.model.vocab_size
    tokens = 0
    for inner in loop.within() if work.targets else ():
        sides = {side for array in inner.inputs + inner.results for side in array.shape}
        vocabulary = min(sides & {whole, whole // work.model_chips}, default=0)
        if vocabulary and not inner.called and (flops := hlo.matmul_flops(inner)):
            # An adapter's matmuls over the vocabulary are narrower than the head's own.
            tokens = max(tokens, round(flops / (2 * vocabulary * work.model.hidden)))
    return math.ceil(work.targets / tokens) if tokens else 1


def _pools_of(instruction: hlo.Instruction, work: Work) -> list[Pool]:
    """Returns the pools that a kernel reads. One that only stores a token moves just that."""
    reads = instruction.kernel not in (None, "paged_merge", "paged_write")
    arrays = instruction.inputs if reads else []
    return [pool for pool in work.pools if any(_is_of(array, pool) for array in arrays)]


def _is_of(array: hlo.Array, pool: Pool) -> bool:
    return array.bytes == pool.size * pool.item_bytes


def _length(instruction: hlo.Instruction) -> int:
    return sum(1 for _ in instruction.within())


def _bytes(arrays: list[hlo.Array]) -> float:
    return sum(array.bytes for array in arrays)
