"""Chooses the few padded sizes with which a training run compiles its step.

A batch's `Sizes` are its numbers of nodes, states and messages. A *shape* is the sizes that a batch
is padded to. Padding changes no result. JAX compiles the step once for each shape, which takes many
seconds for a wide network.

By default, `bucket_sizes` rounds a batch's sizes up to a standard shape, its *bucket*. That suits a
handful of graphs, but a whole collection falls into dozens of buckets. So a run on many graphs
looks ahead at the batches of its first steps, and merges their buckets until ten shapes are left.
Each merge joins the two shapes for which the added padding costs least, summed over their batches.
This is greedy agglomerative clustering.

A later batch may fit none of the ten. It then gets a spare shape: the smallest shape that holds all
ten, multiplied by 1.5 again and again until the batch fits.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations

from tpugraphs.ranking.sharing.batch import Sizes, bucket_sizes

PLANNED_SHAPES = 10
_SPARE_GROWTH = 1.5  # Each spare shape is this many times as large as the one before.


class Shapes:
    """The shapes to which one training run pads its batches.

    Args:
        samples: the unpadded sizes of some of the run's batches. Without any, each batch is padded
            to its bucket.
        cost: takes a shape, and returns a number that grows with the time of a step on a batch of
            that shape. Its unit does not matter.
    """

    def __init__(self, samples: Iterable[Sizes], cost: Callable[[Sizes], float]) -> None:
        batches_by_shape = Counter(bucket_sizes(sizes) for sizes in samples)
        while len(batches_by_shape) > PLANNED_SHAPES:
            _merge_cheapest_pair(batches_by_shape, cost)
        self._cheapest_first = sorted(batches_by_shape, key=lambda shape: (cost(shape), shape))

    def holding(self, needed: Sizes) -> Sizes:
        """Returns the shape to pad a batch to: the cheapest one that is at least `needed`."""
        if not self._cheapest_first:
            return bucket_sizes(needed)
        for shape in self._cheapest_first:
            if _holds(shape, needed):
                return shape
        spare = _grown(envelope(self._cheapest_first))
        while not _holds(spare, needed):
            spare = _grown(spare)
        return spare


def envelope(shapes: Sequence[Sizes]) -> Sizes:
    """Returns the smallest shape that holds all of these, which is their elementwise maximum."""
    return unflattened([max(counts) for counts in zip(*map(flattened, shapes), strict=True)])


def flattened(sizes: Sizes) -> list[int]:
    """Lists the counts of nodes, of states in each layer, and of messages in each round."""
    return [sizes.nodes, *sizes.states, *sizes.messages]


def unflattened(counts: Sequence[int]) -> Sizes:
    """Undoes `flattened`. There is one more layer of states than there are rounds of messages."""
    layers = len(counts) // 2
    return Sizes(counts[0], tuple(counts[1 : layers + 1]), tuple(counts[layers + 1 :]))


def _merge_cheapest_pair(batches_by_shape: Counter[Sizes], cost: Callable[[Sizes], float]) -> None:
    def added_cost(pair: tuple[Sizes, Sizes]) -> float:
        merged_cost = cost(envelope(pair))
        return sum(batches_by_shape[shape] * (merged_cost - cost(shape)) for shape in pair)

    pair = min(combinations(sorted(batches_by_shape), 2), key=added_cost)
    batches = sum(batches_by_shape.pop(shape) for shape in pair)
    batches_by_shape[envelope(pair)] += batches


def _holds(shape: Sizes, needed: Sizes) -> bool:
    pairs = zip(flattened(shape), flattened(needed), strict=True)
    return all(room >= count for room, count in pairs)


def _grown(shape: Sizes) -> Sizes:
    return unflattened([math.ceil(count * _SPARE_GROWTH) for count in flattened(shape)])
