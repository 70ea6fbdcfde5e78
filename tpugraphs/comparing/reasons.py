"""Says in sentences why the winner of a comparison wins, or why there is none.

Every function takes the candidates in their ranked order, so the first is the winner.
"""

from collections.abc import Mapping, Sequence

from tpugraphs.base.errors import first_few
from tpugraphs.base.text import duration, shares, size
from tpugraphs.comparing.choices import described, varied
from tpugraphs.comparing.standing import (
    BOUNDED,
    ESTIMATED,
    Candidate,
    cost_of,
    has_tight_memory,
    is_lower_bound,
    is_viable,
    leaders,
    limiting_resource,
    peak_of,
    size_class,
)
from tpugraphs.hardware.hosts import described_network, is_tight, more_memory_advice
from tpugraphs.hardware.slices import Slice

_SPENT_ON = {"compute": "computing", "memory": "waiting for memory", "network": "on the network"}
_LEAST_SHOWN_SLOWDOWN = 0.005  # Anything less would be printed as 0%.


def why_it_wins(candidates: Sequence[Candidate], clusters: Mapping[str, Slice]) -> str:
    """Returns a paragraph on the winner's device, and a line for each other device and network."""
    winner = candidates[0]
    rivals = [rival for rival in candidates[1:] if rival.device == winner.device]
    sentences = [_where_time_goes(winner)]

    ranked_rivals = [rival for rival in rivals if rival.rank and not is_lower_bound(rival)]
    if ranked_rivals:
        sentences.append(_lead_over(winner, ranked_rivals[0]))
    tied = sum(rival.rank == 1 for rival in rivals)
    if tied:
        sentences.append(f"{tied} more cannot be told apart from it.")
    sentences += _on_faster_rivals(winner, rivals, clusters)
    if winner.fits and is_tight(peak_of(winner), winner.memory_bytes):
        share = peak_of(winner) / winner.memory_bytes
        sentences.append(f"It needs {share:.0%} of a device's memory, which is tight.")

    lines = [_joined(sentences)]
    lines += [_on_another_device(winner, leader) for leader in leaders(candidates)[1:]]
    lines += _on_networks(clusters)
    return "\n".join(lines)


def why_none_is_viable(candidates: Sequence[Candidate], clusters: Mapping[str, Slice]) -> str:
    """Explains a comparison in which every candidate failed or is too large."""
    first = candidates[0]
    choice = described(first.choice)
    if first.failure:
        return f"Every candidate failed. The first ({choice}): {first.failure}"
    at_least = "at least " if first.tier == BOUNDED else ""
    shortage = (
        f"No candidate fits. The smallest ({choice}) needs "
        f"{at_least}{size(peak_of(first))}, and a device has {size(first.memory_bytes)}."
    )
    return _joined([shortage, _memory_advice(first, clusters)])


def why_not_comparable(candidates: Sequence[Candidate]) -> str:
    """Explains a comparison whose candidates may do different amounts of work."""
    reason = (
        "There is no winner: the candidates' arguments differ in size, so they may do different "
        "work. To rank them by time per work, let build return (function, args, work), where work "
        "is that of one call, such as its tokens. For a script, give --work."
    )
    names = varied(candidate.choice for candidate in candidates)
    firsts = [described(candidate.choice, names) for candidate in candidates if candidate.rank == 1]
    if firsts:
        reason += f" Ranks hold among those of one size, where these lead: {first_few(firsts)}."
    return reason


def smallest_sizes(candidates: Sequence[Candidate], clusters: Mapping[str, Slice]) -> list[str]:
    """If sizes were searched, names the smallest that fits of each kind of device."""
    searched = [leader for leader in leaders(candidates) if leader.chips and is_viable(leader)]
    smallest: dict[str, str] = {}
    for leader in sorted(searched, key=lambda leader: clusters[leader.device].chips):
        smallest.setdefault(clusters[leader.device].device.name, leader.device)
    return [f"The smallest that fits is {name}." for name in smallest.values()]


def _where_time_goes(winner: Candidate) -> str:
    resource = limiting_resource(winner)
    if resource is None:
        return ""
    if winner.tier == BOUNDED:
        return f"It is bound by {resource}."
    return f"Its time by what bounds it: {shares(winner.split)}."


def _lead_over(winner: Candidate, rival: Candidate) -> str:
    """Says how much slower the next best is, and on which resource it loses most."""
    are_measured = winner.measured_seconds and rival.measured_seconds
    winner_seconds = winner.measured_seconds if are_measured else winner.seconds
    rival_seconds = rival.measured_seconds if are_measured else rival.seconds
    # This turns the rival's time into that for the winner's work.
    scale = (winner.work or 1) / (rival.work or 1)
    if not winner_seconds or not rival_seconds:
        return ""

    change = described(rival.choice, varied([winner.choice, rival.choice]))
    if rival_seconds * scale <= winner_seconds:
        is_passed_over = has_tight_memory(rival) and not has_tight_memory(winner)
        return f"Another ({change}) is as fast, but its memory is tight." if is_passed_over else ""
    at_same_work = "" if scale == 1 else " at the same work"
    slowdown = rival_seconds * scale / winner_seconds - 1
    if slowdown < _LEAST_SHOWN_SLOWDOWN:
        return f"The next best ({change}) is as fast{at_same_work}."

    lost = {name: rival.split[name] * scale - seconds for name, seconds in winner.split.items()}
    resource = max(lost, key=lambda name: lost[name])
    cause = ""
    if lost[resource] > 0:
        cause = f": it spends {duration(lost[resource])} more {_SPENT_ON[resource]}"
    return f"The next best ({change}) is {slowdown:.0%} slower{at_same_work}{cause}."


def _on_faster_rivals(
    winner: Candidate, rivals: Sequence[Candidate], clusters: Mapping[str, Slice]
) -> list[str]:
    """Tells of the rivals that look faster, but are too large or have parts of unknown cost."""
    comparable = [rival for rival in rivals if size_class(rival) == size_class(winner)]
    estimated = [rival for rival in comparable if rival.tier == ESTIMATED and not rival.failure]
    faster = [rival for rival in estimated if cost_of(rival) < cost_of(winner)]

    sentences = []
    too_large = [rival for rival in faster if rival.fits is False and not rival.unknown]
    if too_large:
        sentences.append(f"{len(too_large)} would be faster, but would not fit.")
        sentences.append(_memory_advice(min(too_large, key=peak_of), clusters))
    unsure = sum(is_viable(rival) and is_lower_bound(rival) for rival in faster)
    if winner.unknown and is_lower_bound(winner):
        sentences.append("All have parts of unknown cost, which may change their order.")
    elif unsure:
        sentences.append(f"{unsure} with parts of unknown cost may be faster, or slower.")
    return sentences


def _on_another_device(winner: Candidate, leader: Candidate) -> str:
    """Compares the winner with the best candidate on another device."""
    if not is_viable(leader):
        return f"Nothing that was tried on {leader.device} fits and works."
    excess = cost_of(leader) / cost_of(winner) - 1 if cost_of(winner) else 0
    if is_lower_bound(winner):
        return f"The lowest bound on {leader.device} is {excess:.0%} higher."
    at_least = "at least " if is_lower_bound(leader) else ""
    margin = f"{at_least}{excess:.0%}"
    if winner.cost:
        verdict = f"costs {margin} more"
    elif winner.chips:
        verdict = f"takes {margin} more chip-hours"
    else:
        verdict = f"takes {margin} longer"
    doubt = ", which is within the model's error" if leader.rank == 1 else ""
    return f"On {leader.device} the same work {verdict}{doubt}."


def _on_networks(clusters: Mapping[str, Slice]) -> list[str]:
    """Returns a sentence for each cluster of several hosts or slices."""
    lines = []
    for name, cluster in clusters.items():
        sentence = described_network(cluster)
        if sentence:
            lines.append(sentence if len(clusters) == 1 else f"{name}: {sentence}")
    return lines


def _memory_advice(candidate: Candidate, clusters: Mapping[str, Slice]) -> str:
    highest_peak = candidate.peak_interval[1] if candidate.peak_interval else peak_of(candidate)
    return more_memory_advice(highest_peak, clusters[candidate.device].device)


def _joined(sentences: Sequence[str]) -> str:
    return " ".join(sentence for sentence in sentences if sentence)
