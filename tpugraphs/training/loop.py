"""The training loop."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from tpugraphs.cost_model import CostModel
from tpugraphs.errors import DivergenceError
from tpugraphs.models.description import Description
from tpugraphs.progress import progress_bar
from tpugraphs.training.checkpoints import Checkpoints, Kept, RunState
from tpugraphs.training.devices import own_copy
from tpugraphs.training.examples import Examples
from tpugraphs.training.interrupts import Interrupts
from tpugraphs.training.log import MetricsLog
from tpugraphs.training.prefetch import prefetched
from tpugraphs.training.recipe import Recipe
from tpugraphs.training.starting import describe, untrained
from tpugraphs.training.survey import Surveyed
from tpugraphs.training.trainer import Trainer
from tpugraphs.training.validation import validate

_STEPS_PER_LOG_LINE = 20
_log = logging.getLogger(__name__)


def fit(
    records: Sequence[Surveyed],
    held_out: Sequence[Surveyed],
    recipe: Recipe,
    seed: int,
    init: CostModel | None,
    log: MetricsLog,
    progress: bool,
    checkpoints: Checkpoints | None = None,
) -> CostModel:
    """The loop itself, on checked records and a `settled` recipe."""
    examples, for_validation = (
        Examples([record.read for record in group], recipe.training.records_mib * 2**20)
        for group in (records, held_out)
    )
    description = describe(records, recipe, seed, init)
    trainer = Trainer(description, examples, recipe, seed)
    state = checkpoints.restore(trainer, log) if checkpoints else None
    if state is None:
        weights = (init or untrained(description, examples, seed))._weights
        state = RunState(0, weights, trainer.optimiser.start(weights), Kept(weights, 0), None)
    loop = _Loop(description, recipe, trainer, for_validation, log, state)
    return loop.run(checkpoints, progress)


class _Loop:
    def __init__(
        self,
        description: Description,
        recipe: Recipe,
        trainer: Trainer,
        held_out: Examples,
        log: MetricsLog,
        state: RunState,
    ) -> None:
        self._description, self._recipe, self._trainer = description, recipe, trainer
        self._held_out, self._log = held_out, log
        weights, moments = trainer.devices.replicate((state.weights, state.moments))
        self._state = replace(state, weights=weights, moments=moments)

    def run(self, checkpoints: Checkpoints | None, progress: bool) -> CostModel:
        """There is one step more than the recipe's, whose loss vouches for the final weights."""
        trainer, state, settings = self._trainer, self._state, self._recipe.training
        ahead = prefetched(trainer.inputs, range(state.step, settings.steps + 1))
        with (
            Interrupts(checkpoints is not None) as interrupts,
            progress_bar(progress) as bar,
            closing(ahead),
        ):
            task = bar.add_task("Training", total=settings.steps, completed=state.step)
            for inputs, waited in ahead:
                result = trainer.step(state.weights, state.moments, inputs, state.step)
                loss, gradient_norm = float(result.loss), float(result.gradient_norm)
                if not math.isfinite(loss + gradient_norm):
                    raise self._divergence()
                # The loss vouches for the weights that went in, not for those that came out.
                state.sound = Kept(state.weights, state.step)
                if state.step == settings.steps:
                    break
                state.step += 1
                state.weights, state.moments = result.weights, result.moments
                if line := self._report(loss, gradient_norm, waited):
                    bar.update(task, description=f"Training, loss {line['loss']:.3f}")
                bar.advance(task)

                due = state.step % settings.checkpoint_every == 0 and state.step < settings.steps
                self._save_if(due, checkpoints, interrupts)
            self._save_if(False, checkpoints, interrupts)
        return self._model(state.best or state.sound)

    def _save_if(self, due: bool, checkpoints: Checkpoints | None, interrupts: Interrupts) -> None:
        """After a signal it saves in any case, and then stops the run."""
        stopping, step = interrupts.pending(), self._state.step
        if checkpoints and (due or stopping) and step not in checkpoints.steps():
            checkpoints.save(self._state, self._trainer, self._log)
        if stopping:
            _log.warning(
                "Stopped and saved at step %d. To go on, repeat the command with --resume "
                "(in Python, resume=True).",
                step,
            )
            interrupts.stop()

    def _report(self, loss: float, gradient_norm: float, waited: float) -> dict[str, float] | None:
        """Validates and writes a line of the log, if either is due."""
        step, counts = self._state.step, self._trainer.counts
        self._log.add_step(loss=loss, gradient_norm=gradient_norm, waited_seconds=waited, **counts)
        counts.clear()
        last = step == self._recipe.training.steps
        due = last or step % self._recipe.validation.every == 0
        figures = self._validate(Kept(self._state.weights, step)) if due else {}
        if not (figures or last or step % _STEPS_PER_LOG_LINE == 0):
            return None
        rate = self._trainer.optimiser.learning_rate(step - 1)
        return self._log.write(step, learning_rate=rate, **figures)

    def _validate(self, candidate: Kept) -> dict[str, float]:
        if len(self._held_out) == 0:
            return {}
        error, figures = validate(self._model(candidate), self._held_out, self._recipe.validation)
        if figures and (self._state.best is None or error <= self._state.best.error):
            self._state.best = candidate._replace(error=error)
        return figures

    def _model(self, kept: Kept) -> CostModel:
        provenance = self._description.provenance | {"step": kept.step}
        description = self._description.model_copy(update={"provenance": provenance})
        return CostModel(description, own_copy(kept.weights))

    def _divergence(self) -> DivergenceError:
        state = self._state
        self._validate(state.sound)
        kept = state.best or state.sound
        return DivergenceError(
            f"the loss stopped being finite at step {state.step + 1}, so training stopped and kept "
            f"the weights of step {kept.step}. Try a lower training.learning_rate.",
            self._model(kept),
        )
