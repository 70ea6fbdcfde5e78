"""Sets an estimate beside an earlier one, so that CI can refuse a slower or larger program."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from tpugraphs.base.errors import InputError, warn
from tpugraphs.base.formats import ESTIMATE
from tpugraphs.base.text import duration, size
from tpugraphs.timing.reports.answer import Estimate
from tpugraphs.timing.reports.scenario import as_assignments
from tpugraphs.xla.origins import line_checksums

_MOST_LINES_SHOWN = 5  # A longer list would bury the line that matters.
_LEAST_SHARE_OF_GROWTH = 0.05  # A line that accounts for less of the growth is not named.
_ROUNDING_SHARE = 1e-9  # Rounding alone must not fail a limit of 0%.
_UNCHANGED_SHARE = 1e-6  # Two totals that differ by less are taken to be of the same line.
_LONGEST_VALUE_CHARACTERS = 80  # A message cuts a longer value short.


class _Row(BaseModel):
    """A kernel or a buffer of the baseline."""

    model_config = ConfigDict(allow_inf_nan=False)
    source: str | None
    total_seconds: float = 0
    bytes: float


class Baseline(BaseModel):
    """The parts of an earlier `estimate --json` that a new estimate is compared with.

    `Estimate` and `Scenario` describe the fields. Files from before version 3 of the format lack
    `target` and the fields after it.
    """

    name: str = ""
    work: float | None = None
    device: str
    slices: int = 1
    route: str
    seconds: float = Field(gt=0, allow_inf_nan=False)
    peak_bytes: int = Field(ge=0)
    kernels: list[_Row]
    buffers: list[_Row]
    unknown: list[Any]
    line_checksums: dict[str, int] = {}
    target: str | None = None
    options: dict[str, Any] = {}
    sizes: dict[str, Any] | None = None
    stated_costs: dict[str, Any] = {}
    stated_loops: dict[str, Any] = {}
    mesh: dict[str, int] = {}
    network_bandwidth: float | None = None
    time_model: str = ""


def read_baseline(path: Path) -> Baseline:
    """Reads a file that holds the output of `tpugraphs estimate --json`."""
    return ESTIMATE.read(path, Baseline, "Give what an earlier `estimate --json` printed.")


def regressions(old: Baseline, new: Estimate, slowdown: float, growth: float) -> Iterator[str]:
    """Yields a report on how the program has become worse, line by line, or nothing if it has not.

    Args:
        old: the earlier estimate.
        new: the present estimate, which must be of the same work on the same device.
        slowdown: the percentage by which the time may grow.
        growth: the percentage by which the peak of memory may grow.
    """
    _require_same_work(old, new)
    sources = [kernel.source for kernel in new.kernels] + [buffer.source for buffer in new.buffers]
    moved = _moved_lines(old.line_checksums, line_checksums(sources))

    if new.seconds > old.seconds * (1 + slowdown / 100 + _ROUNDING_SHARE):
        yield _headline("Slower", duration, old.seconds, new.seconds, slowdown)
        old_seconds = _totals_by_line(old.kernels, "total_seconds", moved)
        new_seconds = _totals_by_line(new.kernels, "total_seconds", {})
        for line, added_seconds in _grown_lines(old_seconds, new_seconds):
            yield f"  {line}: {duration(added_seconds)} more"

    if new.peak_bytes > old.peak_bytes * (1 + growth / 100):
        yield _headline("Larger", size, old.peak_bytes, new.peak_bytes, growth)
        if old.buffers:
            old_bytes = _totals_by_line(old.buffers, "bytes", moved)
            new_bytes = _totals_by_line(new.buffers, "bytes", {})
            for line, added_bytes in _grown_lines(old_bytes, new_bytes):
                yield f"  {line}: {size(added_bytes)} more"

    if len(new.unknown) > len(old.unknown):
        yield f"Unsure: parts of unknown cost went from {len(old.unknown)} to {len(new.unknown)}."


def _require_same_work(old: Baseline, new: Estimate) -> None:
    """Refuses a baseline of another job, since a shorter time would then prove nothing."""
    for name, old_value, new_value in _settings_to_match(old, new):
        if old_value != new_value:
            raise InputError(
                f"its {name} is {_as_text(old_value)}, and now it is {_as_text(new_value)}. "
                "Make a new baseline."
            )
    if old.time_model and old.time_model != new.scenario.time_model:
        warn("The baseline comes from another time model, which alone may change the time.")


def _settings_to_match(old: Baseline, new: Estimate) -> Iterator[tuple[str, object, object]]:
    """Yields the name of each thing that must not change, with its earlier and present value."""
    yield "device", old.device, new.device
    yield "slices", old.slices, new.slices
    yield "route", old.route, new.route
    scenario = new.scenario.as_json()
    # A language model's config goes by the name of its folder, so it is known by its sizes instead.
    are_language_models = old.sizes and scenario["sizes"]
    if old.name and not are_language_models:
        yield "target", old.name, new.name
    has_scenario = old.target is not None
    if has_scenario:
        for group in ("options", "sizes", "stated_loops", "stated_costs"):
            old_settings = getattr(old, group) or {}
            new_settings = scenario[group] or {}
            for name in new_settings | old_settings:
                yield name, old_settings.get(name), new_settings.get(name)
        yield "mesh", old.mesh, scenario["mesh"]
        yield "network", old.network_bandwidth, scenario["network_bandwidth"]
    if old.work and new.work:
        yield "work", old.work, new.work


def _as_text(value: object) -> str:
    if value is None:
        return "not given"
    if isinstance(value, dict):
        return as_assignments(value) or "none"
    if isinstance(value, float):
        return f"{value:,.10g}"
    return str(value)[:_LONGEST_VALUE_CHARACTERS]


def _moved_lines(
    old_checksums: Mapping[str, int], new_checksums: Mapping[str, int]
) -> dict[str, str]:
    """Maps each earlier "file:line" to its present one.

    A line can be followed only if its text is unchanged, and stands just once in its file.
    """
    sources_by_file_and_text = defaultdict(list)
    for source, checksum in new_checksums.items():
        sources_by_file_and_text[PurePath(source).stem, checksum].append(source)
    moved = {}
    for source, checksum in old_checksums.items():
        matches = sources_by_file_and_text[PurePath(source).stem, checksum]
        if len(matches) == 1:
            moved[source] = matches[0]
    return moved


def _headline(
    fault: str, as_text: Callable[[float], str], old: float, new: float, allowed_percent: float
) -> str:
    increase = new / (old or 1) - 1
    return (
        f"{fault}: from {as_text(old)} to {as_text(new)}, which is {increase:.1%} more. "
        f"The limit is {allowed_percent:g}%."
    )


def _totals_by_line(rows: Iterable[Any], field: str, moved: Mapping[str, str]) -> Counter[str]:
    """Sums a field of kernels or of buffers for each line of source, or for each argument.

    Lines are named without their folders, since the baseline may come from another checkout.
    """
    totals: Counter[str] = Counter()
    for row in rows:
        source = moved.get(row.source, row.source) or "(no line)"
        if "argument " not in source:
            source = PurePath(source).name
        totals[source] += getattr(row, field)
    return totals


def _grown_lines(old: Counter[str], new: Counter[str]) -> list[tuple[str, float]]:
    """Returns the lines whose totals have grown most, each with its growth."""
    _remove_unchanged(old, new)
    growths = new - old
    least_growth = _LEAST_SHARE_OF_GROWTH * growths.total()
    largest = growths.most_common(_MOST_LINES_SHOWN)
    return [(line, growth) for line, growth in largest if growth >= least_growth]


def _remove_unchanged(old: Counter[str], new: Counter[str]) -> None:
    """Removes from both counters the pairs of lines whose totals are equal.

    Lines of the same name are paired first. An edit may change the name that a line or an argument
    goes by, so the rest are then paired by their totals alone.
    """
    for needs_same_name in (True, False):
        for new_line, total in list(new.items()):
            old_lines = [new_line] if needs_same_name else list(old)
            for old_line in old_lines:
                if abs(old[old_line] - total) <= _UNCHANGED_SHARE * total:
                    del old[old_line]
                    del new[new_line]
                    break
