"""The analytic model: a kernel's work, at a fitted share of each of the device's peak rates.

A kernel takes its serial work, and a soft maximum of the times of the matrix unit, the vector unit,
memory and the network. Each kind of work has one coefficient. A platform's devices share
these, and each departs from them only as far as its own measurements demand.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, sparse

from tpugraphs.timing.work import TERMS, UNITS, Work

# `overlap` is the power of the soft maximum. `dispatch` is a program's own start, in microseconds.
NAMES = (*TERMS, "overlap", "dispatch")

# Before any measurement: how many times its time at peak each kind of work takes.
_EXPECTED = {
    **dict.fromkeys(NAMES, 1.25),
    **{"matmul": 1.1, "custom": 1.5, "transcendental": 4, "half": 10, "reduction": 2},
    **{"relayout": 6, "sort": 8, "index": 1, "reread": 1, "on_chip": 0.15, "partial_tiles": 8},
    **{"ring": 1, "neighbour": 1, "hops": 10, "launch": 0.5, "overlap": 4, "dispatch": 1},
}
_BY_PLATFORM: dict[str, dict[str, float]] = {
    "tpu": {},
    "gpu": {"matmul": 1.4, "convolution": 2, "launch": 2.5, "dispatch": 20, "relayout": 2},
    "cpu": {"convolution": 2, "sort": 100, "relayout": 16, "overlap": 1.5, "dispatch": 15},
}
# How far, as a logarithm, a platform's coefficient may lie from the expected, and a device's from
# its platform's.
# A TPU is built to run large matmuls and transfers near its peak, so those are known best.
_PLATFORM_SPREAD = {
    "tpu": np.array([0.08 if name in ("matmul", "read", "write") else 0.5 for name in NAMES]),
    "gpu": np.full(len(NAMES), 0.5),
    "cpu": np.full(len(NAMES), 2.0),
}
_DEVICE_SPREAD = 0.2
_NOISE = 0.15  # Of a label, as a logarithm. Errors beyond it count less than in squares.

_OF_UNIT = np.array([[term in terms for terms in UNITS.values()] for term in TERMS], float)


class Labels(NamedTuple):
    """Measured times on one device, each of one kernel or of a whole program.

    Attributes:
        terms: `[kernels, terms]`, from `terms_of`.
        counts: `[labels, kernels]`: how often each kernel ran within each label.
        is_program: whether each label includes a dispatch.
    """

    terms: np.ndarray
    counts: sparse.csr_array
    is_program: np.ndarray
    seconds: np.ndarray
    weights: np.ndarray


class Roofline(NamedTuple):
    logs: np.ndarray  # Of the coefficients, in the order of `NAMES`.

    @classmethod
    def expected(cls, platform: str) -> "Roofline":
        """The analytic bound alone, fitted to nothing."""
        return cls.of({**_EXPECTED, **_BY_PLATFORM[platform]})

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

    def errors(self, labels: Labels) -> np.ndarray:
        """The logarithm of predicted over measured."""
        seconds = labels.counts @ self.seconds(labels.terms) + labels.is_program * self.dispatch
        return np.log(seconds / labels.seconds)


def terms_of(works: Sequence[Work]) -> np.ndarray:
    return np.array([[*work.terms.values()] for work in works]).reshape(-1, len(TERMS))


def fit_platform(platform: str, devices: Mapping[str, Labels]) -> dict[str, Roofline]:
    """For each of these devices, and under the platform's own name for all others."""
    expected = Roofline.expected(platform).logs

    def rooflines(offsets: np.ndarray) -> list[Roofline]:
        shared, *own = offsets.reshape(-1, len(NAMES))
        shared = expected + shared * _PLATFORM_SPREAD[platform]
        return [Roofline(shared), *(Roofline(shared + each * _DEVICE_SPREAD) for each in own)]

    def residuals(offsets: np.ndarray) -> np.ndarray:
        fitted = zip(rooflines(offsets)[1:], devices.values(), strict=True)
        return np.concatenate([offsets, *(_misfit(each, labels) for each, labels in fitted)])

    def jacobian(offsets: np.ndarray) -> np.ndarray:
        """A device's labels depend only on its own coefficients, so each is differenced alone."""
        fitted = zip(rooflines(offsets)[1:], devices.values(), strict=True)
        blocks = [_slopes(each, labels) for each, labels in fitted]
        shared, own = np.vstack(blocks), linalg.block_diag(*blocks)
        by_label = np.hstack([shared * _PLATFORM_SPREAD[platform], own * _DEVICE_SPREAD])
        return np.vstack([np.eye(len(offsets)), by_label])

    start = np.zeros((len(devices) + 1) * len(NAMES))
    found = optimize.least_squares(residuals, start, jacobian, ftol=1e-5)
    return dict(zip([platform, *devices], rooflines(found.x), strict=True))


def refit(start: Roofline, labels: Labels, spread: float) -> Roofline:
    """Moves from `start` only as far as these labels demand."""

    def residuals(offsets: np.ndarray) -> np.ndarray:
        return np.concatenate([offsets, _misfit(Roofline(start.logs + offsets * spread), labels)])

    found = optimize.least_squares(residuals, np.zeros(len(NAMES)), ftol=1e-5)
    return Roofline(start.logs + found.x * spread)


def _slopes(roofline: Roofline, labels: Labels) -> np.ndarray:
    """`[labels, coefficients]`."""
    moved = [_misfit(Roofline(roofline.logs + step), labels) for step in np.eye(len(NAMES)) * 1e-7]
    return np.transpose(moved - _misfit(roofline, labels)) / 1e-7


def _misfit(roofline: Roofline, labels: Labels) -> np.ndarray:
    """Its square grows as the error's square at first, and then only in proportion."""
    errors = roofline.errors(labels) / _NOISE
    return errors * np.sqrt(2 * labels.weights / (np.sqrt(1 + errors**2) + 1))
