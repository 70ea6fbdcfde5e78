"""What an op's attributes say of its cost: stated work, where it runs, and with which devices."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tpugraphs.xla import protos
from tpugraphs.xla.program import Op

# The targets of the custom calls that move an array to the host's memory and back.
MOVES_TO = {"host": b"MoveToHost", "device": b"MoveToDevice"}
# Frontend attributes are a serialised map, so these two match its entries byte for byte.
ON_HOST = b"\n\x19\n\x11_xla_compute_type\x12\x04host"
_HOST_PLACEMENT = re.compile(rb"_xla_buffer_placement\x12.(?:un)?pinned_host", re.DOTALL)

_COST_ESTIMATE = re.compile(rb'"cost_estimate"\s*:\s*(\{[^{}]*\})')
_LARGEST_STATED_COST = 1e30  # No kernel does this much, so a larger figure is a mistake.
_MOST_DEVICES = 1 << 20  # A damaged program could otherwise ask for an array of any size.


class StatedCost(NamedTuple):
    """What a Pallas kernel's author, or a profile, says that a kernel does."""

    flops: float
    transcendentals: float
    bytes_accessed: float


def attributes_of(op: Op) -> bytes:
    """Returns a key that is equal for ops that do the same to their operands."""
    proto = type(op.proto)()
    proto.CopyFrom(op.proto)
    for name in ("name", "id", "operand_ids", "called_computation_ids", "metadata", "sharding"):
        proto.ClearField(name)
    return proto.SerializeToString()


def stated_cost(op: Op) -> StatedCost | None:
    """Returns the cost estimate in the op's backend config, or None if it has no usable one."""
    match = _COST_ESTIMATE.search(op.proto.backend_config)
    if not match:
        return None
    try:
        estimate = json.loads(match[1])
        cost = StatedCost(*(float(estimate.get(name, 0)) for name in StatedCost._fields))
    except (ValueError, TypeError):
        return None
    is_plausible = all(0 <= amount < _LARGEST_STATED_COST for amount in cost)
    return cost if any(cost) and is_plausible else None


def backend_setting(op: Op, *path: str) -> Any:
    """Returns the value at this path of keys in the op's JSON backend config, or else None."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        value = json.loads(op.proto.backend_config)
        for key in path:
            value = value[key]
        return value
    return None


def placement_of(instruction: protos.Instruction) -> str | None:
    """Returns "host" or "device" if the instruction sends its operand there, and else None."""
    target = instruction.custom_call_target
    if target == b"annotate_device_placement":
        return "host" if _HOST_PLACEMENT.search(instruction.frontend_attributes) else "device"
    for memory, move_target in MOVES_TO.items():
        if target == move_target:
            return memory
    return None


def is_gpu_instruction(instruction: protos.Instruction) -> bool:
    """Says whether the instruction has a mark that only XLA's GPU compiler leaves."""
    is_library = instruction.custom_call_target.startswith((b"__cublas", b"__cudnn"))
    has_gpu_config = re.search(rb'triton|"operation_queue_id"', instruction.backend_config)
    return is_library or bool(has_gpu_config) or instruction.fusion_kind == b"kInput"


def runs_on_host(instruction: protos.Instruction) -> bool:
    """Says whether the host computes the instruction, in place of the device."""
    return ON_HOST in instruction.frontend_attributes


def group_of(op: Op) -> np.ndarray | None:
    """Returns the sorted devices of a collective's first replica group, or None for all devices.

    The other groups resemble the first, so they are not read.
    """
    proto = op.proto
    listed_groups = proto.groups or proto.group_list.groups
    if listed_groups:
        members = np.array(listed_groups[0].members, int)
    elif proto.iota_groups.size:
        members = _first_iota_group(proto.iota_groups)
    elif proto.group_list.iota.size:
        members = _first_iota_group(proto.group_list.iota)
    elif proto.mesh_groups.axes:
        members = _first_mesh_group(proto.mesh_groups)
    else:
        return None
    return np.unique(members.clip(0, _MOST_DEVICES)) if len(members) else None


def pairs_of(op: Op) -> np.ndarray:
    """Returns the source and the target of each transfer of a collective permute, `[pairs, 2]`."""
    pairs = [(pair.source, pair.target) for pair in op.proto.pairs]
    return np.array(pairs, int).reshape(-1, 2).clip(0, _MOST_DEVICES)


def _first_iota_group(groups: protos.IotaGroups) -> np.ndarray:
    return _iota_devices(groups.shape, groups.order)[: groups.size]


def _iota_devices(shape: Sequence[int], order: Sequence[int]) -> np.ndarray:
    """Returns a range of devices that is reshaped, transposed and flattened again."""
    if not 0 < prod(shape) <= _MOST_DEVICES or min(shape, default=1) < 1:
        return np.zeros(1, int)
    devices = np.arange(prod(shape)).reshape(tuple(shape))
    is_permutation = sorted(order) == list(range(len(shape)))
    if is_permutation:
        devices = devices.transpose(tuple(order))
    return devices.ravel()


def _first_mesh_group(groups: protos.MeshGroups) -> np.ndarray:
    """Returns the devices that lie along the group's axes from the mesh's first device."""
    mesh = groups.mesh
    axis_sizes = [axis.size for axis in mesh.axes]
    devices = np.array(
        mesh.devices or _iota_devices(mesh.iota.shape or axis_sizes, mesh.iota.order)
    )
    positions = np.zeros(1, int)  # These index the flattened mesh.
    for axis in groups.axes:
        is_damaged = len(devices) != prod(axis_sizes) or not 0 <= axis.index < len(axis_sizes)
        if is_damaged:
            return positions
        whole_size = axis_sizes[axis.index]
        size = min(axis.part.size or whole_size, len(devices) // len(positions))
        # A sub-axis steps over the factors of its axis that come after it.
        step = whole_size // max(1, size * axis.part.before) if axis.part.size else 1
        offsets = np.arange(size) * step * prod(axis_sizes[axis.index + 1 :])
        positions = np.add.outer(positions, offsets).ravel()
    return devices[positions % len(devices)]
