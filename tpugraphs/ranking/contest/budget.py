"""Forecasts the contest's time, memory and disk, and shortens its training to fit given hours.

The forecast is made from each collection's `Pace`, which is its speed and size as measured on this
machine. Each member of the ensembles trains every `Stage` once, and one such training is a *run*.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import jax

from tpugraphs.ranking.contest.pace import Pace
from tpugraphs.ranking.contest.stages import HELD_OUT_ONE_IN, Stage, stages_for
from tpugraphs.ranking.training.memory import with_memory_settled
from tpugraphs.ranking.training.shapes import PLANNED_SHAPES

DEFAULT_MEMBERS = 5  # The contest's winner averaged five to ten models.
FEWEST_STEPS = 10  # However few the hours are, a run is not cut to fewer steps than this.
# To fit the hours, members are dropped before a run is cut below this share of its recipe's steps.
_LEAST_SHARE_OF_STEPS = 0.25
# A short run validates more often than its recipe says, so that it validates about this many times.
_FEWEST_VALIDATIONS = 10
_PROCESS_BYTES = 1 << 30  # Python, JAX and the compiled code take about this much.
# A run in progress keeps its model, which is one copy of the weights, and two checkpoints. Each
# checkpoint is five times as large as the weights.
_WEIGHTS_COPIES_ON_DISK = 11


@dataclass(frozen=True)
class Budget:
    """The costs of the contest's stages on one machine.

    Attributes:
        paces: the measured speed and size of each collection that is trained on, by its name.
        overrides: the changes to all recipes.
    """

    paces: Mapping[str, Pace]
    overrides: Mapping[str, Any]

    @property
    def stages(self) -> list[Stage]:
        return stages_for(self.paces)

    @property
    def reading_seconds(self) -> float:
        return sum(pace.reading_seconds for pace in self.paces.values())

    def judging_seconds(self, members: int) -> float:
        """Returns the time to score `valid/` and `test/` with ensembles of so many members."""
        seconds = 0.0
        for pace in self.paces.values():
            seconds += members * pace.judged_configs * pace.scoring_seconds + pace.compiling_seconds
        return seconds

    def steps_between_validations(self, stage: Stage, steps: int) -> int:
        """Returns how many steps apart the validations are, in a run of this length.

        This is the recipe's `validation.every`. It is lowered for a short run, unless the user has
        overridden it.
        """
        every = stage.recipe(self.overrides).validation.every
        if "validation.every" in self.overrides:
            return every
        return min(every, max(steps // _FEWEST_VALIDATIONS, FEWEST_STEPS))

    def step_seconds(self, stage: Stage) -> float:
        """Returns the mean time of a training step of this stage.

        Training draws every graph equally often, so each collection is weighted by its files.
        """
        paces = [self.paces[collection] for collection in stage.collections]
        return fmean([x.step_seconds for x in paces], [x.training_files for x in paces])

    def run_seconds(self, stage: Stage, steps: int, member: int) -> float:
        """Returns the time of one member's run of a stage, with its validations."""
        paces = [self.paces[collection] for collection in stage.collections]
        configs = stage.recipe(self.overrides).validation.configs_per_graph
        one_validation = sum(x.training_files * x.scoring_seconds for x in paces)
        one_validation *= configs / HELD_OUT_ONE_IN
        validations = 1 + steps / self.steps_between_validations(stage, steps)
        seconds = steps * self.step_seconds(stage) + validations * one_validation
        # The step is compiled once for each padded shape of batch. Only the first member is charged
        # for that, since later members reuse most of its compiled code.
        if member == 0:
            shapes = min(PLANNED_SHAPES, sum(pace.training_files for pace in paces), steps)
            seconds += shapes * fmean(pace.compiling_seconds for pace in paces)
        return seconds

    def total_seconds(self, steps: Mapping[str, int], members: int) -> float:
        """Returns the time of the whole contest, given the steps of each stage."""
        seconds = self.reading_seconds + self.judging_seconds(members)
        for stage in self.stages:
            # All members after the first take the same time, so member 1 stands for each of them.
            later_members = (members - 1) * self.run_seconds(stage, steps[stage.name], member=1)
            seconds += self.run_seconds(stage, steps[stage.name], member=0) + later_members
        return seconds

    def fitted_to(self, hours: float | None, members: int | None) -> tuple[int, dict[str, int]]:
        """Returns the members, and the steps of each stage, that are expected to fit in the hours.

        No stage gets more steps than its recipe has. If `members` is given, only the steps are cut.
        """
        recipe_steps = {
            stage.name: stage.recipe(self.overrides).training.steps for stage in self.stages
        }
        if hours is None:
            return members or DEFAULT_MEMBERS, recipe_steps

        def shortened(share: float) -> dict[str, int]:
            return {
                name: max(int(share * x), min(x, FEWEST_STEPS)) for name, x in recipe_steps.items()
            }

        def fits(share: float, count: int) -> bool:
            return self.total_seconds(shortened(share), count) <= hours * 3600

        if members is None:
            counts = range(DEFAULT_MEMBERS, 0, -1)
            members = next((count for count in counts if fits(_LEAST_SHARE_OF_STEPS, count)), 1)
        share = 1.0
        while not fits(share, members) and max(shortened(share).values()) > FEWEST_STEPS:
            share *= 0.9
        return members, shortened(share)

    def memory_bytes(self) -> tuple[float, float]:
        """Returns the most memory that a stage takes on the host, and on each accelerator."""
        records_bytes = 0.0
        for stage in self.stages:
            limit_mib = with_memory_settled(stage.recipe(self.overrides)).training.records_mib
            all_bytes = sum(self.paces[name].training_bytes for name in stage.collections)
            records_bytes = max(records_bytes, min(all_bytes, float(limit_mib) * 2**20))
        step_bytes = max(pace.step_bytes for pace in self.paces.values())
        if jax.default_backend() == "cpu":
            return _PROCESS_BYTES + records_bytes + step_bytes, 0
        return _PROCESS_BYTES + records_bytes, step_bytes

    def disk_bytes(self, members: int) -> tuple[float, float]:
        """Returns the size of the cache of records, and that of the contest's own folder."""
        cache_bytes = sum(pace.cache_bytes for pace in self.paces.values())
        weights = max(pace.weights_bytes for pace in self.paces.values())
        # Each run's weights are stored twice: in the run's folder, and in an ensemble. A finished
        # run deletes its checkpoints, so only the run in progress has any.
        return cache_bytes, weights * (2 * members * len(self.stages) + _WEIGHTS_COPIES_ON_DISK)
