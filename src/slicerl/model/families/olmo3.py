"""OLMo 3: OLMo 2 with a window in three layers of four. Only the fourth's rope is scaled."""

from slicerl.model.families import family, olmo2
from slicerl.model.families.family import Family, LocalRope
from slicerl.model.fields import FULL, SLIDING, ConfigJson


def _respell(config: ConfigJson) -> ConfigJson:
    """Splits the single rope that transformers 5.12 saves, since only full layers are scaled."""
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict) or not rope or rope.keys() & {FULL, SLIDING}:
        return config
    unscaled = {"rope_theta": rope.get("rope_theta")}
    return config | {"rope_parameters": {FULL: rope, SLIDING: unscaled}}


FAMILY = Family(
    causal_classes=("Olmo3ForCausalLM",),
    defaults={**olmo2.FAMILY.defaults, "sliding_window": 4096, "rope_theta": 500_000.0},
    layer=lambda config, rope, index: olmo2.layer(config, family.windowed(config, rope, index)),
    respell=_respell,
    usual_type=lambda config, index: SLIDING if (index + 1) % 4 else FULL,
    # transformers 5.27 does not let `rope_theta` reach the layers with a window.
    local_rope=LocalRope(theta=500_000.0),
)
