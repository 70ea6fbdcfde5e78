"""Labelled records from a function's own measurements."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpugraphs.data.arrays import frozen
from tpugraphs.data.configs import Configs, ConfigsLike, configs_for
from tpugraphs.data.record import Record
from tpugraphs.errors import InputError, first_few, warn
from tpugraphs.tuning.bench import Bench
from tpugraphs.tuning.benches import open_bench
from tpugraphs.tuning.results import Trial
from tpugraphs.tuning.space import LayoutSpace


class NothingToConfigureError(InputError):
    """A function has no layouts to choose between."""


def collect(
    function: Callable[..., Any],
    *args: Any,
    configs: int | ConfigsLike = 64,
    estimate: str | None = None,
    seed: int = 0,
    repeats: int = 15,
    fresh: bool = False,
    name: str | None = None,
    progress: bool = True,
) -> Record:
    """Measures layouts of `function(*args)` on the local device, as a record for `train`.

    Runtimes are nanoseconds. A config whose outputs differ from the original's, or which fails to
    compile or run, gets NaN and a warning. Results are cached by program and device, so a call that
    was interrupted resumes.

    Args:
        function: anything that `jax.jit` takes, and that is safe to call many times.
        args: its arguments, which may be pytrees.
        configs: how many to sample, the compiler's own choice first; or the configs themselves,
            from the function's `LayoutSpace`.
        estimate: "tpu-v3" or "tpu-v5e", to take that compiler's estimated cycles for runtimes.
            Nothing is then measured or checked. It needs the `tpu` extra.
        seed: fixes the sample.
        repeats: in how many rounds each config is timed.
        fresh: whether to measure again what is in the cache.
        name: the record's id. By default, the function's name.
        progress: whether to show a bar in terminals and notebooks.

    Raises:
        InputError: if the function has nothing to configure.
    """
    name = name or getattr(function, "__name__", "function")
    space = LayoutSpace(function, *args)
    if not space.options:
        raise NothingToConfigureError(
            f"{name} has nothing to configure: no convolution, dot or reshape with a choice of "
            "layouts."
        )
    if isinstance(configs, int | np.integer):
        configs = space.sample(int(configs), seed)
    configs = configs_for(space.graph, configs)
    with open_bench(space, args, estimate, repeats) as bench:
        title = f"{'Estimating' if estimate else 'Measuring'} {name}"
        trials = bench.measure(configs, fresh=fresh, title=title * progress)
    return record_of(name, space, configs, trials, bench)


def record_of(
    name: str, space: LayoutSpace, configs: Configs, trials: Sequence[Trial], bench: Bench
) -> Record:
    if failures := Counter(trial.failure for trial in trials if trial.failure):
        warn(
            f"{name}: {failures.total()} of {len(trials)} configs failed: {first_few([*failures])}."
        )
    noise = frozen(np.array([trial.noise for trial in trials], float))
    runtimes = frozen(bench.runtimes(trials))
    return Record(name, space.graph, configs, runtimes, measured_by=bench.device, noise=noise)
