"""A hash table of bounded size, which works on whole arrays of keys."""

import numpy as np

from tpugraphs.data.arrays import AnyArray


class StateTable:
    """From random 64-bit keys to rows of `values`. When it is half full, it forgets everything.

    >>> table, keys = StateTable(slots=16, outputs=1), np.array([7, 9, 7], np.uint64)
    >>> slots, new = table.claim(keys)
    >>> bool(slots[0] == slots[2] != slots[1]), sorted(keys[new].tolist())
    (True, [7, 9])
    >>> table.claim(keys)[1].size
    0
    """

    def __init__(self, slots: int, outputs: int) -> None:
        """`slots` is a power of two."""
        self._keys = np.zeros(slots, np.uint64)  # Zero marks a free slot.
        self.values = np.zeros((slots, outputs))
        self._shift = np.uint64(65 - slots.bit_length())
        self._used = 0

    @property
    def most_keys(self) -> int:
        """In one call of `claim`."""
        return len(self._keys) // 4

    def clear(self) -> None:
        self._keys[:], self._used = 0, 0

    def claim(self, keys: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Each key's slot; and for each key that is new, one of its places in `keys`.

        The caller fills in the new keys' values.
        """
        if self._used > len(self._keys) // 2:
            self.clear()
        slots = (keys >> self._shift).view(np.int64)
        waiting = np.flatnonzero(self._keys.take(slots) != keys)
        new = [waiting[:0]]
        while len(waiting):
            wanted = slots[waiting]
            free = self._keys[wanted] == 0
            rivals, contested = waiting[free], wanted[free]
            # Of several that write to one slot, whichever lands there has won it.
            self.values[contested, 0] = rivals
            winners = rivals[self.values[contested, 0] == rivals]
            self._keys[slots[winners]] = keys[winners]
            new.append(winners)
            waiting = waiting[self._keys[wanted] != keys[waiting]]
            slots[waiting] = (slots[waiting] + 1) & (len(self._keys) - 1)
        self._used += sum(map(len, new))
        return slots, np.concatenate(new)
