"""How a time model is fitted. These decide an estimate only through the model that they make."""

from dataclasses import dataclass
from functools import cache

from tpugraphs.assumptions.entries import by_platform, fact, guess, table_for


@dataclass(frozen=True)
class FitAssumptions:
    """The noise of labels, the widths of priors, and the settings of training.

    The unit "log" means a standard deviation of a natural logarithm, so 0.15 is about 15%.
    """

    # What a profile holds.
    times_whole_transfers: bool = fact(
        by_platform(tpu=False, gpu=True, cpu=True),
        "",
        "A profiler gives the whole time of a transfer that runs beside other work. A TPU's gives "
        "only that of its start, and of the wait at its end.",
        source="The published profiles.",
    )
    times_calls_on_the_host: bool = fact(
        by_platform(tpu=False, gpu=True, cpu=True),
        "",
        "A call's time includes the host's part in it. A TPU times a program on its own clock.",
        source="The published profiles.",
    )

    # Rooflines.
    kernel_noise: float = guess(
        0.15,
        "log",
        "The noise of a kernel's measured time. Larger errors count in proportion, not in squares.",
    )
    device_width: float = guess(
        0.2, "log", "How far a device's coefficient may lie from its platform's."
    )
    update_width: float = guess(
        0.15, "log", "How far new measurements may move a roofline that has had some before."
    )
    first_update_width: float = guess(
        by_platform(tpu=0.2, gpu=0.5, cpu=1.5),
        "log",
        "How far its first measurements may move a device's roofline.",
    )
    update_width_under_network: float = guess(
        0.2,
        "share",
        "A roofline that a network corrects may move by only this share of `update_width`, since "
        "the network's own labels hold it.",
    )
    shared_gpu_width: float = guess(
        0.02,
        "log",
        "The roofline that all GPUs share stays this near its prior, so that it still holds for "
        "the sorts of kernel that were not measured.",
    )
    most_label_weight: float = guess(
        60,
        "labels",
        "All of a device's labels together weigh no more than this many, since they share their "
        "faults.",
    )
    least_kernel_share: float = guess(
        0.25, "share", "A program spends at least this share of its whole time in its kernels."
    )
    call_noise: float = guess(
        0.05, "log", "The noise of a whole call's time, from which the host's part is fitted."
    )
    least_call_factor: float = guess(
        0.01, "ratio", "No factor from profiled kernels to a whole call is fitted below this."
    )

    # Whole steps.
    fewest_step_groups: int = guess(
        5,
        "groups",
        "It takes this many groups of steps to teach a platform. Fewer only scale their devices.",
    )
    least_step_noise: float = guess(
        0.08,
        "log",
        "The noise of a step's time is fitted, but never below this. A version of the software, or "
        "a compiler flag, moves a step by so much.",
    )
    source_width: float = guess(
        0.1,
        "log",
        "All steps of one source may be faster or slower by this much, since they share their code "
        "and its tuning.",
        source="It was chosen among three values, with `benchmarks.time_steps` in view.",
    )
    least_step_half_width: float = guess(
        0.03, "log", "No step's interval is narrower, since one recipe varies so from run to run."
    )
    group_weight_power: float = guess(
        0.5,
        "exponent",
        "A group's steps share their faults, so together they weigh as this power of their number.",
    )
    sustained_width: float = guess(
        0.1,
        "ratio",
        "The prior's width for how much longer a GPU's kernels take within a step than alone.",
    )
    network_label_weight: float = guess(
        1000,
        "ratio",
        "Against steps, the kernels' labels weigh this many times more if a network was trained on "
        "the platform's roofline, which must then stay.",
    )
    reweighting_rounds: int = guess(
        8, "rounds", "The fit to steps takes this many rounds of reweighted least squares."
    )

    # Intervals.
    coverage: float = fact(
        0.8,
        "share",
        "An interval should hold the true time in this share of all cases.",
        source="It is what the manual promises.",
    )
    fewest_programs: int = guess(
        40, "programs", "A device needs this many before some are left out to set its interval."
    )
    left_out_share: float = guess(
        0.15, "share", "This share of a device's programs is left out to set its interval."
    )
    fewest_errors: int = guess(
        6, "programs", "An interval is set only from at least this many left-out programs."
    )

    # Networks.
    fewest_kernels: int = guess(
        300, "kernels", "A network needs this many to learn from. It would learn fewer by heart."
    )
    kernels_spanning_sizes: int = guess(
        400,
        "kernels",
        "This many of a GPU's matmuls, attentions or collectives are taken to span all sizes.",
    )
    steps_per_kernel: float = guess(
        0.4, "steps", "By default, a network trains for this many steps for each of its kernels."
    )
    fewest_training_steps: int = guess(
        500, "steps", "By default, a network trains for at least this many steps."
    )
    most_training_steps: int = guess(
        5000, "steps", "By default, a network trains for at most this many steps."
    )
    learning_rate: float = guess(0.004, "", "The highest learning rate of a network's AdamW.")
    warm_up_parts: int = guess(
        20, "parts", "The learning rate rises during the first of this many equal parts of a run."
    )
    weight_decay: float = guess(
        0.3,
        "",
        "AdamW's weight decay. A run longer than `most_training_steps` decays by no more in all.",
    )
    gradient_clip_norm: float = guess(
        1, "", "A network's gradients are scaled down if their global norm is larger than this."
    )
    gpu_head_width: int = guess(
        192,
        "units",
        "The dense layers of a GPU's network are this wide. They do its work, since most GPU "
        "kernels are a single op.",
        source="It was chosen with `benchmarks.time_gpu` in view.",
    )
    gpu_further_layers: int = guess(
        3,
        "layers",
        "A GPU's network has this many more dense layers than the networks of other platforms.",
        source="It was chosen with `benchmarks.time_gpu` in view.",
    )
    loss_smoothing: float = guess(
        by_platform(tpu=0.05, gpu=0.02, cpu=0.05),
        "log",
        "A network's pseudo-Huber loss counts errors beyond this in proportion. A GPU's times are "
        "the steadiest.",
    )
    least_feature_deviation: float = guess(
        0.3,
        "",
        "A feature is standardised as if it had at least this standard deviation, so that one "
        "which hardly varies is not blown up.",
    )
    least_drawn_share: float = guess(
        0.01,
        "share",
        "Training draws a kernel in proportion to the root of this plus its share of its "
        "program's time.",
    )
    hidden_generation_share: float = guess(
        0.25,
        "share",
        "This share of a GPU network's examples hide their generation, which a new card will lack.",
    )


@cache
def fit_assumptions(platform: str) -> FitAssumptions:
    """Returns the settings for fitting the devices of this platform."""
    return table_for(FitAssumptions, platform)
