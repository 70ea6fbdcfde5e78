"""Fitting all of a device's model but its network: the roofline before, and the rest after."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, sparse

from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.assumptions.table import default_assumptions, fitted_parameters
from tpugraphs.hardware.devices import Device, known_devices
from tpugraphs.timing.learning.measurements import Measurements
from tpugraphs.timing.learning.roofline_fit import fit_platform, refit
from tpugraphs.timing.model.device_model import CallFactors, DeviceModel, TrainedNetwork
from tpugraphs.timing.model.gpu_features import generation_of
from tpugraphs.timing.model.neighbours import Neighbours
from tpugraphs.timing.model.workload import Workload

Split = tuple[list[Workload], list[Workload]]


class Fit(NamedTuple):
    """A device's model with its roofline fitted. The `left_out` only set its interval."""

    model: DeviceModel
    measured: Measurements
    left_out: Sequence[Workload]

    @property
    def learnable(self) -> np.ndarray:
        """The kinds of kernel that a new network should learn from. One that it has is kept."""
        chosen = np.flatnonzero((self.measured.shares > 0) & self.measured.is_known)
        return (
            chosen[:0]
            if self.model.network
            or len(chosen) < fit_assumptions(self.model.platform).fewest_kernels
            else chosen
        )


def from_scratch(parts: Mapping[str, Split]) -> tuple[dict[str, DeviceModel], dict[str, Fit]]:
    """The model of each platform, for its devices without measurements, and each device's fit."""
    measured = {name: Measurements(kept) for name, (kept, _) in parts.items()}
    models: dict[str, DeviceModel] = {}
    for platform in dict.fromkeys(each.platform for each in measured.values()):
        labels = {name: each.labels for name, each in measured.items() if each.platform == platform}
        rooflines = fit_platform(platform, labels)
        models |= {
            name: DeviceModel(platform, roofline, default_assumptions(platform))
            for name, roofline in rooflines.items()
        }
    return models, {name: Fit(models[name], measured[name], parts[name][1]) for name in parts}


def of_all_gpus(workloads: Sequence[Workload]) -> Fit:
    """Their roofline stays near the expected, to hold for kernels that were not measured."""
    kept, left_out = split(workloads)
    measured, model = Measurements(kept), DeviceModel.untrained("gpu")
    roofline = refit(model.roofline, measured.labels, fit_assumptions("gpu").shared_gpu_width)
    return Fit(replace(model, roofline=roofline), measured, left_out)


def from_model(model: DeviceModel, workloads: Sequence[Workload]) -> Fit:
    settings = fit_assumptions(model.platform)
    workloads = [workload.assuming(model.assumptions) for workload in workloads]
    kept, left_out = (workloads, []) if model.network else split(workloads)
    measured = Measurements(kept)
    factors, _ = model.network_factors(measured)
    labels = measured.labels._replace(counts=measured.labels.counts @ sparse.diags_array(factors))
    spread = settings.update_width if model.programs else settings.first_update_width
    # The network's own labels hold the roofline nearly still.
    roofline = refit(
        model.roofline,
        labels,
        spread * settings.update_width_under_network if model.network else spread,
    )
    return Fit(replace(model, roofline=roofline), measured, left_out)


def finished(fit: Fit, network: TrainedNetwork | None = None) -> DeviceModel:
    """With the new network, if there is one, and as neighbours the kernels that it cannot learn."""
    model, measured, left_out = fit
    is_neighbour = measured.shares > 0
    if network:
        model = replace(model, network=network, neighbours=Neighbours.nothing())
        is_neighbour &= ~measured.is_known if left_out else True
    neighbours = model.neighbours.followed_by(
        _neighbours(model, measured, is_neighbour), model.assumptions
    )
    is_first = not model.programs or bool(left_out)
    model = replace(model, neighbours=neighbours, programs=model.programs + len(measured.workloads))
    if model.platform != "tpu" and (is_first or not model.network):  # A TPU's clock is its own.
        model = replace(model, call=_fitted_call(model, measured.workloads))
    if len(errors := log_errors(model, left_out)) < fit_assumptions(model.platform).fewest_errors:
        return model
    return replace(model, spread=spread_of(errors, model.platform))


def spread_of(errors: ArrayLike, platform: str) -> float:
    """A quantile that covers 80% of new programs, and not only of these."""
    sizes = np.abs(errors)
    return float(
        np.quantile(sizes, min(1, fit_assumptions(platform).coverage * (1 + 1 / len(sizes))))
    )


def log_errors(model: DeviceModel, workloads: Sequence[Workload]) -> list[float]:
    return [np.log(model.predict(each).total / each.seconds) for each in workloads if each.seconds]


def split(workloads: Sequence[Workload], fewest: int | None = None) -> Split:
    """Those to learn from and those to leave out. Profiles of one name stay together."""
    settings = fit_assumptions(workloads[0].cluster.device.platform)
    names = sorted({each.name for each in workloads if each.seconds}, key=_shuffled)
    left_out = (
        {*names[: round(len(names) * settings.left_out_share)]}
        if len(names) >= (fewest or settings.fewest_programs)
        else ()
    )
    kept = [workload for workload in workloads if workload.name not in left_out]
    return kept, [workload for workload in workloads if workload.name in left_out]


def _shuffled(name: str) -> bytes:
    """A key that sorts names at random, and alike on every machine."""
    return hashlib.sha256(name.encode(errors="replace")).digest()


def _neighbours(model: DeviceModel, measured: Measurements, chosen: np.ndarray) -> Neighbours:
    factors = model.network_factors(measured)[0] if chosen.any() else 1
    predicted = model.roofline.seconds(measured.terms) * factors
    seconds = measured.seconds(predicted, model.roofline.dispatch) / factors
    weights = np.where(measured.is_timed, 1, measured.shares)
    columns = measured.points, measured.terms, seconds, weights
    return Neighbours(*(column[chosen].astype(np.float32) for column in columns))


def _fitted_call(model: DeviceModel, workloads: Sequence[Workload]) -> CallFactors:
    settings = fit_assumptions(model.platform)
    timed = [(each, model.predict(each).profiled) for each in workloads if each.seconds]
    calls = [(profiled, each.exposure(profiled), each.seconds) for each, profiled in timed]

    def residuals(factors: np.ndarray) -> np.ndarray:
        call, errors = CallFactors(*factors), []
        for profiled, exposure, seconds in calls:
            in_kernels = call.unprofiled(profiled, model.assumptions) @ exposure
            whole = in_kernels + call.overhead(
                in_kernels, model.roofline.dispatch, model.assumptions
            )
            errors.append(np.log(whole / seconds))
        return np.append(np.array(errors) / settings.call_noise, factors - model.call)

    bounds = [*[settings.least_call_factor] * 3, 0], np.inf
    found = optimize.least_squares(residuals, model.call, bounds=bounds, loss="soft_l1", ftol=1e-5)
    return CallFactors(*found.x.tolist())


def model_for(device: Device, *sources: Mapping[str, DeviceModel]) -> DeviceModel:
    """The first that has learned of the device, or else the last of its platform."""
    shared = [models[device.platform] for models in sources if device.platform in models]
    own = [models[device.name] for models in sources if device.name in models]
    model = [*own, *shared[::-1], DeviceModel.untrained(device.platform)][0]
    if not own and model.steps and device.platform == "gpu":
        return replace(model, steps=model.steps._replace(sustained=_sustained(device, sources[-1])))
    is_whole = model.steps or not shared or device.platform != "tpu"  # Others have their `call`.
    if is_whole:
        return model
    names = fitted_parameters(device.platform, "steps")
    of_steps = {name: getattr(shared[-1].assumptions, name) for name in names}
    assumptions = replace(model.assumptions, **of_steps)
    return replace(model, steps=shared[-1].steps, assumptions=assumptions)


def _sustained(device: Device, models: Mapping[str, DeviceModel]) -> float:
    """As for a measured card of its generation."""
    for name, other in known_devices().items():
        steps = models[name].steps if name in models else None
        if steps and generation_of(other) == generation_of(device):
            return steps.sustained
    return 1
