"""The graph network: a cost, or an embedding, for each state of the last layer."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import Field

from tpugraphs.data.schema import Kind
from tpugraphs.inputs.plan import Layer, Plan
from tpugraphs.models.attention import CrossConfigAttention
from tpugraphs.models.embeddings import Embedding
from tpugraphs.models.message_passing import MessagePassing
from tpugraphs.models.readout import POOLED_WIDTH, PooledHead
from tpugraphs.models.rows import gather
from tpugraphs.settings import Settings


class ModelSettings(Settings):
    width: int = Field(ge=2, le=4096)
    layers: int = Field(ge=0, le=32)
    attention: bool
    readout: Literal["sum", "pooled"] = "sum"

    @property
    def outputs(self) -> int:
        """How many numbers each node adds to its graph's sum."""
        return 1 if self.readout == "sum" else POOLED_WIDTH


class Dropout(NamedTuple):
    rate: float
    key: Array
    node_ids: Array  # [nodes]

    def mask(self, depth: int, width: int) -> Array:
        """`[nodes, width]`. A mask per config would give every config its own state."""

        def row(node: Array) -> Array:
            key = jax.random.fold_in(jax.random.fold_in(self.key, depth), node)
            return jax.random.bernoulli(key, 1 - self.rate, (width,))

        return jax.vmap(row)(self.node_ids) / (1 - self.rate)


class Output(NamedTuple):
    values: Array  # [last layer's states, outputs]
    normalisers: tuple[Array, ...]  # With attention, [nodes, width] for each layer.


class Activation(nnx.Module):
    """What a layer's states show to the next layer. All of it is local to a node."""

    def __init__(self, settings: ModelSettings, *, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(settings.width, use_fast_variance=False, rngs=rngs)
        self.attention = CrossConfigAttention() if settings.attention else None

    def __call__(
        self,
        states: Array,
        layer: Layer,
        nodes: int,
        normaliser: Array | None,
        mask: Array | None,
    ) -> tuple[Array, Array | None]:
        hidden = nnx.gelu(self.norm(states))
        if mask is not None:
            hidden *= gather(mask, layer.nodes)
        if self.attention is None:
            return hidden, None
        if normaliser is None:
            normaliser = self.attention.normaliser(hidden, layer, nodes)
        return jnp.hstack([hidden, self.attention(hidden, layer, normaliser)]), normaliser


class Network(nnx.Module):
    """Runs on any plan: shared or dense, one graph or several, layout or tile."""

    def __init__(
        self, kind: Kind, node_values: int, settings: ModelSettings, *, rngs: nnx.Rngs
    ) -> None:
        width = settings.width
        shown = 2 * width if settings.attention else width
        self.embedding = Embedding(
            kind, node_values, width, use_shares=settings.attention, rngs=rngs
        )
        self.rounds = nnx.List(
            MessagePassing(shown, width, rngs=rngs) for _ in range(settings.layers)
        )
        self.activations = nnx.List(
            Activation(settings, rngs=rngs) for _ in range(settings.layers + 1)
        )
        self.head = nnx.Linear(shown, width, rngs=rngs)
        # Thousands of costs are summed, so they start small. A bias would cancel in the centring.
        small = nnx.initializers.normal(0.1 / width**0.5)
        self.cost = nnx.Linear(
            width, settings.outputs, use_bias=False, kernel_init=small, rngs=rngs
        )
        self.pooled_head = PooledHead(width, rngs=rngs) if settings.readout == "pooled" else None

    def __call__(
        self, plan: Plan, normalisers: tuple[Array, ...] = (), dropout: Dropout | None = None
    ) -> Output:
        """`normalisers` fixes the context of the first layers. The rest use the plan's configs."""
        nodes = len(plan.nodes.opcodes)
        states, found = self.embedding(plan), []
        for depth, layer in enumerate(plan.layers):
            shown, normaliser = self.activations[depth](
                states,
                layer,
                nodes,
                normalisers[depth] if depth < len(normalisers) else None,
                dropout.mask(depth, states.shape[1]) if dropout else None,
            )
            if normaliser is not None:
                found.append(normaliser)
            if depth < len(self.rounds):
                states = self.rounds[depth](states, shown, plan.messages[depth])
        return Output(self.cost(nnx.gelu(self.head(shown))), tuple(found))

    def scores(self, centred: Array) -> Array:
        """Takes `[..., outputs]`, summed over the nodes and centred on the context, to `[...]`."""
        return centred[..., 0] if self.pooled_head is None else self.pooled_head(centred)
