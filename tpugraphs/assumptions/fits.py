"""How a time model is fitted. These decide an estimate only through the model that they make."""

from dataclasses import dataclass
from functools import cache

from tpugraphs.assumptions.entries import by_platform, fact, guess, table_for


@dataclass(frozen=True)
class FitAssumptions:
    """The noise of labels, the widths of priors, and the settings of training."""

    # Rooflines. Widths are standard deviations of logarithms.
    kernel_noise: float = guess(
        0.15,
        "log",
        "The noise of a label. Errors beyond it count in proportion, and not in squares.",
    )
    device_width: float = guess(
        0.2, "log", "How far a device's coefficient may lie from its platform's."
    )
    update_width: float = guess(
        0.15, "log", "How far new measurements may move a roofline that has had some."
    )
    first_update_width: float = guess(
        by_platform(tpu=0.2, gpu=0.5, cpu=1.5),
        "log",
        "How far they may move one that has had none.",
    )
    update_width_under_network: float = guess(
        0.2,
        "share",
        "A roofline that a network corrects may move only by this share of those widths.",
    )
    shared_gpu_width: float = guess(
        0.02,
        "log",
        "The roofline of all GPUs stays so near its prior, to hold for kernels that were not "
        "measured.",
    )
    most_label_weight: float = guess(
        60,
        "labels",
        "A device's labels share their faults, so many of them say little more than this many "
        "would.",
    )
    least_kernel_share: float = guess(
        0.25,
        "share",
        "At least so much of a program's whole time is taken to be spent in its kernels.",
    )
    call_noise: float = guess(
        0.05, "log", "The noise of a whole call's time, from which the host's part is fitted."
    )
    least_call_factor: float = guess(
        0.01, "ratio", "No factor from profiled kernels to a call is fitted below this."
    )

    # Whole steps.
    fewest_step_groups: int = guess(
        5, "groups", "With fewer groups, steps only scale their own devices."
    )
    step_noise: float = guess(
        0.08, "log", "A version of the software, or a compiler flag, moves a step by this much."
    )
    least_step_half_width: float = guess(
        0.03, "log", "The same recipe differs by this much from run to run."
    )
    group_weight_power: float = guess(
        0.5,
        "exponent",
        "A group's steps share their faults, so together they weigh as this power of their number.",
    )
    sustained_width: float = guess(
        0.1, "ratio", "How much longer a GPU's kernels may take within a step than timed alone."
    )
    network_label_weight: float = guess(
        1000,
        "ratio",
        "A roofline that a network was trained on must stay, so its labels weigh so much more.",
    )
    reweighting_rounds: int = guess(
        8, "rounds", "Iteratively reweighted least squares takes so many."
    )

    # Intervals.
    coverage: float = fact(
        0.8,
        "share",
        "An interval should hold the true time in so many cases.",
        source="The manual.",
    )
    fewest_programs: int = guess(
        40, "programs", "With fewer, none is left out to measure the interval."
    )
    left_out_share: float = guess(0.15, "share", "With more, so many are.")
    fewest_errors: int = guess(6, "programs", "An interval is measured only from at least so many.")

    # Networks.
    fewest_kernels: int = guess(
        300, "kernels", "With fewer, a network would only learn them by heart."
    )
    kernels_spanning_sizes: int = guess(
        400,
        "kernels",
        "So many of a GPU's matmuls, attentions or collectives are taken to span all their sizes.",
    )
    steps_per_kernel: float = guess(
        0.4, "steps", "Training takes so many steps for each kernel, within the next two limits."
    )
    fewest_training_steps: int = guess(500, "steps", "Training takes at least so many.")
    most_training_steps: int = guess(
        5000, "steps", "Training takes at most so many, unless more are asked for."
    )
    learning_rate: float = guess(0.004, "", "AdamW's highest rate.")
    warm_up_parts: int = guess(
        20, "parts", "The rate rises during the first of so many equal parts of the run."
    )
    weight_decay: float = guess(
        0.3, "", "AdamW's decay. A run longer than `most_training_steps` decays by no more in all."
    )
    loss_smoothing: float = guess(
        by_platform(tpu=0.05, gpu=0.02, cpu=0.05),
        "log",
        "The pseudo-Huber loss counts larger errors in proportion. A GPU's times are the "
        "steadiest.",
    )
    least_feature_deviation: float = guess(
        0.3, "", "A feature that hardly varies is not scaled up beyond this standard deviation."
    )
    least_drawn_share: float = guess(
        0.01,
        "share",
        "A kernel is drawn by the root of its share of its program's time, plus this.",
    )
    hidden_generation_share: float = guess(
        0.25, "share", "So many of a GPU's examples hide their generation, as a new card's will."
    )


@cache
def fit_assumptions(platform: str) -> FitAssumptions:
    """Returns the settings for fitting the devices of this platform."""
    return table_for(FitAssumptions, platform)
