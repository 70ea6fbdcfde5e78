"""Works out how arrays are padded to whole tiles in a TPU's memory.

A tile covers an array's two most minor axes. It is `LANES` wide along the most minor one, and up to
`SUBLANES` high along the second.
"""

from functools import lru_cache
from itertools import permutations
from math import prod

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

_DATASET_GENERATION = 3  # TpuGraphs was measured on a TPU v3.
_MOST_SEARCHED_AXES = 8  # The search for the best pair of axes is quadratic in their number.
_CACHED_SHAPES = 1 << 14


def tile_rows(rows: ArrayLike, bits: ArrayLike, generation: int = _DATASET_GENERATION) -> AnyArray:
    """Returns the height of the tiles of an array with this many rows, and bits in an element.

    The height is the least power of two that covers the rows, up to `SUBLANES`. Narrow elements of
    adjacent rows are packed into 32-bit words. A tile is at least two words high up to the TPU v3,
    and at least one word high in later generations.

    >>> tile_rows([1, 2, 3, 5, 100], bits=32).tolist(), tile_rows([1, 5], bits=16).tolist()
    ([2, 2, 4, 8, 8], [4, 8])
    """
    rows_per_word = np.maximum(_TPU.tile_word_bits // np.asarray(bits), 1)
    least_words = 2 if generation < _TPU.one_word_tile_generation else 1
    covered_rows = np.maximum(rows, rows_per_word * least_words)
    height = 2 ** np.ceil(np.log2(covered_rows))
    return np.minimum(height, SUBLANES).astype(int)


def matrix_padding(
    minor: float | AnyArray, second: float | AnyArray, height: float | AnyArray
) -> AnyArray:
    """Returns a matrix's padded size over its true size, in tiles of this height.

    `minor` and `second` are the lengths of its most minor axis and of the next one.
    """
    padded_width = np.ceil(minor / LANES) * LANES
    rows_of_tiles = np.ceil(second / height)
    return padded_width * rows_of_tiles * height / (minor * second)


def stored_elements(shape: Shape, device: Device) -> float:
    """Returns the elements that an array takes up in the device's memory, with its padding."""
    assumed = device.assumptions
    if not assumed.pads_to_tiles:
        return shape.elements
    return _tiled_elements(shape, assumed.longest_untiled_vector)


def stored_bytes(shape: Shape, device: Device) -> float:
    """Returns the bytes that an array takes up in the device's memory, with its padding."""
    return stored_elements(shape, device) * shape.bits / 8


@lru_cache(_CACHED_SHAPES)
def minor_axes(shape: Shape) -> tuple[int, ...]:
    """Returns the two axes that a TPU tiles, the most minor first.

    If the shape states no tile, the compiler is taken to choose the two that pad least.
    """
    if shape.tile or len(shape.dims) < 2:
        return shape.layout[:2]
    pairs = permutations(shape.layout[:_MOST_SEARCHED_AXES], 2)
    return min(pairs, key=lambda pair: _padding_ratio(shape, pair))


def rounded(length: float, unit: int) -> float:
    """Returns `length` rounded up to a multiple of `unit`."""
    return -(-length // unit) * unit


@lru_cache(_CACHED_SHAPES)
def _tiled_elements(shape: Shape, longest_untiled_vector: int) -> float:
    """Returns the elements of an array that is padded to its stated tile, or else the usual one."""
    if not shape.elements or not shape.dims:
        return shape.elements
    if shape.tile:
        return shape.elements * _padding_ratio_of_stated_tile(shape)
    if len(shape.dims) == 1:
        is_short = shape.elements < longest_untiled_vector
        return rounded(shape.elements, LANES if is_short else LANES * SUBLANES)
    return shape.elements * _padding_ratio(shape, minor_axes(shape))


def _padding_ratio_of_stated_tile(shape: Shape) -> float:
    """Returns the padded size over the true size, in the tile that the shape's layout states."""
    lengths = [shape.dims[axis] for axis in shape.layout]  # The most minor axis comes first.
    lengths += [1] * len(shape.tile)  # A tile may have more axes than the array.
    tiled_axes = zip(lengths, reversed(shape.tile), strict=False)
    return prod(rounded(length, tile_length) / length for length, tile_length in tiled_axes)


def _padding_ratio(shape: Shape, tiled_axes: tuple[int, ...]) -> float:
    """Returns the padded size over the true size, if a recent TPU tiles these two axes."""
    width, rows = (float(max(1, shape.dims[axis])) for axis in tiled_axes)
    bits = max(8, shape.bits)  # Elements of less than a byte are tiled as bytes are.
    height = tile_rows(rows, bits, generation=_TPU.one_word_tile_generation)
    return float(matrix_padding(width, rows, height))
