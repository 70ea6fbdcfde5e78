"""Padding plans to a few shapes, since every new shape costs a compilation.

Padding never reaches a real state: a padding state has no share and belongs to a node beyond the
last, and a padding message has no weight and goes to a state beyond the last. Sums drop both.
"""

from typing import NamedTuple

import numpy as np

from tpugraphs.data.arrays import AnyArray
from tpugraphs.inputs.features import NodeFeatures, OptionFeatures
from tpugraphs.inputs.plan import Layer, Messages, Plan

_FEWEST_STATES = 1024
_COARSE_STATES = (1024, 2048, 4096, 8192)


class Sizes(NamedTuple):
    nodes: int
    states: tuple[int, ...]
    messages: tuple[int, ...]


def bucket(count: int) -> int:
    """The least number of the form 2^k or 3 * 2^k that holds `count`.

    >>> [bucket(count) for count in (8, 9, 12, 13)]
    [8, 12, 12, 16]
    """
    power = _power_of_two(count)
    return power * 3 // 4 if 0 < count <= power * 3 // 4 else power


def sizes_of(plan: Plan) -> Sizes:
    return Sizes(
        len(plan.nodes.opcodes),
        tuple(len(layer.nodes) for layer in plan.layers),
        tuple(len(sent.senders) for sent in plan.messages),
    )


def bucket_sizes(needed: Sizes) -> Sizes:
    """Sizes that hold these. Small ones follow the largest, so that few combinations occur."""
    return _coarse_sizes(needed) or _fine_sizes(needed)


def _coarse_sizes(needed: Sizes) -> Sizes | None:
    """A small plan, such as a segment's, takes far longer to compile than to run with padding."""
    for last in _COARSE_STATES:
        states = (*[max(last // 2, _FEWEST_STATES)] * len(needed.messages), last)
        messages = tuple(4 * size for size in states[1:])
        if np.less_equal(needed.states + needed.messages, states + messages).all():
            return Sizes(_power_of_two(max(needed.nodes, _FEWEST_STATES // 2)), states, messages)
    return None


def _fine_sizes(needed: Sizes) -> Sizes:
    largest = bucket(max(needed.states[-1], _FEWEST_STATES))
    states = [bucket(max(count, largest // 4, _FEWEST_STATES)) for count in needed.states]
    # A state of a pruned graph hears 2 to 2.6 messages, so one ratio serves nearly all plans.
    usual = [size * 11 // 4 for size in states[1:]]
    messages = [
        size * _power_of_two(-(-count // size))
        for size, count in zip(usual, needed.messages, strict=True)
    ]
    nodes = _power_of_two(max(needed.nodes, states[0] // 3))
    return Sizes(nodes, tuple(states), tuple(messages))


def pad_plan(plan: Plan, sizes: Sizes) -> Plan:
    return Plan(
        NodeFeatures(*(pad_rows(array, sizes.nodes) for array in plan.nodes)),
        OptionFeatures(*(pad_rows(array, sizes.states[0]) for array in plan.options)),
        tuple(
            Layer(pad_rows(layer.nodes, size, sizes.nodes), pad_rows(layer.shares, size))
            for layer, size in zip(plan.layers, sizes.states, strict=True)
        ),
        tuple(
            Messages(
                parents=_pad_spread(sent.parents, own, before),
                senders=_pad_spread(sent.senders, size, 2 * before),
                receivers=pad_rows(sent.receivers, size, own),
                weights=pad_rows(sent.weights, size),
            )
            for sent, size, before, own in zip(
                plan.messages, sizes.messages, sizes.states[:-1], sizes.states[1:], strict=True
            )
        ),
    )


def pad_rows(array: AnyArray, size: int, fill: int = 0) -> AnyArray:
    padded = np.full((size, *array.shape[1:]), fill, array.dtype)
    padded[: len(array)] = array
    return padded


def _pad_spread(indices: AnyArray, size: int, limit: int) -> AnyArray:
    """A gather's gradient is a scatter, which a GPU serialises if all padding reads one row."""
    return np.concatenate([indices, np.arange(size - len(indices), dtype=indices.dtype) % limit])


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
