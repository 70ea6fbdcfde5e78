"""Describes an op as matrix products, and finds their padding and peak rate on the matrix unit.

A "matmul type" is a type for which a matrix unit can have a rate of its own: "f4", "s4", "f8",
"s8", "bf16", "tf32", "f32" or "f64". Several of XLA's element types share one. A product may get
more precision by multiplying several times in a narrower type, and each time is a "pass".

A "tap" is one position in a convolution's window. A "ragged dot" divides one axis of its left
operand into groups of varying size, usually to multiply each group of rows by a matrix of its own.
"""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import numpy as np

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.tiles import SUBLANES, rounded
from tpugraphs.xla import protos
from tpugraphs.xla.attributes import backend_setting
from tpugraphs.xla.messages import ALGORITHMS, PRECISIONS
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import Shape

REAL_PRODUCTS_PER_COMPLEX = 4  # (a + bi)(c + di) needs ac, ad, bc and bd.

# Each of XLA's dot algorithms multiplies in one matmul type, in this many passes.
_PRESETS = {
    "dot_any_f8_any_f8_f32": ("f8", 1),
    "dot_any_f8_any_f8_f32_fast_accum": ("f8", 1),
    "dot_f16_f16_f16": ("bf16", 1),
    "dot_f16_f16_f32": ("bf16", 1),
    "dot_bf16_bf16_bf16": ("bf16", 1),
    "dot_bf16_bf16_f32": ("bf16", 1),
    "dot_bf16_bf16_f32_x3": ("bf16", 3),
    "dot_bf16_bf16_f32_x6": ("bf16", 6),
    "dot_bf16_bf16_f32_x9": ("bf16", 9),
    "dot_bf16_bf16_fp8x3": ("f8", 3),
    "dot_bf16_bf16_fp8x4": ("f8", 4),
    "dot_tf32_tf32_f32": ("tf32", 1),
    "dot_tf32_tf32_f32_x3": ("tf32", 3),
    "dot_f32_f32_f32": ("f32", 1),
    "dot_f64_f64_f64": ("f64", 1),
}
_ALGORITHM_NAMES = dict(enumerate(ALGORITHMS))
_WIDE_TYPES = ("tf32", "f32", "f64")  # The assumption `wide_matmul_passes` has this order.
# `_pairs_inside` makes an array with an entry for each pair of an output position and a tap. With
# more pairs than this, it approximates the count instead.
_MOST_ENUMERATED_PAIRS = 1 << 22


class Matmul(NamedTuple):
    """A batch of products of an `[m, k]` matrix and a `[k, n]` matrix.

    Attributes:
        batch: The number of products.
        m: The rows of the left matrix.
        k: The length of the contracted axis.
        n: The columns of the right matrix.
        taps: The positions in a convolution's window. They are already a factor of `k`.
    """

    batch: float
    m: float
    k: float
    n: float
    taps: float = 1

    @property
    def flops(self) -> float:
        """The FLOPs of all products, without any padding."""
        return 2 * self.batch * self.m * self.k * self.n

    def padded_flops(self, device: Device) -> float:
        """Returns the FLOPs with padding, on the device's square systolic array.

        The array holds one operand, a square block at a time, while the rows of the other operand
        stream past it. So the held operand is padded to whole blocks. We assume that the compiler
        holds whichever operand gives less padding. But a convolution always holds its filter,
        unless the whole filter would leave most of one block empty.
        """
        if not self.flops:
            return 0
        size = device.matrix_size
        assumed = device.assumptions
        area = _padded_area(self.m, self.n, size, assumed)
        fills_square = self.k > size or self.n >= size * assumed.least_filter_fill
        holds_filter = self.taps > 1 and fills_square
        if not holds_filter:
            area = min(area, _padded_area(self.n, self.m, size, assumed))
        return 2 * self.batch * rounded(self.k, size) * area


def _padded_area(streamed: float, held: float, size: int, assumed: Assumptions) -> float:
    """Returns the padded elements of a result of `streamed` rows and `held` columns."""
    # Loading a block into the array takes as long as streaming a certain number of rows past it.
    # A product with fewer rows is no faster, so it is padded to that number.
    padded_rows = max(rounded(streamed, SUBLANES), size * assumed.tile_loading_share)
    return padded_rows * rounded(held, size)


def matmul_of(op: Op) -> Matmul:
    """Returns the products that a dot, a ragged dot or a convolution comes down to."""
    left, right = (operand.shape.dims for operand in op.operands[:2])
    if op.opcode == "convolution":
        return _convolution_matmul(op, left, right)
    if op.opcode == "ragged-dot":
        return _ragged_matmul(op, left, right)
    return dot_matmul(left, right, op.proto.dot.lhs_batch, op.proto.dot.lhs_contracting)


def reached_share(op: Op) -> float:
    """Returns the share of a ragged dot's right operand that has to be read.

    That operand has a matrix for each group, and each row of the left operand is multiplied by only
    one of them. So with fewer rows than groups, some of the matrices are never read.
    """
    matmul = matmul_of(op)
    reached_elements = matmul.batch * matmul.k * matmul.n
    return min(1, reached_elements / max(1, op.operands[1].shape.elements))


def dot_matmul(
    left: tuple[int, ...],
    right: tuple[int, ...],
    batch_axes: Iterable[int],
    contracted_axes: Iterable[int],
) -> Matmul:
    """Returns the products of a dot whose operands have these sizes. The axes are `left`'s."""
    batch = prod(left[axis] for axis in batch_axes)
    k = prod(left[axis] for axis in contracted_axes)
    shared_elements = max(1, batch * k)
    return Matmul(batch, prod(left) / shared_elements, k, prod(right) / shared_elements)


def _ragged_matmul(op: Op, left: tuple[int, ...], right: tuple[int, ...]) -> Matmul:
    """Returns the products of a ragged dot, whose groups are taken to be of equal size.

    Each group is a product of its own, and so is padded by itself.
    """
    axes = op.proto.ragged.dot
    ragged_axes = set(op.proto.ragged.lhs_ragged)
    dense = dot_matmul(left, right, axes.lhs_batch, axes.lhs_contracting)
    groups = max(1, op.operands[2].shape.dims[-1])
    if ragged_axes.intersection(axes.lhs_batch) or not dense.flops:
        return dense
    if ragged_axes.intersection(axes.lhs_contracting):
        filled_groups = min(groups, dense.k)
        return dense._replace(batch=dense.batch * filled_groups, k=dense.k / filled_groups)
    filled_groups = min(groups, dense.m)
    return Matmul(dense.batch * filled_groups, dense.m / filled_groups, dense.k, dense.n / groups)


def _convolution_matmul(op: Op, image: tuple[int, ...], filter_dims: tuple[int, ...]) -> Matmul:
    """Returns the products of a convolution, as an implicit GEMM (im2col) computes it.

    A TPU's compiler also writes dots as convolutions, and turns a dot's further axes into spatial
    axes. So a spatial axis may really be a dot's rows, columns, batch or contracted axis. The loop
    tests for each of those cases before it treats the axis as one along which a window slides.
    """
    proto = op.proto
    axes = proto.convolution
    output = op.shape.dims
    groups = max(1, proto.feature_group_count) * max(1, proto.batch_group_count)
    batch: float = groups
    m: float = output[axes.output_batch]
    k: float = filter_dims[axes.kernel_input_feature]
    n = output[axes.output_feature] / groups
    taps: float = 1

    spatial = zip(proto.window.dimensions, axes.input_spatial, axes.output_spatial, strict=False)
    for window, input_axis, output_axis in spatial:
        positions = max(1, output[output_axis])
        pairs = _pairs_inside(window, image[input_axis], positions)
        if window.size == 1:  # Only the image has this axis.
            m *= pairs
        elif image[input_axis] == 1:  # Only the filter has it.
            n *= pairs
        elif pairs == positions == window.size:  # Each position meets a tap of its own.
            batch *= pairs
        elif window.size > positions:  # The axis is summed over, as in the gradient of a filter.
            batch *= positions
            k = k * pairs / positions
        else:  # The window really slides.
            m *= positions
            taps *= pairs / positions
    # The taps are set side by side along the contracted axis, to fill the matrix unit.
    return Matmul(batch, m, k * taps, n, taps)


def with_stacked_taps(convolution: Op, matmul: Matmul) -> Matmul:
    """Returns a filter's gradient as one product, and any other convolution's products unchanged.

    `matmul_of` gives a product for each tap of the filter, with a row for each input feature. All
    of them have the same other operand, so their rows can be stacked. That matters if the input has
    few features, as a colour image has.
    """
    axes = convolution.proto.convolution
    image = convolution.operands[0].shape.dims
    windows = convolution.proto.window.dimensions
    taps = 1
    for window, input_axis, output_axis in zip(
        windows, axes.input_spatial, axes.output_spatial, strict=False
    ):
        positions = convolution.shape.dims[output_axis]
        if window.size > positions > 0 and image[input_axis] > 1:
            taps *= positions
    return matmul._replace(batch=matmul.batch / taps, m=matmul.m * taps, taps=matmul.taps * taps)


def _pairs_inside(window: protos.WindowDimension, length: int, positions: int) -> float:
    """Counts the pairs of an output position and a tap that meet an element of the input.

    The other pairs meet padding, or the holes that dilating the input leaves.
    """
    stride = max(1, window.stride)
    input_dilation = max(1, window.base_dilation)
    all_pairs = positions * window.size
    if all_pairs > _MOST_ENUMERATED_PAIRS:  # Approximate it by the lower of two bounds.
        return min(all_pairs / input_dilation, length * min(positions, window.size))

    tap_offsets = np.arange(window.size) * max(1, window.window_dilation) - window.padding_low
    indices = np.add.outer(np.arange(positions) * stride, tap_offsets)  # [positions, taps]
    is_inside = (indices >= 0) & (indices < length * input_dilation)
    is_element = indices % input_dilation == 0
    return int((is_inside & is_element).sum())


def matmul_rate(op: Op, device: Device) -> float:
    """Returns the device's peak FLOPs a second for this op's types, precision and algorithm."""
    left, right = (operand.shape for operand in op.operands[:2])
    algorithm, precision = _algorithm_and_precision(op)
    if algorithm in _PRESETS:
        preset_type, passes = _PRESETS[algorithm]
        matmul_types = {preset_type}
    else:
        passes = 1
        left_type = _matmul_type(left, device, precision)
        right_type = _matmul_type(right, device, precision)
        matmul_types = {left_type, right_type}
        # If the two matmul types start with different letters, as an integer type and a float type
        # do, the product is taken to be no faster than in bfloat16.
        if left_type[0] != right_type[0]:
            matmul_types.add("bf16")
    if _is_complex(left) or _is_complex(right):
        passes *= REAL_PRODUCTS_PER_COMPLEX
    return min(_peak_rate(matmul_type, device) for matmul_type in matmul_types) / passes


def float32_rate(device: Device) -> float:
    """Returns the peak FLOPs a second of matmuls that keep all of float32's precision."""
    return _peak_rate("f32", device)


def has_unknown_algorithm(op: Op) -> bool:
    """Says whether a matmul asks for a dot algorithm whose cost is not known."""
    algorithm, _ = _algorithm_and_precision(op)
    return algorithm != "unset" and algorithm not in _PRESETS


def _peak_rate(matmul_type: str, device: Device) -> float:
    """Returns the FLOPs a second in this type, allowing for the passes of tf32, f32 and f64."""
    passes = dict(zip(_WIDE_TYPES, device.assumptions.wide_matmul_passes, strict=True))
    return device.flops_in(matmul_type) / passes.get(matmul_type, 1)


def _algorithm_and_precision(op: Op) -> tuple[str, str]:
    """Returns the names of a matmul's algorithm and of its operands' highest precision."""
    cublas_config = backend_setting(op, "gemm_backend_config", "precision_config")
    if isinstance(cublas_config, dict):  # A call of cuBLAS has both in its backend config.
        algorithm = str(cublas_config.get("algorithm", "unset")).lower().removeprefix("alg_")
        stated = str(cublas_config.get("operand_precision")).lower()
        precisions = [name for name in PRECISIONS if name in stated]
    else:
        config = op.proto.precision
        algorithm = _ALGORITHM_NAMES.get(config.algorithm, "")
        precisions = [name for number, name in enumerate(PRECISIONS) if number in config.operands]
    highest_precision = precisions[-1] if precisions else "default"
    return algorithm, highest_precision


def _matmul_type(shape: Shape, device: Device, precision: str) -> str:
    """Returns the matmul type in which the device multiplies an operand of this shape."""
    bits = shape.bits // 2 if _is_complex(shape) else shape.bits
    if bits > 32:
        return "f64"

    is_integer = shape.dtype.startswith(("s", "u", "pred"))
    if is_integer:
        if bits <= 4:
            return "s4"
        return "s8" if bits <= 8 else "f32"

    if bits == 32:
        return device.assumptions.float32_matmul_types[PRECISIONS.index(precision)]
    if bits <= 4:
        return "f4"
    return "f8" if bits <= 8 else "bf16"


def _is_complex(shape: Shape) -> bool:
    return shape.dtype.startswith("c")
