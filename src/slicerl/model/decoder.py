"""The model that the learner and the samplers hold: a Levanter `LmHeadModel` for every family.

There is one implementation of the layers. `forward` scans them for training, `forward_cached`
unrolls them for sampling, and Levanter's `activations` calls whichever suits the model's layout.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, Float32, Int, PRNGKeyArray
from levanter.layers.attention_mask import AttentionMask
from levanter.models.lm_model import LmConfig, LmExample, LmHeadModel, resize_embeddings_and_lm_head

from slicerl.devices.mesh import everywhere
from slicerl.kernels.accumulation import read, take_rows
from slicerl.kernels.interface import (
    MASK_VALUE,
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    Dense,
    HeadAdapter,
    Hidden,
    Kernels,
    Keys,
    Mixers,
    Queries,
    Sinks,
    unrounded,
)
from slicerl.kernels.quantization import Matrix, Quantized
from slicerl.kernels.scan import LayerStack, scan_stacks
from slicerl.kernels.xla import unsharded_kernels
from slicerl.model.architecture import Architecture
from slicerl.model.layers.attention import KeysAndValues, RotaryTable
from slicerl.model.layers.hidden import TOKEN_AXES, scaled
from slicerl.model.layers.layer import ForwardContext, Layer, LayerInputs, LayerOutputs
from slicerl.model.layers.projections import AdaptedParameters
from slicerl.model.levanter_inputs import LevanterInputs
from slicerl.model.norm import Norm
from slicerl.model.rope import Rope
from slicerl.model.spec import AttentionSpec, DeltaSpec, ExpertsSpec, LayerSpec, periodic_runs

type Ids = Int[Array, "row token"]
type AllChoices = Int[Array, "row token layer choice"]
"""Each token's experts, in each layer that has experts."""


class DecoderOutput(NamedTuple):
    """The result of a forward pass."""

    hidden: Hidden
    """The final hidden states. Multiplied by the head's weight, they give the logits."""
    choices: AllChoices | None
    """The routers' own choices, whether or not they were followed."""


class CachedMixers[Cache](Protocol):
    """Attention and the delta rule for sampling. Each takes and returns a layer's cache."""

    def attend(
        self,
        cache: Cache,
        spec: AttentionSpec,
        q: Queries,
        k: Keys,
        v: Keys,
        sinks: Sinks | None,
        /,
    ) -> tuple[Queries, Cache]: ...

    def delta(
        self, cache: Cache, spec: DeltaSpec, inputs: DeltaInputs, filters: DeltaFilters, /
    ) -> tuple[DeltaOutputs, Cache]: ...


@dataclass(frozen=True)
class DecoderConfig(LmConfig["Decoder"]):
    """Levanter's view of an `Architecture`."""

    architecture: Architecture
    scan_layers: bool = True
    """Whether like layers are stacked for a scan, which compiles fast. Decoding needs separate
    layers, since a scan copies each one out of its stack at every step."""

    @property
    def model_type(self) -> type["Decoder"]:
        return CappedDecoder if self.architecture.logit_cap else Decoder

    @property
    def Embed(self) -> hax.Axis:
        return hax.Axis("embed", self.architecture.hidden)

    def flops_per_token(self, vocab_size: int, context_length: int) -> float:
        return self._resized(vocab_size).forward_flops(context_length)

    def total_trainable_params(self, vocab_size: int) -> float:
        return self._resized(vocab_size).parameters

    def _resized(self, vocab_size: int) -> Architecture:
        return dataclasses.replace(
            self.architecture, vocab_size=vocab_size, context=self.max_seq_len
        )


class Decoder(LmHeadModel[DecoderConfig]):
    """A causal language model of any family.

    Its logits cover every row of the embedding, padding rows included, as in transformers.
    """

    embed_tokens: hax.nn.Embedding
    layers: list[list[hax.nn.Stacked]] | list[Layer]
    """Separate layers, or for each of the `periodic_runs` a stack for each place in its period."""
    norm: Norm
    lm_head: hax.nn.Linear | None
    """None if the head is tied to the embedding."""
    architecture: Architecture = eqx.field(static=True)
    lm_head_adapter: AdaptedParameters | None = None
    """LoRA on the head alone, even if that is tied. `head_weight` is without it."""
    embed_tokens_per_layer: hax.nn.Embedding | None = None
    per_layer_model_projection: hax.nn.Linear | None = None
    per_layer_projection_norm: Norm | None = None
    """These three make each layer's embedding of a token, if the layers take one."""

    @classmethod
    def init(cls, Vocab: hax.Axis, config: DecoderConfig, *, key: PRNGKeyArray) -> "Decoder":
        """Returns a model with random weights."""
        architecture = config._resized(Vocab.size)
        specs = architecture.layers
        embedding_key, head_key, layers_key, table_key, projection_key = jax.random.split(key, 5)
        keys = jax.random.split(layers_key, len(specs))

        def stack(numbers: range) -> hax.nn.Stacked:
            init = hax.nn.Stacked.init(hax.Axis("layer", len(numbers)), Layer)
            return init(specs[numbers.start], config.Embed, key=keys[np.array(numbers)])

        layers: list[list[hax.nn.Stacked]] | list[Layer]
        if config.scan_layers:
            layers = [list(map(stack, run)) for run in periodic_runs(specs)]
        else:
            init = eqx.filter_jit(Layer.init)  # So that each kind of layer is traced only once.
            layers = [init(spec, config.Embed, key=keys[n]) for n, spec in enumerate(specs)]
        head = None
        if not architecture.tied:
            Out = Vocab.resize(architecture.outputs)
            head = hax.nn.Linear.init(config.Embed, Out, key=head_key, use_bias=False)
        model = cls(
            embed_tokens=hax.nn.Embedding.init(Vocab, config.Embed, key=embedding_key),
            layers=layers,
            norm=Norm.of(architecture.norm, config.Embed),
            lm_head=head,
            architecture=architecture,
        )
        if not (width := architecture.layer_embedding):
            return model
        for_all = hax.Axis("latent", len(specs) * width)
        return dataclasses.replace(
            model,
            embed_tokens_per_layer=hax.nn.Embedding.init(Vocab, for_all, key=table_key),
            per_layer_model_projection=hax.nn.Linear.init(
                config.Embed, for_all, key=projection_key, use_bias=False
            ),
            per_layer_projection_norm=Norm.of(architecture.norm, for_all.resize(width)),
        )

    @property
    def config(self) -> DecoderConfig:
        is_stacked = isinstance(self.layers[0], list)
        return DecoderConfig(self.architecture.context, self.architecture, is_stacked)

    @property
    def Vocab(self) -> hax.Axis:
        return self.embed_tokens.Vocab

    @property
    def head_weight(self) -> Float[Array, "vocab embed"]:
        weight = self.decoding_head
        return weight.widened(self.dtype) if isinstance(weight, Quantized) else weight

    @property
    def decoding_head(self) -> Matrix:
        """The head's weight as it is held, which may be in 8 bits."""
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        scale = getattr(head, "weight_scale", None)
        return head.weight.array if scale is None else Quantized(head.weight.array, scale.array)

    def head_adapter(self, hidden: Float[Array, "*token embed"]) -> HeadAdapter | None:
        """Returns what LoRA adds to the head's outputs for these final hidden states."""
        if self.lm_head_adapter is None:
            return None
        adapter = read(self.lm_head_adapter)
        narrow = jnp.einsum("...e,re->...r", hidden, adapter.lora_A.weight.array)
        return HeadAdapter(narrow * adapter.scale, adapter.lora_B.weight.array)

    @property
    def dtype(self) -> np.dtype:
        """The type that the model computes in."""
        return self.norm.weight.dtype

    def get_lm_head(self) -> hax.NamedArray:
        """Returns the head's weight, on the active mesh. `activations` holds any logit scale."""
        weight = self.head_weight
        if adapter := self.lm_head_adapter:
            weight += adapter.scale * adapter.lora_B.weight.array @ adapter.lora_A.weight.array
        if mesh := _other_active_mesh(weight):
            weight = jax.device_put(weight, everywhere(mesh))
        return hax.named(weight, (self.Vocab, self.Embed))

    def resize_vocab(self, new_size: int, key: PRNGKeyArray | None = None) -> "Decoder":
        embedding, head = resize_embeddings_and_lm_head(
            self.Vocab, self.embed_tokens, self.lm_head, new_size, key
        )
        architecture = dataclasses.replace(self.architecture, vocab_size=new_size)
        table = self.embed_tokens_per_layer
        return dataclasses.replace(
            self,
            embed_tokens=embedding,
            lm_head=head,
            architecture=architecture,
            embed_tokens_per_layer=table and table.resize_embeddings(new_size, key=key),
        )

    def __call__(self, *args: Any, **kwargs: Any) -> hax.NamedArray:
        """Returns the logits, as Levanter does, but with the head's matmul unrounded in float32."""
        return unrounded(self.dtype, super().__call__)(*args, **kwargs)

    def activations(
        self,
        input_ids: hax.NamedArray,
        attn_mask: AttentionMask | hax.NamedArray | None = None,
        *,
        key: PRNGKeyArray | None = None,
        pos_ids: hax.NamedArray | None = None,
    ) -> hax.NamedArray:
        """Returns the final hidden states, with the axes of `input_ids` and then "embed".

        The arguments mean what they do in Levanter, so without a mask attention is not causal.
        `key` is unused, since there is no dropout.
        """
        inputs = LevanterInputs.checked(self.architecture, input_ids, attn_mask, pos_ids)
        weight = self.head_weight
        mesh = _other_active_mesh(weight)
        if mesh is None:
            return self._activations(inputs)
        # A program cannot span two meshes. So it runs where the weights are, and its result moves.
        with jax.set_mesh(None), hax.axis_mapping({}):
            hidden = self._activations(jax.device_put(inputs, _replicated_beside(weight)))
        return jax.device_put(hidden, everywhere(mesh))

    @eqx.filter_jit
    def _activations(self, inputs: LevanterInputs) -> hax.NamedArray:
        """Compiles `_run_layers`, for a mesh with automatic or explicit axes, or for none."""
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            mesh = jax.typeof(self.head_weight).sharding.mesh
        run_layers = unrounded(self.dtype, Decoder._run_layers)
        if not mesh.explicit_axes:
            return run_layers(self, inputs)
        # The layers leave sharding to the compiler, so explicit axes become automatic for them.
        like_tokens = NamedSharding(mesh, jax.typeof(inputs.tokens.array).sharding.spec)
        return jax.sharding.auto_axes(run_layers, out_sharding=like_tokens)(self, inputs)

    def _run_layers(self, inputs: LevanterInputs) -> hax.NamedArray:
        kernels = unsharded_kernels()
        tokens = inputs.as_rows(inputs.tokens)
        positions = inputs.as_rows(inputs.positions)
        if self.config.scan_layers:
            output = self.forward(tokens, positions, inputs.mixers(self.architecture), kernels)
        else:
            no_caches = [None] * len(self.layers)
            output, _ = self.forward_cached(tokens, positions, inputs, kernels, no_caches)
        return inputs.named(output.hidden, self.Embed.name)

    def forward(
        self,
        tokens: Ids,
        positions: Ids,
        mixers: Mixers,
        kernels: Kernels,
        *,
        offload: bool = False,
        routing: AllChoices | None = None,
        real: Bool[Array, "row token"] | None = None,
    ) -> DecoderOutput:
        """Runs a model with stacked layers over whole rows, for training.

        Its arrays may be `TrainingWeight`s. `offload` keeps the layers' inputs in host memory.
        Tokens go to the experts of `routing`, except where those are negative, and to no expert
        unless they are `real`.
        """
        context = ForwardContext(
            mesh=kernels.mesh,
            dense=kernels.training_dense,
            experts=kernels.training_experts,
            rotary_tables=self._rotary_tables(positions),
            real=real,
        )
        x = self._embedded(take_rows(self.embed_tokens.weight.array, tokens))
        embeddings = None
        if table := self.embed_tokens_per_layer:
            rows = take_rows(table.weight.array, tokens)
            embeddings = self._layer_embeddings(x, rows, context.dense)

        specs = self.architecture.layers
        routed = _routed_indices(self.architecture)
        chosen = []
        order: list[int] = []  # The index in `routing` of each layer in `chosen`.
        lent: dict[int | None, KeysAndValues] = {}
        for index, run in enumerate(periodic_runs(specs)):
            stacks = []
            for place, numbers in enumerate(run):
                forced = None
                if numbers.start in routed:
                    indices = [routed[number] for number in numbers]
                    order += indices
                    if routing is not None:
                        forced = jnp.moveaxis(routing, 2, 0)[np.array(indices)]
                own = slice(numbers.start, numbers.stop, numbers.step)
                inputs = LayerInputs(forced, None if embeddings is None else embeddings[own])
                borrowed = lent.get(_kv_layer(specs[numbers.start]))
                step = functools.partial(
                    Layer.__call__, mixers=mixers, context=context, borrowed=borrowed
                )
                stacks.append(LayerStack(step, self._stack(index, place), inputs))
            x, outputs = scan_stacks(x, stacks, kernels.keep, offload)
            chosen += [output.choices for output in outputs if output.choices is not None]
            if outputs[0].lent:  # No other layer is like one that lends, so it is alone in its run.
                lent[run[0].start] = jax.tree.map(lambda stack: stack[0], outputs[0].lent)
        choices = jnp.moveaxis(jnp.concatenate(chosen)[np.argsort(order)], 0, 2) if chosen else None
        return DecoderOutput(self._final_hidden(x), choices)

    def forward_cached[Cache](
        self,
        tokens: Ids,
        positions: Ids,
        mixers: CachedMixers[Cache],
        kernels: Kernels,
        caches: list[Cache],
        *,
        routing: AllChoices | None = None,
        real: Bool[Array, "row token"] | None = None,
    ) -> tuple[DecoderOutput, list[Cache]]:
        """Runs a model with separate layers, for sampling. Also returns each layer's new cache.

        A layer that borrows keys and values uses its lender's cache, and stores them there again.
        """
        context = ForwardContext(
            mesh=kernels.mesh,
            dense=kernels.decoding_dense,
            experts=kernels.decoding_experts,
            rotary_tables=self._rotary_tables(positions),
            real=real,
        )

        @eqx.filter_jit  # So that each kind of layer is traced only once.
        def step(
            layer: Layer,
            x: hax.NamedArray,
            inputs: LayerInputs,
            borrowed: KeysAndValues | None,
            cache: Cache,
        ) -> tuple[hax.NamedArray, LayerOutputs, Cache]:
            def with_cache(*arguments: object) -> Array:
                nonlocal cache
                assert layer.mixer is not None
                spec = layer.mixer.spec
                mix = mixers.delta if isinstance(spec, DeltaSpec) else mixers.attend
                mixed, cache = mix(cache, spec, *arguments)  # type: ignore[arg-type]
                return mixed

            attention = dict.fromkeys(self.architecture.windows, with_cache)
            bound = Mixers(attention, with_cache, is_cached=cache is not None)
            x, outputs = layer(x, inputs, mixers=bound, context=context, borrowed=borrowed)
            return x, outputs, cache

        def look_up(table: hax.nn.Embedding) -> Array:
            return table.embed(hax.named(tokens, TOKEN_AXES)).array.astype(self.dtype)

        x = self._embedded(look_up(self.embed_tokens))
        embeddings = None
        if table := self.embed_tokens_per_layer:
            embeddings = self._layer_embeddings(x, look_up(table), context.dense)
        routed = _routed_indices(self.architecture)
        chosen = []
        lent: dict[int, KeysAndValues | None] = {}
        caches = list(caches)
        for number, layer in enumerate(cast(list[Layer], self.layers)):
            forced = None
            if routing is not None and number in routed:
                forced = routing[:, :, routed[number]]
            inputs = LayerInputs(forced, None if embeddings is None else embeddings[number])
            lender = _kv_layer(self.architecture.layers[number])
            owner = number if lender is None else lender
            x, outputs, caches[owner] = step(layer, x, inputs, lent.get(owner), caches[owner])
            lent[number] = outputs.lent
            if outputs.choices is not None:
                chosen.append(outputs.choices)
        all_choices = jnp.stack(chosen, 2) if chosen else None
        return DecoderOutput(self._final_hidden(x), all_choices), caches

    def _stack(self, run: int, place: int) -> hax.nn.Stacked:
        return cast(list[list[hax.nn.Stacked]], self.layers)[run][place]

    def _rotary_tables(self, positions: Ids) -> dict[Rope, RotaryTable]:
        ropes = dict.fromkeys(attention.rope for attention in self.architecture.attentions)
        named = hax.named(positions, TOKEN_AXES)
        return {rope: RotaryTable.at(rope, named) for rope in ropes if rope}

    def _embedded(self, rows: Hidden) -> hax.NamedArray:
        """Names and scales the tokens' rows of the embedding."""
        x = hax.named(rows, (*TOKEN_AXES, "embed"))
        scale = self.architecture.embedding_scale
        # In bfloat16 the scale is rounded, as it was when Gemma was trained.
        return x if scale == 1 else x * scale

    def _layer_embeddings(
        self, x: hax.NamedArray, rows: Float[Array, "row token all_layers"], dense: Dense
    ) -> Float[Array, "layer row token latent"]:
        """Mixes the tokens' rows of the per-layer table with a projection of their embeddings."""
        assert self.per_layer_model_projection is not None
        width = self.architecture.layer_embedding

        def by_layer(joined: Array) -> hax.NamedArray:
            split = joined.reshape(*rows.shape[:2], -1, width)
            return hax.named(split, (*TOKEN_AXES, "layer", "latent"))

        projected = dense(self.per_layer_model_projection, x).rearrange((*TOKEN_AXES, "latent"))
        from_x = scaled(by_layer(projected.array), self.architecture.hidden**-0.5)
        both = read(self.per_layer_projection_norm)(from_x) + by_layer(rows) * math.sqrt(width)
        return scaled(both, math.sqrt(0.5)).rearrange(("layer", *TOKEN_AXES, "latent")).array

    def _final_hidden(self, x: hax.NamedArray) -> Hidden:
        """Applies the final norm and the logits' scale, so that no head has to know that scale."""
        return scaled(read(self.norm)(x), self.architecture.logit_scale).array


class CappedDecoder(Decoder):
    """A decoder whose logits have a soft cap. Levanter's loss has to be told of that."""

    def __call__(self, *args: Any, **kwargs: Any) -> hax.NamedArray:
        cap = self.architecture.logit_cap
        return cap * hax.tanh(super().__call__(*args, **kwargs) / cap)

    def compute_next_token_loss(self, example: LmExample, **options: Any) -> Any:
        options["logit_soft_cap"] = options.get("logit_soft_cap") or self.architecture.logit_cap
        return super().compute_next_token_loss(example, **options)


@dataclass(frozen=True)
class PolicyLogits:
    """Turns the model's logits into the policy's. Sampler and learner share it, so they agree.

    It applies any soft cap, and the temperature. Ids from `real_tokens` on only pad the embedding,
    and are excluded.
    """

    temperature: float | Float32[Array, "slot 1"]
    real_tokens: int
    vocab_size: int
    cap: float | None = None

    def __call__(
        self, logits: Float32[Array, "... id"], ids: Int[Array, " id"]
    ) -> Float32[Array, "... id"]:
        if self.cap:
            logits = self.cap * jnp.tanh(logits / self.cap)
        logits = logits / self.temperature
        if self.real_tokens >= self.vocab_size:
            return logits
        return jnp.where(ids < self.real_tokens, logits, MASK_VALUE)


def _kv_layer(layer: LayerSpec) -> int | None:
    return layer.mixer.kv_layer if isinstance(layer.mixer, AttentionSpec) else None


def _routed_indices(architecture: Architecture) -> dict[int, int]:
    """Maps the number of each layer with experts to its index among those layers."""
    layers = enumerate(architecture.layers)
    numbers = [number for number, layer in layers if isinstance(layer.mlp, ExpertsSpec)]
    return {number: index for index, number in enumerate(numbers)}


def _other_active_mesh(weight: Array) -> Mesh | None:
    """Returns the mesh of `jax.set_mesh`, if there is one and `weight` lies somewhere else.

    Inside a transformation JAX hides both, and the result is None.
    """
    try:
        active = jax.sharding.get_mesh()
    except ValueError:
        return None
    if active.empty or not isinstance(weight, jax.Array) or not weight.committed:
        return None
    return None if getattr(weight.sharding, "mesh", None) == active else active


def _replicated_beside(weight: Array) -> jax.sharding.Sharding:
    sharding = weight.sharding
    return everywhere(sharding.mesh) if isinstance(sharding, NamedSharding) else sharding
