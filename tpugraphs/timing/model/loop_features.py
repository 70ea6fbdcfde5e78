"""Describes the loops that XLA's CPU emitter makes of a kernel, and what hinders vectorising them.

A CPU's network takes these features besides those of `features.py`. Their order and values are part
of the stored format. That is why the threshold that defines some of them is a constant here, and
not an entry of `tpugraphs/assumptions`: `features.FEATURE_VERSION` pins it.
"""

from math import log1p

import numpy as np

from tpugraphs.timing.costs.work import Work
from tpugraphs.timing.model.features import is_minor_axis_among
from tpugraphs.xla.program import Op

WIDTH = 13  # `loop_features` returns this many.

_LARGE_OP_SHARE = 0.25  # An op is large if it has this share of the elements of the largest one.
# In a loop, these ops test for each element where it comes from.
_BRANCHING_OPCODES = ("pad", "concatenate", "reverse", "dynamic-update-slice", "gather")


def loop_features(work: Work) -> np.ndarray:
    """Returns the `[WIDTH]` features of a kernel's loops."""
    body = work.kernel.body
    hero = work.kernel.hero
    hero_input = hero.operands[0] if hero.operands else hero
    most_elements = max(op.shape.elements for op in body)
    large_ops = [op for op in body if op.shape.elements >= _LARGE_OP_SHARE * most_elements]
    reductions = [op for op in body if op.opcode == "reduce"]
    return np.array(
        [
            log1p(_inner_loop_length(hero)),
            log1p(_inner_loop_length(hero_input)),
            log1p(min(_inner_loop_length(op) for op in large_ops)),
            log1p(len(large_ops)),
            log1p(max((_reduced_length(op) for op in reductions), default=0)),
            any(_reduces_minor_axis(op) for op in reductions),
            max((len(op.shapes) for op in reductions), default=0),  # An argmax has two results.
            log1p(sum(op.opcode in _BRANCHING_OPCODES for op in large_ops)),
            log1p(sum(op.opcode == "transpose" for op in large_ops)),
            log1p(work.padded_flops / max(1, work.flops)),
            log1p(work.flops / max(1, work.bytes)),
            log1p(work.bytes / 2**20),
            any(op.shape.dtype == "bf16" for op in body),
        ],
        np.float32,
    )


def _inner_loop_length(op: Op) -> int:
    """Returns the size of the most minor axis of an op's result, leaving out axes of size 1."""
    return op.shape.lengths[0]


def _reduced_length(reduction: Op) -> float:
    """Returns how many elements of its operand go into each element of a reduction's result."""
    return reduction.operands[0].shape.elements / max(1, reduction.shape.elements)


def _reduces_minor_axis(reduction: Op) -> bool:
    return is_minor_axis_among(reduction.operands[0].shape, reduction.proto.dimensions)
