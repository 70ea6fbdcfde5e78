"""The roofline model, which times a kernel's work at a fitted share of each of the peak rates.

A kernel's work is split into terms. Each term is the seconds that one sort of work would take at
the device's peak, and has one coefficient that scales it. The terms of one unit of the device add
up. The matrix unit, the vector unit, memory and the network run side by side, so a kernel takes a
soft maximum (a p-norm) of their times. Its serial work comes on top of that.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tpugraphs.assumptions.coefficients import Coefficients
from tpugraphs.assumptions.entries import table_for
from tpugraphs.hardware.devices import Device

# These are the units of a device, each with its terms. `Coefficients` says what each term counts.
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
# Two further coefficients scale no term. `overlap` is the power of the soft maximum, and `dispatch`
# is the time to start a whole program, in microseconds.
COEFFICIENTS = (*TERMS, "overlap", "dispatch")

_OVERLAP_INDEX = COEFFICIENTS.index("overlap")
_DISPATCH_INDEX = COEFFICIENTS.index("dispatch")
_MICROSECOND = 1e-6
_TINY_SECONDS = 1e-30  # This keeps a kernel without any work from dividing by zero.
# This matrix, `[terms, units]`, is 1 where a term belongs to a unit. The serial unit comes last.
_TERM_TO_UNIT = np.array([[term in terms for terms in UNITS.values()] for term in TERMS], float)


def at_peak(device: Device, flops: Any = 0, size: Any = 0) -> tuple[Any, Any]:
    """Returns the seconds of `flops` in bfloat16 matmuls, and those of moving `size` bytes.

    Both are at the device's peak rates. Either argument may be a number or an array.
    """
    return flops / device.matrix_flops, size / device.memory_bandwidth


class Roofline(NamedTuple):
    """The coefficients of one device, which turn the terms of its kernels into seconds.

    Attributes:
        logs: The natural logarithms of the coefficients, in the order of `COEFFICIENTS`.
    """

    logs: np.ndarray

    @classmethod
    def unfitted(cls, platform: str) -> "Roofline":
        """Returns the roofline before any fit, with each coefficient at its prior's centre."""
        priors = table_for(Coefficients, platform)
        return cls.of(vars(priors))

    @classmethod
    def of(cls, coefficients: Mapping[str, float]) -> "Roofline":
        """Returns the roofline with these coefficients, which are given by name."""
        return cls(np.log([coefficients[name] for name in COEFFICIENTS]))

    @property
    def coefficients(self) -> dict[str, float]:
        """The coefficients by name."""
        return dict(zip(COEFFICIENTS, np.exp(self.logs).tolist(), strict=True))

    @property
    def dispatch(self) -> float:
        """The seconds that it takes to start a program."""
        return float(np.exp(self.logs[_DISPATCH_INDEX])) * _MICROSECOND

    def by_term(self, terms: np.ndarray) -> np.ndarray:
        """Returns `terms`, `[kernels, terms]`, with each one scaled by its coefficient."""
        return terms * np.exp(self.logs[: len(TERMS)])

    def by_unit(self, terms: np.ndarray) -> np.ndarray:
        """Returns the seconds for which each unit is busy, `[kernels, units]`."""
        return self.by_term(terms) @ _TERM_TO_UNIT

    def seconds(self, terms: np.ndarray) -> np.ndarray:
        """Returns the seconds of each kernel, `[kernels]`, from its terms, `[kernels, terms]`."""
        unit_seconds = self.by_unit(terms)
        parallel_seconds = unit_seconds[:, :-1]
        serial_seconds = unit_seconds[:, -1]
        power = max(1.0, np.exp(self.logs[_OVERLAP_INDEX]))

        # The p-norm is taken relative to the longest time, so that no power underflows.
        longest = parallel_seconds.max(axis=1, initial=_TINY_SECONDS)
        shares = parallel_seconds / longest[:, None]
        soft_maximum = longest * (shares**power).sum(axis=1) ** (1 / power)
        return soft_maximum + serial_seconds

    def least_seconds(self, peak_seconds: float, *terms: str) -> float:
        """Returns a lower limit on the time of work that may fall under any of these terms.

        That is `peak_seconds`, unless a fit has shown the device to beat its stated peak.
        """
        coefficients = self.coefficients
        least_coefficient = min(coefficients[term] for term in terms)
        return peak_seconds * min(1, least_coefficient)
