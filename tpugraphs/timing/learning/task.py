"""Time as a task for the trainer: a network for each device that has kernels enough."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from frozendict import frozendict
from jax import Array

from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.base.arrays import AnyArray
from tpugraphs.gnn import layers
from tpugraphs.gnn.optimising import Rates, rise_and_decay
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
from tpugraphs.timing.model.gpu_features import generation_of, kind_of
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
# One run trains the networks of several platforms. Only the smoothing of their loss differs.
_SETTINGS = fit_assumptions("tpu")

Models = dict[str, DeviceModel]


@dataclass(frozen=True)
class TimeObjective:
    """A weight's name begins with its device's. A batch has a part for each device."""

    architectures: frozendict[str, Architecture]
    fast: tuple[str, ...] = ()

    def trainable(self, weights: Weights) -> Weights:
        statistics = {
            f"{device}/{name}"
            for device, own in self.architectures.items()
            for name in weights_of(abstract_network(own), layers.Statistic)
        }
        return {name: x for name, x in weights.items() if name not in statistics}

    def gradients(self, weights: Weights, batch: Any, key: Array) -> tuple[Any, Weights]:
        def loss(trainable: Weights) -> tuple[Any, None]:
            losses = []
            for device, (kernels, targets, count) in batch.items():
                own = under(weights | trainable, device)
                found = predict(self.architectures[device], own, kernels)
                smoothing = fit_assumptions(device.partition("-")[0]).loss_smoothing
                errors = jnp.hypot(found - targets, smoothing)
                losses.append(errors.mean(where=jnp.arange(BATCH_KERNELS) < count))
            return sum(losses), None

        return jax.value_and_grad(loss, has_aux=True)(self.trainable(weights))


class _Examples:
    """One device's kernels, with the logarithm of the factor that the roofline misses each by."""

    def __init__(self, fit: Fit) -> None:
        roofline, measured, chosen = fit.model.roofline, fit.measured, fit.learnable
        predicted = roofline.seconds(measured.terms)
        works = [measured.works[kind] for kind in chosen]
        self.architecture = _architecture_for(measured.platform, works)
        self.graphs = graphs_among(measured, chosen, self.architecture)
        is_covered = ~is_told_by_sizes(works, self.architecture)
        self.coverage = Coverage.of(measured.points[chosen[is_covered]], fit.model.assumptions)
        self._targets = np.log((measured.seconds(predicted, roofline.dispatch) / predicted)[chosen])
        self._limits = np.cumsum(np.sqrt(measured.shares[chosen] + _SETTINGS.least_drawn_share))

    def batch(self, rng: np.random.Generator) -> tuple[KernelBatch, AnyArray, int]:
        """A kernel that takes more of its program's time is drawn more often."""
        drawn = np.searchsorted(self._limits, rng.random(BATCH_KERNELS) * self._limits[-1])
        graphs = [self.graphs[index] for index in drawn]
        kernels, count = batch_of(graphs, self.architecture.batch_nodes)
        if len(generations := self.architecture.generations) > 1:
            is_unnamed = rng.random(BATCH_KERNELS) < _SETTINGS.hidden_generation_share
            np.asarray(kernels.kernels)[is_unnamed, -len(generations) :] = 0
        return kernels, self._targets[drawn].astype(np.float32), count


def _architecture_for(platform: str, works: list[Work]) -> Architecture:
    if platform != "gpu":
        return Architecture(sees_loops=platform == "cpu")
    generations = {generation_of(work.device) for work in works}
    kinds = [
        kind
        for kind, count in Counter(map(kind_of, works)).items()
        if count >= _SETTINGS.kernels_spanning_sizes
    ]
    names: Any = {"generations": sorted(generations), "kinds": sorted(kinds)}
    return Architecture(head=192, further_layers=3, **names)


class TimeTask(Task[Models]):
    """By default, it has `steps` in proportion to the kernels. With too few, it has none."""

    def __init__(self, fits: Mapping[str, Fit], steps: int | None, seed: int) -> None:
        self._fits = fits
        self._examples = {name: _Examples(fit) for name, fit in fits.items() if len(fit.learnable)}
        most = max((len(each.graphs) for each in self._examples.values()), default=0)
        usual = int(
            np.clip(
                _SETTINGS.steps_per_kernel * most,
                _SETTINGS.fewest_training_steps,
                _SETTINGS.most_training_steps,
            )
        )
        architectures = {name: each.architecture for name, each in self._examples.items()}
        super().__init__(
            objective=TimeObjective(frozendict(architectures)),
            seed=seed,
            steps=(steps or usual) if most else 0,
            validate_every=max(_STEPS_BETWEEN_CHECKPOINTS, (steps or 0) // 10),
            checkpoint_every=_STEPS_BETWEEN_CHECKPOINTS,
        )

    def initial_weights(self) -> Weights:
        weights: Weights = {}
        for device, examples in self._examples.items():
            network = KernelNetwork(examples.architecture, nnx.Rngs(self.seed))
            _, nodes, _, kernels = zip(*examples.graphs, strict=True)
            for scale, parts in (network.node_scale, nodes), (network.kernel_scale, kernels):
                values = np.vstack(parts, dtype=np.float32)
                scale.fit(
                    values.mean(axis=0),
                    np.maximum(values.std(axis=0), _SETTINGS.least_feature_deviation),
                )
            weights |= {f"{device}/{name}": x for name, x in weights_of(network).items()}
        return weights

    def inputs(self, step: int) -> Any:
        rng = np.random.default_rng([self.seed, step])
        return {device: examples.batch(rng) for device, examples in self._examples.items()}

    def rates(self, step: int) -> Rates:
        share = rise_and_decay(step, max(self.steps, 1), self.steps // _SETTINGS.warm_up_parts)
        # A longer run shrinks its weights by no more in all.
        decay = _SETTINGS.weight_decay * min(1, _SETTINGS.most_training_steps / max(self.steps, 1))
        return Rates(_SETTINGS.learning_rate * share, decay, clip_norm=1)

    def validate(self, snapshot: Snapshot) -> Validation:
        """Only for the log. The left-out programs set the interval, so they must choose nothing."""
        errors = []
        for device, network in self._networks(snapshot).items():
            fit = self._fits[device]
            errors += log_errors(replace(fit.model, network=network), fit.left_out)
        shares = np.abs(np.expm1(errors))
        return Validation(0, {"valid_median_error": float(np.median(shares))} if errors else {})

    def model(self, snapshot: Snapshot) -> Models:
        networks = self._networks(snapshot)
        return {device: finished(fit, networks.get(device)) for device, fit in self._fits.items()}

    def _networks(self, snapshot: Snapshot) -> dict[str, TrainedNetwork]:
        weights = jax.device_get(snapshot.weights)
        return {
            device: TrainedNetwork(examples.architecture, under(weights, device), examples.coverage)
            for device, examples in self._examples.items()
        }
