"""The sizes and columns of the dataset's arrays. `docs/data.md` has the full tables."""

from typing import Literal

Kind = Literal["layout", "tile"]

NODE_FEATURES = 140
AXIS_SLOTS = 6
LAYOUT_SLOTS = 3 * AXIS_SLOTS  # The output, operand 0 and operand 1.
TILE_FEATURES = 24
LARGEST_AXIS = 63

# Columns of `node_feat`.
ELEMENT_TYPES = slice(2, 21)
HALF_PRECISION = [12, 15]  # f16 and bf16, among the element types.
SHAPE = slice(21, 27)
DIMENSIONS = slice(31, 37)
WINDOW_SIZES = slice(37, 43)
CONVOLUTION_AXES = slice(93, 107)
INPUT_SPATIAL_AXES = slice(95, 99)
KERNEL_SPATIAL_AXES = slice(101, 105)
GROUP_COUNTS = slice(107, 109)
LAYOUT = slice(134, 140)
