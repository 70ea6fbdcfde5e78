"""From the sum over a graph's nodes to a score."""

from flax import nnx
from jax import Array

POOLED_WIDTH = 16  # The history table holds this many numbers for each (segment, config).


class PooledHead(nnx.Module):
    """A linear score plus a small network, through which distant nodes can interact."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.direct = nnx.Linear(POOLED_WIDTH, 1, use_bias=False, rngs=rngs)
        self.hidden = nnx.Linear(POOLED_WIDTH, width, rngs=rngs)
        self.output = nnx.Linear(width, 1, use_bias=False, rngs=rngs)

    def __call__(self, pooled: Array) -> Array:
        """Takes `[..., POOLED_WIDTH]` to `[...]`."""
        return (self.direct(pooled) + self.output(nnx.gelu(self.hidden(pooled))))[..., 0]
