"""Counts a kernel's work: the costs of its ops, the bytes that it moves, and its launch.

The result is a `Work`. Its `terms` hold the seconds that each sort of work, such as reading memory,
would take at the device's peak rates. A *share* here is a fraction of one array, from 0 to 1,
unless a kernel is known to move more bytes than its arrays hold.
"""

from collections import defaultdict
from collections.abc import Hashable

from tpugraphs.base.errors import InputError
from tpugraphs.compiler import opcodes
from tpugraphs.hardware.matrix_unit import reached_share
from tpugraphs.hardware.roofline import UNITS
from tpugraphs.hardware.slices import Slice
from tpugraphs.hardware.tiles import stored_bytes
from tpugraphs.timing.costs.registry import add_cost
from tpugraphs.timing.costs.work import MICROSECOND, Work
from tpugraphs.xla.attributes import attributes_of
from tpugraphs.xla.kernels import FREE, Kernel
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import HOST_SPACE, Shape

_FLOAT16_BYTES = 2

# Each access is an array that a kernel reads or writes, with the share of its bytes that is moved.
_Accesses = list[tuple[Op, float]]


class WorkCache:
    """Counts the work of each distinct kernel once, since a model's layers repeat the same few."""

    def __init__(self, cluster: Slice) -> None:
        self.cluster = cluster
        self._works: dict[Hashable, Work] = {}

    def __call__(self, kernel: Kernel) -> Work:
        """Returns the kernel's work. Kernels that do the same work get the same object."""
        signature = _signature(kernel)
        if signature not in self._works:
            try:
                self._works[signature] = count_work(kernel, self.cluster)
            except (IndexError, ValueError, OverflowError) as error:
                raise InputError(
                    f"the HLO is damaged: the attributes of {kernel.op.name[:80]!r} do not suit "
                    "its shapes. Export it again."
                ) from error
        return self._works[signature]


def _signature(kernel: Kernel) -> Hashable:
    """Returns a key that is equal for kernels that do the same work, whatever their names."""
    numbers = {op: number for number, op in enumerate((*kernel.reads, *kernel.body))}
    proto = kernel.op.proto
    fusion_config = None
    # The config is cut off at the compiler's estimate of the cost.
    if kernel.op.opcode == "fusion":
        fusion_config, _, _ = proto.backend_config.partition(b'"cost_estimate"')
    return (
        *(op.shapes for op in kernel.reads),
        *[_op_signature(op, numbers) for op in kernel.body],
        *map(numbers.get, kernel.outputs),
        proto.fusion_kind,
        fusion_config,
        _is_on_one_core(kernel),
        kernel.shares_latency,
        kernel.stated,
    )


def _op_signature(op: Op, numbers: dict[Op, int]) -> Hashable:
    """Returns an op's part of its kernel's key, in which operands go by their `numbers`."""
    attributes = None if op.opcode in opcodes.PLAIN else attributes_of(op)
    body_names = None
    if op.opcode == "fusion":  # The serial numbers at the ends of the names are left out.
        body_names = tuple(body.name.rstrip(".0123456789") for body in op.called)
    return (
        op.opcode,
        op.shapes,
        *map(numbers.get, op.operands),
        attributes,
        body_names,
        *(inner.opcode for body in op.called for inner in body.ops),
    )


def count_work(kernel: Kernel, cluster: Slice) -> Work:
    """Returns what one run of the kernel does."""
    work = Work(kernel, cluster, _needed_shares(kernel))
    for op in kernel.body:
        if op.opcode not in FREE and op.opcode not in ("send-done", "recv-done"):
            add_cost(op, work)
    if kernel.body and not any(map(opcodes.is_idle, kernel.outputs)):
        reads, writes = _reads_and_writes(work)
        _add_accesses("read", reads, work)
        _add_accesses("write", writes, work)
    _add_launch(work)
    if _is_on_one_core(kernel):  # The device's peak rates are those of all its cores together.
        for term in (*UNITS["matrix"], *UNITS["vector"]):
            work.terms[term] *= cluster.device.cores
    if kernel.stated is not None:  # The user has said what the kernel costs.
        work.unknown = None
    return work


def _is_on_one_core(kernel: Kernel) -> bool:
    """Says whether a TPU's compiler has given the kernel to just one core of a megacore chip.

    Such a chip has two cores that act as one device, and that usually divide each kernel.
    """
    return "in_megacore_fusion" in kernel.op.name


def _needed_shares(kernel: Kernel) -> dict[Op, float]:
    """Returns the share of each op's result that the kernel's outputs depend on.

    A fusion computes and reads only what its outputs need, as when it ends in a slice. So the
    shares are propagated backwards from the outputs.
    """
    needed = defaultdict(float, dict.fromkeys(kernel.outputs, 1.0))
    in_place = [
        op for op in map(opcodes.behind_bitcasts, kernel.outputs) if op.opcode in opcodes.UPDATES
    ]
    for op in reversed(kernel.body):
        result_share = needed[op]
        for index, operand in enumerate(op.operands):
            if index == 0 and op in in_place:
                # An update in place does not read the buffer that it updates. The exception is a
                # scatter, which reads the rows that it writes.
                share = opcodes.written_share(op) if op.opcode == "scatter" else 0
            else:
                share = _operand_share(op, index, result_share, kernel)
            needed[operand] = min(1, needed[operand] + share)
    return needed


def _operand_share(op: Op, index: int, result_share: float, kernel: Kernel) -> float:
    """Returns the share of the operand at `index` that this share of the op's result needs."""
    if index == 0 and op.opcode in ("slice", "dynamic-slice", "gather", "broadcast"):
        return result_share * opcodes.sliced_share(op)
    if index == 1 and op.opcode == "ragged-dot":
        return result_share * reached_share(op)
    if index == 0 and op.opcode == "ragged-all-to-all":
        return min(1, op.bytes / max(1, op.operands[0].bytes))
    if index == 1 and op.opcode == "ragged-all-to-all":
        return 0  # This operand is the buffer that the op updates in place.
    if op.opcode == "all-gather" and not kernel.op.opcode.startswith("all-gather"):
        return 0  # Inside a fusion, an all-gather's operand is not counted as read from memory.
    return result_share


def _reads_and_writes(work: Work) -> tuple[_Accesses, _Accesses]:
    """Returns the arrays that a kernel reads and those that it writes, each with its share."""
    kernel = work.kernel
    reads = [(op, work.needed[op]) for op in kernel.reads]
    writes = [(op, opcodes.written_share(op)) for op in kernel.outputs]

    if work.pallas_bytes:
        read_bytes, written_bytes = work.pallas_bytes
        return _with_total_bytes(reads, read_bytes), _with_total_bytes(writes, written_bytes)

    # The kernel says how many bytes it moves. That may be only a part of its operands, as when it
    # reads some of a key-value cache.
    if work.stated_bytes:
        counted_bytes = sum(op.bytes * share for op, share in reads + writes)
        scale = work.stated_bytes / max(1, counted_bytes)
        if kernel.op.opcode == "fusion":
            scale = min(1, scale)
        return _scaled(reads, scale), _scaled(writes, scale)

    reused = opcodes.reused_operands(kernel.op)
    if reused:
        # The kernel writes its results over these operands, and nothing tells how much of them it
        # updates. So only the other arrays are counted.
        reads = [(op, share) for op, share in reads if op not in reused]
        reused_share = sum(op.bytes for op in reused) / max(1, kernel.op.bytes)
        writes = [(op, max(0, 1 - reused_share)) for op, _ in writes]
    return reads, writes


def _with_total_bytes(accesses: _Accesses, total_bytes: float) -> _Accesses:
    """Returns the same arrays, all with the one share at which they add up to `total_bytes`."""
    share = total_bytes / max(1, sum(op.bytes for op, _ in accesses))
    return [(op, share) for op, _ in accesses]


def _scaled(accesses: _Accesses, scale: float) -> _Accesses:
    return [(op, share * scale) for op, share in accesses]


def _add_accesses(term: str, accesses: _Accesses, work: Work) -> None:
    for op, share in accesses:
        for shape in op.shapes:
            _add_array(term, shape, share, work)


def _add_array(term: str, shape: Shape, share: float, work: Work) -> None:
    """Adds the time to move a share of one array.

    For an array in the device's main memory, the time is added to `term`, which is "read" or
    "write". For one in the host's memory or in on-chip memory, it goes to "host" or "on_chip".
    """
    device = work.device
    padded_bytes = stored_bytes(shape, device) * share
    work.bytes += shape.bytes * share
    work.padded_bytes += padded_bytes

    only_copies = work.kernel.is_async or work.kernel.op.opcode == "copy"
    if shape.dtype == "f16" and work.assumed.emulates_float16 and not only_copies:
        work.add_vector("half", padded_bytes / _FLOAT16_BYTES)  # Each element is converted once.

    if shape.space == HOST_SPACE:
        work.terms["host"] += padded_bytes / device.host_bandwidth
    elif shape.space:
        work.terms["on_chip"] += padded_bytes / device.memory_bandwidth
    else:
        work.terms[term] += padded_bytes / device.memory_bandwidth


def _add_launch(work: Work) -> None:
    """Adds the time to launch the kernel, which is less for scalars and asynchronous transfers."""
    kernel = work.kernel
    if kernel.shares_latency:
        return
    is_scalar = all(shape.elements <= 1 for op in kernel.outputs for shape in op.shapes)
    is_light = kernel.is_async or (is_scalar and work.bytes < work.assumed.light_kernel_bytes)
    launches = work.assumed.light_launch_share if is_light else 1
    work.terms["launch"] += MICROSECOND * launches
