"""A training step: the loss of a batch, its gradient, and the optimiser's update."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec as P

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.programs.transformer.adapters import with_adapters
from tpugraphs.programs.transformer.attention import attend
from tpugraphs.programs.transformer.dimensions import LayerKind
from tpugraphs.programs.transformer.layers import apply_layer, embed, replicated_table
from tpugraphs.programs.transformer.matmuls import Weights
from tpugraphs.programs.transformer.optimisers import optimiser_of
from tpugraphs.programs.transformer.projections import project, rms_norm
from tpugraphs.programs.transformer.remat import checkpoint_policy
from tpugraphs.programs.transformer.setup import Setup

_LossAndGradients = tuple[Array, Weights]


def train_step(
    setup: Setup,
    weights: Weights,
    moments: optax.OptState,
    tokens: Array,
    targets: Array,
    frozen: Weights | None = None,
) -> tuple[Weights, optax.OptState, Array]:
    """Trains on `[batch, length]` tokens, and returns the new weights and moments, and the loss.

    With a `frozen` model, the `weights` are its adapters.
    """

    def loss_of(weights: Weights, tokens: Array, targets: Array) -> Array:
        model = with_adapters(frozen, weights) if frozen else weights
        return mean_loss(setup, model, tokens, targets)

    loss, gradients = _loss_and_gradients(setup, loss_of, weights, tokens, targets)
    with jax.named_scope("optimiser"):
        if setup.offloads_optimiser:  # The step's `out_shardings` send the new state back.
            moments = jax.device_put(moments, jax.memory.Space.Device)
        updates, moments = optimiser_of(setup).update(gradients, moments, weights)
        return optax.apply_updates(weights, updates), moments, loss


def mean_loss(setup: Setup, weights: Weights, tokens: Array, targets: Array) -> Array:
    """Returns the mean cross-entropy of the model's predictions for the targets."""
    residual = _forward_pass(setup, weights, tokens)
    token_spec = P(setup.batch_axes, setup.length_axes)
    loss_by_device = jax.shard_map(
        _summed_loss if setup.logits == "tiled" else _whole_loss,
        mesh=setup.mesh,
        in_specs=(token_spec, P(), token_spec),
        out_specs=token_spec,
        check_vma=False,
    )
    with jax.named_scope("loss"):
        head = replicated_table(setup, weights.get("head", weights["embedding"]))
        features = rms_norm(residual, weights["norm"])
        return loss_by_device(features, head, targets).sum() / targets.size


def loss_tiles(tokens: int, vocab: int) -> int:
    """Returns the number of tiles into which the loss cuts one device's tokens.

    The tiles are halved until the logits of one are few enough, or until its tokens are odd.
    """
    tiles = 1
    while tokens % (2 * tiles) == 0 and tokens * vocab > tiles * LANGUAGE_MODEL.most_logits:
        tiles *= 2
    return tiles


def _loss_and_gradients(
    setup: Setup, loss_of: Callable[..., Array], weights: Weights, tokens: Array, targets: Array
) -> _LossAndGradients:
    """Returns the batch's mean loss and its gradients, accumulated over the microbatches."""
    differentiate = jax.value_and_grad(loss_of)
    count = setup.microbatches
    if count == 1:
        return differentiate(weights, tokens, targets)

    def accumulate(
        means: _LossAndGradients, microbatch: list[Array]
    ) -> tuple[_LossAndGradients, None]:
        terms = differentiate(weights, *microbatch)
        return jax.tree.map(lambda mean, term: mean + term / count, means, terms), None

    # Adjacent sequences go to different microbatches, so that each device has its part of each.
    microbatches = [
        batch.reshape(-1, count, setup.length).swapaxes(0, 1) for batch in (tokens, targets)
    ]
    zeros = (jnp.zeros((), jnp.float32), jax.tree.map(jnp.zeros_like, weights))
    means, _ = jax.lax.scan(accumulate, zeros, microbatches)
    return means


def _forward_pass(setup: Setup, weights: Weights, tokens: Array) -> Array:
    """Returns the last layer's result. Each layer is rematerialised as the setup says."""
    positions = jnp.arange(setup.length)

    def attend_within(window: int, layer_weights: Weights, inputs: Array) -> tuple[Array, None]:
        query, key, value, _ = project(setup, layer_weights, inputs, positions)
        return attend(setup, query, key, value, window), None

    def train_layer(
        layer_kind: LayerKind, residual: Array, stored_weights: Weights
    ) -> tuple[Array, None]:
        attention = partial(attend_within, layer_kind.window)
        return apply_layer(setup, layer_kind, stored_weights, residual, attention)

    keeps_all_matmuls = setup.remat == "none"
    policy = checkpoint_policy(setup.kept, setup.offloaded, keeps_all_matmuls=keeps_all_matmuls)
    # Within a scan, XLA cannot merge the recomputation with the forward pass anyway.
    prevent_cse = setup.is_unrolled and not keeps_all_matmuls

    def train_stack(layer_kind: LayerKind, residual: Array, stack: Weights) -> Array:
        layer = partial(train_layer, layer_kind)
        body = jax.checkpoint(layer, policy=policy, prevent_cse=prevent_cse)
        if setup.is_unrolled:
            return body(residual, jax.tree.map(lambda weight: weight[0], stack))[0]
        return jax.lax.scan(body, residual, stack)[0]

    # With `jit`, the unrolled layers of one kind are traced only once.
    apply_stack = jax.jit(train_stack, static_argnums=0) if setup.is_unrolled else train_stack
    residual = embed(setup, weights, tokens, positions)
    for (layer_kind, _), stack in zip(setup.stacks, weights["layers"], strict=True):
        residual = apply_stack(layer_kind, residual, stack)
    return residual


def _cross_entropy(features: Array, head: Array, targets: Array) -> Array:
    """Returns the summed loss of `[..., d_model]` features under a head of `[vocab, d_model]`."""
    logits = (features @ head.T).astype(jnp.float32)
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(targets, len(head))).sum()


def _whole_loss(features: Array, head: Array, targets: Array) -> Array:
    """Returns the loss of one device's tokens, as `[1, 1]` for `shard_map` to concatenate."""
    return _cross_entropy(features, head, targets)[None, None]


# This gives the same value, but finds its gradients tile by tile.
_summed_loss = jax.custom_vjp(_whole_loss)


def _summed_loss_forward(
    features: Array, head: Array, targets: Array
) -> tuple[Array, tuple[Array, Array]]:
    """Returns the loss, and its gradients with respect to the features and the head.

    It finds the gradients at once, tile by tile, so that the logits of all tokens are never held.
    """
    tiles = loss_tiles(targets.size, len(head))
    differentiate = jax.value_and_grad(_cross_entropy, argnums=(0, 1))

    def add_tile(
        totals: tuple[Array, Array], tile: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        total_loss, total_head_gradient = totals
        tile_features, tile_targets = tile
        loss, (feature_gradient, head_gradient) = differentiate(tile_features, head, tile_targets)
        return (total_loss + loss, total_head_gradient + head_gradient), feature_gradient

    tiled_features = features.reshape(tiles, -1, features.shape[-1])
    tiled_targets = targets.reshape(tiles, -1)
    zeros = (jnp.float32(0), jnp.zeros_like(head))
    totals, feature_gradients = jax.lax.scan(add_tile, zeros, (tiled_features, tiled_targets))
    loss, head_gradient = totals
    return loss[None, None], (feature_gradients.reshape(features.shape), head_gradient)


def _summed_loss_backward(
    gradients: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array, None]:
    """Scales the gradients that the forward pass has found."""
    feature_gradient, head_gradient = (
        gradient * cotangent[0, 0].astype(gradient.dtype) for gradient in gradients
    )
    return feature_gradient, head_gradient, None


_summed_loss.defvjp(_summed_loss_forward, _summed_loss_backward)
