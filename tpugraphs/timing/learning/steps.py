"""Learning from whole steps, of which only the time is known.

Steps of one name are a *group*, as of one model from one source. They share their faults, so a
group counts for less than its rows, and is left out whole.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from scipy import linalg, optimize

from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.assumptions.table import fitted_parameters
from tpugraphs.hardware.devices import known_devices
from tpugraphs.hardware.roofline import NAMES, Roofline
from tpugraphs.timing.learning.fitting import log_errors, spread_of
from tpugraphs.timing.learning.measurements import by_device
from tpugraphs.timing.learning.roofline_fit import Labels, by_offset, certainty
from tpugraphs.timing.learning.task import Models
from tpugraphs.timing.model.device_model import DeviceModel, Steps
from tpugraphs.timing.model.gpu_features import generation_of
from tpugraphs.timing.model.workload import Workload


class StepFit:
    """Moves the parameters of steps, and one platform's rooflines.

    A step's time is nearly linear in all of those, so its slopes are found once for all folds.
    """

    def __init__(
        self, steps: Sequence[Workload], models: Models, labels: Mapping[str, Labels]
    ) -> None:
        groups = by_device(steps)
        self.steps = [step for own in groups.values() for step in own]
        self.groups = np.array([step.name for step in self.steps])
        self._platform = platform = steps[0].cluster.device.platform
        self._settings = fit_assumptions(platform)
        self._parameters = fitted_parameters(platform, "steps")
        self._shared = models.get(platform) or DeviceModel.untrained(platform)
        others = [name for name in models if name.startswith(f"{platform}-")]
        self._models = {name: models.get(name, self._shared) for name in [*groups, *others]}

        found = [self._models[step.cluster.device.name].predict(step) for step in self.steps]
        seconds = np.array([step.seconds for step in self.steps], float)
        self._ratios = np.array([each.total for each in found]) / seconds
        self._parts = np.array([[each.matmul_share, 1 - each.matmul_share] for each in found])
        by_device_name = [
            np.reshape(
                [_slopes(step, own) for step in groups.get(name, ())],
                (-1, len(NAMES) + len(self._parameters)),
            )
            for name, own in self._models.items()
        ]
        rooflines = by_offset(platform, [each[:, : len(NAMES)] for each in by_device_name])
        shares = np.vstack(by_device_name)[:, len(NAMES) :]
        # Cards of one generation are held back alike by their limit of power. TPUs have none.
        of_steps = [generation_of(step.cluster.device) for step in self.steps]
        self._generations = sorted({*of_steps} - {""})
        sustained = np.array([[own == each for each in self._generations] for own in of_steps])
        sustained = sustained * self._ratios[:, None] * self._settings.sustained_width
        self._slopes = np.hstack(
            [rooflines / seconds[:, None], sustained, shares / seconds[:, None]]
        )
        if self._shared.network:  # It was trained on that roofline, which must then stay.
            labels = {
                x: own._replace(weights=own.weights * self._settings.network_label_weight)
                for x, own in labels.items()
            }
        known = certainty(
            platform, [(own.roofline, labels.get(name)) for name, own in self._models.items()]
        )
        self._certainty = linalg.block_diag(
            known, np.eye(len(self._generations) + len(self._parameters))
        )

    def models(self, chosen: np.ndarray) -> Models:
        """Of every device, and of their platform, from these of the `steps` alone."""
        offsets, errors = self._offsets(chosen), np.zeros(len(chosen))
        for group in np.unique(self.groups[chosen]):
            is_left_out = self.groups == group
            errors[is_left_out] = self._errors(self._offsets(chosen & ~is_left_out))[is_left_out]
        of_parameters = offsets[-len(self._parameters) :].tolist()
        deviations = dict(zip(self._parameters, of_parameters, strict=True))
        assumptions = self._shared.assumptions.moved(self._platform, deviations)
        learned = Steps(_spreads(self._parts[chosen], errors[chosen], self._platform))

        # The platform is as a further device, with no offsets of its own.
        count, models = len(self._models) + 1, {}
        of_rooflines, of_generations = np.split(
            offsets[: -len(self._parameters)], [count * len(NAMES)]
        )
        sustained = dict(
            zip(self._generations, 1 + of_generations * self._settings.sustained_width, strict=True)
        )
        padded = np.pad(of_rooflines, (0, len(NAMES)))
        moves = (by_offset(self._platform, [np.eye(len(NAMES))] * count) @ padded).reshape(
            count, -1
        )
        devices = Counter(step.cluster.device.name for step in compress(self.steps, chosen))
        for (name, own), move in zip(
            [*self._models.items(), (self._platform, self._shared)], moves, strict=True
        ):
            roofline, programs = Roofline(own.roofline.logs + move), own.programs + devices[name]
            device = known_devices().get(name)
            factor = float(sustained.get(generation_of(device), 1)) if device else 1
            steps = learned._replace(sustained=factor)
            models[name] = replace(
                own, roofline=roofline, programs=programs, steps=steps, assumptions=assumptions
            )
        return models

    def _errors(self, offsets: np.ndarray) -> np.ndarray:
        return np.log(self._ratios) + self._slopes @ offsets / self._ratios

    def _offsets(self, chosen: np.ndarray) -> np.ndarray:
        """By least squares, in which a row weighs less the further it lies off."""
        sizes = Counter(self.groups[chosen].tolist())
        weights = (
            np.array(
                [
                    sizes[name] ** (self._settings.group_weight_power - 1)
                    for name in self.groups[chosen]
                ]
            )
            / self._settings.step_noise**2
        )
        slopes, errors = (
            (self._slopes / self._ratios[:, None])[chosen],
            np.log(self._ratios)[chosen],
        )
        offsets, prior = np.zeros(slopes.shape[1]), self._certainty.T @ self._certainty
        for _ in range(self._settings.reweighting_rounds):
            own = weights / np.hypot(1, (errors + slopes @ offsets) / self._settings.step_noise)
            offsets = -linalg.solve(
                prior + slopes.T * own @ slopes, slopes.T * own @ errors, assume_a="pos"
            )
        # No kernel runs faster within a step, and no parameter falls below 0.
        entries = self._parameters.values()
        at_zero = [
            -entry.values[self._platform] / entry.widths[self._platform] for entry in entries
        ]
        least = np.append(np.zeros(len(self._generations)), at_zero)
        return np.append(offsets[: -len(least)], np.maximum(offsets[-len(least) :], least))


def _spreads(parts: np.ndarray, errors: np.ndarray, platform: str) -> tuple[float, float]:
    """Plain matmuls are known best, so an interval grows with the share of all other work."""
    usual = optimize.nnls(parts, np.abs(errors))[0].clip(
        fit_assumptions(platform).least_step_half_width
    )
    matmuls, others = usual * spread_of(errors / (parts @ usual), platform)
    return float(matmuls), float(others)


def _slopes(step: Workload, model: DeviceModel) -> np.ndarray:
    """Returns those of its seconds by the roofline's logarithms, and by the parameters."""
    step = step.assuming(model.assumptions)
    found, roofline = model.predict(step), model.roofline
    exposed = step.exposure(found.seconds) * found.seconds
    moved = [
        Roofline(roofline.logs + change).seconds(step.terms) for change in np.eye(len(NAMES)) * 1e-4
    ]
    by_coefficient = np.log(moved / roofline.seconds(step.terms)) / 1e-4 @ exposed
    names = fitted_parameters(model.platform, "steps")
    tables = (model.assumptions.moved(model.platform, {name: 1 / 2}) for name in names)
    totals = np.array([replace(model, assumptions=table).predict(step).total for table in tables])
    return np.append(by_coefficient, 2 * (totals - found.total))


def corrected(model: DeviceModel, workloads: Sequence[Workload]) -> DeviceModel:
    """By a user's own steps: the device's times are scaled to suit all that it has been given."""
    steps, errors = model.steps or Steps(), log_errors(model, workloads)
    count = steps.corrections + len(errors)
    steps = steps._replace(
        scale=steps.scale * float(np.exp(-sum(errors) / count)), corrections=count
    )
    return replace(model, steps=steps, programs=model.programs + len(errors))
