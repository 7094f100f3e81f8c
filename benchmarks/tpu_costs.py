"""What the programs cost on a TPU at Llama-3.1-8B's shapes, against the least possible.

    python benchmarks/tpu_costs.py [training] [decoding] [v5litepod] [v6e]

It needs libtpu, and no TPU. The compiler counts a loop's body once and cannot see inside a kernel.
So a layer's cost is multiplied by the layers, and the kernels' share is calculated. Nothing here is
a measurement of speed.
"""

import sys

from tpu_decoding_costs import decoding
from tpu_training_costs import training

from slicerl.devices.hardware import SliceType
from slicerl.plan.target import has_compiler, without_chips


def main(words: list[str]) -> None:
    generations = [word for word in words if word in ("v5litepod", "v6e")] or ["v5litepod", "v6e"]
    costs = [cost for cost in (training, decoding) if cost.__name__ in words] or [
        training,
        decoding,
    ]
    if not has_compiler():
        sys.exit("This needs libtpu, the TPU compiler. docs/planning.md says how to install it.")
    with without_chips():
        for cost in costs:
            for generation in generations:
                name = f"{generation}-{32 if cost is training else 8}"
                print(f"{cost.__name__} on {name}")
                for figure, value in cost(SliceType.parse(name)).items():
                    print(f"  {figure}: {value}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
