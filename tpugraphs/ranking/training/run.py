"""Runs training from start to end: checks the records, settles the recipe, and saves the model.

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

from tpugraphs.base.arrays import round_up
from tpugraphs.base.errors import InputError, first_few, warn
from tpugraphs.base.files import StrPath
from tpugraphs.base.settings import changed, flatten
from tpugraphs.data.loading import RecordsLike, as_lazy, evaluation_split, of_kind, training_split
from tpugraphs.data.schema import Kind
from tpugraphs.gnn import hosts
from tpugraphs.gnn.run_folder import RunFolder, RunRequest, claimed
from tpugraphs.gnn.task import require_seed
from tpugraphs.gnn.trainer import Callback, Trainer
from tpugraphs.losses import Loss
from tpugraphs.ranking.features.nodes import user_features
from tpugraphs.ranking.features.settings import Feature
from tpugraphs.ranking.models.model import CostModel, weights_checksum
from tpugraphs.ranking.models.network import Network
from tpugraphs.ranking.training.memory import with_memory_settled
from tpugraphs.ranking.training.recipe import Recipe, read_recipe, stated_settings, with_full_keys
from tpugraphs.ranking.training.records import RecordSummary, check_records
from tpugraphs.ranking.training.task import RankingTask

_MOST_CONFIGS_FOR_ADAPTING = 1024  # With no more measurements, `init` gets the "adapt" recipe.
_MOST_ADAPTING_STEPS = 300
# No weight's shape or meaning depends on these keys, so they may differ from those of `init`.
_ADJUSTABLE_KEYS = ("inputs.prune", "inputs.hops", "model.search_signs", "model.attended")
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
    """Trains a model that ranks the configs of a graph by their runtime.

    Records with no runtimes to compare are left out, with a warning.

    All of JAX's devices are used. For several hosts, call `jax.distributed.initialize` first, and
    then this function in the same way on each.

    Args:
        records: records, files or folders, all layout or all tile. If a folder holds the dataset's
            splits, `valid/` is used for validation, and `test/` is not used.
        recipe: the settings, as a named recipe or a TOML file. `configs/layout.toml` explains every
            key. The default is "layout" or "tile", whichever the records are. If `init` is given
            and the records have at most 1,024 measured configs in all, the default is "adapt"
            instead. That trains for 1.5 steps per config, up to 300 steps.
        network: replaces the recipe's network. It is a `Network` class or its name: a built-in
            one, `module:name` or `file.py:name`.
        loss: replaces the recipe's loss. It is a `Loss`, or a name as for `network`.
        features: replace the recipe's additional node features. Each is a `Feature`, or a name as
            for `network`.
        seed: fixes the initial weights, the sampling and the dropout.
        steps: short for `overrides={"training.steps": steps}`.
        overrides: recipe keys to change, such as `{"model.width": 128}`.
        valid: held-out records. The weights that rank them best are the ones returned, and those
            may be the starting weights.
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

    Returns:
        The model that validated best, or that of the last step if there are no held-out records.

    Raises:
        InputError: for a bad file or setting, before training starts.
        DivergenceError: if the loss stops being finite. It carries the last good model, which is
            also saved to `out`.

    Examples:
        >>> import tpugraphs as tg
        >>> model = tg.train("npz/layout/xla/default", steps=1000, out="runs/xla")  # doctest: +SKIP
        >>> adapted = tg.train("my_program.npz", init=model)  # doctest: +SKIP
    """
    require_seed(seed)
    overrides = with_parts(overrides, network, loss, features)
    kind = None
    if recipe is not None:
        # Reading the recipe this early also shows a mistake in it before any record is read.
        kind = read_recipe(recipe, overrides, "layout", steps).kind
    if init:
        kind = init.kind

    with claimed(out, resume, overwrite) as folder:
        training, held_out = _checked_splits(records, valid, kind, skip_bad, progress)
        settings, init = _recipe_and_init(training, recipe, overrides, steps, init)
        return train_on(training, held_out, settings, int(seed), init, folder, progress, callback)


def train_on(
    training: Sequence[RecordSummary],
    held_out: Sequence[RecordSummary],
    recipe: Recipe,
    seed: int,
    init: CostModel | None,
    folder: RunFolder | None,
    progress: bool,
    callback: Callback | None = None,
) -> CostModel:
    """Trains or resumes a run, on records that have been checked and with a `settled` recipe."""
    if folder and folder.begun:
        recipe = recipe.continuing(folder.begun.asked.settings)
        if init:  # Its own settings hold, whenever the run began.
            recipe = _with_settings_of(init, recipe)
    recipe = with_memory_settled(recipe)
    for record in [training[0], *held_out[:1]]:
        _require_kind(record, recipe.kind, "the init model" if init else "the recipe")
    request = _run_request(training, held_out, recipe, seed, init)
    hosts.require_same(request.model_dump(), "settings or records")

    def fit() -> CostModel:
        task = RankingTask(training, held_out, recipe, seed, init)
        return Trainer(task, folder.path if folder else None).run(progress, callback)

    if folder is None:
        return fit()
    return folder.complete(
        request,
        fit,
        lambda model, overwrite: model.save(folder.path, overwrite=overwrite),
        partial(_load_finished, folder, recipe),
    )


def _checked_splits(
    records: RecordsLike,
    valid: RecordsLike | None,
    kind: Kind | None,
    skip_bad: bool,
    progress: bool,
) -> tuple[list[RecordSummary], list[RecordSummary]]:
    """Returns the records to train on, and those to validate on."""
    check = partial(check_records, skip_bad=skip_bad, progress=progress)
    for_training, for_validation = training_split(of_kind(as_lazy(records), kind))
    training = check(for_training, "train on")
    if valid is not None:
        for_validation = evaluation_split(of_kind(as_lazy(valid), training[0].kind))
    held_out = check(for_validation, "validate on", required=valid is not None)
    return training, held_out


def _run_request(
    training: Sequence[RecordSummary],
    held_out: Sequence[RecordSummary],
    recipe: Recipe,
    seed: int,
    init: CostModel | None,
) -> RunRequest:
    settings = recipe.outcome_settings() | {
        "the seed": seed,
        "the number of processes": jax.process_count(),
        "the init model": weights_checksum(init) if init else None,
    }
    return RunRequest(
        settings=settings,
        training=[(record.id, record.checksum) for record in training],
        validation=[(record.id, record.checksum) for record in held_out],
    )


def _load_finished(folder: RunFolder, recipe: Recipe) -> CostModel:
    """Loads a finished run's model. A folder holds no code, so the recipe supplies the user's."""
    network = recipe.model.network
    return CostModel.load(
        folder.path,
        network=None if network.is_built_in else network.code,
        features=[feature.code for feature in recipe.inputs.features],
    )


def with_parts(
    overrides: Mapping[str, Any] | None,
    network: type[Network] | str | None,
    loss: Loss | str | None,
    features: Sequence[Feature | str],
) -> dict[str, Any]:
    """Returns the overrides by `section.key`, with any network, loss and features set in them."""
    merged = with_full_keys(overrides or {})
    if network is not None:
        merged["model.network"] = network
    if loss is not None:
        merged["training.loss"] = loss
    if features:
        merged["inputs.features"] = features
    return merged


def _recipe_and_init(
    records: Sequence[RecordSummary],
    name: StrPath | None,
    overrides: Mapping[str, Any],
    steps: int | None,
    init: CostModel | None,
) -> tuple[Recipe, CostModel | None]:
    """Returns the settled recipe, and the model to continue from with the overrides applied."""
    measured = sum(record.measured for record in records)
    if init and name is None and measured <= _MOST_CONFIGS_FOR_ADAPTING:
        name = "adapt"
        if steps is None and "training.steps" not in overrides:
            steps = adapting_steps(measured)
    recipe = recipe_for(records[0], name, overrides, steps)
    if init:
        # The overrides are read back from the recipe, which has validated them.
        recipe_values = flatten(recipe.model_dump(mode="json"))
        validated_overrides = {key: recipe_values[key] for key in overrides}
        stated = stated_settings(name) if name else {}
        init = _with_overrides(init, validated_overrides, stated)
    return settled(recipe, records, init), init


def adapting_steps(measured: int) -> int:
    """Returns the number of steps in which to adapt a model to so many measured configs.

    A long run on a few measurements would overwrite what the model knew.
    """
    return min(measured * 3 // 2, _MOST_ADAPTING_STEPS)


def recipe_for(
    record: RecordSummary,
    recipe: StrPath | None,
    overrides: Mapping[str, Any] | None,
    steps: int | None,
) -> Recipe:
    """Returns the recipe that `train` uses for records like this one, before it is `settled`."""
    overrides = overrides or {}
    settings = read_recipe(recipe or record.kind, overrides, record.kind, steps)
    _require_kind(record, settings.kind, "the recipe")
    if settings.model.network.is_built_in:
        return settings

    # For a user's network, graphs are pruned to as far as it sees, unless the user says otherwise.
    stated = with_full_keys(overrides)
    if recipe:
        stated |= stated_settings(recipe)
    reach = settings.network.reach
    if reach is None and "inputs.prune" not in stated:
        return settings.changed("inputs", prune=False)
    if reach is not None and "inputs.hops" not in stated:
        return settings.changed("inputs", hops=max(reach, 1))
    return settings


def _require_kind(record: RecordSummary, kind: Kind, owner: str) -> None:
    if record.kind != kind:
        raise InputError(
            f"{record.name}: is a {record.kind} record, but {owner} is for {kind} records. "
            "Use matching ones."
        )


def _with_overrides(
    init: CostModel, overrides: Mapping[str, Any], stated: Mapping[str, Any]
) -> CostModel:
    """Returns the model to continue from, with the overrides of its `inputs` and `model` settings.

    What a recipe's file has `stated` for those sections is passed over, with a warning. Both
    mappings go by `section.key`.
    """
    spec = init.spec
    init_settings = flatten(spec.model_dump(mode="json", include={"inputs", "model"}))
    passed_over = [key for key in changed(init_settings, stated) if key not in overrides]
    if passed_over:
        warn(f"The init model's settings replace the recipe's: {first_few(passed_over, 20)}.")
    for key in changed(init_settings, overrides):
        if key not in _ADJUSTABLE_KEYS:
            raise InputError(
                f"{key} is {init_settings[key]} in the init model, whose weights depend on it, so "
                f"it cannot become {overrides[key]}. Leave the setting out, or train without init."
            )
        section, name = key.split(".")
        new_section = getattr(spec, section).model_copy(update={name: overrides[key]})
        spec = spec.model_copy(update={section: new_section})
    return replace(init, spec=spec)


def settled(recipe: Recipe, records: Sequence[RecordSummary], init: CostModel | None) -> Recipe:
    """Returns the recipe, fitted to the records, the model to continue from, and the devices."""
    recipe = _with_settings_of(init, recipe) if init else _with_inputs_of(records, recipe)
    _check_segment_settings(recipe)
    return _with_equal_device_shares(recipe)


def _with_settings_of(init: CostModel, recipe: Recipe) -> Recipe:
    spec = init.spec
    return recipe.model_copy(update={"kind": spec.kind, "inputs": spec.inputs, "model": spec.model})


def _with_inputs_of(records: Sequence[RecordSummary], recipe: Recipe) -> Recipe:
    """Returns the recipe with just the extras that records have, and its features' column count."""
    # An extra that no record has would only get untrained weights.
    available = {name for record in records for name in record.extras}
    extras = tuple(name for name in recipe.inputs.extras if name in available)
    feature_columns = 0
    if recipe.inputs.features:
        graph = records[0].read().graph
        feature_columns = user_features(graph, recipe.inputs.features).shape[1]
    return recipe.changed("inputs", extras=extras, feature_columns=feature_columns)


def _check_segment_settings(recipe: Recipe) -> None:
    if recipe.segments.head_tuning and not recipe.network.has_readout:
        raise InputError(
            'segments.head_tuning needs a model whose readout is "pooled": summed costs have no '
            "head to tune. Set model.readout=pooled, or segments.head_tuning=0."
        )
    if recipe.segments.when == "always" and not recipe.network.takes_segments:
        raise InputError(
            f"the network {recipe.model.network} runs on whole graphs only. Set segments.when=auto."
        )


def _with_equal_device_shares(recipe: Recipe) -> Recipe:
    """Rounds `graphs_per_step` up, so that every device gets the same number of lists."""
    asked = recipe.training.graphs_per_step
    devices = jax.device_count()
    raised = round_up(asked, multiple=devices)
    if raised == asked:
        return recipe
    notice = "training.graphs_per_step is raised from %d to %d, to share it among %d devices."
    _log.warning(notice, asked, raised, devices)
    return recipe.changed("training", graphs_per_step=raised)
