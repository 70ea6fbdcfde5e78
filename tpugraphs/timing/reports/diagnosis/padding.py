"""Finds sizes that leave a part of the matrix unit, or of memory's tiles, empty."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.matrix_unit import Matmul
from tpugraphs.hardware.roofline import UNITS
from tpugraphs.hardware.tiles import LANES, SUBLANES, minor_axes, rounded, stored_bytes
from tpugraphs.timing.costs.work import Work
from tpugraphs.timing.reports.diagnosis.evidence import Evidence, Finding

_LEAST_PADDING_FACTOR = 1.2  # Less padding is not worth changing a model's sizes for.
_MOST_IMAGE_CHANNELS = 4  # So small a size is taken for an image's channels, which nobody chooses.
_SMALL_BATCHES = {8, 16, 32, 64}  # A user whose batch has so few rows has no more to give.


class _Padding(NamedTuple):
    """The factor by which padding multiplies some work, and the size that is most to blame."""

    factor: float
    size: int | None


_NO_PADDING = _Padding(1, None)


def find(evidence: Evidence) -> Iterator[Finding]:
    """Yields one finding for each padded size, at the line where it costs most."""
    leading_sizes = {op.shape.dims[0] for op in evidence.plan.usage.arguments if op.shape.dims}
    batch_sizes = leading_sizes & _SMALL_BATCHES
    savings_by_size: dict[int, Counter[str | None]] = defaultdict(Counter)
    for kernel in evidence.runs:
        work = evidence.work(kernel)
        in_matrix_unit = _matrix_unit_padding(work)
        in_tiles = _tile_padding(work)
        size = in_matrix_unit.size or in_tiles.size
        if not size or size in batch_sizes:
            continue
        factors = dict.fromkeys(UNITS["matrix"], 1 / in_matrix_unit.factor)
        factors |= dict.fromkeys((*UNITS["memory"], *UNITS["vector"]), 1 / in_tiles.factor)
        factors["index"] = 1  # A row costs the same to look up, however wide it is.
        savings_by_size[size].update({kernel.source: evidence.seconds_saved(kernel, factors)})

    multiple = max(evidence.plan.cluster.device.matrix_size, SUBLANES)
    for size, seconds_by_line in savings_by_size.items():
        costliest_line, _ = seconds_by_line.most_common(1)[0]
        advice = (
            f"A size of {size:,} is padded. Do the same work in multiples of {multiple}, as with "
            "fewer and wider heads."
        )
        yield Finding("padding", costliest_line, advice, seconds_by_line.total())


def _matrix_unit_padding(work: Work) -> _Padding:
    """Returns how much the awkward sizes of a kernel's matmul add to its time."""
    product = work.product
    if not isinstance(product, Matmul) or not work.padded_flops:
        return _NO_PADDING
    sizes = {"m": product.m, "k": product.k / product.taps, "n": product.n}
    awkward_axes = [axis for axis, size in sizes.items() if _is_awkward(size, work.device)]
    factor = _padding_factor(product, awkward_axes, work.device)
    if factor < _LEAST_PADDING_FACTOR:
        return _NO_PADDING
    worst_axis = max(awkward_axes, key=lambda axis: _padding_factor(product, [axis], work.device))
    return _Padding(factor, round(sizes[worst_axis]))


def _padding_factor(product: Matmul, axes: list[str], device: Device) -> float:
    """Returns the factor by which the padding of these axes alone multiplies a matmul's FLOPs.

    An axis needs no padding once it is stretched by the size of the matrix unit. So the stretched
    matmul is compared with as many copies of the original as would do the same work.
    """
    matrix_size = device.matrix_size
    stretched = product._replace(**{axis: getattr(product, axis) * matrix_size for axis in axes})
    copies = matrix_size ** len(axes)
    return product.padded_flops(device) * copies / stretched.padded_flops(device)


def _tile_padding(work: Work) -> _Padding:
    """Returns how much an awkward minor axis of a kernel's arrays adds to its bytes."""
    if work.padded_bytes <= _LEAST_PADDING_FACTOR * work.bytes:
        return _NO_PADDING
    shapes = [shape for op in (*work.kernel.reads, *work.kernel.outputs) for shape in op.shapes]
    most_padded = max(shapes, key=lambda shape: stored_bytes(shape, work.device) - shape.bytes)
    minor_size = 1
    if most_padded.dims:
        minor_size = most_padded.dims[minor_axes(most_padded)[0]]
    nearly_fills_tiles = rounded(minor_size, LANES) < _LEAST_PADDING_FACTOR * minor_size
    if not _is_awkward(minor_size, work.device) or nearly_fills_tiles:
        return _NO_PADDING
    return _Padding(work.padded_bytes / work.bytes, minor_size)


def _is_awkward(size: float, device: Device) -> bool:
    """Says whether a size is padded, and a user could have chosen better.

    A multiple of 128 is never awkward, since heads of that size are usual even on a wider unit.
    """
    multiple = min(LANES, device.matrix_size)
    return size > _MOST_IMAGE_CHANNELS and round(size) % multiple != 0
