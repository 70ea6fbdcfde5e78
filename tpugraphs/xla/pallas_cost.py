"""Defines the counted work of a Pallas kernel, and how the kernel's custom call stores it.

The work is counted from the kernel's jaxpr while the program is lowered, and is needed only once
the module has been compiled. In between it travels as JSON in the custom call's backend config.
Users' caches and profiles hold that JSON, so its keys must never change.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpugraphs.xla.attributes import backend_setting
from tpugraphs.xla.program import Op

_CONFIG_KEY = "derived"


class BlockMatmul(NamedTuple):
    """A product of an `[m, k]` matrix and a `[k, n]` matrix inside a kernel.

    Attributes:
        dtype: NumPy's name for the type of the wider operand, such as "bfloat16".
    """

    dtype: str
    m: int
    k: int
    n: int


@dataclass
class PallasCost:
    """What one call of a Pallas kernel does, over all the steps of its grid.

    Attributes:
        steps: the number of points in the grid.
        fetches: how many steps need a new block of the input whose block changes most often.
        matmuls: how often each product is computed, in the order in which the kernel has them.
        vector_ops: the number of simple operations on elements.
        transcendental_ops: the number of exponentials, divisions and the like.
        read_bytes: the size of all blocks that are fetched from main memory.
        written_bytes: the size of all blocks that are written back.
        is_parallel: whether a chip's cores may share the grid.
        has_unknown_count: whether the size of the grid or the count of a loop is not known.
    """

    steps: float = 0
    fetches: float = 0
    matmuls: defaultdict[BlockMatmul, float] = field(default_factory=lambda: defaultdict(float))
    vector_ops: float = 0
    transcendental_ops: float = 0
    read_bytes: float = 0
    written_bytes: float = 0
    is_parallel: bool = False
    has_unknown_count: bool = False

    def as_backend_config(self) -> dict[str, Any]:
        """Returns the entries of a backend config from which `pallas_cost` reads this cost."""
        stored = {
            "steps": self.steps,
            "fetches": self.fetches,
            "matmuls": [[*matmul, count] for matmul, count in self.matmuls.items() if count],
            "vector": self.vector_ops,
            "transcendental": self.transcendental_ops,
            "read": self.read_bytes,
            "written": self.written_bytes,
            "is_parallel": self.is_parallel,
            "has_unknown_count": self.has_unknown_count,
        }
        return {_CONFIG_KEY: stored}


def pallas_cost(op: Op) -> PallasCost | None:
    """Returns the cost that a custom call stores, or None if it stores none."""
    stored = backend_setting(op, _CONFIG_KEY)
    if not isinstance(stored, dict):
        return None
    cost = PallasCost(
        steps=stored["steps"],
        fetches=stored.get("fetches", 0),  # Older modules lack this key.
        vector_ops=stored["vector"],
        transcendental_ops=stored["transcendental"],
        read_bytes=stored["read"],
        written_bytes=stored["written"],
        is_parallel=stored["is_parallel"],
        has_unknown_count=stored["has_unknown_count"],
    )
    for dtype, m, k, n, count in stored["matmuls"]:
        cost.matmuls[BlockMatmul(dtype, m, k, n)] += count
    return cost
