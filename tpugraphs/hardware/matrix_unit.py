"""An op as products of matrices: their padding on the matrix unit, and its rate in their types."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from tpugraphs.assumptions.table import default_assumptions
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.tiles import SUBLANES, rounded
from tpugraphs.xla.attributes import backend_setting
from tpugraphs.xla.messages import ALGORITHMS, PRECISIONS
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import Shape

# The type in which each of XLA's algorithms multiplies, and how many times over.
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
_WIDE_TYPES = ("tf32", "f32", "f64")  # In the order of `wide_matmul_passes`.
_TILE_LOADING_SHARE = default_assumptions("tpu").tile_loading_share
_REAL_PRODUCTS = 4  # In one of complex numbers.


class Matmul(NamedTuple):
    """`batch` products of an m x k by a k x n matrix. A convolution's `taps` are among these."""

    batch: float
    m: float
    k: float
    n: float
    taps: float = 1

    @property
    def flops(self) -> float:
        return 2 * self.batch * self.m * self.k * self.n

    def padded_flops(self, size: int) -> float:
        """One operand is held in the unit, in whole squares, and the other's rows stream past.

        Loading a square takes as long as streaming a part of its rows. Of a convolution, it
        is the filter that is held, unless all of it would leave most of a square empty.
        """
        holds_filter = self.taps > 1 and (self.k > size or self.n >= size / 2)
        ways = [(self.m, self.n), (self.n, self.m)][: 1 if holds_filter else 2]
        areas = (
            max(rounded(rows, SUBLANES), size * _TILE_LOADING_SHARE) * rounded(columns, size)
            for rows, columns in ways
        )
        return 2 * self.batch * rounded(self.k, size) * min(areas) if self.flops else 0


def matmul_of(op: Op) -> Matmul:
    left, right = (operand.shape.dims for operand in op.operands[:2])
    if op.opcode == "convolution":
        return _convolution(op, left, right)
    if op.opcode == "ragged-dot":
        return _ragged(op, left, right)
    return dot_matmul(left, right, op.proto.dot.lhs_batch, op.proto.dot.lhs_contracting)


def reached_share(op: Op) -> float:
    """Of a ragged dot's second operand. A row meets one group's matrix, so few rows reach few."""
    matmul = matmul_of(op)
    return min(1, matmul.batch * matmul.k * matmul.n / max(1, op.operands[1].shape.elements))


def dot_matmul(
    left: tuple[int, ...], right: tuple[int, ...], batch_axes: Any, contracted_axes: Any
) -> Matmul:
    """The axes are those of `left`."""
    batch, k = (prod(left[axis] for axis in axes) for axes in (batch_axes, contracted_axes))
    return Matmul(batch, prod(left) / max(1, batch * k), k, prod(right) / max(1, batch * k))


def _ragged(op: Op, left: tuple[int, ...], right: tuple[int, ...]) -> Matmul:
    """The groups are taken to be of equal size. Each is a product of its own, and padded apart."""
    axes, ragged = op.proto.ragged.dot, {*op.proto.ragged.lhs_ragged}
    whole = dot_matmul(left, right, axes.lhs_batch, axes.lhs_contracting)
    groups = max(1, op.operands[2].shape.dims[-1])
    if ragged & {*axes.lhs_batch} or not whole.flops:
        return whole
    if ragged & {*axes.lhs_contracting}:
        reached = min(groups, whole.k)
        return whole._replace(batch=whole.batch * reached, k=whole.k / reached)
    reached = min(groups, whole.m)
    return Matmul(whole.batch * reached, whole.m / reached, whole.k, whole.n / groups)


def _convolution(op: Op, image: tuple[int, ...], kernel: tuple[int, ...]) -> Matmul:
    """A TPU's compiler writes dots as convolutions, with their further axes as windows."""
    proto, axes, output = op.proto, op.proto.convolution, op.shape.dims
    groups = max(1, proto.feature_group_count) * max(1, proto.batch_group_count)
    batch: float = groups
    m: float = output[axes.output_batch]
    k: float = kernel[axes.kernel_input_feature]
    n = output[axes.output_feature] / groups
    taps = []
    spatial = zip(proto.window.dimensions, axes.input_spatial, axes.output_spatial, strict=False)
    for window, read, written in spatial:
        positions = max(1, output[written])
        pairs = _pairs_inside(window, image[read], positions)
        if window.size == 1:
            m *= pairs
        elif image[read] == 1:
            n *= pairs
        elif pairs == positions == window.size:
            batch *= pairs
        elif window.size > positions:  # As in the gradient of a filter.
            batch, k = batch * positions, k * pairs / positions
        else:
            m *= positions
            taps.append(pairs / positions)
    # The taps are set side by side, to fill the unit.
    return Matmul(batch, m, k * prod(taps), n, prod(taps))


def _pairs_inside(window: Any, length: int, positions: int) -> float:
    """How many pairs of an output position and a tap meet the input, and not padding or a hole."""
    stride, spacing = max(1, window.stride), max(1, window.base_dilation)
    if positions * window.size > 1 << 22:
        return min(positions * window.size / spacing, length * min(positions, window.size))
    taps = np.arange(window.size) * max(1, window.window_dilation) - window.padding_low
    places = np.add.outer(np.arange(positions) * stride, taps)
    return int(((places >= 0) & (places < length * spacing) & (places % spacing == 0)).sum())


def matmul_rate(op: Op, device: Device) -> float:
    """FLOPs a second, at the peak."""
    left, right = (operand.shape for operand in op.operands[:2])
    algorithm, precision = _settings(op)
    if algorithm in _PRESETS:
        kind, passes = _PRESETS[algorithm]
        kinds = {kind}
    else:
        kinds, passes = {_kind(shape, device, precision) for shape in (left, right)}, 1
        if len({kind[0] for kind in kinds}) > 1:  # Whole numbers meet floats as floats.
            kinds.add("bf16")
    if "c" in (left.dtype[0], right.dtype[0]):
        passes *= _REAL_PRODUCTS
    return min(_rate(kind, device) for kind in kinds) / passes


def float32_rate(device: Device) -> float:
    """Returns the peak FLOPs a second of matmuls that keep all of float32's precision."""
    return _rate("f32", device)


def has_unknown_algorithm(op: Op) -> bool:
    return _settings(op)[0] not in (*_PRESETS, "unset")


def _rate(kind: str, device: Device) -> float:
    passes = dict(zip(_WIDE_TYPES, device.assumptions.wide_matmul_passes, strict=True))
    return device.flops_in(kind) / passes.get(kind, 1)


def _settings(op: Op) -> tuple[str, str]:
    """Its algorithm, and its operands' highest precision. cuBLAS has them in its own settings."""
    own = op.proto.precision
    algorithm = dict(enumerate(ALGORITHMS)).get(own.algorithm, "")
    precisions = [name for number, name in enumerate(PRECISIONS) if number in own.operands]
    cublas = backend_setting(op, "gemm_backend_config", "precision_config")
    if isinstance(cublas, dict):
        algorithm = str(cublas.get("algorithm", "unset")).lower().removeprefix("alg_")
        named = str(cublas.get("operand_precision")).lower()
        precisions = [name for name in PRECISIONS if name in named]
    return algorithm, precisions[-1] if precisions else "default"


def _kind(shape: Shape, device: Device, precision: str) -> str:
    bits = shape.bits // 2 if shape.dtype[0] == "c" else shape.bits
    if bits > 32:
        return "f64"
    if shape.dtype[0] in "sup":
        return "s4" if bits <= 4 else "s8" if bits <= 8 else "f32"
    if bits == 32:
        return device.assumptions.float32_matmul_types[PRECISIONS.index(precision)]
    return "f4" if bits <= 4 else "f8" if bits <= 8 else "bf16"
