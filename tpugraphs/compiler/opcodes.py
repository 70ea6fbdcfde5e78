"""What each kind of op does to its elements, as far as its cost goes."""

from math import prod

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.tiles import LANES, minor_axes
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import HOST_SPACE

# The elementwise opcodes, by the entry of the assumptions that holds their cost.
_COSTS = {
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
ELEMENTWISE = {opcode: entry for entry, names in _COSTS.items() for opcode in names.split()}
UPDATES = {"dynamic-update-slice", "scatter"}
MOVES = {"broadcast", "reshape", "transpose", "copy", "slice", "dynamic-slice", "pad", "reverse"}
MOVES |= {"concatenate", "dynamic-update-slice", "dynamic-reshape"}
# Their shapes say all that bears on their cost.
PLAIN = {*ELEMENTWISE, "constant", "bitcast", "tuple", "reshape", "copy", "dynamic-slice"}


# Custom calls that only tell the compiler something.
MARKERS = {b"Sharding", b"SPMDFullToShardShape", b"SPMDShardToFullShape", b"LayoutConstraint"}
MARKERS |= {b"AssumeGatherIndicesInBound"}
HOST_COMPUTE = b"HostExecute"
_IDLE = {*MARKERS, b"AllocateBuffer", b"ConcatBitcast", HOST_COMPUTE}
_IDLE |= {b"annotate_device_placement", b"MoveToHost", b"MoveToDevice"}
_IDLE |= {b"AsyncCollectiveStart", b"AsyncCollectiveDone"}


def opcode_cost(opcode: str, assumed: Assumptions) -> tuple[float, float]:
    """Returns its vector and transcendental operations for each element, if it is elementwise."""
    return getattr(assumed, ELEMENTWISE[opcode]) if opcode in ELEMENTWISE else (0, 0)


def elementwise_cost(op: Op, device: Device) -> tuple[float, float]:
    assumed = device.assumptions
    simple, transcendental = opcode_cost(op.opcode, assumed)
    dtype = op.shape.dtype
    if op.opcode == "divide" and dtype[0] in "su":
        return opcode_cost("remainder", assumed)
    if op.opcode == "map":
        costs = [opcode_cost(each.opcode, assumed) for body in op.called for each in body.ops]
        simple, transcendental = sum(cost[0] for cost in costs), sum(cost[1] for cost in costs)
    width: float = 4 if dtype[0] == "c" else 2 if op.shape.bits > 32 else 1
    if dtype == "f64" and device.platform == "gpu":  # Some cards have hardly any units for it.
        width = max(width, device.flops_in("f32") / device.flops_in("f64"))
    return simple * width, transcendental * width


def combiner_steps(op: Op) -> int:
    """How many ops the computation has that it applies to each pair of elements."""
    return max(1, len(op.called[0].ops) - 2) if op.called else 1


def is_callback(op: Op) -> bool:
    return op.opcode == "custom-call" and b"callback" in op.proto.custom_call_target


def is_host_transfer(op: Op) -> bool:
    if op.opcode != "copy" or not op.operands:
        return False
    return (op.shape.space == HOST_SPACE) != (op.operands[0].shape.space == HOST_SPACE)


def moves_nothing(op: Op) -> bool:
    if op.opcode == "fusion":  # Its parts are timed apart.
        return any(body.name.startswith("megacore_fusion") for body in op.called)
    return op.opcode == "custom-call" and op.proto.custom_call_target in _IDLE


def ring_steps(fusion: Op, assumed: Assumptions) -> float:
    """How many steps of a collective this fusion waits for, if it is one that starts or ends it."""
    if fusion.name.startswith("async-collective-start"):
        return assumed.first_ring_step
    return assumed.last_ring_step if fusion.name.startswith("async-collective-done") else 0


def reused_operands(op: Op) -> list[Op]:
    """Those that a custom call writes its results over."""
    places = (each.operand for each in op.proto.reused if op.opcode == "custom-call")
    return [op.operands[place] for place in places if 0 <= place < len(op.operands)]


def origin(op: Op) -> Op:
    while op.opcode == "bitcast" and op.operands:
        op = op.operands[0]
    return op


def updates_in_place(op: Op) -> bool:
    inner = op.called[0].root if op.opcode == "fusion" and op.called else op
    return origin(inner).opcode in UPDATES


def written_share(op: Op) -> float:
    """An update in place writes only what is new."""
    op = origin(op)
    if op.opcode == "ragged-all-to-all":
        return min(1, op.operands[0].bytes / max(1, op.bytes))
    if op.opcode not in UPDATES:
        return 1
    update = op.operands[1 if op.opcode == "dynamic-update-slice" else -1]
    return min(1, update.shape.elements / max(1, op.shape.elements))


def sliced_share(op: Op) -> float:
    """Of its operand. Memory is read in whole lines, so a stride along them saves nothing."""
    source = op.operands[0].shape
    share = op.shape.elements / max(1, source.elements)
    if op.opcode == "slice" and source.dims and len(op.proto.slices) == len(source.dims):
        stride = op.proto.slices[minor_axes(source)[0]].stride
        return min(1, share * min(max(1, stride), LANES))
    return share


def moves_lanes(op: Op) -> bool:
    """Whether elements that were neighbours in memory must be parted."""
    source, result = op.operands[0].shape, op.shape
    if op.opcode not in ("transpose", "copy", "reshape", "reverse") or not source.dims:
        return False
    if not result.dims or source.elements != result.elements:
        return False
    if op.opcode == "reshape":
        lengths = source.lengths[0], result.lengths[0]
        return lengths[0] != lengths[1] and any(length % LANES for length in lengths)
    before, after = minor_axes(source)[0], minor_axes(result)[0]
    if op.opcode == "reverse":
        return before in op.proto.dimensions
    order = op.proto.dimensions if op.opcode == "transpose" else range(len(source.dims))
    return order[after] != before and prod(source.dims) > source.dims[before]
