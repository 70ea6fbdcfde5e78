"""Padding plans to a few shapes, since every new shape costs a compilation.

Padding never reaches a real state: a padding state has no share and belongs to a node beyond the
last, and a padding message has no weight and goes to a state beyond the last. Sums drop both.
"""

import math
from typing import NamedTuple

import numpy as np

from tpugraphs.data.arrays import AnyArray, expand, starts_of
from tpugraphs.inputs.features import NodeFeatures, OptionFeatures
from tpugraphs.inputs.plan import Layer, Messages, Plan

_FEWEST_STATES = 1024
_FIRST_MESSAGES = 4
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
    power = power_of_two(count)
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
            return Sizes(power_of_two(max(needed.nodes, _FEWEST_STATES // 2)), states, messages)
    return None


def _fine_sizes(needed: Sizes) -> Sizes:
    largest = bucket(max(needed.states[-1], _FEWEST_STATES))
    states = [bucket(max(count, largest // 4, _FEWEST_STATES)) for count in needed.states]
    # A state of a pruned graph hears 2 to 2.6 messages, so one ratio serves nearly all plans.
    usual = [size * 11 // 4 for size in states[1:]]
    messages = [
        size * power_of_two(-(-count // size))
        for size, count in zip(usual, needed.messages, strict=True)
    ]
    nodes = power_of_two(max(needed.nodes, states[0] // 3))
    return Sizes(nodes, tuple(states), tuple(messages))


def pad_plan(plan: Plan, sizes: Sizes) -> Plan:
    ends = sizes.states[:-1], sizes.states[1:]
    messages = map(pad_messages, plan.messages, sizes.messages, *ends)
    return _padded_states(plan, sizes)._replace(messages=tuple(messages))


def pad_to_score(plan: Plan, sizes: Sizes) -> Plan:
    """As `pad_plan`, but with each state's first messages in a table. Few then stay in the lists.

    On a CPU, gathering them is three times as fast as scattering them, though its gradient is not.
    """
    messages = []
    for sent, before, own in zip(plan.messages, sizes.states[:-1], sizes.states[1:], strict=True):
        counts = np.bincount(sent.receivers, minlength=len(sent.parents))
        starts, firsts = starts_of(counts)[:-1], []
        senders, weights = np.append(sent.senders, 0), np.append(sent.weights, np.float32(0))
        for place in range(_FIRST_MESSAGES):
            picked = pad_rows(np.where(counts > place, starts + place, -1), own, -1)
            firsts.append((senders.take(picked).astype(np.int32), weights.take(picked)))
        _, rest = expand(starts + _FIRST_MESSAGES, np.maximum(counts - _FIRST_MESSAGES, 0))
        listed = Messages(sent.parents, senders[rest], sent.receivers[rest], weights[rest])
        usual = own // 8 + 1
        # In steps of four, since hubs are rare and each size is a compilation.
        size = usual * power_of_two(math.isqrt(max(len(rest) - 1, 0) // usual) + 1) ** 2
        messages.append(pad_messages(listed, size, before, own)._replace(firsts=tuple(firsts)))
    return _padded_states(plan, sizes)._replace(messages=tuple(messages))


def pad_messages(sent: Messages, size: int, senders: int, receivers: int) -> Messages:
    """To `size` messages, between layers that are padded to these numbers of states."""
    return Messages(
        parents=_pad_spread(sent.parents, receivers, senders),
        senders=_pad_spread(sent.senders, size, 2 * senders),
        receivers=pad_rows(sent.receivers.astype(np.int32, copy=False), size, receivers),
        weights=pad_rows(sent.weights, size),
    )


def pad_rows(array: AnyArray, size: int, fill: int = 0) -> AnyArray:
    padded = np.full((size, *array.shape[1:]), fill, array.dtype)
    padded[: len(array)] = array
    return padded


def _padded_states(plan: Plan, sizes: Sizes) -> Plan:
    return Plan(
        NodeFeatures(*(pad_rows(array, sizes.nodes) for array in plan.nodes)),
        OptionFeatures(*(pad_rows(array, sizes.states[0]) for array in plan.options)),
        tuple(
            Layer(pad_rows(layer.nodes, size, sizes.nodes), pad_rows(layer.shares, size))
            for layer, size in zip(plan.layers, sizes.states, strict=True)
        ),
        plan.messages,
    )


def _pad_spread(indices: AnyArray, size: int, limit: int) -> AnyArray:
    """A gather's gradient is a scatter, which a GPU serialises if all padding reads one row."""
    padding = np.arange(size - len(indices), dtype=np.int32) % limit
    return np.concatenate([indices, padding], dtype=np.int32)


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
