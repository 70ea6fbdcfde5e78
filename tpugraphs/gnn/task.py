"""Defines a task: what the trainer needs to know of a thing to be learned."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import optax

from tpugraphs.base.arrays import AnyArray
from tpugraphs.base.errors import InputError
from tpugraphs.gnn.optimising import Objective, Rates, StepResult, update
from tpugraphs.gnn.weights import Weights

Model = TypeVar("Model")

_LARGEST_SEED = 2**31 - 1  # The compiled step takes the seed as a 32-bit integer.


class Snapshot(NamedTuple):
    """The weights after a number of steps, with their validation error if it is known."""

    weights: Weights
    step: int
    error: float = 0.0


class Validation(NamedTuple):
    """How well some weights do on the validation data.

    Attributes:
        error: the trainer keeps the weights with the lowest, and of equal ones the later.
        figures: the metrics for the log. They are empty if there was nothing to judge by.
    """

    error: float
    figures: dict[str, float]


@dataclass(kw_only=True, eq=False)
class Task(ABC, Generic[Model]):
    """A thing to be learned: its batches, its loss and its validation.

    A step's number alone must decide its batch, so that a run can resume at any step.

    Attributes:
        objective: the loss and its gradients.
        seed: fixes all that is random in the run.
        steps: the length of the run.
        validate_every: the number of steps between validations.
        checkpoint_every: the number of steps between checkpoints.
        is_shared: whether every process of the job takes part in each step.
        validates_start: whether the starting weights compete with the trained ones in validation.
        counts: by name, the task's tallies since the last step, which the log adds up.
    """

    objective: Objective
    seed: int
    steps: int
    validate_every: int
    checkpoint_every: int
    is_shared: bool = False
    validates_start: bool = False
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @abstractmethod
    def initial_weights(self) -> Weights:
        """Returns the weights before the first step."""

    @abstractmethod
    def inputs(self, step: int) -> Any:
        """Builds all of a step's inputs that need no weights. Other threads call it in advance."""

    @abstractmethod
    def rates(self, step: int) -> Rates:
        """Returns the optimiser's hyperparameters for a step."""

    @abstractmethod
    def validate(self, snapshot: Snapshot) -> Validation:
        """Judges the weights on the validation data."""

    @abstractmethod
    def model(self, snapshot: Snapshot) -> Model:
        """Returns the model that has these weights."""

    def step(self, weights: Weights, moments: optax.OptState, inputs: Any, step: int) -> StepResult:
        """Updates the weights on what `inputs` built for this step."""
        return update(self.objective, weights, moments, inputs, self.rates(step), (self.seed, step))

    def state(self) -> dict[str, AnyArray]:
        """Returns what a checkpoint must hold for the task, besides the weights."""
        return {}

    def restore(self, state: dict[str, AnyArray]) -> None:
        """Goes back to what `state` returned for a checkpoint."""


def require_seed(*seeds: int) -> None:
    """Raises an `InputError` unless there is at least one seed, and all are in range."""
    if not seeds or not 0 <= min(seeds) <= max(seeds) <= _LARGEST_SEED:
        raise InputError(f"the seed must be given, and from 0 to {_LARGEST_SEED}.")
