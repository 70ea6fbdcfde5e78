"""A mixture of experts, whose layers are divided among the stages of a pipeline.

Unlike the other models, it is written for one device, within a `shard_map` over the axes
`pipeline` and `expert`. The devices of a stage each have some of the sequences and some of the
experts. Microbatches move from stage to stage by `ppermute`, as in GPipe.
"""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

from benchmarks.models.blocks import rotated
from benchmarks.models.steps import Program, moments_of
from tpugraphs.programs.transformer.attention import flash

_DTYPE = jnp.bfloat16
_EXPERTS_WEIGHTS = ("expert_gate", "expert_up", "expert_down")

_Weights = dict[str, Array]


class Sizes(NamedTuple):
    """The sizes of the model. `layers` has the count of each stage, and never rises."""

    layers: tuple[int, ...]
    width: int
    heads: int
    kv_heads: int
    depth: int
    window: int
    experts: int
    experts_per_token: int
    expert_width: int
    shared_width: int
    vocab: int


def pipeline_step(
    sizes: Sizes,
    mesh: Mesh,
    tokens_shape: tuple[int, int, int],
    optimiser: optax.GradientTransformation | None,
) -> Program:
    """Returns a step on `[microbatches, sequences, length]` tokens. It trains if it can."""
    layer = _layer_shapes(sizes, mesh)
    table = _shape(mesh, (mesh.shape["pipeline"], sizes.vocab, sizes.width), P("pipeline"))
    weights = {"layers": [layer] * max(sizes.layers), "table": table}
    tokens = _shape(mesh, tokens_shape, P(None, "expert"), jnp.int32)
    specs = jax.tree.map(lambda shape: shape.sharding.spec, (weights, tokens))
    loss = jax.shard_map(
        partial(_loss, sizes), mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False
    )
    if optimiser is None:
        return Program(jax.jit(loss), (weights, tokens))

    def train_step(weights: _Weights, moments: optax.OptState, tokens: Array) -> object:
        value, gradients = jax.value_and_grad(loss)(weights, tokens)
        updates, moments = optimiser.update(gradients, moments, weights)
        return optax.apply_updates(weights, updates), moments, value

    moments = moments_of(optimiser, weights)
    return Program(jax.jit(train_step, donate_argnums=(0, 1)), (weights, moments, tokens))


def _shape(
    mesh: Mesh, dims: tuple[int, ...], spec: P, dtype: type = _DTYPE
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(dims, dtype, sharding=NamedSharding(mesh, spec))


def _layer_shapes(sizes: Sizes, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the weights of one layer of every stage."""
    width = sizes.width
    dims_by_name = {
        "query": (width, sizes.heads, sizes.depth),
        "key": (width, sizes.kv_heads, sizes.depth),
        "value": (width, sizes.kv_heads, sizes.depth),
        "out": (sizes.heads, sizes.depth, width),
        "router": (width, sizes.experts),
        "gate": (width, sizes.shared_width),
        "up": (width, sizes.shared_width),
        "down": (sizes.shared_width, width),
        "expert_gate": (sizes.experts, width, sizes.expert_width),
        "expert_up": (sizes.experts, width, sizes.expert_width),
        "expert_down": (sizes.experts, sizes.expert_width, width),
    }
    shapes = {}
    for name, dims in dims_by_name.items():
        spec = P("pipeline", "expert") if name in _EXPERTS_WEIGHTS else P("pipeline")
        shapes[name] = _shape(mesh, (mesh.shape["pipeline"], *dims), spec)
    return shapes


def _loss(sizes: Sizes, stacked: _Weights, tokens: Array) -> Array:
    """Runs the pipeline until the last microbatch has left it, and returns the mean loss."""
    weights = jax.tree.map(lambda weight: weight[0], stacked)
    stages = len(sizes.layers)
    microbatches = len(tokens)
    to_next_stage = [(stage, stage + 1) for stage in range(stages - 1)]

    @jax.checkpoint
    def tick(received: Array, number: Array) -> tuple[Array, Array]:
        stage = lax.axis_index("pipeline")
        microbatch = tokens[jnp.clip(number - stage, 0, microbatches - 1)]
        hidden = lax.cond(stage == 0, lambda: weights["table"][microbatch], lambda: received)
        for index, layer_weights in enumerate(weights["layers"]):
            stages_with_layer = sum(count > index for count in sizes.layers)
            layer = partial(_layer, sizes, layer_weights)
            if stages_with_layer == stages:
                hidden = layer(hidden)
            else:
                hidden = lax.cond(stage < stages_with_layer, layer, lambda same: same, hidden)
        cross_entropy = partial(_cross_entropy, weights["table"], hidden, microbatch)
        loss = lax.cond(stage == stages - 1, cross_entropy, lambda: jnp.float32(0))
        return lax.ppermute(hidden, "pipeline", to_next_stage), loss

    nothing = jnp.zeros((*tokens.shape[1:], sizes.width), _DTYPE)
    _, losses = lax.scan(tick, nothing, jnp.arange(microbatches + stages - 1))
    return lax.pmean(lax.psum(losses[stages - 1 :].mean(), "pipeline"), "expert")


@jax.checkpoint  # Otherwise its float32 logits would be passed from one `cond` to another.
def _cross_entropy(table: Array, hidden: Array, tokens: Array) -> Array:
    logits = (_normalised(hidden) @ table.T).astype(jnp.float32)
    labels = jax.nn.one_hot(jnp.roll(tokens, -1, axis=1), len(table))
    return optax.softmax_cross_entropy(logits, labels).mean()


def _normalised(hidden: Array) -> Array:
    mean_square = jnp.square(hidden.astype(jnp.float32)).mean(axis=-1, keepdims=True)
    return (hidden * lax.rsqrt(mean_square + 1e-6)).astype(_DTYPE)


def _layer(sizes: Sizes, weights: _Weights, hidden: Array) -> Array:
    inputs = _normalised(hidden)
    query, key, value = (
        jnp.einsum("btw,whd->bthd", inputs, weights[name]) for name in ("query", "key", "value")
    )
    attended = flash(rotated(query), rotated(key), value, sizes.window)
    hidden += jnp.einsum("bthd,hdw->btw", attended, weights["out"])

    inputs = _normalised(hidden)
    shared = _gated_mlp(inputs, weights["gate"], weights["up"], weights["down"])
    routed = _experts(sizes, weights, inputs.reshape(-1, sizes.width))
    return hidden + shared + routed.reshape(hidden.shape)


def _gated_mlp(inputs: Array, gate: Array, up: Array, down: Array) -> Array:
    return (nn.silu(inputs @ gate) * (inputs @ up)) @ down


def _experts(sizes: Sizes, weights: _Weights, inputs: Array) -> Array:
    """Sends `[tokens, width]` to their experts and back. Each expert takes an equal share."""
    gates, choices = lax.top_k(nn.sigmoid(inputs @ weights["router"]), sizes.experts_per_token)
    order = jnp.argsort(choices.ravel())
    sent = inputs[order // sizes.experts_per_token].reshape(sizes.experts, -1, sizes.width)
    received = lax.all_to_all(sent, "expert", split_axis=0, concat_axis=1, tiled=True)
    results = _gated_mlp(received, *(weights[name] for name in _EXPERTS_WEIGHTS))
    returned = lax.all_to_all(results, "expert", split_axis=1, concat_axis=0, tiled=True)
    by_token = returned.reshape(-1, sizes.width)[jnp.argsort(order)].reshape(*gates.shape, -1)
    return (gates[..., None] * by_token).sum(axis=1)
