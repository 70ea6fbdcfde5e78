"""Fitting the roofline's coefficients to measured times.

A platform's devices share them, and each departs from them only as its own measurements demand.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, sparse

from tpugraphs.assumptions.coefficients import Coefficients
from tpugraphs.assumptions.entries import entries_of
from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.hardware.roofline import NAMES, Roofline


class Labels(NamedTuple):
    """Measured times on one device, each of one kernel or of a whole program.

    Attributes:
        terms: `[kernels, terms]`, the seconds of each kind of work at the peak.
        counts: `[labels, kernels]`: how often each kernel ran within each label.
        is_program: whether each label includes a dispatch.
        noise: that of each label, as a logarithm.
    """

    terms: np.ndarray
    counts: sparse.csr_array
    is_program: np.ndarray
    seconds: np.ndarray
    weights: np.ndarray
    noise: float

    def errors(self, roofline: Roofline) -> np.ndarray:
        """The logarithm of predicted over measured."""
        in_kernels = self.counts @ roofline.seconds(self.terms)
        return np.log((in_kernels + np.where(self.is_program, roofline.dispatch, 0)) / self.seconds)


def fit_platform(platform: str, devices: Mapping[str, Labels]) -> dict[str, Roofline]:
    """For each of these devices, and under the platform's own name for all others."""
    expected = Roofline.expected(platform).logs

    def rooflines(offsets: np.ndarray) -> list[Roofline]:
        shared, *own = offsets.reshape(-1, len(NAMES))
        shared = expected + shared * _prior_widths(platform)
        return [
            Roofline(shared),
            *(Roofline(shared + each * fit_assumptions(platform).device_width) for each in own),
        ]

    def residuals(offsets: np.ndarray) -> np.ndarray:
        fitted = zip(rooflines(offsets)[1:], devices.values(), strict=True)
        return np.concatenate([offsets, *(_misfit(each, labels) for each, labels in fitted)])

    def jacobian(offsets: np.ndarray) -> np.ndarray:
        return _jacobian(platform, [*map(_slopes, rooflines(offsets)[1:], devices.values())])

    start = np.zeros((len(devices) + 1) * len(NAMES))
    found = optimize.least_squares(residuals, start, jacobian, ftol=1e-5)
    return dict(zip([platform, *devices], rooflines(found.x), strict=True))


def by_offset(platform: str, slopes: Sequence[np.ndarray]) -> np.ndarray:
    """From each device's `[labels, coefficients]` to slopes by the shared offsets and its own."""
    shared, own = np.vstack(slopes), linalg.block_diag(*slopes)
    return np.hstack(
        [shared * _prior_widths(platform), own * fit_assumptions(platform).device_width]
    )


def certainty(platform: str, fitted: Sequence[tuple[Roofline, Labels | None]]) -> np.ndarray:
    """A matrix that takes further offsets to the misfit that they would add to these devices'."""
    slopes = [
        _slopes(own, labels) if labels else np.zeros((1, len(NAMES))) for own, labels in fitted
    ]
    return np.asarray(np.linalg.qr(_jacobian(platform, slopes), mode="r"))


@cache
def _prior_widths(platform: str) -> np.ndarray:
    entries = entries_of(Coefficients)
    return np.array([entries[name].widths[platform] for name in NAMES])


def _jacobian(platform: str, slopes: Sequence[np.ndarray]) -> np.ndarray:
    """A device's labels depend only on its own coefficients, so each was differenced alone."""
    by_label = by_offset(platform, slopes)
    return np.vstack([np.eye(by_label.shape[1]), by_label])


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
    errors = labels.errors(roofline) / labels.noise
    return errors * np.sqrt(2 * labels.weights / (np.sqrt(1 + errors**2) + 1))
