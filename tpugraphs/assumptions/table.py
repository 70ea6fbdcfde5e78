"""The table of one platform, which cost code asks and a time model stores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from tpugraphs.assumptions.algorithms import AlgorithmAssumptions
from tpugraphs.assumptions.engines import EngineAssumptions
from tpugraphs.assumptions.entries import Entry, LabelSort, entries_of, table_for
from tpugraphs.assumptions.intervals import IntervalAssumptions
from tpugraphs.assumptions.kernels import KernelAssumptions
from tpugraphs.assumptions.passes import PassAssumptions
from tpugraphs.assumptions.transfers import TransferAssumptions


@dataclass(frozen=True)
class Assumptions(
    EngineAssumptions,
    IntervalAssumptions,
    TransferAssumptions,
    AlgorithmAssumptions,
    KernelAssumptions,
    PassAssumptions,
):
    """All that an estimate takes for granted about one platform."""

    def moved(self, platform: str, deviations: Mapping[str, float]) -> Self:
        """Returns the table with these parameters so many deviations from their priors' centres."""
        entries = entries_of(self)
        values = {name: entries[name].moved(platform, size) for name, size in deviations.items()}
        return replace(self, **values)  # type: ignore[arg-type]


@cache
def default_assumptions(platform: str) -> Assumptions:
    """Returns the table before any fit, with each parameter at the centre of its prior.

    >>> default_assumptions("tpu").has_torus, default_assumptions("gpu").has_torus
    (True, False)
    """
    return table_for(Assumptions, platform)


@cache
def fitted_parameters(platform: str, labels: LabelSort) -> dict[str, Entry]:
    """Returns the parameters that such labels move on this platform, by name."""
    entries = entries_of(Assumptions).items()
    return {
        name: entry for name, entry in entries if entry.labels == labels and entry.widths[platform]
    }
