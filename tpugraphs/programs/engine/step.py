"""What each device does in one step of an engine, with Megatron-LM's tensor parallelism.

The program is written for one device, under a `shard_map`. Its tokens are the rows of a matrix:
first one for each sequence that decodes, and then the chunk of a prompt. It is made to be
estimated, so where an engine's work depends on data, it does the work of the usual case.
"""

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec as P

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.programs.engine.layout import Layout
from tpugraphs.programs.engine.paged_attention import PAGE_TOKENS, paged_attention
from tpugraphs.programs.meshes import simulated_mesh
from tpugraphs.programs.transformer.attention import flash
from tpugraphs.programs.transformer.dimensions import LayerKind, layer_kinds
from tpugraphs.programs.transformer.experts import experts_reached
from tpugraphs.programs.transformer.matmuls import Weights, product
from tpugraphs.programs.transformer.projections import rms_norm, rotate
from tpugraphs.programs.transformer.setup import TYPES

# These scopes name the parts of a step whose times grow in ways of their own.
DECODING_ATTENTION = "decoding_attention"
PROMPT_ATTENTION = "prompt_attention"
EXPERTS = "experts"
ROUTING = "routing"
HEAD = "head"

_SEQUENCES = "sequences"
_HEADS = "heads"
_EVERYWHERE = P((_SEQUENCES, _HEADS))


class Batch(NamedTuple):
    """What one step is given, on each group of devices that holds a part of the sequences.

    Attributes:
        sequences: how many sequences get one more token.
        fill: how many tokens each of them has in the cache.
        chunk: how many tokens of a new prompt are read.
    """

    sequences: int
    fill: int
    chunk: int


def build_step(
    layout: Layout, batch: Batch, platform: str
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Returns a step and its arguments. Each has all devices' parts along its first axis."""
    mesh = simulated_mesh(**{_SEQUENCES: layout.sequence_ways, _HEADS: layout.head_ways})
    step = _Step(layout, batch, has_pages=platform == "tpu" or bool(layout.model.kv_rank))

    def on_all_devices(array: Any) -> ShapeDtypeStruct:
        shape = (mesh.size * array.shape[0], *array.shape[1:])
        return ShapeDtypeStruct(shape, array.dtype, sharding=NamedSharding(mesh, _EVERYWHERE))

    sharded = jax.shard_map(
        step.run, mesh=mesh, in_specs=_EVERYWHERE, out_specs=_EVERYWHERE, check_vma=False
    )
    return jax.jit(sharded, donate_argnums=1), jax.tree.map(on_all_devices, step.arguments())


class _Step(NamedTuple):
    """One device's step.

    Attributes:
        has_pages: whether the cache is read by our Pallas kernel. Otherwise cuDNN's attention
            reads it, whose times the time model has learned from vLLM's kernel for paged caches.
    """

    layout: Layout
    batch: Batch
    has_pages: bool

    def arguments(self) -> tuple[Any, ...]:
        """Returns the shapes of one device's weights, caches, page tables, tokens and positions."""
        kinds = layer_kinds(self.layout.model)
        weights = self.layout.outer_weights()
        weights["layers"] = [
            jax.tree.map(partial(_stacked, layers), self.layout.layer_weights(kind))
            for kind, layers in kinds.items()
        ]
        caches = [self._cache(kind, layers) for kind, layers in kinds.items()]
        tables = [
            ShapeDtypeStruct((layers, self.batch.sequences, self._pages(kind)), jnp.int32)
            for kind, layers in kinds.items()
        ]
        tokens = ShapeDtypeStruct((self.batch.sequences + self.batch.chunk,), jnp.int32)
        return weights, caches, tables, tokens, tokens

    def run(
        self,
        weights: Weights,
        caches: list[Any],
        tables: list[Array],
        tokens: Array,
        positions: Array,
    ) -> tuple[Array, list[Any]]:
        """Returns the next token of each sequence that decodes, and the new caches."""
        embedded = weights["embedding"].at[tokens].get(mode="promise_in_bounds")
        residual = self._summed(embedded)
        new_caches = []
        stacks = zip(layer_kinds(self.layout.model), weights["layers"], caches, tables, strict=True)
        for kind, stack, cache, table in stacks:
            layer = partial(self._layer, kind, positions)
            (residual, cache), _ = jax.lax.scan(layer, (residual, cache), (stack, table))
            new_caches.append(cache)
        with jax.named_scope(HEAD):
            features = rms_norm(residual[: self.batch.sequences], weights["norm"])
            logits = features @ weights.get("head", weights["embedding"]).T
            if self.layout.head_ways > 1:
                logits = jax.lax.all_gather(logits, _HEADS, axis=1, tiled=True)
            return logits.argmax(axis=-1), new_caches

    def _fill(self, kind: LayerKind) -> int:
        return min(kind.window or self.batch.fill, self.batch.fill)

    def _pages(self, kind: LayerKind) -> int:
        return ceil(self._fill(kind) / PAGE_TOKENS)

    def _cache(self, kind: LayerKind, layers: int) -> list[ShapeDtypeStruct]:
        """Returns one pool of pages for a stack of layers, or else one layer's keys and values."""
        layout = self.layout
        if self.has_pages:
            pages = layers * self.batch.sequences * self._pages(kind)
            shape = (pages, layout.cached_heads, PAGE_TOKENS, layout.cached_depth)
            return [ShapeDtypeStruct(shape, jnp.bfloat16)]
        # cuDNN takes no page table, so every layer reads the same arrays, in place of its own.
        shape = (self.batch.sequences, self._fill(kind), layout.kv_heads, layout.cached_depth // 2)
        return [ShapeDtypeStruct(shape, jnp.bfloat16)] * 2

    def _layer(
        self, kind: LayerKind, positions: Array, state: tuple[Array, Any], layer: tuple[Any, Array]
    ) -> tuple[tuple[Array, Any], None]:
        residual, cache = state
        weights, table = layer
        inputs = rms_norm(residual, weights["attention_norm"])
        attend = self._attend_to_latents if self.layout.model.kv_rank else self._attend_to_keys
        projected = self._times(inputs, weights["qkv"])
        attended, cache = attend(kind, weights, projected, positions, cache, table)
        residual += self._summed(self._times(attended.reshape(len(inputs), -1), weights["out"]))

        inputs = rms_norm(residual, weights["mlp_norm"])
        outputs = []
        if "up" in weights:
            outputs.append(self._mlp(inputs, weights["up"], weights["down"]))
        if kind.has_experts:
            outputs.append(self._mixture(weights, inputs))
        return (residual + self._summed(sum(outputs[1:], outputs[0])), cache), None

    def _attend_to_keys(
        self,
        kind: LayerKind,
        _: Weights,
        projected: Array,
        positions: Array,
        cache: Any,
        table: Array,
    ) -> tuple[Array, Any]:
        layout = self.layout
        depth = layout.model.head_dim + layout.model.rope_dim
        ends = [layout.heads * depth, (layout.heads + layout.kv_heads) * depth]
        queries, keys, values = jnp.split(projected, ends, axis=1)
        queries = self._positioned(queries.reshape(len(projected), layout.heads, -1), positions)
        keys = self._positioned(keys.reshape(len(projected), layout.kv_heads, -1), positions)
        values = values.reshape(len(projected), layout.kv_heads, -1)

        decoding = self.batch.sequences
        cache = self._written(cache, table, positions, keys[:decoding], values[:decoding])
        attended = [self._from_cache(queries[:decoding], cache, table, values.shape[-1])]
        if self.batch.chunk:
            attended.append(_causal(queries[decoding:], keys[decoding:], values[decoding:], kind))
        return jnp.concatenate(attended), cache

    def _attend_to_latents(
        self,
        kind: LayerKind,
        weights: Weights,
        projected: Array,
        positions: Array,
        cache: Any,
        table: Array,
    ) -> tuple[Array, Any]:
        """Decodes with the keys' matrix absorbed into the query, and expands a prompt's latents."""
        model = self.layout.model
        width = projected.shape[1]
        ends = [width - self.layout.cached_depth, width - model.kv_rank]
        queries, rotary_keys, latents = jnp.split(projected, ends, axis=1)
        if model.q_rank:
            queries = self._times(queries, weights["query"])
        queries = queries.reshape(len(projected), self.layout.heads, -1)
        plain = queries[..., : model.head_dim]
        rotary = self._positioned(queries[..., model.head_dim :], positions)
        rotary_keys = self._positioned(rotary_keys[:, None], positions)

        decoding = self.batch.sequences
        entries = (rotary_keys[:decoding], latents[:decoding, None])
        cache = self._written(cache, table, positions, *entries)
        absorbed = jnp.einsum("thd,hrd->thr", plain[:decoding], weights["key"])
        absorbed = jnp.concatenate([rotary[:decoding], absorbed], axis=-1)
        attended_latents = self._from_cache(absorbed, cache, table, model.kv_rank)
        attended = [jnp.einsum("thr,hrd->thd", attended_latents, weights["value"])]
        if self.batch.chunk:
            keys = jnp.einsum("tr,hrd->thd", latents[decoding:], weights["key"])
            values = jnp.einsum("tr,hrd->thd", latents[decoding:], weights["value"])
            shared = jnp.broadcast_to(rotary_keys[decoding:], rotary[decoding:].shape)
            keys = jnp.concatenate([keys, shared], axis=-1)
            queries = jnp.concatenate([plain[decoding:], rotary[decoding:]], axis=-1)
            attended.append(_causal(queries, keys, values, kind))
        return jnp.concatenate(attended), cache

    def _positioned(self, heads: Array, positions: Array) -> Array:
        if self.layout.model.qk_norm:
            heads = rms_norm(heads, jnp.ones(heads.shape[-1]))
        return heads if self.layout.model.positions else rotate(heads[None], positions)[0]

    def _written(
        self, cache: Any, table: Array, positions: Array, keys: Array, values: Array
    ) -> Any:
        """Writes the new entries side by side. An engine's kernel scatters them as it attends."""
        if self.has_pages:
            entries = jnp.concatenate([keys, values], axis=-1).swapaxes(0, 1)[None]
            start = (table[0, -1], 0, positions[0], 0)
            return [jax.lax.dynamic_update_slice(cache[0], entries[:, :, :PAGE_TOKENS], start)]
        depth = cache[0].shape[-1]
        return [
            jax.lax.dynamic_update_slice_in_dim(old, new[:, None, :, :depth], positions[0], axis=1)
            for old, new in zip(cache, (keys, values), strict=True)
        ]

    def _from_cache(self, queries: Array, cache: Any, table: Array, value_depth: int) -> Array:
        sequences, heads, depth = queries.shape
        if self.has_pages:
            grouped = queries.reshape(sequences, self.layout.cached_heads, -1, depth)
            with jax.named_scope(DECODING_ATTENTION):
                attended = paged_attention(grouped, cache[0], table, value_depth)
            return attended.reshape(sequences, heads, value_depth)
        keys, values = cache
        with jax.named_scope(DECODING_ATTENTION):
            attended = flash(queries[:, None, :, : keys.shape[-1]], keys, values, is_causal=False)
        return attended[:, 0, :, :value_depth]

    def _mixture(self, weights: Weights, inputs: Array) -> Array:
        """Sorts all groups' tokens by expert, and applies the experts that this device holds.

        Tokens are taken to pick their experts at random. Only the experts that are expected to get
        a token are read, and as many adjacent ones stand for them, with equal groups of rows.
        """
        layout = self.layout
        if layout.sequence_ways > 1:
            inputs = jax.lax.all_gather(inputs, _SEQUENCES, tiled=True)
        picks = layout.model.experts_per_token
        reached = experts_reached(len(inputs), picks, layout.model.experts, layout.expert_ways)
        unevenness = LANGUAGE_MODEL.expert_capacity if layout.expert_ways > 1 else 1
        group_rows = ceil(unevenness * len(inputs) * picks / layout.expert_ways / reached)

        with jax.named_scope(ROUTING):
            scores, chosen = jax.lax.top_k((inputs @ weights["router"]).astype(jnp.float32), picks)
            order = jnp.argsort(chosen.ravel())
            local_tokens = jnp.resize(order // picks, (reached, group_rows))
            rows = inputs.at[local_tokens].get(mode="promise_in_bounds")
        with jax.named_scope(EXPERTS):
            up, down = jax.tree.map(
                lambda matrices: jax.lax.dynamic_slice_in_dim(matrices, chosen[0, 0], reached),
                (weights["expert_up"], weights["expert_down"]),
            )
            outputs = self._mlp(rows, up, down).reshape(reached * group_rows, -1)
        with jax.named_scope(ROUTING):
            places = jnp.argsort(order).reshape(chosen.shape)
            unsorted = outputs.at[places].get(mode="clip")
            mixed = (unsorted * jax.nn.softmax(scores)[..., None].astype(inputs.dtype)).sum(axis=1)
        if layout.sequence_ways > 1:
            mixed = jax.lax.psum_scatter(mixed, _SEQUENCES, tiled=True)
        return mixed

    def _mlp(self, inputs: Array, up: Any, down: Any) -> Array:
        hidden = self._times(inputs, up)
        if not self.layout.model.gated_mlp:
            return self._times(jax.nn.gelu(hidden), down)
        gate, hidden = jnp.split(hidden, 2, axis=-1)
        return self._times(jax.nn.silu(gate) * hidden, down)

    def _times(self, inputs: Array, matrix: Any) -> Array:
        """Multiplies by a matrix, or by one for each expert. A checkpoint has fixed the scales."""
        matmuls = self.layout.matmuls
        formula = "ti,io->to" if inputs.ndim == 2 else "eti,eio->eto"
        outputs = product(formula, inputs.astype(TYPES[matmuls]), matrix, matmuls)
        return outputs.astype(jnp.bfloat16)

    def _summed(self, partial_results: Array) -> Array:
        if self.layout.head_ways == 1:
            return partial_results
        return jax.lax.psum(partial_results, _HEADS)


@jax.named_scope(PROMPT_ATTENTION)
def _causal(queries: Array, keys: Array, values: Array, kind: LayerKind) -> Array:
    window = kind.window if kind.window < len(queries) else 0
    return flash(queries[None], keys[None], values[None], window)[0]


def _stacked(layers: int, array: Any) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((layers, *array.shape), array.dtype)
