"""Compiles with the XLA that JAX uses on this machine, and reads a compiled module's schedule."""

from contextlib import closing

from tpugraphs.base.children import Child
from tpugraphs.base.errors import InputError
from tpugraphs.compiler.backend import COMPILER_SECONDS, Route, Source, blaming_xla
from tpugraphs.compiler.memory import Buffers, Usage, usage_of
from tpugraphs.hardware.slices import Slice
from tpugraphs.xla import messages, protos
from tpugraphs.xla.internals import compilers
from tpugraphs.xla.kernels import Schedule, compiled_schedule
from tpugraphs.xla.program import read_program


class NativeBackend:
    """The back end for a CPU, and for a GPU that this machine has."""

    route: Route = "compiled"

    def compile(self, module: protos.HloModuleProto, devices: int, cluster: Slice) -> Source:
        """Compiles the module in a child process, so that a crash of XLA does not end this one."""
        platform = cluster.device.platform
        serialised = module.SerializeToString()
        with closing(Child()) as child, blaming_xla("compile"):
            compiled = child.call(
                compilers.compiled, serialised, platform, devices, seconds=COMPILER_SECONDS
            )
        return Source(messages.parse_trusted(protos.HloModuleProto, compiled), platform, devices)


def read_schedule(source: Source, cluster: Slice) -> tuple[Schedule, Usage]:
    """Returns a compiled module's kernels in the compiler's order, and the memory that they use."""
    if source.compiled_for != cluster.device.platform:
        raise InputError(
            f"was compiled for a {str(source.compiled_for).upper()}, and not for "
            f"{cluster.device.name}. Name that device with --device (in Python, device=)."
        )
    program = read_program(source.module)
    schedule = compiled_schedule(program.entry)
    usage = usage_of(schedule, program.entry.parameters, program.donated, Buffers(cluster.device))
    if source.peak_bytes is not None:
        usage.peak = source.peak_bytes
    return schedule, usage
