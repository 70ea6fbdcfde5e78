"""A step from end to end: its visits, its stale segments, the update, and writing back."""

import time
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from tpugraphs.data.arrays import AnyArray
from tpugraphs.inputs.chunks import Planner
from tpugraphs.models.architecture import Weights
from tpugraphs.models.description import Description
from tpugraphs.models.encoder import Encoder
from tpugraphs.segment.history import HistoryTable
from tpugraphs.segment.objective import Batch
from tpugraphs.training.batches import build_batch
from tpugraphs.training.devices import Devices, own_copy, own_rows
from tpugraphs.training.examples import Examples
from tpugraphs.training.recipe import Recipe
from tpugraphs.training.sampling import Sampler, Visit
from tpugraphs.training.step import Optimiser, StepResult


class DeviceInput(NamedTuple):
    visits: list[Visit]
    batch: Batch


class Trainer:
    """Holds this process's history table.

    Attributes:
        counts: since it was last cleared, the stale segments that were `hits` in the table and
            their total `age` in steps, those that were `misses`, and the `refill_seconds` on them.
    """

    def __init__(
        self, description: Description, examples: Examples, recipe: Recipe, seed: int
    ) -> None:
        self._architecture = description.architecture
        self._recipe = recipe
        self._sampler = Sampler(examples, recipe, description.segmentation, seed)
        self.devices = Devices.all()
        self.optimiser = Optimiser(self._architecture, recipe, self.devices.mesh, seed)
        self.table = HistoryTable(recipe.segments.table_mib * 2**20)
        self.counts: dict[str, float] = defaultdict(float)

    def inputs(self, step: int) -> list[DeviceInput]:
        """All that needs no weights, and so can be built ahead in another thread."""
        inputs = []
        for lanes in self.devices.own_lanes(self._recipe.training.graphs_per_step):
            visits = [self._sampler.visit(lane, step) for lane in lanes]
            inputs.append(DeviceInput(visits, build_batch(visits, self._recipe)))
        return inputs

    def step(
        self, weights: Weights, moments: Any, inputs: list[DeviceInput], step: int
    ) -> StepResult:
        """Takes and returns replicated weights and moments."""
        if step == self._recipe.encoder_steps and self._recipe.tunes_head(step):
            self.table.clear()  # The head is tuned on what the final encoder gives.
        result = self.optimiser.step(weights, moments, self.batch(weights, inputs, step), step)
        visits = [visit for device in inputs for visit in device.visits]
        lengths = np.concatenate([device.batch.where.sum(axis=1) for device in inputs])
        for visit, length, fresh in zip(
            visits, lengths, own_rows(result.scored.fresh), strict=True
        ):
            if not visit.draw.lasts:
                self.table.release(visit.key)
            elif length == len(visit.pool.configs):  # A shortened list had another context.
                for segment, values in zip(visit.draw.fresh, fresh, strict=False):
                    self.table.write(visit.key, segment, values[:length], step)
        return result

    def batch(self, weights: Weights, inputs: list[DeviceInput], step: int) -> Batch:
        """The step's batch over all devices, with its stale segments filled in."""
        for visits, batch in inputs:
            for visit, stale in zip(visits, batch.stale, strict=True):
                if visit.draw.stale:
                    stale[: len(visit.pool.configs)] = self._stale(visit, weights, step)
        return self.devices.spread([device.batch for device in inputs])

    def _stale(self, visit: Visit, weights: Weights, step: int) -> AnyArray:
        """A segment that the table lacks is encoded now, so nothing unfilled is ever read."""
        encoder = Encoder(self._architecture, own_copy(weights), Planner())
        configs = visit.pool.configs
        total = np.zeros((len(configs), self._architecture.settings.outputs))
        for index in visit.draw.stale:
            if entry := self.table.read(visit.key, index):
                total += entry.values
                self.counts["hits"] += 1
                self.counts["age"] += step - entry.step
                continue
            started, segment = time.perf_counter(), visit.segments[index]
            sums, _ = encoder.as_context(segment, configs, visit.signs)
            total += sums - sums.mean(axis=0)
            if visit.draw.lasts:
                self.table.write(visit.key, index, sums, step)
            self.counts["misses"] += 1
            self.counts["refill_seconds"] += time.perf_counter() - started
        return total
