"""Says how fast a server answers, how many requests it holds, and what its tokens cost."""

from dataclasses import dataclass, replace
from math import exp, log
from typing import TYPE_CHECKING, Any

from scipy import optimize

from tpugraphs.base.arrays import amount_of
from tpugraphs.base.errors import InputError
from tpugraphs.base.report import Report
from tpugraphs.base.sections import KeyFigure, Section, Table
from tpugraphs.base.text import amount, counted, dollars, duration, interval_note, shares
from tpugraphs.serving import vllm, wording
from tpugraphs.serving.deployment import Demand, Deployment
from tpugraphs.serving.schedule import Pace, Replica
from tpugraphs.timing.time_model import TimeModel, with_engine_slowdown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from tpugraphs.serving.plots import Chart

_SECONDS_PER_HOUR = 3600
# A measured run that needs a larger factor than this on the engine is taken for a mistake.
_LARGEST_SLOWDOWN = 10
_LARGEST_SPEEDUP = 2
_LIMITS = {
    "demand": "which is all that it is given",
    "cache": "since its cache holds no more",
    "max_batch": "since max_batch allows no more",
    "chunk": "since the prompts fill every chunk",
}
_IN_JSON = (
    *("name", "device", "machines", "replicas", "chips", "mesh", "concurrency", "rate"),
    *("tokens_per_second", "time_to_first_token", "time_per_token", "decoding_step"),
    *("batch", "cache_batch", "limit", "split", "hourly_cost", "cost_per_million_tokens"),
    *("settings", "vllm", "unknown"),
)


@dataclass(frozen=True, eq=False, repr=False)
class ServingEstimate:
    """The predicted latency and throughput of a server, as `estimate_serving` returns them.

    Times are means, in seconds. Counts are those of the whole server, with all its replicas.
    Printing an estimate sums it up in a few sentences.

    Examples:
        >>> import tpugraphs as tg
        >>> estimate = tg.estimate_serving("llama-8b", device="gpu-h100")  # doctest: +SKIP
        >>> estimate.limit  # doctest: +SKIP
        'cache'
    """

    _deployment: Deployment
    _demand: Demand
    _pace: Pace

    @property
    def name(self) -> str:
        """The model's name."""
        return self._deployment.server.job.name

    @property
    def device(self) -> str:
        """The device or slice of one machine, as in "tpu-v6e:2x4"."""
        return str(self._deployment.server.cluster)

    @property
    def machines(self) -> int:
        """How many times `device` is needed. Only a plan has more than one."""
        return self._deployment.machines

    @property
    def replicas(self) -> int:
        """How many copies of the model answer requests side by side, on all machines."""
        return self._deployment.replicas

    @property
    def chips(self) -> int:
        """The number of chips in all machines."""
        return self._deployment.chips

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each axis of one machine's mesh that has more than one device."""
        return self._deployment.server.mesh

    @property
    def concurrency(self) -> float | None:
        """How many clients each have a request under way, or None if requests come at random."""
        return self._demand.concurrency

    @property
    def rate(self) -> float:
        """The requests that are answered in a second."""
        return self._pace.rate

    @property
    def tokens_per_second(self) -> float:
        """The throughput, in tokens of answers. Prompts take time, but are not counted in it."""
        return self.rate * self._deployment.server.job.answer

    @property
    def time_to_first_token(self) -> float:
        """The time from sending a request to the first token of its answer, with any queueing."""
        return self._pace.first_token

    @property
    def time_per_token(self) -> float:
        """The time of each further token, with the pauses for other requests' prompts."""
        return self._pace.per_token

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The ranges that hold the truth in 80% of cases, for a well-tuned engine.

        Its keys are "tokens_per_second", "time_to_first_token" and "time_per_token".
        """
        assumed = self._deployment.assumed
        half_widths = {
            "tokens_per_second": assumed.pace_half_width,
            "time_to_first_token": assumed.first_token_half_width,
            "time_per_token": assumed.pace_half_width,
        }
        return {
            name: (getattr(self, name) / exp(half_width), getattr(self, name) * exp(half_width))
            for name, half_width in half_widths.items()
        }

    @property
    def decoding_step(self) -> float:
        """The time of a step without prompts, which is about the median gap between two tokens."""
        return self._pace.decoding_step

    @property
    def batch(self) -> int:
        """How many requests the cache holds at once. It is the `concurrency`, if they all fit."""
        wanted = self.concurrency or self.rate * self._request_seconds
        return max(1, min(round(wanted), self.replicas * self._deployment.server.most_slots))

    @property
    def cache_batch(self) -> int:
        """How many whole requests the cache has room for, whatever the `concurrency`."""
        return self.replicas * self._deployment.server.cache_batch

    @property
    def limit(self) -> str:
        """What keeps the batch from growing: "demand", "cache", "max_batch" or "chunk"."""
        if self._pace.is_full_of_prompts:
            return "chunk"
        if self.batch == self.cache_batch:
            return "cache"
        is_full = self.batch == self.replicas * self._deployment.server.most_slots
        return "max_batch" if is_full else "demand"

    @property
    def split(self) -> dict[str, float]:
        """The share of the time that each part of a step takes, such as "attention" or "host"."""
        return self._pace.split

    @property
    def hourly_cost(self) -> float | None:
        """The dollars of an hour of all machines, or None without a price."""
        return self._deployment.hourly_cost

    @property
    def cost_per_million_tokens(self) -> float | None:
        """The cost of a million tokens of answers, with their prompts, if there is a price."""
        if self.hourly_cost is None:
            return None
        return 1e6 * self.hourly_cost / _SECONDS_PER_HOUR / self.tokens_per_second

    @property
    def settings(self) -> dict[str, Any]:
        """The lengths and the engine's settings, with the defaults filled in."""
        server = self._deployment.server
        lengths = {"prompt": server.job.prompt, "answer": server.job.answer}
        return lengths | wording.settings_of(server)

    @property
    def vllm(self) -> vllm.Flags:
        """The flags of `vllm serve` for one replica. One that takes no value has True."""
        return vllm.flags_of(self._deployment.server)

    @property
    def unknown(self) -> list[str]:
        """A sentence for each kernel whose cost is not known. With any, times are lower bounds."""
        return self._deployment.times.unknown

    def corrected_model(self, tokens_per_second: float) -> TimeModel:
        """Learns how much slower or faster your engine is, from one run of this very server.

        Args:
            tokens_per_second: the throughput of answers that you measured, at this concurrency.

        Returns:
            A new time model, to pass as `time_model=`. It corrects all estimates of serving on this
            kind of device, and no others.
        """
        measured = amount_of("the measured tokens a second", tokens_per_second)
        if self.concurrency is None:
            raise InputError("at a given rate, the throughput says nothing. Measure a concurrency.")
        deployment = self._deployment

        def log_error(slowdown: float) -> float:
            assumed = replace(deployment.assumed, engine_slowdown=slowdown)
            replica = Replica(deployment.server, deployment.times, assumed)
            pace = deployment.pace(self._demand, replica)
            assert pace is not None
            return log(pace.rate * deployment.server.job.answer / measured)

        least = 1 / _LARGEST_SPEEDUP
        if not log_error(least) > 0 > log_error(_LARGEST_SLOWDOWN):
            raise InputError(
                f"the measured {amount(measured)} tokens a second are too far from the estimate of "
                f"{amount(self.tokens_per_second)}. Count only the tokens of answers, for the "
                "whole server, and give the lengths and the concurrency that you ran."
            )
        slowdown = optimize.brentq(log_error, least, _LARGEST_SLOWDOWN)
        device = deployment.server.cluster.device
        return with_engine_slowdown(deployment.time_model, device, slowdown)

    def as_json(self) -> dict[str, Any]:
        """Converts the estimate to plain values.

        Returns:
            The dictionary that `tpugraphs serving --json` prints, with each attribute by its name.
        """
        result = {key: getattr(self, key) for key in _IN_JSON}
        return result | {"intervals": {key: list(ends) for key, ends in self.intervals.items()}}

    def plot(self) -> "Figure":
        """Draws both latencies against the throughput, as the number of clients grows.

        Returns:
            A Matplotlib figure.
        """
        return self._chart().figure()

    def report(self) -> Report:
        """Puts the estimate on a page, which is also what a notebook shows of it.

        Returns:
            A `Report`, whose `save` writes an HTML file.
        """
        deployment = self._deployment
        findings = list(wording.findings(deployment, self._demand, self._pace))
        details = [
            Section("With other numbers of clients", [self._sweep_table()]),
            Section("Findings", findings),
            wording.doubts_section(deployment),
        ]
        return Report(
            title=f"Serving {self.name} on {wording.machines_phrase(deployment)}",
            key_figures=key_figures(self),
            answer=Section("The answer", str(self).split("\n")),
            details=details,
            instructions=[wording.vllm_section(deployment)],
            assumed=wording.assumed_lines(deployment, self._demand),
            draw=lambda: self._chart().panels(),
        )

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def __repr__(self) -> str:
        server = self._deployment.server
        notes = {name: interval_note(ends, duration) for name, ends in self.intervals.items()}
        throughput = f"{amount(self.tokens_per_second)} tokens of answers a second"
        if (
            self.concurrency is None
        ):  # The throughput is then no prediction, but what was asked for.
            demand = f"{amount(self.rate)} requests a second"
        else:
            demand = counted(round(self.concurrency), "client")
            throughput += f" ({interval_note(self.intervals['tokens_per_second'], amount)})"
        lines = [
            f"{self.name} on {wording.machines_phrase(self._deployment)} serves {demand}, with "
            f"{wording.requests_phrase(server)}.",
            f"It gives {throughput}.",
            f"The first token takes {duration(self.time_to_first_token)} "
            f"({notes['time_to_first_token']}), and each further one "
            f"{duration(self.time_per_token)} ({notes['time_per_token']}).",
        ]
        if self.cost_per_million_tokens and self.hourly_cost:
            lines.append(
                f"At {dollars(self.hourly_cost)} an hour, a million tokens of answers cost "
                f"{dollars(self.cost_per_million_tokens)}, with their prompts counted."
            )
        lines += [
            f"It holds {counted(self.batch, 'request')} at once, {_LIMITS[self.limit]}.",
            wording.memory_sentence(server),
            f"Time by part: {shares(self.split)}.",
            wording.assumed_sentence(server),
        ]
        return "\n".join(lines)

    @property
    def _request_seconds(self) -> float:
        further_tokens = self._deployment.server.job.answer - 1
        return self.time_to_first_token + further_tokens * self.time_per_token

    def _with_clients(self, growth: int) -> list["ServingEstimate"]:
        """Returns estimates from one client for each replica up to a full batch, and this one."""
        most = self.replicas * self._deployment.server.most_slots
        rising = [self.replicas * growth**power for power in range(most.bit_length())]
        counts = {min(count, most) for count in rising} | {round(self.concurrency or 1)}
        demands = [Demand(count) for count in sorted(counts)]
        return [
            self
            if demand.concurrency == self.concurrency
            else estimate_of(self._deployment, demand)
            for demand in demands
        ]

    def _sweep_table(self) -> Table:
        titles = ["clients", "tokens/s", "first token", "per token"]
        if self.hourly_cost:
            titles.append("a million tokens")
        rows = [
            [
                f"{estimate.concurrency:,.0f}",
                amount(estimate.tokens_per_second),
                duration(estimate.time_to_first_token),
                duration(estimate.time_per_token),
                dollars(estimate.cost_per_million_tokens or 0),
            ][: len(titles)]
            for estimate in self._with_clients(growth=4)
        ]
        return Table(titles, rows)

    def _chart(self) -> "Chart":
        from tpugraphs.serving.plots import Chart, Point, Series  # Matplotlib is slow to import.

        def point_of(it: ServingEstimate) -> Point:
            note = f"{it.concurrency:,.0f}" if it.concurrency else ""
            return Point(it.tokens_per_second, it.time_to_first_token, it.time_per_token, note)

        points = [point_of(estimate) for estimate in self._with_clients(growth=2)]
        name = "a point for each number of clients"
        return Chart("tokens of answers a second", [Series(name, points, point_of(self))])


def estimate_of(deployment: Deployment, demand: Demand) -> ServingEstimate:
    """Returns the estimate for a demand with which the deployment can keep up."""
    pace = deployment.pace(demand)
    assert pace is not None
    return ServingEstimate(deployment, demand, pace)


def key_figures(estimate: ServingEstimate) -> list[KeyFigure]:
    """Returns the figures that head a report."""
    intervals = estimate.intervals
    throughput_note = f"{amount(estimate.rate)} requests a second"
    if estimate.concurrency:
        throughput_note = interval_note(intervals["tokens_per_second"], amount)
    figures = [
        KeyFigure(
            "First token",
            duration(estimate.time_to_first_token),
            interval_note(intervals["time_to_first_token"], duration),
        ),
        KeyFigure(
            "Each further token",
            duration(estimate.time_per_token),
            interval_note(intervals["time_per_token"], duration),
        ),
        KeyFigure("Tokens a second", amount(estimate.tokens_per_second), throughput_note),
    ]
    if estimate.cost_per_million_tokens:
        cost = dollars(estimate.cost_per_million_tokens)
        figures.append(KeyFigure("A million tokens", cost, "of answers, with their prompts"))
    return figures
