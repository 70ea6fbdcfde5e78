"""A training step: the loss of a batch, its gradient, and AdamW with clipping."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec as P

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.programs.transformer.attention import attend
from tpugraphs.programs.transformer.dimensions import LayerKind, layer_kinds
from tpugraphs.programs.transformer.layers import embedded, layer, whole
from tpugraphs.programs.transformer.matmuls import Weights
from tpugraphs.programs.transformer.projections import normalised, projected
from tpugraphs.programs.transformer.setup import Setup

OPTIMISER = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-4))


def train_step(setup: Setup, weights: Any, moments: Any, tokens: Array, targets: Array) -> Any:
    gradient: Callable[..., Any] = jax.value_and_grad(partial(mean_loss, setup))
    if (count := setup.microbatches) == 1:
        loss, gradients = gradient(weights, tokens, targets)
    else:

        def add(total: Any, batch: Any) -> tuple[Any, None]:
            return jax.tree.map(lambda a, b: a + b / count, total, gradient(weights, *batch)), None

        batches = [x.reshape(-1, count, setup.length).swapaxes(0, 1) for x in (tokens, targets)]
        nothing = jnp.zeros((), jnp.float32), jax.tree.map(jnp.zeros_like, weights)
        (loss, gradients), _ = jax.lax.scan(add, nothing, batches)
    with jax.named_scope("optimiser"):
        changes, moments = OPTIMISER.update(gradients, moments, weights)
        return optax.apply_updates(weights, changes), moments, loss


def mean_loss(setup: Setup, weights: Any, tokens: Array, targets: Array) -> Array:
    positions = jnp.arange(setup.length)

    def attend_within(window: int, layer_weights: Weights, x: Array) -> tuple[Array, None]:
        query, key, value, _ = projected(setup, layer_weights, x, positions)
        return attend(setup, query, key, value, window), None

    def apply_layer(kind: LayerKind, x: Array, stored: Weights) -> tuple[Array, None]:
        return layer(setup, kind, stored, x, partial(attend_within, kind.window))

    x = embedded(setup, weights, tokens, positions)
    for kind, stacked in zip(layer_kinds(setup.model), weights["layers"], strict=True):
        body = jax.checkpoint(partial(apply_layer, kind), policy=setup.policy(), prevent_cse=False)
        x, _ = jax.lax.scan(body, x, stacked)
    own = P(setup.batch_axes, setup.length_axes)
    summed = jax.shard_map(
        _summed_loss, mesh=setup.mesh, in_specs=(own, P(), own), out_specs=own, check_vma=False
    )
    with jax.named_scope("loss"):
        head = whole(setup, weights.get("head", weights["embedding"]))
        return summed(normalised(x, weights["norm"]), head, targets).sum() / targets.size


@jax.custom_vjp
def _summed_loss(x: Array, head: Array, targets: Array) -> Array:
    """`[1, 1]`, of one device's tokens."""
    return _tile_loss(x, head, targets)[None, None]


def _tile_loss(x: Array, head: Array, targets: Array) -> Array:
    logits = (x @ head.T).astype(jnp.float32)
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(targets, len(head))).sum()


def loss_tiles(tokens: int, vocab: int) -> int:
    tiles = 1
    while tokens % (2 * tiles) == 0 and tokens * vocab > tiles * LANGUAGE_MODEL.most_logits:
        tiles *= 2
    return tiles


def _with_gradients(x: Array, head: Array, targets: Array) -> tuple[Array, Any]:
    """Tile by tile, so that the logits of all tokens are never held at once."""
    tiles = loss_tiles(targets.size, len(head))

    def add(total: Any, tile: Any) -> tuple[Any, Array]:
        loss, (of_rows, of_head) = jax.value_and_grad(_tile_loss, (0, 1))(tile[0], head, tile[1])
        return (total[0] + loss, total[1] + of_head), of_rows

    tiled = x.reshape(tiles, -1, x.shape[-1]), targets.reshape(tiles, -1)
    (loss, of_head), of_rows = jax.lax.scan(add, (jnp.float32(0), jnp.zeros_like(head)), tiled)
    return loss[None, None], (of_rows.reshape(x.shape), of_head)


def _scaled(gradients: Any, change: Array) -> tuple[Any, ...]:
    return *(each * change[0, 0].astype(each.dtype) for each in gradients), None


_summed_loss.defvjp(_with_gradients, _scaled)
