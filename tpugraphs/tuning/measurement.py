"""Measuring a function's configs on the local device."""

import hashlib
import statistics
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from tpugraphs.data.configs import Configs
from tpugraphs.data.schema import HALF_PRECISION
from tpugraphs.errors import InputError
from tpugraphs.inputs.pruning import prune
from tpugraphs.progress import progress_bar
from tpugraphs.tuning.checking import OutputCheck
from tpugraphs.tuning.results import ResultCache, Trial
from tpugraphs.tuning.space import LayoutSpace
from tpugraphs.tuning.timing import describe_device, time_interleaved

# Configs that are timed together. An interruption loses at most these.
_GROUP_SIZE = 16
# The original's time scales a whole group, so it is measured more often than a config's.
_BASELINE_TURNS = 3


class Measurer:
    """Compiles, checks and times configs, on the device that holds the arguments."""

    def __init__(self, space: LayoutSpace, args: tuple[Any, ...], repeats: int) -> None:
        if repeats < 3:
            raise InputError(f"a noise estimate needs at least 3 repeats, not {repeats}.")
        arrays = space._signature.arrays(args)
        if any(isinstance(array, jax.ShapeDtypeStruct) for array in arrays):
            raise InputError("measuring needs real arrays as arguments, not only their shapes.")
        self._space = space
        self._arrays = jax.device_put(arrays)
        self._repeats = repeats
        device = min(self._arrays[0].devices(), key=str) if arrays else jax.devices()[0]
        self.device = describe_device(device)
        self._cache = ResultCache(space._fingerprint, self.device, repeats)

    def measure(self, configs: Configs, *, fresh: bool = False, title: str = "") -> list[Trial]:
        """A trial for each config. Earlier ones are reused, unless `fresh`.

        A config that fails to compile or run, or whose outputs differ, is a trial with a failure.
        With a `title`, a progress bar is shown.
        """
        keys = [hashlib.sha256(np.asarray(c, np.int8).tobytes()).hexdigest()[:32] for c in configs]
        trials = {} if fresh else self._cache.read()
        missing = {key: configs[i] for i, key in enumerate(keys) if key not in trials}
        waiting = list(missing)
        with progress_bar(bool(title)) as bar:
            advance = partial(bar.advance, bar.add_task(title, total=len(waiting)))
            for first in range(0, len(waiting), _GROUP_SIZE):
                group = {key: missing[key] for key in waiting[first : first + _GROUP_SIZE]}
                measured = self._measure_group(group, advance)
                self._cache.add(measured)
                trials |= measured
        return [trials[key] for key in keys]

    @cached_property
    def _original(self) -> Any:
        return self._space._original().lower(*self._arrays).compile()

    @cached_property
    def _check(self) -> OutputCheck:
        graph = self._space.graph
        nearby, _ = prune(graph, hops=1)
        half_precision = bool(graph.node_feat[nearby][:, HALF_PRECISION].any())
        return OutputCheck(self._original, self._arrays, half_precision=half_precision)

    def _measure_group(
        self, configs: Mapping[str, Configs], advance: Callable[[], None]
    ) -> dict[str, Trial]:
        check = self._check  # Outside the `try`: if the original fails, no config is to blame.
        trials, sound = {}, {}
        for key, config in configs.items():
            candidate = self._space._flat(config)
            try:
                executable = candidate.lower(*self._arrays).compile()
                failure = check.fault(executable(*self._arrays))
            except Exception as error:
                failure = _describe(error)
            if failure:
                trials[key] = Trial(failure=failure)
            else:
                sound[key] = executable
            advance()

        executables = [*sound.values(), *[self._original] * _BASELINE_TURNS]
        timings = time_interleaved([partial(e, *self._arrays) for e in executables], self._repeats)
        baselines = []
        for timing in timings[len(sound) :]:
            if isinstance(timing, Exception):
                raise timing
            baselines.append(timing.seconds)
        for key, timing in zip(sound, timings, strict=False):
            if isinstance(timing, Exception):
                trials[key] = Trial(failure=_describe(timing))
            else:
                trials[key] = Trial(**timing._asdict(), baseline=statistics.median(baselines))
        return trials


def _describe(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
