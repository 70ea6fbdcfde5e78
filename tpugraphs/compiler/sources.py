"""Makes the module that is to be timed, from a file or from a function at any of JAX's stages."""

import inspect
from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.stages import Compiled, Lowered, Traced

from tpugraphs.base.errors import InputError, concerning, reading
from tpugraphs.base.files import StrPath
from tpugraphs.compiler.backend import Backend, Source
from tpugraphs.compiler.gpu import GpuBackend, has_gpu_compiler
from tpugraphs.compiler.native import NativeBackend
from tpugraphs.compiler.pallas import describer
from tpugraphs.compiler.predicted import PredictedBackend
from tpugraphs.compiler.preparation import prepare
from tpugraphs.data.finding import existing
from tpugraphs.data.formats import module_in
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.machine import is_present
from tpugraphs.hardware.slices import MOST_DEVICES, Slice
from tpugraphs.programs.function import TracedFunction
from tpugraphs.programs.meshes import require_fit
from tpugraphs.programs.transformer.summary import summary_of
from tpugraphs.xla import messages, protos
from tpugraphs.xla.attributes import is_gpu_instruction
from tpugraphs.xla.computations import instructions_of
from tpugraphs.xla.internals import absent, compilers, stages
from tpugraphs.xla.shapes import HOST_SPACE
from tpugraphs.xla.stablehlo import host_arguments, meshes_in, place_on_host

# A wrapper from Flax or Equinox keeps each of JAX's stages in the attribute of this name.
_STAGE_ATTRIBUTES = {"compiled": Compiled, "lowered": Lowered, "traced": Traced}


def compiler_for(cluster: Slice, devices: int, *, is_served: bool = False) -> Backend:
    """Returns the back end that compiles a module for a slice. No other code chooses one.

    Args:
        cluster: the slice to compile for.
        devices: how many devices the program is sharded over.
        is_served: whether the program is a language model that is served, and not trained. On
            absent GPUs such a model gets our passes. They assume that kernels read each layer's
            weights where they lie, as a server's do. XLA would first copy them out of the stack.
    """
    platform = cluster.device.platform
    if platform == "cpu":
        return NativeBackend()
    if platform == "gpu" and is_present(cluster, devices):
        return NativeBackend()
    if platform == "gpu" and has_gpu_compiler() and not is_served:
        return GpuBackend()
    return PredictedBackend()


def source_of(
    program: object, args: Sequence[Any], cluster: Slice, *, is_served: bool = False
) -> Source:
    """Returns the module that one device of the slice runs.

    Args:
        program: a function, jitted or not; a traced, lowered or compiled program; or the path of
            a file of HLO or StableHLO.
        args: the arguments, if the program is a function.
        cluster: the slice to compile for.
        is_served: as for `compiler_for`. A `Transformer`'s function says so itself.
    """
    program = _unwrapped(program)
    if isinstance(program, str | Path):
        return _from_file(program, cluster)
    if isinstance(program, Compiled):
        return _from_compiled(program)
    if isinstance(program, Lowered):
        return _from_lowered(program, cluster)
    if callable(program) or isinstance(program, Traced):
        summary = summary_of(program)
        is_served |= summary is not None and summary.options["job"] != "train"
        _, lowered = traced_and_lowered(program, args, cluster)
        return _from_lowered(lowered, cluster, is_served=is_served)
    raise InputError(
        f"cannot estimate a {type(program).__name__}. Give a function and its arguments, a "
        "lowered or compiled program, or the path of HLO or StableHLO."
    )


def compiled_platform(module: protos.HloModuleProto) -> str | None:
    """Returns the platform that a module was compiled for, or None if it was not compiled.

    A module does not state its platform, but each compiler leaves marks that no other does.
    """
    is_scheduled = bool(module.schedule.entries)
    for op in instructions_of(module):
        if op.shape.layout.tiles and (is_scheduled or op.opcode == b"fusion"):
            return "tpu"
    if any(map(is_gpu_instruction, instructions_of(module))):
        return "gpu"
    return "cpu" if is_scheduled else None


def traced_and_lowered(
    function: Callable[..., Any] | Traced, args: Sequence[Any], cluster: Slice
) -> tuple[Traced, Lowered]:
    """Traces and lowers a function for the slice's device, whether or not this machine has it."""
    device = cluster.device
    needed_devices = cluster.size if device.platform == "gpu" else 1
    if device.platform == "cpu" or is_present(cluster, needed_devices):
        traced = _traced(function, args)
        return traced, traced.lower()

    with absent.targeting(target_of(device)):
        traced = _traced(function, args)
        return traced, absent.lowered(traced, describer)


def target_of(device: Device) -> absent.Target:
    """Returns what JAX is told of a device that is absent."""
    device_kind = device.kinds[0] if device.kinds else device.name
    return absent.Target(device.platform, device_kind, device.cores, device.compute_capability)


def source_of_lowered_module(
    serialised: bytes, header: str, devices: int, cluster: Slice, *, is_served: bool = False
) -> Source:
    """Returns the module that one device runs, of a whole program that JAX has lowered.

    Args:
        serialised: the program's HLO.
        header: the StableHLO text of its meshes, and of its arguments' attributes.
        devices: how many devices it is sharded over.
        cluster: the slice to compile for.
        is_served: as for `compiler_for`.
    """
    module = messages.parse_trusted(protos.HloModuleProto, serialised)
    source = _from_module(module, devices, host_arguments(header), cluster, is_served=is_served)
    return source.on_mesh(_mesh_among(meshes_in(header), devices))


def _from_compiled(compiled: Compiled) -> Source:
    module = stages.compiled_module(compiled)
    memory = compiled.memory_analysis()
    peak_bytes = None if memory is None else compilers.peak_bytes_in(memory)
    executable: Any = compiled.runtime_executable()
    platform = executable.local_devices()[0].platform
    return Source(module, platform, peak_bytes=peak_bytes)


def _from_lowered(lowered: Lowered, cluster: Slice, *, is_served: bool = False) -> Source:
    devices = stages.partitions_of(lowered)
    header = stages.header_of(lowered)
    with concerning("the program"):
        require_fit(devices, cluster)

    # JAX compiles the program itself if it could run here, as it was lowered.
    is_lowered_for_tpu = "tpu" in stages.platforms_of(lowered)
    if is_present(cluster, devices) and is_lowered_for_tpu == (jax.default_backend() == "tpu"):
        source = _from_compiled(lowered.compile())
        return source._replace(devices=devices).on_mesh(_mesh_among(meshes_in(header), devices))

    serialised = stages.serialised_module(lowered) or b""
    return source_of_lowered_module(serialised, header, devices, cluster, is_served=is_served)


def _from_file(file: StrPath, cluster: Slice) -> Source:
    path = existing(file)
    with reading(path):
        module = module_in(path)
        platform = compiled_platform(module)
        if platform:
            return Source(module, platform)

        devices, mesh = _devices_and_mesh(module)
        require_fit(devices, cluster)
        arguments_on_host = [
            number
            for number, shape in enumerate(module.signature.parameters)
            if shape.layout.memory_space == HOST_SPACE
        ]
        if devices == 1 and cluster.device.platform == "tpu":
            # The module may be one device's share of a larger program, so the count stays open.
            return _from_module(module, 1, arguments_on_host, cluster)._replace(devices=None)
        _fill_empty_constants(module)
        return _from_module(module, devices, arguments_on_host, cluster).on_mesh(mesh)


def _from_module(
    module: protos.HloModuleProto,
    devices: int,
    arguments_on_host: list[int],
    cluster: Slice,
    *,
    is_served: bool = False,
) -> Source:
    """Prepares a whole program's module in place, and has a back end compile it."""
    if b"xla.sdy.meshes" in module.frontend_attributes:
        # If any op kept a sharding in the older form, XLA would take GSPMD in place of Shardy.
        for op in instructions_of(module):
            op.ClearField("sharding")
    if cluster.device.platform != "cpu":
        prepare(module, cluster.device, devices)
    backend = compiler_for(cluster, devices, is_served=is_served)
    source = backend.compile(module, devices, cluster)
    if not source.compiled_for:
        place_on_host(source.module, arguments_on_host)
    return source


def _fill_empty_constants(module: protos.HloModuleProto) -> None:
    """Turns each constant array that has no values into an iota, so that XLA accepts the module.

    The reader of HLO text leaves out the values of arrays.
    """
    for op in instructions_of(module):
        if op.opcode == b"constant" and not op.literal and op.shape.dimensions:
            op.opcode = b"iota"
            op.dimensions.append(0)


def _devices_and_mesh(module: protos.HloModuleProto) -> tuple[int, dict[str, int]]:
    """Returns how many devices a module's shardings speak of, and the sizes of their mesh's axes.

    A module that has been partitioned already is for one device, and has no mesh.
    """
    if _is_partitioned(module):
        return 1, {}
    device_counts = [1]
    attributes = [module.frontend_attributes]
    for op in instructions_of(module):
        if op.sharding:
            sharding = messages.parse(protos.Sharding, op.sharding)
            if sharding is not None:
                device_counts.append(prod(sharding.tiles))
        if b"mesh<" in op.frontend_attributes:
            attributes.append(op.frontend_attributes)
    meshes = meshes_in(messages.text(b"".join(attributes)))
    device_counts += [prod(mesh.values()) for mesh in meshes]

    devices = max(device_counts)
    if devices > MOST_DEVICES:
        raise InputError(f"is sharded over more than {MOST_DEVICES:,} devices, the limit.")
    return devices, _mesh_among(meshes, devices)


def _is_partitioned(module: protos.HloModuleProto) -> bool:
    """Says whether XLA's SpmdPartitioner has run, which marks the name of the entry computation."""
    return any(
        computation.id == module.entry_computation_id and b"_spmd" in computation.name
        for computation in module.computations
    )


def _mesh_among(meshes: list[dict[str, int]], devices: int) -> dict[str, int]:
    """Returns the first mesh of this many devices. A program for one device has none."""
    if devices <= 1:
        return {}
    return next((mesh for mesh in meshes if prod(mesh.values()) == devices), {})


def _unwrapped(program: Any) -> Any:
    """Returns JAX's own traced, lowered or compiled program, if Flax or Equinox has wrapped it."""
    for name, stage in _STAGE_ATTRIBUTES.items():
        inner = getattr(program, name, None)
        if isinstance(inner, stage):
            return inner
    return program


def _traced(function: Callable[..., Any] | Traced, args: Sequence[Any]) -> Traced:
    """Returns the function traced on these arguments, whether or not it is jitted."""
    if isinstance(function, Traced):
        return function
    if hasattr(function, "trace"):  # This keeps a jit's donation, shardings and static arguments.
        return _unwrapped(function.trace(*args))

    # Any other function is traced to a jaxpr over flat arrays, which is then jitted.
    flattened = TracedFunction(function, tuple(args))
    signature = flattened.signature

    def call(*arrays: jax.Array) -> list[jax.Array]:
        return jaxpr_as_fun(flattened.jaxpr)(*arrays)

    named = getattr(function, "func", function)  # A `partial` has no name of its own.
    call.__name__ = getattr(named, "__name__", type(named).__name__)
    stages.name_arguments(call, signature.traced_of(_leaf_names(function, args)))
    jitted = jax.jit(call, donate_argnums=signature.donated)
    return jitted.trace(*signature.arrays(tuple(args)))


def _leaf_names(function: Callable[..., Any], args: Sequence[Any]) -> list[str]:
    """Returns a name such as `params['bias']` for each leaf of the arguments."""
    try:
        arguments = inspect.signature(function).bind(*args).arguments
    except (TypeError, ValueError):
        arguments = {"args": args}
    names = []
    for name, argument in arguments.items():
        for path, _ in jax.tree.leaves_with_path(argument):
            names.append(name + jax.tree_util.keystr(path))
    return names
