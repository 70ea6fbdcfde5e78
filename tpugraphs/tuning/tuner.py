"""The search for a function's fastest layouts, within a budget."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import jax
import numpy as np
import pandas as pd

from tpugraphs.cost_model import CostModel, require_same_kind
from tpugraphs.data.record import Record, is_estimated
from tpugraphs.errors import InputError
from tpugraphs.progress import progress_bar
from tpugraphs.tuning.bench import Bench
from tpugraphs.tuning.benches import open_bench
from tpugraphs.tuning.collection import record_of
from tpugraphs.tuning.evolution import Evolution
from tpugraphs.tuning.results import Trial
from tpugraphs.tuning.space import LayoutSpace
from tpugraphs.tuning.tuned import Tuned

_USUAL_BUDGET = 32
_TRIALS_TO_CONFIRM = 3  # About what measuring the winner again costs.


def tune(
    function: Callable[..., Any],
    *args: Any,
    budget: int | None = None,
    seconds: float | None = None,
    model: CostModel | None = None,
    estimate: str | None = None,
    seed: int = 0,
    repeats: int = 15,
    fresh: bool = False,
    name: str | None = None,
    progress: bool = True,
) -> Tuned:
    """Searches for layouts that make `function(*args)` faster, measuring few of them.

    Every candidate's outputs are checked against the original's. The winner is measured again, and
    unless its gain is beyond noise, the compiler's own layouts are kept. Measurements are cached,
    so the same call resumes, and a larger budget goes on from there.

    Args:
        function: anything that `jax.jit` takes, and that is safe to call many times.
        args: its arguments, which may be pytrees.
        budget: how many configs to try, the compiler's own included. By default 32, or with
            `seconds` any number.
        seconds: no round of trials starts that is expected to end after this time.
        model: the layout model to start from, which is not changed. By default, the pretrained
            "layout-random" for a TPU, and an untrained one for other devices.
        estimate: "tpu-v3" or "tpu-v5e", to go by that compiler's estimates and not by the local
            device. Nothing is then measured or checked. It needs the `tpu` extra.
        seed: fixes the search's random choices.
        repeats: in how many rounds each config is timed.
        fresh: whether to measure again what is in the cache.
        name: for messages and the record. By default, the function's name.
        progress: whether to show a bar in terminals and notebooks.
    """
    if not (budget is None or budget >= 1) or not (seconds is None or 0 < seconds < math.inf):
        raise InputError("the budget must be at least 1, and the seconds positive.")
    limit = Budget(budget or (math.inf if seconds else _USUAL_BUDGET), seconds or math.inf)
    name = name or getattr(function, "__name__", "function")
    space = LayoutSpace(function, *args)
    default = space.sample(1, seed)
    if model is not None:
        require_same_kind(model, space.graph)
    elif estimate or jax.default_backend() == "tpu":
        model = CostModel.pretrained("layout-random")

    search, trials = Evolution(space.graph, default, model, seed), list[Trial]()
    with open_bench(space, args, estimate, repeats) as bench, progress_bar(progress) as bar:
        task = bar.add_task(f"Tuning {name}", total=None if seconds else limit.trials)
        for trials in rounds(search, bench, limit, fresh):
            best = (
                f"{'estimated ' * bool(estimate)}{search.costs[0] / np.nanmin(search.costs):.2f}x"
            )
            bar.update(task, completed=len(trials), description=f"Tuning {name}, best {best}")
        record = record_of(name, space, search.configs(search.tried), trials, bench)
        winner = int(np.nanargmin(search.costs))
        speedup = bench.speedup(record.configs[winner]) if winner else 1.0
    chosen = winner if speedup > 1 else 0
    return Tuned(speedup, _table(record, trials, chosen), record, space, record.configs[chosen])


@dataclass(frozen=True)
class Budget:
    trials: float
    seconds: float = math.inf
    started: float = field(default_factory=lambda: monotonic())

    def room(self, done: int, seconds_each: float) -> int:
        """How many more trials fit, at this pace."""
        left = self.started + self.seconds - monotonic()
        return int(min(self.trials - done, left / seconds_each - _TRIALS_TO_CONFIRM, 2**31))


def rounds(search: Evolution, bench: Bench, budget: Budget, fresh: bool) -> Iterator[list[Trial]]:
    """Runs the search, and after each round gives all trials so far."""
    trials: list[Trial] = []
    # Against a clock, the first trial comes alone, to learn the pace.
    room = 1 if budget.seconds < math.inf else budget.room(0, 1)
    while room > 0:
        started, configs = monotonic(), search.propose()[:room]
        if len(configs) == 0:
            return
        trials += (tried := bench.measure(configs, fresh=fresh))
        if trials[0].failure:
            raise InputError(
                f"the function fails even with the compiler's own layouts ({trials[0].failure}). "
                "It must give the same outputs in every call."
            )
        search.tell(configs, np.array([trial.cost for trial in tried]))
        yield trials
        room = budget.room(len(trials), max((monotonic() - started) / len(configs), 1e-9))


def _table(record: Record, trials: list[Trial], chosen: int) -> pd.DataFrame:
    runtimes, numbers = np.asarray(record.runtimes), np.arange(len(trials))
    return pd.DataFrame(
        {
            "trial": numbers,
            "estimated_cycles" if is_estimated(record) else "runtime_ns": runtimes,
            "noise": record.noise,
            "speedup": runtimes[0] / runtimes,
            "failure": [trial.failure for trial in trials],
            "chosen": numbers == chosen,
        }
    )
