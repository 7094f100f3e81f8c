"""The maths of a whole model, read from its config.json."""

import functools
import json
import math
from dataclasses import dataclass, field

from slicerl.errors import InputError, raise_all
from slicerl.model import fields
from slicerl.model.families import FAMILIES
from slicerl.model.rope import IGNORED, compute_rope, rope_settings
from slicerl.model.spec import LayerSpec, Shapes, under

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """An embedding, layers, a final norm and a head. The layers differ at most in their windows."""

    family: str
    vocab_size: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    tied: bool
    context: int
    ignored: tuple[str, ...] = field(default=(), compare=False)
    """The fields of config.json that look as if they changed the maths, and do not."""

    @classmethod
    def from_config(cls, config_json: fields.ConfigJson) -> "Architecture":
        name = config_json.get("model_type")
        if not isinstance(name, str) or name not in FAMILIES:
            raise InputError(
                f"config.json has model_type = {json.dumps(name)}, which is not supported.",
                f"Use a model of one of these types: {', '.join(FAMILIES)}.",
            )
        family = FAMILIES[name]
        config = {**family.defaults, **config_json}
        errors = [*fields.malformed(config), *fields.unsupported(config, family.causal_class)]
        try:
            settings = rope_settings(config)
        except InputError as error:
            errors.append(error)
        raise_all(errors)

        _, head_dim = fields.head_sizes(config)
        rope = compute_rope(settings, head_dim, config["max_position_embeddings"])
        indices = range(config["num_hidden_layers"])
        return cls(
            family=name,
            vocab_size=config["vocab_size"],
            hidden=config["hidden_size"],
            layers=tuple(family.layer(config, rope, index) for index in indices),
            tied=bool(config["tie_word_embeddings"]),
            context=rope.context,
            ignored=tuple(name for name in IGNORED if name in settings),
        )

    @property
    def layer(self) -> LayerSpec:
        """Stands for all of them. Windows never bind, since `check_length` keeps within them."""
        return self.layers[0]

    @property
    def kv_heads(self) -> int:
        return self.layer.attention.kv_heads

    @property
    def window(self) -> int | None:
        """The narrowest of any layer."""
        windows = {layer.attention.window for layer in self.layers}
        return min((window for window in windows if window is not None), default=None)

    def tensor_shapes(self) -> Shapes:
        """Every tensor, under the name and in the shape that Hugging Face gives it."""
        shapes: Shapes = {EMBEDDING: (self.vocab_size, self.hidden)}
        for index, layer in enumerate(self.layers):
            shapes |= under(f"model.layers.{index}", layer.tensor_shapes(self.hidden))
        shapes["model.norm.weight"] = (self.hidden,)
        if not self.tied:
            shapes[HEAD] = shapes[EMBEDDING]
        return shapes

    def layer_matrices(self) -> list[tuple[int, ...]]:
        """The shapes of all layers' matrices."""
        matrices: list[tuple[int, ...]] = []
        for layer in self.layers:
            shapes = layer.tensor_shapes(self.hidden).values()
            matrices += [shape for shape in shapes if len(shape) == 2]
        return matrices

    @functools.cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensor_shapes().values()))

    def check_length(self, tokens: int) -> list[InputError]:
        """What is wrong with sequences of this many tokens, prompt and replies together."""
        errors = []
        if tokens > self.context:
            limit = f"the model's context (max_position_embeddings) is {self.context:,}"
            errors.append(_too_long(tokens, self.context, limit))
        if self.window is not None and tokens > self.window:
            limit = (
                f"the model has a sliding_window of {self.window:,}, "
                "and longer sequences are not supported"
            )
            errors.append(_too_long(tokens, self.window, limit))
        return errors


def _too_long(tokens: int, most: int, limit: str) -> InputError:
    return InputError(
        f"A sequence can reach {tokens:,} tokens, but {limit}.",
        "Lower sampling.max_prompt_tokens, sampling.max_new_tokens or sampling.max_episode_tokens "
        f"so that a sequence has at most {most:,} tokens.",
    )
