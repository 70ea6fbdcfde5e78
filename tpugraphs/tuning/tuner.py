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

_DEFAULT_TRIALS = 32  # A search tries this many configs unless it is given a limit.
_TRIALS_TO_CONFIRM = 3  # Measuring the winner again costs about as much as this many trials.
_MOST_TRIALS = 2**31  # This stands for no limit, where a whole number is needed.
_LARGEST_COUNT_IN_FULL = 10**7  # From here on, a count of configs is printed as a power of ten.


@dataclass(frozen=True, eq=False, repr=False)
class Tuned:
    """The result of `tune`: the faster function, and the trials that found it.

    Printing it gives the verdict.

    Attributes:
        speedup: the original's time over that of `fn`. It is exactly 1 if no gain was confirmed,
            and then `fn` has the compiler's own layouts.
        trials: a table with a row for each config, in the order tried, the compiler's own first.
            Its columns are `trial`, `runtime_ns` or `estimated_cycles`, `noise`, `speedup`,
            `failure` and `chosen`.
        record: the same trials, to train on or to `explain`.
        config: the chosen config.

    Examples:
        >>> import jax.numpy as jnp
        >>> import tpugraphs as tg
        >>> x = jnp.ones((256, 512))  # doctest: +SKIP
        >>> tuned = tg.tune(lambda x: x @ x.T, x, budget=8)  # doctest: +SKIP
        >>> tuned.speedup >= 1  # doctest: +SKIP
        True
        >>> tuned.fn(x).shape  # doctest: +SKIP
        (256, 256)
    """

    speedup: float
    trials: pd.DataFrame
    record: Record
    _space: SearchSpace
    config: Configs

    @cached_property
    def fn(self) -> Callable[..., Any]:
        """The tuned function, for arguments of the original shapes and types.

        Like a jitted function, it has a method `lower`.
        """
        return self._space.apply(self.config)

    @property
    def estimated(self) -> bool:
        """Whether the figures are a compiler's estimates, neither measured nor checked."""
        return is_estimated(self.record)

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Writes the chosen layouts and rewrites as JSON, for `load_tuned`.

        Args:
            path: the file to write.
            overwrite: whether to replace a file that is already there.
        """
        path = Path(path).expanduser()
        require_free(path, overwrite=overwrite)
        outcome = {
            "name": self.record.id,
            "speedup": self.speedup,
            "estimated": self.estimated,
            "measured_by": self.record.measured_by,
        }
        write_choice(path, self._space, self.config, outcome)

    def __repr__(self) -> str:
        if all(len(options) < 2 for options in self._space.options):
            return f"{self.record.id} has nothing to configure, so it stays as it is."
        sentences = [self._outcome(), self._changes(), self._coverage()]
        return " ".join(sentence for sentence in sentences if sentence)

    def _outcome(self) -> str:
        """Returns a sentence on how the chosen config compares with the compiler's default."""
        name = self.record.id
        count = len(self.trials)
        if self.estimated:
            gain = f"{self.speedup:.2f}x as fast as " if self.speedup > 1 else ""
            return (
                f"{name}: the best of {count} configs is estimated to be {gain}the "
                "compiler's default. Estimates are neither measured nor checked."
            )
        if self.speedup > 1:
            return (
                f"{name}: {self.speedup:.2f}x as fast as the compiler's default, measured again "
                f"after {count} trials, with the same outputs."
            )
        return f"{name}: the compiler's default is best of {count} trials, or within noise of it."

    def _changes(self) -> str:
        """Returns a sentence on what the chosen config changes, or "" if it changes nothing."""
        changes = changes_of(self._space, self.config)
        if changes is None:
            return ""
        counts = Counter(changes.rewrites.values())
        if changes.layouts:
            counts["other layouts"] = len(changes.layouts)
        if not counts:
            return ""
        listed = "; ".join(f"{name} ({count})" for name, count in counts.items())
        return f"Operations changed: {listed}."

    def _coverage(self) -> str:
        """Returns a sentence on how much of the search space was tried."""
        option_counts = [len(options) for options in self._space.options]
        config_count = math.prod(option_counts)
        tried = self.record.configs.choices
        if len(tried) == config_count:
            return "That is every config."
        # A single change is any option of a column other than its default, which is option 0.
        change_count = sum(option_counts) - len(option_counts)
        changes_tried = sum(len(set(column) - {0}) for column in tried.T.tolist())
        if config_count < _LARGEST_COUNT_IN_FULL:
            total = f"{config_count:,}"
        else:
            total = f"about 10^{math.log10(config_count):.0f}"
        return (
            f"Tried: {len(tried)} of {total} configs, and {changes_tried:,} of the "
            f"{change_count:,} single changes. Others may be faster."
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

    A layout is the order of an array's axes in memory. A rewrite is another way to write a
    convolution or a dot, such as with its operands swapped. A cost model learns from each
    measurement, and picks what to measure next.

    Every candidate's outputs are checked against the original's. The winner is measured again, and
    unless its gain is beyond noise, the function stays as it is. Measurements are cached, so the
    same call resumes, and a larger budget goes on from there.

    Args:
        function: anything that `jax.jit` takes, and that is safe to call many times. A jitted one
            keeps its donation, static arguments and shardings. It may also be a `SearchSpace`,
            whose configs are then searched in place of layouts.
        *args: the function's arguments, which may be pytrees.
        budget: how many configs to try, the compiler's own included. The default is 32, or no limit
            if `seconds` is given.
        seconds: a limit on the time. No round of trials starts that is expected to end after it.
        model: the layout model to start from, which is not changed. The default is the pretrained
            "layout-random" for a TPU, and an untrained one for other devices.
        estimate: "tpu-v3" or "tpu-v5e", to go by that compiler's estimates and not by the local
            device. Nothing is then measured or checked. This needs the `tpu` extra.
        seed: fixes the search's random choices.
        repeats: in how many rounds each config is timed.
        fresh: whether to measure again what is in the cache.
        name: what messages and the record call the function. By default, it is the function's name.
        progress: whether to show a progress bar in terminals and notebooks.
        rewrites: whether to try rewrites as well as layouts.

    Returns:
        A `Tuned`, which holds the faster function, its speedup, and all trials.

    Raises:
        InputError: if a limit is not positive, or if the function's outputs differ between calls.

    Examples:
        >>> import jax.numpy as jnp
        >>> import tpugraphs as tg
        >>> def block(x, w):
        ...     return jnp.tanh(x @ w) @ w.T
        >>> x, w = jnp.ones((256, 512)), jnp.ones((512, 512))  # doctest: +SKIP
        >>> tuned = tg.tune(block, x, w, budget=32)  # doctest: +SKIP
        >>> y = tuned.fn(x, w)  # doctest: +SKIP
        >>> tuned.save("block.json")  # doctest: +SKIP
    """
    limit = _checked_budget(budget, seconds)
    name = name or getattr(function, "__name__", "function")
    space = space_of(function, args, rewrites=rewrites)
    default = sample_configs(space.options, 1, seed)
    if model is not None:
        require_same_kind(model, space.graph)
    elif space.graph.kind == "layout" and (estimate or jax.default_backend() == "tpu"):
        model = CostModel.pretrained("layout-random")

    first_tried = space.first_tried if isinstance(space, RewriteSpace) else None
    search = Evolution(space.graph, default, model, seed, first_tried)
    trials: list[Trial] = []
    with open_runner(space, args, estimate, repeats) as runner, progress_bar(progress) as bar:
        task = bar.add_task(f"Tuning {name}", total=None if seconds else limit.trials)
        for trials in rounds(search, runner, limit, fresh):
            gain = search.costs[0] / np.nanmin(search.costs)
            best = f"estimated {gain:.2f}x" if estimate else f"{gain:.2f}x"
            bar.update(task, completed=len(trials), description=f"Tuning {name}, best {best}")
        record = record_of(name, space, search.configs(search.tried), trials, runner)
        # Trial 0 is the compiler's own config.
        winner = int(np.nanargmin(search.costs))
        speedup = 1.0 if winner == 0 else runner.speedup(record.configs[winner])
    chosen = winner if speedup > 1 else 0
    table = _trials_table(record, trials, chosen)
    return Tuned(speedup, table, record, space, record.configs[chosen])


@dataclass(frozen=True)
class SearchBudget:
    """The limits of a search, either of which may be infinite.

    Attributes:
        trials: how many configs it may try.
        seconds: how long it may take.
        started: when it began, on the monotonic clock.
    """

    trials: float
    seconds: float = math.inf
    started: float = field(default_factory=lambda: monotonic())

    def room(self, done: int, seconds_each: float) -> int:
        """Returns how many more trials fit at this pace, leaving time to confirm the winner."""
        seconds_left = self.started + self.seconds - monotonic()
        trials_in_time = seconds_left / seconds_each - _TRIALS_TO_CONFIRM
        return int(min(self.trials - done, trials_in_time, _MOST_TRIALS))


def rounds(
    search: Evolution, runner: Runner, budget: SearchBudget, fresh: bool
) -> Iterator[list[Trial]]:
    """Runs the search, and after each round yields all trials so far."""
    trials: list[Trial] = []
    # Against a clock, the first trial comes alone, to learn the pace.
    room = 1 if budget.seconds < math.inf else budget.room(done=0, seconds_each=1)
    while room > 0:
        started = monotonic()
        configs = search.propose()[:room]
        if len(configs) == 0:
            return
        new_trials = runner.measure(configs, fresh=fresh)
        trials += new_trials
        if trials[0].failure:
            raise InputError(
                f"the function fails even with the compiler's own layouts ({trials[0].failure}). "
                "It must give the same outputs in every call."
            )
        search.tell(configs, np.array([trial.cost for trial in new_trials]))
        yield trials
        seconds_each = (monotonic() - started) / len(configs)
        room = budget.room(len(trials), max(seconds_each, 1e-9))


def _checked_budget(trials: int | None, seconds: float | None) -> SearchBudget:
    are_trials_valid = trials is None or trials >= 1
    are_seconds_valid = seconds is None or 0 < seconds < math.inf
    if not (are_trials_valid and are_seconds_valid):
        raise InputError("the budget must be at least 1, and the seconds positive.")
    if seconds is None:
        return SearchBudget(trials or _DEFAULT_TRIALS, math.inf)
    return SearchBudget(trials or math.inf, seconds)


def _trials_table(record: Record, trials: list[Trial], chosen: int) -> pd.DataFrame:
    runtimes = np.asarray(record.runtimes)
    numbers = np.arange(len(trials))
    runtime_column = "estimated_cycles" if is_estimated(record) else "runtime_ns"
    columns = {
        "trial": numbers,
        runtime_column: runtimes,
        "noise": record.noise,
        "speedup": runtimes[0] / runtimes,
        "failure": [trial.failure for trial in trials],
        "chosen": numbers == chosen,
    }
    return pd.DataFrame(columns)
