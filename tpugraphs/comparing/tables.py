"""Words the details of a comparison: its tables, its failures, and how to run its winner."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tpugraphs.base.sections import Block, Code, KeyFigure, Section, Table
from tpugraphs.base.text import amount, dollars, duration, interval_note, size
from tpugraphs.comparing.choices import DEVICE, MESH, cells, described, varied
from tpugraphs.comparing.standing import (
    BOUNDED,
    Candidate,
    is_lower_bound,
    is_viable,
    leaders,
    limiting_resource,
    peak_of,
    size_class,
)

_MARKS = {
    "=": "is a tie",
    "≥": "is a lower bound",
    "?": "has parts of unknown cost",
    "!": "does not fit",
    "*": "is on the frontier: none is both quicker and better ranked",
}
_NO_PRICE_OF_DECODING = (
    "A token has no price here, since decoding alone leaves out the prompts. "
    "`tpugraphs serving` counts both."
)
_FAILURES_SHOWN = 10
_OPTION_WIDTH = 21  # A longer value is shortened, to keep a table within 80 columns.

Row = dict[str, str]  # The cells of a row, by the titles of their columns.


class Subject(NamedTuple):
    """What the candidates are, which decides the columns of their tables.

    Attributes:
        jobs: the jobs of a language model that were compared. It is empty for any other program.
        is_search: whether the candidates are the plans of a search, which need a compact table.
    """

    jobs: frozenset[str]
    is_search: bool

    @property
    def is_language_model(self) -> bool:
        """Whether work is counted in tokens."""
        return bool(self.jobs)

    @property
    def has_decoding(self) -> bool:
        """Whether any candidate is a decoding step."""
        return "decode" in self.jobs

    @property
    def is_decoding(self) -> bool:
        """Whether every time is the latency of a token."""
        return self.jobs == {"decode"}


def candidate_sections(
    candidates: Sequence[Candidate],
    subject: Subject,
    frontier: Sequence[Candidate],
    top: int | None,
) -> list[Section]:
    """Lists the best `top` candidates of each device, the failures, and each device's totals."""
    device_leaders = leaders(candidates)
    has_several_devices = len(device_leaders) > 1
    names = varied(candidate.choice for candidate in candidates)
    if has_several_devices:  # Each device has a table of its own.
        names = [name for name in names if name != DEVICE]

    ranks = _marked_ranks(candidates, frontier if subject.is_decoding else [])
    sections = []
    shown_rows = []
    for leader in device_leaders:
        on_device = [
            {"rank": rank} | _row(candidate, names, subject)
            for rank, candidate in zip(ranks, candidates, strict=True)
            if candidate.device == leader.device
        ]
        rows = on_device[:top]
        blocks: list[Block] = []
        if has_several_devices:
            blocks += [f"On {leader.device}, whose devices have {size(leader.memory_bytes)}:", ""]
        blocks.append(_table_of(rows, names))
        if len(on_device) > len(rows):
            blocks.append(f"and {len(on_device) - len(rows):,} more")
        sections.append(Section(f"Candidates on {leader.device}", blocks))
        shown_rows += rows

    marks = _explained_marks(shown_rows, names)
    if not has_several_devices:
        marks.append(f"A device has {size(candidates[0].memory_bytes)}.")
    notes = [" ".join(marks)] if marks else []
    return [*sections, Section("Notes", notes + _failures(candidates, names))]


def totals_section(candidates: Sequence[Candidate], subject: Subject) -> Section:
    """Lists the throughput, days and cost of each device's best, where that adds anything."""
    device_leaders = leaders(candidates)
    winner = device_leaders[0]
    adds_something = len(device_leaders) > 1 or winner.cost or winner.days
    blocks: list[Block] = []
    if winner.tier != BOUNDED and (adds_something or subject.is_language_model):
        viable = [leader for leader in device_leaders if is_viable(leader)]
        blocks.append(_table_of([_totals(leader, subject) for leader in viable], []))
    if winner.cost and subject.has_decoding:
        blocks += ["", _NO_PRICE_OF_DECODING]
    return Section("The best of each device", blocks)


def settings_sections(
    maxtext: Mapping[str, Any] | None, obstacle: str | None, code: str | None
) -> list[Section]:
    """Says how to run the winner, as MaxText's settings and as Python."""
    blocks: list[Block] = []
    if maxtext:
        words = [shlex.quote(f"{name}={value}") for name, value in maxtext.items()]
        blocks += ["In MaxText:", "", Code(" ".join(words)), ""]
    if obstacle:
        blocks += [obstacle, ""]
    if code:
        is_plan = maxtext or obstacle
        lead = "As PartitionSpecs:" if is_plan else "To shard your tuple of `args` so:"
        blocks += [lead, "", Code(code), ""]
    return [Section("How to run it", blocks[:-1])]


def key_figures(winner: Candidate, subject: Subject) -> list[KeyFigure]:
    """Returns the figures of the winner that head a report."""
    time = duration(winner.measured_seconds or winner.seconds)
    doubt = interval_note(winner.interval, duration) if winner.interval else "at least"
    room = f"of {size(winner.memory_bytes)}"
    totals = _totals(winner, subject)
    figures = [
        KeyFigure("Best on", totals.pop("best on")),
        KeyFigure("Time", time, "measured" if winner.measured_seconds else doubt),
        KeyFigure("Peak", size(peak_of(winner)), room),
    ]
    del totals["80%"]
    return figures + [KeyFigure(name.capitalize(), cell) for name, cell in totals.items() if cell]


def _table_of(rows: Sequence[Row], names: list[str]) -> Table:
    """Returns a table without the columns that are empty in every row."""
    filled_titles = {title for row in rows for title, cell in row.items() if cell}
    fullest_row = max(rows, key=len)
    titles = [title for title in fullest_row if title in filled_titles]
    table = [[row.get(title) or "-" for title in titles] for row in rows]
    return Table(titles, table, widths=dict.fromkeys(names, _OPTION_WIDTH))


def _marked_ranks(candidates: Sequence[Candidate], frontier: Sequence[Candidate]) -> list[str]:
    """Returns each candidate's rank, marked if it is tied or on the frontier."""
    sharers = Counter((size_class(candidate), candidate.rank) for candidate in candidates)
    ranks = []
    for candidate in candidates:
        tie_mark = "=" if sharers[size_class(candidate), candidate.rank] > 1 else ""
        frontier_mark = "*" if candidate in frontier else ""
        ranks.append(f"{candidate.rank}{tie_mark}{frontier_mark}" if candidate.rank else "-")
    return ranks


def _explained_marks(rows: Sequence[Row], names: list[str]) -> list[str]:
    """Returns a sentence for each mark in these rows. The same sign in a choice is no mark."""
    choice_titles = {*names, MESH}
    text = "".join(
        cell for row in rows for title, cell in row.items() if title not in choice_titles
    )
    return [f"{mark} {meaning}." for mark, meaning in _MARKS.items() if mark in text]


def _row(candidate: Candidate, names: list[str], subject: Subject) -> Row:
    row: Row = {}
    # Most axes of a search have size 1, and its options leave little room, so its mesh is one cell.
    compact_mesh = candidate.choice.get(MESH, {}) if subject.is_search else {}
    if compact_mesh:
        row[MESH] = ",".join(f"{axis}={ways}" for axis, ways in compact_mesh.items() if ways > 1)
    values = cells(candidate.choice)
    for name in names:
        if name not in compact_mesh:
            title = name.replace("microbatches", "micro")
            row[title] = values.get(name, "")

    row |= _throughput(candidate, subject.is_language_model)
    row["measured"] = duration(candidate.measured_seconds) if candidate.measured_seconds else ""
    figures = _figures(candidate, "latency" if subject.is_decoding else "predicted")
    if compact_mesh:
        figures = _compact_figures(candidate, figures)
    return row | figures


def _throughput(candidate: Candidate, is_language_model: bool) -> Row:
    title = "tokens/s" if is_language_model else "work/s"
    if candidate.failure or not candidate.work_per_second:
        return {title: ""}
    at_most = "≤ " if is_lower_bound(candidate) else ""
    return {title: at_most + amount(candidate.work_per_second)}


def _uncertainty(candidate: Candidate) -> str:
    if not candidate.interval or not candidate.seconds:
        return "-"
    return f"±{candidate.interval[1] / candidate.seconds - 1:.0%}"


def _figures(candidate: Candidate, time_title: str) -> Row:
    """Returns the cells for the time, its uncertainty, the memory and the limiting resource."""
    if candidate.failure or candidate.seconds is None:
        return {time_title: "-", "80%": "-", "memory": "-", "bound": "failed"}
    at_least = "≥ " if candidate.tier == BOUNDED else ""
    time = duration(candidate.seconds)
    limit = "too large" if candidate.fits is False else limiting_resource(candidate)
    return {
        time_title: f"≥ {time}?" if candidate.unknown else at_least + time,
        "80%": _uncertainty(candidate),
        "memory": at_least + size(peak_of(candidate)),
        "bound": limit or "-",
    }


def _compact_figures(candidate: Candidate, figures: Row) -> Row:
    """Keeps only the latency and the memory, whose cell also marks a failure or a misfit."""
    compact = {title: cell for title, cell in figures.items() if title in ("latency", "memory")}
    if candidate.failure:
        compact["memory"] = "failed"
    elif candidate.fits is False:
        compact["memory"] += "!"
    return compact


def _failures(candidates: Sequence[Candidate], names: list[str]) -> list[str]:
    failed = [candidate for candidate in candidates if candidate.failure]
    lines = [
        f"Failed: {described(candidate.choice, names)}: {candidate.failure}"
        for candidate in failed[:_FAILURES_SHOWN]
    ]
    if len(failed) > _FAILURES_SHOWN:
        lines.append(f"{len(failed) - _FAILURES_SHOWN:,} more failed. --json lists them all.")
    return lines


def _totals(candidate: Candidate, subject: Subject) -> Row:
    at_least = "≥ " if is_lower_bound(candidate) else ""
    row = {"best on": candidate.device, **_throughput(candidate, subject.is_language_model)}
    row["utilisation"] = f"{candidate.utilisation:.0%}" if candidate.utilisation else ""
    row["days"] = at_least + amount(candidate.days) if candidate.days else ""
    if candidate.cost and not subject.has_decoding:
        if candidate.days:
            row["cost"] = at_least + dollars(candidate.cost)
        elif candidate.work:
            title = "a million tokens" if subject.is_language_model else "a million of work"
            row[title] = at_least + dollars(candidate.cost * 1e6 / candidate.work)
        else:
            row["a call"] = at_least + dollars(candidate.cost)
    row["80%"] = _uncertainty(candidate)
    return row
