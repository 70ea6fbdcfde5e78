"""Cross-validates by program, and tests whether one method ranks better than another."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel
from scipy import stats

from tpugraphs.base.errors import InputError, first_few
from tpugraphs.base.files import StrPath, locked
from tpugraphs.base.parts import as_part
from tpugraphs.data.loading import RecordsLike, as_lazy, of_kind, training_split
from tpugraphs.data.record import Record
from tpugraphs.gnn.folds import Folds, split_programs
from tpugraphs.gnn.task import require_seed
from tpugraphs.gnn.trainer import Trainer
from tpugraphs.losses import Loss
from tpugraphs.ranking.evaluation.report import as_json, metric_columns, metrics_row, scored
from tpugraphs.ranking.features.settings import Feature
from tpugraphs.ranking.models.network import Network
from tpugraphs.ranking.models.predictor import Predictor
from tpugraphs.ranking.training.recipe import Recipe
from tpugraphs.ranking.training.records import RecordSummary, check_records
from tpugraphs.ranking.training.run import recipe_for, settled, with_parts
from tpugraphs.ranking.training.task import RankingTask

Learner = Callable[[Sequence[Record], int], Predictor]  # It takes training records and a seed.


class Difference(NamedTuple):
    """One method's metric less another's. Printing it says whether that could be chance.

    Attributes:
        metric: the name of the metric.
        mean: the mean difference over the programs, each of which counts once.
        low: the lower end of Student's t interval for that mean.
        high: the upper end of that interval.
        confidence: the interval's confidence level.
        by_program: each program's difference.
    """

    metric: str
    mean: float
    low: float
    high: float
    confidence: float
    by_program: dict[str, float]

    def __str__(self) -> str:
        verdict = "could be chance" if self.low <= 0 <= self.high else "is beyond chance"
        higher = sum(difference > 0 for difference in self.by_program.values())
        return (
            f"{self.metric} {self.mean:+.3f} ({100 * self.confidence:g}% interval {self.low:+.3f} "
            f"to {self.high:+.3f}), higher on {higher} of {len(self.by_program)} programs. "
            f"The difference {verdict}."
        )


class _Row(BaseModel, extra="allow"):
    """The schema of a `metrics_row`, as a finished run stores it."""

    __pydantic_extra__: dict[str, float]  # These are the slowdowns, whose K differ for tile.
    id: str
    collection: str | float | None  # A table has NaN for a missing text.
    program: str
    configs: int
    kendall_tau: float
    opa: float


def crossval(
    records: RecordsLike,
    recipe: StrPath | None = None,
    *,
    seeds: int | Sequence[int] = 3,
    steps: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    network: type[Network] | str | None = None,
    loss: Loss | str | None = None,
    features: Sequence[Feature | str] = (),
    trainer: Learner | None = None,
    folds: int | None = None,
    only: Collection[str] = (),
    out: StrPath | None = None,
    skip_bad: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Measures how well a method ranks the configs of programs that it has never seen.

    It trains without each program in turn, and ranks that program's graphs. Left-out graphs take no
    part in training, not even in choosing when to stop.

    Args:
        records: records, files or folders. Of a folder that holds splits, `train/` is taken.
        recipe: a named recipe or a TOML file, as for `train`.
        seeds: how many seeds to train with, counting from 0, or the seeds themselves.
        steps: the number of training steps of each run, in place of the recipe's.
        overrides: recipe keys to change, such as `{"model.width": 128}`.
        network: replaces the recipe's network, as for `train`.
        loss: replaces the recipe's loss, as for `train`.
        features: replace the recipe's additional node features, as for `train`.
        trainer: takes the place of a recipe, for a model that `train` does not make.
            `trainer(records, seed)` returns a `Predictor` trained on those records alone.
        folds: how many groups of programs to leave out in turn. By default each program is a group.
        only: names of programs. If any are given, just the folds that hold them are run.
        out: a folder in which finished runs are kept, so that the same call resumes.
        skip_bad: whether to go on, with a warning, without files that cannot be read.
        progress: whether to show a bar in terminals and notebooks.

    Returns:
        A table with a row for each graph and seed. It has the columns of `evaluate`, the `seed`,
        the `fold`, and `place`, which numbers the graphs of each fold from 0.

    Examples:
        >>> import tpugraphs as tg
        >>> runs = tg.crossval("npz/layout/xla/default", folds=5, out="runs/cv")  # doctest: +SKIP
        >>> by_program = runs.groupby("program").kendall_tau.mean()  # doctest: +SKIP
    """
    seeds = list(range(seeds)) if isinstance(seeds, int) else [int(seed) for seed in seeds]
    require_seed(*seeds)
    if isinstance(only, str):
        only = [only]
    overrides = with_parts(overrides, network, loss, features)
    if trainer and (recipe or steps or overrides):
        raise InputError("a trainer takes the place of the recipe and its settings. Give only one.")
    for_training, _ = training_split(of_kind(as_lazy(records), None))
    checked = check_records(for_training, "cross-validate on", skip_bad=skip_bad, progress=progress)
    method = trainer or recipe_for(checked[0], recipe, overrides, steps)
    groups = split_programs([record.program for record in checked], folds)

    with locked(out) as folder:
        plan = Folds(groups, only, folder)
        if isinstance(method, Recipe):
            method = method.continuing(plan.begun)
        judge = partial(_train_and_judge, method, checked, progress=progress)
        checksums = [(record.id, record.checksum) for record in checked]
        runs = plan.runs(judge, _Row, seeds, _outcome_settings(method), checksums)
        tables = [pd.DataFrame(rows).assign(fold=fold, seed=seed) for fold, seed, rows in runs]
    return pd.concat(tables).rename_axis("place").reset_index()


def _train_and_judge(
    method: Recipe | Learner,
    records: Sequence[RecordSummary],
    left_out: list[str],
    seed: int,
    *,
    progress: bool,
) -> list[dict[str, Any]]:
    """Trains without the left-out programs, and returns the metrics of each of their graphs."""
    training = [summary for summary in records if summary.program not in left_out]
    model: Predictor
    if isinstance(method, Recipe):
        task = RankingTask(training, [], settled(method, training, None), seed)
        model = Trainer(task).run(progress)
    else:
        model = method([summary.read() for summary in training], seed)

    rows = []
    for summary in records:
        if summary.program in left_out:
            record = summary.read()
            rows.append(metrics_row(record, scored(model, record).scores))
    return rows


def _outcome_settings(method: Recipe | Learner) -> dict[str, Any]:
    """Returns the settings that must stay the same for a folder's runs to be resumed."""
    if not isinstance(method, Recipe):
        part = as_part(method)
        return {"trainer": [part.name, part.source_checksum()]}
    settings = {
        key: value
        for key, value in method.outcome_settings().items()
        if not key.startswith("validation.")  # These runs have no validation records.
    }
    return settings | {"trainer": None}


def summarise(runs: pd.DataFrame) -> dict[str, Any]:
    """Returns the means of a `crossval` table, for each graph and over all graphs, as JSON values.

    Each mean comes with its standard deviation over the seeds.
    """
    metrics = metric_columns(runs)
    # Graphs are not grouped by id, which two files in different folders can share.
    by_graph = runs.groupby(["fold", "place"])
    by_seed = runs.groupby("seed")[metrics].mean()
    return {
        "graphs": [_graph_summary(rows, metrics) for _, rows in by_graph],
        "mean": as_json(by_seed.mean()),
        "std": as_json(by_seed.std()),
    }


def _graph_summary(rows: pd.DataFrame, metrics: list[str]) -> dict[str, Any]:
    """Summarises the rows of one graph, of which there is one for each seed."""
    by_seed = [{"seed": int(row["seed"]), **as_json(row[metrics])} for _, row in rows.iterrows()]
    return {
        **as_json(rows.iloc[0][["id", "program", "configs", "fold"]]),
        **as_json(rows[metrics].mean()),
        "std": as_json(rows[metrics].std()),
        "seeds": by_seed,
    }


def paired_difference(
    first: pd.DataFrame,
    second: pd.DataFrame,
    metric: str = "kendall_tau",
    *,
    confidence: float = 0.95,
) -> Difference:
    """Compares two methods on the same graphs, with a paired Student's t interval.

    Seeds and the graphs of one program are averaged first, since they are no independent evidence
    about new programs. So more seeds lower the noise, but only more programs settle a question.

    Args:
        first: a table from `crossval` or `evaluate`.
        second: such a table for another method, on the same graphs.
        metric: one of their columns. Higher is better for tau, and lower for a slowdown.
        confidence: the share of such intervals that hold the true mean.

    Returns:
        The metric of `first` less that of `second`. It has the `mean` over programs, the interval's
        ends `low` and `high`, and the differences `by_program`. Printing it gives the verdict.

    Examples:
        >>> import pandas as pd
        >>> import tpugraphs as tg
        >>> graphs = pd.DataFrame({"program": ["a", "b", "c"], "id": ["a", "b", "c"]})
        >>> wide = graphs.assign(kendall_tau=[0.6, 0.7, 0.8])
        >>> narrow = graphs.assign(kendall_tau=[0.5, 0.5, 0.5])
        >>> difference = tg.paired_difference(wide, narrow)
        >>> round(difference.mean, 2), round(difference.low, 2), round(difference.high, 2)
        (0.2, -0.05, 0.45)
    """
    if not 0 < confidence < 1:
        raise InputError(f"confidence must lie between 0 and 1, not {confidence}.")
    first_means = _mean_by_graph(first, metric)
    second_means = _mean_by_graph(second, metric)
    unpaired = set(first_means.index) ^ set(second_means.index)
    if unpaired:
        ids = sorted(graph_id for _, graph_id in unpaired)
        raise InputError(f"only one table has {first_few(ids)}. Compare on the same graphs.")
    differences = (first_means - second_means).dropna().groupby("program").mean()
    if len(differences) < 2:
        raise InputError(f"an interval needs the {metric} of at least two programs.")

    mean = float(np.mean(differences))
    t_quantile = stats.t.ppf((1 + confidence) / 2, len(differences) - 1)
    margin = float(t_quantile * stats.sem(differences))
    by_program = {str(program): float(value) for program, value in differences.items()}
    return Difference(metric, mean, mean - margin, mean + margin, confidence, by_program)


def _mean_by_graph(table: pd.DataFrame, metric: str) -> "pd.Series[float]":
    """Returns the metric's mean over the seeds, indexed by program and id."""
    missing = sorted({"program", "id", metric} - set(table.columns))
    if missing:
        raise InputError(
            f"a table has no column {missing[0]!r}. Give one from crossval or evaluate."
        )
    return table.groupby(["program", "id"])[metric].mean()
