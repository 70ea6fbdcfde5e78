"""The back end without a device's compiler: XLA's open partitioner, and then passes of our own.

Each pass names the XLA passes that it stands for. They run in this order:

1. `simplify.py` drops and merges needless ops, and has `collectives.py` make reduce-scatters.
2. `offloading.py` finds the arrays in the host's memory, and adds their transfers.
3. `copies.py` adds the copies that layouts and undonated arguments need.
4. `fusion.py` makes kernels. A matmul takes in cheap inputs, its elementwise tail and its first
   reductions. On a GPU, `normalisations.py` then joins the kernels of each softmax.
5. `scheduling.py` orders the kernels, with those first that free memory.
6. `memory.py` follows each buffer's live range. If memory is short, sharded weights are gathered
   anew for each use, and steps 4 to 6 run again.
7. `on_chip.py` keeps small arrays on the chip.
8. `overlap.py` decides which transfers run beside other work, and which are sent together.
9. `rematerialisation.py` runs some kernels twice, if only that makes the program fit.
"""

import tempfile
import time
from concurrent.futures import wait
from contextlib import closing
from pathlib import Path

from tpugraphs.base.children import Child, ChildError
from tpugraphs.base.errors import warn
from tpugraphs.compiler.backend import COMPILER_SECONDS, Route, Source, blaming_xla
from tpugraphs.compiler.collectives import regathered
from tpugraphs.compiler.copies import with_copies
from tpugraphs.compiler.fusion import fuse
from tpugraphs.compiler.memory import Buffers, Usage, usage_of
from tpugraphs.compiler.offloading import offloaded
from tpugraphs.compiler.on_chip import keep_on_chip
from tpugraphs.compiler.overlap import overlap_transfers
from tpugraphs.compiler.rematerialisation import rematerialised
from tpugraphs.compiler.scheduling import scheduled
from tpugraphs.compiler.simplify import simplified
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.slices import Slice
from tpugraphs.xla import messages, protos
from tpugraphs.xla.attributes import MOVES_TO, ON_HOST, placement_of, runs_on_host
from tpugraphs.xla.computations import instructions_of
from tpugraphs.xla.internals import compilers
from tpugraphs.xla.kernels import Schedule
from tpugraphs.xla.program import Body, read_program

# The partitioner drops an op's frontend attributes, but keeps its name. So a prefix of the name
# carries the mark of an op that runs on the host.
_HOST_PREFIX = b"tpugraphs_on_host/"
_POLL_SECONDS = 0.03  # This is short beside the time that partitioning takes.


class PredictedBackend:
    """A `Backend` that predicts the kernels which a device's compiler would make."""

    route: Route = "predicted"

    def compile(self, module: protos.HloModuleProto, devices: int, cluster: Slice) -> Source:
        """Returns one device's share of a module that is sharded over so many devices."""
        if devices == 1:
            return Source(module, None, 1)
        _protect_host_marks(module)
        partitioned = _partitioned(module, devices)
        _restore_host_marks(partitioned)
        return Source(partitioned, None, devices)

    def schedule(self, source: Source, cluster: Slice) -> tuple[Schedule, Usage]:
        """Returns one device's kernels in their order, and the memory that they hold."""
        if source.compiled_for:
            warn(
                f"The program was compiled for a {source.compiled_for.upper()}, whose compiler may "
                f"have widened its types or rewritten it. For {cluster}, give it before it is "
                "compiled."
            )
        _undo_fusions(source.module)
        program = read_program(source.module, inline=True)
        device = cluster.device
        assumed = device.assumptions

        entry = simplified(program.entry, assumed)
        entry = offloaded(entry)
        entry = with_copies(entry, program.donated, assumed)
        schedule, usage = _planned_to_fit(entry, program.donated, device)
        if assumed.keeps_arrays_on_chip:
            keep_on_chip(schedule, device)
        early_bytes = 0.0
        if assumed.overlaps_transfers:
            free_bytes = _room_for(usage, device, 1) - usage.peak
            early_bytes = overlap_transfers(schedule, free_bytes, assumed)
        room_bytes = _room_for(usage, device, assumed.temporary_ratios[1])
        if assumed.rematerialises and usage.peak > room_bytes:
            schedule, usage = rematerialised(schedule, usage, room_bytes - early_bytes, device)
        usage.peak += early_bytes
        usage.peak += assumed.fragmentation * usage.temporary_bytes
        usage.early_bytes = early_bytes * (1 + assumed.fragmentation)
        return schedule, usage


def _room_for(usage: Usage, device: Device, temporary_ratio: float) -> float:
    """Returns the highest peak of our passes that fits, if temporaries are so many times larger."""
    fixed_bytes = usage.fixed_bytes
    growth = (1 + device.assumptions.fragmentation) * temporary_ratio
    return fixed_bytes + (device.memory_bytes - fixed_bytes) / growth


def _planned_to_fit(entry: Body, donated: frozenset[int], device: Device) -> tuple[Schedule, Usage]:
    """Keeps gathered weights from the forward pass for the backward, unless memory is short."""
    schedule, usage = _planned(entry, donated, device)
    assumed = device.assumptions
    room_bytes = _room_for(usage, device, assumed.temporary_ratios[1])
    if assumed.regathers_weights and usage.peak > room_bytes:
        lean_entry = regathered(entry)
        if lean_entry:
            lean_schedule, lean_usage = _planned(lean_entry, donated, device)
            if lean_usage.peak < usage.peak:
                return lean_schedule, lean_usage
    return schedule, usage


def _planned(entry: Body, donated: frozenset[int], device: Device) -> tuple[Schedule, Usage]:
    """Fuses and orders the entry's ops, and finds the memory that they hold."""
    schedule = scheduled(fuse(entry, device.assumptions), device)
    return schedule, usage_of(schedule, entry.parameters, donated, Buffers(device))


def _protect_host_marks(module: protos.HloModuleProto) -> None:
    """Puts the marks of host offloading into forms that survive the partitioner."""
    for instruction in instructions_of(module):
        placement = placement_of(instruction)
        if placement:  # JAX's own mark cannot be partitioned, so it takes the form it has on a TPU.
            instruction.custom_call_target = MOVES_TO[placement]
            instruction.has_side_effect = False
        elif runs_on_host(instruction):
            instruction.metadata.op_name = _HOST_PREFIX + instruction.metadata.op_name


def _restore_host_marks(module: protos.HloModuleProto) -> None:
    for instruction in instructions_of(module):
        if _HOST_PREFIX in instruction.metadata.op_name:
            instruction.frontend_attributes = ON_HOST


def _partitioned(module: protos.HloModuleProto, devices: int) -> protos.HloModuleProto:
    """Returns the module after XLA's SpmdPartitioner, which the CPU's compiler runs in a child.

    The rest of that compilation is slow, and matters only to a CPU. So the child is ended as soon
    as it has dumped the partitioned module.
    """
    with (
        tempfile.TemporaryDirectory(prefix="tpugraphs-") as folder,
        closing(Child()) as child,
        blaming_xla("partition"),
    ):
        job = child.submit(compilers.dump_partitioned, module.SerializeToString(), devices, folder)
        deadline = time.monotonic() + COMPILER_SECONDS
        while time.monotonic() < deadline:
            has_ended = bool(wait([job], _POLL_SECONDS).done)
            partitioned = _dumped_module(Path(folder))
            if partitioned is not None:
                return partitioned
            if has_ended:
                raise job.exception() or ChildError("it wrote no partitioned module")
        raise TimeoutError


def _dumped_module(folder: Path) -> protos.HloModuleProto | None:
    """Returns the partitioned module in the folder, or None until its file is whole."""
    for path in folder.glob(compilers.PARTITIONED):
        dump = messages.parse(protos.HloProto, path.read_bytes())
        if dump and dump.module.computations:
            return dump.module
    return None


def _undo_fusions(module: protos.HloModuleProto) -> None:
    """Turns another compiler's fusions and asynchronous ops into calls, as XLA's Defuser does.

    The calls are then inlined, so that our own passes decide what fuses and what overlaps.
    """
    for instruction in instructions_of(module):
        if instruction.opcode == b"fusion":
            instruction.opcode = b"call"
        elif instruction.opcode in (b"async-start", b"async-update", b"async-done"):
            _make_synchronous(instruction)


def _make_synchronous(instruction: protos.Instruction) -> None:
    """Makes an asynchronous op's start do all its work, and its later parts hand the result on."""
    # Until the op is done, its shape is the tuple (operands, result, state).
    if instruction.opcode != b"async-done" and len(instruction.shape.tuple_shapes) > 1:
        instruction.shape.ParseFromString(instruction.shape.tuple_shapes[1])
    if instruction.opcode == b"async-start":
        instruction.opcode = b"call"
    else:
        instruction.opcode = b"opt-barrier"
        instruction.ClearField("called_computation_ids")
