"""Learns from whole steps, of which only the time is known.

Steps of one name are a *group*, such as those of one model on one device from one source. They
share their faults, so a group counts for less than its rows, and is left out whole.

The steps of one *source* also share its code, which may be tuned well or badly. So each source has
an offset of its own, as in a mixed-effects model. The offsets keep one source's habits out of the
model, and are not a part of it.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from tpugraphs.assumptions.entries import entries_of
from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.assumptions.passes import PassAssumptions
from tpugraphs.assumptions.table import Assumptions, fitted_parameters
from tpugraphs.hardware.devices import known_devices
from tpugraphs.hardware.roofline import COEFFICIENTS, Roofline
from tpugraphs.timing.learning.fitting import half_width_of, log_errors
from tpugraphs.timing.learning.roofline_fit import offset_maps
from tpugraphs.timing.learning.task import Models
from tpugraphs.timing.model.device_model import DeviceModel, Steps
from tpugraphs.timing.model.gpu_features import generation_of
from tpugraphs.timing.model.workload import Workload

# This takes a step through our compiler's passes again, under another table.
Replan = Callable[[Workload, Assumptions], Workload]

# Slopes are found by finite differences. A coefficient's logarithm moves by this much.
_COEFFICIENT_STEP = 1e-4
# A parameter may be a threshold or a whole number, which a small step would not move. So it moves
# by this many standard deviations of its prior.
_PARAMETER_STEP = 1.0


class KernelFit(NamedTuple):
    """What timed kernels have taught, which is the prior of a fit to steps.

    Attributes:
        models: by device, and by platform for its other devices.
        information: how firmly each device's kernels hold its roofline. See `information_of`.
    """

    models: Models
    information: Mapping[str, np.ndarray]


class StepFit:
    """Fits one platform's models to any subset of some steps.

    Three things move: the rooflines, as far as their kernels leave room; for each generation of
    GPUs, the slowdown from its limit of power; and the table's parameters of steps. The unknowns
    are their offsets, in that order, each in standard deviations of its prior.

    The logarithm of a step's time is nearly linear in all of them. So the slopes are found once,
    and the fit of each fold is a small linear problem.

    Args:
        steps: the steps that may be learned from.
        prior: the models before any step.
        replan: without it, the parameters of our compiler's passes stay as they are.
        sources: the source of each step, if that is known.
        families: the family of models that each step belongs to, if that is known.
    """

    def __init__(
        self,
        steps: Sequence[Workload],
        prior: KernelFit,
        replan: Replan | None = None,
        *,
        sources: Sequence[str] = (),
        families: Sequence[str] = (),
    ) -> None:
        platform = steps[0].platform
        self.steps = list(steps)
        self.groups = np.array([step.name for step in steps])
        self._platform = platform
        self._settings = fit_assumptions(platform)
        self._parameters = fitted_parameters(platform, "steps")
        self._replan = replan
        # Each of these labels the steps. The interval comes from leaving out one label at a time.
        self._labellings = [np.array(x) for x in (sources, families) if x] or [self.groups]
        is_of_source = [[source == other for other in sorted(set(sources))] for source in sources]
        source_columns = np.reshape(is_of_source, (len(steps), len(set(sources))))
        self._source_slopes = self._settings.source_width * source_columns

        of_platform = prior.models.get(platform) or DeviceModel.untrained(platform)
        devices = {step.cluster.device.name for step in steps}
        devices |= {name for name in prior.models if name.startswith(f"{platform}-")}
        self._priors = {name: prior.models.get(name, of_platform) for name in sorted(devices)}
        self._priors[platform] = of_platform
        self._maps = offset_maps(platform, sorted(devices))
        self._generations = sorted({generation_of(step.cluster.device) for step in steps} - {""})

        log_errors, matmul_shares, jacobian = zip(*map(self._linearise, steps), strict=True)
        self._log_errors = np.array(log_errors)
        self._matmul_shares = np.array(matmul_shares)
        self._jacobian = np.array(jacobian)
        self._prior_precision = self._precision_of(prior.information)

    def models(self, is_taught: np.ndarray) -> Models:
        """Returns a model of every device and of the platform, taught by these of the `steps`."""
        of_rooflines, of_generations, of_parameters = self._parts(self._offsets(is_taught))
        offsets = dict(zip(self._parameters, of_parameters.tolist(), strict=True))
        # A pass's parameter is a threshold, and sizes that are powers of two often lie right on it.
        # The least move would flip them, unseen by the fit. So it moves only by whole steps.
        for name in offsets.keys() & entries_of(PassAssumptions).keys():
            offsets[name] = math.trunc(offsets[name] / _PARAMETER_STEP) * _PARAMETER_STEP
        assumptions = self._priors[self._platform].assumptions.moved(self._platform, offsets)
        slowdowns = 1 + of_generations * self._settings.sustained_width
        sustained = dict(zip(self._generations, slowdowns.tolist(), strict=True))
        half_widths = self._half_widths(is_taught)
        step_counts = Counter(step.cluster.device.name for step in compress(self.steps, is_taught))

        models = {}
        for name, prior in self._priors.items():
            device = known_devices().get(name)
            generation = generation_of(device) if device else ""
            models[name] = replace(
                prior,
                roofline=Roofline(prior.roofline.logs + self._maps[name] @ of_rooflines),
                assumptions=assumptions,
                programs=prior.programs + step_counts[name],
                steps=Steps(half_widths, sustained=sustained.get(generation, 1)),
            )
        return models

    def log_errors(self, is_taught: np.ndarray) -> np.ndarray:
        """Returns the log error on each of the `steps`, once these have been learned from."""
        return self._log_errors + self._jacobian @ self._offsets(is_taught)

    def _linearise(self, step: Workload) -> tuple[float, float, np.ndarray]:
        """Returns a step's log error, its share of plain matmuls, and the error's slopes."""
        assert step.seconds
        device = step.cluster.device
        model = self._priors[device.name]
        counted = step.assuming(model.assumptions)
        prediction = model.predict(counted)

        exposed = counted.exposed(prediction.timeline)
        by_coefficient = _roofline_slopes(model.roofline, counted.terms) @ exposed
        is_of_generation = np.isin(self._generations, generation_of(device))
        by_parameter = [
            self._seconds_if_moved(step, model, name) / prediction.total - 1
            for name in self._parameters
        ]
        slopes = [
            by_coefficient @ self._maps[device.name] / prediction.total,
            is_of_generation * self._settings.sustained_width,
            np.divide(by_parameter, _PARAMETER_STEP),
        ]
        log_error = np.log(prediction.total / step.seconds)
        return log_error, prediction.matmul_share, np.concatenate(slopes)

    def _seconds_if_moved(self, step: Workload, model: DeviceModel, parameter: str) -> float:
        table = model.assumptions.moved(self._platform, {parameter: _PARAMETER_STEP})
        if self._replan and parameter in entries_of(PassAssumptions):
            step = self._replan(step, table)
        return replace(model, assumptions=table).predict(step).total

    def _precision_of(self, information: Mapping[str, np.ndarray]) -> np.ndarray:
        """Returns the precision of the offsets, from their priors and from the kernels' labels."""
        # A network was trained on its roofline's errors, so that roofline must nearly stay.
        is_held = bool(self._priors[self._platform].network)
        weight = self._settings.network_label_weight if is_held else 1
        of_rooflines = np.eye(self._maps[self._platform].shape[1])
        for name, matrix in self._maps.items():
            if name in information and name != self._platform:
                of_rooflines += weight * matrix.T @ information[name] @ matrix
        of_others = np.eye(len(self._generations) + len(self._parameters))
        return linalg.block_diag(of_rooflines, of_others)

    def _parts(self, offsets: np.ndarray) -> list[np.ndarray]:
        """Splits the offsets into those of the rooflines, the generations and the parameters."""
        roofline_count = self._maps[self._platform].shape[1]
        return np.split(offsets, [roofline_count, roofline_count + len(self._generations)])

    def _offsets(self, is_taught: np.ndarray) -> np.ndarray:
        """Minimises a pseudo-Huber loss and the Gaussian prior, by reweighted least squares."""
        groups = self.groups[is_taught].tolist()
        group_sizes = Counter(groups)
        sizes = np.array([group_sizes[group] for group in groups], float)
        weights = sizes ** (self._settings.group_weight_power - 1)
        jacobian = np.hstack([self._jacobian, self._source_slopes])[is_taught]
        errors = self._log_errors[is_taught]
        source_count = self._source_slopes.shape[1]
        prior_precision = linalg.block_diag(self._prior_precision, np.eye(source_count))

        offsets = np.zeros(jacobian.shape[1])
        for _ in range(self._settings.reweighting_rounds if groups else 0):
            # The noise is what the fit cannot explain. A row weighs less the further it lies off.
            residuals = errors + jacobian @ offsets
            noise = math.sqrt(np.average(residuals**2, weights=weights))
            noise = max(noise, self._settings.least_step_noise)
            row_weights = weights / noise**2 / np.hypot(1, residuals / noise)
            weighted = jacobian.T * row_weights
            precision = prior_precision + weighted @ jacobian
            offsets = -linalg.solve(precision, weighted @ errors, assume_a="pos")
        offsets = offsets[: len(self._prior_precision)]

        # No kernel runs faster within a step than alone, and no parameter falls below 0.
        of_rooflines, of_generations, of_parameters = self._parts(offsets)
        at_zero = [
            -entry.values[self._platform] / entry.widths[self._platform]
            for entry in self._parameters.values()
        ]
        return np.concatenate(
            [of_rooflines, np.maximum(of_generations, 0), np.maximum(of_parameters, at_zero)]
        )

    def _half_widths(self, is_taught: np.ndarray) -> tuple[float, float]:
        """Returns the interval's half-width for the time in plain matmuls, and for the rest.

        They come from the steps' errors when their whole source or family is left out, or else
        their group. Plain matmuls are known best, so an interval grows with the share of all other
        work.
        """
        by_labelling = [self._errors_left_out(labels, is_taught) for labels in self._labellings]
        errors = np.concatenate(by_labelling)
        matmul_shares = np.tile(self._matmul_shares[is_taught], len(by_labelling))
        shares = np.column_stack([matmul_shares, 1 - matmul_shares])

        typical, _ = optimize.nnls(shares, np.abs(errors))
        typical = typical.clip(self._settings.least_step_half_width)
        of_matmuls, of_others = typical * half_width_of(errors / (shares @ typical), self._platform)
        return float(of_matmuls), float(of_others)

    def _errors_left_out(self, labels: np.ndarray, is_taught: np.ndarray) -> np.ndarray:
        """Returns the log error on each taught step, by a fit without the steps of its label."""
        errors = np.zeros(len(self.steps))
        for label in np.unique(labels[is_taught]):
            is_left_out = labels == label
            errors[is_left_out] = self.log_errors(is_taught & ~is_left_out)[is_left_out]
        return errors[is_taught]


def corrected(model: DeviceModel, workloads: Sequence[Workload]) -> DeviceModel:
    """Scales a device's times by the geometric mean of its errors on all of a user's own steps."""
    steps = model.steps or Steps()
    errors = log_errors(model, workloads)
    count = steps.corrections + len(errors)
    scale = steps.scale * float(np.exp(-sum(errors) / count))
    steps = steps._replace(scale=scale, corrections=count)
    return replace(model, steps=steps, programs=model.programs + len(errors))


def _roofline_slopes(roofline: Roofline, terms: np.ndarray) -> np.ndarray:
    """Returns the slopes of the kernels' log times, as `[coefficients, kernels]`."""
    steps = np.eye(len(COEFFICIENTS)) * _COEFFICIENT_STEP
    moved = [Roofline(roofline.logs + step).seconds(terms) for step in steps]
    return np.log(moved / roofline.seconds(terms)) / _COEFFICIENT_STEP
