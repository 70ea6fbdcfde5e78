"""Describes what a layout does to a tensor on a TPU, in terms that carry over between programs.

A TPU stores a tensor in tiles over its two most minor axes, and pads both to whole tiles. Padding
is *needless* if swapping those two axes would remove it.
"""

from typing import NamedTuple

import numpy as np

from tpugraphs.base.arrays import AnyArray
from tpugraphs.hardware.tiles import LANES, SUBLANES, matrix_padding, tile_rows
from tpugraphs.ranking.features.tensors import OUTPUT, TENSORS_PER_NODE, Role, Tensors

_NAMED_ROLES = np.array([role for role in Role if role != Role.NONE])
_LEAST_SHARE = 1e-7  # This keeps the log of a share finite.

# Each tensor has ten values of its layout, one for each role, and its bytes. Last come the FLOPs.
LAYOUT_VALUES = TENSORS_PER_NODE * (10 + len(_NAMED_ROLES) + 1) + 1
WASTE_TERMS = 2  # One is for FLOPs, and one for bytes.
PADDING_TERMS = TENSORS_PER_NODE * 4 + 1  # `padding_terms` lists them.
OPERANDS_PADDING = [1, 2, 4, 5, 10, 11]  # These of its columns are the padding of an operand.


def padding(minor: AnyArray, second: AnyArray, bits: AnyArray, is_vector: AnyArray) -> AnyArray:
    """Returns the padded size over the true one on a TPU v3, given the two minor axes' sizes.

    A vector is folded into rows first.
    """
    rows = np.where(is_vector, np.ceil(minor / LANES), second)
    width = np.where(is_vector, minor / rows, minor)
    return matrix_padding(width, rows, tile_rows(rows, bits))


class Placement(NamedTuple):
    """How options place their output, input and kernel in memory. Each field is `[options, 3]`.

    Attributes:
        chosen: whether the option fixes the layout. It is False where the compiler chooses, and
            where there is no such tensor.
        minor: the most minor axis.
        second: the second most minor axis.
        minor_size: the size of the most minor axis.
        second_size: the size of the second most minor axis.
        padding: the padded size over the true one.
        swapped_padding: the same ratio, with those two axes in the other order.
    """

    chosen: AnyArray
    minor: AnyArray
    second: AnyArray
    minor_size: AnyArray
    second_size: AnyArray
    padding: AnyArray
    swapped_padding: AnyArray

    @property
    def excess(self) -> AnyArray:
        """The padding over that of the better order. It is 1 where the compiler chooses."""
        return np.where(self.chosen, np.maximum(self.padding / self.swapped_padding, 1), 1)


def place(tensors: Tensors, columns: AnyArray, layouts: AnyArray) -> Placement:
    """Works out the two minor axes and the padding that each option gives its tensors.

    Args:
        tensors: those of all configurable nodes.
        columns: `[options]`, the column of a config that each option is for.
        layouts: `[options, 18]`. A partial layout is completed with the usual, row-major order.
    """
    ranks = tensors.ranks[columns]
    shapes = tensors.shapes[columns]
    axes = layouts.reshape(-1, TENSORS_PER_NODE, shapes.shape[-1]).astype(int)
    minor = axes[..., 0]
    second = axes[..., 1]
    chosen = (minor >= 0) & (minor < ranks)
    last_axis = ranks - 1
    usual_second = np.where(minor == last_axis, last_axis - 1, last_axis)
    second = np.where((second >= 0) & (second < ranks), second, usual_second)
    minor = minor * chosen
    second = second.clip(0) * chosen

    is_matrix = ranks > 1
    minor_size = _at_axes(shapes, minor)
    second_size = np.where(is_matrix, _at_axes(shapes, second), 1)
    if tensors.feature_version == 1:
        as_given = matrix_padding(minor_size, second_size, SUBLANES)
        swapped = matrix_padding(second_size, minor_size, SUBLANES)
    else:
        bits = tensors.bits[columns]
        as_given = padding(minor_size, second_size, bits, ~is_matrix)
        swapped = padding(second_size, minor_size, bits, ~is_matrix)
    swapped = np.where(is_matrix, swapped, as_given)  # A vector has no other order.
    return Placement(chosen, minor, second, minor_size, second_size, as_given, swapped)


def layout_physics(
    tensors: Tensors, columns: AnyArray, layouts: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Returns `[options, LAYOUT_VALUES]` features and `[options, WASTE_TERMS]` wastes.

    The features are scaled to lie near 1. The wastes are the shares of the program's FLOPs and
    bytes that needless padding of the output adds. Sizes are relative to the program, since configs
    only ever compete within one.
    """
    placed = place(tensors, columns, layouts)
    flop_shares = tensors.flop_shares[columns]
    byte_shares = tensors.byte_shares[columns]
    excess = placed.excess
    saving = np.maximum(placed.swapped_padding / placed.padding, 1)
    minor_roles = _at_axes(tensors.roles[columns], placed.minor)
    layout_values = [
        np.ones(excess.shape),  # Once it is masked, this says whether the layout is fixed.
        np.log(placed.padding) / 2,
        np.log(excess) / 2,
        np.log(saving) / 2,
        log_share(byte_shares * (excess - 1)),
        np.log(placed.minor_size) / 3,
        np.log(placed.second_size) / 3,
        placed.minor == tensors.ranks[columns] - 1,
        placed.minor == tensors.stored_layouts[columns, :, 0],
        placed.minor > placed.second,
        *(minor_roles == role for role in _NAMED_ROLES),
    ]
    values = [value * placed.chosen for value in layout_values]
    values += [log_share(byte_shares), log_share(flop_shares)[:, None]]

    output_shares = np.stack([flop_shares, byte_shares[:, OUTPUT]], axis=1)
    wastes = output_shares * (excess[:, OUTPUT, None] - 1)
    return np.hstack(values, dtype=np.float32), wastes.astype(np.float32)


def padding_terms(tensors: Tensors, columns: AnyArray, layouts: AnyArray) -> AnyArray:
    """Returns `[options, PADDING_TERMS]`: shares of the program that padding adds, needless or not.

    Each tensor has four terms, which are shares of the program's bytes:

    1. Its padding in a TPU v3's tiles, if its layout is fixed.
    2. Its padding in tiles of full height, if its layout is fixed.
    3. Its size without padding, if its layout is fixed.
    4. Its padding in tiles of full height, taking the usual order where the compiler chooses.

    The last term is the share of the FLOPs that the padding of a fixed output adds.
    """
    last_axis = tensors.ranks[columns, :, None] - 1
    usual_layouts = last_axis - np.arange(tensors.shapes.shape[-1])
    is_matrix = tensors.ranks[columns] > 1
    placed = place(tensors, columns, layouts)
    fixed_in_full_tiles = is_matrix * _added_by_full_tiles(placed)
    usual_in_full_tiles = is_matrix * _added_by_full_tiles(place(tensors, columns, usual_layouts))
    fixed_in_v3_tiles = placed.chosen * (placed.padding - 1)
    factors = [
        fixed_in_v3_tiles,
        placed.chosen * fixed_in_full_tiles,
        placed.chosen,
        np.where(placed.chosen, fixed_in_full_tiles, usual_in_full_tiles),
    ]
    byte_terms = [tensors.byte_shares[columns] * factor for factor in factors]
    flop_term = tensors.flop_shares[columns, None] * fixed_in_v3_tiles[:, OUTPUT, None]
    return np.hstack([*byte_terms, flop_term], dtype=np.float32)


def _added_by_full_tiles(placed: Placement) -> AnyArray:
    return matrix_padding(placed.minor_size, placed.second_size, SUBLANES) - 1


def _at_axes(values: AnyArray, axes: AnyArray) -> AnyArray:
    """Picks one axis of each tensor, taking `[options, 3, 6]` values to `[options, 3]`."""
    return np.take_along_axis(values, axes[..., None], axis=-1)[..., 0]


def log_share(shares: AnyArray) -> AnyArray:
    """Returns the log of shares, scaled so that those from 0 to 1 give about -2 to 2."""
    return np.log(shares + _LEAST_SHARE) / 4 + 2
