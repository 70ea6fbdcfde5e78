"""Grouping configs into the states of each node.

Two configs share a state when they agree on all of the node's scope. States are numbered by exact
integer keys. Nothing is hashed, so nothing can collide.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tpugraphs.data.arrays import AnyArray, first_equal_rows, numbered, starts_of
from tpugraphs.data.configs import Configs, option_table
from tpugraphs.inputs.prepared import PreparedGraph

# Keys are numbered through a table with a slot for each possible one, unless that would take more
# than this many slots per config. Then they are sorted first.
_SLOTS_PER_CONFIG = 8
_KEYS_AT_ONCE = 1 << 17  # Few enough to stay in the processor's cache.


@dataclass(frozen=True, eq=False)
class States:
    """How each scope splits a list of configs. Scopes that split them alike may count as one.

    Attributes:
        scopes: `[layers + 1, nodes]`.
        numbers: `[scopes, configs]`, each config's state within each scope, counted from 0.
        starts: `[scopes + 1]`, where each scope's states begin in `examples` and `sizes`.
        examples: one config that is in the state.
        sizes: how many configs are.
    """

    graph: PreparedGraph
    configs: Configs
    scopes: AnyArray
    numbers: AnyArray
    starts: AnyArray
    examples: AnyArray
    sizes: AnyArray

    @property
    def counts(self) -> AnyArray:
        """`[layers + 1, nodes]`: how many states each node has."""
        return np.diff(self.starts)[self.scopes]

    def part(self, nodes: slice) -> "States":
        """The states of a run of whole components."""
        return replace(self, graph=self.graph.part(nodes), scopes=self.scopes[:, nodes])


StateFinder = Callable[[PreparedGraph, Configs, int], States]


def dense_states(graph: PreparedGraph, configs: Configs, layers: int) -> States:
    """Every (node, config) is its own state, as in the published models."""
    each = np.arange(len(configs))
    scopes = np.zeros((layers + 1, len(graph)), np.int64)
    starts = np.array([0, len(each)])
    return States(graph, configs, scopes, each[None], starts, each, np.ones_like(each))


def shared_states(graph: PreparedGraph, configs: Configs, layers: int) -> States:
    """As few states as tell apart what each node can see."""
    scopes = graph.scopes(layers)
    splits = _Splits(configs, 1 + len(scopes.columns) + sum(map(len, scopes.rounds)))
    split_of = np.append(0, splits.by_columns(scopes.columns))
    for pairs in scopes.rounds:
        split_of = np.append(split_of, splits.by_pairs(split_of[pairs]))
    return States(
        graph,
        configs,
        split_of[scopes.of_nodes],
        splits.numbers[: splits.done],
        starts_of(splits.counts[: splits.done]),
        np.concatenate(splits.examples),
        np.concatenate(splits.sizes),
    )


class _Splits:
    """The ways in which scopes split the configs. Split 0 keeps them all together.

    The dataset's tuner changes hundreds of columns as one. Their scopes all get the same split.
    """

    def __init__(self, configs: Configs, most: int) -> None:
        self._configs = configs
        self._step = max(1, _KEYS_AT_ONCE // len(configs))
        self.numbers = np.zeros((most, len(configs)), np.min_scalar_type(len(configs)))
        self.counts = np.ones(most, np.int64)
        self.examples, self.sizes = [np.array([0])], [np.array([len(configs)])]
        self.done = 1

    def by_columns(self, columns: AnyArray) -> AnyArray:
        choices = self._configs.choices.T[columns]
        varies = choices.min(axis=1) < choices.max(axis=1)
        distinct, alike = numbered(first_equal_rows(choices[varies]))
        splits, rows = np.zeros(len(columns), int), np.flatnonzero(varies)[distinct]
        splits[varies] = self.done + alike
        for first in range(0, len(rows), self._step):
            own = rows[first : first + self._step]
            self._add(
                choices[own].astype(np.int64), option_table(self._configs).counts[columns[own]]
            )
        return splits

    def by_pairs(self, pairs: AnyArray) -> AnyArray:
        lower, splits = np.sort(pairs, axis=1).T
        is_new = (lower > 0) & (lower < splits)
        distinct, alike = np.unique(lower[is_new] << 32 | splits[is_new], return_inverse=True)
        splits[is_new] = self.done + alike
        numbers, counts = self.numbers, self.counts
        for first in range(0, len(distinct), self._step):
            left, right = np.divmod(distinct[first : first + self._step], 1 << 32)
            keys = numbers[left] * counts[right, None] + numbers[right]
            self._add(keys, counts[left] * counts[right])
        return splits

    def _add(self, keys: AnyArray, spans: AnyArray) -> None:
        rows = slice(self.done, self.done + len(keys))
        self.numbers[rows], self.counts[rows], examples, sizes = _number(keys, spans)
        self.examples.append(examples)
        self.sizes.append(sizes)
        self.done = rows.stop


def _number(keys: AnyArray, spans: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
    """Numbers the distinct keys in each row of `[rows, configs]`, which lie below `spans[row]`.

    Returns the numbers, each row's count of them, and each number's example and size. Both
    arguments are used up.
    """
    configs = keys.shape[1]
    if (sparse := spans > _SLOTS_PER_CONFIG * configs).any():
        keys[sparse], spans[sparse] = _dense_ranks(keys[sparse]), configs
    offsets = starts_of(spans)
    keys += offsets[:-1, None]
    sizes = np.bincount(keys.ravel(), minlength=offsets[-1])
    used = np.flatnonzero(sizes)
    starts = np.searchsorted(used, offsets)
    counts = np.diff(starts)

    slots = np.empty(offsets[-1], np.int32)
    slots[keys] = np.arange(configs, dtype=np.int32)
    examples = slots[used]
    slots[used] = np.arange(len(used)) - np.repeat(starts[:-1], counts)
    return slots.take(keys), counts, examples, sizes[used]


def _dense_ranks(keys: AnyArray) -> AnyArray:
    order = np.argsort(keys, axis=1)
    ordered = np.take_along_axis(keys, order, axis=1)
    steps = np.diff(ordered, axis=1, prepend=ordered[:, :1]) != 0
    ranks = np.empty_like(keys)
    np.put_along_axis(ranks, order, np.cumsum(steps, axis=1), axis=1)
    return ranks
