"""Defines the task by which the trainer teaches networks to correct the roofline.

Each device that has enough measured kernels gets a network of its own, and one run trains them all
side by side. Their weights share one dictionary, in which each name begins with the device's, as in
"tpu-v5e/last.kernel". Several GPUs that share a network count as the one device "gpu".
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from frozendict import frozendict
from jax import Array

from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.base.arrays import AnyArray
from tpugraphs.gnn import layers
from tpugraphs.gnn.optimising import Rates, warmup_cosine
from tpugraphs.gnn.task import Snapshot, Task, Validation
from tpugraphs.gnn.weights import Weights, under, weights_of
from tpugraphs.timing.costs.work import Work
from tpugraphs.timing.learning.fitting import Fit, finished, log_errors
from tpugraphs.timing.model.device_model import (
    DeviceModel,
    TrainedNetwork,
    graphs_among,
    is_told_by_sizes,
)
from tpugraphs.timing.model.gpu_features import category_of, generation_of
from tpugraphs.timing.model.neighbours import Coverage
from tpugraphs.timing.model.network import (
    BATCH_KERNELS,
    Architecture,
    KernelBatch,
    KernelNetwork,
    abstract_network,
    batch_of,
    predict,
)

_STEPS_BETWEEN_CHECKPOINTS = 500
_VALIDATIONS_IN_A_LONG_RUN = 10  # Validation only feeds the log, so a long run needs no more.

# One run trains the networks of several platforms. Of the settings that this module reads, only
# `loss_smoothing` differs between platforms, so any platform's table serves for the rest.
_SETTINGS = fit_assumptions("tpu")

Models = dict[str, DeviceModel]  # The key is the name of a device or of a platform.


class DeviceBatch(NamedTuple):
    """One device's part of a training step's input.

    Attributes:
        graphs: the graphs of the kernels that were drawn.
        targets: `[BATCH_KERNELS]`, the logarithm of each kernel's measured time over the
            roofline's.
        kernel_count: how many of the kernels fitted in the batch. The other rows are padding.
    """

    graphs: KernelBatch
    targets: AnyArray
    kernel_count: int


@dataclass(frozen=True)
class TimeObjective:
    """The sum of the losses of all devices' networks.

    Attributes:
        architectures: the architecture of each device's network.
        fast: the weights that have a higher learning rate, of which these networks have none.
    """

    architectures: frozendict[str, Architecture]
    fast: tuple[str, ...] = ()

    def trainable(self, weights: Weights) -> Weights:
        """Returns all weights but the statistics that standardise the features."""
        statistics = set()
        for device, architecture in self.architectures.items():
            for name in weights_of(abstract_network(architecture), layers.Statistic):
                statistics.add(f"{device}/{name}")
        return {name: array for name, array in weights.items() if name not in statistics}

    def departures(self, weights: Weights) -> Weights:
        """Returns none, since these networks have no prior but their weight decay."""
        return {}

    def gradients(
        self, weights: Weights, batch: Mapping[str, DeviceBatch], key: Array
    ) -> tuple[tuple[Array, None], Weights]:
        """Returns `((loss, None), gradients)`. Nothing is random, so `key` is not used."""

        def total_loss(trainable: Weights) -> tuple[Array | int, None]:
            all_weights = weights | trainable
            losses = [
                self._device_loss(device, under(all_weights, device), device_batch)
                for device, device_batch in batch.items()
            ]
            return sum(losses), None

        return jax.value_and_grad(total_loss, has_aux=True)(self.trainable(weights))

    def _device_loss(self, device: str, weights: Weights, batch: DeviceBatch) -> Array:
        """Returns the mean pseudo-Huber loss of the logarithms, in Charbonnier's form."""
        log_factors = predict(self.architectures[device], weights, batch.graphs)
        platform = device.partition("-")[0]
        losses = jnp.hypot(log_factors - batch.targets, fit_assumptions(platform).loss_smoothing)
        return losses.mean(where=jnp.arange(BATCH_KERNELS) < batch.kernel_count)


class _Examples:
    """The distinct kernels that one device's network learns from, each with its target.

    Attributes:
        architecture: that of the network which suits these kernels.
        graphs: the graph of each kernel.
        coverage: the region in which the trained network will be trusted.
    """

    def __init__(self, fit: Fit) -> None:
        roofline = fit.model.roofline
        measured = fit.measured
        learnable = fit.learnable  # These are indices into the arrays of `measured`.
        works = [measured.works[index] for index in learnable]
        self.architecture = _architecture_for(measured.platform, works)
        self.graphs = graphs_among(measured, learnable, self.architecture)

        needs_coverage = ~is_told_by_sizes(works, self.architecture)
        covered_points = measured.points[learnable[needs_coverage]]
        self.coverage = Coverage.of(covered_points, fit.model.assumptions)

        roofline_seconds = roofline.seconds(measured.terms)
        measured_seconds = measured.seconds(roofline_seconds, roofline.dispatch)
        self._targets = np.log((measured_seconds / roofline_seconds)[learnable])

        # A kernel that takes more of its program's time is drawn more often.
        draw_weights = np.sqrt(measured.shares[learnable] + _SETTINGS.least_drawn_share)
        self._cumulative_weights = np.cumsum(draw_weights)

    def draw_batch(self, rng: np.random.Generator) -> DeviceBatch:
        """Draws kernels with replacement, by inverse transform sampling."""
        total_weight = self._cumulative_weights[-1]
        drawn = np.searchsorted(self._cumulative_weights, rng.random(BATCH_KERNELS) * total_weight)
        graphs = [self.graphs[index] for index in drawn]
        batch, kernel_count = batch_of(graphs, self.architecture.batch_nodes)

        # Some kernels hide their card's generation, so that the network also learns to predict for
        # a generation that it does not know. The code of the generation is the last of the columns.
        generation_count = len(self.architecture.generations)
        if generation_count > 1:
            hides_generation = rng.random(BATCH_KERNELS) < _SETTINGS.hidden_generation_share
            kernel_features = np.asarray(batch.kernels)  # This is the batch's array, not a copy.
            kernel_features[hides_generation, -generation_count:] = 0
        return DeviceBatch(batch, self._targets[drawn].astype(np.float32), kernel_count)


class TimeTask(Task[Models]):
    """Trains a network for each device that has enough kernels, and finishes every device's model.

    If no device has enough, the task has no steps.

    Args:
        fits: by device, its measurements and its model with the roofline fitted.
        steps: the length of the run. By default it is in proportion to the number of kernels.
        seed: fixes the initial weights and the batches.
    """

    def __init__(self, fits: Mapping[str, Fit], steps: int | None, seed: int) -> None:
        self._fits = fits
        self._examples = {
            device: _Examples(fit) for device, fit in fits.items() if len(fit.learnable)
        }
        architectures = {
            device: examples.architecture for device, examples in self._examples.items()
        }
        long_run_interval = (steps or 0) // _VALIDATIONS_IN_A_LONG_RUN
        super().__init__(
            objective=TimeObjective(frozendict(architectures)),
            seed=seed,
            steps=self._run_length(steps),
            validate_every=max(_STEPS_BETWEEN_CHECKPOINTS, long_run_interval),
            checkpoint_every=_STEPS_BETWEEN_CHECKPOINTS,
        )

    def initial_weights(self) -> Weights:
        """Returns random weights, and the statistics of each device's features."""
        weights: Weights = {}
        for device, examples in self._examples.items():
            network = KernelNetwork(examples.architecture, nnx.Rngs(self.seed))
            fit_standardiser(network.node_scale, [graph.nodes for graph in examples.graphs])
            fit_standardiser(network.kernel_scale, [graph.kernel for graph in examples.graphs])
            for name, array in weights_of(network).items():
                weights[f"{device}/{name}"] = array
        return weights

    def inputs(self, step: int) -> dict[str, DeviceBatch]:
        """Draws a batch for each device."""
        rng = np.random.default_rng([self.seed, step])
        return {device: examples.draw_batch(rng) for device, examples in self._examples.items()}

    def rates(self, step: int) -> Rates:
        """Returns AdamW's rates. The learning rate has a linear warmup and a cosine decay."""
        steps = max(self.steps, 1)
        warmup_steps = self.steps // _SETTINGS.warm_up_parts
        learning_rate = _SETTINGS.learning_rate * warmup_cosine(step, steps, warmup_steps)
        # A run that exceeds the longest default decays less in each step, and as much in all.
        weight_decay = _SETTINGS.weight_decay * min(1, _SETTINGS.most_training_steps / steps)
        return Rates(learning_rate, weight_decay, clip_norm=_SETTINGS.gradient_clip_norm)

    def validate(self, snapshot: Snapshot) -> Validation:
        """Reports the median error on the left-out programs, for the log alone.

        Those programs later set the interval, so they must play no part in choosing the weights.
        The error that the trainer compares is therefore always 0, and it keeps the last weights.
        """
        errors = []
        for device, network in self._networks(snapshot).items():
            fit = self._fits[device]
            errors += log_errors(replace(fit.model, network=network), fit.left_out)
        if not errors:
            return Validation(0, {})
        relative_errors = np.abs(np.expm1(errors))
        return Validation(0, {"valid_median_error": float(np.median(relative_errors))})

    def model(self, snapshot: Snapshot) -> Models:
        """Returns the finished model of every device, also of those that got no network."""
        networks = self._networks(snapshot)
        return {device: finished(fit, networks.get(device)) for device, fit in self._fits.items()}

    def _run_length(self, requested_steps: int | None) -> int:
        """Returns the number of steps. By default, the device with the most kernels decides it."""
        if not self._examples:
            return 0
        if requested_steps:
            return requested_steps
        most_kernels = max(len(examples.graphs) for examples in self._examples.values())
        steps = _SETTINGS.steps_per_kernel * most_kernels
        return int(np.clip(steps, _SETTINGS.fewest_training_steps, _SETTINGS.most_training_steps))

    def _networks(self, snapshot: Snapshot) -> dict[str, TrainedNetwork]:
        """Returns each device's network, with its part of the weights copied to the host."""
        weights = jax.device_get(snapshot.weights)
        return {
            device: TrainedNetwork(examples.architecture, under(weights, device), examples.coverage)
            for device, examples in self._examples.items()
        }


def _architecture_for(platform: str, works: Sequence[Work]) -> Architecture:
    """Returns the architecture of a network that is to learn from these kernels."""
    if platform != "gpu":
        return Architecture(sees_loops=platform == "cpu")
    generations = {generation_of(work.device) for work in works}
    category_counts = Counter(category_of(work) for work in works)
    spanned_categories = [
        category
        for category, count in category_counts.items()
        if count >= _SETTINGS.kernels_spanning_sizes
    ]
    return Architecture(
        head=_SETTINGS.gpu_head_width,
        further_layers=_SETTINGS.gpu_further_layers,
        generations=tuple(sorted(generations)),
        kinds=tuple(sorted(spanned_categories)),
    )


def fit_standardiser(standardiser: layers.Standardiser, features: Sequence[np.ndarray]) -> None:
    """Sets a standardiser's mean and standard deviation from all the rows of these arrays."""
    rows = np.vstack(features, dtype=np.float32)
    deviation = np.maximum(rows.std(axis=0), _SETTINGS.least_feature_deviation)
    standardiser.fit(rows.mean(axis=0), deviation)
