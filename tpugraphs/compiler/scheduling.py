"""Puts kernels in the order in which a compiler would run them.

This stands for XLA's HloMemoryScheduler. Like its list scheduler, it prefers a kernel that frees
memory. Otherwise it keeps the program's own order.
"""

from collections import defaultdict

from tpugraphs.compiler.memory import Buffer, Buffers
from tpugraphs.hardware.devices import Device
from tpugraphs.xla.computations import depth_first
from tpugraphs.xla.kernels import FREE, Kernel, Schedule
from tpugraphs.xla.program import Op


def scheduled(schedule: Schedule, device: Device) -> Schedule:
    """Returns the same kernels in their order. Those in loops and branches are ordered in place."""
    for kernel in schedule.kernels:
        kernel.called = [scheduled(inner, device) for inner in kernel.called]
    order = _ListScheduler(schedule, Buffers(device)).order()
    return Schedule(order, schedule.root)


def dependencies(kernels: list[Kernel]) -> dict[Kernel, set[Kernel]]:
    """Returns, for each kernel, the kernels whose results it reads, also through tuples."""
    producers: dict[Op, set[Kernel]] = {op: {kernel} for kernel in kernels for op in kernel.writes}
    views = (op for kernel in kernels for op in kernel.reads if op not in producers)
    for op in depth_first(views, _viewed_operands):
        if op in producers:
            continue
        of_operands = [producers[operand] for operand in _viewed_operands(op)]
        # Sharing an only operand's set saves copying it for each element of a large tuple.
        producers[op] = of_operands[0] if len(of_operands) == 1 else set().union(*of_operands)
    return {kernel: set().union(*(producers[op] for op in kernel.reads)) for kernel in kernels}


def _viewed_operands(op: Op) -> list[Op]:
    return op.operands if op.opcode in FREE else []


class _ListScheduler:
    """Keeps the program's order, but runs a kernel as early as it can if that frees memory."""

    def __init__(self, schedule: Schedule, buffers: Buffers) -> None:
        kernels = schedule.kernels
        self._kernels = kernels
        self._places = {kernel: place for place, kernel in enumerate(kernels)}
        self._made = {kernel: buffers.made_by(kernel) for kernel in kernels}
        temporaries = {buffer for made in self._made.values() for buffer in made}
        temporaries -= set(buffers(schedule.root))
        self._reads = {kernel: buffers.read_by(kernel) & temporaries for kernel in kernels}

        needs = dependencies(kernels)
        self._unmet_needs = {kernel: len(needs[kernel]) for kernel in kernels}
        self._followers: dict[Kernel, list[Kernel]] = defaultdict(list)
        # The inner dictionaries serve as sets that keep their order.
        self._readers_left: dict[Buffer, dict[Kernel, None]] = defaultdict(dict)
        for kernel in kernels:
            for buffer in self._reads[kernel]:
                self._readers_left[buffer][kernel] = None
            for needed in needs[kernel]:
                self._followers[needed].append(kernel)

    def order(self) -> list[Kernel]:
        """Returns the kernels in the order in which they run."""
        order: dict[Kernel, None] = {}
        for next_in_program in self._kernels:
            stack = [next_in_program]
            while stack:
                kernel = stack.pop()
                if kernel in order:
                    continue
                order[kernel] = None
                urgent = [other for other in self._run(kernel) if self._is_urgent(other)]
                stack += sorted(urgent, key=self._places.__getitem__, reverse=True)
        return list(order)

    def _run(self, kernel: Kernel) -> list[Kernel]:
        """Notes that the kernel has run, and returns those that may have become urgent by it."""
        affected = list(self._followers[kernel])
        for follower in affected:
            self._unmet_needs[follower] -= 1
        for buffer in self._reads[kernel]:
            readers = self._readers_left[buffer]
            del readers[kernel]
            if len(readers) == 1:
                affected += readers
        return affected

    def _is_urgent(self, kernel: Kernel) -> bool:
        """Says whether the kernel can run, and would free at least as much memory as it takes."""
        if self._unmet_needs[kernel]:
            return False
        last_read = (x for x in self._reads[kernel] if len(self._readers_left[x]) == 1)
        freed_bytes = sum(buffer.size for buffer in last_read)
        return freed_bytes >= sum(buffer.size for buffer in self._made[kernel])
