"""Turning dense layouts into options and choices, a block at a time and in linear time."""

from collections.abc import Iterable

import numpy as np

from tpugraphs.data.arrays import AnyArray, frozen, starts_of
from tpugraphs.data.options import OptionTable, choice_type
from tpugraphs.data.schema import LARGEST_AXIS, LAYOUT_SLOTS

_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)


def tabulate_rows(
    blocks: Iterable[AnyArray], configs: int, columns: int
) -> tuple[OptionTable, AnyArray]:
    """From `[some configs, columns, 18]` blocks of int8, in order."""
    found = _Options(columns)
    choices, done = np.zeros((configs, columns), np.int8), 0
    for block in blocks:
        numbers = found.number(block)
        choices = choices.astype(choice_type(found.counts), copy=False)
        choices[done : done + len(block)] = numbers
        done += len(block)
    return _sorted(*found.table(), choices)


def tabulate_slots(
    slots: Iterable[AnyArray], configs: int, columns: int
) -> tuple[OptionTable, AnyArray]:
    """From a Fortran-ordered array: slot by slot and column by column, `[configs]` of int8.

    A column's choices so far number the distinct beginnings of its layouts. Each slot splits them.
    """
    beginnings = [np.zeros((1, 0), np.int8)] * columns
    numbers = [np.zeros(configs, np.int8)] * columns
    values = LARGEST_AXIS + 2
    for place, axes in enumerate(slots):
        column = place % columns
        keys = numbers[column].astype(np.int64) * values + axes + 1
        used = np.flatnonzero(np.bincount(keys))
        added = (used % values - 1).astype(np.int8)
        beginnings[column] = np.column_stack([beginnings[column][used // values], added])
        numbers[column] = np.searchsorted(used, keys).astype(choice_type(np.array([len(used)])))
    return OptionTable.stack(beginnings), np.stack(numbers, axis=1)


class _Options:
    """Numbers (column, layout) pairs as they appear.

    A hash only guesses which known pair a row is. Every guess is compared in full, and what no
    guess fits is looked up exactly, so a collision costs time and never a wrong option.
    """

    def __init__(self, columns: int) -> None:
        self.counts = np.zeros(columns, np.int64)
        self._bits = min(max(columns, 1).bit_length() + 9, 22)
        self._guesses = np.zeros(1 << self._bits, np.int32)
        # Entry 0, which every slot guesses at first, has a column that does not exist.
        self._words = np.full((3, 1024), 2**64 - 1, np.uint64)
        self._numbers = np.zeros(1024, np.int32)
        self._known: dict[tuple[int, ...], int] = {}

    def number(self, block: AnyArray) -> AnyArray:
        words = _words(block)
        mixed = words[0] * _MIXERS[0] + words[1] * _MIXERS[1] + words[2] * _MIXERS[2]
        mixed ^= mixed >> np.uint64(32)
        slots = ((mixed * _MIXERS[0]) >> np.uint64(64 - self._bits)).view(np.int64)
        entries = self._guesses.take(slots).astype(np.intp)
        rows = self._wrong(entries, words)
        while len(rows):
            # One row for each slot is looked up, and becomes the guess for the others.
            self._guesses[slots[rows]] = rows
            leaders = rows[self._guesses[slots[rows]] == rows]
            self._guesses[slots[leaders]] = self._look_up([word[leaders] for word in words])
            entries[rows] = self._guesses[slots[rows]]
            rows = rows[self._wrong(entries[rows], [word[rows] for word in words])]
        return self._numbers.take(entries).reshape(block.shape[:2])

    def table(self) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Each option's layout, column, and number within the column."""
        entries = slice(1, len(self._known) + 1)
        words = self._words[:, entries]
        layouts = words.T.astype("<u8", order="C").view(np.int8)[:, :LAYOUT_SLOTS]
        return layouts, (words[2] >> np.uint64(16)).astype(np.int64), self._numbers[entries]

    def _wrong(self, entries: AnyArray, words: list[AnyArray]) -> AnyArray:
        first, second, third = (self._words[i].take(entries) != words[i] for i in range(3))
        return np.flatnonzero(first | second | third)

    def _look_up(self, words: list[AnyArray]) -> AnyArray:
        before = len(self._known)
        keys = zip(*(word.tolist() for word in words), strict=True)
        entries = np.array([self._known.setdefault(key, len(self._known) + 1) for key in keys])
        if len(self._known) >= len(self._numbers):
            self._words = np.pad(self._words, [(0, 0), (0, len(self._known))])
            self._numbers = np.pad(self._numbers, (0, len(self._known)))
        self._words[:, entries] = words

        new = entries[entries > before]
        columns = (self._words[2, new] >> np.uint64(16)).astype(np.int64)
        order = np.argsort(columns, kind="stable")
        new, columns = new[order], columns[order]
        places = np.arange(len(new)) - np.searchsorted(columns, columns)
        self._numbers[new] = self.counts[columns] + places
        np.add.at(self.counts, columns, 1)
        return entries


def _words(block: AnyArray) -> list[AnyArray]:
    """Each row's 18 bytes and its column, as three 64-bit numbers."""
    fields = np.dtype([("first", "<u8"), ("second", "<u8"), ("rest", "<u2")])
    rows = np.ascontiguousarray(block).view(fields)[..., 0]
    columns = np.arange(block.shape[1], dtype=np.uint64) << np.uint64(16)
    return [rows["first"].flatten(), rows["second"].flatten(), (rows["rest"] | columns).ravel()]


def _sorted(
    layouts: AnyArray, columns: AnyArray, numbers: AnyArray, choices: AnyArray
) -> tuple[OptionTable, AnyArray]:
    """Sorts each column's options, so that their numbers do not depend on the order of configs."""
    order = np.lexsort([*layouts.T[::-1], columns])
    starts = starts_of(np.bincount(columns, minlength=choices.shape[1]))
    renumbered = np.empty(len(order), choices.dtype)
    renumbered[(starts[columns] + numbers)[order]] = np.arange(len(order)) - starts[columns[order]]
    step = max(1, 2**16 // max(choices.shape[1], 1))
    for first in range(0, len(choices), step):
        block = choices[first : first + step]
        block[:] = renumbered.take(block + starts[:-1])
    return OptionTable(frozen(layouts[order]), frozen(starts)), choices
