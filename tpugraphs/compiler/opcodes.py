"""Classes of opcodes, and what an op does to its elements as far as its cost goes."""

from math import prod

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.tiles import LANES, minor_axes
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import HOST_SPACE

# The elementwise opcodes, by the entry of the assumptions that holds their cost.
_OPCODES_BY_COST = {
    "simple_cost": "add subtract multiply maximum minimum negate abs compare select and or xor not "
    "shift-left shift-right-logical shift-right-arithmetic floor ceil is-finite real imag complex "
    "popcnt count-leading-zeros iota map fma",
    "convert_cost": "convert bitcast-convert",
    "rounding_cost": "clamp sign round-nearest-even round-nearest-afz reduce-precision "
    "stochastic-convert",
    "exponential_cost": "exponential exp2 log log2 tanh",
    "division_cost": "divide rsqrt sqrt",
    "logistic_cost": "logistic exponential-minus-one log-plus-one",
    "polynomial_cost": "erf remainder mulhi",
    "power_cost": "power cbrt sinh cosh",
    "normalising_cost": "batch-norm-inference",
    "trigonometric_cost": "sine cosine tan atan atan2 asin acos asinh acosh atanh",
    "random_cost": "rng rng-bit-generator rng-get-and-update-state",
}
# This maps each elementwise opcode to the name of that entry.
ELEMENTWISE = {
    opcode: entry for entry, opcodes in _OPCODES_BY_COST.items() for opcode in opcodes.split()
}
# These overwrite a part of their first operand.
UPDATES = {"dynamic-update-slice", "scatter"}
# These move elements, and compute nothing.
MOVES = {
    "broadcast",
    "concatenate",
    "copy",
    "dynamic-reshape",
    "dynamic-slice",
    "dynamic-update-slice",
    "pad",
    "reshape",
    "reverse",
    "slice",
    "transpose",
}
# The cost of these depends on their shapes alone, and on no attribute.
PLAIN = {*ELEMENTWISE, "constant", "bitcast", "tuple", "reshape", "copy", "dynamic-slice"}

# Custom calls with these targets only tell the compiler something.
MARKERS = {
    b"AssumeGatherIndicesInBound",
    b"LayoutConstraint",
    b"Sharding",
    b"SPMDFullToShardShape",
    b"SPMDShardToFullShape",
}
# A custom call with this target is work that the host does.
HOST_COMPUTE = b"HostExecute"
# Custom calls with these targets give the device nothing to do.
_IDLE_TARGETS = {
    *MARKERS,
    HOST_COMPUTE,
    b"AllocateBuffer",
    b"annotate_device_placement",
    b"AsyncCollectiveDone",
    b"AsyncCollectiveStart",
    b"ConcatBitcast",
    b"MoveToDevice",
    b"MoveToHost",
}

_WORD_BITS = 32  # This is the width of a lane of the vector unit.
_COMBINER_PARAMETERS = 2  # A combiner takes a pair of elements.


def opcode_cost(opcode: str, assumed: Assumptions) -> tuple[float, float]:
    """Returns the vector and the transcendental operations that an opcode takes for each element.

    Both are 0 if the opcode is not elementwise.
    """
    if opcode not in ELEMENTWISE:
        return 0, 0
    return getattr(assumed, ELEMENTWISE[opcode])


def elementwise_cost(op: Op, device: Device) -> tuple[float, float]:
    """Returns the vector and the transcendental operations for each element, in the op's type."""
    assumed = device.assumptions
    if op.opcode == "divide" and op.shape.dtype.startswith(("s", "u")):  # It divides integers.
        return opcode_cost("remainder", assumed)
    if op.opcode == "map":
        costs = [opcode_cost(inner.opcode, assumed) for body in op.called for inner in body.ops]
        vector = sum(cost[0] for cost in costs)
        transcendental = sum(cost[1] for cost in costs)
    else:
        vector, transcendental = opcode_cost(op.opcode, assumed)
    factor = _element_type_factor(op, device)
    return vector * factor, transcendental * factor


def _element_type_factor(op: Op, device: Device) -> float:
    """Returns how many times as much an elementwise op costs in its type as in a 32-bit one."""
    assumed = device.assumptions
    dtype = op.shape.dtype
    if dtype.startswith("c"):
        return assumed.complex_op_factor
    if dtype == "f64" and assumed.f64_ops_follow_peak_rate:
        slowdown = device.flops_in("f32") / device.flops_in("f64")
        return max(assumed.double_width_op_factor, slowdown)
    return assumed.double_width_op_factor if op.shape.bits > _WORD_BITS else 1


def combiner_steps(op: Op) -> int:
    """Returns how many ops a reduction or the like applies to each pair of elements."""
    if not op.called:
        return 1
    return max(1, len(op.called[0].ops) - _COMBINER_PARAMETERS)


def is_broadcast_constant(op: Op) -> bool:
    """Says whether the op fills an array with a constant."""
    return op.opcode == "broadcast" and op.operands[0].opcode == "constant"


def is_callback(op: Op) -> bool:
    """Says whether the op calls back into Python."""
    return op.opcode == "custom-call" and b"callback" in op.proto.custom_call_target


def is_host_transfer(op: Op) -> bool:
    """Says whether the op copies an array to or from the host's memory."""
    if op.opcode != "copy" or not op.operands:
        return False
    return (op.shape.space == HOST_SPACE) != (op.operands[0].shape.space == HOST_SPACE)


def is_idle(op: Op) -> bool:
    """Says whether a custom call or a fusion itself gives the device no work."""
    if op.opcode == "fusion":  # The parts of a megacore fusion are timed apart.
        return any(body.name.startswith("megacore_fusion") for body in op.called)
    return op.opcode == "custom-call" and op.proto.custom_call_target in _IDLE_TARGETS


def ring_steps(fusion: Op, assumed: Assumptions) -> float:
    """Returns how many steps of a collective a fusion waits for, if it starts or ends one."""
    if fusion.name.startswith("async-collective-start"):
        return assumed.first_ring_step
    if fusion.name.startswith("async-collective-done"):
        return assumed.last_ring_step
    return 0


def reused_operands(op: Op) -> list[Op]:
    """Returns the operands over which a custom call writes its results."""
    if op.opcode != "custom-call":
        return []
    indices = [alias.operand for alias in op.proto.reused]
    return [op.operands[index] for index in indices if 0 <= index < len(op.operands)]


def behind_bitcasts(op: Op) -> Op:
    """Returns the op that makes this op's array, which lies behind any bitcasts."""
    while op.opcode == "bitcast" and op.operands:
        op = op.operands[0]
    return op


def updates_in_place(op: Op) -> bool:
    """Says whether the op, or the root of a fusion, overwrites a part of an operand."""
    last_op = op.called[0].root if op.opcode == "fusion" and op.called else op
    return behind_bitcasts(last_op).opcode in UPDATES


def written_share(op: Op) -> float:
    """Returns the share of its result that an op writes. An update writes only what is new."""
    op = behind_bitcasts(op)
    if op.opcode == "ragged-all-to-all":
        return min(1, op.operands[0].bytes / max(1, op.bytes))
    if op.opcode not in UPDATES:
        return 1
    update = op.operands[1] if op.opcode == "dynamic-update-slice" else op.operands[-1]
    return min(1, update.shape.elements / max(1, op.shape.elements))


def sliced_share(op: Op) -> float:
    """Returns the share of its operand that a slice reads.

    Memory is read in whole lines, so a stride along them saves nothing.
    """
    source = op.operands[0].shape
    share = op.shape.elements / max(1, source.elements)
    if op.opcode == "slice" and source.dims and len(op.proto.slices) == len(source.dims):
        lane_axis = minor_axes(source)[0]
        stride = max(1, op.proto.slices[lane_axis].stride)
        return min(1, share * min(stride, LANES))
    return share


def moves_lanes(op: Op) -> bool:
    """Says whether the op must part elements that were neighbours in memory."""
    source = op.operands[0].shape
    result = op.shape
    if op.opcode not in ("transpose", "copy", "reshape", "reverse"):
        return False
    if not source.dims or not result.dims or source.elements != result.elements:
        return False
    if op.opcode == "reshape":
        row_lengths = (source.lengths[0], result.lengths[0])
        has_partial_tiles = any(length % LANES for length in row_lengths)
        return row_lengths[0] != row_lengths[1] and has_partial_tiles

    source_lane_axis = minor_axes(source)[0]
    if op.opcode == "reverse":
        return source_lane_axis in op.proto.dimensions
    permutation = op.proto.dimensions if op.opcode == "transpose" else range(len(source.dims))
    new_lane_axis = permutation[minor_axes(result)[0]]  # This is numbered as in the source.
    has_several_rows = prod(source.dims) > source.dims[source_lane_axis]
    return new_lane_axis != source_lane_axis and has_several_rows
