"""How arrays are padded to tiles in a TPU's memory."""

from functools import lru_cache
from itertools import permutations
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tpugraphs.assumptions.table import default_assumptions
from tpugraphs.base.arrays import AnyArray
from tpugraphs.hardware.devices import Device
from tpugraphs.xla.shapes import Shape

# A tile's sizes are the same for every TPU and every model, and ranking needs them too.
_TPU = default_assumptions("tpu")
LANES = _TPU.lanes
SUBLANES = _TPU.sublanes


def tile_rows(rows: ArrayLike, bits: ArrayLike, generation: int = 3) -> AnyArray:
    """The height of the tiles of a tensor with this many rows, and elements of this many bits.

    Narrow elements of adjacent rows are packed into 32-bit words. A tile is at least two words
    high up to TPU v3, on which the dataset was measured, and one word since.

    >>> tile_rows([1, 2, 3, 5, 100], bits=32).tolist(), tile_rows([1, 5], bits=16).tolist()
    ([2, 2, 4, 8, 8], [4, 8])
    """
    lowest = np.maximum(32 // np.asarray(bits), 1) * (2 if generation < 4 else 1)
    covering = 2 ** np.ceil(np.log2(np.maximum(rows, lowest)))
    return np.minimum(covering, SUBLANES).astype(int)


def matrix_padding(minor: Any, second: Any, height: ArrayLike) -> AnyArray:
    """The padded size over the true one, in tiles of this height."""
    return np.ceil(minor / LANES) * LANES * np.ceil(second / height) * height / (minor * second)


def stored_elements(shape: Shape, device: Device) -> float:
    return _tiled_elements(shape) if device.assumptions.pads_to_tiles else shape.elements


def stored_bytes(shape: Shape, device: Device) -> float:
    return stored_elements(shape, device) * shape.bits / 8


@lru_cache(1 << 14)
def minor_axes(shape: Shape) -> tuple[int, ...]:
    """The two that a TPU tiles, minor first. Left to choose, it pads as little as it can."""
    if shape.tile or len(shape.dims) < 2:
        return shape.layout[:2]
    pairs = permutations(shape.layout[:8], 2)
    return min(pairs, key=lambda pair: _growth(shape, pair))


@lru_cache(1 << 14)
def _tiled_elements(shape: Shape) -> float:
    if not shape.elements or not shape.dims:
        return shape.elements
    if shape.tile:
        lengths = [*(shape.dims[axis] for axis in shape.layout), *[1] * len(shape.tile)]
        tiled = zip(lengths, reversed(shape.tile), strict=False)
        return shape.elements * prod(rounded(length, tile) / length for length, tile in tiled)
    if len(shape.dims) == 1:
        is_short = shape.elements < _TPU.longest_untiled_vector
        return rounded(shape.elements, LANES if is_short else LANES * SUBLANES)
    return shape.elements * _growth(shape, minor_axes(shape))


def _growth(shape: Shape, pair: tuple[int, ...]) -> float:
    lanes, rows = (float(max(1, shape.dims[axis])) for axis in pair)
    return float(matrix_padding(lanes, rows, tile_rows(rows, max(8, shape.bits), generation=4)))


def rounded(length: float, unit: int) -> float:
    return -(-length // unit) * unit
