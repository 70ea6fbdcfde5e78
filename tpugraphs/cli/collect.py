"""`tpugraphs collect`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tpugraphs as tg
from tpugraphs.cli import measuring, options
from tpugraphs.cli.output import figure, print_json, print_table, printable
from tpugraphs.errors import InputError
from tpugraphs.files import make_folder


def collect(
    out: Annotated[Path, Option(metavar="DIR", help="Where the records are written.")],
    targets: Annotated[
        list[str] | None,
        Argument(metavar="[TARGET]...", help=f"{measuring.TARGET_HELP} By default, all of those."),
    ] = None,
    arguments: measuring.Arguments = None,
    configs: Annotated[int, Option(metavar="N", min=1, help="Layouts to measure.")] = 64,
    estimate: measuring.Estimate = None,
    repeats: measuring.Repeats = 15,
    seed: options.Seed = 0,
    fresh: measuring.Fresh = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Measure layouts of JAX functions on this machine, as records to train on."""
    measuring.prepare_for(estimate)
    from tpugraphs.tuning.collection import NothingToConfigureError
    from tpugraphs.tuning.programs import BUILT_IN
    from tpugraphs.tuning.saving import save_collected
    from tpugraphs.tuning.targets import load_target, running_users_code, target_name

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
    print_json(results) if as_json else _print(results)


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


def _print(results: list[dict[str, Any]]) -> None:
    if measured := [result for result in results if result["path"]]:
        times, estimated = ["default", "fastest", "slowest"], measured[0]["estimated"]
        unit, title = ("cycles", "estimated cycles") if estimated else ("ns", "ms")
        print_table(
            ["record", "configs", "failed", *(f"{time} ({title})" for time in times), "noise"],
            (
                [
                    *(str(result[key]) for key in ("path", "configs", "failed")),
                    *(measuring.cost(result[f"{time}_{unit}"], estimated) for time in times),
                    figure(result["noise"], ".1%"),
                ]
                for result in measured
            ),
        )
        for device in sorted({result["measured_by"] for result in measured}):
            print(measuring.source(device, estimated))
    for result in results:
        if not result["path"]:
            print(printable(result["note"]))
