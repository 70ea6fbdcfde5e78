"""Defines ranking as a task for the trainer, with the history table of Graph Segment Training."""

import math
import time
from collections.abc import Iterable, Sequence
from functools import cache, partial
from importlib.metadata import version
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from tpugraphs import metrics
from tpugraphs.base.arrays import AnyArray
from tpugraphs.gnn import hosts
from tpugraphs.gnn.optimising import Rates, StepResult, warmup_cosine
from tpugraphs.gnn.task import Snapshot, Task, Validation
from tpugraphs.gnn.weights import Weights, default_jax_settings
from tpugraphs.ranking.features.nodes import value_moments, value_statistics
from tpugraphs.ranking.models.model import CostModel
from tpugraphs.ranking.models.scoring import Scoring
from tpugraphs.ranking.models.spec import ModelSpec
from tpugraphs.ranking.sharing.batch import Sizes, sizes_of
from tpugraphs.ranking.sharing.segments import cut
from tpugraphs.ranking.training.memory import with_memory_settled
from tpugraphs.ranking.training.objective import RankingObjective
from tpugraphs.ranking.training.recipe import Recipe
from tpugraphs.ranking.training.records import RecordCache, RecordSummary, with_failures_last
from tpugraphs.ranking.training.sampling import (
    Lists,
    Sample,
    Sampler,
    build_lists,
    pad_lists,
    segmentation_for,
    step_bytes,
)
from tpugraphs.ranking.training.shapes import Shapes, envelope, flattened, unflattened
from tpugraphs.segment.history import HistoryTable

_MOST_GRAPHS_FOR_STATISTICS = 500  # Each of these is read once more before the first step.
# This was chosen on the sample's five programs, which must not move the terms, and on generated
# runtimes with three times as many decisions, which must.
_PRIOR_STEEPNESS = 6
# However much data there is, this decay keeps a weight that no label bears on from drifting away.
_LEAST_PRIOR_DECAY = 0.02
_MOST_GRAPHS_WITHOUT_A_PLAN = 8  # So few graphs fall into few of the usual buckets.
# Shapes are planned from the first steps: enough to see each graph, within these limits.
_FEWEST_PLANNED_STEPS = 32
_MOST_PLANNED_LISTS = 600


class DeviceInput(NamedTuple):
    """One device's lists in a step, both as they were drawn and as arrays."""

    samples: list[Sample]
    lists: Lists


class StepInputs(NamedTuple):
    """A step's lists, ready to run but for their stale segments.

    Attributes:
        by_device: the lists of each of this process's devices, unpadded and on the host.
        shape: the sizes that each device's batch is padded to.
        lists: the padded lists, on the devices.
    """

    by_device: list[DeviceInput]
    shape: Sizes
    lists: Lists


class RankingTask(Task[CostModel]):
    """The task of learning to rank the configs of some records.

    In `counts` it tallies, for the log, the stale segments that the table held (`hits`) and their
    total `age` in steps, those that it lacked (`misses`), and the `refill_seconds` spent on these.

    Args:
        records: the training records, from `check_records`.
        held_out: the validation records, from `check_records`.
        recipe: a recipe that has been `settled` for these records.
        seed: fixes the initial weights, the sampling and the dropout.
        init: a model whose weights to start from.

    Attributes:
        table: this process's history table.
    """

    def __init__(
        self,
        records: Sequence[RecordSummary],
        held_out: Sequence[RecordSummary],
        recipe: Recipe,
        seed: int,
        init: CostModel | None = None,
    ) -> None:
        recipe = with_memory_settled(recipe)
        training = recipe.training
        objective = RankingObjective(
            recipe.network, training.loss, training.mse_weight, training.dropout, training.free_cost
        )
        super().__init__(
            objective=objective,
            seed=seed,
            steps=training.steps,
            validate_every=recipe.validation.every,
            checkpoint_every=training.checkpoint_every,
            is_shared=True,
            validates_start=bool(held_out),
        )
        readers = [record.read for record in records]
        if training.failures:
            readers = [partial(with_failures_last, read) for read in readers]
        cache_bytes = float(training.records_mib) * 2**20
        self._records = RecordCache(readers, cache_bytes)
        self._held_out = RecordCache([record.read for record in held_out], cache_bytes)
        self._recipe = recipe
        self._init = init
        self._spec = _model_spec(records, recipe, seed, init)
        self._sampler = Sampler(self._records, recipe, self._spec.segmentation, seed)
        self.table = HistoryTable(recipe.segments.table_mib * 2**20)
        self._shapes = self._plan_shapes()

    def initial_weights(self) -> Weights:
        """Returns the weights of `init`, or else random ones with the graphs' feature statistics.

        The statistics come from evenly spaced graphs, of which each process reads its share.
        """
        if self._init:
            return self._init.weights
        spec = self._spec
        stride = math.ceil(len(self._records) / _MOST_GRAPHS_FOR_STATISTICS)
        picked = range(0, len(self._records), stride)
        local_moments = []
        for position in hosts.local_share(len(picked)):
            graph = self._records[picked[position]].record.graph
            features = cut(graph, spec.inputs, spec.segmentation).whole.features
            local_moments.append(value_moments(features).tolist())
        mean, deviation = value_statistics(np.array(hosts.gather(local_moments)))
        return spec.network.initial_weights(self.seed, mean, deviation)

    def rates(self, step: int) -> Rates:
        """Returns the optimiser's hyperparameters for a step.

        Tuning the head is a second phase, with its own warmup and decay and a frozen encoder.
        """
        training = self._recipe.training
        encoder_steps = self._recipe.encoder_steps
        if step < encoder_steps:
            step_in_phase = step
            phase_steps = encoder_steps
        else:
            step_in_phase = step - encoder_steps
            phase_steps = max(training.steps - encoder_steps, 1)
        warmup_steps = int(training.warmup * phase_steps)
        share = warmup_cosine(step_in_phase, phase_steps, warmup_steps, cosine=training.cosine)
        return Rates(
            learning_rate=training.learning_rate * share,
            weight_decay=training.weight_decay,
            clip_norm=training.clip_norm,
            holds_unused=self._recipe.tunes_head(step),
            prior_decay=prior_decay(training.prior, self._spec.provenance["decisions"]),
        )

    def validate(self, snapshot: Snapshot) -> Validation:
        """Returns the mean tau and top-5 slowdown over the held-out graphs.

        There are no figures if there is no such graph, or if any score is not finite.
        """
        results = hosts.gather(self._local_validation_results(self.model(snapshot)))
        if not results or len(results) < len(self._held_out):
            return Validation(math.inf, {})
        # A small sample of a graph's configs can have one runtime only, and so no tau.
        taus = [tau for tau, _ in results if not math.isnan(tau)]
        mean_tau = float(np.mean(taus)) if taus else 0.0
        mean_slowdown = float(np.mean([slowdown for _, slowdown in results]))
        error = -mean_tau if self._recipe.validation.metric == "kendall_tau" else mean_slowdown
        figures = {"valid_kendall_tau": mean_tau, "valid_top5_slowdown": mean_slowdown}
        return Validation(error, figures)

    def _local_validation_results(self, model: CostModel) -> list[tuple[float, float]]:
        """Returns the tau and the slowdown of each of this process's graphs with finite scores."""
        results = []
        for index in hosts.local_share(len(self._held_out)):
            rng = np.random.default_rng(index)  # Every validation scores the same configs.
            sample = self._held_out[index].sample(self._recipe.validation.configs_per_graph, rng)
            scores = model.predict(sample.graph, sample.configs)
            if np.isfinite(scores).all():
                tau = metrics.kendall_tau(scores, sample.targets)
                slowdown = metrics.slowdown(scores, sample.targets, 5)
                results.append((tau, slowdown))
        return results

    def model(self, snapshot: Snapshot) -> CostModel:
        """Returns the model that has these weights, with their step in its provenance."""
        provenance = self._spec.provenance | {"step": snapshot.step}
        spec = self._spec.model_copy(update={"provenance": provenance})
        return CostModel(spec, hosts.local_copy(snapshot.weights))

    def state(self) -> dict[str, AnyArray]:
        """Returns the history table, for a checkpoint."""
        return self.table.arrays()

    def restore(self, state: dict[str, AnyArray]) -> None:
        """Puts back the history table of a checkpoint."""
        self.table.restore(state)

    def inputs(self, step: int) -> StepInputs:
        """Draws, builds, pads and transfers the step's lists. Other threads call it in advance."""
        return self.placed(self.draw(step))

    def draw(self, step: int) -> list[DeviceInput]:
        """Draws and builds the step's lists for each of this process's devices."""
        by_device = []
        for streams in hosts.local_streams(self._recipe.training.graphs_per_step):
            samples = [self._sampler.sample(stream, step) for stream in streams]
            by_device.append(DeviceInput(samples, build_lists(samples, self._recipe)))
        return by_device

    @default_jax_settings()
    def placed(self, by_device: list[DeviceInput], needed: Sizes | None = None) -> StepInputs:
        """Pads the lists to a shape that holds the `needed` sizes, and puts them on the devices."""
        shape = self._shapes.holding(needed or _needed_sizes(by_device))
        padded = [pad_lists(device.lists, shape) for device in by_device]
        return StepInputs(by_device, shape, hosts.sharded(padded))

    def step(
        self, weights: Weights, moments: optax.OptState, inputs: StepInputs, step: int
    ) -> StepResult:
        """Updates the weights and the history table. Weights and moments are replicated."""
        if step == self._recipe.encoder_steps and self._recipe.tunes_head(step):
            self.table.clear()  # The head is tuned on what the final encoder gives.
        result = super().step(weights, moments, self.lists(weights, inputs, step), step)
        self._update_table(inputs.by_device, result.outputs.fresh, step)
        return result

    def _update_table(self, by_device: list[DeviceInput], fresh: Array, step: int) -> None:
        """Stores the `[lists, fresh segments, configs, outputs]` sums, and frees ended pools."""
        samples = [sample for device in by_device for sample in device.samples]
        lengths = np.concatenate([device.lists.where.sum(axis=1) for device in by_device])
        # Fetching the sums waits for the step, so it is done only if one of them is stored.
        local_sums = cache(lambda: hosts.local_rows(fresh))
        for row, (sample, length) in enumerate(zip(samples, lengths, strict=True)):
            if not sample.draw.lasts:
                self.table.release(sample.key)
            # A list that was shortened to fit had another context, so its sums are not stored.
            elif length == len(sample.pool.configs):
                for segment, sums in zip(sample.draw.fresh, local_sums()[row], strict=False):
                    self.table.write(sample.key, segment, sums[:length], step)

    def lists(self, weights: Weights, inputs: StepInputs, step: int) -> Lists:
        """Returns the step's padded lists over all devices, with their stale segments filled in."""
        if jax.process_count() > 1:
            # Only the main threads may talk to each other, so only now can they agree on a shape.
            needed = unflattened(hosts.largest(flattened(_needed_sizes(inputs.by_device))).tolist())
            if self._shapes.holding(needed) != inputs.shape:
                inputs = self.placed(inputs.by_device, needed)

        has_stale_segments = False
        for samples, lists in inputs.by_device:
            for sample, stale in zip(samples, lists.stale, strict=True):
                if sample.draw.stale:
                    stale[: len(sample.pool.configs)] = self._stale_sum(sample, weights, step)
                    has_stale_segments = True
        if not has_stale_segments:
            return inputs.lists
        stale = hosts.sharded([device.lists.stale for device in inputs.by_device])
        return inputs.lists._replace(stale=stale)

    def _plan_shapes(self) -> Shapes:
        """Returns shapes that suit the batches of the run's first steps, in every process."""
        training = self._recipe.training
        steps = 0
        if len(self._records) > _MOST_GRAPHS_WITHOUT_A_PLAN:
            lists = min(len(self._records), _MOST_PLANNED_LISTS)
            steps = max(math.ceil(lists / training.graphs_per_step), _FEWEST_PLANNED_STEPS)
        samples = []
        for step in range(min(steps, training.steps + 1)):
            needed = flattened(_needed_sizes(self.draw(step)))
            samples.append(unflattened(hosts.largest(needed).tolist()))
        cost = partial(step_bytes, self._recipe.network, configs=training.configs_per_graph)
        return Shapes(samples, cost)

    def _stale_sum(self, sample: Sample, weights: Weights, step: int) -> AnyArray:
        """Returns `[configs, outputs]`, the sum of a list's stale segments.

        A segment that the table lacks is encoded on the spot, so nothing unfilled is ever read.
        """
        network = self._recipe.network
        configs = sample.pool.configs
        feature_version = self._recipe.inputs.feature_version
        scoring = Scoring(network, hosts.local_copy(weights), (), feature_version)
        total = np.zeros((len(configs), network.outputs))
        for index in sample.draw.stale:
            entry = self.table.read(sample.key, index)
            if entry:
                total += entry.values
                self.counts["hits"] += 1
                self.counts["age"] += step - entry.step
                continue
            started = time.perf_counter()
            sums, _ = scoring.sums(sample.segments[index], configs, sample.signs)
            total += sums - sums.mean(axis=0)  # The table's entries are centred in the same way.
            if sample.draw.lasts:
                self.table.write(sample.key, index, sums, step)
            self.counts["misses"] += 1
            self.counts["refill_seconds"] += time.perf_counter() - started
        return total


def prior_decay(prior: float, decisions: int) -> float:
    """Returns one over the furthest that so much data may move the logarithm of a term's weight.

    That distance is 1 when the decisions equal `training.prior`. It grows steeply with them, so
    that a handful of programs hardly moves the terms, and twice as much data is not held back.
    """
    return max((prior / decisions) ** _PRIOR_STEEPNESS, _LEAST_PRIOR_DECAY) if prior else 0.0


def _model_spec(
    records: Sequence[RecordSummary], recipe: Recipe, seed: int, init: CostModel | None
) -> ModelSpec:
    """Describes the model that the run makes. Its provenance includes the data of `init`."""
    earlier_provenance = init.spec.provenance if init else {}
    earlier_segmentation = init.spec.segmentation if init else None

    def with_earlier(key: str, values: Iterable[str]) -> list[str]:
        return sorted({*earlier_provenance.get(key, []), *values})

    # A graph that the earlier model has learned from brings no new decisions.
    earlier_graphs = set(earlier_provenance.get("graphs", []))
    decisions = sum(x.decisions for x in records if x.graph_checksum not in earlier_graphs)
    provenance = {
        "tpugraphs": version("tpugraphs"),
        "seed": seed,
        "decisions": max(1, earlier_provenance.get("decisions", 0) + decisions),
        "training": recipe.training.model_dump(),
        "segments": recipe.segments.model_dump(),
        "trained_on": with_earlier("trained_on", (record.id for record in records)),
        "measured_by": with_earlier("measured_by", (record.measured_by for record in records)),
        "graphs": with_earlier("graphs", (record.graph_checksum for record in records)),
    }
    return ModelSpec(
        kind=recipe.kind,
        inputs=recipe.inputs,
        model=recipe.model,
        segmentation=segmentation_for(recipe, earlier_segmentation),
        provenance=provenance,
    )


def _needed_sizes(by_device: Sequence[DeviceInput]) -> Sizes:
    """Returns the smallest sizes that hold the batch of each of these devices."""
    return envelope([sizes_of(device.lists.batch) for device in by_device])
