"""Gives the cost of a fast Fourier transform, which each platform computes in its own way."""

from math import ceil, log, log2, prod

from tpugraphs.hardware.matrix_unit import float32_rate
from tpugraphs.hardware.tiles import LANES
from tpugraphs.timing.costs.registry import register
from tpugraphs.timing.costs.work import Work
from tpugraphs.xla.program import Op

_FLOPS_PER_COMPLEX_PRODUCT = 8  # A complex multiply-add is four real ones, of two FLOPs each.


@register("fft")
def _fourier_transform(op: Op, work: Work) -> None:
    """Adds the cost of a transform along one or more axes, by the platform's method."""
    assumed = work.assumed
    source = op.operands[0].shape
    lengths = [max(1, length) for length in op.proto.fft_length or source.dims[-1:]]
    points = max(source.elements, op.shape.elements)
    if assumed.fft_method == "butterflies":
        levels = log2(max(2, prod(lengths)))
        work.add_vector("sort", assumed.butterfly_ops * points * levels)
        return

    spectrum = op.shape if op.shape.dtype.startswith("c") else source
    if assumed.fft_method == "cufft":
        _add_cufft(lengths, spectrum.elements, spectrum.bytes, work)
    else:
        # A real signal is transformed as a complex one, and half of the result is then dropped.
        _add_matmul_stages(lengths, points, points * spectrum.bits / 8, work)
    work.mark_unchecked()


def _add_cufft(lengths: list[int], points: float, signal_bytes: float, work: Work) -> None:
    """Adds cuFFT's work: the Cooley-Tukey algorithm, or Bluestein's for an awkward length."""
    assumed = work.assumed
    passes = 0.0
    for length in lengths:
        is_smooth = _has_only_small_factors(length, assumed.largest_fft_radix)
        slowdown = 1 if is_smooth else assumed.bluestein_slowdown
        passes += slowdown * _stage_count(length, assumed.fft_points_per_pass)
        flops = slowdown * assumed.fft_flops * points * log2(length)
        work.add_vector("elementwise", flops)
    _add_passes_after_first(passes, signal_bytes, work)


def _add_matmul_stages(lengths: list[int], points: float, signal_bytes: float, work: Work) -> None:
    """Adds the work of Cooley-Tukey stages that each multiply by a small Fourier matrix.

    A TPU computes a transform this way, since it has no butterflies.
    """
    device = work.device
    stages = sum(_stage_count(length, LANES) for length in lengths)
    flops = stages * points * _FLOPS_PER_COMPLEX_PRODUCT * device.matrix_size
    # The stages are kernels of their own, so their matmuls hide none of their other passes. To add
    # the two up, the matmuls are counted as the passes that would take as long.
    matmul_seconds = flops / float32_rate(device)
    bytes_per_pass = max(1, 2 * signal_bytes)  # A pass reads the signal and writes it.
    matmul_passes = matmul_seconds * device.memory_bandwidth / bytes_per_pass
    passes = stages * work.assumed.fft_passes_per_stage + matmul_passes
    _add_passes_after_first(passes, signal_bytes, work)


def _add_passes_after_first(passes: float, signal_bytes: float, work: Work) -> None:
    """Adds all passes but one, which the kernel's operand and result already count for."""
    work.add_passes(max(0, passes - 1), signal_bytes)


def _stage_count(length: int, radix: int) -> int:
    """Returns how many stages of this radix a transform of this length needs."""
    return ceil(round(log(length, radix), 9))  # Rounding keeps an exact power from gaining a stage.


def _has_only_small_factors(length: int, largest_factor: int) -> bool:
    for factor in range(2, largest_factor + 1):
        while length % factor == 0:
            length //= factor
    return length == 1
