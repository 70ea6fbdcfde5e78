"""Which choices each node can see at each layer.

After `l` rounds of message passing, a node depends on the config columns within `l` hops: its
scope. Nodes with the same scope split the configs into states in the same way, so the splitting is
done once per scope. A scope of several columns is the union of two smaller ones, which reduces the
splitting to joining pairs of integers. None of this depends on the configs.
"""

from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from tpugraphs.data.arrays import AnyArray


class Scopes(NamedTuple):
    """Scope 0 is empty. Then come the single `columns`, then the unions, round by round."""

    columns: AnyArray  # [single scopes]
    rounds: list[AnyArray]  # Each [unions, 2]: pairs of scopes from earlier rounds.
    of_nodes: AnyArray  # [layers + 1, nodes]
    masks: list[int]  # For each scope, a bit for each of `columns`.

    def members(self, scope: int) -> list[int]:
        mask, places = self.masks[scope], []
        while mask:
            places.append(mask.bit_length() - 1)
            mask ^= 1 << places[-1]
        return self.columns[places].tolist()


def find_scopes(columns: AnyArray, starts: AnyArray, neighbours: AnyArray, layers: int) -> Scopes:
    """Node `v` has column `columns[v]`, or -1, and sees `neighbours[starts[v]:starts[v + 1]]`."""
    singles = np.unique(columns[columns >= 0])
    unions = _Unions(len(singles))
    of_nodes = [np.where(columns >= 0, np.searchsorted(singles, columns) + 1, 0)]
    owners = np.repeat(np.arange(len(columns)), np.diff(starts))
    for _ in range(layers):
        own = of_nodes[-1]
        seen = own[neighbours]
        grown = own.copy()
        for node in np.unique(owners[(seen != own[owners]) & (seen != 0)]).tolist():
            grown[node] = unions.of(
                {int(own[node]), *seen[starts[node] : starts[node + 1]].tolist()}
            )
        of_nodes.append(grown)

    depths = np.array(unions.depths)
    order = np.argsort(depths, kind="stable")
    renumbered = np.argsort(order)
    pairs = renumbered[np.array(unions.pairs)]
    rounds = [pairs[depths == depth] for depth in range(1, depths.max() + 1)]
    masks = [unions.masks[scope] for scope in order.tolist()]
    return Scopes(singles, rounds, renumbered[np.array(of_nodes)], masks)


class _Unions:
    """Numbers sets of columns, held as bit masks, so that each is made only once."""

    def __init__(self, columns: int) -> None:
        self.masks = [0, *(1 << column for column in range(columns))]
        self._numbers = {mask: number for number, mask in enumerate(self.masks)}
        self.pairs = [(0, 0)] * len(self.masks)
        self.depths = [0] * len(self.masks)

    def of(self, scopes: set[int]) -> int:
        """Widest first, leaving out any scope that adds no column."""
        needed, covered = [], 0
        for scope in sorted(scopes, key=lambda scope: (-self.masks[scope].bit_count(), scope)):
            if self.masks[scope] & ~covered:
                needed.append(scope)
                covered |= self.masks[scope]
        return self._join(needed)

    def _join(self, scopes: list[int]) -> int:
        mask = reduce(or_, (self.masks[scope] for scope in scopes))
        if mask not in self._numbers:
            # Halving keeps the rounds few when a hub sees thousands of columns.
            half = len(scopes) // 2
            left, right = self._join(scopes[:half]), self._join(scopes[half:])
            self._numbers[mask] = len(self.masks)
            self.masks.append(mask)
            self.pairs.append((left, right))
            self.depths.append(1 + max(self.depths[left], self.depths[right]))
        return self._numbers[mask]
