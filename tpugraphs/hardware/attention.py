"""Describes a call of cuDNN's fused attention by the sizes that decide its work."""

from typing import NamedTuple

from tpugraphs.assumptions.table import default_assumptions
from tpugraphs.xla.attributes import backend_setting
from tpugraphs.xla.program import Op

# These are facts of the algorithm, so every time model has the same ones.
_FORWARD_MATMULS = default_assumptions("gpu").forward_attention_matmuls
_BACKWARD_MATMULS = default_assumptions("gpu").backward_attention_matmuls


class Attention(NamedTuple):
    """The sizes of one call of fused attention.

    If there are fewer queries than keys, the queries are taken to be the last tokens.

    Attributes:
        batch: The number of sequences.
        queries: The number of queries in each sequence.
        keys: The number of keys in each sequence.
        heads: The number of query heads.
        kv_heads: The number of key and value heads.
        depth: The mean of a query's width and a value's width, for one head.
        is_causal: Whether a query attends only to its own token and to earlier ones.
        window: The length of the sliding window, or 0 if there is none.
        is_backward: Whether the call computes the gradients.
    """

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    depth: float
    is_causal: bool
    window: int
    is_backward: bool = False

    @property
    def keys_per_query(self) -> float:
        """The number of keys that a query attends to, on average."""
        most_keys = min(self.window or self.keys, self.keys)
        if not self.is_causal:
            return most_keys
        # Each query sees one key more than the query before it, until the window is full. So the
        # keys that the early queries miss add up to a triangular number.
        keys_of_first_query = max(1, self.keys - self.queries + 1)
        missed_by_first_query = max(0, most_keys - keys_of_first_query)
        missed_by_all = missed_by_first_query * (missed_by_first_query + 1) / 2
        return most_keys - missed_by_all / self.queries

    @property
    def read_share(self) -> float:
        """The share of the keys and values that lie in the window of at least one query."""
        window = self.window or self.keys
        return min(1, (window + self.queries - 1) / self.keys)

    @property
    def scores(self) -> float:
        """The number of attention scores that the mask leaves to compute."""
        return self.batch * self.heads * self.queries * self.keys_per_query

    @property
    def flops(self) -> float:
        """The FLOPs of the call's matmuls."""
        matmuls = _BACKWARD_MATMULS if self.is_backward else _FORWARD_MATMULS
        return 2 * matmuls * self.scores * self.depth


def attention_of(op: Op) -> Attention | None:
    """Returns the sizes of a call of cuDNN's attention, or None if its settings cannot be read."""
    try:
        settings = backend_setting(op, "cudnn_fmha_backend_config")
        batch, heads, queries, keys = map(int, settings["intermediate_tensor_shape"]["dimensions"])
        query, key, value = (operand.shape for operand in op.operands[:3])
        return Attention(
            batch=batch,
            queries=queries,
            keys=keys,
            heads=heads,
            kv_heads=key.elements // (batch * keys * key.dims[-1]),
            depth=(query.dims[-1] + value.dims[-1]) / 2,
            is_causal="CAUSAL" in settings.get("mask_type", ""),
            window=int(settings.get("sliding_window_length", 0)),
            is_backward=b"Backward" in op.proto.custom_call_target,
        )
    except (LookupError, TypeError, ValueError, ZeroDivisionError):
        return None
