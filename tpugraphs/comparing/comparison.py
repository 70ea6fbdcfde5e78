"""The outcome of a comparison: its candidates in order, their ties, and why the winner wins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tpugraphs.comparing.choices import Choice, described, plain, varied
from tpugraphs.timing.model import TimeModel
from tpugraphs.timing.units import duration, size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RESOURCES = {"matrix": "compute", "vector": "compute", "memory": "memory", "network": "network"}


@dataclass(frozen=True)
class Candidate:
    """One variant of the program. Times are of one call, and bytes are of one device.

    Attributes:
        choice: each option's value, and under "mesh" the size of each axis.
        tier: how far it came: 1 was bounded, 2 estimated, and 3 run.
        seconds, peak_bytes: predicted. In tier 1 they are lower bounds.
        interval: holds the true time in 80% of cases. None in tier 1.
        fits: None where the bound leaves it open.
        measured_seconds, measured_spread: the time on the device, and its uncertainty as a share.
        failure: why it is out of the running, if it raised, hung, crashed or gave other results.
        rank: from 1, and the same for those that are tied. None if it is out of the running.
        split: the seconds of "compute", "memory" and "network". In tier 1 they overlap.
        unknown: how many of its custom calls and loops have no known cost or count.
        code: for a proposed sharding, Python that applies it to `args`.
    """

    choice: Choice
    tier: int = 1
    seconds: float | None = None
    interval: tuple[float, float] | None = None
    peak_bytes: int | None = None
    fits: bool | None = None
    measured_seconds: float | None = None
    measured_spread: float | None = None
    failure: str | None = None
    rank: int | None = None
    split: dict[str, float] = field(default_factory=dict)
    unknown: int = 0
    code: str | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns.

    Attributes:
        candidates: all of them. The best comes first, and those that failed last.
        device: as in "tpu-v5e:4x4".
        memory_bytes: of one device.
        model: the time model, which has learned from any measurements.
    """

    candidates: list[Candidate]
    device: str
    memory_bytes: int
    model: TimeModel

    @property
    def best(self) -> Choice | None:
        """None if no candidate fits and works."""
        return self.candidates[0].choice if self.candidates[0].rank else None

    @property
    def code(self) -> str | None:
        """Applies the winner's proposed sharding."""
        return self.candidates[0].code if self.best else None

    @property
    def reason(self) -> str:
        """Why the winner wins."""
        winner, *others = self.candidates
        if not winner.rank:
            return _why_none(self.candidates, self.memory_bytes)
        rivals = [each for each in others if each.rank and each.tier > 1]
        tied = sum(each.rank == 1 for each in others)
        sentences = [_shares(winner), *(_lead(winner, each) for each in rivals[:1])]
        sentences += [f"{tied} more cannot be told apart from it."] * bool(tied)
        unfit = [each for each in others if each.fits is False and each.interval]
        if faster := sum((each.seconds or 0) < (winner.seconds or 0) for each in unfit):
            sentences.append(f"{faster} would be faster, but would not fit.")
        return " ".join(filter(None, sentences))

    def as_json(self) -> dict[str, Any]:
        """What `tpugraphs compare --json` prints."""
        rows = [
            vars(each)
            | {"choice": plain(each.choice), "interval": each.interval and [*each.interval]}
            for each in self.candidates
        ]
        summary = {"reason": self.reason, "device": self.device, "memory_bytes": self.memory_bytes}
        return {"best": self.best and plain(self.best), "candidates": rows, **summary}

    def plot(self) -> "Figure":
        """Time against memory."""
        from tpugraphs.comparing.plots import plot_candidates

        return plot_candidates(self.candidates, self.device, self.memory_bytes)

    def __repr__(self) -> str:
        winner = self.candidates[0]
        if not winner.rank:
            return self.reason
        time = duration(winner.measured_seconds or winner.seconds)
        time = (f"at least {time}", f"a predicted {time}", f"a measured {time}")[winner.tier - 1]
        title = "Best" if winner.tier > 1 else "Lowest bound"
        return f"{title} on {self.device}: {described(winner.choice)}, in {time}.\n{self.reason}"


def by_resource(by_bound: Mapping[str, float]) -> dict[str, float]:
    """From an estimate's `split`, without the call's overhead."""
    return {
        resource: sum(by_bound[bound] for bound, own in _RESOURCES.items() if own == resource)
        for resource in _RESOURCES.values()
    }


def ranked(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Measured, estimated, only bounded, too large, failed: and within each, by time.

    A candidate is tied with the first of a group if their intervals overlap.
    """

    def standing(each: Candidate) -> tuple[Any, ...]:
        if each.failure or each.fits is False:
            return 2 if each.failure else 1, 0, each.peak_bytes or 0
        return 0, -each.tier, each.measured_seconds or each.seconds

    ordered = sorted(candidates, key=standing)
    leader = ordered[0]
    for place, each in enumerate(ordered):
        if standing(each)[0] == 0:
            is_tied = place > 0 and _overlap(leader, each)
            ordered[place] = replace(each, rank=leader.rank if is_tied else place + 1)
            leader = leader if is_tied else ordered[place]
    return ordered


def _overlap(leader: Candidate, other: Candidate) -> bool:
    ends = [_known_range(each) for each in (leader, other)]
    return leader.tier == other.tier and all(ends) and ends[1][0] <= ends[0][1]


def _known_range(each: Candidate) -> tuple[float, ...]:
    if each.measured_seconds:
        return tuple(each.measured_seconds * (1 + s * (each.measured_spread or 0)) for s in (-1, 1))
    return each.interval or ()


def _shares(winner: Candidate) -> str:
    if not (total := sum(winner.split.values())):
        return ""
    if winner.tier == 1:
        return f"It is bound by {max(winner.split, key=winner.split.__getitem__)}."
    parts = sorted(winner.split.items(), key=lambda part: -part[1])
    shares = [f"{own / total:.0%} {name}" for name, own in parts if own / total > 0.005]
    return f"Its time is {', '.join(shares)}."


def _lead(winner: Candidate, rival: Candidate) -> str:
    extra = {name: rival.split[name] - own for name, own in winner.split.items()}
    most = max(extra, key=extra.__getitem__)
    times = [each.measured_seconds for each in (winner, rival)]
    first, second = times if all(times) else (winner.seconds, rival.seconds)
    if not first or not second or second <= first:
        return ""
    cause = f", with {duration(extra[most])} more of {most}" if extra[most] > 0 else ""
    change = described(rival.choice, varied([winner.choice, rival.choice]))
    return f"The next ({change}) takes {second / first - 1:.0%} longer{cause}."


def _why_none(candidates: Sequence[Candidate], memory_bytes: int) -> str:
    smallest = candidates[0]
    if smallest.failure:
        return (
            f"Every candidate failed. The first ({described(smallest.choice)}): {smallest.failure}"
        )
    return (
        f"No candidate fits. The smallest ({described(smallest.choice)}) needs "
        f"{'at least ' * (smallest.tier == 1)}{size(smallest.peak_bytes or 0)}, and a device has "
        f"{size(memory_bytes)}."
    )
