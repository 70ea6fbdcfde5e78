"""The outcome of a search for the cheapest way to serve a model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tpugraphs.base.report import Report
from tpugraphs.base.sections import Block, KeyFigure, Section, Table
from tpugraphs.base.text import amount, counted, dollars, duration
from tpugraphs.hardware.slices import MOST_DEVICES
from tpugraphs.serving import wording
from tpugraphs.serving.answer import ServingEstimate, key_figures
from tpugraphs.serving.deployment import Demand
from tpugraphs.serving.schedule import Pace
from tpugraphs.serving.search import Search, Trial

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from tpugraphs.serving.plots import Chart

# For each target, this has the attribute of an estimate that must meet it, and its name in words.
_ATTRIBUTES = {"first_token": "time_to_first_token", "per_token": "time_per_token"}
_WORDS = {"first_token": "the first token", "per_token": "each further token"}
_PLOTTED_LOADS = np.linspace(0.02, 0.96, 24)  # These are shares of a server's highest rate.
_SECONDS_PER_HOUR = 3600


@dataclass(frozen=True, eq=False, repr=False)
class ServingPlan:
    """The ways to serve a model that were tried, as `plan_serving` returns them.

    Printing a plan names the cheapest, or says which target is missed and by how much.

    Attributes:
        shortages: a sentence for each device on which no cache can hold a request.

    Examples:
        >>> import tpugraphs as tg
        >>> plan = tg.plan_serving("llama-8b", device="gpu-h100", rate=100)  # doctest: +SKIP
        >>> plan.best is plan.candidates[0], plan.missed  # doctest: +SKIP
        (True, {})
    """

    shortages: list[str]
    _search: Search
    _trials: list[Trial]

    @cached_property
    def candidates(self) -> list[ServingEstimate]:
        """A `ServingEstimate` for each layout, on as many machines as it needs, cheapest first.

        Those that miss a target come last, each with a lone request on one machine.
        """
        return [ServingEstimate(it.deployment, it.demand, it.pace) for it in self._trials]

    @property
    def best(self) -> ServingEstimate | None:
        """The cheapest candidate that meets the targets, or None if none does."""
        return self.candidates[0] if self._trials[0].meets_targets else None

    @property
    def smallest(self) -> ServingEstimate:
        """The candidate with the smallest replica that holds a request, whatever the targets."""
        return min(self.candidates, key=lambda candidate: candidate.chips / candidate.replicas)

    @property
    def missed(self) -> dict[str, float]:
        """The share by which the closest candidate is slower than each target that it misses.

        Its keys may be "time_to_first_token" and "time_per_token". With a `best`, it is empty.
        """
        excess = self._search.targets.excess(self._trials[0].pace)
        return {_ATTRIBUTES[name]: share for name, share in excess.items()}

    def as_json(self) -> dict[str, Any]:
        """Converts the plan to plain values.

        Returns:
            The dictionary that `tpugraphs serving --json` prints for a plan.
        """
        targets = self._search.targets._asdict()
        candidates = [
            candidate.as_json() | {"meets_targets": trial.meets_targets}
            for candidate, trial in zip(self.candidates, self._trials, strict=True)
        ]
        return {
            "targets": {_ATTRIBUTES[name]: seconds for name, seconds in targets.items()},
            "best": candidates[0] if self.best else None,
            "smallest": candidates[self.candidates.index(self.smallest)],
            "missed": self.missed,
            "candidates": candidates,
            "shortages": self.shortages,
        }

    def plot(self) -> "Figure":
        """Draws both latencies against the throughput for the money, with a line for each layout.

        Returns:
            A Matplotlib figure.
        """
        return self._chart().figure()

    def report(self) -> Report:
        """Puts the plan on a page, which is also what a notebook shows of it.

        Returns:
            A `Report`, whose `save` writes an HTML file.
        """
        first = self._trials[0]
        deployment = first.deployment
        machines = wording.machines_phrase(deployment)
        headline = KeyFigure("No plan meets the targets", machines, "comes closest")
        if self.best:
            headline = KeyFigure("Hardware", machines, counted(deployment.replicas, "replica"))
        assumed = {"targets": self._targets_phrase() or "none"}
        return Report(
            title=f"A plan for serving {self._search.job.name}",
            key_figures=[headline, *key_figures(self.candidates[0])],
            answer=Section("The answer", str(self).split("\n")),
            details=[
                Section("All layouts that were tried", self._table_blocks()),
                Section("Findings", list(self._findings())),
                wording.doubts_section(deployment),
            ],
            instructions=[wording.vllm_section(deployment)] if self.best else [],
            assumed=assumed | wording.assumed_lines(deployment, self._search.demand or Demand()),
            draw=lambda: self._chart().panels(),
        )

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def __repr__(self) -> str:
        if self.best is None:
            return "\n".join(self._miss_sentences())
        deployment = self._trials[0].deployment
        verdict = "Cheapest" if self.best.hourly_cost else "Fewest chips"
        if self._search.demand is None:
            verdict += " for each token"
        replicas = counted(deployment.replicas, "replica")
        headline = f"{verdict}: {wording.machines_phrase(deployment)}, with {replicas}."
        if any(self._search.targets):
            headline += f" It meets {self._targets_phrase()}."
        return f"{headline}\n{self.best}"

    def _targets_phrase(self) -> str:
        targets = self._search.targets._asdict().items()
        return " and ".join(
            f"{duration(most)} for {_WORDS[name]}" for name, most in targets if most
        )

    def _miss_sentences(self) -> Iterator[str]:
        closest = self._trials[0]
        server = closest.deployment.server
        excess = self._search.targets.excess(closest.pace)
        if not excess:
            yield f"No plan meets the targets with at most {MOST_DEVICES:,} devices, the limit."
        else:
            devices = counted(server.layout.devices, "device")
            closest_replica = f"A replica of {devices} on {server.cluster}"
            yield f"No plan meets the targets. {closest_replica} comes closest."
        for name, share in excess.items():
            yield (
                f"Even for a lone request, {_WORDS[name]} takes "
                f"{duration(getattr(closest.pace, name))}, which is {share:.0%} more than the "
                f"target of {duration(getattr(self._search.targets, name))}."
            )
        yield wording.assumed_sentence(server)

    def _table_blocks(self) -> list[Block]:
        has_prices = bool(self._search.budget.prices)
        money = ["an hour", "a million"] if has_prices else ["chips", "tokens/s"]
        rows = []
        for candidate, trial in zip(self.candidates, self._trials, strict=True):
            excess = self._search.targets.excess(trial.pace)
            row = [wording.machines_phrase(trial.deployment)]
            row.append(wording.layout_phrase(trial.deployment.server))
            for name in _WORDS:
                row.append(duration(getattr(trial.pace, name)) + ("!" if name in excess else ""))
            if not trial.meets_targets:
                row += ["-", "-"]
            elif candidate.hourly_cost and candidate.cost_per_million_tokens:
                row += [dollars(candidate.hourly_cost), dollars(candidate.cost_per_million_tokens)]
            else:
                row += [f"{candidate.chips:,}", amount(candidate.tokens_per_second)]
            rows.append(row)

        table = Table(["machines", "a replica", "first token", "per token", *money], rows)
        notes = [*self._smallest_sentences(), *self.shortages]
        if any("!" in cell for row in rows for cell in row[2:]):
            notes.insert(0, "! misses its target even for a lone request.")
        return [table, "", *notes]

    def _smallest_sentences(self) -> Iterator[str]:
        smallest: dict[str, str] = {}
        servers = [trial.deployment.server for trial in self._trials]
        for server in sorted(servers, key=lambda server: server.layout.devices):
            smallest.setdefault(server.cluster.device.name, str(server.cluster))
        yield f"The smallest that fits is {' or '.join(smallest.values())}."

    def _findings(self) -> Iterator[str]:
        if self.best is None:
            return
        for name, most in self._search.targets._asdict().items():
            _, highest = self.best.intervals[_ATTRIBUTES[name]]
            if most and highest > most:
                yield (
                    f"The interval for {_WORDS[name]} reaches {duration(highest)}, which is past "
                    "the target. Measure one replica before you book the rest."
                )
        deployment = self._trials[0].deployment
        if self.best.concurrency is None:
            highest_rate = deployment.replicas * deployment.replica.highest_rate
            yield (
                f"These machines cannot answer more than {amount(highest_rate)} requests a second, "
                f"so they run at {self.best.rate / highest_rate:.0%} of their limit."
            )

    def _chart(self) -> "Chart":
        from tpugraphs.serving.plots import Chart, Point, Series  # Matplotlib is slow to import.

        def point_of(trial: Trial, pace: Pace) -> Point:
            hourly_cost = trial.deployment.hourly_cost
            spent = hourly_cost / _SECONDS_PER_HOUR if hourly_cost else trial.deployment.chips
            throughput = pace.rate * self._search.job.answer / spent
            return Point(throughput, pace.first_token, pace.per_token)

        series = []
        for trial in self._trials:
            deployment = trial.deployment
            highest = deployment.replicas * deployment.replica.highest_rate
            paces = [deployment.pace(Demand(rate=load * highest)) for load in _PLOTTED_LOADS]
            points = [point_of(trial, pace) for pace in paces if pace]
            layout = wording.layout_phrase(deployment.server).strip("-")
            name = f"{deployment.server.replica_cluster} {layout}"
            chosen = point_of(trial, trial.pace) if trial.meets_targets else None
            series.append(Series(name, points, chosen))
        unit = "for a dollar" if self._search.budget.prices else "a second, for each chip"
        return Chart(f"tokens of answers {unit}", series, *self._search.targets)
