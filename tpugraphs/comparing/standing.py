"""The candidates of a comparison, and the order that they stand in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import exp, hypot, log

import numpy as np

from tpugraphs.comparing.choices import Choice
from tpugraphs.hardware.hosts import is_tight
from tpugraphs.hardware.slices import Slice
from tpugraphs.timing.reports.answer import Estimate
from tpugraphs.timing.reports.budget import Budget

# The values of `Candidate.tier`.
BOUNDED = 1
ESTIMATED = 2
RUN = 3

_RESOURCES = ("compute", "memory", "network")
# The share of an estimate's error that comes from its particular kernels, and so does not cancel
# against another's. `benchmarks.time_steps` checks the ties that follow against published steps.
_UNSHARED_ERROR = 0.25


@dataclass(frozen=True)
class Candidate:
    """One variant of a program, with all that `compare` has found out about it.

    Times are those of one call, and bytes are those of one device. A figure is None if the
    candidate did not come far enough to have it.

    Attributes:
        choice: the value of each option, and under "mesh" the size of each axis. If several
            devices are compared, it also has the "device".
        tier: how far the candidate came. In tier 1 it has only lower bounds, in tier 2 it was
            estimated, and in tier 3 it was run.
        seconds: the predicted time. It is only a lower bound in tier 1, or if any part is
            `unknown`.
        interval: a range of seconds that holds the true time in 80% of cases. A lower bound has
            none.
        peak_bytes: the predicted peak of memory. It is only a lower bound in tier 1.
        fits: whether it is safe to say that the program fits in the device's memory, or None if a
            lower bound leaves that open.
        measured_seconds: the time that it took on the device, if it was run.
        measured_spread: the uncertainty of `measured_seconds`, as a share of it.
        failure: what went wrong, if it raised, hung, crashed or gave other results than the rest.
        rank: its place, from 1. Candidates that are tied share a rank. It is None if the candidate
            failed or does not fit, or if its time cannot be compared with that of any other
            candidate, as when their arguments differ in size and `build` states no work.
        split: the seconds that go to "compute", "memory" and "network". In tier 1 each is a lower
            bound of its own, and `seconds` is the largest of the three.
        unknown: how many parts of the program could not be timed, such as a kernel whose cost is
            not known, or a loop whose number of rounds is not.
        code: for a proposed sharding, the Python that applies it to `args`.
        work: the work of one call, if `build` states it. Candidates are then ranked by time per
            work.
        argument_elements: how many numbers the arrays of its arguments hold.
        device: the device or slice that it is for, as in "tpu-v5e:4x4".
        memory_bytes: the memory that a program can use on each of those devices.
        work_per_second: its throughput, if it states its work.
        utilisation: its matmuls' FLOPs a second, as a share of the devices' peak in bfloat16.
        days: how long the whole job takes, if `tokens` is given.
        cost: the dollars of the whole job, or of one call without `tokens`, if there are prices.
        hourly_cost: the dollars of an hour of its whole slice, if there are prices. Candidates are
            then ranked by cost.
        peak_interval: a range of bytes in which the real peak should lie. `fits` goes by its upper
            end. A lower bound has none.
        chips: how many chips its slice has, if sizes were searched. Without prices, candidates are
            then ranked by the time of all their chips.

    Examples:
        >>> import tpugraphs as tg
        >>> # `compare(...).candidates` is a list of candidates such as this one.
        >>> candidate = tg.Candidate({"block": 128}, tier=2, seconds=0.004, fits=True, rank=1)
        >>> candidate.choice["block"], candidate.seconds, candidate.measured_seconds
        (128, 0.004, None)
    """

    choice: Choice
    tier: int = BOUNDED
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
    work: float | None = None
    argument_elements: int = 0
    device: str = ""
    memory_bytes: int = 0
    work_per_second: float | None = None
    utilisation: float | None = None
    days: float | None = None
    cost: float | None = None
    hourly_cost: float | None = None
    peak_interval: tuple[int, int] | None = None
    chips: int | None = None


def estimated(candidate: Candidate, estimate: Estimate) -> Candidate:
    """Returns the candidate with the time and the memory of its estimate."""
    return replace(
        candidate,
        seconds=estimate.seconds,
        interval=None if estimate.unknown else estimate.interval,
        peak_bytes=estimate.peak_bytes,
        peak_interval=estimate.peak_interval,
        fits=estimate.fits,
        split={
            "compute": estimate.split["matrix"] + estimate.split["vector"],
            "memory": estimate.split["memory"],
            "network": estimate.split["network"],
        },
        unknown=len(estimate.unknown),
        utilisation=estimate.utilisation,
    )


def with_totals(candidate: Candidate, cluster: Slice, budget: Budget) -> Candidate:
    """Returns the candidate with the throughput, days and cost that follow from its time."""
    seconds = seconds_of(candidate)
    if not seconds:
        return candidate
    return replace(
        candidate,
        work_per_second=candidate.work / seconds if candidate.work else None,
        days=budget.days(seconds, candidate.work),
        cost=budget.cost(cluster, seconds, candidate.work),
        hourly_cost=budget.hourly_cost(cluster),
    )


def is_viable(candidate: Candidate) -> bool:
    """Says whether a candidate has not failed, and is not known to be too large."""
    return not candidate.failure and candidate.fits is not False


def is_lower_bound(candidate: Candidate) -> bool:
    """Says whether only a lower bound on a candidate's time is known."""
    return not candidate.measured_seconds and not candidate.interval


def seconds_of(candidate: Candidate) -> float:
    """Returns the measured time, or else the predicted one, or else 0."""
    return candidate.measured_seconds or candidate.seconds or 0


def peak_of(candidate: Candidate) -> float:
    """Returns the peak of memory in bytes, or 0 if it is not known."""
    return candidate.peak_bytes or 0


def limiting_resource(candidate: Candidate) -> str | None:
    """Returns the resource that takes most of a candidate's time, or None if none takes any."""
    if not any(candidate.split.values()):
        return None
    return max(candidate.split, key=lambda resource: candidate.split[resource])


def cost_of(candidate: Candidate) -> float:
    """Returns what a candidate is ranked by: a call's time or price, per unit of stated work."""
    return seconds_of(candidate) * _cost_of_a_second(candidate)


def cost_range(candidate: Candidate) -> tuple[float, ...]:
    """Returns the two ends of the likely range of `cost_of`, or nothing for a lower bound."""
    ends: tuple[float, ...] = candidate.interval or ()
    measured = candidate.measured_seconds
    if measured:
        uncertainty = candidate.measured_spread or 0
        ends = (measured * (1 - uncertainty), measured * (1 + uncertainty))
    return tuple(end * _cost_of_a_second(candidate) for end in ends)


def _cost_of_a_second(candidate: Candidate) -> float:
    return (candidate.hourly_cost or candidate.chips or 1) / (candidate.work or 1)


def size_class(candidate: Candidate) -> int:
    """Returns a number that is the same for all candidates that can be compared with each other.

    All that state their work form one class. The others go by the size of their arguments.
    """
    return -1 if candidate.work else candidate.argument_elements


def merit(candidate: Candidate) -> tuple[int, float]:
    """Returns a key that sorts measurements, then estimates, then lower bounds, each by cost."""
    if candidate.measured_seconds:
        doubt = 0
    elif not is_lower_bound(candidate):
        doubt = 1
    else:
        doubt = 2
    return doubt, cost_of(candidate)


def ranked(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Orders the candidates and gives them their ranks.

    The viable ones come first, by class and merit. Those that are too large follow, smallest first,
    and then those that failed.
    """
    viable = [candidate for candidate in candidates if is_viable(candidate)]
    viable.sort(key=lambda candidate: (size_class(candidate), merit(candidate)))
    classes = [list(members) for _, members in groupby(viable, size_class)]
    ordered: list[Candidate] = []
    for members in classes:
        has_no_peer = len(members) == 1 and len(classes) > 1
        ordered += members if has_no_peer else _with_ranks(members)

    ruled_out = [candidate for candidate in candidates if not is_viable(candidate)]
    ruled_out.sort(key=lambda candidate: (bool(candidate.failure), peak_of(candidate)))
    return ordered + ruled_out


def frontier(
    candidates: Sequence[Candidate], figure_of: Callable[[Candidate], float]
) -> list[Candidate]:
    """Returns the Pareto frontier of cost and another figure, with the least of that figure first.

    Only viable candidates that were estimated or measured can be on it.
    """
    viable = [candidate for candidate in candidates if is_viable(candidate)]
    viable.sort(key=lambda candidate: (figure_of(candidate), cost_of(candidate)))
    unbeaten: list[Candidate] = []
    for candidate in viable:
        if is_lower_bound(candidate):
            continue
        if not unbeaten or cost_of(candidate) < cost_of(unbeaten[-1]):
            unbeaten.append(candidate)
    return unbeaten


def leaders(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Returns the first candidate of each device."""
    firsts: dict[str, Candidate] = {}
    for candidate in candidates:
        firsts.setdefault(candidate.device, candidate)
    return list(firsts.values())


def are_tied(better: Candidate, worse: Candidate) -> bool:
    """Says whether two costs differ by less than the error of that difference."""
    if better.tier != worse.tier or is_lower_bound(better) or is_lower_bound(worse):
        return False
    return cost_of(worse) <= cost_of(better) * exp(_error_of_difference(better, worse))


def _error_of_difference(first: Candidate, second: Candidate) -> float:
    """Returns half of the 80% interval of the ratio of their costs, as a logarithm.

    On one device, an error in the rate of computing, of memory or of the network hits both, each by
    the share of its time that it spends so. It cancels as far as those shares agree.
    """
    errors = [_log_error(candidate) for candidate in (first, second)]
    if first.measured_seconds or second.measured_seconds or first.device != second.device:
        return hypot(*errors)
    differences = _errors_by_resource(first) - _errors_by_resource(second)
    return hypot(*differences, _UNSHARED_ERROR * max(errors))


def _log_error(candidate: Candidate) -> float:
    """Returns the logarithm of the ratio between the top of a cost's range and the cost."""
    return log(cost_range(candidate)[1] / cost_of(candidate))


def _errors_by_resource(candidate: Candidate) -> np.ndarray:
    """Returns independent errors, in proportion to its `split`, that make up its whole error."""
    seconds = np.array([candidate.split.get(name, 0.0) for name in _RESOURCES])
    return _log_error(candidate) * seconds / (np.linalg.norm(seconds) or 1)


def _with_ranks(ordered: list[Candidate]) -> list[Candidate]:
    """Ranks count up by one. A candidate shares that of a group's first if the two are tied."""
    rank = 1
    leader = ordered[0]
    ranked_candidates = []
    for candidate in ordered:
        if candidate is not leader and not are_tied(leader, candidate):
            rank += 1
            leader = candidate
        ranked_candidates.append(replace(candidate, rank=rank))
    return _with_a_roomy_winner(ranked_candidates)


def _with_a_roomy_winner(ordered: list[Candidate]) -> list[Candidate]:
    """Moves a tied candidate to the front, if it has memory to spare and the first has not.

    A tie says that nobody knows which is faster, so nothing is gained by the risk.
    """
    first = ordered[0]
    if not has_tight_memory(first):
        return ordered
    for candidate in ordered:
        is_tied = candidate.rank == 1 and candidate.device == first.device
        if is_tied and not has_tight_memory(candidate):
            return [candidate, *(other for other in ordered if other is not candidate)]
    return ordered


def has_tight_memory(candidate: Candidate) -> bool:
    """Says whether a candidate has not been run, and is estimated to fit with little to spare."""
    return candidate.tier == ESTIMATED and is_tight(peak_of(candidate), candidate.memory_bytes)
