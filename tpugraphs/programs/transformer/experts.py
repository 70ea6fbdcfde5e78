"""A mixture of experts: each token passes through the few MLPs that a router picks for it."""

from collections.abc import Callable
from functools import partial
from math import ceil

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.tpu import megablox
from jax.sharding import PartitionSpec as P
from scipy.special import bdtr

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.hardware.tiles import LANES
from tpugraphs.programs.transformer.matmuls import Weights, is_narrow, product
from tpugraphs.programs.transformer.setup import Setup
from tpugraphs.xla.internals.absent import is_for_absent_device, traced_platform


def mlp(multiply: Callable[[Array, Array], Array], weights: Weights, x: Array) -> Array:
    """Applies an MLP as far as its hidden layer."""
    up = checkpoint_name(multiply(x, weights["up"]), "mlp_in")
    if "gate" not in weights:
        return jax.nn.gelu(up)
    return jax.nn.silu(checkpoint_name(multiply(x, weights["gate"]), "mlp_in")) * up


def mixture(setup: Setup, weights: Weights, x: Array) -> Array:
    """Routes each token to its experts, and returns the weighted sum of their results."""
    logits = (x @ weights["router"].astype(x.dtype)).astype(jnp.float32)
    experts = {
        name.removeprefix("expert_"): matrices
        for name, matrices in weights.items()
        if name.startswith("expert_")
    }
    expert_axes = setup.among("expert")
    model_axes = setup.among("model")
    specs = dict.fromkeys(experts, P(expert_axes, None, model_axes))
    specs["down"] = P(expert_axes, model_axes)

    def on_one_device(experts: Weights, x: Array, logits: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        logits = logits.reshape(-1, logits.shape[-1])
        chosen = jax.lax.top_k(jax.lax.stop_gradient(logits), setup.model.experts_per_token)[1]
        picks = jax.nn.one_hot(chosen, logits.shape[-1])
        shares = jax.nn.softmax((picks * logits[:, None]).sum(axis=2)).astype(x.dtype)
        outputs = _through_experts(setup, experts, rows, chosen)
        mixed = (outputs * shares[..., None]).sum(axis=1).reshape(x.shape)
        if setup.job == "decode":
            return jax.lax.psum(mixed, (*expert_axes, *model_axes))
        if model_axes:
            return jax.lax.psum_scatter(mixed, model_axes, scatter_dimension=1, tiled=True)
        return mixed

    tokens = P(setup.batch_axes, () if setup.job == "decode" else setup.among("context"))
    return jax.shard_map(
        on_one_device,
        mesh=setup.mesh,
        in_specs=(specs, tokens, tokens),
        out_specs=P(setup.batch_axes, setup.length_axes),
        check_vma=False,
    )(experts, x, logits)


def experts_reached(tokens: int, picks: int, experts: int, devices: int = 1) -> int:
    """Returns how many experts are expected to get a token, on the device where most do.

    Each token picks its experts at random, and the devices hold equally many.

    >>> experts_reached(1, 8, 128), experts_reached(16, 8, 128), experts_reached(1, 8, 256, 4)
    (8, 82, 3)
    """
    held = experts // devices
    chance = 1 - (1 - picks / experts) ** tokens
    # The mean of a count is the sum of its chances to exceed 0, 1, 2 and so on.
    at_most = bdtr(np.arange(held), held, chance)
    expected = float((1 - at_most**devices).sum())
    return min(max(1, round(expected)), tokens * picks)


def _through_experts(setup: Setup, weights: Weights, rows: Array, chosen: Array) -> Array:
    """Returns `[tokens, picks, width]`: each row, after each expert that was chosen for it."""
    if setup.job == "decode":
        return _through_reached(setup, weights, rows, chosen)
    # On a GPU, XLA's grouped matmul would multiply every row by every expert.
    if setup.among("expert") or traced_platform() == "gpu":
        room = ceil(LANGUAGE_MODEL.expert_capacity * chosen.size / setup.model.experts)
        return _batched(setup.matmuls, weights, rows, chosen, room, setup.among("expert"))
    return _grouped(setup.matmuls, weights, rows, chosen)


def _grouped(matmuls: str, weights: Weights, rows: Array, chosen: Array) -> Array:
    """Sorts the rows by expert for a grouped matmul, so that none is dropped."""
    order = jnp.argsort(chosen.ravel())
    sizes = jax.nn.one_hot(chosen.ravel(), _count(weights), dtype=jnp.int32).sum(axis=0)

    def multiply(x: Array, matrices: Array) -> Array:
        is_quantised = is_narrow(matmuls) or getattr(matrices, "dtype", None) != x.dtype
        if is_quantised or traced_platform() != "tpu" or len(x) % LANGUAGE_MODEL.grouped_tile_rows:
            return product("ti,eio->to", x, matrices, matmuls, sizes)
        return megablox.gmm(x, matrices, sizes, x.dtype, partial(_tile, len(sizes)))

    inputs = _permuted(jnp.repeat(rows, chosen.shape[1], axis=0), order)
    outputs = checkpoint_name(multiply(mlp(multiply, weights, inputs), weights["down"]), "mlp_out")
    return _permuted(outputs, jnp.argsort(order)).reshape(*chosen.shape, -1)


def _tile(groups: int, rows: int, *widths: int) -> tuple[int, ...]:
    """Tall tiles read the weights less often, but waste more where two groups meet."""
    is_tall = (
        rows % (2 * LANGUAGE_MODEL.grouped_tile_rows) == 0
        and rows >= LANGUAGE_MODEL.tall_group_tiles * LANGUAGE_MODEL.grouped_tile_rows * groups
    )
    even = (
        min(size, ceil(size / ceil(size / LANGUAGE_MODEL.widest_grouped_tile) / LANES) * LANES)
        for size in widths
    )
    return LANGUAGE_MODEL.grouped_tile_rows * (2 if is_tall else 1), *even


@jax.custom_vjp
def _permuted(rows: Array, order: Array) -> Array:
    """Its gradient is a gather too, which is far cheaper than a scatter."""
    return rows.at[order].get(mode="promise_in_bounds")


_permuted.defvjp(
    lambda rows, order: (_permuted(rows, order), order),
    lambda order, change: (_permuted(change, jnp.argsort(order)), None),
)


def _batched(
    matmuls: str,
    weights: Weights,
    rows: Array,
    chosen: Array,
    room: int,
    expert_axes: tuple[str, ...] = (),
) -> Array:
    """Gives each expert `room` for so many rows, and multiplies all of them in one batch.

    Over `expert_axes`, rows travel to the device that holds their expert and back. A row that finds
    no room, or whose choice is no expert here, gives zeros.
    """
    experts = _count(weights) * (jax.lax.axis_size(expert_axes) if expert_axes else 1)
    wanted = chosen.ravel()
    picks = jax.nn.one_hot(wanted, experts, dtype=jnp.int32)
    places = (picks * (picks.cumsum(axis=0) - 1)).sum(axis=1)
    has_room = (places < room) & (wanted >= 0) & (wanted < experts)
    slots = jnp.where(has_room, wanted * room + places, experts * room)
    pick_of_slot = jnp.full(experts * room, chosen.size).at[slots].set(jnp.arange(chosen.size))

    token_of_slot = pick_of_slot // chosen.shape[1]
    inputs = _moved(rows, token_of_slot, slots.reshape(chosen.shape)).reshape(experts, room, -1)
    if expert_axes:
        inputs = jax.lax.all_to_all(inputs, expert_axes, 0, 1, tiled=True)
    multiply = partial(product, "eti,eio->eto", matmuls=matmuls)
    outputs = checkpoint_name(multiply(mlp(multiply, weights, inputs), weights["down"]), "mlp_out")
    if expert_axes:
        outputs = jax.lax.all_to_all(outputs, expert_axes, 1, 0, tiled=True)
    outputs = outputs.reshape(experts * room, -1)
    return _moved(outputs, slots, pick_of_slot[:, None]).reshape(*chosen.shape, -1)


@jax.custom_vjp
def _moved(rows: Array, sources: Array, destinations: Array) -> Array:
    """Returns the rows at `sources`, or zeros for a source beyond them.

    `destinations` lists the places that each row goes to, which makes the gradient a gather too.
    """
    return rows.at[sources].get(mode="fill", fill_value=0)


def _moved_back(destinations: Array, change: Array) -> tuple[Array, None, None]:
    return change.at[destinations].get(mode="fill", fill_value=0).sum(axis=1), None, None


_moved.defvjp(lambda *args: (_moved(*args), args[2]), _moved_back)


def _through_reached(setup: Setup, weights: Weights, rows: Array, chosen: Array) -> Array:
    """While decoding, every device sees every token, and reads only the experts that they reach."""
    held = _count(weights)
    devices = setup.ways(setup.among("expert"))
    if devices > 1:
        chosen -= held * jax.lax.axis_index("expert")

    if is_for_absent_device():
        # A server's kernel reads each reached expert where it lies, and XLA's gather would first
        # copy them. This program never runs, so as many adjacent experts stand for them.
        reached = experts_reached(len(rows), chosen.shape[1], setup.model.experts, devices)
        first = chosen.min()
        take = partial(jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=reached)
        room = min(
            len(rows), ceil(LANGUAGE_MODEL.expert_capacity * chosen.size / devices / reached)
        )
        return _batched(setup.matmuls, jax.tree.map(take, weights), rows, chosen - first, room)

    if chosen.size < held:
        weights = jax.tree.map(lambda matrices: matrices[chosen.ravel()], weights)
        is_held = (chosen >= 0) & (chosen < held)
        chosen = jnp.where(is_held, jnp.arange(chosen.size).reshape(chosen.shape), -1)
        return _batched(setup.matmuls, weights, rows, chosen, room=1)
    return _batched(setup.matmuls, weights, rows, chosen, room=len(rows))


def _count(weights: Weights) -> int:
    return len(jax.tree.leaves(weights)[0])
