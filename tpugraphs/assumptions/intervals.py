"""How wide an interval is where no labels set it, and how far learned corrections are trusted.

An interval should hold the true time in 80% of cases. Its half-width is a natural logarithm: with a
half-width of h, it runs from the estimate divided by exp(h) to the estimate times exp(h).
"""

from dataclasses import dataclass

from tpugraphs.assumptions.entries import by_platform, guess, parameter


@dataclass(frozen=True)
class IntervalAssumptions:
    """The assumptions behind intervals, learned corrections, and the host's part in a call."""

    # These set the interval, wherever no programs were left out to measure one.
    unmeasured_half_width: float = guess(
        by_platform(tpu=0.35, gpu=0.3, cpu=1.0),
        "log",
        "The half-width of the 80% interval on a device that has no measurements.",
    )
    measured_half_width: float = guess(
        by_platform(tpu=0.25, gpu=0.25, cpu=0.5),
        "log",
        "The half-width of the 80% interval on a device that has measurements, for kernels unlike "
        "the measured ones.",
    )
    recalled_half_width: float = guess(
        by_platform(tpu=0.1, gpu=0.15, cpu=0.2),
        "log",
        "The half-width of the 80% interval for kernels that were themselves measured.",
    )
    unchecked_half_width: float = guess(
        1.1,
        "log",
        "The half-width of the 80% interval for kernels whose cost no measurement has checked. It "
        "is a factor of three either way.",
    )
    drift: float = guess(
        by_platform(tpu=0.0, gpu=0.0, cpu=0.15),
        "log",
        "This is added in quadrature to a half-width that was measured. A CPU's speed drifts from "
        "hour to hour, which programs that were profiled together cannot show.",
    )
    kernels_of_a_step: float = guess(
        100,
        "runs",
        "A program that runs kernels this many times counts as a whole step: their errors even "
        "out, and a GPU is held back by its power limit. A shorter program counts in proportion.",
    )

    # These decide how far a network is trusted. A distance is one between the points of kernels,
    # which `timing/model/features.py` defines.
    network_reach: float = parameter(
        by_platform(tpu=1.0, gpu=1.5, cpu=4.0),
        "distance",
        "At this distance from the kernels that a network learned from, half of its correction is "
        "applied. Further away a TPU's roofline is the better guide, while a CPU's is poor "
        "anywhere.",
        width=by_platform(tpu=0.25, gpu=0.35, cpu=0),
        labels="steps",
        source="Our judgement. The CPU's value was chosen with `benchmarks.time_cpu` in view.",
    )
    trust_falloff: float = guess(
        4,
        "exponent",
        "Beyond `network_reach`, trust in a network falls as this power of the distance.",
    )
    farthest_reach: float = guess(
        3, "reaches", "Beyond this multiple of `network_reach`, a network is not trusted at all."
    )
    least_trust: float = guess(
        0.02, "share", "A network is not run on a kernel for which it is trusted less than this."
    )
    coverage_grid: float = guess(
        0.5,
        "distance",
        "To record what its network learned from, a model keeps one kernel in each cell of a grid "
        "with this spacing.",
    )
    coverage_search_tolerance: float = guess(
        0.1,
        "share",
        "For speed, the search for the nearest kernel that a network learned from may return one "
        "that is further away by this share.",
    )

    # These decide how measured kernels correct the kernels near them, whose neighbours they are.
    most_neighbours: int = guess(
        20_000,
        "kernels",
        "A model keeps at most this many measured kernels as neighbours, and drops the oldest.",
    )
    neighbour_count: int = guess(
        8, "kernels", "A kernel is corrected by at most this many of the nearest measured kernels."
    )
    neighbour_bandwidth: float = guess(
        0.35,
        "distance",
        "A measured kernel's weight in another's correction is a Gaussian of their distance, with "
        "this standard deviation.",
    )
    farthest_neighbour: float = guess(
        4,
        "bandwidths",
        "A measured kernel corrects no kernel beyond this multiple of `neighbour_bandwidth`.",
    )
    neighbour_prior_weight: float = guess(
        0.1,
        "neighbours",
        "In the average of a kernel's measured neighbours, the belief that it needs no correction "
        "has this weight.",
    )
    same_kernel_distance: float = guess(
        0.02, "distance", "Two kernels that are closer than this count as the same kernel."
    )
    same_kernel_weight: float = guess(
        5,
        "neighbours",
        "In a kernel's correction, a measurement of the same kernel weighs as much as this many of "
        "similar ones.",
    )
    recalled_sureness: float = guess(
        0.5,
        "share",
        "A kernel's cost counts as known if measured neighbours have more than this share of the "
        "weight in its correction.",
    )

    # These lead from the profiled times of kernels to that of a call in which the host takes part.
    small_kernel_seconds: float = guess(
        3e-06, "s", "In the time of a kernel shorter than this, the profiler's overhead dominates."
    )
    waking_seconds: float = guess(
        0.0001,
        "s",
        "A call that takes longer than this finds the host asleep. The cost of waking it grows "
        "with a call's length up to this time, and no further.",
    )
