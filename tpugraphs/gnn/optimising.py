"""Updates the weights of any network by one step of AdamW, with gradient clipping."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from tpugraphs.gnn.weights import Weights

_FAST_RATE_FACTOR = 100  # The `Overall` weights are few, so they learn this much faster.


class Objective(Protocol):
    """The loss that is compiled into a step. It is hashable, and equal ones share compiled code."""

    @property
    def fast(self) -> Collection[str]:
        """The names of the `Overall` weights, which have a higher learning rate."""

    def trainable(self, weights: Weights) -> Weights:
        """Returns those of the weights that the optimiser changes."""

    def gradients(self, weights: Weights, batch: Any, key: Array) -> tuple[Any, Weights]:
        """Returns `((loss, any other outputs), the gradients of the trainable weights)`."""

    def departures(self, weights: Weights) -> Weights:
        """Returns how far each weight that has a prior lies from that prior's centre."""


class Rates(NamedTuple):
    """The optimiser's hyperparameters for one step.

    They are arguments of the compiled step and not constants in it, so that runs which differ only
    in these share compiled code.

    Attributes:
        learning_rate: AdamW's learning rate.
        weight_decay: AdamW's decoupled weight decay.
        clip_norm: the global norm to which larger gradients are scaled down.
        holds_unused: whether a weight whose gradient is all zero stays as it is. Otherwise
            momentum and decay still move it.
        prior_decay: a decoupled weight decay towards the centre of the objective's prior. Adam's
            steps are about as long as the learning rate at most, so no weight settles further
            from the centre than one over this. It gets that far only if all batches agree.
    """

    learning_rate: float
    weight_decay: float
    clip_norm: float
    holds_unused: bool = False
    prior_decay: float = 0.0


class StepResult(NamedTuple):
    """The result of one step.

    Attributes:
        weights: the weights after the step.
        moments: the optimiser's state after the step.
        loss: the loss of the weights before the step.
        gradient_norm: the global norm of that loss's gradients, before clipping.
        outputs: whatever else the objective computed with the weights before the step.
    """

    weights: Weights
    moments: optax.OptState
    loss: Array
    gradient_norm: Array
    outputs: Any


def warmup_cosine(step: int, steps: int, warmup: int, *, cosine: bool = True) -> float:
    """Returns a step's share of the peak learning rate: a linear warmup, then a cosine decay.

    This is plain Python, since Optax's schedules would cost a trip to the device in every step.
    """
    if step < warmup:
        return (step + 1) / (warmup + 1)
    if not cosine:
        return 1
    progress = min((step - warmup) / (steps - warmup), 1)
    return (1 + math.cos(math.pi * progress)) / 2


@partial(jax.jit, static_argnums=0)
def initial_optimiser_state(objective: Objective, weights: Weights) -> optax.OptState:
    """Returns the optimiser's state before the first step, which depends on no rate."""
    optimiser = _optimiser(Rates(0, 0, 0), objective.fast)
    return optimiser.init(objective.trainable(weights))


@partial(jax.jit, static_argnums=0)
def update(
    objective: Objective,
    weights: Weights,
    moments: optax.OptState,
    batch: Any,
    rates: Rates,
    seed_and_step: tuple[int, int],
) -> StepResult:
    """Takes one step. Its random key comes from the run's seed and the step's number."""
    seed, step = seed_and_step
    key = jax.random.fold_in(jax.random.key(seed), step)
    (loss, outputs), gradients = objective.gradients(weights, batch, key)
    trainable = objective.trainable(weights)
    changes, moments = _optimiser(rates, objective.fast).update(gradients, moments, trainable)
    for name, departure in objective.departures(trainable).items():
        rate = rates.learning_rate * (_FAST_RATE_FACTOR if name in objective.fast else 1)
        changes[name] -= jnp.minimum(rate * rates.prior_decay, 1) * (departure + changes[name])

    applied_changes = {}
    for name, change in changes.items():
        is_held = rates.holds_unused & ~gradients[name].any()
        applied_changes[name] = jnp.where(is_held, 0, change)
    updated = weights | optax.apply_updates(trainable, applied_changes)
    return StepResult(updated, moments, loss, optax.tree.norm(gradients), outputs)


def _optimiser(rates: Rates, fast_names: Collection[str]) -> optax.GradientTransformation:
    """Returns AdamW after clipping by the global norm.

    Only matrices and embeddings decay. The fast weights get plain Adam, at a higher rate.
    """

    def decays(weights: Weights) -> dict[str, bool]:
        return {name: name.endswith((".kernel", ".embedding")) for name in weights}

    def is_fast(weights: Weights) -> dict[str, bool]:
        return {name: name in fast_names for name in weights}

    optimiser = optax.adamw(rates.learning_rate, weight_decay=rates.weight_decay, mask=decays)
    if fast_names:
        # The fast weights are logarithms, so a gradient shrinks as its weight falls. A short memory
        # of the second moment, and a tiny epsilon, let such a weight keep falling.
        fast_optimiser = optax.adam(_FAST_RATE_FACTOR * rates.learning_rate, b2=0.95, eps=1e-16)
        optimiser = optax.partition({False: optimiser, True: fast_optimiser}, is_fast)
    return optax.chain(optax.clip_by_global_norm(rates.clip_norm), optimiser)
