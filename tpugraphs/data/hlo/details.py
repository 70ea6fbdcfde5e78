"""What an op's attributes say of its cost: loop counts, groups of devices and stated work."""

import json
import re
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tpugraphs.data.hlo import messages
from tpugraphs.data.hlo.program import Body, Op

_TRIP_COUNT = re.compile(rb'"known_trip_count"\s*:\s*\{(?:\s*"n"\s*:\s*"?(\d{1,18}))?')
_COST = re.compile(rb'"cost_estimate"\s*:\s*(\{[^{}]*\})')
_PASSES_ON = ("copy", "convert", "bitcast", "reshape", "opt-barrier")
_MOST_DEVICES = 1 << 20


class Group(NamedTuple):
    """The devices that take part in one collective: `size` of them, `stride` apart."""

    size: int
    stride: int


class StatedCost(NamedTuple):
    """What a Pallas kernel's author, or a profile, says that a kernel does."""

    flops: float
    transcendentals: float
    bytes_accessed: float


def attributes_of(op: Op) -> bytes:
    """Equal for ops that do the same to their operands."""
    proto = type(op.proto)()
    proto.CopyFrom(op.proto)
    for name in ("name", "id", "operand_ids", "called_computation_ids", "metadata", "sharding"):
        proto.ClearField(name)
    return proto.SerializeToString()


def group_of(op: Op) -> Group | None:
    """None stands for all devices."""
    proto = op.proto
    if proto.pairs:
        distances = [abs(pair.target - pair.source) for pair in proto.pairs]
        return Group(2, max(1, int(np.median(distances))))
    if groups := proto.groups or proto.group_list.groups:
        members = np.array(groups[0].members)
    elif (iota := proto.iota_groups if proto.iota_groups.size else proto.group_list.iota).size:
        members = _iota(iota.shape, iota.order)[: iota.size]
    elif proto.mesh_groups.axes:
        members = _mesh_group(proto.mesh_groups)
    else:
        return None
    gaps = np.diff(np.sort(members))
    return Group(max(1, len(members)), max(1, int(gaps.min())) if len(gaps) else 1)


def stated_cost(op: Op) -> StatedCost | None:
    if found := _COST.search(op.proto.backend_config):
        with suppress(ValueError, TypeError):
            stated = json.loads(found[1])
            cost = StatedCost(*(float(stated.get(name, 0)) for name in StatedCost._fields))
            if any(cost) and all(0 <= value < 1e30 for value in cost):
                return cost
    return None


def backend_setting(op: Op, *path: str) -> Any:
    """A value inside the op's JSON settings, or None."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        value = json.loads(op.proto.backend_config)
        for key in path:
            value = value[key]
        return value
    return None


def trip_count(loop: Op) -> int | None:
    """As the compiler noted it, or as a counter with constant bounds gives it, as in a `scan`."""
    if found := _TRIP_COUNT.search(loop.proto.backend_config):
        return int(found[1] or 0)
    if len(loop.called) != 2 or not loop.operands:
        return None
    body, condition = loop.called
    test = condition.root
    if test.opcode != "compare" or test.proto.direction not in (b"LT", b"LE"):
        return None
    counter, limit = map(_origin, test.operands)
    if (index := _carried_index(counter)) is None:
        return None
    first, last = _initial(loop, index), _invariant(limit, loop)
    step = _step(loop, body, index)
    if first is None or last is None or not step or step < 0:
        return None
    return max(0, -((first - last - (test.proto.direction == b"LE")) // step))


def integer(op: Op) -> int | None:
    """The value of a constant whole number."""
    op = _origin(op)
    if op.opcode != "constant" or op.shape.elements != 1:
        return None
    literal = messages.parse("Literal", op.proto.literal)
    values = [*literal.s32s, *literal.s64s, *literal.u32s, *literal.u64s] if literal else []
    return values[0] if values else None


def _origin(op: Op) -> Op:
    while op.opcode in _PASSES_ON and len(op.operands) == 1:
        op = op.operands[0]
    return op


def _carried_index(op: Op) -> int | None:
    is_carried = op.opcode == "get-tuple-element" and op.operands[0].opcode == "parameter"
    return op.proto.tuple_index if is_carried else None


def _element(values: Op, index: int) -> Op | None:
    is_there = values.opcode == "tuple" and index < len(values.operands)
    return _origin(values.operands[index]) if is_there else None


def _initial(loop: Op, index: int) -> int | None:
    value = _element(_origin(loop.operands[0]), index)
    return integer(value) if value else None


def _invariant(op: Op, loop: Op) -> int | None:
    """A constant, or one that the loop carries unchanged."""
    if (index := _carried_index(op)) is None:
        return integer(op)
    following = _element(loop.called[0].root, index)
    return _initial(loop, index) if following and _carried_index(following) == index else None


def _step(loop: Op, body: Body, index: int) -> int | None:
    following = _element(body.root, index)
    if following is None or following.opcode != "add":
        return None
    terms = [_origin(term) for term in following.operands]
    others = [term for term in terms if _carried_index(term) != index]
    return _invariant(others[0], loop) if len(others) == 1 else None


def _iota(shape: Any, order: Any) -> np.ndarray:
    if not 0 < prod(shape) <= _MOST_DEVICES or min(shape, default=1) < 1:
        return np.zeros(1, int)
    is_order = sorted(order) == list(range(len(shape)))
    devices = np.arange(prod(shape)).reshape(tuple(shape))
    return (devices.transpose(tuple(order)) if is_order else devices).ravel()


def _mesh_group(groups: Any) -> np.ndarray:
    mesh = groups.mesh
    sizes = [axis.size for axis in mesh.axes]
    devices = np.array(mesh.devices or _iota(mesh.iota.shape or sizes, mesh.iota.order))
    places = np.zeros(1, int)
    for axis in groups.axes:
        if len(devices) != prod(sizes) or not 0 <= axis.index < len(sizes):
            return places
        size = min(axis.part.size or sizes[axis.index], len(devices) // len(places))
        within = sizes[axis.index] // max(1, size * axis.part.before) if axis.part.size else 1
        places = np.add.outer(places, np.arange(size) * within * prod(sizes[axis.index + 1 :]))
        places = places.ravel()
    return devices[places % len(devices)]
