"""The commands that measure JAX functions: `collect`, `tune` and `demo`."""

import os
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tpugraphs as tg
from tpugraphs.cli import options
from tpugraphs.cli.compilation import use_compilation_cache
from tpugraphs.cli.output import figure, print_json, print_table, print_text, printable
from tpugraphs.errors import InputError
from tpugraphs.files import make_folder, require_free
from tpugraphs.timing.units import duration

Estimate = Annotated[
    str | None,
    Option(
        "--estimate",
        metavar="tpu-v3|tpu-v5e",
        help="Take that compiler's estimates, neither measured nor checked. Needs the tpu extra.",
    ),
]
Repeats = Annotated[int, Option("--repeats", metavar="N", min=3, help="Timings of each config.")]
Fresh = Annotated[bool, Option("--fresh", help="Ignore cached measurements.")]

_ROWS_SHOWN = 5


def prepare_for(estimate: str | None) -> None:
    """Call before JAX is imported. With the TPU compiler installed, it would search for a TPU."""
    from tpugraphs.tuning.tpu import WITHOUT_A_TPU

    if estimate:
        os.environ.update(WITHOUT_A_TPU)


def cost(value: int | None, estimated: bool) -> str:
    """Of estimated cycles, or else of nanoseconds."""
    return figure(value, ",.0f") if estimated else duration(value and value / 1e9)


def source(measured_by: str, estimated: bool) -> str:
    return f"These are {measured_by}." if estimated else f"Measured by {measured_by}."


def collect(
    out: Annotated[Path, Option(metavar="DIR", help="Where the records are written.")],
    targets: Annotated[
        list[str] | None,
        Argument(metavar="[TARGET]...", help=f"{options.TARGET_HELP} By default, all of those."),
    ] = None,
    arguments: options.Arguments = None,
    configs: Annotated[int, Option(metavar="N", min=1, help="Layouts to measure.")] = 64,
    estimate: Estimate = None,
    repeats: Repeats = 15,
    seed: options.Seed = 0,
    fresh: Fresh = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Measure layouts of JAX functions here, as records to train on."""
    prepare_for(estimate)
    from tpugraphs.tuning.collection import NothingToConfigureError, save_collected
    from tpugraphs.tuning.programs import BUILT_IN, load_target, running_users_code, target_name

    named = {target: target_name(target) for target in targets or BUILT_IN}
    if len(set(named.values())) < len(named):
        raise InputError(
            "two targets would get the same file. Collect them into different folders."
        )
    make_folder(out := out.expanduser())

    results = []
    for target, name in named.items():
        with running_users_code(target):
            function, args = load_target(target, arguments)
            try:
                record = tg.collect(
                    function,
                    *args,
                    configs=configs,
                    estimate=estimate,
                    seed=seed,
                    repeats=repeats,
                    fresh=fresh,
                    name=name,
                )
            except NothingToConfigureError as answer:
                results.append({"id": name, "path": None, "configs": 0, "note": str(answer)})
                continue
        save_collected(record, out / f"{name}.npz", overwrite=overwrite)
        results.append({"id": name, "path": str(out / f"{name}.npz"), **_figures(record)})
    print_json(results) if as_json else _print_records(results)


def _figures(record: "tg.Record") -> dict[str, Any]:
    import numpy as np

    from tpugraphs.data.record import is_estimated

    runtimes = np.asarray(record.runtimes)
    timed, unit = ~np.isnan(runtimes), "cycles" if is_estimated(record) else "ns"
    noise = np.asarray(record.noise)
    return {
        "configs": len(runtimes),
        "failed": int((~timed).sum()),
        f"default_{unit}": int(runtimes[0]) if timed[0] else None,
        f"fastest_{unit}": int(runtimes[timed].min()) if timed.any() else None,
        f"slowest_{unit}": int(runtimes[timed].max()) if timed.any() else None,
        "noise": None if np.isnan(noise).all() else float(np.nanmedian(noise)),
        "estimated": is_estimated(record),
        "measured_by": record.measured_by,
    }


def _print_records(results: list[dict[str, Any]]) -> None:
    if measured := [result for result in results if result["path"]]:
        times, estimated = ["default", "fastest", "slowest"], measured[0]["estimated"]
        unit, title = ("cycles", " (estimated cycles)") if estimated else ("ns", "")
        print_table(
            ["record", "configs", "failed", *(time + title for time in times), "noise"],
            (
                [
                    *(str(result[key]) for key in ("path", "configs", "failed")),
                    *(cost(result[f"{time}_{unit}"], estimated) for time in times),
                    figure(result["noise"], ".1%"),
                ]
                for result in measured
            ),
        )
        for device in sorted({result["measured_by"] for result in measured}):
            print_text(source(device, estimated))
    for result in results:
        if not result["path"]:
            print_text(result["note"])


def tune(
    target: Annotated[str, Argument(metavar="TARGET", help=options.TARGET_HELP)],
    out: Annotated[
        Path | None, Option(metavar="JSON", help="Save the choice, for tpugraphs.load_tuned.")
    ] = None,
    arguments: options.Arguments = None,
    budget: Annotated[
        int | None, Option(metavar="N", min=1, help="Configs to try. By default 32.")
    ] = None,
    seconds: Annotated[float | None, Option(metavar="S", help="A budget in time.")] = None,
    model: Annotated[
        str | None,
        Option(metavar="DIR|NAME", help="The model to start from. For a TPU, layout-random."),
    ] = None,
    network: options.Network = None,
    features: options.Features = None,
    estimate: Estimate = None,
    rewrites: Annotated[bool, Option(help="Try rewrites of convolutions and dots too.")] = True,
    repeats: Repeats = 15,
    seed: options.Seed = 0,
    fresh: Fresh = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Search for faster layouts and rewrites of a function. The same command resumes."""
    prepare_for(estimate)
    from tpugraphs.evaluation import report
    from tpugraphs.tuning.programs import load_target, running_users_code, target_name

    use_compilation_cache()
    name, start = target_name(target), options.model(model, network, features) if model else None
    if out:
        require_free(out.expanduser(), overwrite=overwrite)
    with running_users_code(target):
        function, args = load_target(target, arguments)
        tuned = tg.tune(
            function,
            *args,
            budget=budget,
            seconds=seconds,
            model=start,
            estimate=estimate,
            seed=seed,
            repeats=repeats,
            fresh=fresh,
            name=name,
            rewrites=rewrites,
        )
    if out:
        tuned.save(out, overwrite=overwrite)
    result: dict[str, Any] = {
        "id": name,
        "speedup": tuned.speedup,
        "estimated": tuned.estimated,
        "measured_by": tuned.record.measured_by,
        "verdict": str(tuned),
        "path": out and str(out),
        "trials": [report.as_json(row) for _, row in tuned.trials.iterrows()],
    }
    print_json(result) if as_json else _print_trials(result)


def _print_trials(result: dict[str, Any]) -> None:
    estimated, (default, *others) = result["estimated"], result["trials"]
    sound = sorted((row for row in others if not row["failure"]), key=lambda row: -row["speedup"])
    key = "estimated_cycles" if estimated else "runtime_ns"
    print_table(
        ["trial", "estimated cycles" if estimated else "time", "speed-up"],
        (
            [
                f"{row['trial']}{' (default)' * (row is default)}{' (chosen)' * row['chosen']}",
                cost(row[key], estimated),
                f"{row['speedup']:.2f}x",
            ]
            for row in [default, *sound[:_ROWS_SHOWN]]
        ),
    )
    print_text("", result["verdict"], source(result["measured_by"], estimated))
    if result["path"]:
        print(f"The choice is saved in {printable(result['path'])}.")


def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="An empty folder. By default, runs/demo-N.")
    ] = None,
    configs: Annotated[int, Option(metavar="N", min=4, help="Layouts of each program.")] = 12,
    steps: Annotated[int, Option(metavar="N", min=1, help="Training steps.")] = 100,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Measure small programs, train, and rank one that was left out."""
    unused = (path for number in count(1) if not (path := Path(f"runs/demo-{number}")).exists())
    folder = out.expanduser() if out else next(unused)
    if (folder / "model" / "model.json").exists():
        raise InputError(f"{folder}: already holds a demo's model. Choose another folder.")
    make_folder(folder)

    from tpugraphs.tuning.demo import run_demo

    use_compilation_cache()
    result = run_demo(folder, configs, steps, seed)
    if as_json:
        print_json(result)
        return
    rows = [
        [
            str(place),
            f"{row['config']}" + " (default)" * (row["config"] == 0),
            f"{row['score']:.2f}",
            cost(row["runtime_ns"], estimated=False),
            str(row["measured_rank"]),
        ]
        for place, row in enumerate(result["configs"], start=1)
    ]
    print(f"\nLayouts of {result['left_out']}, which the model never saw:\n")
    print_table(
        ["predicted rank", "config", "score", "measured", "measured rank"],
        rows if len(rows) <= 8 else [*rows[:5], ["..."], *rows[-3:]],
    )
    untrained = result["untrained_kendall_tau"]
    print(
        f"\nKendall tau, predicted against measured: {figure(result['kendall_tau'], '.2f')}\n"
        f"The same model, untrained:               {figure(untrained, '.2f')}\n"
        f"The ceiling, between two measurements:   {figure(result['ceiling'], '.2f')}\n"
    )
    print_text(
        source(result["measured_by"], estimated=False),
        f"The plot is {result['plot']}, beside the records and the model.",
    )
