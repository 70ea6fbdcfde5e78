"""Fits the parameters of `EngineAssumptions` to published servers, in folds that leave some out.

The loss is that of the fit to steps: a pseudo-Huber loss of the log errors, with a log-normal prior
for each parameter and offsets for each source, which keep one engine's habits out of the model.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import log

import numpy as np
from scipy import linalg

from benchmarks.published.servers import FIRST_TOKEN, THROUGHPUT, Figures, Measurement, times_of
from tpugraphs.assumptions.table import Assumptions, default_assumptions, fitted_parameters
from tpugraphs.hardware.devices import Device
from tpugraphs.timing.model.device_model import DeviceModel

_HALF_WIDTHS = ("pace_half_width", "first_token_half_width")
_ROUNDS = 3  # Each linearises the errors anew.
_REWEIGHTINGS = 20
_DIFFERENCE = 0.05  # Slopes are found by a step of this many standard deviations.
_SOURCE_WIDTH = 0.1  # The offset of a source has this standard deviation.
# A source also has an overhead of its own for each step, which is where engines differ most. Its
# standard deviation is this many times that of the overhead which all share.
_SOURCE_HOST_WIDTH = 10
_GROUP_WEIGHT = 6  # A group's rows share their faults, and together count for at most so many.
_COVERAGE = 0.8

Labelled = tuple[Measurement, str]  # This is one published figure, as its row and its name.


class ServerFit:
    """Fits the engine's parameters of one platform to any subset of its measurements.

    Args:
        rows: the platform's measurements.
        model_of: returns the time model of a device, which estimates the steps.

    Attributes:
        figures: each published figure of a tuned engine.
    """

    def __init__(
        self, rows: Sequence[Measurement], model_of: Callable[[Device], DeviceModel]
    ) -> None:
        self._platform = rows[0].platform
        self._model_of = model_of
        parameters = fitted_parameters(self._platform, "servers")
        self._names = [name for name in parameters if name not in _HALF_WIDTHS]
        self.figures = [(row, name) for row in rows if row.is_tuned for name in row.measured()]

    def log_errors(self, assumed: Assumptions, figures: Sequence[Labelled]) -> np.ndarray:
        """Returns the logarithm of each figure's predicted time, over the measured one."""
        predictions = {}
        for row in dict.fromkeys(row for row, _ in figures):
            cluster = row.server.replica_cluster
            times = times_of(row.server.layout, cluster, self._model_of(cluster.device))
            predictions[row] = row.predicted(times, assumed)
        return np.array([log_ratio(row, name, predictions[row]) for row, name in figures])

    def fitted(self, may_teach: Callable[[Measurement], bool]) -> Assumptions:
        """Returns the default table, with the engine's parameters fitted to these rows."""
        figures = [(row, name) for row, name in self.figures if may_teach(row)]
        group_sizes = Counter(row.group for row, _ in figures)
        weights = np.array([min(1, _GROUP_WEIGHT / group_sizes[row.group]) for row, _ in figures])
        is_first_token = np.array([name == FIRST_TOKEN for _, name in figures])
        sources = sorted({row.repository for row, _ in figures})
        of_sources = np.array([[row.repository == it for it in sources] for row, _ in figures])

        offsets = np.zeros(len(self._names))
        for _ in range(_ROUNDS):
            errors = self.log_errors(self._table(offsets), figures)
            moves = offsets + _DIFFERENCE * np.eye(len(offsets))
            moved = [self.log_errors(self._table(move), figures) for move in moves]
            slopes = (np.array(moved) - errors).T / _DIFFERENCE
            of_host = slopes[:, [self._names.index("step_seconds")]]
            by_source = [_SOURCE_WIDTH * of_sources, _SOURCE_HOST_WIDTH * of_host * of_sources]
            jacobian = np.hstack([slopes, *by_source])
            at_prior = errors - slopes @ offsets
            solution = _robust_solution(jacobian, at_prior, weights, is_first_token)
            offsets = solution[: len(offsets)]
        return self._table(offsets)

    def errors_left_out(self, label_of: Callable[[Measurement], str]) -> np.ndarray:
        """Returns the log error of each of the `figures`, by a fit to the rows of other labels."""
        labels = np.array([label_of(row) for row, _ in self.figures])
        errors = np.zeros(len(labels))
        for label in np.unique(labels):
            assumed = self.fitted(lambda row, label=label: label_of(row) != label)  # type: ignore[misc]
            judged = [figure for figure in self.figures if label_of(figure[0]) == label]
            errors[labels == label] = self.log_errors(assumed, judged)
        return errors

    def shipped_values(self) -> dict[str, float]:
        """Returns the parameters that all rows teach, and the intervals of sources left out."""
        assumed = self.fitted(lambda _: True)
        errors = self.errors_left_out(lambda row: row.repository)
        widths = half_widths(errors, [name for _, name in self.figures])
        return {name: getattr(assumed, name) for name in self._names} | widths

    def _table(self, offsets: np.ndarray) -> Assumptions:
        deviations = dict(zip(self._names, offsets.tolist(), strict=True))
        return default_assumptions(self._platform).moved(self._platform, deviations)


def log_ratio(row: Measurement, name: str, predicted: Figures) -> float:
    """Returns the log error of one figure, which is above 0 if the prediction is too slow."""
    error = log(predicted[name] / row.measured()[name])
    return -error if name == THROUGHPUT else error


def half_widths(errors: np.ndarray, names: Sequence[str] | np.ndarray) -> dict[str, float]:
    """Returns the intervals' half-widths that hold four in five of these log errors."""
    is_first_token = np.array(names) == FIRST_TOKEN
    widths = [
        np.quantile(np.abs(errors[part]), _COVERAGE) for part in (~is_first_token, is_first_token)
    ]
    return dict(zip(_HALF_WIDTHS, map(float, widths), strict=True))


def with_engine(model: DeviceModel, values: dict[str, float]) -> DeviceModel:
    """Returns a device's model with these values of the engine's parameters."""
    return replace(model, assumptions=replace(model.assumptions, **values))  # type: ignore[arg-type]


def _robust_solution(
    jacobian: np.ndarray, errors: np.ndarray, weights: np.ndarray, is_first_token: np.ndarray
) -> np.ndarray:
    """Minimises the loss of `errors + jacobian @ x`, with a standard normal prior for `x`."""
    solution = np.zeros(jacobian.shape[1])
    for _ in range(_REWEIGHTINGS):
        residuals = errors + jacobian @ solution
        # The noise is what the fit cannot explain, which is most for first tokens.
        noise = np.zeros(len(errors))
        for part in (is_first_token, ~is_first_token):
            noise[part] = np.sqrt(np.average(residuals[part] ** 2, weights=weights[part]))
        weighted = jacobian.T * (weights / noise**2 / np.hypot(1, residuals / noise))
        precision = np.eye(len(solution)) + weighted @ jacobian
        solution = -linalg.solve(precision, weighted @ errors, assume_a="pos")
    return solution
