"""Reads the text of a program that XLA has compiled: what runs how often, and what it touches.

XLA's own cost analysis counts a loop's body once, and all of an array that is only sliced or
updated in place.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

COLLECTIVES = (
    "all-gather",
    "all-reduce",
    "reduce-scatter",
    "all-to-all",
    "ragged-all-to-all",
    "collective-permute",
)

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b([a-z]+\d*\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")
_LAUNCHES_NOTHING = (
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
    "after-all",
    "add-dependency",
    "partition-id",
    "replica-id",
)
_PICKS = ("slice", "dynamic-slice", "gather")
_UPDATES = ("dynamic-update-slice", "scatter")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def item_bytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return int(bits[0]) / 8 if bits else 1

    @property
    def bytes(self) -> float:
        return self.size * self.item_bytes

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True, eq=False, repr=False)
class Instruction:
    """One line of the text. `called` has the computations that it names, roots last."""

    opcode: str
    results: list[Array]
    operands: list["Instruction"]
    attributes: str
    called: dict[str, list["Instruction"]]

    @property
    def inputs(self) -> list[Array]:
        return [array for operand in dict.fromkeys(self.operands) for array in operand.results]

    @property
    def size(self) -> int:
        return sum(array.size for array in self.results)

    @property
    def source(self) -> str:
        """The path of JAX's transformations and operations that it came from."""
        return self.find(r'op_name="([^"]*)"') or ""

    @property
    def kernel(self) -> str | None:
        """The name of the Pallas kernel or the library's function that it calls."""
        if self.opcode != "custom-call":
            return None
        name = self.find(r'\b(?:kernel_)?name = "(\w+)"') or self.find(
            r"(\w+)/(?:pallas_call|mpmd)"
        )
        return name or self.find(r'custom_call_target="([^"]*)"')

    @property
    def collective(self) -> str | None:
        name = self.opcode.removesuffix("-start")
        return name if name in COLLECTIVES else None

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.attributes)
        return match and match[1]

    def callee(self, attribute: str) -> list["Instruction"]:
        return self.called[self.find(rf"\b{attribute}=%([\w.-]+)") or ""]

    def within(self) -> Iterator["Instruction"]:
        """Yields itself and all that it calls, each once."""
        yield self
        for computation in self.called.values():
            for instruction in computation:
                yield from instruction.within()


type Computation = list[Instruction]


def parse(text: str) -> Computation:
    """Returns the entry computation."""
    computations: dict[str, Computation] = {}
    for is_entry, name, body in _COMPUTATION.findall(text):
        named: dict[str, Instruction] = {}
        root = ""
        for match in filter(None, map(_INSTRUCTION.match, body.split("\n"))):
            is_root, own_name, shape, opcode, operands, attributes = match.groups()
            attributes = re.sub(r'\b(ir|module) = "[^"]*"', "", attributes)
            mentioned = _NAME.findall(attributes)
            named[own_name] = Instruction(
                opcode,
                [Array(dtype, _numbers(dims)) for dtype, dims in _ARRAY.findall(shape)],
                [named[operand] for operand in _NAME.findall(operands)],
                attributes,
                {other: computations[other] for other in mentioned if other in computations},
            )
            root = own_name if is_root else root
        named[root] = named.pop(root)
        computations[name] = list(named.values())
        if is_entry:
            return computations[name]
    raise ValueError("The text has no entry computation.")


def launches(
    computation: Computation,
    trips: Callable[[Instruction], float],
    branch: Callable[[list[Computation]], Computation],
) -> Iterator[tuple[Instruction, float]]:
    """Yields each kernel and collective that a call launches, with how often.

    `trips` gives the length of a loop that depends on the data, and `branch` the one that is taken.
    """
    for instruction in computation:
        opcode = instruction.opcode
        times: float = 1
        if opcode == "while":
            known = instruction.find(r'known_trip_count":\{"n":"(\d+)')
            inner, times = instruction.callee("body"), int(known) if known else trips(instruction)
        elif opcode == "conditional":
            inner = branch(list(instruction.called.values()))
        elif opcode in ("call", "async-start"):
            (inner,) = instruction.called.values()
        elif opcode == "fusion" and (calls := _library_calls(instruction)):
            inner = calls  # XLA only points them at slices of their arrays.
        else:
            is_free = opcode in _LAUNCHES_NOTHING or instruction.kernel == "AllocateBuffer"
            if not is_free and not opcode.endswith("-done"):
                yield instruction, 1
            continue
        for launched, count in launches(inner, trips, branch):
            yield launched, times * count


def _library_calls(fusion: Instruction) -> Computation:
    return [inner for inner in fusion.callee("calls") if inner.opcode == "custom-call"]


def results_of(instruction: Instruction) -> list[Array]:
    """Returns what it makes. The start of an asynchronous operation also lists its operands."""
    if instruction.opcode.endswith("-start"):
        made = instruction.results[len(instruction.operands) :] or instruction.results
        return [array for array in made if array.shape] or made
    return instruction.results


def matmul_flops(instruction: Instruction) -> float:
    """Returns the FLOPs of XLA's and cuBLAS's matmuls in an instruction."""
    total = 0
    for inner in instruction.within():
        summed = inner.find(r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d,"]*)')
        if summed is not None:
            left = inner.operands[0].results[0]
            total += 2 * inner.results[0].size * math.prod(left.shape[i] for i in _numbers(summed))
    return total


def bytes_moved(instruction: Instruction) -> float:
    """Returns the bytes that one of XLA's kernels reads and writes, each of them once."""
    if instruction.opcode.startswith("fusion"):
        body = instruction.callee("calls")
        return _touched(body, [inner for inner in body if inner.opcode == "parameter"])
    if instruction.opcode in _PICKS + _UPDATES:
        return _touched([instruction], instruction.operands)
    results = results_of(instruction)
    if "cublas" in (instruction.kernel or ""):  # The last result is its workspace.
        results = results[:1]
    return sum(array.bytes for array in instruction.inputs + results)


def _touched(body: Computation, inputs: list[Instruction]) -> float:
    """Follows back from the results how many elements of each array are needed."""
    root = body[-1]
    needed: Counter[Instruction] = Counter()
    moved = 0.0
    for result in root.operands if root.opcode == "tuple" else [root]:
        update = _past_bitcasts(result)
        if update.opcode in _UPDATES and _is_in_place(update, inputs):
            moved += _updated_in_place(update, needed)
        else:
            needed[result] += result.size
            moved += sum(array.bytes for array in result.results)
    for instruction in reversed(body):
        count = min(needed[instruction], instruction.size)
        for position, operand in enumerate(instruction.operands):
            is_picked = instruction.opcode in _PICKS and position == 0
            needed[operand] += (
                count if is_picked else count * operand.size / max(1, instruction.size)
            )
    for source in set(inputs):
        share = min(1, needed[source] / max(1, source.size))
        moved += share * sum(array.bytes for array in source.results)
    return moved


def _is_in_place(update: Instruction, inputs: list[Instruction]) -> bool:
    target = update.operands[0]
    if target in inputs:
        return True
    target = _past_bitcasts(target)
    return target in inputs or (target.opcode in _UPDATES and _is_in_place(target, inputs))


def _updated_in_place(update: Instruction, needed: Counter[Instruction]) -> float:
    """Returns the bytes that it writes, and notes what it reads."""
    _, *others = update.operands
    for operand in others:
        needed[operand] += operand.size
    if update.opcode != "scatter":
        return others[0].results[0].bytes
    replaces = update.callee("to_apply")[-1].opcode == "parameter"
    return others[-1].results[0].bytes * (1 if replaces else 2)


def _past_bitcasts(instruction: Instruction) -> Instruction:
    while instruction.opcode == "bitcast":
        instruction = instruction.operands[0]
    return instruction


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
