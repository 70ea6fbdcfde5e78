"""Searches the sizes in which a device is sold, for the smallest that fits and for the cheapest."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from tpugraphs.base.errors import InputError
from tpugraphs.comparing.choices import DEVICE
from tpugraphs.comparing.standing import Candidate, cost_of, is_viable, ranked, size_class
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.slices import MOST_DEVICES, Slice, sizes_sold, without_any

_LEAST_SAVING = 0.02  # The size doubles again only if the last doubling saved this share.
_MOST_EQUAL_FAILURES = 3  # A failure that so many sizes share has nothing to do with the size.

CandidatesOn = Callable[[Mapping[str | None, Slice]], list[Candidate]]


def search_sizes(
    named: Mapping[str | None, Slice],
    slices: int,
    candidates_on: CandidatesOn,
    could_fit: Callable[[Slice], bool],
) -> tuple[list[Candidate], list[Slice]]:
    """Returns the candidates of every cluster that was tried, and those clusters.

    Args:
        named: each cluster by the user's name for it. A name may leave the size open.
        slices: how many copies of each size work together.
        candidates_on: compares on some clusters.
        could_fit: says quickly whether a cluster is worth a comparison.
    """
    clusters: dict[str, Slice] = {}
    candidates = []
    for name, cluster in named.items():
        device_name = without_any(name or "")
        if device_name:
            tried = _rising_sizes(device_name, cluster.device, slices, candidates_on, could_fit)
        else:
            tried = iter([(cluster, _tried_on(name, cluster, candidates_on))])
        for sized, on_cluster in tried:
            if str(sized) not in clusters:
                clusters[str(sized)] = sized
                candidates += on_cluster
    return candidates, list(clusters.values())


def _rising_sizes(
    device_name: str,
    device: Device,
    slices: int,
    candidates_on: CandidatesOn,
    could_fit: Callable[[Slice], bool],
) -> Iterator[tuple[Slice, list[Candidate]]]:
    """Yields each size with its candidates, until one fits and the next is no cheaper."""
    sizes = [size for size in sizes_sold(device) if size.size * slices <= MOST_DEVICES]
    errors = []
    leaders: list[Candidate] = []
    for size in sizes:
        # The user's name is kept, since it may be that of a file.
        name = size.name.replace(size.device.name, device_name, 1)
        cluster = size.replicated(slices)
        try:
            # The largest is always tried, so that the answer can say how far it falls short.
            if size != sizes[-1] and not could_fit(cluster):
                continue
            candidates = _tried_on(name, cluster, candidates_on)
        except InputError as error:  # A mesh, for one, may need more devices than this size has.
            errors.append(error)
            continue
        yield cluster, candidates
        leaders.append(ranked(candidates)[0])
        if _has_stopped_gaining(leaders) or _keeps_failing(leaders):
            break
    if not leaders:
        raise errors[0]


def _tried_on(name: str | None, cluster: Slice, candidates_on: CandidatesOn) -> list[Candidate]:
    candidates = candidates_on({name: cluster})
    if DEVICE in candidates[0].choice:
        raise InputError("with several devices, an option cannot be called 'device'.")
    return [
        replace(candidate, choice={DEVICE: name} | candidate.choice, chips=cluster.chips)
        for candidate in candidates
    ]


def _has_stopped_gaining(leaders: list[Candidate]) -> bool:
    if len(leaders) < 2 or not is_viable(leaders[-2]):
        return False
    smaller, larger = leaders[-2:]
    if not is_viable(larger) or size_class(larger) != size_class(smaller):
        return True
    return cost_of(larger) > (1 - _LEAST_SAVING) * cost_of(smaller)


def _keeps_failing(leaders: list[Candidate]) -> bool:
    failures = [leader.failure for leader in leaders]
    return bool(failures[-1]) and failures.count(failures[-1]) == _MOST_EQUAL_FAILURES
