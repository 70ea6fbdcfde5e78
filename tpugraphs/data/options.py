"""The options of all configurable nodes, in one table."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tpugraphs.data.arrays import AnyArray, first_equal_rows, frozen, row_keys, starts_of
from tpugraphs.data.schema import LAYOUT_SLOTS


def choice_type(counts: AnyArray) -> np.dtype[np.signedinteger]:
    """Signed, so that a mutation such as `choice - 1` cannot wrap round to a large index."""
    return np.min_scalar_type(-int(counts.max(initial=1)) - 1)


@dataclass(frozen=True, eq=False)
class OptionTable:
    """The options of a config's column `j` are `rows[starts[j]:starts[j + 1]]`.

    Attributes:
        rows: `[options, 18]` int8 layouts, or `[options, 24]` float32 tile sizes.
        starts: `[columns + 1]`.
    """

    rows: AnyArray
    starts: NDArray[np.int64]

    @classmethod
    def stack(cls, options: Sequence[AnyArray]) -> Self:
        rows = np.concatenate(options) if options else np.zeros((0, LAYOUT_SLOTS), np.int8)
        return cls(frozen(rows), frozen(starts_of(np.array([len(o) for o in options], int))))

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        return np.diff(self.starts)

    @cached_property
    def columns(self) -> NDArray[np.int32]:
        """`[options]`: the column that each row belongs to."""
        return np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)

    @cached_property
    def by_column(self) -> tuple[AnyArray, ...]:
        return tuple(np.split(self.rows, self.starts[1:])[:-1])

    @cached_property
    def first_equal(self) -> NDArray[np.int64]:
        """`[options]`: the first row of the same column with the same content."""
        return first_equal_rows(self._keys[:, None]).astype(np.int64)

    def is_like(self, other: "OptionTable") -> bool:
        pairs = (self.rows, other.rows), (self.starts, other.starts)
        return self is other or all(np.array_equal(*pair) for pair in pairs)

    def extended(self, other: "OptionTable") -> "OptionTable":
        """With `other`'s new options after each column's own, which keep their numbers."""
        new = (self.find(other) < 0) & (other.first_equal == np.arange(len(other.rows)))
        columns = np.concatenate([self.columns, other.columns[new]])
        rows = np.concatenate([self.rows, other.rows[new]])[np.argsort(columns, kind="stable")]
        counts = np.bincount(columns, minlength=len(self.counts))
        return OptionTable(frozen(rows), frozen(starts_of(counts)))

    def find(self, other: "OptionTable") -> NDArray[np.int64]:
        """For each of `other`'s rows, the first row here of that column and content, or -1."""
        keys, first = np.unique(self._keys, return_index=True)
        if len(keys) == 0:
            return np.full(len(other.rows), -1)
        found = np.searchsorted(keys, other._keys).clip(max=len(keys) - 1)
        return np.where(keys[found] == other._keys, first[found], -1)

    @cached_property
    def _keys(self) -> AnyArray:
        return row_keys(np.hstack([self.columns[:, None].view(np.uint8), self.rows.view(np.uint8)]))
