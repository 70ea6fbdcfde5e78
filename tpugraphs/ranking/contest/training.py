"""Runs the contest's stages for each member in turn, and keeps them within a budget in hours."""

import logging
from collections import defaultdict
from pathlib import Path

from tpugraphs.gnn.log import read_log
from tpugraphs.gnn.run_folder import claimed
from tpugraphs.ranking.contest.budget import FEWEST_STEPS, Budget
from tpugraphs.ranking.contest.dataset import Dataset
from tpugraphs.ranking.contest.stages import JOINT, Stage, folder_name, held_out_programs
from tpugraphs.ranking.contest.state import State
from tpugraphs.ranking.models.model import CostModel
from tpugraphs.ranking.training.recipe import Recipe
from tpugraphs.ranking.training.records import RecordSummary, check_records
from tpugraphs.ranking.training.run import settled, train_on

_SECONDS_BETWEEN_CHECKPOINTS = 300  # On a slow machine, a recipe's own interval would be hours.
_log = logging.getLogger(__name__)


class ContestTraining:
    """The training runs of one contest, in its folder.

    Each run has a folder of its own, as `train` makes it. A run that has finished is only loaded.
    """

    def __init__(self, folder: Path, state: State, dataset: Dataset, progress: bool) -> None:
        self._folder = folder
        self._state = state
        self._budget = Budget(state.paces, state.asked.overrides)
        self._progress = progress
        self._runs = [
            (member, stage) for member in range(state.members) for stage in self._budget.stages
        ]
        # Every file is read here, once for all runs, so that a bad one shows before any training.
        self._records: dict[str, list[RecordSummary]] = {}
        for collection in state.paces:
            files = dataset.read(dataset.files(collection, "train"))
            self._records[collection] = check_records(files, "train on", progress=progress)

    def members_by_stage(self) -> dict[str, list[CostModel]]:
        """Finishes every run, and returns each stage's model of each member."""
        models: dict[str, list[CostModel]] = defaultdict(list)
        for number, (member, stage) in enumerate(self._runs):
            name = _run_name(member, stage)
            if name not in self._state.begun:
                self._state.begun[name] = self._affordable_steps(number)
                self._state.write(self._folder)
            steps = self._state.begun[name]
            _log.info("Run %d of %d is %s, of %d steps.", number + 1, len(self._runs), name, steps)
            init = models[JOINT][member] if stage.is_tuning else None
            models[stage.name].append(self._train(member, stage, steps, init))
        return models

    def _train(self, member: int, stage: Stage, steps: int, init: CostModel | None) -> CostModel:
        records = [record for name in stage.collections for record in self._records[name]]
        kind = records[0].kind
        of_kind = [x for summaries in self._records.values() for x in summaries if x.kind == kind]
        programs = held_out_programs(of_kind, member)
        training = [record for record in records if record.program not in programs]
        held_out = [record for record in records if record.program in programs]
        if not training:  # The collection is so small that it has only held-out programs.
            training = held_out
            held_out = []

        recipe = settled(self._recipe(stage, steps), training, init)
        seed = self._state.asked.seed + member
        with claimed(self._folder / _run_name(member, stage), resume=True, overwrite=False) as run:
            return train_on(training, held_out, recipe, seed, init, run, self._progress)

    def _recipe(self, stage: Stage, steps: int) -> Recipe:
        """Returns the stage's recipe, with intervals that suit the run's length and pace."""
        overrides = self._state.asked.overrides
        recipe = stage.recipe(overrides | {"training.steps": steps})
        every = self._budget.steps_between_validations(stage, steps)
        recipe = recipe.changed("validation", every=every)
        if "training.checkpoint_every" in overrides:
            return recipe
        by_time = max(1, int(_SECONDS_BETWEEN_CHECKPOINTS / self._budget.step_seconds(stage)))
        checkpoint_every = min(recipe.training.checkpoint_every, by_time)
        return recipe.changed("training", checkpoint_every=checkpoint_every)

    def _affordable_steps(self, number: int) -> int:
        """Returns the steps for a run, once all runs before it have finished.

        If those took longer than expected, the remaining ones are all shortened in proportion.
        """
        state = self._state
        budget = self._budget
        planned = state.steps[self._runs[number][1].name]
        if state.asked.hours is None or number == 0:
            return planned

        spent_seconds = 0.0
        expected_seconds = 0.0
        for member, stage in self._runs[:number]:
            name = _run_name(member, stage)
            spent_seconds += read_log(self._folder / name)[-1]["seconds"]
            expected_seconds += budget.run_seconds(stage, state.begun[name], member)
        slowness = spent_seconds / expected_seconds
        needed_seconds = slowness * sum(
            budget.run_seconds(stage, state.steps[stage.name], member)
            for member, stage in self._runs[number:]
        )
        other_seconds = budget.reading_seconds + slowness * budget.judging_seconds(state.members)
        left_seconds = state.asked.hours * 3600 - spent_seconds - other_seconds
        affordable = int(planned * left_seconds / needed_seconds)
        return min(planned, max(affordable, FEWEST_STEPS))


def _run_name(member: int, stage: Stage) -> str:
    return f"member-{member + 1}/{folder_name(stage.name)}"
