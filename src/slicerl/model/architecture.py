"""Describes a whole model, as read from its config.json. It needs no JAX."""

import functools
import math
from dataclasses import dataclass, field, replace

from slicerl.errors import InputError, raise_all
from slicerl.model import fields
from slicerl.model.families import family_of
from slicerl.model.rope import IGNORED, compute_rope, rope_settings
from slicerl.model.spec import (
    AttentionSpec,
    DeltaSpec,
    ExpertsSpec,
    FileSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    Shapes,
    under,
)

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """An embedding, layers, a final norm and a head.

    Layers differ in their kinds of mixer and MLP, and in the sizes of attention and of dense MLPs.
    All windows have one size, and so do all delta-rule layers and all mixtures of experts.
    """

    family: str
    vocab_size: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    tied: bool
    """Whether the head is the embedding."""
    context: int
    """The most tokens that a sequence may have."""
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    """The soft cap: a logit x becomes `cap * tanh(x / cap)`."""
    files: FileSpec
    is_classifier: bool = False
    """Whether the head has one output, a reward model's score, in place of one for each id."""
    ignored: tuple[str, ...] = field(default=(), compare=False)
    """Fields of config.json that other programs honour, but transformers and slicerl ignore."""
    fp8_block: tuple[int, int] | None = field(default=None, compare=False)
    """The rows and columns that share a scale, if the files hold matrices in FP8."""

    @classmethod
    def from_config(cls, config_json: fields.ConfigJson) -> "Architecture":
        """Raises `InputError` for each field that is malformed or cannot be honoured."""
        family = family_of(config_json)
        config = family.read(config_json)
        errors = family.errors(config)
        settings = {}
        try:
            for kind, given in family.rope_fields(config).items():
                settings[kind] = rope_settings(given, partial=family.partial_rope)
        except InputError as error:
            errors.append(error)
        raise_all(errors)

        positions = config["max_position_embeddings"]
        ropes = {
            kind: compute_rope(settings[kind], family.rope_dim(config, kind), positions)
            for kind in settings
        }
        config["layer_types"] = family.layer_types(config)
        layers = []
        for index in range(config["num_hidden_layers"]):
            rope = ropes.get(config["layer_types"][index], ropes[fields.FULL])
            layers.append(family.layer(config, rope, index))
        architecture = cls(
            family=config_json["model_type"],
            vocab_size=config["vocab_size"],
            hidden=config["hidden_size"],
            layers=tuple(layers),
            tied=bool(config["tie_word_embeddings"]),
            context=ropes[fields.FULL].context,
            embedding_scale=family.embedding_scale(config),
            logit_scale=family.logit_scale(config),
            logit_cap=config.get("final_logit_softcapping") or None,
            files=replace(family.files, carried=(*family.files.carried, *family.unused(config))),
            ignored=tuple(name for name in IGNORED if name in settings[fields.FULL]),
            fp8_block=fields.fp8_block(config),
        )
        if not architecture.attentions:
            cause = "config.json's layer_types has no layer with attention, which is not supported."
            raise InputError(cause, f"Use a model with at least one {fields.FULL} layer.")
        if architecture.window is not None and architecture.window < 1:
            raise fields.wrong(config, "sliding_window", "a positive whole number or null")
        return architecture

    @classmethod
    def of_classifier(cls, config_json: fields.ConfigJson) -> "Architecture":
        """Returns that of a ...ForSequenceClassification model with one label."""
        raise_all(fields.not_a_scorer(config_json))
        body = cls.from_config(config_json | {"architectures": None})
        files = replace(
            body.files,
            spellings=tuple((("lm_head.", "score."), *own) for own in body.files.spellings),
            carried=(*body.files.carried, "lm_head."),
        )
        return replace(
            body, is_classifier=True, tied=False, logit_scale=1.0, logit_cap=None, files=files
        )

    @property
    def outputs(self) -> int:
        """The number of the head's outputs."""
        return 1 if self.is_classifier else self.vocab_size

    @property
    def norm(self) -> NormSpec:
        return self.layers[-1].norm

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def attention(self) -> AttentionSpec:
        """The first attention layer. All of them have as many query heads."""
        return self.attentions[0]

    @property
    def kv_heads(self) -> int:
        """The most parts into which the key-value heads of every layer can be divided."""
        return math.gcd(*(attention.kv_heads for attention in self.attentions))

    @property
    def cached_attentions(self) -> list[AttentionSpec]:
        """The attention layers that have a KV cache of their own."""
        return [attention for attention in self.attentions if attention.kv_layer is None]

    @property
    def layer_embedding(self) -> int:
        """The size of a token's embedding for each layer, or 0 if there are none."""
        embedding = self.layers[0].per_layer
        return embedding.width if embedding else 0

    @property
    def windows(self) -> set[int | None]:
        return {attention.window for attention in self.attentions}

    @property
    def window(self) -> int | None:
        """The size of the sliding window, if any layer has one."""
        return next((window for window in self.windows if window is not None), None)

    @property
    def deltas(self) -> list[DeltaSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaSpec)]

    @property
    def delta(self) -> DeltaSpec | None:
        return next(iter(self.deltas), None)

    @property
    def experts(self) -> ExpertsSpec | None:
        mlps = (layer.mlp for layer in self.layers)
        return next((mlp for mlp in mlps if isinstance(mlp, ExpertsSpec)), None)

    @property
    def routed_layers(self) -> int:
        """The number of layers with experts."""
        return sum(isinstance(layer.mlp, ExpertsSpec) for layer in self.layers)

    @property
    def split_sizes(self) -> dict[str, int]:
        """The sizes that tensor parallelism has to divide, apart from attention's heads."""
        sizes = {}
        for layer in self.layers:
            if isinstance(layer.mixer, DeltaSpec):
                sizes["its delta rule's key heads"] = layer.mixer.key_heads
            if isinstance(layer.mlp, MlpSpec):
                sizes["its MLP width"] = math.gcd(sizes.get("its MLP width", 0), layer.mlp.width)
            elif layer.mlp:
                sizes["its experts"] = layer.mlp.count
                if layer.mlp.shared:
                    sizes["its shared expert's width"] = layer.mlp.shared.width
        return sizes

    def spread_over(self, chips: int) -> "Architecture":
        """Returns the model as a sampler holds it on so many chips, with any copies of heads."""
        layers = list(self.layers)
        for index, layer in enumerate(layers):
            if isinstance(layer.mixer, AttentionSpec):
                layers[index] = replace(layer, mixer=layer.mixer.spread_over(chips))
        return replace(self, layers=tuple(layers))

    def tensor_shapes(self) -> Shapes:
        """Returns every tensor of the text model, with the name and shape that pieces use."""
        shapes: Shapes = {EMBEDDING: (self.vocab_size, self.hidden)}
        for index, layer in enumerate(self.layers):
            shapes |= under(f"model.layers.{index}", layer.tensor_shapes(self.hidden))
        shapes["model.norm.weight"] = (self.hidden,)
        if not self.tied:
            shapes[HEAD] = (self.outputs, self.hidden)
        if width := self.layer_embedding:
            for_all = len(self.layers) * width
            shapes["model.embed_tokens_per_layer.weight"] = (self.vocab_size, for_all)
            shapes["model.per_layer_model_projection.weight"] = (for_all, self.hidden)
            shapes["model.per_layer_projection_norm.weight"] = (width,)
        return shapes

    def adaptable(self) -> Shapes:
        """Returns the matrices that can have a LoRA adapter. The head is one, even if tied."""
        shapes: Shapes = {}
        for index, layer in enumerate(self.layers):
            shapes |= under(f"model.layers.{index}", layer.adaptable(self.hidden))
        return shapes | {HEAD: (self.vocab_size, self.hidden)}

    def adapter_shapes(self, rank: int) -> Shapes:
        """Returns both factors of each adapter that there can be. Each expert has its own."""
        shapes: Shapes = {}
        for name, (*experts, outputs, inputs) in self.adaptable().items():
            module = name.removesuffix(".weight")
            shapes[f"{module}.lora_A.weight"] = (*experts, rank, inputs)
            shapes[f"{module}.lora_B.weight"] = (*experts, outputs, rank)
        return shapes

    def layer_matrices(self) -> list[tuple[int, ...]]:
        """Returns the shapes of all layers' matrices, except those of routed experts."""
        matrices: list[tuple[int, ...]] = []
        for layer in self.layers:
            shapes = layer.shapes_by_path(self.hidden).values()
            matrices += [shape for shape in shapes if len(shape) == 2]
            if layer.per_layer:  # Its part of the projection for all layers.
                matrices.append((layer.per_layer.width, self.hidden))
        return matrices

    @functools.cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensor_shapes().values()))

    @property
    def expert_parameters(self) -> int:
        """The number of parameters in all routed experts."""
        if self.experts is None:
            return 0
        return self.routed_layers * sum(map(math.prod, self.experts.routed(self.hidden).values()))

    @property
    def active_parameters(self) -> int:
        """The number of parameters, less those of the experts that a token is not routed to."""
        if self.experts is None:
            return self.parameters
        idle = self.experts.count - self.experts.chosen
        return self.parameters - self.expert_parameters // self.experts.count * idle

    def layer_weights(self, tokens: float = 1) -> float:
        """Returns how many entries of the layers' matrices this many tokens are multiplied with.

        More tokens reach more experts. They are taken to be routed evenly.
        """
        unused = (1 - self.experts.chosen / self.experts.count) ** tokens if self.experts else 0
        return sum(map(math.prod, self.layer_matrices())) + (1 - unused) * self.expert_parameters

    def attention_matmul_flops(self, context: float = 1, is_cached: bool = False) -> float:
        """Returns the FLOPs of one of attention's matmuls for one token, summed over the layers."""
        return sum(
            one.heads * one.pair_entries(is_cached) * min(context, one.window or context)
            for one in self.attentions
        )

    def forward_flops(self, context: float) -> float:
        """Returns the FLOPs of the matmuls and attention for one token that has this context."""
        weights = self.layer_weights() + self.vocab_size * self.hidden
        return 2 * weights + 2 * self.attention_matmul_flops(context)

    def check_length(self, tokens: int) -> list[InputError]:
        """Returns an error if a sequence of this many tokens would exceed the context."""
        if tokens <= self.context:
            return []
        cause = (
            f"A sequence can reach {tokens:,} tokens, "
            f"but the model's context (max_position_embeddings) is {self.context:,}."
        )
        remedy = (
            "Lower sampling.max_prompt_tokens, sampling.max_new_tokens or "
            f"sampling.max_episode_tokens so that a sequence has at most {self.context:,} tokens."
        )
        return [InputError(cause, remedy)]
