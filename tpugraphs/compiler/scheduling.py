"""The order in which a TPU's compiler would run kernels, and what it would keep on the chip."""

import heapq
from collections import Counter, defaultdict

from tpugraphs.compiler.memory import Buffer, Buffers
from tpugraphs.compiler.opcodes import ELEMENTWISE
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.tiles import stored_bytes
from tpugraphs.xla.computations import depth_first
from tpugraphs.xla.kernels import FREE, Kernel, Schedule
from tpugraphs.xla.program import Op

_VIEWS = {"broadcast", "reshape", "transpose", "bitcast", "constant"}
_BETWEEN_MATMULS = ({*ELEMENTWISE} - {"iota"}) | _VIEWS | {"reduce"}
_Needs = dict[Kernel, set[Kernel]]


def scheduled(schedule: Schedule, device: Device) -> Schedule:
    for kernel in schedule.kernels:
        kernel.called = [scheduled(inner, device) for inner in kernel.called]
    needs = dependencies(schedule.kernels)
    return Schedule(_freeing_first(schedule, needs, Buffers(device)), schedule.root)


def keep_on_chip(schedule: Schedule, device: Device) -> None:
    """Small arrays that pass straight from kernel to kernel never go to main memory."""
    assumed = device.assumptions
    limit = device.on_chip_mib * 2**20 * assumed.on_chip_array_share
    last_use = {op: place for place, kernel in enumerate(schedule.kernels) for op in kernel.reads}
    results = {schedule.root, *schedule.root.operands}
    if assumed.fuses_chained_matmuls:
        _keep_between_matmuls(schedule, results)
    held: list[tuple[int, float]] = []
    level = 0.0
    for place, kernel in enumerate(schedule.kernels):
        while held and held[0][0] < place:
            level -= heapq.heappop(held)[1]
        for inner in kernel.called:
            keep_on_chip(inner, device)
        for op in kernel.outputs:
            size = stored_bytes(op.shape, device)
            is_passed_on = op in last_use and op not in results and len(op.shapes) == 1
            is_small = size <= limit and level + size <= 2 * limit
            if (
                is_passed_on
                and is_small
                and not op.shape.space
                and last_use[op] - place < assumed.longest_stay_on_chip
            ):
                op.shapes = (op.shape._replace(space=1),)
                level += size
                heapq.heappush(held, (last_use[op], size))


def _keep_between_matmuls(schedule: Schedule, results: set[Op]) -> None:
    """Keeps `a @ b` on the chip in `f(a @ b) @ c`, if `f` reads no other array."""
    readers = defaultdict(list)
    for kernel in schedule.kernels:
        for op in kernel.reads:
            readers[op].append(kernel)
    for kernel in schedule.kernels:
        for op in kernel.outputs if kernel.hero.opcode == "dot" else ():
            is_used_up = all(out.bytes < op.bytes for user in readers[op] for out in user.outputs)
            is_passed_on = is_used_up and op not in results and len(op.shapes) == 1
            if is_passed_on and _is_matmul_chain([kernel, *readers[op]]):
                op.shapes = (op.shape._replace(space=1),)


def _is_matmul_chain(kernels: list[Kernel]) -> bool:
    """Says whether the second matmul has an operand that comes from the first and scalars alone."""
    ops = [op for kernel in kernels for op in kernel.body]
    dots = [op for op in dict.fromkeys(ops) if op.opcode == "dot"]
    if len(dots) != 2:
        return False
    first, second = dots

    def operands(op: Op) -> list[Op]:
        return op.operands if op.opcode in _BETWEEN_MATMULS and op.shape.elements > 1 else []

    sides = (depth_first([operand], operands) for operand in second.operands)
    sources = [op for side in sides if first in side for op in side if not operands(op)]
    return bool(sources) and all(op is first or op.shape.elements <= 1 for op in sources)


def dependencies(kernels: list[Kernel]) -> _Needs:
    makers: dict[Op, set[Kernel]] = {op: {kernel} for kernel in kernels for op in kernel.writes}
    views = (op for kernel in kernels for op in kernel.reads if op not in makers)
    for op in depth_first(views, lambda op: op.operands if op.opcode in FREE else ()):
        if op not in makers:
            found = [makers[operand] for operand in op.operands if op.opcode in FREE]
            makers[op] = found[0] if len(found) == 1 else set().union(*found)
    return {kernel: set().union(*(makers[op] for op in kernel.reads)) for kernel in kernels}


def _freeing_first(schedule: Schedule, needs: _Needs, buffers: Buffers) -> list[Kernel]:
    """The program's own order, but a kernel that frees more than it takes runs when it can."""
    kernels = schedule.kernels
    made = {kernel: buffers.made_by(kernel) for kernel in kernels}
    freeable = {buffer for each in made.values() for buffer in each} - {*buffers(schedule.root)}
    reads = {kernel: buffers.read_by(kernel) & freeable for kernel in kernels}
    readers: dict[Buffer, dict[Kernel, None]] = defaultdict(dict)
    followers = defaultdict(list)
    for kernel in kernels:
        for buffer in reads[kernel]:
            readers[buffer][kernel] = None
        for needed in needs[kernel]:
            followers[needed].append(kernel)
    waiting = Counter({kernel: len(needs[kernel]) for kernel in kernels})

    def frees_memory(kernel: Kernel) -> bool:
        freed = sum(buffer.size for buffer in reads[kernel] if len(readers[buffer]) == 1)
        return freed >= sum(buffer.size for buffer in made[kernel])

    order: dict[Kernel, None] = {}
    places = {kernel: place for place, kernel in enumerate(kernels)}
    for first in kernels:
        stack = [first]
        while stack:
            if (kernel := stack.pop()) in order:
                continue
            order[kernel] = None
            candidates = [*followers[kernel]]
            for follower in candidates:
                waiting[follower] -= 1
            for buffer in reads[kernel]:
                del readers[buffer][kernel]
                if len(readers[buffer]) == 1:
                    candidates += readers[buffer]
            ready = (each for each in candidates if not waiting[each] and frees_memory(each))
            stack += sorted(ready, key=places.__getitem__, reverse=True)
    return list(order)
