"""A training run from start to end: checking what was asked for, and saving the result."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tpugraphs.cost_model import CostModel
from tpugraphs.data.loading import RecordsLike, as_lazy
from tpugraphs.data.selection import evaluation_split, of_kind, training_split
from tpugraphs.errors import DivergenceError, InputError
from tpugraphs.files import StrPath, make_folder
from tpugraphs.models.storage import require_unclaimed
from tpugraphs.training.log import MetricsLog
from tpugraphs.training.loop import fit
from tpugraphs.training.recipe import Recipe
from tpugraphs.training.recipe_files import read_recipe
from tpugraphs.training.survey import Surveyed, survey


def train(
    records: RecordsLike,
    recipe: StrPath | None = None,
    *,
    seed: int = 0,
    steps: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    valid: RecordsLike | None = None,
    init: CostModel | None = None,
    out: StrPath | None = None,
    overwrite: bool = False,
    skip_bad: bool = False,
    progress: bool = True,
) -> CostModel:
    """Trains a model. Records with no runtimes to compare are left out, with a warning.

    Args:
        records: records, files or folders, all layout or all tile. Of a folder that holds
            splits, `valid/` is validated on and `test/` is left alone.
        recipe: a named recipe or a TOML file. By default, the one named after the records' kind.
        seed: fixes the initial weights, the sampling and the dropout.
        steps: short for `overrides={"training.steps": steps}`.
        overrides: recipe keys to change, such as `{"model.width": 128}`.
        valid: held-out records. The weights that rank them best are the ones returned.
        init: a model to continue from, which is not changed. Its `inputs` and `model` settings
            take the place of the recipe's.
        out: a folder for the model and its metrics log.
        overwrite: whether a model in `out` may be replaced.
        skip_bad: whether to go on, with a warning, without files that cannot be read.
        progress: whether to show a bar in terminals and notebooks.

    Raises:
        InputError: for a bad file or setting, before training starts.
        DivergenceError: if the loss stops being finite. It carries the last good model, which is
            also saved to `out`.
    """
    if not 0 <= seed < 2**31:
        raise InputError(f"the seed must be from 0 to {2**31 - 1}, not {seed}.")
    if folder := None if out is None else Path(out).expanduser():
        require_unclaimed(folder, overwrite=overwrite)
    named = None if recipe is None else read_recipe(recipe, overrides or {}, "layout", steps)
    kind = init.kind if init else named.kind if named else None
    for_training, for_validation = training_split(of_kind(as_lazy(records), kind))
    check = partial(survey, skip_bad=skip_bad, progress=progress)
    training = check(for_training, "train on")
    if valid is not None:
        for_validation = evaluation_split(of_kind(as_lazy(valid), training[0].kind))
    held_out = check(for_validation, "validate on", required=valid is not None)

    settings = recipe_for(training[0], recipe, overrides, steps)
    if init is not None:
        settings = settings.model_copy(update=_inherited(init))
    for record in [training[0], *held_out[:1]]:
        _require_kind(record, settings.kind, "the recipe" if init is None else "the init model")
    if folder is not None:
        make_folder(folder)

    try:
        model = fit(training, held_out, settings, int(seed), init, MetricsLog(folder), progress)
    except DivergenceError as error:
        if folder is not None:
            error.model.save(folder, overwrite=overwrite)
        raise
    if folder is not None:
        model.save(folder, overwrite=overwrite)
    return model


def recipe_for(
    record: Surveyed, recipe: StrPath | None, overrides: Mapping[str, Any] | None, steps: int | None
) -> Recipe:
    """The recipe that `train` uses for records like this one."""
    settings = read_recipe(recipe or record.kind, overrides or {}, record.kind, steps)
    _require_kind(record, settings.kind, "the recipe")
    return settings


def _inherited(model: CostModel) -> dict[str, Any]:
    return {key: getattr(model._description, key) for key in ("kind", "inputs", "model")}


def _require_kind(record: Surveyed, kind: str, owner: str) -> None:
    if record.kind != kind:
        raise InputError(
            f"{record.name}: is a {record.kind} record, but {owner} is for {kind} records. "
            "Use matching ones."
        )
