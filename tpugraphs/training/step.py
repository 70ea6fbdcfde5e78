"""The objective, and one step of the optimiser."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from tpugraphs import losses
from tpugraphs.models.architecture import Architecture, Weights
from tpugraphs.models.compilation import compiled
from tpugraphs.models.network import Dropout
from tpugraphs.models.rows import gather, sum_into
from tpugraphs.training.batches import Batch
from tpugraphs.training.recipe import TrainingSettings

_RANKING_LOSSES = {
    "pairwise_hinge": losses.pairwise_hinge,
    "pairwise_logistic": losses.pairwise_logistic,
    "list_mle": losses.list_mle,
}


@dataclass(frozen=True)
class Objective:
    architecture: Architecture
    loss: str
    mse_weight: float
    dropout: float

    def scores(self, weights: Weights, batch: Batch, key: Array) -> Array:
        """`[graphs, configs]`."""
        dropout = Dropout(self.dropout, key) if self.dropout else None
        costs = self.architecture.network(weights)(batch.plan, dropout=dropout).costs
        # Centred node by node: in float32, the sum would bury the differences between configs.
        last = batch.plan.layers[-1]
        means = sum_into(costs * last.shares, last.nodes, len(batch.graphs))
        centred = gather(costs, batch.readout) - means[:, None]
        return sum_into(centred, batch.graphs, len(batch.where))

    def __call__(self, weights: Weights, batch: Batch, key: Array) -> Array:
        scores, where = self.scores(weights, batch, key), jnp.asarray(batch.where)
        error = losses.mse(scores, jnp.asarray(batch.log_ratios), where)
        if self.loss == "mse":
            return error
        loss = _RANKING_LOSSES[self.loss](scores, jnp.asarray(batch.ranks), where)
        return loss + self.mse_weight * error if self.mse_weight else loss


class StepResult(NamedTuple):
    """The loss and the gradient norm are those of the weights before the step."""

    weights: Weights
    moments: Any
    loss: Array
    gradient_norm: Array


class Optimiser:
    """AdamW with clipping, under a linear warm-up and a cosine decay."""

    def __init__(self, architecture: Architecture, settings: TrainingSettings, seed: int) -> None:
        self._objective = Objective(
            architecture, settings.loss, settings.mse_weight, settings.dropout
        )
        self._settings = settings
        self._seed = seed

    def learning_rate(self, step: int) -> float:
        """For the steps 0 to `steps - 1`, none of which gets a rate of zero."""
        steps, peak = self._settings.steps, self._settings.learning_rate
        warmup = int(self._settings.warmup * steps)
        if step < warmup:
            return peak * (step + 1) / (warmup + 1)
        return peak * float(1 + np.cos(np.pi * (step - warmup) / (steps - warmup))) / 2

    def start(self, weights: Weights) -> Any:
        return _start(self._objective.architecture, weights)

    def step(self, weights: Weights, moments: Any, batch: Batch, step: int) -> StepResult:
        # As arguments, not constants, so that runs which differ only in these share compiled code.
        rates = self.learning_rate(step), self._settings.weight_decay, self._settings.clip_norm
        return _step(self._objective, weights, moments, batch, rates, self._seed, step)


def _transformation(rate: float, weight_decay: float, clip_norm: float) -> Any:
    def matrices(weights: Weights) -> dict[str, bool]:
        return {name: array.ndim > 1 for name, array in weights.items()}

    return optax.chain(
        optax.clip_by_global_norm(clip_norm),
        optax.adamw(rate, weight_decay=weight_decay, mask=matrices),
    )


def _trainable(architecture: Architecture, weights: Weights) -> Weights:
    return {name: weights[name] for name in architecture.trainable()}


@partial(compiled, static_argnums=0)
def _start(architecture: Architecture, weights: Weights) -> Any:
    return _transformation(0, 0, 0).init(_trainable(architecture, weights))


@partial(compiled, static_argnums=0)
def _step(
    objective: Objective,
    weights: Weights,
    moments: Any,
    batch: Batch,
    rates: tuple[float, float, float],
    seed: int,
    step: int,
) -> StepResult:
    key = jax.random.fold_in(jax.random.key(seed), step)
    trainable = _trainable(objective.architecture, weights)
    loss, gradients = jax.value_and_grad(lambda own: objective(weights | own, batch, key))(
        trainable
    )
    updates, moments = _transformation(*rates).update(gradients, moments, trainable)
    updated = weights | optax.apply_updates(trainable, updates)
    return StepResult(updated, moments, loss, optax.tree.norm(gradients))
