"""The type of one array in a program: its elements, its axes and how it lies in memory."""

import re
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import NamedTuple

from tpugraphs.base.errors import InputError
from tpugraphs.xla import messages, protos

# The names of XLA's `PrimitiveType`, by number.
TYPE_NAMES = str.split(
    "invalid pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 tuple opaque c64 bf16 token c128 "
    "f8e5m2 f8e4m3fn s4 u4 f8e4m3b11fnuz f8e5m2fnuz f8e4m3fnuz s2 u2 f8e4m3 f8e3m4 s1 u1 "
    "f4e2m1fn f8e8m0fnu buffer f6e3m2fn f6e2m3fn"
)
# These are the bits of each float type's exponent and mantissa.
FLOAT_WIDTHS = {
    "f64": (11, 52),
    "f32": (8, 23),
    "bf16": (8, 7),
    "f16": (5, 10),
    "f8e5m2": (5, 2),
    "f8e4m3fn": (4, 3),
}
HOST_SPACE = 5  # This is XLA's number for the host's memory.
_TUPLE_TYPE = TYPE_NAMES.index("tuple")
_TOO_MANY_ELEMENTS = 2**80  # Only a size that stands for "unknown" makes an array this large.


class Shape(NamedTuple):
    """An array's type. Make one with `shape_of`.

    Attributes:
        dtype: XLA's name for the type of its elements, as in "bf16".
        dims: the size of each axis.
        layout: the axes, from minor to major.
        tile: the sizes to which a TPU pads the minor axes. It is empty before compilation.
        space: which memory holds it, where 0 is the device's main memory.
        elements: how many elements it has.
        bits: the width of one element.
        bytes: its size without padding.
    """

    dtype: str
    dims: tuple[int, ...]
    layout: tuple[int, ...]
    tile: tuple[int, ...]
    space: int
    elements: int
    bits: int
    bytes: float

    @property
    def lengths(self) -> list[int]:
        """The axes' sizes from minor to major, without those of 1, which a compiler drops.

        Two sizes of 1 follow, so that the first two entries always exist.
        """
        sizes = [self.dims[axis] for axis in self.layout if self.dims[axis] > 1]
        return [*sizes, 1, 1]

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


@lru_cache(1 << 14)
def shape_of(
    dtype: str,
    dims: tuple[int, ...],
    layout: tuple[int, ...] = (),
    tile: tuple[int, ...] = (),
    space: int = 0,
) -> Shape:
    """Returns a shape with its sizes worked out. Without a valid layout, it is row-major."""
    elements = prod(dims)
    if min(dims, default=0) < 0 or elements >= _TOO_MANY_ELEMENTS:
        raise InputError(f"it has an array of shape {list(dims)[:8]}. Every size must be static.")
    if sorted(layout) != list(range(len(dims))):
        layout = tuple(reversed(range(len(dims))))
    if not all(tile):
        tile = ()
    bits = _bits_of(dtype)
    return Shape(dtype, dims, layout, tile, space, elements, bits, elements * bits / 8)


def leaves(shape: protos.Shape) -> tuple[Shape, ...]:
    """Returns the arrays of one of XLA's shapes, with tuples flattened."""
    return _leaves(shape.SerializeToString())


def leaf_offset(shape: protos.Shape, index: int) -> int:
    """Returns where a tuple's element starts among the tuple's leaves."""
    return _offsets(shape.SerializeToString())[index]


def _bits_of(dtype: str) -> int:
    width = re.search(r"\d+", dtype)
    if width:
        return int(width[0])
    return 8 if dtype == "pred" else 0


@lru_cache(1 << 14)
def _leaves(serialised: bytes) -> tuple[Shape, ...]:
    shape = _parsed(serialised)
    if shape.element_type == _TUPLE_TYPE:
        return tuple(leaf for element in shape.tuple_shapes for leaf in _leaves(element))
    is_known = 0 <= shape.element_type < len(TYPE_NAMES)
    dtype = TYPE_NAMES[shape.element_type] if is_known else "u8"  # XLA's new types are narrow.
    layout = shape.layout
    tile = tuple(layout.tiles[0].dimensions) if layout.tiles else ()
    order = tuple(layout.minor_to_major)
    return (shape_of(dtype, tuple(shape.dimensions), order, tile, layout.memory_space),)


@lru_cache(64)
def _offsets(serialised: bytes) -> list[int]:
    leaf_counts = [len(_leaves(element)) for element in _parsed(serialised).tuple_shapes]
    return [0, *accumulate(leaf_counts)]


def _parsed(serialised: bytes) -> protos.Shape:
    shape = messages.parse(protos.Shape, serialised)
    if shape is None:
        raise InputError("the HLO is damaged: a shape cannot be read. Export it again.")
    return shape
