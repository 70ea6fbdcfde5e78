"""What a search found."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from tpugraphs.data.configs import Configs
from tpugraphs.data.record import Record, is_estimated
from tpugraphs.files import StrPath, require_free
from tpugraphs.tuning.choice import write_choice
from tpugraphs.tuning.space import LayoutSpace


@dataclass(frozen=True, eq=False, repr=False)
class Tuned:
    """The result of `tune`. Printing it gives the verdict.

    Attributes:
        speedup: the original's time over `fn`'s. Exactly 1 if no gain was confirmed, and then `fn`
            has the compiler's own layouts.
        trials: a row per config, in the order tried, the compiler's own first: `trial`,
            `runtime_ns` or `estimated_cycles`, `noise`, `speedup`, `failure`, and `chosen`.
        record: the same trials, to train on or to `explain`.
    """

    speedup: float
    trials: pd.DataFrame
    record: Record
    _space: LayoutSpace
    _config: Configs

    @cached_property
    def fn(self) -> Callable[..., Any]:
        """The compiled function, for arguments of the original shapes and types."""
        return self._space.apply(self._config)

    @property
    def estimated(self) -> bool:
        """Whether the figures are a compiler's estimates, neither measured nor checked."""
        return is_estimated(self.record)

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Writes the chosen layouts as JSON, for `load_tuned`."""
        require_free(path := Path(path).expanduser(), overwrite=overwrite)
        found = {
            "name": self.record.id,
            "speedup": self.speedup,
            "estimated": self.estimated,
            "measured_by": self.record.measured_by,
        }
        write_choice(path, self._space, self._config, found)

    def __repr__(self) -> str:
        name, count = self.record.id, len(self.trials)
        if not self._space.options:
            return f"{name} has nothing to configure, so it stays as it is."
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
        return (
            f"{name}: the compiler's default is best. None of {count} trials beat it beyond noise."
        )
