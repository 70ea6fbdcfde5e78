"""The four sorts of assumption, and how a table declares one.

- A *fact* is what a data sheet, a textbook or XLA's code says.
- A *rule* is something that a compiler does, and that one of our passes imitates.
- A *parameter* has a prior, and is fitted to measured times inside each fold.
- A *guess* is set by hand, and no fit moves it. Its source says whether a measurement was in view.

A table is a frozen dataclass, each of whose fields is made by a function here. A value is the same
on every platform, unless it is given as `by_platform(...)`.
"""

from collections.abc import Mapping
from dataclasses import field, fields
from math import exp
from typing import Any, Literal, NamedTuple, TypeVar

PLATFORMS = ("tpu", "gpu", "cpu")

LabelSort = Literal["kernels", "steps", "servers"]
_Table = TypeVar("_Table")


class _ByPlatform(NamedTuple):
    tpu: Any
    gpu: Any
    cpu: Any


class Entry(NamedTuple):
    """What is known of one assumption.

    Attributes:
        sort: "fact", "rule", "parameter" or "guess".
        unit: that of its value. It is empty for a switch or a pure number.
        meaning: whole sentences that can be understood without the other entries.
        source: where the value comes from. A rule names the XLA pass that it stands for.
        values: its value on each platform. For a parameter, that is the centre of its prior.
        widths: the standard deviation of a parameter's prior on each platform. Where it is 0, the
            parameter plays no part, or is not fitted.
        labels: what a parameter is fitted to: timed "kernels", whole "steps", or "servers".
    """

    sort: Literal["fact", "rule", "parameter", "guess"]
    values: Mapping[str, Any]
    unit: str
    meaning: str
    source: str
    widths: Mapping[str, float] = {}
    labels: LabelSort | None = None

    def moved(self, platform: str, deviations: float) -> float:
        """Returns a parameter's value, so many standard deviations from its prior's centre.

        The prior of one that is fitted to kernels or to servers is log-normal. That of one that is
        fitted to steps is normal and cut off at 0, since a step's time is nearly linear in it.
        """
        centre = self.values[platform]
        change = deviations * self.widths[platform]
        return max(0.0, centre + change) if self.labels == "steps" else centre * exp(change)


def by_platform(*, tpu: Any, gpu: Any, cpu: Any) -> Any:
    """Returns a value that differs between platforms."""
    return _ByPlatform(tpu, gpu, cpu)


def fact(value: Any, unit: str, meaning: str, *, source: str) -> Any:
    """Declares what a data sheet, a textbook or XLA's code says. Nothing may move it."""
    return _field(Entry("fact", _on_each_platform(value), unit, meaning, source))


def rule(is_on: Any, meaning: str, *, xla_pass: str) -> Any:
    """Declares something that a compiler does. `benchmarks.assumptions` switches each off."""
    return _field(Entry("rule", _on_each_platform(is_on), "", meaning, xla_pass))


def parameter(
    centre: Any, unit: str, meaning: str, *, width: Any, labels: LabelSort, source: str
) -> Any:
    """Declares a number that is fitted to labels, within each fold, from a prior."""
    values = _on_each_platform(centre)
    widths = _on_each_platform(width)
    return _field(Entry("parameter", values, unit, meaning, source, widths, labels))


def guess(value: Any, unit: str, meaning: str, *, source: str = "Our judgement.") -> Any:
    """Declares a number that is set by hand, and that no fit moves."""
    return _field(Entry("guess", _on_each_platform(value), unit, meaning, source))


def entries_of(table: Any) -> dict[str, Entry]:
    """Returns the entries of a table or of its class, by name."""
    return {declared.name: declared.metadata["entry"] for declared in fields(table)}


def table_for(table: type[_Table], platform: str) -> _Table:
    """Returns the table with this platform's values."""
    return table(**{name: entry.values[platform] for name, entry in entries_of(table).items()})


def _on_each_platform(value: Any) -> dict[str, Any]:
    return value._asdict() if isinstance(value, _ByPlatform) else dict.fromkeys(PLATFORMS, value)


def _field(entry: Entry) -> Any:
    return field(metadata={"entry": entry})
