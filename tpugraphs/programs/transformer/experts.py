"""A mixture of experts: each token passes through the few MLPs that a router picks for it.

On one device, the tokens are `rows` of `[tokens, d_model]`, and `chosen` is `[tokens, picks]`: the
experts that were picked for each. In the formulas, `t` is the row, `e` the expert, `i` the input
feature and `o` the output feature.
"""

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
from scipy.special import bdtr as binomial_cdf

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.base.arrays import round_up
from tpugraphs.hardware.tiles import LANES
from tpugraphs.programs.transformer.matmuls import GroupQuantised, Weights, is_narrow, product
from tpugraphs.programs.transformer.setup import Axes, Setup
from tpugraphs.xla.internals.absent import is_for_absent_device, traced_platform

_Multiply = Callable[[Array, Array], Array]  # It takes activations and a matrix of weights.


def mlp_hidden(multiply: _Multiply, weights: Weights, inputs: Array) -> Array:
    """Returns an MLP's hidden layer: by SwiGLU if it has a gate, and otherwise by GELU."""
    up = checkpoint_name(multiply(inputs, weights["up"]), "mlp_in")
    if "gate" not in weights:
        return jax.nn.gelu(up)
    gate = checkpoint_name(multiply(inputs, weights["gate"]), "mlp_in")
    return jax.nn.silu(gate) * up


def mixture(setup: Setup, weights: Weights, inputs: Array) -> Array:
    """Routes each token of `[batch, length, d_model]`, and sums its experts' weighted results."""
    router_logits = (inputs @ weights["router"].astype(inputs.dtype)).astype(jnp.float32)
    expert_weights = {
        name.removeprefix("expert_"): matrices
        for name, matrices in weights.items()
        if name.startswith("expert_")
    }

    # The axis `model` splits each expert's hidden width.
    expert_axes = setup.split_axes("expert")
    model_axes = setup.split_axes("model")
    weight_specs = dict.fromkeys(expert_weights, P(expert_axes, None, model_axes))
    weight_specs["down"] = P(expert_axes, model_axes)
    token_spec = P(setup.batch_axes, setup.context_axes)
    mix_on_mesh = jax.shard_map(
        partial(_mix_on_one_device, setup),
        mesh=setup.mesh,
        in_specs=(weight_specs, token_spec, token_spec),
        out_specs=P(setup.batch_axes, setup.length_axes),
        check_vma=False,
    )
    return mix_on_mesh(expert_weights, inputs, router_logits)


def experts_reached(tokens: int, picks: int, experts: int, devices: int = 1) -> int:
    """Returns how many experts are expected to get a token, on the device where most do.

    Each token picks its experts at random, and the devices hold equally many. So a device's count
    is taken to be binomial, and the result is the mean of the largest of those counts.

    >>> experts_reached(1, 8, 128), experts_reached(16, 8, 128), experts_reached(1, 8, 256, 4)
    (8, 82, 3)
    """
    experts_per_device = experts // devices
    chance_of_a_token = 1 - (1 - picks / experts) ** tokens
    counts = np.arange(experts_per_device)
    chance_of_at_most = binomial_cdf(counts, experts_per_device, chance_of_a_token)
    # The mean of a count is the sum of its chances to exceed 0, 1, 2 and so on.
    chance_that_any_exceeds = 1 - chance_of_at_most**devices
    expected = float(chance_that_any_exceeds.sum())
    return min(max(1, round(expected)), tokens * picks)


def _mix_on_one_device(setup: Setup, weights: Weights, inputs: Array, logits: Array) -> Array:
    """Applies top-k routing and the experts, and adds up the devices' partial results."""
    experts = setup.model.experts
    rows = inputs.reshape(-1, inputs.shape[-1])
    logits = logits.reshape(-1, experts)
    _, chosen = jax.lax.top_k(jax.lax.stop_gradient(logits), setup.model.experts_per_token)
    # A one-hot product reads the chosen logits, since the gradient of a gather is a scatter.
    is_chosen = jax.nn.one_hot(chosen, experts)
    chosen_logits = (is_chosen * logits[:, None]).sum(axis=2)
    routing_weights = jax.nn.softmax(chosen_logits).astype(inputs.dtype)

    outputs = _apply_experts(setup, weights, rows, chosen)
    mixed = (outputs * routing_weights[..., None]).sum(axis=1).reshape(inputs.shape)
    if setup.job == "decode":
        return jax.lax.psum(mixed, setup.tensor_axes)
    if setup.tensor_axes:
        return jax.lax.psum_scatter(mixed, setup.tensor_axes, scatter_dimension=1, tiled=True)
    return mixed


def _apply_experts(setup: Setup, weights: Weights, rows: Array, chosen: Array) -> Array:
    """Returns `[tokens, picks, d_model]`: each row, after each expert that was chosen for it."""
    if setup.job == "decode":
        return _apply_reached_experts(setup, weights, rows, chosen)
    expert_axes = setup.split_axes("expert")
    # On a GPU, XLA's grouped matmul would multiply every row by every expert.
    if expert_axes or traced_platform() == "gpu":
        room = ceil(LANGUAGE_MODEL.expert_capacity * chosen.size / setup.model.experts)
        return _batched(setup.matmuls, weights, rows, chosen, room, expert_axes)
    return _grouped(setup.matmuls, weights, rows, chosen)


def _apply_reached_experts(setup: Setup, weights: Weights, rows: Array, chosen: Array) -> Array:
    """Applies the experts to decode: a device sees all tokens, and reads only the experts reached.

    A pick of another device's expert gives zeros.
    """
    local_experts = _count_experts(weights)
    devices = setup.ways(setup.split_axes("expert"))
    if devices > 1:  # This device's first expert becomes number 0.
        chosen -= local_experts * jax.lax.axis_index("expert")

    if is_for_absent_device():
        # A server's kernel reads each reached expert where it lies, and XLA's gather would first
        # copy them. This program never runs, so as many adjacent experts stand for them.
        tokens, picks = chosen.shape
        reached = experts_reached(tokens, picks, setup.model.experts, devices)
        first_expert = chosen.min()
        reached_weights = jax.tree.map(
            lambda matrices: jax.lax.dynamic_slice_in_dim(matrices, first_expert, reached), weights
        )
        room = min(tokens, ceil(LANGUAGE_MODEL.expert_capacity * chosen.size / devices / reached))
        return _batched(setup.matmuls, reached_weights, rows, chosen - first_expert, room)

    if chosen.size < local_experts:  # With so few picks, each gets a copy of its expert.
        weights_by_pick = jax.tree.map(lambda matrices: matrices[chosen.ravel()], weights)
        is_local = (chosen >= 0) & (chosen < local_experts)
        chosen_copies = jnp.where(is_local, jnp.arange(chosen.size).reshape(chosen.shape), -1)
        return _batched(setup.matmuls, weights_by_pick, rows, chosen_copies, room=1)
    return _batched(setup.matmuls, weights, rows, chosen, room=len(rows))


def _grouped(matmuls: str, weights: Weights, rows: Array, chosen: Array) -> Array:
    """Sorts the rows by expert for a grouped matmul, so that none is dropped, as in MegaBlocks."""
    tokens, picks = chosen.shape
    order = jnp.argsort(chosen.ravel())
    is_chosen = jax.nn.one_hot(chosen.ravel(), _count_experts(weights), dtype=jnp.int32)
    group_sizes = is_chosen.sum(axis=0)

    sorted_rows = _permute(jnp.repeat(rows, picks, axis=0), order)
    outputs = _expert_mlp(partial(_grouped_matmul, matmuls, group_sizes), weights, sorted_rows)
    return _permute(outputs, jnp.argsort(order)).reshape(tokens, picks, -1)


def _grouped_matmul(
    matmuls: str, group_sizes: Array, rows: Array, matrices: Array | GroupQuantised
) -> Array:
    """Multiplies each group of rows by its expert's matrix.

    The Megablox kernel does so where it can: on a TPU, for whole tiles, and without quantisation.
    """
    is_quantised = (
        is_narrow(matmuls) or isinstance(matrices, GroupQuantised) or matrices.dtype != rows.dtype
    )
    has_whole_tiles = len(rows) % LANGUAGE_MODEL.grouped_tile_rows == 0
    if traced_platform() == "tpu" and has_whole_tiles and not is_quantised:
        tiling = partial(_tile_shape, len(group_sizes))
        return megablox.gmm(rows, matrices, group_sizes, rows.dtype, tiling)
    return product("ti,eio->to", rows, matrices, matmuls, group_sizes)


def _tile_shape(groups: int, rows: int, input_width: int, output_width: int) -> tuple[int, ...]:
    """Returns the rows, the input width and the output width of a Megablox tile.

    Tall tiles read the weights less often, but waste more where two groups meet.
    """
    usual_rows = LANGUAGE_MODEL.grouped_tile_rows
    tall_rows = 2 * usual_rows
    has_tall_groups = rows >= LANGUAGE_MODEL.tall_group_tiles * usual_rows * groups
    tile_rows = tall_rows if has_tall_groups and rows % tall_rows == 0 else usual_rows
    return tile_rows, _tile_width(input_width), _tile_width(output_width)


def _tile_width(width: int) -> int:
    """Returns the width of the fewest equal tiles, of whole lanes, that cover a matrix's width."""
    tiles = ceil(width / LANGUAGE_MODEL.widest_grouped_tile)
    return min(width, round_up(ceil(width / tiles), multiple=LANES))


def _batched(
    matmuls: str,
    weights: Weights,
    rows: Array,
    chosen: Array,
    room: int,
    expert_axes: Axes = (),
) -> Array:
    """Gives each expert `room` slots for rows, and multiplies all slots in one batch, as in GShard.

    Over `expert_axes`, rows travel to the device that holds their expert and back. A pick that
    finds no slot, or whose expert's number is out of range, gives zeros.
    """
    tokens, picks = chosen.shape
    experts = _count_experts(weights)
    if expert_axes:
        experts *= jax.lax.axis_size(expert_axes)
    slot_of_pick, pick_of_slot = _assign_slots(chosen.ravel(), experts, room)

    token_of_slot = pick_of_slot // picks
    inputs = _move(rows, token_of_slot, slot_of_pick.reshape(tokens, picks))
    inputs = inputs.reshape(experts, room, -1)
    if expert_axes:
        inputs = jax.lax.all_to_all(inputs, expert_axes, split_axis=0, concat_axis=1, tiled=True)
    outputs = _expert_mlp(partial(product, "eti,eio->eto", matmuls=matmuls), weights, inputs)
    if expert_axes:
        outputs = jax.lax.all_to_all(outputs, expert_axes, split_axis=1, concat_axis=0, tiled=True)
    outputs = outputs.reshape(experts * room, -1)
    return _move(outputs, slot_of_pick, pick_of_slot[:, None]).reshape(tokens, picks, -1)


def _assign_slots(expert_of_pick: Array, experts: int, room: int) -> tuple[Array, Array]:
    """Gives each expert's slots to the first picks that ask for them.

    Returns:
        The slot of each pick, and the pick of each of the `[experts * room]` slots. A pick without
        a slot, and an empty slot, get an index just beyond the last.
    """
    slot_count = experts * room
    pick_count = len(expert_of_pick)
    is_chosen = jax.nn.one_hot(expert_of_pick, experts, dtype=jnp.int32)
    place_in_queue = (is_chosen * (is_chosen.cumsum(axis=0) - 1)).sum(axis=1)
    has_slot = (place_in_queue < room) & (expert_of_pick >= 0) & (expert_of_pick < experts)
    slot_of_pick = jnp.where(has_slot, expert_of_pick * room + place_in_queue, slot_count)
    empty_slots = jnp.full(slot_count, pick_count)
    pick_of_slot = empty_slots.at[slot_of_pick].set(jnp.arange(pick_count))
    return slot_of_pick, pick_of_slot


def _expert_mlp(multiply: _Multiply, weights: Weights, inputs: Array) -> Array:
    hidden = mlp_hidden(multiply, weights, inputs)
    return checkpoint_name(multiply(hidden, weights["down"]), "mlp_out")


def _count_experts(weights: Weights) -> int:
    """Returns how many experts this device holds, which is every array's first dimension."""
    return len(jax.tree.leaves(weights)[0])


@jax.custom_vjp
def _permute(rows: Array, order: Array) -> Array:
    """Reorders rows. The gradient is a gather too, which is far cheaper than a scatter."""
    return rows.at[order].get(mode="promise_in_bounds")


def _permute_forward(rows: Array, order: Array) -> tuple[Array, Array]:
    return _permute(rows, order), order


def _permute_backward(order: Array, cotangent: Array) -> tuple[Array, None]:
    return _permute(cotangent, jnp.argsort(order)), None


_permute.defvjp(_permute_forward, _permute_backward)


@jax.custom_vjp
def _move(rows: Array, sources: Array, destinations: Array) -> Array:
    """Returns the rows at `sources`, or zeros for a source beyond them.

    `destinations` is `[rows, copies]`. It lists the places that each row goes to, which makes the
    gradient a gather too.
    """
    return rows.at[sources].get(mode="fill", fill_value=0)


def _move_forward(rows: Array, sources: Array, destinations: Array) -> tuple[Array, Array]:
    return _move(rows, sources, destinations), destinations


def _move_backward(destinations: Array, cotangent: Array) -> tuple[Array, None, None]:
    gradient_of_copies = cotangent.at[destinations].get(mode="fill", fill_value=0)
    return gradient_of_copies.sum(axis=1), None, None


_move.defvjp(_move_forward, _move_backward)
