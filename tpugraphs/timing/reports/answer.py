"""Says how long a program takes, whether it fits, and where the time and the memory go."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from tpugraphs.base.errors import InputError
from tpugraphs.base.files import StrPath
from tpugraphs.base.formats import ESTIMATE
from tpugraphs.base.report import Report
from tpugraphs.base.sections import KeyFigure, Section
from tpugraphs.base.text import amount, dollars, duration, interval_note, shares, size
from tpugraphs.compiler.backend import Route
from tpugraphs.compiler.planning import Plan
from tpugraphs.data.profiles.profile import Profile
from tpugraphs.hardware.hosts import described_network, is_tight, more_memory_advice
from tpugraphs.timing.reports import tables
from tpugraphs.timing.reports.budget import JobUnits
from tpugraphs.timing.reports.diagnosis.blame import Blame, breakdown
from tpugraphs.timing.reports.diagnosis.buffers import BufferEstimate, buffer_rows
from tpugraphs.timing.reports.diagnosis.evidence import Evidence, Finding
from tpugraphs.timing.reports.diagnosis.findings import findings_of
from tpugraphs.timing.reports.kernel_rows import KernelEstimate
from tpugraphs.timing.reports.perfetto import write_trace
from tpugraphs.timing.reports.scenario import Scenario
from tpugraphs.xla.origins import line_checksums

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A measured time that is further from its estimate than this factor is taken for a mistake. The
# factor is squared for a device without a data sheet, whose rates are placeholders.
_LARGEST_ERROR_FACTOR = 10
_DEVICES_WITHOUT_DATA_SHEET = ("cpu", "gpu")
_PROPERTIES_IN_JSON = (
    "fits",
    "tight",
    "excess_bytes",
    "work",
    "work_per_second",
    "utilisation",
    "days",
    "cost",
)


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """The predicted time and memory of a program, as `estimate` returns them.

    Times are those of one call of the program, and bytes are those of one device. Printing an
    estimate sums it up in a few sentences.

    A compiler turns a program into kernels, each of which runs one op, or several fused ops. The
    estimate adds up the times of these kernels, less what overlaps.

    Attributes:
        name: the program's name.
        device: the device or slice that the estimate is for, as in "tpu-v5e:4x4".
        route: "compiled" if the kernels come from XLA's compiler, or "predicted" if tpugraphs has
            predicted which kernels the compiler would make.
        checked: whether the time model has learned from any measurements of this kind of device. It
            does not mean that this program was measured.
        seconds: the likeliest time of a call.
        interval: a range of seconds that holds the true time in 80% of cases, provided that
            nothing is `unknown`.
        peak_bytes: the most memory that is in use at once.
        peak_interval: a range of bytes in which the real peak should lie. Both ends equal
            `peak_bytes` if the `route` is "compiled".
        memory_bytes: the memory that JAX offers a program on this device.
        split: the seconds that go to kernels whose limiting resource is the "matrix" unit, the
            "vector" unit, "memory" or the "network", and to the call's "overhead". They add up to
            `seconds`.
        kernels: the program's kernels, as a list of `KernelEstimate`. Those that add most to the
            time come first.
        unknown: the parts of the program whose cost is not known. Each is a dictionary with a
            "name", a "source" and a "cause". If there are any, `seconds` is only a lower bound.
        slices: how many slices the program runs on. `device` describes one of them.
        network_seconds: how long all transfers between devices take. Some run beside other
            kernels, so only `split["network"]` of this time is added to the call.
        scenario: the `Scenario` that the estimate rests on: the program's options, its mesh, the
            prices and so on.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import tpugraphs as tg
        >>> matrix = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
        >>> estimate = tg.estimate(jnp.matmul, matrix, matrix, device="tpu-v5e")
        >>> estimate.fits, estimate.peak_bytes // 2**20
        (True, 96)
        >>> low, high = estimate.interval
        >>> low < estimate.seconds < high
        True
        >>> max(estimate.split, key=estimate.split.get)
        'matrix'
    """

    name: str
    device: str
    route: Route
    checked: bool
    seconds: float
    interval: tuple[float, float]
    peak_bytes: int
    peak_interval: tuple[int, int]
    memory_bytes: int
    split: dict[str, float]
    kernels: list[KernelEstimate]
    unknown: list[dict[str, str | None]]
    slices: int
    network_seconds: float
    scenario: Scenario
    _evidence: Evidence
    _units: JobUnits

    @property
    def fits(self) -> bool:
        """Whether even the upper end of `peak_interval` is within what JAX offers a program."""
        return not self.excess_bytes

    @property
    def tight(self) -> bool:
        """Whether the program fits with less than a tenth of the memory to spare.

        A predicted peak is often several percent off, so such a program may not fit in fact.
        """
        return self.fits and is_tight(self.peak_bytes, self.memory_bytes)

    @property
    def excess_bytes(self) -> int:
        """The bytes by which `peak_interval` ends beyond the memory, or 0 if the program fits."""
        return max(0, self.peak_interval[1] - self.memory_bytes)

    @property
    def memory_advice(self) -> str:
        """Advice on how to let JAX take enough of a GPU's memory for the program to fit.

        The text is empty if the program fits already, or if no setting would make it fit.
        """
        return more_memory_advice(self.peak_interval[1], self._plan.cluster.device)

    @property
    def work(self) -> float | None:
        """The work that one call does, such as its tokens, or None if that is not known.

        A `Transformer` states its work. For any other program, give `work` to `estimate`.
        """
        return self._units.work

    @property
    def days(self) -> float | None:
        """How many days the whole job takes, or None if `estimate` was given no `tokens`."""
        return self._units.budget.days(self.seconds, self.work)

    @property
    def cost(self) -> float | None:
        """The dollars that the whole job costs, or None if `estimate` was given no `prices`.

        Without `tokens`, which says how large the job is, this is the cost of one call.
        """
        return self._units.budget.cost(self._plan.cluster, self.seconds, self.work)

    @property
    def work_per_second(self) -> float | None:
        """The throughput of all devices together, or None if the `work` is not known.

        For a `Transformer`, it is in tokens a second.
        """
        if self.work is None:
            return None
        return self.work / self.seconds

    @property
    def utilisation(self) -> float:
        """The model FLOPs utilisation (MFU), as a share of the slice's peak rate in bfloat16.

        Model FLOPs are those of the program's matmuls, without padding and recomputation.
        """
        cluster = self._plan.cluster
        return self._model_flops() / (self.seconds * cluster.size * cluster.device.matrix_flops)

    @cached_property
    def buffers(self) -> list[BufferEstimate]:
        """The arrays that are alive at the peak, each as a `BufferEstimate`, largest first."""
        return buffer_rows(self._plan, self._evidence.flow)

    @cached_property
    def findings(self) -> list[Finding]:
        """Up to three changes to the program that would pay, each as a `Finding`, best first.

        A change is listed if it would save at least 5% of the time, or at least 10% of the peak of
        memory and 1 MiB.
        """
        return findings_of(self._evidence)

    def by(self, *keys: str) -> pd.DataFrame:
        """Breaks the time down by the phase of a training step, by module or by line of source.

        The phases are "forward", "recomputation", "backward" and "optimiser". A module is the path
        of the classes and named scopes that a kernel comes from, as in "Block/gate". The call's
        overhead is shared out over the rows, so that they add up to `seconds`.

        Args:
            *keys: one or more of "phase", "module" and "line".

        Returns:
            A table with the keys as its index, and the columns `seconds` and `share`. The row that
            takes longest comes first.

        Examples:
            >>> import jax.numpy as jnp
            >>> import tpugraphs as tg
            >>> estimate = tg.estimate(jnp.tanh, jnp.ones(1024), device="tpu-v5e")
            >>> estimate.by("phase").share.to_dict()
            {'forward': 1.0}
        """
        return breakdown(self._evidence.seconds_by_blame, keys)

    def as_json(self) -> dict[str, Any]:
        """Converts the estimate to plain values.

        Returns:
            The dictionary that `tpugraphs estimate --json` prints. The attributes of the
            `scenario` stand beside those of the estimate.
        """
        result: dict[str, Any] = {"format_version": ESTIMATE.version}
        for field in fields(self):
            if not field.name.startswith("_") and field.name != "scenario":
                result[field.name] = getattr(self, field.name)
        result["interval"] = list(self.interval)
        result["peak_interval"] = list(self.peak_interval)
        for name in _PROPERTIES_IN_JSON:
            result[name] = getattr(self, name)
        for name in ("kernels", "buffers", "findings"):
            result[name] = [dict(vars(row)) for row in getattr(self, name)]
        result |= self.scenario.as_json()
        result["by"] = {key: self.by(key).seconds.to_dict() for key in Blame._fields}
        rows_with_sources = result["kernels"] + result["buffers"]
        result["line_checksums"] = line_checksums(row["source"] for row in rows_with_sources)
        return result

    def measured(self, seconds: float) -> Profile:
        """Pairs this program with the time that a call really took.

        Args:
            seconds: the time of one whole call, after it has compiled. Wait for the call's result
                with `block_until_ready`.

        Returns:
            A `Profile` from which `TimeModel.update` can correct later estimates.

        Raises:
            InputError: if the program has `unknown` parts, or if the time is too far from the
                estimate to be true.

        Examples:
            >>> import jax.numpy as jnp
            >>> import tpugraphs as tg
            >>> estimate = tg.estimate(jnp.tanh, jnp.ones(1024), device="tpu-v5e")
            >>> profile = estimate.measured(1.2 * estimate.seconds)
            >>> model = tg.TimeModel.pretrained().update([profile])  # doctest: +SKIP
        """
        if not 0 < seconds < math.inf:
            raise InputError(f"the measured time is {seconds}. Give seconds above 0.")
        if self.unknown:
            raise InputError(
                "the program has parts of unknown cost, so its time can teach nothing."
            )
        self._require_plausible(seconds)
        return Profile(
            self.name, self.device, seconds, {}, self._plan.schedule, ran_on=self._plan.cluster
        )

    def plot(self) -> "Figure":
        """Draws the kernels under the device's roofline, their times, and the memory in use.

        Returns:
            A Matplotlib figure with those three panels.
        """
        from tpugraphs.timing.reports.plots import plot_estimate  # Matplotlib is slow to import.

        return plot_estimate(self.name, self.kernels, self._evidence)

    def save_trace(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Writes the predicted timeline as a trace, which https://ui.perfetto.dev opens.

        Args:
            path: the JSON file to write. It is compressed if its name ends in ".gz".
            overwrite: whether to replace whatever file is there. Otherwise a file is replaced only
                if tpugraphs recognises it as a trace or a plot of its own.
        """
        title = f"{self.device} (predicted)"
        timeline = self._evidence.prediction.timeline
        write_trace(Path(path).expanduser(), title, timeline, overwrite=overwrite)

    def report(self, *, by: Sequence[str] = (), top: int = 10) -> Report:
        """Puts the estimate on a page, which is also what a notebook shows of it.

        Args:
            by: keys as for the method `by`. If there are any, the time is listed by them, and not
                by kernel.
            top: how many rows the table of times has.

        Returns:
            A `Report`, whose `save` writes an HTML file.
        """
        times = []
        if top and by:
            times.append(tables.breakdown_table(self.by(*by), top))
        elif top:
            times.append(tables.kernel_table(self.kernels, top))
        buffers = [] if self.fits else [tables.buffer_table(self.buffers)]
        findings = tables.finding_paragraphs(self.findings, self.seconds, self.peak_bytes)
        unmeasured = None if self.checked else self._plan.cluster.device.name
        return Report(
            title=f"{self.name} on {self._plan.cluster}",
            key_figures=list(self._key_figures()),
            answer=Section("The answer", [*str(self).split("\n"), *self._share_sentences()]),
            details=[
                Section("Where the time goes", times),
                Section("Where the memory goes", buffers),
                Section("Findings", findings),
                Section("How far to trust it", tables.doubts(self.route, unmeasured, self.unknown)),
            ],
            instructions=[],
            assumed={"devices": str(self._plan.cluster)} | self.scenario.as_text(),
            draw=self._panels,
        )

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def __repr__(self) -> str:
        lines = [
            self._time_sentence(),
            self._memory_sentence(),
            self.memory_advice,
            *self._throughput_and_cost_sentences(),
            str(self.scenario),
        ]
        if any(work.crosses_hosts for work in self._evidence.workload.works):
            lines.append(described_network(self._plan.cluster))
        return "\n".join(line for line in lines if line)

    @property
    def _plan(self) -> Plan:
        return self._evidence.plan

    def _model_flops(self) -> float:
        """Returns the FLOPs of one call on all devices, without padding and recomputation."""
        if self._units.model_flops:
            return self._units.model_flops
        flops_per_device = sum(
            runs * self._evidence.work(kernel).flops
            for kernel, runs in self._evidence.runs.items()
            if kernel.origin.gradient_pass != "recomputation"
        )
        devices = self._plan.devices or self._plan.cluster.size
        return devices * flops_per_device

    def _panels(self) -> dict[str, "Figure"]:
        from tpugraphs.timing.reports.plots import estimate_panels  # Matplotlib is slow to import.

        return estimate_panels(self.kernels, self._evidence)

    def _key_figures(self) -> Iterator[KeyFigure]:
        doubt = "at least" if self.unknown else interval_note(self.interval, duration)
        yield KeyFigure("Time", duration(self.seconds), doubt)
        verdict = "fits" if self.fits else "does not fit"
        yield KeyFigure("Peak", size(self.peak_bytes), f"{verdict} in {size(self.memory_bytes)}")
        at_most = "at most" if self.unknown else ""
        at_least = "at least" if self.unknown else ""
        yield KeyFigure("Utilisation", f"{self.utilisation:.0%}", at_most)
        if self.days:
            yield KeyFigure("Days", amount(self.days), at_least)
        if self.cost:
            yield KeyFigure("Cost" if self.days else "Cost of a call", dollars(self.cost), at_least)

    def _share_sentences(self) -> Iterator[str]:
        phases = self.by("phase")
        if len(phases) > 1:
            yield f"Time by phase: {shares(dict(zip(phases.index, phases.seconds, strict=True)))}."
        yield f"Time by what bounds it: {shares(self.split)}."
        if self.network_seconds:
            total = duration(self.network_seconds)
            exposed = duration(self.split["network"])
            yield f"Transfers take {total}, of which {exposed} is not hidden behind other work."

    def _time_sentence(self) -> str:
        if self.unknown:
            time = f"at least {duration(self.seconds)}"
        else:
            time = f"{duration(self.seconds)} ({interval_note(self.interval, duration)})"
        return f"{self.name} on {self._plan.cluster} takes {time}."

    def _memory_sentence(self) -> str:
        peak = f"Its peak of {size(self.peak_bytes)}"
        if self._plan.cluster.device.platform == "gpu":
            room = f"the {size(self.memory_bytes)} that JAX takes of a card"
        else:
            room = f"the {size(self.memory_bytes)} of a device"
        if self.peak_bytes > self.memory_bytes:
            return f"{peak} is {size(self.peak_bytes - self.memory_bytes)} more than {room}."
        if not self.fits:
            highest = size(self.peak_interval[1])
            return f"{peak} may in fact reach {highest}, so it does not safely fit in {room}."
        if self.tight:
            spare = size(self.memory_bytes - self.peak_bytes)
            return f"{peak} leaves only {spare} of {room}. That is tight, and it may not fit."
        return f"{peak} fits in {room}."

    def _throughput_and_cost_sentences(self) -> Iterator[str]:
        at_most = "at most " if self.unknown else ""
        at_least = "at least " if self.unknown else ""
        if self.work_per_second:
            unit = "tokens" if self._units.model_flops else "units of work"
            yield (
                f"That is {at_most}{amount(self.work_per_second)} {unit} a second, at a "
                f"utilisation of {self.utilisation:.0%}."
            )
        if self.days:
            job = f"The job takes {at_least}{amount(self.days)} days"
            if self.cost:
                job += f", and costs {at_least}{dollars(self.cost)}"
            yield f"{job}."
        elif self.cost:
            yield f"A call costs {at_least}{dollars(self.cost)}."

    def _require_plausible(self, seconds: float) -> None:
        """Refuses a measured time that cannot be true.

        A time in the wrong unit, or of a call that was not awaited, would spoil the time model.
        """
        device = self._plan.cluster.device
        has_data_sheet = device.name not in _DEVICES_WITHOUT_DATA_SHEET
        seconds_at_peak = sum(
            runs * self._evidence.work(kernel).matrix_seconds
            for kernel, runs in self._evidence.runs.items()
        )
        ratio = seconds / self.seconds
        error_factor = max(ratio, 1 / ratio)
        largest_factor = _LARGEST_ERROR_FACTOR if has_data_sheet else _LARGEST_ERROR_FACTOR**2

        if has_data_sheet and seconds < seconds_at_peak:
            cause = f"would mean {seconds_at_peak / seconds:,.0%} of the peak rate of {device.name}"
        elif error_factor > largest_factor:
            direction = "slow" if ratio > 1 else "fast"
            cause = (
                f"is {amount(error_factor)} times as {direction} as the estimate of "
                f"{duration(self.seconds)}"
            )
        else:
            return
        raise InputError(
            f"the measured time of {duration(seconds)} {cause}. Give the seconds of one whole "
            "call, after it has compiled, and wait for its result with block_until_ready."
        )
