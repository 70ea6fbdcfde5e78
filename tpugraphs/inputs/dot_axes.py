"""Guessing a dot's axes from its shapes, since the dataset's `.npz` files leave them out."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations, permutations
from typing import NamedTuple

Shape = tuple[int, ...]


class OperandAxes(NamedTuple):
    batch: tuple[int, ...]
    contracting: tuple[int, ...]


class DotAxes(NamedTuple):
    """Sorts by how unusual it is, so that the least is the best guess."""

    oddness: int
    left: OperandAxes
    right: OperandAxes


@lru_cache(maxsize=4096)
def infer_dot(output: Shape, left: Shape, right: Shape) -> DotAxes | None:
    """The most usual dot with these shapes, if there is any.

    An output has the batch axes, then the left operand's free axes, then the right one's.

    >>> infer_dot((8, 5, 7), (8, 5, 3), (8, 7, 3))[1:]
    (OperandAxes(batch=(0,), contracting=(2,)), OperandAxes(batch=(0,), contracting=(2,)))
    """
    found = []
    for contracted in range(min(len(left), len(right)) + 1):
        batches = len(left) + len(right) - len(output) - 2 * contracted
        if not 0 <= batches <= min(len(left), len(right)) - contracted:
            continue
        middle = len(left) - contracted
        lefts = list(_readings(left, output[:batches], output[batches:middle]))
        rights = list(_readings(right, output[:batches], output[middle:]))
        for first in lefts:
            sizes = sorted(left[axis] for axis in first.contracting)
            for second in rights:
                if sizes == sorted(right[axis] for axis in second.contracting):
                    # Usual is one contraction, of the left's last axis with the right's first.
                    oddness = 100 * abs(contracted - 1) + 4 * sum(first.batch + second.batch)
                    oddness += sum(len(left) - 1 - axis for axis in first.contracting)
                    oddness += sum(second.contracting)
                    found.append(DotAxes(oddness, first, second))
    return min(found, default=None)


def _readings(shape: Shape, batch_sizes: Shape, free_sizes: Shape) -> Iterator[OperandAxes]:
    for free in combinations(range(len(shape)), len(free_sizes)):
        if tuple(shape[axis] for axis in free) != free_sizes:
            continue
        others = [axis for axis in range(len(shape)) if axis not in free]
        for batch in permutations(others, len(batch_sizes)):
            if tuple(shape[axis] for axis in batch) == batch_sizes:
                yield OperandAxes(batch, tuple(axis for axis in others if axis not in batch))
                break  # Other orders of equal sizes say nothing new.
