"""Defines ranking as a task for the trainer, with the history table of Graph Segment Training."""

import math
import time
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import optax

from tpugraphs import metrics
from tpugraphs.base.arrays import AnyArray
from tpugraphs.gnn import hosts
from tpugraphs.gnn.optimising import Rates, StepResult, warmup_cosine
from tpugraphs.gnn.task import Snapshot, Task, Validation
from tpugraphs.gnn.weights import Weights
from tpugraphs.ranking.features.nodes import value_moments, value_statistics
from tpugraphs.ranking.models.model import CostModel
from tpugraphs.ranking.models.scoring import Scoring
from tpugraphs.ranking.models.spec import ModelSpec
from tpugraphs.ranking.sharing.batch import Sizes, bucket_sizes, sizes_of
from tpugraphs.ranking.sharing.segments import cut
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
)
from tpugraphs.segment.history import HistoryTable

_MOST_GRAPHS_FOR_STATISTICS = 500  # Each of these is read once more before the first step.


class DeviceInput(NamedTuple):
    """One device's lists in a step, both as they were drawn and as arrays."""

    samples: list[Sample]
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
        )
        readers = [record.read for record in records]
        if training.failures:
            readers = [partial(with_failures_last, read) for read in readers]
        cache_bytes = training.records_mib * 2**20
        self._records = RecordCache(readers, cache_bytes)
        self._held_out = RecordCache([record.read for record in held_out], cache_bytes)
        self._recipe = recipe
        self._init = init
        self._spec = _model_spec(records, recipe, seed, init)
        self._sampler = Sampler(self._records, recipe, self._spec.segmentation, seed)
        self.table = HistoryTable(recipe.segments.table_mib * 2**20)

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

    def inputs(self, step: int) -> list[DeviceInput]:
        """Draws and builds the step's lists for each of this process's devices."""
        inputs = []
        for streams in hosts.local_streams(self._recipe.training.graphs_per_step):
            samples = [self._sampler.sample(stream, step) for stream in streams]
            inputs.append(DeviceInput(samples, build_lists(samples, self._recipe)))
        return inputs

    def step(
        self, weights: Weights, moments: optax.OptState, inputs: list[DeviceInput], step: int
    ) -> StepResult:
        """Updates the weights and the history table. Weights and moments are replicated."""
        if step == self._recipe.encoder_steps and self._recipe.tunes_head(step):
            self.table.clear()  # The head is tuned on what the final encoder gives.
        result = super().step(weights, moments, self.lists(weights, inputs, step), step)
        self._update_table(inputs, hosts.local_rows(result.outputs.fresh), step)
        return result

    def _update_table(self, inputs: list[DeviceInput], fresh: AnyArray, step: int) -> None:
        """Stores the `[lists, fresh segments, configs, outputs]` sums, and frees ended pools."""
        samples = [sample for device in inputs for sample in device.samples]
        lengths = np.concatenate([device.lists.where.sum(axis=1) for device in inputs])
        for sample, length, segment_sums in zip(samples, lengths, fresh, strict=True):
            if not sample.draw.lasts:
                self.table.release(sample.key)
            # A list that was shortened to fit had another context, so its sums are not stored.
            elif length == len(sample.pool.configs):
                for segment, sums in zip(sample.draw.fresh, segment_sums, strict=False):
                    self.table.write(sample.key, segment, sums[:length], step)

    def lists(self, weights: Weights, inputs: list[DeviceInput], step: int) -> Lists:
        """Returns the step's padded lists over all devices, with their stale segments filled in."""
        for samples, lists in inputs:
            for sample, stale in zip(samples, lists.stale, strict=True):
                if sample.draw.stale:
                    stale[: len(sample.pool.configs)] = self._stale_sum(sample, weights, step)
        sizes = _common_sizes([sizes_of(device.lists.batch) for device in inputs])
        return hosts.sharded([pad_lists(device.lists, sizes) for device in inputs])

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


def _model_spec(
    records: Sequence[RecordSummary], recipe: Recipe, seed: int, init: CostModel | None
) -> ModelSpec:
    """Describes the model that the run makes. Its provenance includes the data of `init`."""
    earlier_provenance = init.spec.provenance if init else {}
    earlier_segmentation = init.spec.segmentation if init else None

    def with_earlier(key: str, values: Iterable[str]) -> list[str]:
        return sorted({*earlier_provenance.get(key, []), *values})

    provenance = {
        "tpugraphs": version("tpugraphs"),
        "seed": seed,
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


def _common_sizes(by_device: Sequence[Sizes]) -> Sizes:
    """Returns padded sizes that hold the batch of every device, in every process."""
    flattened = [[sizes.nodes, *sizes.states, *sizes.messages] for sizes in by_device]
    nodes, *states_and_messages = hosts.largest(np.max(flattened, axis=0)).tolist()
    layers = len(by_device[0].states)
    states = tuple(states_and_messages[:layers])
    messages = tuple(states_and_messages[layers:])
    return bucket_sizes(Sizes(nodes, states, messages))
