"""The back end without a device's compiler: XLA's open partitioner, and then passes of our own.

In turn, they simplify (merge repeated ops, make reduce-scatters, add the copies that layouts and
undonated arguments need), fuse (a matmul takes in cheap inputs, its elementwise tail and its first
reductions), schedule (first what frees memory), follow each buffer's lifetime, and overlap
transfers. If memory is short, sharded weights are gathered anew for each use.
"""

import tempfile
import time
from concurrent.futures import wait
from contextlib import closing
from pathlib import Path
from typing import Any

from tpugraphs.base.children import Child, ChildError
from tpugraphs.base.errors import warn
from tpugraphs.compiler.backend import COMPILER_SECONDS, Route, Source, blaming_xla
from tpugraphs.compiler.fusion import fused
from tpugraphs.compiler.memory import Buffers, Usage, usage_of
from tpugraphs.compiler.on_chip import keep_on_chip
from tpugraphs.compiler.overlap import overlap_transfers
from tpugraphs.compiler.scheduling import scheduled
from tpugraphs.compiler.simplify import regathered, simplified
from tpugraphs.hardware.slices import Slice
from tpugraphs.xla import messages, protos
from tpugraphs.xla.attributes import MOVES_TO, ON_HOST, placement_of, runs_on_host
from tpugraphs.xla.computations import instructions_of
from tpugraphs.xla.internals import compilers
from tpugraphs.xla.kernels import Schedule
from tpugraphs.xla.program import Body, read_program

# The partitioner drops an op's frontend attributes, but keeps its name.
_HOST_PREFIX = b"tpugraphs_on_host/"


class PredictedBackend:
    route: Route = "predicted"

    def compile(self, module: Any, devices: int, cluster: Slice) -> Source:
        if devices == 1:
            return Source(module, None, 1)
        for op in instructions_of(module):
            if placement := placement_of(op):  # As on a TPU. JAX's own mark cannot be partitioned.
                op.custom_call_target, op.has_side_effect = MOVES_TO[placement], False
            elif runs_on_host(op):
                op.metadata.op_name = _HOST_PREFIX + op.metadata.op_name
        module = _partitioned(module, devices)
        for op in instructions_of(module):
            if _HOST_PREFIX in op.metadata.op_name:
                op.frontend_attributes = ON_HOST
        return Source(module, None, devices)

    def schedule(self, source: Source, cluster: Slice) -> tuple[Schedule, Usage]:
        _undo_fusions(source, cluster)
        program, device = read_program(source.module, inline=True), cluster.device
        assumed = device.assumptions

        def planned(entry: Body) -> tuple[Schedule, Usage]:
            schedule = scheduled(fused(entry, assumed), device)
            return schedule, usage_of(schedule, entry.parameters, program.donated, Buffers(device))

        schedule, usage = planned(entry := simplified(program, assumed))
        # Weights are kept from the forward pass for the backward, unless memory is short.
        if (
            assumed.regathers_weights
            and usage.peak > device.memory_bytes
            and (leaner := regathered(entry))
        ):
            schedule, usage = min((schedule, usage), planned(leaner), key=lambda x: x[1].peak)
        if assumed.keeps_arrays_on_chip:
            keep_on_chip(schedule, device)
        if assumed.overlaps_transfers:
            usage.peak += overlap_transfers(schedule, device.memory_bytes - usage.peak, assumed)
        return schedule, usage


def _partitioned(module: Any, devices: int) -> Any:
    """What follows partitioning is the CPU's own affair, and slow. So the child is ended there."""
    with (
        tempfile.TemporaryDirectory(prefix="tpugraphs-") as folder,
        closing(Child()) as child,
        blaming_xla("partition"),
    ):
        job = child.submit(compilers.dump_partitioned, module.SerializeToString(), devices, folder)
        deadline = time.monotonic() + COMPILER_SECONDS
        while time.monotonic() < deadline:
            has_ended = wait([job], 0.03).done
            for path in Path(folder).glob(compilers.PARTITIONED):
                found = messages.parse(
                    protos.HloProto, path.read_bytes()
                )  # None until it is whole.
                if found and found.module.computations:
                    return found.module
            if has_ended:
                raise job.exception() or ChildError("it wrote no partitioned module")
        raise TimeoutError


def _undo_fusions(source: Source, cluster: Slice) -> None:
    if source.compiled_for:
        warn(
            f"The program was compiled for a {source.compiled_for.upper()}, whose compiler may "
            f"have widened its types or rewritten it. For {cluster}, give it before it is compiled."
        )
    for instruction in instructions_of(source.module):
        if instruction.opcode == b"fusion":
            instruction.opcode = b"call"
        elif instruction.opcode in (b"async-start", b"async-update", b"async-done"):
            _make_synchronous(instruction)


def _make_synchronous(instruction: Any) -> None:
    """We decide what overlaps. Until it is done, its shape is (operands, result, state)."""
    if instruction.opcode != b"async-done" and len(instruction.shape.tuple_shapes) > 1:
        instruction.shape.ParseFromString(instruction.shape.tuple_shapes[1])
    if instruction.opcode == b"async-start":
        instruction.opcode = b"call"
    else:
        instruction.opcode = b"opt-barrier"
        instruction.ClearField("called_computation_ids")
