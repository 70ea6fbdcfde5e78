"""One training step: scoring its lists, the loss, the update, and the history table around them."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from tpugraphs import losses
from tpugraphs.data.arrays import AnyArray
from tpugraphs.errors import InputError
from tpugraphs.layers import Dropout, Overall, gather, sum_into
from tpugraphs.models.gnn import without_free_cost
from tpugraphs.models.network import PureNetwork, Weights
from tpugraphs.models.scoring import Scoring
from tpugraphs.models.spec import ModelSpec
from tpugraphs.parts import Part
from tpugraphs.segment.history import HistoryTable
from tpugraphs.sharing.batch import Sizes, bucket_sizes, sizes_of
from tpugraphs.sharing.states import Chunker
from tpugraphs.training.devices import SAME, SPLIT, Devices, largest, own_copy, own_rows
from tpugraphs.training.optimising import adamw, rise_and_decay
from tpugraphs.training.recipe import Recipe, TrainingSettings
from tpugraphs.training.records import RecordCache
from tpugraphs.training.sampling import Lists, Sample, Sampler, build_lists, pad_lists

_RATES_AT_ONCE = 1024


class Scored(NamedTuple):
    scores: Array  # [lists, members, configs]. Each member of an ensemble ranks by itself.
    fresh: Array  # [lists, fresh segments, configs, outputs]


@dataclass(frozen=True)
class Objective:
    """What is compiled into a step. Runs that share it share their compiled code."""

    network: PureNetwork
    loss: Part
    mse_weight: float
    dropout: float
    free_cost: bool = True

    def score(self, weights: Weights, lists: Lists, key: Array) -> Scored:
        network, stale = self.network, jnp.asarray(lists.stale)
        dropout = Dropout(self.dropout, key, jnp.asarray(lists.node_ids)) if self.dropout else None
        values = network.apply(weights, lists.batch, dropout=dropout).values
        if network.is_centred:
            # Node by node: in float32, the sum would bury the differences between configs.
            last = lists.batch.layers[-1]
            means = sum_into(values * last.shares[:, None], last.nodes, len(lists.slots))
            values -= gather(means, last.nodes)
            stale -= stale.mean(axis=1, keepdims=True, where=lists.where[..., None])
        fresh = sum_into(gather(values, lists.last_states), lists.slots, lists.fresh_weights.size)
        fresh = fresh.reshape(*lists.fresh_weights.shape, *fresh.shape[1:])
        sums = (fresh * lists.fresh_weights[..., None, None]).sum(axis=1) + stale
        return Scored(network.scores(weights, sums).swapaxes(0, 1), fresh)

    def compare(self, scores: Array, lists: Lists) -> Array:
        """The loss. It reads only the labels of `lists`, so they may be those of all devices."""
        targets, where = (jnp.repeat(x, scores.shape[1], 0) for x in (lists.targets, lists.where))
        scores = scores.reshape(targets.shape)
        if jnp.shape(loss := self.loss.code(scores, targets, where=where)) != ():
            raise InputError(f"the loss {self.loss} must return a scalar, not {jnp.shape(loss)}.")
        if self.mse_weight and self.loss.code is not losses.mse:
            loss += self.mse_weight * losses.mse(scores, targets, where)
        return loss


class StepResult(NamedTuple):
    """The loss, the gradient norm and the scores are those of the weights before the step."""

    weights: Weights
    moments: Any
    loss: Array
    gradient_norm: Array
    scored: Scored


class _Rates(NamedTuple):
    """Arguments, not constants, so that runs which differ only in these share compiled code."""

    learning_rate: float
    weight_decay: float
    clip_norm: float
    head_only: bool


class Optimiser:
    """AdamW with clipping, under a linear warm-up and a cosine decay."""

    def __init__(self, network: PureNetwork, recipe: Recipe, mesh: Mesh, seed: int) -> None:
        settings = recipe.training
        self._objective = Objective(
            network, settings.loss, settings.mse_weight, settings.dropout, settings.free_cost
        )
        self._recipe = recipe
        self._mesh = mesh
        self._seed = seed

    def learning_rate(self, step: int) -> float:
        """Tuning the head has a rise and decay of its own."""
        settings, steps = self._recipe.training, self._recipe.encoder_steps
        if step >= steps:
            step, steps = step - steps, max(settings.steps - steps, 1)
        block, place = divmod(step, _RATES_AT_ONCE)
        return _learning_rates(settings, steps, block)[place]

    def start(self, weights: Weights) -> Any:
        return _start(self._objective.network, weights)

    def step(self, weights: Weights, moments: Any, lists: Lists, step: int) -> StepResult:
        settings = self._recipe.training
        rates = _Rates(
            self.learning_rate(step),
            settings.weight_decay,
            settings.clip_norm,
            self._recipe.tunes_head(step),
        )
        return _step(self._objective, self._mesh, weights, moments, lists, rates, self._seed, step)


@lru_cache(maxsize=2)
def _learning_rates(settings: TrainingSettings, steps: int, block: int) -> list[float]:
    """Many at a time, since each call of a schedule is a trip to the device."""
    schedule = rise_and_decay(
        settings.learning_rate, steps, int(settings.warmup * steps), cosine=settings.cosine
    )
    return jax.jit(schedule)(block * _RATES_AT_ONCE + np.arange(_RATES_AT_ONCE)).tolist()


def loss_and_gradients(
    objective: Objective, mesh: Mesh, weights: Weights, lists: Lists, key: Array
) -> tuple[tuple[Array, Scored], Weights]:
    """Each device scores its own lists. The loss is over all of them, however they are split."""
    score = jax.shard_map(objective.score, mesh=mesh, in_specs=(SAME, SPLIT, SAME), out_specs=SPLIT)

    def loss(trainable: Weights) -> tuple[Array, Scored]:
        scored = score(weights | trainable, lists, key)
        return objective.compare(scored.scores, lists), scored

    return jax.value_and_grad(loss, has_aux=True)(objective.network.trainable(weights))


@partial(jax.jit, static_argnums=0)
def _start(network: PureNetwork, weights: Weights) -> Any:
    return adamw(0, 0, 0, network.shapes(Overall)).init(network.trainable(weights))


@partial(jax.jit, static_argnums=(0, 1))
def _step(
    objective: Objective,
    mesh: Mesh,
    weights: Weights,
    moments: Any,
    lists: Lists,
    rates: _Rates,
    seed: int,
    step: int,
) -> StepResult:
    key = jax.random.fold_in(jax.random.key(seed), step)
    (loss, scored), gradients = loss_and_gradients(objective, mesh, weights, lists, key)
    if not objective.free_cost:
        gradients = without_free_cost(gradients)
    trainable = objective.network.trainable(weights)
    fast = objective.network.shapes(Overall)
    transformation = adamw(rates.learning_rate, rates.weight_decay, rates.clip_norm, fast)
    updates, moments = transformation.update(gradients, moments, trainable)
    # Without a gradient, momentum and decay would still move the encoder away from the table.
    updates = {
        name: jnp.where(rates.head_only & ~gradients[name].any(), 0, update)
        for name, update in updates.items()
    }
    updated = weights | optax.apply_updates(trainable, updates)
    return StepResult(updated, moments, loss, optax.tree.norm(gradients), scored)


class DeviceInput(NamedTuple):
    samples: list[Sample]
    lists: Lists


class Trainer:
    """Holds this process's history table.

    Attributes:
        counts: since it was last cleared, the stale segments that were `hits` in the table and
            their total `age` in steps, those that were `misses`, and the `refill_seconds` on them.
    """

    def __init__(self, spec: ModelSpec, records: RecordCache, recipe: Recipe, seed: int) -> None:
        self._recipe = recipe
        self._sampler = Sampler(records, recipe, spec.segmentation, seed)
        self.devices = Devices.all()
        self.optimiser = Optimiser(spec.network, recipe, self.devices.mesh, seed)
        self.table = HistoryTable(recipe.segments.table_mib * 2**20)
        self.counts: dict[str, float] = defaultdict(float)

    def inputs(self, step: int) -> list[DeviceInput]:
        """All that needs no weights, and so can be built ahead in another thread."""
        inputs = []
        for streams in self.devices.own_streams(self._recipe.training.graphs_per_step):
            samples = [self._sampler.sample(stream, step) for stream in streams]
            inputs.append(DeviceInput(samples, build_lists(samples, self._recipe)))
        return inputs

    def step(
        self, weights: Weights, moments: Any, inputs: list[DeviceInput], step: int
    ) -> StepResult:
        """Takes and returns replicated weights and moments."""
        if step == self._recipe.encoder_steps and self._recipe.tunes_head(step):
            self.table.clear()  # The head is tuned on what the final encoder gives.
        result = self.optimiser.step(weights, moments, self.lists(weights, inputs, step), step)
        samples = [sample for device in inputs for sample in device.samples]
        lengths = np.concatenate([device.lists.where.sum(axis=1) for device in inputs])
        for sample, length, fresh in zip(
            samples, lengths, own_rows(result.scored.fresh), strict=True
        ):
            if not sample.draw.lasts:
                self.table.release(sample.key)
            elif length == len(sample.pool.configs):  # A shortened list had another context.
                for segment, values in zip(sample.draw.fresh, fresh, strict=False):
                    self.table.write(sample.key, segment, values[:length], step)
        return result

    def lists(self, weights: Weights, inputs: list[DeviceInput], step: int) -> Lists:
        """The step's lists over all devices, with its stale segments filled in."""
        for samples, lists in inputs:
            for sample, stale in zip(samples, lists.stale, strict=True):
                if sample.draw.stale:
                    stale[: len(sample.pool.configs)] = self._stale(sample, weights, step)
        sizes = _common_sizes([sizes_of(device.lists.batch) for device in inputs])
        return self.devices.spread([pad_lists(device.lists, sizes) for device in inputs])

    def _stale(self, sample: Sample, weights: Weights, step: int) -> AnyArray:
        """A segment that the table lacks is encoded now, so nothing unfilled is ever read."""
        network, configs = self._recipe.network, sample.pool.configs
        scoring = Scoring(
            network, own_copy(weights), (), self._recipe.inputs.feature_version, Chunker()
        )
        total = np.zeros((len(configs), network.outputs))
        for index in sample.draw.stale:
            if entry := self.table.read(sample.key, index):
                total += entry.values
                self.counts["hits"] += 1
                self.counts["age"] += step - entry.step
                continue
            started, segment = time.perf_counter(), sample.segments[index]
            sums, _ = scoring.sums(segment, configs, sample.signs)
            total += sums - sums.mean(axis=0)
            if sample.draw.lasts:
                self.table.write(sample.key, index, sums, step)
            self.counts["misses"] += 1
            self.counts["refill_seconds"] += time.perf_counter() - started
        return total


def _common_sizes(needed: Sequence[Sizes]) -> Sizes:
    """What holds every device's batch, in every process."""
    own = np.max([[sizes.nodes, *sizes.states, *sizes.messages] for sizes in needed], axis=0)
    nodes, *rest = largest(own).tolist()
    layers = len(needed[0].states)
    return bucket_sizes(Sizes(nodes, tuple(rest[:layers]), tuple(rest[layers:])))
