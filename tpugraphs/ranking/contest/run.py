"""Runs the whole contest: forecasts it, trains the ensembles, judges them, and submits.

Each collection gets an ensemble of several *members*. A member is trained in *stages*: a joint
model on all layout collections, a fine-tuned copy of it for each of them, and a tile model. A *run*
is one member's training of one stage. The forecast is made from each collection's *pace*, which is
its speed and size as measured on this machine.
"""

import json
import logging
import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from tpugraphs.base.cache import cache_folder
from tpugraphs.base.errors import InputError, warn
from tpugraphs.base.files import StrPath, locked, write_atomically
from tpugraphs.base.text import size
from tpugraphs.data.loading import RecordsLike, as_lazy
from tpugraphs.data.record import COLLECTIONS
from tpugraphs.gnn.task import require_seed
from tpugraphs.ranking.contest.budget import Budget
from tpugraphs.ranking.contest.dataset import Dataset
from tpugraphs.ranking.contest.pace import Pace, measure_pace
from tpugraphs.ranking.contest.stages import JOINT, folder_name, stages_for
from tpugraphs.ranking.contest.standings import JUDGED_CONFIGS, standings_of
from tpugraphs.ranking.contest.state import Request, State, read_state
from tpugraphs.ranking.contest.training import ContestTraining
from tpugraphs.ranking.evaluation.indices import Indices
from tpugraphs.ranking.evaluation.kaggle import submit
from tpugraphs.ranking.models.model import CostModel
from tpugraphs.ranking.models.network import MOST_MEMBERS
from tpugraphs.ranking.training.recipe import with_full_keys

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Contest:
    """The result of `contest`: its forecast of time and space, and what it made.

    After a dry run, `models` is empty, and `standings` and `submission` are None.

    Attributes:
        forecast: a table with a row for each stage of training, such as the joint layout model or
            the tile model. `runs` is the number of members that train the stage, `steps` is the
            length of each run, and `seconds` is the time of all its runs. Two more rows give the
            time to read the data, and to judge and submit. The sum of `seconds` is the expected
            time of the whole contest.
        memory_bytes: the expected peak of the host's memory.
        accelerator_bytes: the expected peak on each accelerator. It is 0 on a CPU.
        disk_bytes: the expected size of the cache of records and of the contest's folder.
        models: the ensemble of each collection that has one.
        standings: a row for each collection, and one for the mean over the layout collections.
            The column `graphs` counts the graphs of `valid/` that were judged. `ours` and
            `untrained` have the contest's score on them, with and without training, and the next
            columns have published scores. `comparable` says whether `ours` is for the same files
            and configs as the published scores.
        submission: the CSV file, or None if the data has no test files.

    Examples:
        >>> import tpugraphs as tg
        >>> expected = tg.contest("data", "runs/contest", dry_run=True)  # doctest: +SKIP
        >>> hours = expected.forecast.seconds.sum() / 3600  # doctest: +SKIP
    """

    forecast: pd.DataFrame
    memory_bytes: int
    accelerator_bytes: int
    disk_bytes: int
    models: dict[str, CostModel] = field(default_factory=dict)
    standings: pd.DataFrame | None = None
    submission: Path | None = None


def contest(
    data: RecordsLike,
    out: StrPath,
    *,
    hours: float | None = None,
    members: int | None = None,
    steps: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    indices: StrPath | None = None,
    seed: int = 0,
    dry_run: bool = False,
    progress: bool = True,
) -> Contest:
    """Trains on all of TpuGraphs, judges the models, and writes a Kaggle submission.

    Each collection gets an ensemble, which averages several models, its *members*. For each member,
    one model is trained on the four layout collections together, a copy of it is fine-tuned on each
    of them, and a tile model is trained. Each member holds out a tenth of the training programs,
    and keeps the weights that rank those best. So `valid/` has no influence on the models, and
    their scores on it can be compared with the published ones. Repeating a call that was
    interrupted resumes it.

    Args:
        data: the dataset's folder. Collections that it lacks are skipped.
        out: the contest's folder. It must be new, empty, or that of the same contest.
        hours: a budget for the whole job. Members and steps are cut until it is expected to fit,
            and later runs are cut further if earlier ones were slow. Without it, each model trains
            for as many steps as its recipe says.
        members: the number of models in each ensemble. It is 5, unless `hours` calls for fewer.
        steps: short for `overrides={"training.steps": steps}`.
        overrides: keys to change in all recipes, such as `{"model.width": 64}`.
        indices: the dataset paper's `eval_indices` files, or their folder. By default, they are
            looked for in `eval_indices/` of the dataset's folder. Without them, each layout graph
            is judged on 1,000 of its configs, which are drawn with a fixed seed.
        seed: the seed of the first member. Each further member has the next.
        dry_run: whether to stop after the forecast. Making the forecast runs and times a few
            training steps on each collection.
        progress: whether to show bars in terminals and notebooks.

    Returns:
        A `Contest` with the forecast, the models, their scores and the submission. The models,
        scores and submission are also written to `out`, as `models/`, `standings.csv` and
        `submission.csv`.

    Raises:
        InputError: for a bad file or setting, or if `out` holds anything else.

    Examples:
        >>> import tpugraphs as tg
        >>> result = tg.contest("data", "runs/contest", hours=12)  # doctest: +SKIP
        >>> print(result.standings, result.submission)  # doctest: +SKIP
    """
    _require_sensible(hours, members, seed)
    dataset = Dataset.among(as_lazy(data))
    eval_indices = _indices_for(dataset, indices)
    asked = Request(
        data=dataset.training_checksum,
        hours=hours,
        members=members,
        seed=seed,
        overrides=_checked_overrides(overrides or {}, steps, dataset),
    )
    with locked(out) as folder:
        assert folder is not None
        state = _resumed_or_new_plan(folder, asked, dataset)
        expected = _forecast(state)
        if dry_run:
            return expected
        _warn_of_shortfalls(state, expected)

        by_stage = ContestTraining(folder, state, dataset, progress).members_by_stage()
        models = _saved_ensembles(folder, by_stage)
        _log.info("Judging the ensembles on valid/.")
        standings = standings_of(models, dataset, eval_indices, progress)
        write_atomically(folder / "standings.csv", standings.to_csv().encode())
        submission = _submit(folder, models, dataset, progress)
    return replace(expected, models=models, standings=standings, submission=submission)


def _require_sensible(hours: float | None, members: int | None, seed: int) -> None:
    if hours is not None and not 0 < hours < math.inf:
        raise InputError(f"hours is {hours}. Give a positive number, or leave it out.")
    if members is not None and not 1 <= members <= MOST_MEMBERS:
        raise InputError(f"members is {members}. Give 1 to {MOST_MEMBERS}.")
    require_seed(seed, seed + (members or MOST_MEMBERS) - 1)
    if jax.process_count() > 1:
        raise InputError("the contest runs in one process, on all devices of that process.")


def _indices_for(dataset: Dataset, stated: StrPath | None) -> Indices | None:
    """Reads the stated indices, or else any `eval_indices` beside the dataset's `npz` folder."""
    if stated is not None:
        return Indices(stated)
    some_file = next(iter(dataset.splits.values()))[0].path.absolute()
    npz_folder = next((x for x in some_file.parents if x.name.lower() == "npz"), None)
    if npz_folder and (npz_folder.parent / "eval_indices").is_dir():
        return Indices(npz_folder.parent / "eval_indices")
    return None


def _checked_overrides(
    overrides: Mapping[str, Any], steps: int | None, dataset: Dataset
) -> dict[str, Any]:
    """Checks the overrides, and returns them under full keys such as `model.width`.

    The values pass through JSON, so that they equal those that a resumed job reads from its folder.
    """
    by_key = with_full_keys(overrides)
    if steps is not None:
        by_key["training.steps"] = steps
    if "model.members" in by_key:
        raise InputError("the contest trains its members one by one. Give --members in its place.")
    for stage in stages_for(dataset.collections_with("train")):
        stage.recipe(by_key)  # This raises for a bad value.
    try:
        return json.loads(json.dumps(by_key))
    except TypeError as error:
        raise InputError("name your own network, loss or features, as in file.py:name.") from error


def _resumed_or_new_plan(folder: Path, asked: Request, dataset: Dataset) -> State:
    """Returns the plan: how many members to train, and for how many steps in each stage.

    Once training has begun, this is the plan that is saved in the folder. Before that, as after a
    dry run, a new plan is made and saved. It reuses the measured paces if the data and the
    overrides are unchanged.
    """
    earlier = read_state(folder, asked)
    if earlier and earlier.begun:
        return earlier
    is_same_work = earlier is not None and (
        (earlier.asked.data, earlier.asked.overrides) == (asked.data, asked.overrides)
    )
    paces = earlier.paces if earlier and is_same_work else _measured_paces(dataset, asked.overrides)
    members, steps = Budget(paces, asked.overrides).fitted_to(asked.hours, asked.members)
    state = State(asked=asked, paces=paces, members=members, steps=steps)
    state.write(folder)
    return state


def _measured_paces(dataset: Dataset, overrides: Mapping[str, Any]) -> dict[str, Pace]:
    paces = {}
    for collection in dataset.collections_with("train"):
        _log.info("Timing a few steps on %s.", collection)
        pace = measure_pace(dataset, collection, overrides, JUDGED_CONFIGS)
        if pace:
            paces[collection] = pace
        else:
            warn(f"No training file of {collection} has two configs with different runtimes.")
    if not paces:
        raise InputError(f"{dataset.records.origin}: has no labelled graph to train on.")
    return paces


def _forecast(state: State) -> Contest:
    budget = Budget(state.paces, state.asked.overrides)
    rows = {"reading": [0, 0, budget.reading_seconds]}
    for stage in budget.stages:
        steps = state.steps[stage.name]
        seconds = sum(budget.run_seconds(stage, steps, member) for member in range(state.members))
        rows[stage.name] = [state.members, steps, seconds]
    rows["judging and submitting"] = [0, 0, budget.judging_seconds(state.members)]
    forecast = pd.DataFrame.from_dict(rows, orient="index", columns=["runs", "steps", "seconds"])
    host_bytes, accelerator_bytes = budget.memory_bytes()
    disk_bytes = sum(budget.disk_bytes(state.members))
    return Contest(
        forecast.rename_axis("stage"), int(host_bytes), int(accelerator_bytes), int(disk_bytes)
    )


def _warn_of_shortfalls(state: State, expected: Contest) -> None:
    """Warns, before training begins, if the hours or the disk are expected to run out."""
    if state.begun:
        return
    needed_hours = expected.forecast.seconds.sum() / 3600
    if state.asked.hours and needed_hours > state.asked.hours:
        warn(f"Even the shortest runs are expected to take {needed_hours:.2g} hours here.")
    cache_bytes, _ = Budget(state.paces, state.asked.overrides).disk_bytes(state.members)
    cache = cache_folder()
    existing_folder = next(path for path in (cache, *cache.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_folder).free
    if cache_bytes > free_bytes:
        warn(
            f"The cache of records may grow to {size(cache_bytes)}, but {cache} has only "
            f"{size(free_bytes)} free. Set TPUGRAPHS_CACHE to a folder on a larger disk."
        )


def _saved_ensembles(folder: Path, by_stage: Mapping[str, list[CostModel]]) -> dict[str, CostModel]:
    """Combines the members' models into an ensemble for each collection, and saves those.

    A layout collection with no fine-tuned models gets the ensemble of the joint models.
    """
    models = {}
    for collection in COLLECTIONS:
        members = by_stage.get(collection)
        # The joint stage is named "layout", which is how each layout collection's name begins.
        if not members and collection.startswith(JOINT):
            members = by_stage.get(JOINT)
        if members:
            ensemble = CostModel.ensemble(members)
            assert isinstance(ensemble, CostModel), "members of one stage have the same settings"
            ensemble.save(folder / "models" / folder_name(collection))
            models[collection] = ensemble
    return models


def _submit(
    folder: Path, models: Mapping[str, CostModel], dataset: Dataset, progress: bool
) -> Path | None:
    files = [file for name in COLLECTIONS for file in dataset.files(name, "test")]
    if not files:
        warn(f"{dataset.records.origin} has no test/ files, so no submission is written.")
        return None
    _log.info("Ranking test/.")
    path = folder / "submission.csv"
    submit(dataset.read(files), path, models, overwrite=True, progress=progress)
    return path
