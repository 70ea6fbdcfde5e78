"""The commands that train: `train` and `crossval`."""

from pathlib import Path
from typing import Any

import tpugraphs as tg
from tpugraphs.cli import options, output, profiles
from tpugraphs.cli.groups import Learning, RecordsOrProfiles
from tpugraphs.cli.options import flag, option
from tpugraphs.cli.output import print_json, print_table, print_text
from tpugraphs.cli.processes import Processes

_DEFAULT_RANKING_SEEDS = 3


def train(
    inputs: RecordsOrProfiles,
    learning: Learning,
    processes: Processes,
    out: Path = option("DIR", "Write the model to this folder.", ...),
    valid: list[Path] | None = option(
        "PATH",
        "Validate on the records in this file or folder, and keep the weights that rank them best. "
        "The flag may be repeated.",
    ),
    steps: int | None = options.STEPS,
    seed: int = options.SEED,
    init: str | None = option(
        "DIR|NAME", "Start from this model, which is a folder or the name of a pretrained one."
    ),
    overwrite: bool = options.OVERWRITE,
    resume: bool = flag("Go on from the last checkpoint in --out, if there is one."),
    as_json: bool = options.JSON,
) -> None:
    """Train a ranking model on records, or a time model on profiles.

    A ranking model orders a graph's configs, for rank and tune. A time model predicts seconds, for
    estimate and compare.
    """
    keywords: dict[str, Any] = {
        "steps": steps,
        "seed": seed,
        "out": out,
        "overwrite": overwrite,
        "resume": resume,
    }
    is_distributed = processes.distributed or processes.coordinator_address
    measured = inputs.profiles(init, valid=valid, distributed=is_distributed, **vars(learning))
    if measured:
        start = options.time_model(init) if init else None
        time_model = tg.TimeModel.train(
            measured, device=inputs.device, init=start, progress=True, **keywords
        )
        _report_time_model(time_model, out, as_json)
        return

    records = inputs.records()
    held_out = tg.load_all(valid) if valid else None
    with processes.joined():
        from tpugraphs.gnn import hosts

        keywords |= learning.keywords()
        keywords["init"] = learning.cost_model(init) if init else None
        model = tg.train(records, valid=held_out, skip_bad=inputs.skip_bad, **keywords)
    if hosts.is_first():
        _report_ranking_model(model, out, as_json)


def _report_time_model(model: "tg.TimeModel", out: Path, as_json: bool) -> None:
    if as_json:
        print_json({"model": str(out), "kind": "time", "devices": model.devices})
    else:
        counts = ", ".join(f"{count:,} on {name}" for name, count in model.devices.items())
        print_text(f"Saved a time model to {out}. Programs learned from: {counts}.")


def _report_ranking_model(model: "tg.CostModel", out: Path, as_json: bool) -> None:
    from tpugraphs.gnn.log import read_log

    kept_step = model.spec.provenance["step"]
    log = read_log(out)
    last = log[-1]
    kept = _line_of_step(log, kept_step)
    if as_json:
        print_json({"model": str(out), "kind": model.kind, "steps": last["step"], "kept": kept})
        return
    weights = "the starting weights, which no later ones beat"
    if kept_step:
        weights = f"the weights of step {kept_step} of {last['step']}, with loss {kept['loss']:.3f}"
    tau = kept.get("valid_kendall_tau")
    validation = "" if tau is None else f" and validation tau {tau:.3f}"
    if tau is not None and not kept_step:
        validation = f", with validation tau {tau:.3f}"
    saved = f"Saved a {model.kind} model to {out}, after {last['seconds']:.0f} s"
    print_text(f"{saved}: {weights}{validation}.")
    if tau is not None:
        print_text(
            "That tau is of a sample of each graph's distinct configs, each at its fastest run. "
            "`evaluate` scores every run in the file, so its tau differs a little."
        )


def _line_of_step(log: list[dict[str, float]], step: int) -> dict[str, Any]:
    """Returns a step's line of the log. That of the start is made from the validations'."""
    if step:
        return next(line for line in log if line["step"] == step)
    start: dict[str, Any] = {"step": 0, "loss": None}
    for line in log:
        for name in filter(lambda name: name.startswith("start_"), line):
            start[name.removeprefix("start_")] = line[name]
    return start


def crossval(
    inputs: RecordsOrProfiles,
    learning: Learning,
    out: Path | None = option(
        "DIR", "Keep the finished runs in this folder, so that the same command can resume."
    ),
    folds: int | None = option(
        "K",
        "Divide the programs into K groups, and leave out each group in turn. By default, one "
        "program is left out at a time, or a fifth if there are over ten profiles.",
    ),
    seeds: int | None = option(
        "N",
        f"Train each fold N times, with the seeds 0 to N-1. The default is {_DEFAULT_RANKING_SEEDS}"
        ", or 1 for profiles.",
        min=1,
        max=1000,
    ),
    only: list[str] | None = option(
        "PROGRAM", "Run only the fold that leaves out this program. The flag may be repeated."
    ),
    steps: int | None = options.STEPS,
    as_json: bool = options.JSON,
) -> None:
    """Judge a recipe, or a time model, on programs left out.

    This is cross-validation: it trains without some of the programs, evaluates on those, and
    repeats until each has been left out. Records judge a ranking model's recipe, and profiles a
    time model.
    """
    keywords: dict[str, Any] = {"steps": steps, "folds": folds, "only": only or (), "out": out}
    measured = inputs.profiles(**vars(learning))
    if measured:
        from tpugraphs.timing.learning import profiled, training

        workloads = profiled.workloads_of(measured, inputs.device)
        programs = training.crossval(workloads, seeds=seeds or 1, **keywords)
        profiles.report(programs, "left out", as_json)
        return
    from tpugraphs.ranking.evaluation.crossval import summarise

    records = inputs.records()
    seeds = seeds or _DEFAULT_RANKING_SEEDS
    keywords |= learning.keywords()
    summary = summarise(tg.crossval(records, seeds=seeds, skip_bad=inputs.skip_bad, **keywords))
    if as_json:
        print_json(summary)
    else:
        _print_crossval(summary, seeds)


def _print_crossval(summary: dict[str, Any], seeds: int) -> None:
    graphs = summary["graphs"]
    first_title, names = output.named_rows("left-out graph", [graph["id"] for graph in graphs])
    rows = [_row(name, graph, graph["std"]) for name, graph in zip(names, graphs, strict=True)]
    rows.append(_row("mean", summary["mean"], summary["std"]))
    print_table([first_title, *output.metric_titles(summary["mean"])], rows, last_apart=1)
    if seeds > 1:
        print(f"Means over {seeds} seeds, with tau's standard deviation.")


def _row(name: str, means: dict[str, Any], deviations: dict[str, Any]) -> list[str]:
    tau, *other_metrics = output.metric_cells(means)
    if deviations["kendall_tau"] is not None:
        tau += f" ± {deviations['kendall_tau']:.3f}"
    return [name, tau, *other_metrics]
