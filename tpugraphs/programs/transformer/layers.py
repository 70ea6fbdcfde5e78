"""The forward pass that all jobs share: the embedding, and one layer.

The `residual` is the stream of `[batch, length, d_model]` to which each block adds its result. In
the formulas, `b` is the batch, `l` the length, `e` the model's width, `h` the head, `d` its depth,
and `f` the MLP's hidden width.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

from tpugraphs.programs.transformer.adapters import adapted
from tpugraphs.programs.transformer.dimensions import LayerKind, layer_weights, outer_weights
from tpugraphs.programs.transformer.experts import mixture, mlp_hidden
from tpugraphs.programs.transformer.matmuls import Weights, product
from tpugraphs.programs.transformer.projections import rms_norm
from tpugraphs.programs.transformer.setup import Setup
from tpugraphs.programs.transformer.sharding import (
    constrained,
    gathered,
    split_by_feature,
    split_by_head,
    split_by_token,
    split_for_matmul,
)
from tpugraphs.xla.internals.absent import traced_platform

_Cache = TypeVar("_Cache")


@jax.named_scope("embedding")
def embed(setup: Setup, weights: Weights, tokens: Array, positions: Array) -> Array:
    """Looks up the tokens. To serve, each device looks in its own part of the table."""
    table = weights["embedding"]
    if setup.job == "prefill":
        embedding = outer_weights(setup.model)["embedding"]
        table = constrained(setup, table, setup.used(embedding))
    elif setup.job == "train":
        table = replicated_table(setup, table)
        if traced_platform() == "gpu":  # A GPU adds up a row's gradient quickly only in float32.
            table = table.astype(jnp.float32)
    residual = table.at[tokens].get(mode="promise_in_bounds").astype(setup.dtype)
    if "positions" in weights:
        residual += weights["positions"].astype(setup.dtype)[positions]
    return split_by_token(setup, residual)


def replicated_table(setup: Setup, table: Array) -> Array:
    """Returns the embedding or the output head, whole on every device."""
    return gathered(setup, table, outer_weights(setup.model)["embedding"], P())


def apply_layer(
    setup: Setup,
    layer_kind: LayerKind,
    stored_weights: Weights,
    residual: Array,
    attend: Callable[[Weights, Array], tuple[Array, _Cache]],
) -> tuple[Array, _Cache]:
    """Applies one layer's attention and MLP, each of which normalises its input.

    Args:
        setup: the plan of the step.
        layer_kind: says which weights the layer has.
        stored_weights: the layer's weights, before they are gathered.
        residual: the layer's input.
        attend: the job's attention. It takes the gathered weights and the normalised input. It
            returns `[batch, length, heads, value_depth]`, and whatever the job caches.

    Returns:
        The new residual, and the cache from `attend`.
    """
    weights = _gather_weights(setup, layer_kind, stored_weights)
    residual = checkpoint_name(split_by_token(setup, residual), "input")
    with jax.named_scope("attention"):
        inputs = split_for_matmul(setup, rms_norm(residual, weights["attention_norm"]))
        attended, cache = attend(weights, inputs)
        attended = split_by_head(setup, attended)
        outputs = product("blhd,hde->ble", attended, weights["out"], setup.matmuls)
        outputs = checkpoint_name(split_by_token(setup, outputs), "out_proj")
        residual += rms_norm(outputs, weights.get("post_attention_norm"))
    with jax.named_scope("mlp"):
        inputs = split_for_matmul(setup, rms_norm(residual, weights["mlp_norm"]))
        outputs = _feed_forward(setup, layer_kind, weights, inputs)
        residual += rms_norm(outputs, weights.get("post_mlp_norm"))
    return split_by_token(setup, residual), cache


@jax.named_scope("weights")
def _gather_weights(setup: Setup, layer_kind: LayerKind, stored_weights: Weights) -> Weights:
    weights = {}
    for name, weight in layer_weights(setup.model, layer_kind).items():
        gather = partial(gathered, setup, weight=weight, spec=setup.used(weight))
        weights[name] = jax.tree.map(gather, stored_weights[name])  # A 4-bit matrix is two arrays.
    if setup.lora_rank:
        return adapted(setup, layer_kind, weights, stored_weights["adapters"])
    return weights


def _feed_forward(setup: Setup, layer_kind: LayerKind, weights: Weights, inputs: Array) -> Array:
    """Applies the layer's dense MLP, or its routed experts and any shared one."""
    if not layer_kind.has_experts:
        return _dense_mlp(setup, weights, inputs)
    outputs = mixture(setup, weights, inputs)
    if setup.model.shared_d_ff:
        outputs += _dense_mlp(setup, weights, inputs)
    return outputs


def _dense_mlp(setup: Setup, weights: Weights, inputs: Array) -> Array:
    def project_up(inputs: Array, matrix: Array) -> Array:
        return split_by_feature(setup, product("ble,ef->blf", inputs, matrix, setup.matmuls))

    hidden = mlp_hidden(project_up, weights, inputs)
    outputs = product("blf,fe->ble", hidden, weights["down"], setup.matmuls)
    return checkpoint_name(split_by_token(setup, outputs), "mlp_out")
