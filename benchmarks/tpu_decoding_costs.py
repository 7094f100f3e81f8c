"""The sampler's part of `tpu_costs.py`."""

import math
import re

import numpy as np
from tpu_llama import ARRAY, HEAD, LAYERS, LLAMA, PROMPT, REPLY, job_with

from slicerl.devices.hardware import GIB, SliceType
from slicerl.plan.target import target_mesh
from slicerl.sampler.sizes import SamplerSizes, cache_bytes_per_token, sampler_sizes

COMPILED_LAYERS = 4
INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
MOVES_NOTHING = ("parameter", "get-tuple-element", "tuple", "bitcast", "constant", "opt-barrier")


def decoding(kind: SliceType) -> dict[str, str]:
    """Returns one chip's costs for a decode step, with sequence lengths spread evenly."""
    from slicerl.plan.programs import sampler_workload

    sizes = sampler_sizes(job_with(LAYERS), kind.hardware())
    mesh = target_mesh(kind, sizes.mesh)
    few = job_with(COMPILED_LAYERS)
    text = sampler_workload(few, sizes, mesh).programs["decode"].lowered.compile().as_text() or ""
    of_weights, of_the_rest, copies = step_traffic(text, sizes)
    readings = of_weights / (2 * (few.architecture.layer_weights() + HEAD) / sizes.mesh.model)
    activations = of_the_rest * LAYERS / COMPILED_LAYERS

    per_token = cache_bytes_per_token(job_with(LAYERS), sizes) / sizes.mesh.model
    fill = np.linspace(1, REPLY, sizes.slots)
    prompts = sizes.slots // few.config.sampling.group_size * PROMPT
    live = per_token * (fill.sum() + prompts)
    # Whole pages are read, and a tile of 16 tokens is read and written for each new one.
    in_pages = np.ceil(fill / sizes.page_tokens) * sizes.page_tokens
    kernels = per_token * (in_pages.sum() + prompts + 2 * 16 * sizes.slots)
    weights = 2 * (LLAMA.layer_weights() + HEAD) / sizes.mesh.model
    gathered = re.findall(r"= (.*?) all-gather(?:-start)?\(", text)
    largest_gather = max((size for size, _ in arrays(" ".join(gathered))), default=0)
    # Of so few layers, some weights stay in vector memory. The whole model's are all read.
    moved = max(readings, 1) * weights + activations + kernels
    return {
        "chips to a layer, slots on each": f"{sizes.mesh.model}, {sizes.slots}",
        "bytes of weights moved, over their size (compiled)": f"{readings:.2f}",
        "GiB of activations (compiled)": f"{activations / GIB:.2f}",
        "GiB of cache (calculated)": f"{kernels / GIB:.2f}",
        "GiB of weights + live cache (calculated)": f"{weights / GIB:.2f} + {live / GIB:.2f}",
        "ratio": f"{moved / (weights + live):.2f}",
        "uses of the cache outside the kernels": str(copies),
        "KiB in the largest gather": f"{largest_gather / 1024:.0f}",
    }


def arrays(shape: str) -> list[tuple[int, bool]]:
    """The bytes of each array in a shape, and whether it is in HBM: S(n) names other memory."""
    return [
        (math.prod(int(n) for n in dims.split(",") if n) * int(bits or 8) // 8, "S(" not in layout)
        for _, bits, dims, layout in ARRAY.findall(shape)
    ]


def step_traffic(text: str, sizes: SamplerSizes) -> tuple[int, int, int]:
    """A decode step's HBM bytes for weights and for activations, and XLA's uses of the cache.

    The compiler's own "bytes accessed" also counts traffic within vector memory, and all of a
    kernel's operands.
    """
    body = next(part for part in text.split("\n}\n") if "tpu_custom_call" in part)
    found = {
        match[1]: match.groups()[1:]
        for line in body.splitlines()
        if (match := INSTRUCTION.match(line))
    }
    heads = LLAMA.kv_heads // sizes.mesh.model
    caches = {4 * (1 + sizes.pages) * heads * sizes.page_tokens * sizes.head_size}

    def operands(name: str) -> list[str]:
        return list(dict.fromkeys(re.findall(r"%[\w.-]+", found[name][2])))

    def is_weight(name: str) -> bool:
        """Whether an operand is a weight. The cache is the loop's only other bfloat16 state."""
        shape, operation, _, rest = found[name]
        if operation == "get-tuple-element":
            return shape.startswith("bf16") and found[operands(name)[0]][1] == "parameter"
        is_a_move = operation.startswith(("copy", "slice", "bitcast")) or "ConcatBitcast" in rest
        return is_a_move and is_weight(operands(name)[0])

    moved, copies = {True: 0, False: 0}, 0
    for name, (shape, operation, _, rest) in found.items():
        if operation in MOVES_NOTHING or operation.endswith("-start") or "ConcatBitcast" in rest:
            continue
        touched = [(*array, is_weight(name)) for array in arrays(shape)]
        if operation.endswith("-done"):
            # It reads as much as it makes, from wherever its start found it.
            source = operands(operands(name)[0])[0]
            touched.append((touched[0][0], arrays(found[source][0])[0][1], is_weight(name)))
        elif "Embedding.embed/gather" in rest:
            touched.append((touched[0][0], True, False))
        else:
            touched += [
                (*array, is_weight(other))
                for other in operands(name)
                for array in arrays(found[other][0])
            ]
        copies += "tpu_custom_call" not in rest and any(size in caches for size, _, _ in touched)
        for size, in_hbm, weight in touched:
            moved[weight] += size if in_hbm and size not in caches else 0
    return moved[True], moved[False], copies
