"""The cost of a fast Fourier transform."""

from math import ceil, log, log2, prod

from tpugraphs.hardware.matrix_unit import float32_rate
from tpugraphs.hardware.tiles import LANES
from tpugraphs.timing.costs.registry import register
from tpugraphs.timing.costs.work import Work
from tpugraphs.xla.program import Op

_FLOPS_PER_COMPLEX_PRODUCT = 8


@register("fft")
def _fourier_transform(op: Op, work: Work) -> None:
    source = op.operands[0].shape
    lengths = [max(1, length) for length in op.proto.fft_length or source.dims[-1:]]
    if work.device.platform == "cpu":
        elements = max(source.elements, op.shape.elements)
        work.add_vector("sort", 2 * elements * log2(max(2, prod(lengths))))
        return
    spectrum = op.shape if op.shape.dtype.startswith("c") else source
    if work.device.platform == "gpu":
        _add_cufft(lengths, spectrum.elements, spectrum.bytes, work)
    else:
        # A real signal is transformed as a complex one, and half of the result is then dropped.
        points = max(source.elements, op.shape.elements)
        _add_matrix_stages(lengths, points, points * spectrum.bits / 8, work)
    work.mark_unchecked()


def _add_cufft(lengths: list[int], points: float, size: float, work: Work) -> None:
    passes = 0.0
    for length in lengths:
        slowdown = (
            1
            if _has_small_factors(length, work.assumed.largest_fft_radix)
            else work.assumed.bluestein_slowdown
        )
        passes += slowdown * _stages(length, work.assumed.fft_points_per_pass)
        flops = slowdown * work.assumed.fft_flops * points * log2(length)
        work.add_vector("elementwise", flops)
    # The kernel's operand and result already count as one pass.
    work.add_passes(max(0, passes - 1), size)


def _add_matrix_stages(lengths: list[int], points: float, size: float, work: Work) -> None:
    """A TPU has no butterflies. Each Cooley-Tukey stage multiplies by a small Fourier matrix."""
    device = work.device
    stages = sum(_stages(length, LANES) for length in lengths)
    flops = stages * points * _FLOPS_PER_COMPLEX_PRODUCT * device.matrix_size
    # The stages are kernels of their own, so their matmuls hide none of their other passes.
    multiplying = flops / float32_rate(device)
    passes = stages * work.assumed.fft_passes_per_stage + multiplying * device.memory_bandwidth / (
        2 * size or 1
    )
    work.add_passes(max(0, passes - 1), size)


def _stages(length: int, radix: int) -> int:
    return ceil(round(log(length, radix), 9))


def _has_small_factors(length: int, largest: int) -> bool:
    for factor in range(2, largest + 1):
        while length % factor == 0:
            length //= factor
    return length == 1
