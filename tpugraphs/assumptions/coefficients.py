"""Declares the priors of the roofline's coefficients.

Each term of a kernel's work is first counted as a time at the device's peak rate. The term's
coefficient says how many times longer that work really takes. A platform's devices share their
coefficients, and each device departs from them as far as its own measurements demand.
"""

from dataclasses import dataclass
from typing import Any

from tpugraphs.assumptions.entries import by_platform, parameter

# A width is the standard deviation of a coefficient's natural logarithm.
_USUAL_WIDTH = by_platform(tpu=0.5, gpu=0.5, cpu=2.0)
# A TPU is built to run large matmuls and transfers near its peak, so those are known best.
_NARROW_WIDTH = by_platform(tpu=0.08, gpu=0.5, cpu=2.0)
_SOURCE = "The centre was set with the published measurements in view."


def _coefficient(centre: Any, meaning: str, width: Any = _USUAL_WIDTH) -> Any:
    """Declares a coefficient, which is fitted to timed kernels from a log-normal prior."""
    return parameter(centre, "ratio", meaning, width=width, labels="kernels", source=_SOURCE)


@dataclass(frozen=True)
class Coefficients:
    """The coefficients before any measurement. A model stores the fitted ones for each device."""

    # The matrix unit.
    matmul: float = _coefficient(
        by_platform(tpu=1.1, gpu=1.4, cpu=1.1),
        "This scales the time of matmuls.",
        width=_NARROW_WIDTH,
    )
    convolution: float = _coefficient(
        by_platform(tpu=1.25, gpu=2, cpu=2), "This scales the time of convolutions."
    )
    custom: float = _coefficient(
        1.5, "This scales the time of a custom call's stated FLOPs, and of cuDNN's attention."
    )
    between_matmuls: float = _coefficient(
        1, "This scales the time of the arithmetic for which a Pallas kernel's matmuls wait."
    )
    half_matmul: float = _coefficient(1.5, "This scales the time of matmuls in emulated float16.")

    # The vector unit.
    elementwise: float = _coefficient(1.25, "This scales the time of simple vector operations.")
    transcendental: float = _coefficient(
        4, "This scales the time of exponentials and other transcendental functions."
    )
    reduction: float = _coefficient(
        2, "This scales the time of reductions across lanes and over windows."
    )
    relayout: float = _coefficient(
        by_platform(tpu=6, gpu=2, cpu=16),
        "This scales the time of moves that separate elements which were neighbours in memory.",
    )
    sort: float = _coefficient(
        by_platform(tpu=8, gpu=8, cpu=100), "This scales the time of the comparisons of a sort."
    )
    index: float = _coefficient(
        1, "This scales the time of steps that wait for each other, such as the rows of a gather."
    )

    # Memory.
    read: float = _coefficient(
        1.25, "This scales the time of reading main memory.", width=_NARROW_WIDTH
    )
    write: float = _coefficient(
        1.25, "This scales the time of writing main memory.", width=_NARROW_WIDTH
    )
    reread: float = _coefficient(1, "This scales the time of reading a matmul's operands again.")
    on_chip: float = _coefficient(
        0.15,
        "This scales the time of moving arrays that stay on the chip, counted at main memory's "
        "bandwidth.",
    )
    partial_tiles: float = _coefficient(
        8, "This scales the time of updating only a part of a tile."
    )
    fetch: float = _coefficient(
        1, "This scales the time of waiting for a Pallas kernel's next block."
    )

    # The network.
    ring: float = _coefficient(1, "This scales the time of a collective around a ring.")
    exchange: float = _coefficient(1.25, "This scales the time of an all-to-all.")
    within_chip: float = _coefficient(
        1.25, "This scales the time of a transfer between the two devices of a chip."
    )
    neighbour: float = _coefficient(1, "This scales the time of a collective permute.")
    hops: float = _coefficient(
        10, "A collective has a latency of this many microseconds for each hop."
    )
    host: float = _coefficient(1.25, "This scales the time of a transfer to or from the host.")
    between_slices: float = _coefficient(
        1.25, "This scales the time of a transfer between slices or hosts."
    )

    # Work that nothing runs beside.
    half: float = _coefficient(10, "This scales the time of converting emulated float16.")
    launch: float = _coefficient(
        by_platform(tpu=0.5, gpu=2.5, cpu=0.5), "Launching a kernel takes this many microseconds."
    )
    grid_step: float = _coefficient(
        0.35, "Starting a step of a Pallas kernel's grid takes this many microseconds."
    )

    # Whole kernels and programs.
    overlap: float = _coefficient(
        by_platform(tpu=4, gpu=4, cpu=1.5),
        "A kernel takes the p-norm of its units' times, with this power as p. With 1 the times "
        "add up, and with a large power only the longest counts.",
    )
    dispatch: float = _coefficient(
        by_platform(tpu=1, gpu=20, cpu=15), "Starting a program takes this many microseconds."
    )
