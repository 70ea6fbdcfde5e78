"""Defines a back end, which compiles a program for one platform, and the module that it returns.

A back end is chosen once, by `sources.compiler_for`. Later steps never ask which one ran, since
the `Source` says all that they need: its module either holds a real compiler's kernels, or does
not. A module that was read from a cache, a dump or a `jax.stages.Compiled` says so in the same way.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, Protocol

from tpugraphs.base.children import ChildError
from tpugraphs.base.errors import InputError
from tpugraphs.hardware.slices import Slice
from tpugraphs.xla import protos

# A program's kernels are either those of a real compiler, or those that our passes predict.
Route = Literal["compiled", "predicted"]
COMPILER_SECONDS = 1800  # A compiler that takes longer is taken to hang.


class Source(NamedTuple):
    """The module that one device runs, with what is known of how it was made.

    Attributes:
        module: one device's share of the program.
        compiled_for: the platform whose kernels the module holds, or None if it is not compiled.
        devices: how many devices the program is split over, or None if the module does not say.
        peak_bytes: the peak memory by the compiler's own account, if it gave one.
        mesh: the size of each axis of the program's mesh, if it has one.
        axis_names: the name of each of those axes.
    """

    module: protos.HloModuleProto
    compiled_for: str | None
    devices: int | None = None
    peak_bytes: int | None = None
    mesh: tuple[int, ...] = ()
    axis_names: tuple[str, ...] = ()

    def on_mesh(self, axes: dict[str, int]) -> "Source":
        """Returns the same module on a mesh whose axes have these names and sizes."""
        return self._replace(mesh=tuple(axes.values()), axis_names=tuple(axes))

    def route_on(self, cluster: Slice) -> Route:
        """Returns whether the module's kernels count for this slice, or must be predicted."""
        if not self.compiled_for:
            return "predicted"
        # For a TPU, our passes undo the fusions of another platform's compiler and start afresh.
        if cluster.device.platform == "tpu" and self.compiled_for != "tpu":
            return "predicted"
        return "compiled"


class Backend(Protocol):
    """A way to bring a whole program to the module that one device runs.

    Attributes:
        route: whether the back end sets out to give a real compiler's kernels.
    """

    route: Route

    def compile(self, module: protos.HloModuleProto, devices: int, cluster: Slice) -> Source:
        """Returns one device's share of a whole program that is sharded over `devices` devices.

        This is the slow step, and `compare` caches its result.
        """


@contextmanager
def blaming_xla(step: str, seconds: int = COMPILER_SECONDS) -> Iterator[None]:
    """Turns a failure or a timeout of XLA in a child process into an `InputError`.

    Args:
        step: a verb for what XLA was asked to do, such as "compile".
        seconds: the time limit that the child was given.
    """
    try:
        yield
    except ChildError as error:
        raise InputError(f"XLA could not {step} it ({error}).") from error
    except TimeoutError as error:
        raise InputError(f"XLA did not finish with it in {seconds} s.") from error
