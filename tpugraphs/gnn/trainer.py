"""Runs the training loop of any task: steps, validation, the log, checkpoints and Ctrl-C."""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from jax import Array

from tpugraphs.base.errors import DivergenceError
from tpugraphs.base.progress import progress_bar
from tpugraphs.gnn import hosts
from tpugraphs.gnn.checkpoints import Checkpoints, RunState
from tpugraphs.gnn.interrupts import Interrupts
from tpugraphs.gnn.log import LogLine, MetricsLog
from tpugraphs.gnn.optimising import initial_optimiser_state
from tpugraphs.gnn.task import Model, Snapshot, Task
from tpugraphs.gnn.weights import default_jax_settings

# A callback gets a line of the log and the model at that step. It returns True to end the run.
Callback = Callable[[LogLine, Any], bool | None]

_STEPS_PER_LOG_LINE = 20
# The host hands the device this many further steps before it asks for a step's loss. So the device
# need not stand idle while the host prepares the next.
_STEPS_AHEAD = 2
_MOST_WORKERS = 4  # Each thread that builds inputs keeps a step's graphs in memory.
_SPARE_STEPS = 2  # Steps are queued beyond one for each worker, so that no worker stands idle.
_Inputs = TypeVar("_Inputs")
_log = logging.getLogger(__name__)


class _RunningStep(NamedTuple):
    """A step that has been handed to the device, and whose results have not been looked at.

    Attributes:
        before: the weights that it starts from, and whose loss it gives.
        counts: its tallies for the log, or None for the extra step at the end of a run.
    """

    before: Snapshot
    loss: Array
    gradient_norm: Array
    counts: dict[str, float] | None


class Trainer(Generic[Model]):
    """Trains the model of a task.

    With a `folder`, it goes on from the last checkpoint there, and writes its checkpoints and its
    log there.
    """

    @default_jax_settings()
    def __init__(self, task: Task[Model], folder: Path | None = None) -> None:
        self._task = task
        self._metrics = MetricsLog(folder, is_shared=task.is_shared)
        self._checkpoints = Checkpoints(folder) if folder else None
        state = self._checkpoints.restore(task, self._metrics) if self._checkpoints else None
        if state is None:
            weights = task.initial_weights()
            moments = initial_optimiser_state(task.objective, weights)
            state = RunState(0, weights, moments, last_finite=Snapshot(weights, 0))
        if task.is_shared:
            state.weights, state.moments = hosts.replicated((state.weights, state.moments))
        self._state = state
        self._running: deque[_RunningStep] = deque()
        self._start_figures: dict[str, float] = {}

    @default_jax_settings()
    def run(self, progress: bool, callback: Callback | None = None) -> Model:
        """Trains to the end, and returns the model that validated best, or else the last one.

        A step gives the loss of the weights before it. So one extra step, whose update is thrown
        away, checks that the loss of the final weights is finite.

        Raises:
            DivergenceError: if the loss or its gradient stops being finite.
        """
        task = self._task
        state = self._state
        if not task.steps:  # The task has no network to train.
            with closing(self._metrics):
                self._metrics.write(0)
            return task.model(state.last_finite)

        last_step = task.steps
        with (
            Interrupts(active=self._checkpoints is not None) as interrupts,
            progress_bar(progress) as bar,
            closing(prefetched(task.inputs, range(state.step, task.steps + 1))) as batches,
            closing(self._metrics),
        ):
            bar_id = bar.add_task("Training", total=task.steps, completed=state.step)
            self._validate_start()
            for inputs, waited_seconds in batches:
                result = task.step(state.weights, state.moments, inputs, state.step)
                is_extra = state.step == last_step
                counts = None if is_extra else {"waited_seconds": waited_seconds, **task.counts}
                task.counts.clear()
                before = Snapshot(state.weights, state.step)
                self._running.append(
                    _RunningStep(before, result.loss, result.gradient_norm, counts)
                )
                if is_extra:
                    break

                state.step += 1
                state.weights = result.weights
                state.moments = result.moments
                self._finish_steps(but=_STEPS_AHEAD)
                line = self._report()
                if line:
                    bar.update(bar_id, description=f"Training, loss {line['loss']:.3f}")
                    if callback and self._is_told_to_stop(callback, line):
                        last_step = state.step
                bar.advance(bar_id)
                is_due = state.step % task.checkpoint_every == 0 and state.step < task.steps
                self._save_or_stop(interrupts, is_due=is_due)
            self._finish_steps()
            self._save_or_stop(interrupts, is_due=False)

        if state.best and state.best.step == 0:
            _log.warning(
                "No trained weights did as well on the validation records as the starting weights, "
                "so the starting weights are kept. The log has the figures of both."
            )
        return task.model(state.best or state.last_finite)

    def _validate_start(self) -> None:
        """Judges the starting weights, which a new run keeps unless it finds better ones."""
        if not self._task.validates_start:
            return
        if self._state.step == 0:
            figures = self._validate(self._state.last_finite)
        else:  # They are in the checkpoint if they are still the best. The log needs their figures.
            _, figures = self._task.validate(Snapshot(self._task.initial_weights(), 0))
        self._start_figures = {f"start_{name}": value for name, value in figures.items()}

    def _finish_steps(self, but: int = 0) -> None:
        """Waits for all running steps but the latest few, and checks and logs their losses."""
        while len(self._running) > but:
            step = self._running.popleft()
            loss = float(step.loss)
            gradient_norm = float(step.gradient_norm)
            if not math.isfinite(loss + gradient_norm):
                raise self._divergence(step.before.step + 1)
            self._state.last_finite = step.before
            if step.counts is not None:
                self._metrics.add_step(loss=loss, gradient_norm=gradient_norm, **step.counts)

    def _is_told_to_stop(self, callback: Callback, line: LogLine) -> bool:
        """Calls the callback, and says whether it asked to stop in any process."""
        model = self._task.model(Snapshot(self._state.weights, self._state.step))
        asks_to_stop = bool(callback(dict(line), model))
        return bool(hosts.largest(asks_to_stop))

    def _save_or_stop(self, interrupts: Interrupts, *, is_due: bool) -> None:
        """Saves a checkpoint if one is due. After a signal it saves in any case, and then stops."""
        if not self._checkpoints:
            return
        is_stopping = interrupts.pending()
        step = self._state.step
        if (is_due or is_stopping) and step not in self._checkpoints.steps():
            self._finish_steps()
            self._checkpoints.save(self._state, self._task, self._metrics)
        if is_stopping:
            advice = "To go on, repeat the command with --resume (in Python, resume=True)."
            _log.warning("Stopped and saved at step %d. %s", step, advice)
            interrupts.stop()

    def _report(self) -> LogLine | None:
        """Validates and writes a line of the log, if those are due. Returns any such line."""
        task = self._task
        step = self._state.step
        validates = step == task.steps or step % task.validate_every == 0
        logs = step == task.steps or step % _STEPS_PER_LOG_LINE == 0
        if not validates and not logs:
            return None

        self._finish_steps()
        figures = self._validate(Snapshot(self._state.weights, step)) if validates else {}
        if figures:
            figures |= self._start_figures
        elif not logs:
            return None
        learning_rate = task.rates(step - 1).learning_rate
        return self._metrics.write(step, learning_rate=learning_rate, **figures)

    def _validate(self, candidate: Snapshot) -> dict[str, float]:
        """Returns the candidate's validation figures, and keeps it if it is the best so far."""
        error, figures = self._task.validate(candidate)
        best = self._state.best
        if figures and (best is None or error <= best.error):
            self._state.best = candidate._replace(error=error)
        return figures

    def _divergence(self, step: int) -> DivergenceError:
        """Returns the error for a loss that is not finite, with the best model before it."""
        state = self._state
        self._validate(state.last_finite)
        kept = state.best or state.last_finite
        return DivergenceError(
            f"the loss stopped being finite at step {step}, so training stopped and kept "
            f"the weights of step {kept.step}. Try a lower training.learning_rate.",
            self._task.model(kept),
        )


def prefetch_workers() -> int:
    """Returns how many threads build inputs. Half of the cores are left to the steps themselves."""
    half_of_cores = (os.cpu_count() or 1) // 2
    return min(max(half_of_cores, 1), _MOST_WORKERS)


def prefetched(
    build: Callable[[int], _Inputs], steps: range
) -> Generator[tuple[_Inputs, float], None, None]:
    """Yields `build(step)` for each step, with the seconds that were spent waiting for it.

    Threads build a few steps in advance.
    """
    workers = prefetch_workers()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="tpugraphs-batches")
    queue: deque[Future[_Inputs]] = deque()
    try:
        for step in steps:
            queue_length = min(workers + _SPARE_STEPS, steps.stop - step)
            while len(queue) < queue_length:
                queue.append(pool.submit(build, step + len(queue)))
            started = time.perf_counter()
            inputs = queue.popleft().result()
            yield inputs, time.perf_counter() - started
    finally:
        pool.shutdown(cancel_futures=True)
