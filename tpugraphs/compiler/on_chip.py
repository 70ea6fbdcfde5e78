"""Decides which arrays stay in a TPU's own memory (VMEM), and so never go to main memory.

This stands for XLA's MemorySpaceAssignment. An array that stays is marked with the memory space 1,
as in the shapes of a real TPU program.
"""

import heapq
from collections import defaultdict

from tpugraphs.compiler.opcodes import ELEMENTWISE
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.tiles import stored_bytes
from tpugraphs.xla.computations import depth_first
from tpugraphs.xla.kernels import Kernel, Schedule
from tpugraphs.xla.program import Op

_ON_CHIP_SPACE = 1
_VIEWS = {"broadcast", "reshape", "transpose", "bitcast", "constant"}
# Only these ops may lie between two chained matmuls.
_BETWEEN_MATMULS = (set(ELEMENTWISE) - {"iota"}) | _VIEWS | {"reduce"}


def keep_on_chip(schedule: Schedule, device: Device) -> None:
    """Marks the arrays that stay on the chip, also within loops and branches."""
    root = schedule.root
    results = set(root.operands) if root.opcode == "tuple" else {root}
    if device.assumptions.fuses_chained_matmuls:
        _keep_between_matmuls(schedule.kernels, results)
    _keep_small_arrays(schedule.kernels, results, device)
    for kernel in schedule.kernels:
        for inner in kernel.called:
            keep_on_chip(inner, device)


def _keep_small_arrays(kernels: list[Kernel], results: set[Op], device: Device) -> None:
    """Keeps each small array that is soon used up, as long as the chip has room for it."""
    assumed = device.assumptions
    largest_bytes = device.on_chip_mib * 2**20 * assumed.on_chip_array_share
    room_bytes = assumed.on_chip_arrays * largest_bytes
    last_use = {op: place for place, kernel in enumerate(kernels) for op in kernel.reads}
    kept: list[tuple[int, float]] = []  # This heap has the last use and the bytes of each array.
    kept_bytes = 0.0
    for place, kernel in enumerate(kernels):
        while kept and kept[0][0] < place:
            _, size = heapq.heappop(kept)
            kept_bytes -= size
        for op in kernel.outputs:
            if op not in last_use or not _may_move(op, results) or op.shape.space:
                continue
            size = stored_bytes(op.shape, device)
            has_room = size <= largest_bytes and kept_bytes + size <= room_bytes
            if has_room and last_use[op] - place < assumed.longest_stay_on_chip:
                _move_to_chip(op)
                kept_bytes += size
                heapq.heappush(kept, (last_use[op], size))


def _keep_between_matmuls(kernels: list[Kernel], results: set[Op]) -> None:
    """Keeps `a @ b` on the chip in `f(a @ b) @ c`, however large it is, if `f` reads nothing else.

    The compiler fuses the two matmuls, and works through them in blocks of rows. Attention without
    a mask or a bias is the best known case.
    """
    readers = defaultdict(list)
    for kernel in kernels:
        for op in kernel.reads:
            readers[op].append(kernel)
    for kernel in kernels:
        if kernel.hero.opcode != "dot":
            continue
        for op in kernel.outputs:
            later_outputs = (output for reader in readers[op] for output in reader.outputs)
            is_used_up = all(output.bytes < op.bytes for output in later_outputs)
            if is_used_up and _may_move(op, results) and _is_matmul_chain([kernel, *readers[op]]):
                _move_to_chip(op)


def _is_matmul_chain(kernels: list[Kernel]) -> bool:
    """Says whether they have two matmuls, and only scalars join the first's way to the second."""
    ops = dict.fromkeys(op for kernel in kernels for op in kernel.body)
    matmuls = [op for op in ops if op.opcode == "dot"]
    if len(matmuls) != 2:
        return False
    first, second = matmuls
    sources = []
    for operand in second.operands:
        upstream = depth_first([operand], _operands_between_matmuls)
        if first in upstream:
            sources += [op for op in upstream if not _operands_between_matmuls(op)]
    return bool(sources) and all(op is first or op.shape.elements <= 1 for op in sources)


def _operands_between_matmuls(op: Op) -> list[Op]:
    return op.operands if op.opcode in _BETWEEN_MATMULS and op.shape.elements > 1 else []


def _may_move(op: Op, results: set[Op]) -> bool:
    return op not in results and len(op.shapes) == 1


def _move_to_chip(op: Op) -> None:
    op.shapes = (op.shape._replace(space=_ON_CHIP_SPACE),)
