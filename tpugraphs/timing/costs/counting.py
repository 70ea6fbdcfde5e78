"""Counting a kernel's work: the costs of its ops, and the bytes that it moves."""

from collections import defaultdict

from tpugraphs.base.errors import InputError
from tpugraphs.compiler import opcodes
from tpugraphs.hardware.matrix_unit import reached_share
from tpugraphs.hardware.roofline import UNITS
from tpugraphs.hardware.slices import Slice
from tpugraphs.hardware.tiles import stored_bytes
from tpugraphs.timing.costs.registry import add_cost
from tpugraphs.timing.costs.work import MICROSECOND, Work
from tpugraphs.xla.attributes import attributes_of
from tpugraphs.xla.kernels import COLLECTIVES, FREE, Kernel
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import HOST_SPACE, Shape


class WorkCache:
    """Works out each distinct kernel once: a model's layers repeat the same few."""

    def __init__(self, cluster: Slice) -> None:
        self.cluster = cluster
        self._works: dict[object, Work] = {}

    def __call__(self, kernel: Kernel) -> Work:
        if (key := _signature(kernel)) not in self._works:
            try:
                self._works[key] = count_work(kernel, self.cluster)
            except (IndexError, ValueError, OverflowError) as error:
                raise InputError(
                    f"the HLO is damaged: the attributes of {kernel.op.name[:80]!r} do not suit "
                    "its shapes. Export it again."
                ) from error
        return self._works[key]


def _signature(kernel: Kernel) -> object:
    numbers = {op: number for number, op in enumerate((*kernel.reads, *kernel.body))}
    ops = [
        (
            op.opcode,
            op.shapes,
            *map(numbers.get, op.operands),
            op.opcode in opcodes.PLAIN or attributes_of(op),
            op.opcode == "fusion" and tuple(body.name.rstrip(".0123456789") for body in op.called),
            *(inner.opcode for body in op.called for inner in body.ops),
        )
        for op in kernel.body
    ]
    outer = kernel.op.proto
    return (
        *(op.shapes for op in kernel.reads),
        *ops,
        *map(numbers.get, kernel.outputs),
        outer.fusion_kind,
        kernel.op.opcode == "fusion" and outer.backend_config.partition(b'"cost_estimate"')[0],
        _is_on_one_core(kernel),
        kernel.stated,
    )


def _is_on_one_core(kernel: Kernel) -> bool:
    return "in_megacore_fusion" in kernel.op.name


def _needed(kernel: Kernel) -> dict[Op, float]:
    """A fusion computes and reads only what its outputs need, as when it ends in a slice."""
    needed = defaultdict(float, dict.fromkeys(kernel.outputs, 1.0))
    in_place = [op for op in map(opcodes.origin, kernel.outputs) if op.opcode in opcodes.UPDATES]
    for op in reversed(kernel.body):
        share = needed[op]
        for place, operand in enumerate(op.operands):
            part = share
            if place == 0 and op in in_place:
                part = opcodes.written_share(op) if op.opcode == "scatter" else 0
            elif place == 0 and op.opcode in ("slice", "dynamic-slice", "gather", "broadcast"):
                part = share * opcodes.sliced_share(op)
            elif place == 1 and op.opcode == "ragged-dot":
                part = share * reached_share(op)
            elif op.opcode == "ragged-all-to-all" and place < 2:  # It updates the second in place.
                part = min(1, op.bytes / max(1, operand.bytes)) if place == 0 else 0
            elif op.opcode in COLLECTIVES and not kernel.op.opcode.startswith(op.opcode):
                part = 0 if op.opcode == "all-gather" else share
            needed[operand] = min(1, needed[operand] + part)
    return needed


def count_work(kernel: Kernel, cluster: Slice) -> Work:
    """Returns what one run of the kernel does."""
    work = Work(kernel, cluster, _needed(kernel))
    for op in kernel.body:
        if op.opcode not in FREE and op.opcode not in ("send-done", "recv-done"):
            add_cost(op, work)
    if kernel.body and not any(map(opcodes.moves_nothing, kernel.outputs)):
        for term, ops in zip(("read", "write"), _moved(work), strict=True):
            for op, share in ops:
                for shape in op.shapes:
                    _add_bytes(term, shape, share, work)
    is_scalar = all(shape.elements <= 1 for op in kernel.outputs for shape in op.shapes)
    is_light = kernel.is_async or (is_scalar and work.bytes < work.assumed.light_kernel_bytes)
    work.terms["launch"] += MICROSECOND * (work.assumed.light_launch_share if is_light else 1)
    if _is_on_one_core(kernel):
        for term in (*UNITS["matrix"], *UNITS["vector"]):
            work.terms[term] *= cluster.device.cores
    if kernel.stated is not None:
        work.unknown = None
    return work


def _moved(work: Work) -> list[list[tuple[Op, float]]]:
    """What it reads and what it writes, each with the share of it."""
    kernel, scale = work.kernel, 1.0
    reads = [(op, work.needed[op]) for op in kernel.reads]
    writes = [(op, opcodes.written_share(op)) for op in kernel.outputs]
    if work.derived_bytes:
        sides = zip((reads, writes), work.derived_bytes, strict=True)
        return [
            [(op, size / max(1, sum(x.bytes for x, _ in ops))) for op, _ in ops]
            for ops, size in sides
        ]
    if work.stated_bytes:  # A kernel may touch only a part of its operands, as of a cache.
        scale = work.stated_bytes / max(1, sum(op.bytes * share for op, share in reads + writes))
        scale = min(1, scale) if kernel.op.opcode == "fusion" else scale
    elif reused := opcodes.reused_operands(kernel.op):
        # Nothing tells how much of these it updates, so the others are all that is sure.
        reads = [(op, share) for op, share in reads if op not in reused]
        kept = max(0, 1 - sum(op.bytes for op in reused) / max(1, kernel.op.bytes))
        writes = [(op, kept) for op, _ in writes]
    return [[(op, share * scale) for op, share in ops] for ops in (reads, writes)]


def _add_bytes(term: str, shape: Shape, share: float, work: Work) -> None:
    device, size = work.device, stored_bytes(shape, work.device) * share
    work.bytes += shape.bytes * share
    work.padded_bytes += size
    only_copies = work.kernel.is_async or work.kernel.op.opcode == "copy"
    if shape.dtype == "f16" and work.assumed.emulates_float16 and not only_copies:
        work.add_vector("half", size / 2)
    if shape.space == HOST_SPACE:
        work.terms["host"] += size / device.host_bandwidth
    else:
        work.terms["on_chip" if shape.space else term] += size / device.memory_bandwidth
