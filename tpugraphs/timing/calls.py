"""From kernels' times to that of a whole call, where the host takes part in it.

A profiler inflates small kernels, a CPU runs some side by side, and the host has to wake and wait.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

_SMALL, _WAKING = 3e-6, 1e-4  # Seconds.


class Call(NamedTuple):
    """Factors. By default, a call takes its kernels' time and the roofline's dispatch.

    Attributes:
        small, large: of a kernel's profiled time.
        dispatch: of the roofline's.
        waking: of the first `_WAKING` seconds, which a longer call pays again.
    """

    small: float = 1
    large: float = 1
    dispatch: float = 1
    waking: float = 0

    def unprofiled(self, seconds: np.ndarray) -> np.ndarray:
        return seconds * (self.large + (self.small - self.large) / (1 + seconds / _SMALL))

    def overhead(self, in_kernels: float, dispatch: float) -> float:
        return self.dispatch * dispatch + self.waking * min(in_kernels, _WAKING)


class TimedCall(NamedTuple):
    kernel_seconds: np.ndarray  # By kind.
    exposure: np.ndarray
    seconds: float


def fit_call(start: Call, calls: Sequence[TimedCall], dispatch: float) -> Call:
    def residuals(factors: np.ndarray) -> np.ndarray:
        call, errors = Call(*factors), []
        for each in calls:
            in_kernels = call.unprofiled(each.kernel_seconds) @ each.exposure
            errors.append(np.log((in_kernels + call.overhead(in_kernels, dispatch)) / each.seconds))
        return np.append(np.array(errors) / 0.05, factors - start)

    bounds = [0.01, 0.01, 0.01, 0], np.inf
    found = optimize.least_squares(residuals, start, bounds=bounds, loss="soft_l1", ftol=1e-5)
    return Call(*found.x.tolist())
