"""Fits all of a device's model to timed kernels, but for its network.

The roofline is fitted first, and the network then learns what it misses. After that come the
neighbours, the factors for a whole call, and the interval.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, sparse

from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.assumptions.table import Assumptions, default_assumptions, fitted_parameters
from tpugraphs.timing.learning.measurements import Measurements
from tpugraphs.timing.learning.roofline_fit import fit_platform, refit
from tpugraphs.timing.model.device_model import CallFactors, DeviceModel, TrainedNetwork
from tpugraphs.timing.model.neighbours import Neighbours
from tpugraphs.timing.model.workload import Workload

# These are the workloads to learn from, and those to leave out.
Split = tuple[list[Workload], list[Workload]]


class Fit(NamedTuple):
    """A device's model with its roofline fitted, ready for its network to be trained.

    Attributes:
        model: the model so far.
        measured: what it learns from.
        left_out: programs that serve only to measure its interval.
    """

    model: DeviceModel
    measured: Measurements
    left_out: Sequence[Workload]

    @property
    def learnable(self) -> np.ndarray:
        """The rows of the kernels that a new network should learn from.

        There are none if the model has a network already, or if they would be too few.
        """
        rows = np.flatnonzero((self.measured.shares > 0) & self.measured.is_known)
        are_enough = len(rows) >= fit_assumptions(self.model.platform).fewest_kernels
        return rows if are_enough and not self.model.network else rows[:0]


def from_scratch(splits: Mapping[str, Split]) -> tuple[dict[str, DeviceModel], dict[str, Fit]]:
    """Fits the rooflines of these devices, and the parameters of their kernels' costs.

    Returns:
        A model for each device and for each platform, and the fit of each device. A platform's
        model serves its devices that have no measurements.
    """
    by_platform: dict[str, dict[str, Measurements]] = {}
    for name, (kept, _) in splits.items():
        by_platform.setdefault(kept[0].platform, {})[name] = Measurements(kept)

    models = {}
    fits = {}
    for platform, devices in by_platform.items():
        assumptions = _fit_parameters(platform, devices)
        recounted = {name: devices[name].assuming(assumptions) for name in devices}
        labels = {name: measured.labels for name, measured in recounted.items()}
        for name, roofline in fit_platform(platform, labels).rooflines.items():
            models[name] = DeviceModel(platform, roofline, assumptions)
        for name, measured in recounted.items():
            _, left_out = splits[name]
            fits[name] = Fit(models[name], measured, left_out)
    return models, {name: fits[name] for name in splits}


def of_all_gpus(workloads: Sequence[Workload]) -> Fit:
    """Fits one roofline to the kernels of several kinds of GPU, which will share a network."""
    kept, left_out = split(workloads)
    measured = Measurements(kept)
    model = DeviceModel.untrained("gpu")
    roofline = refit(model.roofline, measured.labels, fit_assumptions("gpu").shared_gpu_width)
    return Fit(replace(model, roofline=roofline), measured, left_out)


def from_model(model: DeviceModel, workloads: Sequence[Workload]) -> Fit:
    """Moves a model's roofline towards further measurements. Its assumptions stay as they are."""
    settings = fit_assumptions(model.platform)
    workloads = [workload.assuming(model.assumptions) for workload in workloads]
    kept, left_out = (workloads, []) if model.network else split(workloads)
    measured = Measurements(kept)

    # The roofline need explain only what the network's factors leave.
    factors, _ = model.network_factors(measured)
    labels = measured.labels._replace(counts=measured.labels.counts @ sparse.diags_array(factors))
    prior_width = settings.update_width if model.programs else settings.first_update_width
    if model.network:
        prior_width *= settings.update_width_under_network
    roofline = refit(model.roofline, labels, prior_width)
    return Fit(replace(model, roofline=roofline), measured, left_out)


def finished(fit: Fit, network: TrainedNetwork | None = None) -> DeviceModel:
    """Completes a model with its new network, if it has one, and with its neighbours."""
    model, measured, left_out = fit
    settings = fit_assumptions(model.platform)
    is_neighbour = measured.shares > 0
    if network:
        model = replace(model, network=network, neighbours=Neighbours.empty())
        if left_out:
            # A network with so much to learn from needs help only with work that is not counted.
            is_neighbour &= ~measured.is_known
    added = _neighbours(model, measured, is_neighbour)
    is_fresh = not model.programs or bool(left_out)
    model = replace(
        model,
        neighbours=model.neighbours.merged_with(added, model.assumptions),
        programs=model.programs + len(measured.workloads),
    )

    if settings.times_calls_on_the_host and (is_fresh or not model.network):
        model = replace(model, call=_fit_call_factors(model, measured.workloads))

    errors = log_errors(model, left_out)
    if len(errors) < settings.fewest_errors:
        return model
    return replace(model, half_width=half_width_of(errors, model.platform))


def half_width_of(errors: ArrayLike, platform: str) -> float:
    """Returns the size of error that 80% of new programs should stay within.

    This is split conformal prediction: the quantile is raised a little, since the errors are few.
    """
    sizes = np.abs(errors)
    level = fit_assumptions(platform).coverage * (1 + 1 / len(sizes))
    return float(np.quantile(sizes, min(1, level)))


def log_errors(model: DeviceModel, workloads: Sequence[Workload]) -> list[float]:
    """Returns the logarithm of predicted over measured time, for the workloads that have one."""
    return [
        np.log(model.predict(workload).total / workload.seconds)
        for workload in workloads
        if workload.seconds
    ]


def split(workloads: Sequence[Workload], fewest: int | None = None) -> Split:
    """Leaves some programs out, if there are at least `fewest`. Those of one name stay together."""
    settings = fit_assumptions(workloads[0].platform)
    names = sorted({workload.name for workload in workloads if workload.seconds}, key=_shuffled)
    if len(names) < (fewest or settings.fewest_programs):
        return list(workloads), []
    left_out = set(names[: round(len(names) * settings.left_out_share)])
    kept = [workload for workload in workloads if workload.name not in left_out]
    return kept, [workload for workload in workloads if workload.name in left_out]


def _shuffled(name: str) -> bytes:
    """Returns a key that sorts names at random, and alike on every machine."""
    return hashlib.sha256(name.encode(errors="replace")).digest()


def _fit_parameters(platform: str, devices: Mapping[str, Measurements]) -> Assumptions:
    """Returns the platform's table, with the parameters of kernels' costs fitted."""
    table = default_assumptions(platform)
    names = list(fitted_parameters(platform, "kernels"))
    if not names:
        return table
    labels = {device: measured.labels for device, measured in devices.items()}
    slopes = {device: measured.term_slopes for device, measured in devices.items()}
    offsets = fit_platform(platform, labels, slopes).parameter_offsets
    return table.moved(platform, dict(zip(names, offsets.tolist(), strict=True)))


def _neighbours(model: DeviceModel, measured: Measurements, is_chosen: np.ndarray) -> Neighbours:
    """Returns the chosen kernels, each with its measured time less the network's correction."""
    factors = np.ones(len(is_chosen))
    if is_chosen.any():
        factors, _ = model.network_factors(measured)
    predicted = model.roofline.seconds(measured.terms) * factors
    seconds = measured.seconds(predicted, model.roofline.dispatch) / factors
    weights = np.where(measured.is_timed, 1, measured.shares)
    columns = (measured.points, measured.terms, seconds, weights)
    return Neighbours(*(column[is_chosen].astype(np.float32) for column in columns))


def _fit_call_factors(model: DeviceModel, workloads: Sequence[Workload]) -> CallFactors:
    """Fits the factors to the times of whole calls, under a prior that is centred on today's."""
    settings = fit_assumptions(model.platform)
    assumed = model.assumptions
    calls = []
    for workload in workloads:
        if workload.seconds:
            profiled = model.predict(workload).profiled
            calls.append((profiled, workload.exposure(profiled), workload.seconds))

    def residuals(values: np.ndarray) -> np.ndarray:
        factors = CallFactors(*values)
        errors = []
        for profiled, exposure, measured_seconds in calls:
            in_kernels = factors.unprofiled(profiled, assumed) @ exposure
            overhead = factors.overhead(in_kernels, model.roofline.dispatch, assumed)
            errors.append(np.log((in_kernels + overhead) / measured_seconds))
        return np.append(np.array(errors) / settings.call_noise, values - model.call)

    least = settings.least_call_factor
    lowest = CallFactors(small=least, large=least, dispatch=least, waking=0)
    solution = optimize.least_squares(
        residuals, model.call, bounds=(lowest, np.inf), loss="soft_l1", ftol=1e-5
    )
    return CallFactors(*solution.x.tolist())
