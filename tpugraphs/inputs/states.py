"""Grouping configs into the states of each node.

Two configs share a state when they agree on all of the node's scope. States are numbered by exact
integer keys. Nothing is hashed, so nothing can collide.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tpugraphs.data.arrays import AnyArray, starts_of
from tpugraphs.data.configs import Configs, option_table
from tpugraphs.inputs.prepared import PreparedGraph

# Keys are numbered through a table with a slot for each possible one, unless that would take more
# than this many slots per config. Then they are sorted first.
_SLOTS_PER_CONFIG = 8
_KEYS_AT_ONCE = 1 << 17  # Few enough to stay in the processor's cache.


@dataclass(frozen=True, eq=False)
class States:
    """How each scope splits a list of configs.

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
    total = 1 + len(scopes.columns) + sum(map(len, scopes.rounds))
    numbers = np.zeros((total, len(configs)), np.min_scalar_type(len(configs)))
    counts = np.ones(total, np.int64)
    examples, sizes = [np.array([0])], [np.array([len(configs)])]
    done = 1

    def add(keys: AnyArray, spans: AnyArray) -> None:
        nonlocal done
        rows = slice(done, done + len(keys))
        numbers[rows], counts[rows], new_examples, new_sizes = _number(keys, spans)
        examples.append(new_examples)
        sizes.append(new_sizes)
        done = rows.stop

    step = max(1, _KEYS_AT_ONCE // len(configs))
    for first in range(0, len(scopes.columns), step):
        columns = scopes.columns[first : first + step]
        keys = configs.choices[:, columns].T.astype(np.int64, order="C")
        add(keys, option_table(configs).counts[columns])
    for pairs in scopes.rounds:
        for first in range(0, len(pairs), step):
            left, right = pairs[first : first + step].T
            add(numbers[left] * counts[right, None] + numbers[right], counts[left] * counts[right])
    return States(
        graph,
        configs,
        scopes.of_nodes,
        numbers,
        starts_of(counts),
        np.concatenate(examples),
        np.concatenate(sizes),
    )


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
