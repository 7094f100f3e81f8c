"""The learner's shapes on a CPU, where compiling is quick and padding slow."""

from slicerl.kernels.shapes.training import TrainingShapes

CPU_TRAINING = TrainingShapes(
    row_unit=1,
    longest_row=2048,
    # Finest around the length at which a token costs least.
    shorter_rows=(128, 256, *range(384, 768, 32), 768, 1024, 1280, 1536, 2048),
    head_tokens=None,
)
