"""XProf's `hlo_stats` and `op_profile` tables, as JSON. Only the latter looks inside fusions."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tpugraphs.base.errors import InputError
from tpugraphs.base.files import decode_text, parse_json
from tpugraphs.data.formats import opened
from tpugraphs.data.profiles import events
from tpugraphs.data.profiles.profile import KernelTime, Profile
from tpugraphs.xla.expressions import body_of
from tpugraphs.xla.program import Op

_LARGEST_TABLE = 256 << 20


class _Row(NamedTuple):
    program: str
    op: Op
    occurrences: float
    seconds: float  # Of each.


def read_table(path: Path) -> list[Profile]:
    with opened(path) as stream:
        content = stream.read(_LARGEST_TABLE + 1)
    if len(content) > _LARGEST_TABLE:
        raise InputError(f"is over {_LARGEST_TABLE >> 20} MiB, the limit for a table.")
    programs = defaultdict(list)
    try:
        table = parse_json(decode_text(content))
        for row in _stats_rows(table) if "cols" in table else _tree_rows(table["byProgram"]):
            if row.occurrences > 0 and 0 <= row.seconds < 1e6:
                programs[row.program].append(row)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            "is truncated or damaged, or is not XProf's hlo_stats or op_profile. Export it again."
        ) from error
    if not programs:
        raise events.no_device_events()
    return [_profile(name, rows) for name, rows in programs.items()]


def _profile(name: str, rows: list[_Row]) -> Profile:
    """A table does not count a program's runs, but the ops outside its loops ran once in each."""
    runs = min(row.occurrences for row in rows)
    timed = {row.op: KernelTime(row.occurrences / runs, row.seconds) for row in rows}
    seconds = sum(timing.runs * timing.seconds for timing in timed.values())
    return Profile(re.sub(r"\(\d+\)$", "", name), None, seconds, events.kernel_timings(timed))


def _stats_rows(table: Any) -> Iterator[_Row]:
    columns = [column["id"] for column in table["cols"]]
    for row in table["rows"]:
        cells = dict(zip(columns, (cell and cell.get("v") for cell in row["c"]), strict=True))
        seconds = (cells["avg_self_time"] or 0) / 1e6
        flops = round((cells.get("model_flop_rate") or 0) * 1e9 * seconds)
        line = re.search(r"[^<>\s'\"]+:\d+", cells.get("source_info") or "")
        if op := events.timed_op(cells["hlo_op_expression"] or "", flops, 0, line and line[0]):
            yield _Row(f"program {cells['program_id']}", op, float(cells["occurrences"]), seconds)


def _tree_rows(root: Any) -> Iterator[_Row]:
    for program in root.get("children", ()):
        for node in _timed_nodes(program):
            runs = float((metrics := node["metrics"])["occurrences"])
            if op := _op(node, round(metrics.get("rawFlops", 0) / runs)):
                yield _Row(program["name"], op, runs, metrics["rawTime"] / runs / 1e12)


def _timed_nodes(node: Any) -> Iterator[Any]:
    """Ops lie below their categories, and perhaps below a heading for duplicates."""
    for child in node.get("children", ()):
        if not child.get("xla", {}).get("expression") or "duplicate" in child["name"]:
            yield from _timed_nodes(child)
        elif child["metrics"].get("occurrences"):
            yield child


def _op(node: Any, flops: int = 0) -> Op | None:
    details = node.get("xla", {})
    source = details.get("sourceInfo", {})
    line = source.get("fileName") and f"{source['fileName']}:{source.get('lineNumber', 0)}"
    op = events.timed_op(details.get("expression", ""), flops, 0, line)
    # A fusion that spans two cores runs kernels which have rows of their own.
    if op and op.called and not op.called[0].name.startswith("megacore_fusion"):
        inner = [*filter(None, map(_op, node.get("children", ())))]
        op.called = [body_of(op.called[0].name, inner, op)]
    return op
