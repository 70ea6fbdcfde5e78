"""Single steps of training, taken apart."""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from tests import generated
from tpugraphs.data.loading import as_lazy
from tpugraphs.gnn import hosts
from tpugraphs.gnn.hosts import local_rows
from tpugraphs.gnn.optimising import initial_optimiser_state
from tpugraphs.ranking.training.objective import RankingObjective
from tpugraphs.ranking.training.recipe import read_recipe
from tpugraphs.ranking.training.records import check_records
from tpugraphs.ranking.training.sampling import segmentation_for
from tpugraphs.ranking.training.task import RankingTask

SEGMENTED = {"prune": False, "when": "always", "segments.nodes": 10, "pool_life": 1.0}
_gradients = jax.jit(RankingObjective.gradients, static_argnums=0)


class Outcome(NamedTuple):
    loss: float
    scores: Any
    gradients: dict


class Bench:
    """A task for `generated.random_model`, with a list of each record in every step."""

    def __init__(self, records, **overrides):
        kind = records[0].kind
        usual = {"layers": 2, "attention": True, "extras": [], "graphs_per_step": len(records)}
        usual |= {"search_signs": False}  # So that each list is its whole context.
        self.recipe = recipe = read_recipe(kind, generated.SMALL | usual | overrides, kind)
        self.model = generated.random_model(recipe=recipe, segmentation=segmentation_for(recipe))
        with warnings.catch_warnings(action="ignore"):
            checked = check_records(as_lazy(records), "train on", progress=False)
        self.task = RankingTask(checked, [], recipe, 0, self.model)
        self.weights = hosts.replicated(self.model.weights)
        self.moments = hosts.replicated(initial_optimiser_state(self.task.objective, self.weights))

    def samples(self, step=0):
        return [sample for device in self.task.draw(step) for sample in device.samples]

    def outcome(self, inputs=None, step=0):
        """Fills the table as a step would, but changes no weight."""
        placed = self.task.placed(inputs or self.task.draw(step))
        batch = self.task.lists(self.weights, placed, step)
        settings = self.recipe.training
        objective = RankingObjective(self.model.spec.network, settings.loss, 0.1, settings.dropout)
        (loss, scored), gradients = _gradients(objective, self.weights, batch, jax.random.key(0))
        where = local_rows(batch.where)
        lists = [
            row[kept]
            for row, kept in zip(local_rows(scored.scores).mean(axis=1), where, strict=True)
        ]
        centred = np.concatenate([scores - scores.mean() for scores in lists])
        return Outcome(float(loss), centred, jax.device_get(gradients))

    def step(self, step):
        result = self.task.step(self.weights, self.moments, self.task.inputs(step), step)
        self.weights, self.moments = result.weights, result.moments


def assert_same_gradients(found, expected):
    for name, gradient in expected.items():
        largest = np.abs(gradient).max()
        assert largest > 0, name
        np.testing.assert_allclose(found[name], gradient, atol=1e-3 * largest, err_msg=name)


def assert_same_outcome(found, expected):
    np.testing.assert_allclose(found.loss, expected.loss, rtol=1e-4)
    generated.assert_same_scores(found.scores, expected.scores)
    assert_same_gradients(found.gradients, expected.gradients)


def assert_same_weights(found, expected):
    np.testing.assert_equal(jax.device_get(found.weights), jax.device_get(expected.weights))
