"""The outcome of a comparison: its candidates in order, and its winner."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tpugraphs.base.report import Report
from tpugraphs.base.sections import Section
from tpugraphs.base.text import amount, duration
from tpugraphs.comparing import choices, reasons, tables
from tpugraphs.comparing.choices import DEVICE, MESH, Choice, cells, described
from tpugraphs.comparing.plans import settings
from tpugraphs.comparing.plans.maxtext import maxtext_obstacle, maxtext_settings
from tpugraphs.comparing.standing import (
    Candidate,
    frontier,
    is_lower_bound,
    is_viable,
    peak_of,
    seconds_of,
    size_class,
)
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.transformer.builder import LanguageModel
from tpugraphs.programs.transformer.setup import Setup
from tpugraphs.timing.reports.budget import Budget
from tpugraphs.timing.reports.scenario import prices_as_text
from tpugraphs.timing.time_model import TimeModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The variants of a program in order, as `compare` returns them.

    Printing a comparison names the winner and says why it wins.

    Attributes:
        candidates: every `Candidate` that was tried. The best comes first. Those that do not fit
            come after those that do, and those that failed come last.
        model: the `TimeModel` that made the estimates, which has learned from any measurements.

    Examples:
        >>> import tpugraphs as tg
        >>> model = tg.Transformer(4, 2048, 16, 4, 128, 8192, 32768)
        >>> comparison = tg.compare(model.build, device="tpu-v6e:2x2")  # doctest: +SKIP
        >>> comparison.device  # doctest: +SKIP
        'tpu-v6e:2x2'
        >>> comparison.best == comparison.candidates[0].choice  # doctest: +SKIP
        True
    """

    candidates: list[Candidate]
    model: TimeModel
    _clusters: dict[str, Slice]
    _language_model: LanguageModel | None
    _is_search: bool
    _budget: Budget

    @property
    def device(self) -> str:
        """The device or slice of the first candidate, as in "tpu-v5e:4x4"."""
        return self.candidates[0].device

    @property
    def memory_bytes(self) -> int:
        """The memory that a program can use on one chip of `device`."""
        return self.candidates[0].memory_bytes

    @property
    def best(self) -> Choice | None:
        """The winner's `choice`: its value of each option, and its mesh.

        It is None if no candidate fits and works. It is also None if the candidates' arguments
        differ in size and `build` states no work, since their times then cannot be compared.
        """
        classes = {size_class(candidate) for candidate in self.candidates if is_viable(candidate)}
        return self.candidates[0].choice if len(classes) == 1 else None

    @property
    def code(self) -> str | None:
        """Python for the winner's sharding, or None if the sharding is your own.

        For a proposed sharding, the code applies it to your `args`. For a language model, it makes
        the mesh and states the `PartitionSpec` of the tokens and of the weights.
        """
        setup = self._winning_setup
        if setup:
            return settings.partition_specs(setup)
        return self.candidates[0].code if self.best else None

    @property
    def maxtext(self) -> dict[str, Any] | None:
        """The settings that make MaxText run the winning plan of a language model.

        It is None for any other program, and where `maxtext_obstacle` gives a reason.
        """
        setup = self._winning_setup
        if not setup or self.maxtext_obstacle:
            return None
        return maxtext_settings(setup, self._clusters[self.device])

    @property
    def maxtext_obstacle(self) -> str | None:
        """A sentence on why MaxText cannot run the winning plan of a language model, or None."""
        setup = self._winning_setup
        return maxtext_obstacle(setup, self._clusters[self.device]) if setup else None

    @property
    def frontier(self) -> list[Candidate]:
        """The Pareto frontier: the candidates that no other beats in both time and memory.

        Time means what they are ranked by, which may be time per work or cost. For decoding, the
        latency of a token takes the place of memory. The least memory or latency comes first.
        """
        return frontier(self.candidates, seconds_of if self.is_decoding else peak_of)

    @property
    def is_decoding(self) -> bool:
        """Whether all candidates are a language model's decoding steps.

        A candidate's `seconds` is then the latency of a token.
        """
        return self._subject.is_decoding

    @property
    def smallest(self) -> Candidate | None:
        """The best candidate on the fewest chips on which any fits, or None if none fits."""
        viable = [candidate for candidate in self.candidates if is_viable(candidate)]
        return min(viable, key=lambda it: self._clusters[it.device].chips, default=None)

    @property
    def reason(self) -> str:
        """A few sentences on why the winner wins, or on why there is none."""
        if not is_viable(self.candidates[0]):
            return reasons.why_none_is_viable(self.candidates, self._clusters)
        if self.best is None:
            reason = reasons.why_not_comparable(self.candidates)
        else:
            reason = reasons.why_it_wins(self.candidates, self._clusters)
        return "\n".join([reason, *reasons.smallest_sizes(self.candidates, self._clusters)])

    def as_json(self) -> dict[str, Any]:
        """Converts the comparison to JSON's types.

        Returns:
            What `tpugraphs compare --json` prints: the winner, its code and settings, the reason,
            and the attributes of every candidate.
        """
        best = self.best
        smallest = self.smallest
        return {
            "best": None if best is None else choices.as_json(best),
            "code": self.code,
            "maxtext": self.maxtext,
            "maxtext_obstacle": self.maxtext_obstacle,
            "candidates": [_candidate_as_json(candidate) for candidate in self.candidates],
            "reason": self.reason,
            "device": self.device,
            "smallest": smallest and smallest.device,
            "memory_bytes": self.memory_bytes,
        }

    def plot(self) -> "Figure":
        """Draws each candidate's time or cost against its memory, with the frontier.

        For decoding, it draws throughput against latency.

        Returns:
            A Matplotlib figure.
        """
        from tpugraphs.comparing.plots import plot_candidates

        return plot_candidates(self.candidates, is_decoding=self.is_decoding)

    def report(self, *, top: int | None = None) -> Report:
        """Puts the comparison on a page, which is also what a notebook shows of it.

        Args:
            top: how many candidates to list for each device. By default, all are listed.

        Returns:
            A `Report`, whose `save` writes an HTML file.
        """
        subject = self._subject
        details = tables.candidate_sections(self.candidates, subject, self.frontier, top)
        key_figures = []
        if self.best is not None:
            details.append(tables.totals_section(self.candidates, subject))
            key_figures = tables.key_figures(self.candidates[0], subject)
        return Report(
            title=f"A comparison on {', '.join(self._clusters)}",
            key_figures=key_figures,
            answer=Section("The answer", str(self).split("\n")),
            details=details,
            instructions=tables.settings_sections(self.maxtext, self.maxtext_obstacle, self.code),
            assumed=self._assumed(),
            draw=lambda: {"Each candidate, and the frontier of each device": self.plot()},
        )

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def __repr__(self) -> str:
        if self.best is None:
            return self.reason
        names = self._telling_names()
        choice = described(self.candidates[0].choice, names) if names else "the program"
        headline = f"{self._title()} on {self.device}: {choice}, in {self._winning_time()}."
        return f"{headline}\n{self.reason}"

    @property
    def _subject(self) -> tables.Subject:
        jobs: frozenset[str] = frozenset()
        if self._language_model:
            defaults = self._language_model.defaults
            jobs = frozenset(str((defaults | it.choice).get("job")) for it in self.candidates)
        return tables.Subject(jobs, self._is_search)

    def _assumed(self) -> dict[str, str]:
        """Lists the values that each option took, a language model's defaults, and the budget."""
        defaults = self._language_model.defaults if self._language_model else {}
        rows = [cells(defaults | candidate.choice) for candidate in self.candidates]
        assumed = {"devices": ", ".join(self._clusters)}
        for name in dict.fromkeys(name for row in rows for name in row if name != DEVICE):
            assumed[name] = ", ".join(dict.fromkeys(row[name] for row in rows if name in row))
        if self._budget.tokens:
            assumed["work of the whole job"] = amount(self._budget.tokens)
        return assumed | prices_as_text(self._budget.prices)

    def _title(self) -> str:
        winner = self.candidates[0]
        if is_lower_bound(winner):
            return "Lowest bound"
        if len(self._clusters) == 1:
            return "Best"
        return "Cheapest" if winner.cost or winner.chips else "Fastest"

    def _winning_time(self) -> str:
        """Returns a phrase such as "a predicted 1.20 s for 65,536 tokens"."""
        winner = self.candidates[0]
        time = duration(winner.measured_seconds or winner.seconds)
        if is_lower_bound(winner):
            time = f"at least {time}"
        elif winner.measured_seconds:
            time = f"a measured {time}"
        else:
            time = f"a predicted {time}"
        if not winner.work:
            return time
        if self._language_model:
            return f"{time} for {winner.work:,.10g} tokens"
        return f"{time} for a work of {winner.work:,.10g}"

    def _telling_names(self) -> list[str]:
        """Names the winner's cells, but for its device and a language model's axes of size 1."""
        choice = self.candidates[0].choice
        left_out = set()
        if self._language_model:
            left_out = {axis for axis, ways in choice.get(MESH, {}).items() if ways == 1}
        if len(self._clusters) > 1:
            left_out.add(DEVICE)
        return [name for name in cells(choice) if name not in left_out]

    @property
    def _winning_setup(self) -> Setup | None:
        best = self.best
        return self._language_model.setup(best) if self._language_model and best else None


def _candidate_as_json(candidate: Candidate) -> dict[str, Any]:
    fields = dict(vars(candidate))
    fields["choice"] = choices.as_json(candidate.choice)
    if candidate.interval:
        fields["interval"] = list(candidate.interval)
    return fields
