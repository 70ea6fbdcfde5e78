"""Compiles a function's configs and times them against each other, on the local device.

Configs are timed in *groups*, a few at a time. Each group is timed together with the *original*,
which is the function as it compiles without a config. The original's time is the group's
*baseline*.

A group is timed in rounds, after one round that only warms up. In each round every config gets a
*turn*, in which it is called for at least 5 ms, and the original gets three turns. A config's time
is the lower quartile of its calls' times, and its noise is a bootstrap standard error over its
turns. `Trial.cost` is that time divided by the baseline, so a change in the machine's speed between
groups cancels out.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from tpugraphs.base.arrays import AnyArray
from tpugraphs.base.errors import InputError, cause_of, first_line
from tpugraphs.data.configs import Configs
from tpugraphs.data.schema import HALF_PRECISION
from tpugraphs.hardware.machine import describe_device
from tpugraphs.measuring.checking import OutputCheck
from tpugraphs.measuring.runnable import Repeatable
from tpugraphs.measuring.timer import succeeded, time_interleaved
from tpugraphs.ranking.sharing.graph import prune
from tpugraphs.tuning.runner import Runner, Trial
from tpugraphs.tuning.space import SearchSpace, signature_of

# The original gets this many turns in a round, since an error in its time affects the whole group.
_BASELINE_TURNS = 3
_CONFIRMATIONS = 2  # The best config of a search is timed this many more times.
_STANDARD_ERRORS = 3  # A gain counts only if it is this many times the noise.
# Two compilations of the same code can differ by this much, which no bootstrap over calls shows.
_LEAST_GAIN = 0.02


class LocalRunner(Runner):
    """Compiles, checks and times configs, on the device that holds the arguments."""

    def __init__(self, space: SearchSpace, args: tuple[Any, ...], repeats: int) -> None:
        if repeats < 3:
            raise InputError(f"a noise estimate needs at least 3 repeats, not {repeats}.")
        self._signature = signature_of(space, args)
        arrays = self._signature.arrays(args)
        if any(isinstance(array, jax.ShapeDtypeStruct) for array in arrays):
            raise InputError("measuring needs real arrays as arguments, not only their shapes.")
        self._space = space
        self._arrays = self._signature.on_devices(arrays)
        self._repeats = repeats
        device = min(self._arrays[0].devices(), key=str) if arrays else jax.devices()[0]
        name = describe_device(device)
        super().__init__(name, (space.key, name, repeats))

    def runtimes(self, trials: Sequence[Trial]) -> AnyArray:
        """Returns each trial's nanoseconds, corrected for changes in the machine's speed.

        Groups may be timed days apart. So each time is scaled as if its group's baseline had been
        the median of all the trials' baselines.
        """
        baselines = [trial.baseline for trial in trials if trial.baseline]
        usual_seconds = statistics.median(baselines) if baselines else np.nan
        return np.round(1e9 * usual_seconds * np.array([trial.cost for trial in trials]))

    def speedup(self, config: Configs) -> float:
        """Times a config twice more, and returns the smaller of its two speedups over the original.

        It is timed again because the best of many trials was partly lucky. The result is 1 unless
        both timings show a gain that is clearly more than noise.
        """
        speedups = []
        for _ in range(_CONFIRMATIONS):
            (trial,) = self._try_group({"": config}, lambda: None).values()
            speedup = 1 / trial.cost
            least_gain = max(_LEAST_GAIN, _STANDARD_ERRORS * (trial.noise or 0))
            is_confirmed = speedup > 1 + least_gain  # This is false for a failure's NaN.
            if not is_confirmed:
                return 1.0
            speedups.append(speedup)
        return min(speedups)

    @cached_property
    def _original(self) -> Repeatable:
        return Repeatable(self._space.original, self._signature, self._arrays)

    @cached_property
    def _check(self) -> OutputCheck:
        graph = self._space.graph
        # Outputs may differ more if the matmuls or convolutions use half precision. The types of
        # the configurable nodes and their neighbours tell whether they do.
        nearby, _ = prune(graph, hops=1)
        half_precision = bool(graph.node_feat[nearby][:, HALF_PRECISION].any())
        return OutputCheck(self._original.on, self._arrays, half_precision=half_precision)

    def _try_group(
        self, configs: Mapping[str, Configs], advance: Callable[[], None]
    ) -> dict[str, Trial]:
        check = self._check  # This runs the original, whose failure is no config's fault.
        failed = {}
        correct = {}
        for key, config in configs.items():
            try:
                executable = Repeatable(self._space.apply(config), self._signature, self._arrays)
                failure = check.fault(executable.on(*self._arrays))
            except Exception as error:
                failure = cause_of(error)
            if failure:
                failed[key] = Trial(failure=failure)
            else:
                correct[key] = executable
            advance()
        return failed | self._time_group(correct)

    def _time_group(self, executables: Mapping[str, Repeatable]) -> dict[str, Trial]:
        """Times compiled configs in the same rounds as the original."""
        originals = [self._original] * _BASELINE_TURNS
        timings = time_interleaved([*executables.values(), *originals], self._repeats)
        original_timings = succeeded(timings[len(executables) :])
        baseline = statistics.median(timing.seconds for timing in original_timings)
        trials = {}
        for key, timing in zip(executables, timings, strict=False):
            if isinstance(timing, Exception):
                trials[key] = Trial(failure=first_line(timing))
            else:
                trials[key] = Trial(seconds=timing.seconds, noise=timing.noise, baseline=baseline)
        return trials
