"""The priors of the roofline's coefficients.

A coefficient says how many times its time at the peak rate a sort of work takes. A platform's
devices share it, and each departs from it as far as its own measurements demand.
"""

from dataclasses import dataclass
from typing import Any

from tpugraphs.assumptions.entries import by_platform, parameter

_USUAL_WIDTH = by_platform(tpu=0.5, gpu=0.5, cpu=2.0)
# A TPU is built to run large matmuls and transfers near its peak, so those are known best.
_WELL_KNOWN = by_platform(tpu=0.08, gpu=0.5, cpu=2.0)
_SOURCE = "The centre was set with the published measurements in view."


def _coefficient(centre: Any, meaning: str, width: Any = _USUAL_WIDTH) -> Any:
    return parameter(centre, "ratio", meaning, width=width, labels="kernels", source=_SOURCE)


@dataclass(frozen=True)
class Coefficients:
    """Each coefficient before any measurement. A model stores the fitted ones for each device."""

    matmul: float = _coefficient(
        by_platform(tpu=1.1, gpu=1.4, cpu=1.1), "Matmuls.", width=_WELL_KNOWN
    )
    convolution: float = _coefficient(by_platform(tpu=1.25, gpu=2, cpu=2), "Convolutions.")
    custom: float = _coefficient(1.5, "A custom call's stated FLOPs, and cuDNN's attention.")
    between_matmuls: float = _coefficient(
        1, "The arithmetic for which a Pallas kernel's matmuls wait."
    )
    half_matmul: float = _coefficient(1.5, "Matmuls in emulated float16.")
    elementwise: float = _coefficient(1.25, "Simple vector operations.")
    transcendental: float = _coefficient(4, "Exponentials and the like.")
    reduction: float = _coefficient(2, "Reductions across lanes, and over windows.")
    relayout: float = _coefficient(
        by_platform(tpu=6, gpu=2, cpu=16), "Parting elements that were neighbours in memory."
    )
    sort: float = _coefficient(by_platform(tpu=8, gpu=8, cpu=100), "The comparisons of a sort.")
    index: float = _coefficient(1, "Steps that wait for each other, such as the rows of a gather.")
    read: float = _coefficient(1.25, "Reading main memory.", width=_WELL_KNOWN)
    write: float = _coefficient(1.25, "Writing main memory.", width=_WELL_KNOWN)
    reread: float = _coefficient(1, "Reading an operand again.")
    on_chip: float = _coefficient(0.15, "Moving arrays that stay on the chip.")
    partial_tiles: float = _coefficient(8, "Updating a part of a tile.")
    fetch: float = _coefficient(1, "Waiting for a Pallas kernel's next block.")
    ring: float = _coefficient(1, "A collective around a ring.")
    exchange: float = _coefficient(1.25, "An all-to-all.")
    within_chip: float = _coefficient(1.25, "A transfer between the two devices of a chip.")
    neighbour: float = _coefficient(1, "A permute.")
    hops: float = _coefficient(10, "The latency of a collective, in microseconds for each hop.")
    host: float = _coefficient(1.25, "A transfer to or from the host.")
    between_slices: float = _coefficient(1.25, "A transfer between slices or hosts.")
    half: float = _coefficient(10, "Converting emulated float16.")
    launch: float = _coefficient(
        by_platform(tpu=0.5, gpu=2.5, cpu=0.5), "Starting a kernel, in microseconds."
    )
    grid_step: float = _coefficient(
        0.35, "Starting a step of a Pallas kernel's grid, in microseconds."
    )
    overlap: float = _coefficient(
        by_platform(tpu=4, gpu=4, cpu=1.5),
        "The power of the soft maximum over a device's units. 1 is their sum.",
    )
    dispatch: float = _coefficient(
        by_platform(tpu=1, gpu=20, cpu=15), "Starting a program, in microseconds."
    )
