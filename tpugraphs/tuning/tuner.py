"""The search for a function's fastest config within a budget, and what it found."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from time import monotonic
from typing import Any

import jax
import numpy as np
import pandas as pd

from tpugraphs.base.errors import InputError
from tpugraphs.base.files import StrPath, require_free
from tpugraphs.base.progress import progress_bar
from tpugraphs.data.configs import Configs
from tpugraphs.data.hlo.layouts import sample_configs
from tpugraphs.data.record import Record, is_estimated
from tpugraphs.ranking.models.model import CostModel, require_same_kind
from tpugraphs.tuning.collection import open_runner, record_of
from tpugraphs.tuning.evolution import Evolution
from tpugraphs.tuning.runner import Runner, Trial
from tpugraphs.tuning.space import RewriteSpace, SearchSpace, changes_of, space_of, write_choice

_USUAL_BUDGET = 32
_TRIALS_TO_CONFIRM = 3  # About what measuring the winner again costs.


@dataclass(frozen=True, eq=False, repr=False)
class Tuned:
    """The result of `tune`. Printing it gives the verdict.

    Attributes:
        speedup: the original's time over `fn`'s. Exactly 1 if no gain was confirmed, and then `fn`
            has the compiler's own layouts.
        trials: a row per config, in the order tried, the compiler's own first: `trial`,
            `runtime_ns` or `estimated_cycles`, `noise`, `speedup`, `failure`, and `chosen`.
        record: the same trials, to train on or to `explain`.
        config: the chosen one.
    """

    speedup: float
    trials: pd.DataFrame
    record: Record
    _space: SearchSpace
    config: Configs

    @cached_property
    def fn(self) -> Callable[..., Any]:
        """The compiled function, for arguments of the original shapes and types. It has `lower`."""
        return self._space.apply(self.config)

    @property
    def estimated(self) -> bool:
        """Whether the figures are a compiler's estimates, neither measured nor checked."""
        return is_estimated(self.record)

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Writes the chosen layouts and rewrites as JSON, for `load_tuned`."""
        require_free(path := Path(path).expanduser(), overwrite=overwrite)
        found = {
            "name": self.record.id,
            "speedup": self.speedup,
            "estimated": self.estimated,
            "measured_by": self.record.measured_by,
        }
        write_choice(path, self._space, self.config, found)

    def __repr__(self) -> str:
        if all(len(options) < 2 for options in self._space.options):
            return f"{self.record.id} has nothing to configure, so it stays as it is."
        return " ".join(filter(None, [self._outcome(), self._changes(), self._coverage()]))

    def _outcome(self) -> str:
        name, count = self.record.id, len(self.trials)
        if self.estimated:
            gain = f"estimated to be {self.speedup:.2f}x as fast as" if self.speedup > 1 else ""
            return (
                f"{name}: the best of {count} configs is {gain or 'estimated to be'} the "
                "compiler's default. Estimates are neither measured nor checked."
            )
        if self.speedup > 1:
            return (
                f"{name}: {self.speedup:.2f}x as fast as the compiler's default, measured again "
                f"after {count} trials, with the same outputs."
            )
        return f"{name}: the compiler's default is best of {count} trials, or within noise of it."

    def _changes(self) -> str:
        layouts, rewrites = changes_of(self._space, self.config) or ({}, {})
        counts = Counter(rewrites.values()) + Counter({"other layouts": len(layouts)})
        parts = (f"{name} ({count})" for name, count in counts.items())
        return f"Operations changed: {'; '.join(parts)}." if counts else ""

    def _coverage(self) -> str:
        counts, tried = [len(each) for each in self._space.options], self.record.configs.choices
        if len(tried) == (size := math.prod(counts)):
            return "That is every config."
        used = sum(len({0, *column}) - 1 for column in tried.T.tolist())
        whole = f"{size:,}" if size < 10**7 else f"about 10^{math.log10(size):.0f}"
        return (
            f"Tried: {len(tried)} of {whole} configs, and {used:,} of the "
            f"{sum(counts) - len(counts):,} single changes. Others may be faster."
        )


def tune(
    function: Callable[..., Any] | SearchSpace,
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
    rewrites: bool = True,
) -> Tuned:
    """Searches for layouts and rewrites that make `function(*args)` faster, measuring few of them.

    Every candidate's outputs are checked against the original's. The winner is measured again, and
    unless its gain is beyond noise, the function stays as it is. Measurements are cached,
    so the same call resumes, and a larger budget goes on from there.

    Args:
        function: anything that `jax.jit` takes, and that is safe to call many times. A jitted one
            keeps its donation, static arguments and shardings. Or a `SearchSpace`, to search its
            configs in place of layouts.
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
        rewrites: whether to try other ways to write convolutions and dots too.
    """
    if not (budget is None or budget >= 1) or not (seconds is None or 0 < seconds < math.inf):
        raise InputError("the budget must be at least 1, and the seconds positive.")
    limit = SearchBudget(budget or (math.inf if seconds else _USUAL_BUDGET), seconds or math.inf)
    name = name or getattr(function, "__name__", "function")
    space = space_of(function, args, rewrites=rewrites)
    default = sample_configs(space.options, 1, seed)
    if model is not None:
        require_same_kind(model, space.graph)
    elif space.graph.kind == "layout" and (estimate or jax.default_backend() == "tpu"):
        model = CostModel.pretrained("layout-random")

    first_tried = space.first_tried if isinstance(space, RewriteSpace) else None
    search, trials = Evolution(space.graph, default, model, seed, first_tried), list[Trial]()
    with open_runner(space, args, estimate, repeats) as runner, progress_bar(progress) as bar:
        task = bar.add_task(f"Tuning {name}", total=None if seconds else limit.trials)
        for trials in rounds(search, runner, limit, fresh):
            gain = search.costs[0] / np.nanmin(search.costs)
            best = f"{'estimated ' if estimate else ''}{gain:.2f}x"
            bar.update(task, completed=len(trials), description=f"Tuning {name}, best {best}")
        record = record_of(name, space, search.configs(search.tried), trials, runner)
        winner = int(np.nanargmin(search.costs))
        speedup = runner.speedup(record.configs[winner]) if winner else 1.0
    chosen = winner if speedup > 1 else 0
    return Tuned(speedup, _table(record, trials, chosen), record, space, record.configs[chosen])


@dataclass(frozen=True)
class SearchBudget:
    trials: float
    seconds: float = math.inf
    started: float = field(default_factory=lambda: monotonic())

    def room(self, done: int, seconds_each: float) -> int:
        """How many more trials fit, at this pace."""
        left = self.started + self.seconds - monotonic()
        return int(min(self.trials - done, left / seconds_each - _TRIALS_TO_CONFIRM, 2**31))


def rounds(
    search: Evolution, runner: Runner, budget: SearchBudget, fresh: bool
) -> Iterator[list[Trial]]:
    """Runs the search, and after each round gives all trials so far."""
    trials: list[Trial] = []
    # Against a clock, the first trial comes alone, to learn the pace.
    room = 1 if budget.seconds < math.inf else budget.room(0, 1)
    while room > 0:
        started, configs = monotonic(), search.propose()[:room]
        if len(configs) == 0:
            return
        trials += (tried := runner.measure(configs, fresh=fresh))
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
    unit = "estimated_cycles" if is_estimated(record) else "runtime_ns"
    table = pd.DataFrame({"trial": numbers, unit: runtimes, "noise": record.noise})
    failures: Any = [trial.failure for trial in trials]
    return table.assign(speedup=runtimes[0] / runtimes, failure=failures, chosen=numbers == chosen)
