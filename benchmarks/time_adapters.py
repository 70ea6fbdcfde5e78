"""Judges `Transformer`'s fine-tuning on the published steps with low-rank adapters.

    python -m benchmarks.time_adapters

It needs nothing but the repository, and takes a quarter of an hour to fit the GPUs' steps. The
methods are those of `benchmarks.judged_steps`.
"""

from statistics import fmean

import tpugraphs as tg
from benchmarks.goals import at_most, report
from benchmarks.published.kernel_fit import read_kernel_fit
from benchmarks.published.model_steps import ModelStep, model_steps_on
from benchmarks.rules_of_thumb import seconds_at_peak
from benchmarks.step_folds import Folds, all_steps_on, other_sources
from tpugraphs.cli.output import print_table
from tpugraphs.compiler.backend import Source
from tpugraphs.compiler.planning import plan_of
from tpugraphs.compiler.sources import source_of
from tpugraphs.timing.estimate import estimate_plan
from tpugraphs.timing.model.device_model import DeviceModel

_SIZES = ("layers", "d_model", "heads", "kv_heads", "head_dim", "d_ff", "vocab")
_TARGETS = {"all_linear": None, "q,v": "query+value"}


def source_through_transformer(step: ModelStep) -> Source:
    """Returns a row's step as `Transformer.build` writes it, with the row's settings."""
    sizes = step.sizes
    model = tg.Transformer(
        **{name: sizes.number(name) for name in _SIZES},  # type: ignore[arg-type]
        tied_embeddings=bool(sizes.number("tied", 0)),
    )
    function, args, _ = model.build(
        tg.simulated_mesh(data=step.devices),
        batch=step.batch,
        length=sizes.number("input"),
        remat=step.remat,
        attention="flash" if step.flash_from else "dot",
        weights=step.weight_dtype,
        logits="whole",
        loop="unrolled",
        lora_rank=sizes.number("lora_rank"),
        lora_targets=_TARGETS[sizes["lora_targets"]],
    )
    return source_of(function, args, step.cluster)


def errors_of(step: ModelStep, folds: Folds) -> dict[str, float]:
    """Returns each method's signed error, as a share of the measured time."""
    source = source_through_transformer(step)
    models = {
        "source left out": folds.model_judging(step, other_sources),
        "unfitted": DeviceModel.untrained(step.platform),
    }
    seconds = {
        name: estimate_plan(plan_of(source, step.cluster.assuming(it.assumptions)), it).seconds
        for name, it in models.items()
    }
    seconds["half of the peak"] = 2 * seconds_at_peak(step)
    return {name: predicted / step.step_seconds - 1 for name, predicted in seconds.items()}


def main() -> None:
    """Prints the errors of each row, and the verdict."""
    folds = Folds(all_steps_on("gpu"), read_kernel_fit("gpu"))
    steps = [step for step in model_steps_on("gpu") if step.family == "lora"]
    errors = {step.id: errors_of(step, folds) for step in steps}
    methods = list(errors[steps[0].id])
    means = {name: fmean(abs(row[name]) for row in errors.values()) for name in methods}
    rows = [[name, *(f"{error:+.0%}" for error in row.values())] for name, row in errors.items()]
    rows.append(["mean", *(f"{mean:.1%}" for mean in means.values())])
    print_table(["step", *methods], rows, last_apart=1)
    report([at_most("adapters: mean", means["source left out"], 0.2, "20.4%")])


if __name__ == "__main__":
    main()
