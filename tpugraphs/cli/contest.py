"""The command `contest`, which does the whole Kaggle contest."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tpugraphs as tg
from tpugraphs.base.text import duration, size
from tpugraphs.cli import options
from tpugraphs.cli.compilation import use_compilation_cache
from tpugraphs.cli.options import argument, flag, option
from tpugraphs.cli.output import figure, print_json, print_table, print_text

if TYPE_CHECKING:
    import pandas as pd


def contest(
    path: Path | None = argument(
        "[PATH]",
        "Read the dataset in this folder. The default is the folder in $TPUGRAPHS_DATA.",
        None,
    ),
    out: Path = option("DIR", "Keep the runs, the models and the submission in this folder.", ...),
    hours: float | None = option(
        "H", "Train fewer members for fewer steps, so that the whole job takes about so many hours."
    ),
    members: int | None = option(
        "N", "Average this many models. The default is 5, or fewer if --hours calls for that."
    ),
    steps: int | None = option("N", "Train each stage for this many steps, for a trial.", min=1),
    set: list[str] | None = option(
        "KEY=VALUE",
        "Change one setting in all recipes, as in model.width=64. The flag may be repeated.",
    ),
    indices: Path | None = option(
        "PATH",
        "Judge on the configs that the paper's eval_indices list, in this file or folder. The "
        "default is eval_indices/ in the dataset's folder, if it is there.",
    ),
    seed: int = options.SEED,
    dry_run: bool = flag("Only print the time, memory and disk that the job is expected to take."),
    as_json: bool = options.JSON,
) -> None:
    """Train on the whole dataset, judge the models, and write a Kaggle submission.

    It first prints the time, memory and disk that it expects. If it is interrupted, the same
    command resumes.
    """
    from tpugraphs.ranking.training.recipe import parse_overrides

    use_compilation_cache()
    run = partial(
        tg.contest,
        tg.load_all(path) if path else tg.load_all(),
        out,
        hours=hours,
        members=members,
        steps=steps,
        overrides=parse_overrides(set or []),
        indices=indices,
        seed=seed,
    )
    result = run(dry_run=True)
    if not as_json:
        _print_forecast(result)
    if not dry_run:
        result = run()
    if as_json:
        print_json(_as_json(result, out))
    elif result.standings is not None:
        _print_standings(result.standings)
        submission = f", and the submission is {result.submission}" if result.submission else ""
        print_text(f"The models are in {out / 'models'}{submission}.")


def _print_forecast(expected: "tg.Contest") -> None:
    rows = []
    for stage, row in expected.forecast.iterrows():
        counts = [f"{row[name]:,.0f}" if row.runs else "" for name in ("runs", "steps")]
        rows.append([str(stage), *counts, _long_duration(row.seconds)])
    rows.append(["in all", "", "", _long_duration(expected.forecast.seconds.sum())])
    print_table(["stage", "runs", "steps each", "expected time"], rows, last_apart=1)
    memory = f"{size(expected.memory_bytes)} of memory"
    if expected.accelerator_bytes:
        memory += f", {size(expected.accelerator_bytes)} on each accelerator,"
    print_text(f"It is expected to need {memory} and {size(expected.disk_bytes)} of disk.")


def _long_duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else duration(seconds)


def _print_standings(standings: "pd.DataFrame") -> None:
    scores = standings.drop(columns=["graphs", "comparable"])
    scores = scores.astype(object).where(scores.notna(), None)
    rows = [
        [str(name), f"{standings.graphs[name]:,}", *(figure(score, ".3f") for score in row)]
        for name, row in zip(scores.index, scores.to_numpy(), strict=True)
    ]
    print_table(["on valid/", "graphs", *scores.columns], rows, last_apart=1)
    print_text(
        "A layout score is Kendall's tau, and a tile score is 1 less the top-5 slowdown. The last "
        "four columns are published: the paper's baseline, two Kaggle teams, and the winner."
    )
    if not standings.comparable.all():
        print_text(
            "Ours cannot all be compared with those, which are for the full dataset and for the "
            "configs that the paper's eval_indices list."
        )


def _as_json(result: "tg.Contest", out: Path) -> dict[str, Any]:
    def by_row(table: "pd.DataFrame | None") -> Any:
        return None if table is None else json.loads(table.to_json(orient="index"))

    return {
        "out": str(out),
        "forecast": by_row(result.forecast),
        "memory_bytes": result.memory_bytes,
        "accelerator_bytes": result.accelerator_bytes,
        "disk_bytes": result.disk_bytes,
        "standings": by_row(result.standings),
        "submission": str(result.submission) if result.submission else None,
    }
