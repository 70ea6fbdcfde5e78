"""Trains the time model's GNN on whole steps, as a correction of what the fit to steps leaves.

No kernel of a published step has a time of its own. So the network gives a factor for each of a
step's costliest kernels, and the loss is on their sum. The shipped model has no such correction:
`benchmarks.time_models` shows whether one would help on families that it has not seen.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from benchmarks.published.rows import PublishedStep
from tpugraphs.base.arrays import pad_rows
from tpugraphs.gnn.weights import Weights, weights_of
from tpugraphs.timing.learning.task import fit_standardiser
from tpugraphs.timing.model import network
from tpugraphs.timing.model.device_model import Prediction
from tpugraphs.timing.model.features import KernelGraph, graphs_of
from tpugraphs.timing.model.workload import Workload

_ARCHITECTURE = network.Architecture(width=16, head=32)
_BATCH_NODES = 1536
_UPDATES = 600
_OPTIMISER = optax.adamw(optax.cosine_decay_schedule(1e-3, _UPDATES), weight_decay=0.3)
_LOSS_SMOOTHING = 0.1  # Errors beyond this count in proportion.


class Example(NamedTuple):
    """A step's costliest kernels, as many as fit in one batch, with their `shares` of its time."""

    graphs: list[KernelGraph]
    batch: network.KernelBatch
    shares: np.ndarray


def example_of(workload: Workload, prediction: Prediction) -> Example:
    """Returns what the network sees of a step."""
    exposed = workload.exposed(prediction.timeline)
    rows = np.argsort(-exposed)[: network.BATCH_KERNELS]
    graphs = graphs_of([workload.works[row] for row in rows], workload.program_features[rows])
    batch, count = network.batch_of(graphs, _BATCH_NODES)
    shares = pad_rows(exposed[rows[:count]] / prediction.total, network.BATCH_KERNELS)
    return Example(graphs[:count], batch, shares.astype(np.float32))


def trained(
    examples: Mapping[PublishedStep, Example], log_errors: Mapping[PublishedStep, float]
) -> Weights:
    """Returns a network's weights, trained to undo these errors. Each group is drawn as often."""
    steps = list(log_errors)
    graphs = [graph for step in steps for graph in examples[step].graphs]
    module = network.KernelNetwork(_ARCHITECTURE, nnx.Rngs(0))
    fit_standardiser(module.node_scale, [graph.nodes for graph in graphs])
    fit_standardiser(module.kernel_scale, [graph.kernel for graph in graphs])
    fixed = weights_of(module)
    weights = weights_of(module, nnx.Param)

    groups = [step.group for step in steps]
    chances = 1 / np.array([groups.count(group) for group in groups])
    moments = _OPTIMISER.init(weights)
    for index in np.random.default_rng(0).choice(len(steps), _UPDATES, p=chances / chances.sum()):
        step = steps[index]
        _, batch, shares = examples[step]
        weights, moments = _update(fixed, weights, moments, batch, shares, log_errors[step])
    return fixed | weights


def factor_on(example: Example, weights: Weights) -> float:
    """Returns the network's factor on a step's time."""
    return float(_factor(weights, example.batch, example.shares))


def _factor(weights: Weights, batch: network.KernelBatch, shares: Any) -> Array:
    return 1 + shares @ jnp.expm1(network.predict(_ARCHITECTURE, weights, batch))


@jax.jit
def _update(
    fixed: Weights,
    weights: Weights,
    moments: optax.OptState,
    batch: network.KernelBatch,
    shares: Array,
    log_error: Array,
) -> tuple[Weights, optax.OptState]:
    def loss(weights: Weights) -> Array:
        corrected_error = log_error + jnp.log(_factor(fixed | weights, batch, shares))
        return jnp.hypot(corrected_error, _LOSS_SMOOTHING)

    changes, moments = _OPTIMISER.update(jax.grad(loss)(weights), moments, weights)
    return optax.apply_updates(weights, changes), moments
