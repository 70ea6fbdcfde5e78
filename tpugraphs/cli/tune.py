"""`tpugraphs tune`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tpugraphs as tg
from tpugraphs.cli import measuring, options
from tpugraphs.cli.output import print_json, print_table, printable
from tpugraphs.files import require_free

_ROWS_SHOWN = 5


def tune(
    target: Annotated[str, Argument(metavar="TARGET", help=measuring.TARGET_HELP)],
    out: Annotated[
        Path | None, Option(metavar="JSON", help="Save the choice, for tpugraphs.load_tuned.")
    ] = None,
    arguments: measuring.Arguments = None,
    budget: Annotated[
        int | None, Option(metavar="N", min=1, help="Configs to try. By default 32.")
    ] = None,
    seconds: Annotated[float | None, Option(metavar="S", help="A budget in time.")] = None,
    model: Annotated[
        str | None,
        Option(metavar="DIR|NAME", help="The model to start from. For a TPU, layout-random."),
    ] = None,
    estimate: measuring.Estimate = None,
    repeats: measuring.Repeats = 15,
    seed: options.Seed = 0,
    fresh: measuring.Fresh = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Search for faster layouts of a JAX function. The same command resumes."""
    measuring.prepare_for(estimate)
    from tpugraphs.evaluation import report
    from tpugraphs.tuning.targets import load_target, running_users_code, target_name

    name, start = target_name(target), options.model(model) if model else None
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
    print_json(result) if as_json else _print(result)


def _print(result: dict[str, Any]) -> None:
    estimated, (default, *others) = result["estimated"], result["trials"]
    sound = sorted((row for row in others if not row["failure"]), key=lambda row: -row["speedup"])
    key = "estimated_cycles" if estimated else "runtime_ns"
    print_table(
        ["trial", "estimated cycles" if estimated else "time (ms)", "speed-up"],
        (
            [
                f"{row['trial']}{' (default)' * (row is default)}{' (chosen)' * row['chosen']}",
                measuring.cost(row[key], estimated),
                f"{row['speedup']:.2f}x",
            ]
            for row in [default, *sound[:_ROWS_SHOWN]]
        ),
    )
    print(f"\n{printable(result['verdict'])}\n{measuring.source(result['measured_by'], estimated)}")
    if result["path"]:
        print(f"The choice is saved in {printable(result['path'])}.")
