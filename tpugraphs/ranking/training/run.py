"""A training run from start to end: its records and settings, and saving the result.

Every file is read once, so that a bad one shows at the start. Then `records_mib` of records are
held, and the others come from the cache while threads build the next batches. Feature statistics
come from up to 500 graphs, and a record's search signs from up to 4,096 of its distinct configs.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from tpugraphs.base.errors import InputError, first_few, warn
from tpugraphs.base.files import StrPath
from tpugraphs.base.settings import changed, flatten
from tpugraphs.data.loading import RecordsLike, as_lazy, evaluation_split, of_kind, training_split
from tpugraphs.gnn import hosts
from tpugraphs.gnn.run_folder import RunRequest, claimed
from tpugraphs.gnn.task import require_seed
from tpugraphs.gnn.trainer import Callback, Trainer
from tpugraphs.losses import Loss
from tpugraphs.ranking.features.nodes import own_features
from tpugraphs.ranking.features.settings import Feature
from tpugraphs.ranking.models.model import CostModel, weights_checksum
from tpugraphs.ranking.models.network import Network
from tpugraphs.ranking.training.recipe import Recipe, read_recipe, stated_settings, with_full_keys
from tpugraphs.ranking.training.records import RecordSummary, check_records
from tpugraphs.ranking.training.task import RankingTask

_FEW_MEASUREMENTS = 1024
_FREE_OF_THE_WEIGHTS = ("inputs.prune", "inputs.hops", "model.search_signs", "model.attended")
_log = logging.getLogger(__name__)


@hosts.watching_peers()
def train(
    records: RecordsLike,
    recipe: StrPath | None = None,
    *,
    network: type[Network] | str | None = None,
    loss: Loss | str | None = None,
    features: Sequence[Feature | str] = (),
    seed: int = 0,
    steps: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    valid: RecordsLike | None = None,
    init: CostModel | None = None,
    out: StrPath | None = None,
    overwrite: bool = False,
    resume: bool = False,
    callback: Callback | None = None,
    skip_bad: bool = False,
    progress: bool = True,
) -> CostModel:
    """Trains a model. Records with no runtimes to compare are left out, with a warning.

    All of JAX's devices are used. For several hosts, call `jax.distributed.initialize` first, and
    then this function in the same way on each.

    Args:
        records: records, files or folders, all layout or all tile. Of a folder that holds
            splits, `valid/` is validated on and `test/` is left alone.
        recipe: a named recipe or a TOML file. By default, the one named after the records' kind,
            or "adapt" for `init` with up to 1,024 measured configs in all, at 1.5 steps for each.
        network, loss, features: in place of the recipe's. Each is a `Network` class, a `Loss` or a
            `Feature`, or its name: a built-in one, `module:name` or `file.py:name`.
        seed: fixes the initial weights, the sampling and the dropout.
        steps: short for `overrides={"training.steps": steps}`.
        overrides: recipe keys to change, such as `{"model.width": 128}`.
        valid: held-out records. The weights that rank them best are the ones returned.
        init: a model to continue from, which is not changed. Its `inputs` and `model` settings
            take the place of the recipe's. Of those, `overrides` may change `inputs.prune`,
            `inputs.hops`, `model.search_signs` and `model.attended`.
        out: a folder for the model, its checkpoints and its logs. With one, Ctrl-C and SIGTERM
            save the run before they stop it. A second run in it at the same time is refused.
        overwrite: whether a model or an unfinished run in `out` may be replaced.
        resume: whether to go on from the last checkpoint in `out`, if there is one. The settings
            and records must be those that the run began with.
        callback: called as `callback(metrics, model)` with each line of the log, which is every 20
            steps and after each validation. If it returns True, the run ends there.
        skip_bad: whether to go on, with a warning, without files that cannot be read.
        progress: whether to show a bar in terminals and notebooks.

    Raises:
        InputError: for a bad file or setting, before training starts.
        DivergenceError: if the loss stops being finite. It carries the last good model, which is
            also saved to `out`.
    """
    require_seed(seed)
    overrides = with_parts(overrides, network, loss, features)
    named = None if recipe is None else read_recipe(recipe, overrides, "layout", steps)
    kind = init.kind if init else named.kind if named else None
    with claimed(out, resume, overwrite) as folder:
        for_training, for_validation = training_split(of_kind(as_lazy(records), kind))
        check = partial(check_records, skip_bad=skip_bad, progress=progress)
        training = check(for_training, "train on")
        if valid is not None:
            for_validation = evaluation_split(of_kind(as_lazy(valid), training[0].kind))
        held_out = check(for_validation, "validate on", required=valid is not None)

        settings, init = _settings(training, recipe, overrides, steps, init)
        if folder and folder.begun and not init:
            settings = settings.continuing(folder.begun.asked.settings)
        for record in [training[0], *held_out[:1]]:
            _require_kind(record, settings.kind, "the recipe" if init is None else "the init model")
        task = RankingTask(training, held_out, settings, int(seed), init)
        asked = RunRequest(
            settings=settings.outcome_settings()
            | {"the seed": task.seed, "the number of processes": jax.process_count()}
            | {"the init model": init and weights_checksum(init)},
            training=[(record.id, record.checksum) for record in training],
            validation=[(record.id, record.checksum) for record in held_out],
        )
        hosts.require_same(asked.model_dump(), "settings or records")
        if folder is None:
            return Trainer(task).run(progress, callback)
        own = None if settings.model.network.is_built_in else settings.model.network.code
        code = [feature.code for feature in settings.inputs.features]
        return folder.complete(
            asked,
            lambda: Trainer(task, folder.path).run(progress, callback),
            lambda model, overwrite: model.save(folder.path, overwrite=overwrite),
            lambda: CostModel.load(folder.path, network=own, features=code),
        )


def with_parts(
    overrides: Mapping[str, Any] | None, network: Any, loss: Any, features: Sequence[Any]
) -> dict[str, Any]:
    """The overrides by `section.key`, with these in place of any of their own."""
    parts = {"model.network": network, "training.loss": loss, "inputs.features": features or None}
    return with_full_keys(overrides or {}) | {k: v for k, v in parts.items() if v is not None}


def _settings(
    records: Sequence[RecordSummary],
    name: StrPath | None,
    overrides: Mapping[str, Any],
    steps: int | None,
    init: CostModel | None,
) -> tuple[Recipe, CostModel | None]:
    """The recipe as it applies here, and the model to continue from with its overrides."""
    measured = sum(record.measured for record in records)
    if init and name is None and measured <= _FEW_MEASUREMENTS:
        name = "adapt"
        if steps is None and "training.steps" not in overrides:
            steps = adapting_steps(measured)
    recipe = recipe_for(records[0], name, overrides, steps)
    if init:
        checked = flatten(recipe.model_dump(mode="json"))
        stated = stated_settings(name) if name else {}
        init = adjusted(init, {key: checked[key] for key in overrides}, stated)
    return settled(recipe, records, init), init


def adapting_steps(measured: int) -> int:
    """A long run on a few measurements would overwrite what the model knew."""
    return min(measured * 3 // 2, 300)


def recipe_for(
    record: RecordSummary,
    recipe: StrPath | None,
    overrides: Mapping[str, Any] | None,
    steps: int | None,
) -> Recipe:
    """The recipe that `train` uses for records like this one."""
    settings = read_recipe(recipe or record.kind, overrides or {}, record.kind, steps)
    _require_kind(record, settings.kind, "the recipe")
    if settings.model.network.is_built_in:
        return settings
    # A user's network is pruned as far as it sees, unless the recipe says otherwise.
    stated = with_full_keys(overrides or {}) | (stated_settings(recipe) if recipe else {})
    reach = settings.network.reach
    pruning = {"prune": False} if reach is None else {"hops": max(reach, 1)}
    unstated = {key: value for key, value in pruning.items() if f"inputs.{key}" not in stated}
    return settings.changed("inputs", **unstated)


def _require_kind(record: RecordSummary, kind: str, owner: str) -> None:
    if record.kind != kind:
        raise InputError(
            f"{record.name}: is a {record.kind} record, but {owner} is for {kind} records. "
            "Use matching ones."
        )


def adjusted(init: CostModel, overrides: Mapping[str, Any], stated: Mapping[str, Any]) -> CostModel:
    """The model to continue from, with the `overrides` of its settings. Both go by `section.key`.

    What a recipe's file has `stated` for those sections is passed over, with a warning.
    """
    spec = init.spec
    own = flatten(spec.model_dump(mode="json", include={"inputs", "model"}))
    if passed_over := [key for key in changed(own, stated) if key not in overrides]:
        warn(f"The init model's settings replace the recipe's: {first_few(passed_over, 20)}.")
    for key in changed(own, overrides):
        if key not in _FREE_OF_THE_WEIGHTS:
            raise InputError(
                f"{key} is {own[key]} in the init model, whose weights depend on it, so it cannot "
                f"become {overrides[key]}. Leave the setting out, or train without init."
            )
        section, name = key.split(".")
        settings = getattr(spec, section).model_copy(update={name: overrides[key]})
        spec = spec.model_copy(update={section: settings})
    return replace(init, spec=spec)


def settled(recipe: Recipe, records: Sequence[RecordSummary], init: CostModel | None) -> Recipe:
    """The recipe, fitted to the records, the model to continue from, and the devices."""
    if init is None:
        # An extra that no record has would only get untrained weights.
        available = {name for record in records for name in record.extras}
        extras = tuple(name for name in recipe.inputs.extras if name in available)
        features = recipe.inputs.features
        columns = own_features(records[0].read().graph, features).shape[1] if features else 0
        recipe = recipe.changed("inputs", extras=extras, feature_columns=columns)
    else:
        inherited = {key: getattr(init.spec, key) for key in ("kind", "inputs", "model")}
        recipe = recipe.model_copy(update=inherited)
    if recipe.segments.head_tuning and not recipe.network.has_readout:
        raise InputError(
            'segments.head_tuning needs a model whose readout is "pooled": summed costs have no '
            "head to tune. Set model.readout=pooled, or segments.head_tuning=0."
        )
    if recipe.segments.when == "always" and not recipe.network.takes_segments:
        raise InputError(
            f"the network {recipe.model.network} runs on whole graphs only. Set segments.when=auto."
        )
    asked, count = recipe.training.graphs_per_step, jax.device_count()
    if asked % count:
        recipe = recipe.changed("training", graphs_per_step=(raised := asked + -asked % count))
        notice = "training.graphs_per_step is raised from %d to %d, to share it among %d devices."
        _log.warning(notice, asked, raised, count)
    return recipe
