"""The training loop: the model that it starts from, building batches ahead, and validating."""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import NamedTuple, TypeVar

import numpy as np

from tpugraphs import metrics
from tpugraphs.errors import DivergenceError
from tpugraphs.features.nodes import value_moments, value_statistics
from tpugraphs.models.model import CostModel
from tpugraphs.models.network import default_jax_settings
from tpugraphs.models.spec import ModelSpec
from tpugraphs.progress import progress_bar
from tpugraphs.segment.partition import cut
from tpugraphs.training import devices
from tpugraphs.training.checkpoints import Checkpoints, RunState, Snapshot
from tpugraphs.training.devices import own_copy
from tpugraphs.training.interrupts import Interrupts
from tpugraphs.training.log import MetricsLog
from tpugraphs.training.recipe import Recipe, ValidationSettings
from tpugraphs.training.records import RecordCache, RecordSummary, with_failures_last
from tpugraphs.training.sampling import segmentation_for
from tpugraphs.training.step import Trainer

Callback = Callable[[dict[str, float], CostModel], bool | None]

_STEPS_PER_LOG_LINE = 20
_GRAPHS_FOR_STATISTICS = 500
_MOST_WORKERS = 4
_Item = TypeVar("_Item")
_log = logging.getLogger(__name__)


@default_jax_settings()
def fit(
    records: Sequence[RecordSummary],
    held_out: Sequence[RecordSummary],
    recipe: Recipe,
    seed: int,
    init: CostModel | None,
    log: MetricsLog,
    progress: bool,
    checkpoints: Checkpoints | None = None,
    callback: Callback | None = None,
) -> CostModel:
    """The loop itself, on checked records and a `settled` recipe."""
    readers, limit = [record.read for record in records], recipe.training.records_mib * 2**20
    if recipe.training.failures:
        readers = [partial(with_failures_last, read) for read in readers]
    cached = RecordCache(readers, limit)
    for_validation = RecordCache([record.read for record in held_out], limit)
    spec = describe(records, recipe, seed, init)
    trainer = Trainer(spec, cached, recipe, seed)
    state = checkpoints.restore(trainer, log) if checkpoints else None
    if state is None:
        weights = (init or untrained(spec, cached, seed)).weights
        state = RunState(0, weights, trainer.optimiser.start(weights), Snapshot(weights, 0), None)
    loop = _Loop(spec, recipe, trainer, for_validation, log, state)
    with closing(log):
        return loop.run(checkpoints, progress, callback)


def describe(
    records: Sequence[RecordSummary], recipe: Recipe, seed: int, init: CostModel | None
) -> ModelSpec:
    earlier = {} if init is None else init.spec.provenance
    provenance = {
        "tpugraphs": version("tpugraphs"),
        "seed": seed,
        "training": recipe.training.model_dump(),
        "segments": recipe.segments.model_dump(),
        "trained_on": sorted({*earlier.get("trained_on", []), *(r.id for r in records)}),
        "measured_by": sorted({*earlier.get("measured_by", []), *(r.measured_by for r in records)}),
        "graphs": sorted({*earlier.get("graphs", []), *(r.graph_checksum for r in records)}),
    }
    return ModelSpec(
        kind=recipe.kind,
        inputs=recipe.inputs,
        model=recipe.model,
        segmentation=segmentation_for(recipe, init.spec.segmentation if init else None),
        provenance=provenance,
    )


def untrained(spec: ModelSpec, cached: RecordCache, seed: int) -> CostModel:
    """Random weights, with the statistics of these graphs. Each process reads its own share."""
    picked = range(0, len(cached), -(-len(cached) // _GRAPHS_FOR_STATISTICS))
    own = []
    for place in devices.own_share(len(picked)):
        graph = cached[picked[place]].record.graph
        nodes = cut(graph, spec.inputs, spec.segmentation).whole.features
        own.append(value_moments(nodes).tolist())
    statistics = value_statistics(np.array(devices.gather(own)))
    return CostModel(spec, spec.network.initial_weights(seed, *statistics))


class _Loop:
    def __init__(
        self,
        spec: ModelSpec,
        recipe: Recipe,
        trainer: Trainer,
        held_out: RecordCache,
        log: MetricsLog,
        state: RunState,
    ) -> None:
        self._spec, self._recipe, self._trainer = spec, recipe, trainer
        self._held_out, self._log = held_out, log
        weights, moments = trainer.devices.replicate((state.weights, state.moments))
        self._state = replace(state, weights=weights, moments=moments)

    def run(
        self, checkpoints: Checkpoints | None, progress: bool, callback: Callback | None
    ) -> CostModel:
        """One extra step checks that the final loss is finite."""
        trainer, state, settings = self._trainer, self._state, self._recipe.training
        last_step = settings.steps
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
                # The loss is that of the weights before the step.
                state.last_finite = Snapshot(state.weights, state.step)
                if state.step == last_step:
                    break
                state.step += 1
                state.weights, state.moments = result.weights, result.moments
                if line := self._report(loss, gradient_norm, waited):
                    bar.update(task, description=f"Training, loss {line['loss']:.3f}")
                    if callback and self._is_told_to_stop(callback, line):
                        last_step = state.step
                bar.advance(task)

                due = state.step % settings.checkpoint_every == 0 and state.step < settings.steps
                self._save_if(due, checkpoints, interrupts)
            self._save_if(False, checkpoints, interrupts)
        return self._model(state.best or state.last_finite)

    def _is_told_to_stop(self, callback: Callback, line: dict[str, float]) -> bool:
        model = self._model(Snapshot(self._state.weights, self._state.step))
        return bool(devices.largest(bool(callback(dict(line), model))))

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
        figures = self._validate(Snapshot(self._state.weights, step)) if due else {}
        if not (figures or last or step % _STEPS_PER_LOG_LINE == 0):
            return None
        rate = self._trainer.optimiser.learning_rate(step - 1)
        return self._log.write(step, learning_rate=rate, **figures)

    def _validate(self, candidate: Snapshot) -> dict[str, float]:
        if len(self._held_out) == 0:
            return {}
        error, figures = validate(self._model(candidate), self._held_out, self._recipe.validation)
        if figures and (self._state.best is None or error <= self._state.best.error):
            self._state.best = candidate._replace(error=error)
        return figures

    def _model(self, kept: Snapshot) -> CostModel:
        provenance = self._spec.provenance | {"step": kept.step}
        spec = self._spec.model_copy(update={"provenance": provenance})
        return CostModel(spec, own_copy(kept.weights))

    def _divergence(self) -> DivergenceError:
        state = self._state
        self._validate(state.last_finite)
        kept = state.best or state.last_finite
        return DivergenceError(
            f"the loss stopped being finite at step {state.step + 1}, so training stopped and kept "
            f"the weights of step {kept.step}. Try a lower training.learning_rate.",
            self._model(kept),
        )


class Validation(NamedTuple):
    error: float  # Lower is better. Infinite if the model's scores are not finite.
    figures: dict[str, float]


def validate(model: CostModel, cached: RecordCache, settings: ValidationSettings) -> Validation:
    """Scores the same configs every time. Each process takes its share of the graphs."""
    own = []
    for index in devices.own_share(len(cached)):
        rng = np.random.default_rng(index)
        _, graph, configs, targets = cached[index].sample(settings.configs_per_graph, rng)
        scores = model.predict(graph, configs)
        if np.isfinite(scores).all():
            own.append([metrics.kendall_tau(scores, targets), metrics.slowdown(scores, targets, 5)])
    results = devices.gather(own)
    if len(results) < len(cached):
        return Validation(math.inf, {})
    # A small sample of a graph's configs can have one runtime only, and so no tau.
    tau = float(np.mean([tau for tau, _ in results if not math.isnan(tau)] or [0]))
    slowdown = float(np.mean([slowdown for _, slowdown in results]))
    error = -tau if settings.metric == "kendall_tau" else slowdown
    return Validation(error, {"valid_kendall_tau": tau, "valid_top5_slowdown": slowdown})


def prefetched(
    build: Callable[[int], _Item], steps: range
) -> Generator[tuple[_Item, float], None, None]:
    """`build(step)` for each step, with the seconds spent waiting for it.

    Only a few are ever ahead. Half the cores are left to the steps themselves.
    """
    workers = min(max((os.cpu_count() or 1) // 2, 1), _MOST_WORKERS)
    pool = ThreadPoolExecutor(workers, thread_name_prefix="tpugraphs-batches")
    ahead: deque[Future[_Item]] = deque()
    try:
        for step in steps:
            while len(ahead) < min(workers + 2, steps.stop - step):
                ahead.append(pool.submit(build, step + len(ahead)))
            started = time.perf_counter()
            item = ahead.popleft().result()
            yield item, time.perf_counter() - started
    finally:
        pool.shutdown(cancel_futures=True)
