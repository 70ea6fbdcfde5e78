"""Fits the roofline's coefficients, and the parameters of kernels' costs, to measured times.

This is a maximum a posteriori fit of a hierarchical model, with a pseudo-Huber loss on the
logarithms of the times. A platform's devices share their coefficients, and each departs from them
only as far as its own measurements demand.

The unknowns are *offsets*: distances from the centre of a prior, in its standard deviations. So the
prior adds just the square of each offset to the loss.
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import optimize

from tpugraphs.assumptions.coefficients import Coefficients
from tpugraphs.assumptions.entries import entries_of
from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.hardware.roofline import COEFFICIENTS, Roofline
from tpugraphs.timing.learning.measurements import Labels

_TOLERANCE = 1e-5  # A fit ends when a round lowers its loss by less than this share.
_DIFFERENCE = 1e-7  # This is the step of a finite difference.


class PlatformFit(NamedTuple):
    """What a platform's timed kernels have taught.

    Attributes:
        rooflines: one for each measured device, and under the platform's name one for all others.
        parameter_offsets: the offset of each parameter whose slopes were given.
    """

    rooflines: dict[str, Roofline]
    parameter_offsets: np.ndarray


def fit_platform(
    platform: str,
    labels: Mapping[str, Labels],
    term_slopes: Mapping[str, np.ndarray] | None = None,
) -> PlatformFit:
    """Fits the rooflines of all of a platform's devices at once.

    Args:
        platform: "tpu", "gpu" or "cpu".
        labels: the measurements of each device.
        term_slopes: for each device, how the logarithms of its labels' terms change with the
            offsets of some parameters, as `[kernels, terms, parameters]`. Those parameters are then
            fitted too.
    """
    if term_slopes is None:
        term_slopes = {name: np.zeros((*labels[name].terms.shape, 0)) for name in labels}
    parameter_count = next(iter(term_slopes.values())).shape[-1]
    centre = Roofline.unfitted(platform).logs
    maps = offset_maps(platform, list(labels))
    offset_count = maps[platform].shape[1]

    def device_misfit(name: str, logs: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        terms = labels[name].terms * np.exp(term_slopes[name] @ parameters)
        return _misfit(logs, labels[name]._replace(terms=terms))

    def residuals(unknowns: np.ndarray) -> np.ndarray:
        offsets, parameters = np.split(unknowns, [offset_count])
        misfits = [device_misfit(x, centre + maps[x] @ offsets, parameters) for x in labels]
        return np.concatenate([unknowns, *misfits])

    def device_jacobian(name: str, unknowns: np.ndarray) -> np.ndarray:
        """A device's labels depend on its own coefficients alone, so only those are differenced."""
        offsets, parameters = np.split(unknowns, [offset_count])
        logs = centre + maps[name] @ offsets
        terms = labels[name].terms * np.exp(term_slopes[name] @ parameters)
        by_offset = _slopes(logs, labels[name]._replace(terms=terms)) @ maps[name]
        misfit = device_misfit(name, logs, parameters)
        by_parameter = [
            (device_misfit(name, logs, parameters + step) - misfit) / _DIFFERENCE
            for step in np.eye(parameter_count) * _DIFFERENCE
        ]
        return np.column_stack([by_offset, *by_parameter])

    def jacobian(unknowns: np.ndarray) -> np.ndarray:
        of_labels = [device_jacobian(name, unknowns) for name in labels]
        return np.vstack([np.eye(len(unknowns)), *of_labels])

    start = np.zeros(offset_count + parameter_count)
    solution = optimize.least_squares(residuals, start, jacobian, ftol=_TOLERANCE)
    offsets, parameters = np.split(solution.x, [offset_count])
    rooflines = {name: Roofline(centre + maps[name] @ offsets) for name in maps}
    return PlatformFit(rooflines, parameters)


def refit(start: Roofline, labels: Labels, prior_width: float) -> Roofline:
    """Moves a roofline only as far as these labels demand, under a prior that is centred on it."""

    def residuals(offsets: np.ndarray) -> np.ndarray:
        return np.concatenate([offsets, _misfit(start.logs + offsets * prior_width, labels)])

    solution = optimize.least_squares(residuals, np.zeros(len(COEFFICIENTS)), ftol=_TOLERANCE)
    return Roofline(start.logs + solution.x * prior_width)


def offset_maps(platform: str, devices: list[str]) -> dict[str, np.ndarray]:
    """Returns the matrices that take all offsets to the change of each device's coefficients.

    The offsets are first the platform's, and then those of each device in turn. Each matrix is
    `[coefficients, offsets]`. The one under the platform's name is for a device without offsets.
    """
    count = len(COEFFICIENTS)
    shared = np.zeros((count, count * (len(devices) + 1)))
    shared[:, :count] = np.diag(_prior_widths(platform))
    maps = {platform: shared}
    for number, device in enumerate(devices, start=1):
        departure = np.eye(*shared.shape, k=number * count)
        maps[device] = shared + departure * fit_assumptions(platform).device_width
    return maps


def information_of(roofline: Roofline, labels: Labels) -> np.ndarray:
    """Returns how firmly the labels hold the roofline, as `[coefficients, coefficients]`.

    This is their Fisher information in the Gauss-Newton approximation. With it, a later fit to
    other labels can move the roofline without reading these labels again.
    """
    slopes = _slopes(roofline.logs, labels)
    return slopes.T @ slopes


@cache
def _prior_widths(platform: str) -> np.ndarray:
    entries = entries_of(Coefficients)
    return np.array([entries[name].widths[platform] for name in COEFFICIENTS])


def _slopes(logs: np.ndarray, labels: Labels) -> np.ndarray:
    """Returns the derivatives of the misfit, as `[labels, coefficients]`."""
    moved = [_misfit(logs + step, labels) for step in np.eye(len(COEFFICIENTS)) * _DIFFERENCE]
    return np.transpose(moved - _misfit(logs, labels)) / _DIFFERENCE


def _misfit(logs: np.ndarray, labels: Labels) -> np.ndarray:
    """Returns residuals whose squares are the labels' weighted pseudo-Huber losses.

    That loss grows as the square of a small error, and only in proportion to a large one.
    """
    errors = labels.errors(Roofline(logs)) / labels.noise
    return errors * np.sqrt(2 * labels.weights / (np.sqrt(1 + errors**2) + 1))
