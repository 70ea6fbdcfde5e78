"""The analytic model: a kernel's work, at a fitted share of each of the device's peak rates.

A kernel takes its serial work, and a soft maximum of the times of the matrix unit, the vector unit,
memory and the network. Each kind of work has one coefficient.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tpugraphs.assumptions.coefficients import Coefficients
from tpugraphs.assumptions.entries import table_for
from tpugraphs.hardware.devices import Device

# The units of a device, and the kinds of work that each does.
UNITS = {
    # Within a Pallas kernel, the matrix unit waits for the arithmetic between its matmuls.
    "matrix": ("matmul", "convolution", "custom", "between_matmuls", "half_matmul"),
    "vector": ("elementwise", "transcendental", "reduction", "relayout", "sort", "index"),
    "memory": ("read", "write", "reread", "on_chip", "partial_tiles", "fetch"),
    "network": ("ring", "exchange", "within_chip", "neighbour", "hops", "host", "between_slices"),
    # Nothing runs beside these. A TPU has no float16, and converts it before and after its work.
    "serial": ("half", "launch", "grid_step"),
}
TERMS = tuple(term for terms in UNITS.values() for term in terms)
# `overlap` is the power of the soft maximum. `dispatch` is a program's own start, in microseconds.
NAMES = (*TERMS, "overlap", "dispatch")


_OF_UNIT = np.array([[term in terms for terms in UNITS.values()] for term in TERMS], float)


def at_peak(device: Device, flops: Any = 0, size: Any = 0) -> tuple[Any, Any]:
    """The seconds that bfloat16 matmuls of so many FLOPs take, and moving so many bytes."""
    return flops / device.matrix_flops, size / device.memory_bandwidth


class Roofline(NamedTuple):
    logs: np.ndarray  # Of the coefficients, in the order of `NAMES`.

    @classmethod
    def expected(cls, platform: str) -> "Roofline":
        """The analytic bound alone, fitted to nothing."""
        return cls.of(vars(table_for(Coefficients, platform)))

    @classmethod
    def of(cls, coefficients: Mapping[str, float]) -> "Roofline":
        return cls(np.log([coefficients[name] for name in NAMES]))

    @property
    def coefficients(self) -> dict[str, float]:
        return dict(zip(NAMES, np.exp(self.logs).tolist(), strict=True))

    @property
    def dispatch(self) -> float:
        return float(np.exp(self.logs[-1])) * 1e-6

    def by_term(self, terms: np.ndarray) -> np.ndarray:
        return terms * np.exp(self.logs[: len(TERMS)])

    def by_unit(self, terms: np.ndarray) -> np.ndarray:
        """`[kernels, units]`: how long each unit is busy."""
        return self.by_term(terms) @ _OF_UNIT

    def seconds(self, terms: np.ndarray) -> np.ndarray:
        units, power = self.by_unit(terms), max(1.0, np.exp(self.logs[-2]))
        longest = units[:, :-1].max(axis=1, initial=1e-30)
        shares = units[:, :-1] / longest[:, None]
        return longest * (shares**power).sum(axis=1) ** (1 / power) + units[:, -1]

    def least_seconds(self, at_peak: float, *terms: str) -> float:
        """Of work that may be of any of these kinds. A fit can show a device to beat its peak."""
        return at_peak * min(1, *(self.coefficients[term] for term in terms))
