"""How far the learned corrections are believed, and how wide an interval is without labels."""

from dataclasses import dataclass

from tpugraphs.assumptions.entries import by_platform, guess


@dataclass(frozen=True)
class IntervalAssumptions:
    """Each half-width is that of an 80% interval, as a logarithm."""

    # Intervals, where no programs were left out to measure one.
    unmeasured_half_width: float = guess(
        by_platform(tpu=0.35, gpu=0.3, cpu=1.0), "log", "For a device without measurements."
    )
    measured_half_width: float = guess(
        by_platform(tpu=0.25, gpu=0.25, cpu=0.5), "log", "For a device with some."
    )
    recalled_half_width: float = guess(
        by_platform(tpu=0.1, gpu=0.15, cpu=0.2), "log", "For kernels that were themselves measured."
    )
    unchecked_half_width: float = guess(
        1.1,
        "log",
        "For a sort of kernel that no label has checked. That is a factor of three either way.",
    )
    drift: float = guess(
        by_platform(tpu=0.0, gpu=0.0, cpu=0.15),
        "log",
        "A CPU's speed drifts from hour to hour, which programs that were profiled together "
        "cannot show.",
    )
    kernels_of_a_step: float = guess(
        100,
        "runs",
        "With so many runs of kernels a program is wholly a step: their errors even out, and a "
        "GPU is held back by its limit of power. With fewer, it is so in proportion.",
    )

    # Corrections. Distances are between the points of `timing/model/features.py`.
    network_reach: float = guess(
        by_platform(tpu=1.0, gpu=1.5, cpu=4.0),
        "distance",
        "A network is half believed so far from its own kernels. A TPU's roofline is the better"
        " guide beyond them, and a CPU's is a poor one anywhere.",
        source="It was set with the published measurements in view, and no fit moves it.",
    )
    trust_falloff: float = guess(
        4, "exponent", "Beyond its reach, trust in a network falls as this power of the distance."
    )
    farthest_reach: float = guess(
        3, "reaches", "Beyond so many times its reach, it is not believed at all."
    )
    least_trust: float = guess(0.02, "share", "A network that is believed less is not run.")
    coverage_grid: float = guess(
        0.5, "distance", "A model keeps kernels that are closer than this as one point."
    )
    neighbour_count: int = guess(
        8, "kernels", "So many measured kernels correct one that is like them."
    )
    neighbour_bandwidth: float = guess(
        0.35, "distance", "The standard deviation of the Gaussian that weighs them."
    )
    farthest_neighbour: float = guess(4, "bandwidths", "No neighbour lies further away.")
    neighbour_prior_weight: float = guess(
        0.1, "neighbours", "The weight of the belief that the model is right as it is."
    )
    same_kernel_distance: float = guess(0.02, "distance", "A closer kernel is the very same.")
    same_kernel_weight: float = guess(
        5, "neighbours", "The very same kernel weighs as much as so many of its likes."
    )
    recalled_sureness: float = guess(
        0.5,
        "share",
        "A kernel's cost is no longer unknown once its neighbours are surer than this.",
    )

    # From profiled kernels to a whole call, where the host takes part in it.
    small_kernel_seconds: float = guess(
        3e-06, "s", "Below this, the profiler's own overhead dominates."
    )
    waking_seconds: float = guess(
        0.0001,
        "s",
        "A call that takes longer finds the host asleep, and pays this first stretch again.",
    )
