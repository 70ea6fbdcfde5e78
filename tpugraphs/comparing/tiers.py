"""Spends effort in tiers: a lower bound for all, an estimate for some, a measurement for a few.

This is branch and bound: a candidate is estimated only while its lower bound could still beat the
estimates so far.
"""

import logging
import math
import tempfile
import time
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from tpugraphs.base.errors import InputError
from tpugraphs.base.text import duration
from tpugraphs.comparing import jobs
from tpugraphs.comparing.choices import described
from tpugraphs.comparing.dispatch import Dispatcher, Request
from tpugraphs.comparing.results import Compiled, Outcome, Timed, Timings, Traced
from tpugraphs.comparing.standing import (
    BOUNDED,
    ESTIMATED,
    RUN,
    Candidate,
    cost_of,
    cost_range,
    estimated,
    is_viable,
    merit,
    peak_of,
    size_class,
    with_totals,
)
from tpugraphs.compiler.backend import Source
from tpugraphs.compiler.planning import plan_of
from tpugraphs.data.profiles.timed_modules import write_timed_module
from tpugraphs.programs.transformer.builder import LanguageModel
from tpugraphs.timing.estimate import estimate_plan
from tpugraphs.timing.reports.answer import Estimate
from tpugraphs.timing.reports.budget import Budget, JobUnits
from tpugraphs.timing.time_model import TimeModel, device_model
from tpugraphs.xla import messages, protos

# A job counts as hung after this long.
_TRACE_SECONDS = 120
_COMPILE_SECONDS = 900
_PATIENCE = 20  # A job that runs a candidate also gets this multiple of what its last job took.

# Estimates come in growing waves, since each wave can rule out candidates of the next.
_FIRST_WAVE_SIZE = 2
_WAVE_GROWTH = 3

_MOST_TIMED_TOGETHER = 16
_LEAST_UNCERTAINTY = 0.01  # Two compilations of the same code can differ by this share.
_STANDARD_ERRORS = 1.5  # A measurement is taken to be uncertain by so many of them.

_log = logging.getLogger(__name__)


class Tiers:
    """Promotes the candidates of a study from tier to tier.

    Methods name a candidate by its number, which is its place among the study's choices.

    Attributes:
        candidates: one for each of the study's choices. An entry is replaced as more is known.
    """

    def __init__(
        self, study: jobs.Study, model: TimeModel, dispatch: Dispatcher, budget: Budget
    ) -> None:
        self.candidates = [Candidate(choice) for choice in study.choices]
        self._cluster_of = cache(study.cluster)
        self._model = model
        self._dispatch = dispatch
        self._budget = budget
        self._language_model = LanguageModel.of(study.build)
        self._traced: dict[int, Traced] = {}
        self._compiled: dict[int, Compiled] = {}
        self._checked: set[int] = set()  # These have run, and gave the right results.
        self._last_job_seconds = [0.0] * len(study.choices)

    @property
    def tried(self) -> list[Candidate]:
        """The candidates for which tracing was attempted. A search leaves most untried."""
        return [candidate for candidate in self.candidates if candidate.device]

    def set_lower_bounds(self) -> None:
        """Traces every candidate, which gives it lower bounds on its time and memory."""
        started = time.perf_counter()
        self._trace(range(len(self.candidates)))
        viable = self._viable()
        if viable:
            best = self.candidates[viable[0]]
            seconds = time.perf_counter() - started
            _log.info(
                f"Bounded {len(self.candidates)} candidates in {seconds:.0f} s, and {len(viable)} "
                f"may fit. The lowest bound is {duration(best.seconds)}, "
                f"for {described(best.choice)}."
            )

    def estimate(self, places: int) -> None:
        """Estimates each candidate that could still take one of the first `places`."""
        wave_size = max(_FIRST_WAVE_SIZE, places)
        while wave := self._contenders(places)[:wave_size]:
            self._estimate(wave)
            wave_size *= _WAVE_GROWTH

    def attempt(self, numbers: list[int]) -> None:
        """Traces these candidates, and estimates all that could be traced."""
        self._trace(numbers)
        self._estimate([number for number in numbers if number in self._traced])

    def measure(self, count: int, *, check: bool) -> None:
        """Times the best `count` candidates of each size class, and teaches the model with them."""
        timed: dict[int, Timed] = {}
        for group in self._timing_groups(self._checked_finalists(count, check=check)):
            timed |= self._time(group)
        self._learn([measurement for measurement in timed.values() if measurement.profile])
        for number, measurement in timed.items():
            uncertainty = max(_LEAST_UNCERTAINTY, _STANDARD_ERRORS * measurement.noise)
            self._update(
                number, tier=RUN, measured_seconds=measurement.seconds, measured_spread=uncertainty
            )

    # The first tier.

    def _trace(self, numbers: Sequence[int]) -> None:
        requests = [Request(jobs.trace, (number,), _TRACE_SECONDS) for number in numbers]
        for number, outcome in zip(numbers, self._dispatch("Tracing", requests), strict=True):
            cluster = self._cluster_of(number)
            self._update(number, device=str(cluster), memory_bytes=cluster.device.memory_bytes)
            self._record(number, outcome)
            traced = outcome.result
            if isinstance(traced, Traced):
                self._traced[number] = traced
                self._update(
                    number,
                    work=traced.work,
                    argument_elements=traced.argument_elements,
                    code=traced.code,
                )
                self._set_lower_bound_of(number)

    def _set_lower_bound_of(self, number: int) -> None:
        traced = self._traced[number]
        cluster = self._cluster_of(number)
        model = device_model(self._model, cluster.device)
        occupied = cluster.assuming(model.assumptions).with_room_for(traced.devices)
        split = traced.demands.seconds(occupied, model.roofline)
        peak_bytes = traced.demands.held
        fits = False if peak_bytes > cluster.device.memory_bytes else None
        seconds = max(split.values())
        self._update(number, seconds=seconds, split=split, peak_bytes=peak_bytes, fits=fits)

    def _viable(self) -> list[int]:
        """Returns the traced candidates that have not failed and may fit, lowest cost first."""
        numbers = [number for number in self._traced if is_viable(self.candidates[number])]
        return sorted(numbers, key=lambda number: cost_of(self.candidates[number]))

    def _size_classes(self) -> list[list[int]]:
        """Groups the viable candidates with those on their device that they are comparable to."""
        classes: dict[tuple[str, int], list[int]] = {}
        for number in self._viable():
            candidate = self.candidates[number]
            classes.setdefault((candidate.device, size_class(candidate)), []).append(number)
        return list(classes.values())

    # The second tier.

    def _contenders(self, places: int) -> list[int]:
        """Returns the candidates of the first tier that could take one of the first `places`.

        An estimate with unknown parts has no interval. It is itself only a lower bound, and so
        rules out nothing.
        """
        contenders = []
        for numbers in self._size_classes():
            members = [self.candidates[number] for number in numbers]
            upper_ends = sorted(cost_range(member)[1] for member in members if member.interval)
            limit = upper_ends[places - 1] if len(upper_ends) >= places else math.inf
            for number, member in zip(numbers, members, strict=True):
                if member.tier == BOUNDED and cost_of(member) <= limit:
                    contenders.append(number)
        return contenders

    def _estimate(self, numbers: list[int]) -> None:
        requests = []
        for number in numbers:
            key = self._traced[number].program
            requests.append(Request(jobs.compile_for_device, (number,), _COMPILE_SECONDS, key))
        for number, outcome in zip(numbers, self._dispatch("Estimating", requests), strict=True):
            self._update(number, tier=ESTIMATED)
            self._record(number, outcome)
            if isinstance(outcome.result, Compiled):
                self._compiled[number] = outcome.result
                self._set_estimate(number)

    def _set_estimate(self, number: int) -> None:
        source = _source_of(self._compiled[number])
        try:
            estimate = self._estimate_source(number, source)
        except InputError as error:
            self._update(number, failure=str(error))
            return
        self.candidates[number] = estimated(self.candidates[number], estimate)
        self._update(number)

    def _estimate_source(self, number: int, source: Source) -> Estimate:
        """Plans a candidate's compiled module, and predicts its time and memory."""
        cluster = self._cluster_of(number)
        model = device_model(self._model, cluster.device)
        plan = plan_of(source, cluster.assuming(model.assumptions))
        return estimate_plan(plan, model, self._units(number))

    def _units(self, number: int) -> JobUnits:
        candidate = self.candidates[number]
        model_flops = None
        if self._language_model:
            model_flops = self._language_model.setup(candidate.choice).tokens.model_flops
        return JobUnits(self._budget, candidate.work, model_flops)

    # The third tier.

    def _checked_finalists(self, count: int, *, check: bool) -> list[int]:
        """Returns the best `count` of each size class that run. One that fails makes room."""
        while True:
            self.estimate(count)
            finalists = []
            for numbers in self._size_classes():
                compiled = [number for number in numbers if number in self._compiled]
                compiled.sort(key=lambda number: merit(self.candidates[number]))
                finalists += compiled[:count]
            unchecked = [number for number in finalists if number not in self._checked]
            if not unchecked:
                return finalists

            number = unchecked[0]
            reference = self._reference_for(number) if check else number
            if reference in self._checked:
                self._check(number, reference)
            else:  # A reference must first show that it runs at all.
                self._check(reference, reference)

    def _reference_for(self, number: int) -> int:
        """Returns the first viable candidate whose arguments and results have the same shapes."""
        shapes = self._traced[number].shapes
        return min(other for other in self._viable() if self._traced[other].shapes == shapes)

    def _check(self, number: int, reference: int) -> None:
        """Runs a candidate, and compares its results with the reference's if that is another."""
        expected_seconds = sum(
            self._last_job_seconds[member] + (self.candidates[member].seconds or 0)
            for member in (number, reference)
        )
        base_seconds = _TRACE_SECONDS if reference in self._compiled else _COMPILE_SECONDS
        request = Request(
            jobs.check,
            arguments=(number, None if reference == number else reference),
            seconds=base_seconds + _PATIENCE * expected_seconds,
            key=(self._run_key(number), self._run_key(reference)),
        )
        (outcome,) = self._dispatch("Checking", [request])
        self._record(number, outcome)
        if outcome.result:
            self._checked.add(number)
        else:
            self._update(number, tier=RUN)

    def _run_key(self, number: int) -> tuple[str, str]:
        """Returns all that a run depends on. Its inputs decide its results, and some loops too."""
        return self._traced[number].program, self._traced[number].inputs

    def _timing_groups(self, numbers: list[int]) -> list[list[int]]:
        """Groups candidates to be timed together, as many as half of the memory holds."""
        groups: list[list[int]] = []
        free_bytes = 0.0
        for number in numbers:
            candidate = self.candidates[number]
            needed_bytes = peak_of(candidate)
            if not groups or len(groups[-1]) == _MOST_TIMED_TOGETHER or needed_bytes > free_bytes:
                groups.append([])
                free_bytes = candidate.memory_bytes / 2
            groups[-1].append(number)
            free_bytes -= needed_bytes
        return groups

    def _time(self, group: list[int]) -> dict[int, Timed]:
        """Times a group of candidates. If they fail together, each is tried alone."""
        group = sorted(group)
        expected_seconds = sum(self._last_job_seconds[number] for number in group)
        request = Request(
            jobs.time_together,
            arguments=(group,),
            seconds=_TRACE_SECONDS + _PATIENCE * expected_seconds,
            key=[self._run_key(number) for number in group],
        )
        (outcome,) = self._dispatch("Measuring", [request])
        if isinstance(outcome.result, Timings):
            return dict(zip(group, outcome.result.measurements, strict=True))
        if len(group) == 1:
            self._update(group[0], tier=RUN, failure=outcome.failure)
            return {}
        timed: dict[int, Timed] = {}
        for number in group:
            timed |= self._time([number])
        return timed

    def _learn(self, measurements: list[Timed]) -> None:
        """Updates the model with these profiles, and predicts every traced candidate anew."""
        if not measurements:
            return
        with tempfile.TemporaryDirectory(prefix="tpugraphs-") as folder:
            for place, measurement in enumerate(measurements):
                files = map(zlib.decompress, measurement.profile)
                write_timed_module(Path(folder, str(place)), files)
            self._model.update(folder, device=str(self._cluster_of(0)))
        for number in self._traced:
            if number in self._compiled:
                self._set_estimate(number)
            else:
                self._set_lower_bound_of(number)

    # All tiers.

    def _record(self, number: int, outcome: Outcome) -> None:
        """Notes how long a candidate's job took, and whether it failed."""
        self._last_job_seconds[number] = outcome.seconds
        self._update(number, failure=outcome.failure)

    def _update(self, number: int, **fields: Any) -> None:
        """Sets these fields of a candidate, and those that follow from its time."""
        candidate = replace(self.candidates[number], **fields)
        self.candidates[number] = with_totals(candidate, self._cluster_of(number), self._budget)


def _source_of(compiled: Compiled) -> Source:
    """Undoes what `jobs.compile_for_device` did to send a source between processes."""
    module_bytes = zlib.decompress(compiled.module)
    fields = dict(compiled)
    fields["module"] = messages.parse_trusted(protos.HloModuleProto, module_bytes)
    return Source(**fields)
