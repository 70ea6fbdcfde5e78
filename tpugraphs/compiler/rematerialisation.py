"""Runs kernels a second time where that lets a program fit, as XLA's HloRematerialization does.

An array that waits through the peak of memory for a later kernel can be freed, and made again just
before that kernel. That saves memory if the inputs from which it is made are smaller, or are held
anyway. The arrays that free the most bytes for the least work are chosen first.

The search is greedy, and looks only at the program's top level. It never makes an array again from
others that have to be made again too, so it saves at most about half of the activations.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tpugraphs.compiler.memory import Buffer, Buffers, Usage, usage_of
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.matrix_unit import matmul_of
from tpugraphs.hardware.roofline import at_peak
from tpugraphs.xla.kernels import COLLECTIVES, MATMULS, Kernel, Schedule

# A kernel with one of these ops is not run twice. It would send data, change an array in place, or
# draw other random numbers.
_UNREPEATABLE = {*COLLECTIVES, "custom-call", "copy", "dynamic-update-slice", "scatter", "rng"}


class _Repeat(NamedTuple):
    """A kernel that could run again just before the kernel at `position`.

    Attributes:
        freed: its results that then need not be held through the peak.
        saved_bytes: their size, less that of the inputs which must be held in their place.
    """

    kernel: Kernel
    position: int
    freed: list[Buffer]
    saved_bytes: float


def rematerialised(
    schedule: Schedule, usage: Usage, room_bytes: float, device: Device
) -> tuple[Schedule, Usage]:
    """Returns a schedule whose peak is within `room_bytes`, or else the one that was given."""
    buffers = Buffers(device)
    lean_schedule = schedule
    lean_usage = usage_of(schedule, usage.arguments, usage.donated, buffers)
    if not schedule.kernels or lean_usage.peak <= room_bytes:
        return schedule, usage  # No repeat could help, or the excess is in arrays on the chip.
    # Once one peak is lowered, another may be the highest.
    for _ in range(device.assumptions.rematerialisation_rounds):
        chosen = _chosen(lean_schedule, lean_usage, lean_usage.peak - room_bytes, buffers, device)
        if not chosen:
            break
        lean_schedule = _with_repeats(lean_schedule, chosen)
        lean_usage = usage_of(lean_schedule, usage.arguments, usage.donated, buffers)
        if lean_usage.peak <= room_bytes:
            return lean_schedule, lean_usage
    return schedule, usage


def _chosen(
    schedule: Schedule, usage: Usage, excess_bytes: float, buffers: Buffers, device: Device
) -> list[_Repeat]:
    """Returns repeats that free so many bytes at the peak, or none if that cannot be done."""

    def seconds_per_byte(repeat: _Repeat) -> float:
        kernel = repeat.kernel
        flops = sum(matmul_of(op).flops for op in kernel.body if op.opcode in MATMULS)
        moved_bytes = sum(op.bytes for op in (*kernel.reads, *kernel.outputs))
        return max(at_peak(device, flops, moved_bytes)) / repeat.saved_bytes

    chosen = []
    freed: set[Buffer] = set()
    needed: set[Buffer] = set()
    for repeat in sorted(_possible_repeats(schedule, usage, buffers), key=seconds_per_byte):
        inputs = buffers.read_by(repeat.kernel)
        if freed.isdisjoint([*inputs, *repeat.freed]) and needed.isdisjoint(repeat.freed):
            chosen.append(repeat)
            freed.update(repeat.freed)
            needed.update(inputs)
            excess_bytes -= repeat.saved_bytes
            if excess_bytes <= 0:
                return chosen
    return []


def _possible_repeats(schedule: Schedule, usage: Usage, buffers: Buffers) -> Iterator[_Repeat]:
    """Yields each kernel whose results only wait through the peak, and could be made later."""
    kernels = schedule.kernels
    peak = max(range(len(kernels)), key=lambda position: _level_within(kernels[position], usage))
    later_reads: dict[Buffer, list[int]] = defaultdict(list)
    for position in range(peak, len(kernels)):
        for buffer in buffers.read_by(kernels[position]):
            later_reads[buffer].append(position)
    alive = set(usage.alive)
    results = set(buffers(schedule.root))

    for kernel in kernels[:peak]:
        if not kernel.body or any(op.opcode in _UNREPEATABLE for op in kernel.body):
            continue
        made = buffers.made_by(kernel)
        waiting = [buffer for buffer in made if later_reads[buffer]]
        freed = [buffer for buffer in waiting if buffer in alive]
        if not freed or not results.isdisjoint(made):
            continue
        position = min(later_reads[buffer][0] for buffer in waiting)
        held_bytes = sum(buffer.size for buffer in buffers.read_by(kernel) - alive)
        saved_bytes = sum(buffer.size for buffer in freed) - held_bytes
        if saved_bytes > 0 and position > peak:
            yield _Repeat(kernel, position, freed, saved_bytes)


def _level_within(kernel: Kernel, usage: Usage) -> float:
    """Returns the most bytes in use during a kernel, or during any loop or branch that it runs."""
    inner = (usage.levels[other] for body in kernel.called for other in body.walk())
    return max([usage.levels[kernel], *inner])


def _with_repeats(schedule: Schedule, repeats: list[_Repeat]) -> Schedule:
    by_position = defaultdict(list)
    for repeat in repeats:
        by_position[repeat.position].append(replace(repeat.kernel, is_repeat=True))
    kernels = []
    for position, kernel in enumerate(schedule.kernels):
        kernels += [*by_position[position], kernel]
    return Schedule(kernels, schedule.root)
