"""The estimate of a script's step, which adds up those of the programs that the step calls."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from tpugraphs.base.errors import first_few
from tpugraphs.base.text import size
from tpugraphs.data.profiles.profile import Profile
from tpugraphs.timing.reports.answer import Estimate
from tpugraphs.timing.reports.diagnosis.blame import Blame, breakdown
from tpugraphs.timing.reports.diagnosis.buffers import BufferEstimate
from tpugraphs.timing.reports.diagnosis.evidence import Finding
from tpugraphs.timing.reports.diagnosis.findings import worthwhile

_PROGRAMS_NAMED = 4


@dataclass(frozen=True)
class ScriptRun:
    """What a script did on the way to its step, as `ScriptEstimate.run` holds it.

    Attributes:
        arguments: the script's command line.
        calls: how often one step calls each of its programs, by the function's name.
        argument_elements: how many numbers the arguments of the step's first program hold.
        batch: the type and the sizes of the argument that seems to be the batch, as in
            "int32[256,2048]", or None if none does.
        is_on_several_hosts: whether a real job on these devices may have several processes.
        initialisation_bytes: the most that the script's arrays took of one device before the step.
            The temporaries of the programs that made them are not counted.
        warnings: the reasons for which a real run may differ from this one, or may fail.

    Examples:
        >>> import tpugraphs as tg
        >>> tg.estimate_script("train.py", device="tpu-v5e").run.calls  # doctest: +SKIP
        {'compute_gradients': 4, 'apply_gradients': 1}
    """

    arguments: list[str]
    calls: dict[str, int]
    argument_elements: int
    batch: str | None
    is_on_several_hosts: bool
    initialisation_bytes: int
    warnings: list[str]


class Part(NamedTuple):
    """One of a step's programs, with the estimate of one call of it."""

    name: str
    calls: int
    estimate: Estimate

    @property
    def seconds(self) -> float:
        """The time of all its calls in one step."""
        return self.calls * self.estimate.seconds


@dataclass(frozen=True, eq=False, repr=False)
class ScriptEstimate(Estimate):
    """The `Estimate` of one step of a script, as `estimate_script` returns it.

    If the step calls several programs, its times, kernels and findings are those of all calls
    together, and its peak is the highest of theirs. The timeline in `plot` and `save_trace` is then
    that of the program that takes longest. The peak includes the arrays that the script keeps on a
    device beside those that the step reads.

    Attributes:
        run: a `ScriptRun`, which says what the script did.

    Examples:
        >>> import tpugraphs as tg
        >>> estimate = tg.estimate_script("train.py", device="tpu-v5e")  # doctest: +SKIP
        >>> estimate.fits and estimate.initialisation_fits  # doctest: +SKIP
        True
    """

    run: ScriptRun
    _parts: list[Part]

    @property
    def initialisation_fits(self) -> bool:
        """Whether the arrays that the script makes before its step fit in a device's memory."""
        return self.run.initialisation_bytes <= self.memory_bytes

    @cached_property
    def buffers(self) -> list[BufferEstimate]:
        return max(self._parts, key=lambda part: part.estimate.peak_bytes).estimate.buffers

    @cached_property
    def findings(self) -> list[Finding]:
        findings = []
        for part in self._parts:
            # Saving memory in one program helps only until another program's peak is the highest.
            peaks = [other.estimate.peak_bytes for other in self._parts if other is not part]
            most_saved = max(0, part.estimate.peak_bytes - max(peaks, default=0))
            for finding in part.estimate.findings:
                seconds = part.calls * finding.seconds
                saved_bytes = min(finding.bytes, most_saved)
                findings.append(replace(finding, seconds=seconds, bytes=saved_bytes))
        return worthwhile(findings, self.seconds, self.peak_bytes)

    def by(self, *keys: str) -> pd.DataFrame:
        seconds: dict[Blame, float] = defaultdict(float)
        has_gradient = any(_takes_gradient(part) for part in self._parts)
        for part in self._parts:
            is_optimiser = has_gradient and not _takes_gradient(part)
            table = part.estimate.by(*Blame._fields)
            for names, blamed_seconds in zip(table.index, table.seconds, strict=True):
                blame = Blame(*names)
                if is_optimiser:
                    blame = blame._replace(phase="optimiser")
                seconds[blame] += part.calls * blamed_seconds
        return breakdown(seconds, keys)

    def as_json(self) -> dict[str, Any]:
        run = vars(self.run) | {"initialisation_fits": self.initialisation_fits}
        return super().as_json() | {"run": run}

    def measured(self, seconds: float) -> Profile:
        # A profile is of one program, so the longest stands for the step, with its share of it.
        longest = _longest(self._parts).estimate
        return longest.measured(seconds * longest.seconds / self.seconds)

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *self._run_sentences()])

    def _model_flops(self) -> float:
        return sum(part.calls * part.estimate._model_flops() for part in self._parts)

    def _run_sentences(self) -> Iterator[str]:
        calls = [
            name if count == 1 else f"{name}, {count:,} times"
            for name, count in self.run.calls.items()
        ]
        batch = f", on a batch of {self.run.batch}" if self.run.batch else ""
        if batch and self.run.is_on_several_hosts:
            batch += " for all hosts together"
        yield f"The step is {first_few(calls, _PROGRAMS_NAMED)}{batch}."
        if not self.initialisation_fits:
            needed = size(self.run.initialisation_bytes)
            yield f"Its initialisation needs {needed} of one device, and would not fit."


def added_up(name: str, parts: Sequence[Part], run: ScriptRun) -> ScriptEstimate:
    """Returns the estimate of a step that makes these calls one after another."""
    longest = _longest(parts).estimate
    estimates = [part.estimate for part in parts]
    kernels = [
        replace(row, count=part.calls * row.count, total_seconds=part.calls * row.total_seconds)
        for part in parts
        for row in part.estimate.kernels
    ]

    def total(seconds_of: Callable[..., float]) -> float:
        return sum(part.calls * seconds_of(part.estimate) for part in parts)

    totals: dict[str, Any] = {
        "name": name,
        "seconds": total(lambda it: it.seconds),
        "interval": (total(lambda it: it.interval[0]), total(lambda it: it.interval[1])),
        "peak_bytes": max(estimate.peak_bytes for estimate in estimates),
        "peak_interval": (
            max(estimate.peak_interval[0] for estimate in estimates),
            max(estimate.peak_interval[1] for estimate in estimates),
        ),
        "split": {bound: total(lambda it, key=bound: it.split[key]) for bound in longest.split},
        "kernels": sorted(kernels, key=lambda row: -row.total_seconds),
        "unknown": [unknown for estimate in estimates for unknown in estimate.unknown],
        "network_seconds": total(lambda it: it.network_seconds),
    }
    of_longest = {field.name: getattr(longest, field.name) for field in fields(Estimate)}
    return ScriptEstimate(**of_longest | totals, run=run, _parts=list(parts))


def _longest(parts: Sequence[Part]) -> Part:
    return max(parts, key=lambda part: part.seconds)


def _takes_gradient(part: Part) -> bool:
    return "backward" in part.estimate.by("phase").index
