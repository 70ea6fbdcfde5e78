"""The training loop."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version

from tpugraphs.cost_model import CostModel
from tpugraphs.errors import DivergenceError
from tpugraphs.inputs.features import value_statistics
from tpugraphs.inputs.prepared import prepare
from tpugraphs.models.storage import Description
from tpugraphs.progress import progress_bar
from tpugraphs.training.batches import Batch, build_batch, draw_lists
from tpugraphs.training.examples import Pools
from tpugraphs.training.log import MetricsLog
from tpugraphs.training.prefetch import prefetched
from tpugraphs.training.recipe import Recipe
from tpugraphs.training.step import Optimiser, StepResult
from tpugraphs.training.survey import Surveyed
from tpugraphs.training.validation import Validation

_STEPS_PER_LOG_LINE = 20
_GRAPHS_FOR_STATISTICS = 500


def fit(
    records: Sequence[Surveyed],
    held_out: Sequence[Surveyed],
    recipe: Recipe,
    seed: int,
    init: CostModel | None,
    log: MetricsLog,
    progress: bool,
) -> CostModel:
    """The loop itself, on inputs that have been checked."""
    pools = Pools([record.read for record in records])
    if init is None:
        recipe = _with_available_extras(recipe, records)
    model = _starting_model(records, pools, recipe, seed, init)
    validation = Validation(Pools([record.read for record in held_out]), recipe.validation)
    optimiser = Optimiser(model._description.architecture, recipe.training, seed)
    total = recipe.training.steps
    last_good = model, 0

    steps = _steps(model, optimiser, pools, recipe, seed)
    with progress_bar(progress) as bar, closing(steps):
        task = bar.add_task("Training", total=total)
        for step, (result, waited) in enumerate(steps, start=1):
            loss, gradient_norm = float(result.loss), float(result.gradient_norm)
            if not math.isfinite(loss + gradient_norm):
                if held_out:
                    validation.check(*last_good)
                raise _divergence(step, *(validation.best or last_good))
            # The loss vouches for the weights that went into the step, not for those that came out.
            last_good = model, step - 1
            if step > total:
                break
            model = replace(model, _weights=result.weights)
            log.add_step(loss, gradient_norm, waited)
            due = step % recipe.validation.every == 0 or step == total
            scores = validation.check(model, step) if held_out and due else {}
            if scores or step % _STEPS_PER_LOG_LINE == 0 or step == total:
                line = log.write(step, learning_rate=optimiser.learning_rate(step - 1), **scores)
                bar.update(task, description=f"Training, loss {line['loss']:.3f}")
            bar.advance(task)
    return _marked(*(validation.best or last_good))


def _steps(
    model: CostModel, optimiser: Optimiser, pools: Pools, recipe: Recipe, seed: int
) -> Generator[tuple[StepResult, float], None, None]:
    """Each result, and how long its batch was waited for.

    There is one step more than the recipe's, whose loss shows that the final weights are sound.
    """

    def build(step: int) -> Batch:
        return build_batch(draw_lists(pools, recipe, seed, step), recipe)

    weights, moments = model._weights, optimiser.start(model._weights)
    with closing(prefetched(build, recipe.training.steps + 1)) as batches:
        for step, (batch, waited) in enumerate(batches):
            result = optimiser.step(weights, moments, batch, step)
            yield result, waited
            weights, moments = result.weights, result.moments


def _with_available_extras(recipe: Recipe, records: Sequence[Surveyed]) -> Recipe:
    """An extra that no record has would only get untrained weights."""
    available = {name for record in records for name in record.extras}
    extras = tuple(name for name in recipe.inputs.extras if name in available)
    return recipe.model_copy(update={"inputs": recipe.inputs.model_copy(update={"extras": extras})})


def _starting_model(
    records: Sequence[Surveyed], pools: Pools, recipe: Recipe, seed: int, init: CostModel | None
) -> CostModel:
    earlier = [] if init is None else init._description.provenance.get("trained_on", [])
    provenance = {
        "tpugraphs": version("tpugraphs"),
        "seed": seed,
        "training": recipe.training.model_dump(),
        "trained_on": sorted({*earlier, *(record.id for record in records)}),
    }
    description = Description(
        kind=recipe.kind, inputs=recipe.inputs, model=recipe.model, provenance=provenance
    )
    if init is not None:
        return CostModel(description, init._weights)
    picked = range(0, len(pools), -(-len(pools) // _GRAPHS_FOR_STATISTICS))
    nodes = (prepare(pools[index].record.graph, recipe.inputs).features for index in picked)
    return CostModel(
        description, description.architecture.initial_weights(seed, *value_statistics(nodes))
    )


def _marked(model: CostModel, step: int) -> CostModel:
    provenance = model._description.provenance | {"step": step}
    return replace(
        model, _description=model._description.model_copy(update={"provenance": provenance})
    )


def _divergence(step: int, model: CostModel, good_step: int) -> DivergenceError:
    return DivergenceError(
        f"the loss stopped being finite at step {step}, so training stopped and kept the weights "
        f"of step {good_step}. Try a lower training.learning_rate.",
        _marked(model, good_step),
    )
