"""The published networks, as baselines: the dataset paper's, and the Kaggle winner's.

Each pools over nodes, so each is a sum over nodes followed by a head. A node adds a 1 to that sum
where the head needs a mean.
"""

from collections.abc import Callable
from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.opcodes import OPCODES
from tpugraphs.data.schema import AXIS_SLOTS, LAYOUT_SLOTS, TILE_FEATURES
from tpugraphs.inputs.features import Widths
from tpugraphs.inputs.plan import Layer, Messages, Plan
from tpugraphs.models.attention import CrossConfigAttention
from tpugraphs.models.embeddings import Standardiser
from tpugraphs.models.network import Dropout, Output
from tpugraphs.models.rows import gather, sum_into
from tpugraphs.models.settings import ModelSettings

_WINNER_LIST = 64  # Its softmax sums to 1 over this many configs.
_WINNER_TOKENS = 8


class TGraph(nnx.Module):
    """Its norm across a config's nodes is not local, so it runs on dense plans only."""

    def __init__(self, widths: Widths, settings: ModelSettings, *, rngs: nnx.Rngs) -> None:
        width = settings.width
        shown = 2 * width if settings.attention else width
        inputs = widths.node + widths.option + 16 + 4 * (AXIS_SLOTS + widths.option_slots)
        self.standardiser = Standardiser(widths.node)
        self.opcodes = nnx.Embed(len(OPCODES), 16, rngs=rngs)
        self.slots = nnx.Embed(_WINNER_TOKENS, 4, rngs=rngs)
        self.inputs = nnx.List(nnx.Linear(size, width, rngs=rngs) for size in (inputs, shown))
        self.own, self.consumers = (
            nnx.List(
                nnx.Linear(shown, width, use_bias=bias, rngs=rngs) for _ in range(settings.layers)
            )
            for bias in (True, False)
        )
        self.gates = nnx.List(_GatedAttention(settings, rngs) for _ in range(settings.layers + 2))
        self.output = nnx.Linear(shown, 1, rngs=rngs)

    def __call__(
        self, plan: Plan, normalisers: tuple[Array, ...], dropout: Dropout | None
    ) -> Output:
        nodes, first, found = plan.nodes, plan.layers[0], []

        def attend(depth: int, states: Array, layer: Layer) -> Array:
            known = normalisers[depth] if depth < len(normalisers) else None
            shown, normaliser = self.gates[depth](states, layer, len(nodes.opcodes), known)
            found.extend([] if normaliser is None else [normaliser])
            return shown

        tokens = jnp.hstack([gather(jnp.asarray(nodes.layouts), first.nodes), plan.options.layouts])
        slots = self.slots(tokens.astype(jnp.int32).clip(max=_WINNER_TOKENS - 1))
        by_state = _node_inputs(self.opcodes, self.standardiser, plan)
        states = jnp.hstack([by_state, slots.reshape(len(slots), -1), plan.options.values])
        configs = jnp.asarray(plan.options.configs)
        for depth, linear in enumerate(self.inputs):
            states = nnx.gelu(attend(depth, _instance_norm(linear(states), configs, first), first))
        for depth, messages in enumerate(plan.messages):
            normed = _instance_norm(states, configs, plan.layers[depth])
            from_consumers = messages.weights * (messages.senders % 2)
            heard = _hear(self.consumers[depth](normed), messages, from_consumers)
            heard += gather(self.own[depth](normed), messages.parents)
            states, configs = (gather(rows, messages.parents) for rows in (states, configs))
            states = nnx.gelu(states + attend(depth + 2, heard, plan.layers[depth + 1]))
            if dropout:
                key, keep = jax.random.fold_in(dropout.key, depth), 1 - dropout.rate
                states *= jax.random.bernoulli(key, keep, states.shape) / keep
        return Output(_with_count(self.output(states)), tuple(found))

    def scores(self, sums: Array) -> Array:
        return _mean(sums)[..., 0]


class _GatedAttention(nnx.Module):
    def __init__(self, settings: ModelSettings, rngs: nnx.Rngs) -> None:
        self.gate = _Mlp(
            [settings.width, max(settings.width // 8, 1), settings.width], rngs, nnx.relu
        )
        self.attention = CrossConfigAttention(0.5, _WINNER_LIST) if settings.attention else None

    def __call__(
        self, states: Array, layer: Layer, nodes: int, normaliser: Array | None
    ) -> tuple[Array, Array | None]:
        states *= nnx.sigmoid(self.gate(states))
        if self.attention is None:
            return states, None
        if normaliser is None:
            normaliser = self.attention.normaliser(states, layer, nodes)
        attended = self.attention(states, layer, normaliser) / _WINNER_LIST
        return jnp.hstack([states, attended]), normaliser


class PaperGcn(nnx.Module):
    """For layout: residual GCN layers, each of which sees the config again, scaled by 100."""

    def __init__(self, widths: Widths, settings: ModelSettings, *, rngs: nnx.Rngs) -> None:
        width = settings.width
        self.standardiser = Standardiser(widths.node + AXIS_SLOTS)
        self.opcodes = nnx.Embed(len(OPCODES), 32, rngs=rngs)
        self.before = _Mlp([32 + widths.node + AXIS_SLOTS + LAYOUT_SLOTS, width, width], rngs)
        self.rounds = nnx.List(
            _Mlp([width + LAYOUT_SLOTS, width, width], rngs) for _ in range(settings.layers)
        )
        self.after = _Mlp([3 * width, width, 1], rngs, use_bias=False)

    def __call__(self, plan: Plan, *_: object) -> Output:
        tokens = jnp.asarray(plan.options.layouts, jnp.float32)
        # The paper scales axes from -1 to 5 into 0 to 1 first.
        configs, configurable = 100 * jnp.maximum(tokens - 1, 0) / 6, tokens[:, :1] > 0
        by_state = _node_inputs(self.opcodes, self.standardiser, plan)
        states = _leaky_relu(self.before(jnp.hstack([configs, by_state])))
        for depth, messages in enumerate(plan.messages):
            earlier, later = plan.layers[depth].nodes, plan.layers[depth + 1].nodes
            links = sum_into(jnp.sign(messages.weights), messages.receivers, len(later))
            degrees = jnp.ones(len(plan.nodes.opcodes)).at[later].max(links + 1, mode="drop")
            sent = jnp.hstack([configs, states]) * gather(degrees**-0.5, earlier)[:, None]
            heard = gather(sent, messages.parents) + _hear(sent, messages, messages.weights > 0)
            states, configs, configurable = (
                gather(rows, messages.parents) for rows in (states, configs, configurable)
            )
            states += _leaky_relu(self.rounds[depth](heard * gather(degrees**-0.5, later)[:, None]))
        return Output(_with_count(jnp.hstack([states, states * configurable])), ())

    def scores(self, sums: Array) -> Array:
        every, configurable = jnp.split(_mean(sums), 2, axis=-1)
        return self.after(jnp.concatenate([every, _unit(every), _unit(configurable)], -1))[..., 0]


class PaperSage(nnx.Module):
    """For tile: GraphSAGE, with the config joined to every node, or after the pooling."""

    def __init__(self, widths: Widths, settings: ModelSettings, *, rngs: nnx.Rngs) -> None:
        self.late, width = settings.family == "paper-sage-late", settings.width
        self.standardiser = Standardiser(widths.node + AXIS_SLOTS)
        self.opcodes = nnx.Embed(len(OPCODES), 64, rngs=rngs)
        inputs = 64 + widths.node + AXIS_SLOTS + TILE_FEATURES * (not self.late)
        self.rounds = nnx.List(
            nnx.Linear(2 * (width if depth else inputs), width, rngs=rngs)
            for depth in range(settings.layers)
        )
        self.after = _Mlp([width + TILE_FEATURES * self.late, width, width, 1], rngs)

    def __call__(self, plan: Plan, *_: object) -> Output:
        configs = jnp.asarray(plan.options.values)
        states = _node_inputs(self.opcodes, self.standardiser, plan)
        states = states if self.late else jnp.hstack([states, configs])
        for linear, messages in zip(self.rounds, plan.messages, strict=True):
            heard = _hear(states, messages, messages.weights > 0)
            states, configs = (gather(rows, messages.parents) for rows in (states, configs))
            states = _unit(_leaky_relu(linear(jnp.hstack([heard, states]))))
        return Output(_with_count(jnp.hstack([states, configs])) if self.late else states, ())

    def scores(self, sums: Array) -> Array:
        if self.late:
            graph, configs = sums[..., : -TILE_FEATURES - 1], _mean(sums)[..., -TILE_FEATURES:]
            sums = jnp.concatenate([graph, configs], axis=-1)
        return self.after(sums)[..., 0]


def _leaky_relu(inputs: Array) -> Array:
    return nnx.leaky_relu(inputs, 0.2)


class _Mlp(nnx.Module):
    def __init__(
        self,
        sizes: list[int],
        rngs: nnx.Rngs,
        activation: Callable[[Array], Array] = _leaky_relu,
        use_bias: bool = True,
    ) -> None:
        self.activation = activation
        self.linears = nnx.List(
            nnx.Linear(*pair, use_bias=use_bias, rngs=rngs) for pair in pairwise(sizes)
        )

    def __call__(self, inputs: Array) -> Array:
        for linear in self.linears[:-1]:
            inputs = self.activation(linear(inputs))
        return self.linears[-1](inputs)


def _node_inputs(opcodes: nnx.Embed, standardiser: Standardiser, plan: Plan) -> Array:
    """For each state of layer 0. The paper reads a node's layout as six more plain numbers."""
    nodes = plan.nodes
    values = jnp.hstack([nodes.values, nodes.layouts - 2])[:, : standardiser.width]
    by_node = jnp.hstack([opcodes(jnp.asarray(nodes.opcodes, jnp.int32)), standardiser(values)])
    return gather(by_node, plan.layers[0].nodes)


def _hear(states: Array, messages: Messages, weights: AnyArray) -> Array:
    sent = gather(states, messages.senders // 2) * weights[:, None]
    return sum_into(sent, messages.receivers, len(messages.parents))


def _instance_norm(states: Array, configs: Array, layer: Layer) -> Array:
    """Standardises each channel over the nodes of each config."""
    real = jnp.asarray(layer.shares > 0, jnp.float32)[:, None]

    def total(rows: Array) -> Array:
        return gather(jax.ops.segment_sum(rows * real, configs, len(rows)), configs)

    counts = jnp.maximum(total(real), 1)
    centred = states - total(states) / counts
    return centred * jax.lax.rsqrt(total(centred**2) / counts + 1e-5) * real


def _with_count(values: Array) -> Array:
    return jnp.hstack([values, jnp.ones((len(values), 1))])


def _mean(sums: Array) -> Array:
    return sums[..., :-1] / jnp.maximum(sums[..., -1:], 1)


def _unit(vectors: Array) -> Array:
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(axis=-1, keepdims=True) + 1e-12)
