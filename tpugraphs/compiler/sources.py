"""The module that is to be timed: from a file, or a function, however it is jitted."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from math import prod
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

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
from tpugraphs.hardware.machine import is_present
from tpugraphs.hardware.slices import MOST_DEVICES, Slice
from tpugraphs.programs.function import TracedFunction
from tpugraphs.programs.meshes import require_fit
from tpugraphs.programs.transformer.summary import summary_of
from tpugraphs.xla import messages, protos
from tpugraphs.xla.attributes import is_of_a_gpu
from tpugraphs.xla.computations import instructions_of
from tpugraphs.xla.internals import absent, compilers, stages
from tpugraphs.xla.shapes import HOST_SPACE
from tpugraphs.xla.stablehlo import host_arguments, meshes_in, place_on_host

_STAGES = {
    "compiled": jax.stages.Compiled,
    "lowered": jax.stages.Lowered,
    "traced": jax.stages.Traced,
}


def backend_for(cluster: Slice, compiled_for: str | None) -> Backend:
    """To schedule a module. A TPU takes one that was compiled for another platform, too."""
    is_predicted = compiled_for != "tpu" if cluster.device.platform == "tpu" else not compiled_for
    return PredictedBackend() if is_predicted else NativeBackend()


def compiler_for(cluster: Slice, devices: int, *, is_served: bool = False) -> Backend:
    """Returns the back end that brings a module to its kernels.

    A language model that `is_served` on absent GPUs gets our passes. A server's kernels read each
    layer's weights where they lie, as those assume, and XLA would first copy them out of the stack.
    """
    platform = cluster.device.platform
    if platform == "cpu" or (platform == "gpu" and is_present(cluster, devices)):
        return NativeBackend()
    has_compiler = platform == "gpu" and has_gpu_compiler()
    return GpuBackend() if has_compiler and not is_served else PredictedBackend()


def source_of(program: Any, args: Sequence[Any], cluster: Slice) -> Source:
    program = unwrapped(program)
    if isinstance(program, str | Path):
        return _read(program, cluster)
    if isinstance(program, jax.stages.Compiled):
        return _compiled(program)
    if isinstance(program, jax.stages.Lowered):
        return _lowered(program, cluster)
    if callable(program) or isinstance(program, jax.stages.Traced):
        summary = summary_of(program)
        is_served = summary is not None and summary.options["job"] != "train"
        return _lowered(traced_and_lowered(program, args, cluster)[1], cluster, is_served=is_served)
    raise InputError(
        f"cannot estimate a {type(program).__name__}. Give a function and its arguments, a "
        "lowered or compiled program, or the path of HLO or StableHLO."
    )


def compiled_for(module: Any) -> str | None:
    """By what only that platform's compiler leaves in a module."""
    is_scheduled = bool(module.schedule.entries)
    for op in instructions_of(module):
        if op.shape.layout.tiles and (is_scheduled or op.opcode == b"fusion"):
            return "tpu"
    if any(map(is_of_a_gpu, instructions_of(module))):
        return "gpu"
    return "cpu" if is_scheduled else None


def _lowered(lowered: Any, cluster: Slice, *, is_served: bool = False) -> Source:
    devices, header = stages.partitions_of(lowered), stages.header_of(lowered)
    with concerning("the program"):
        require_fit(devices, cluster)
    is_for_tpu = "tpu" in stages.platforms_of(lowered)
    mesh = _mesh_among(meshes_in(header), devices)
    if is_present(cluster, devices) and is_for_tpu == (jax.default_backend() == "tpu"):
        return _compiled(lowered.compile())._replace(devices=devices).on_mesh(mesh)
    content = stages.serialised_module(lowered) or b""
    module = messages.parse_trusted(protos.HloModuleProto, content)
    source = _built(module, devices, host_arguments(header), cluster, is_served=is_served)
    return source.on_mesh(mesh)


def _built(
    module: Any, devices: int, on_host: list[int], cluster: Slice, *, is_served: bool = False
) -> Source:
    if b"xla.sdy.meshes" in module.frontend_attributes:
        for op in instructions_of(module):  # With these, XLA would take GSPMD in place of Shardy.
            op.ClearField("sharding")
    if cluster.device.platform != "cpu":
        prepare(module, cluster.device, devices)
    source = compiler_for(cluster, devices, is_served=is_served).compile(module, devices, cluster)
    if not source.compiled_for:
        place_on_host(source.module, on_host)
    return source


def _compiled(compiled: Any) -> Source:
    module, memory = stages.compiled_module(compiled), compiled.memory_analysis()
    devices = compiled.runtime_executable().local_devices()
    peak = None if memory is None else compilers.peak_bytes_in(memory)
    return Source(module, devices[0].platform, None, peak)


def _read(given: StrPath, cluster: Slice) -> Source:
    with reading(path := existing(given)):
        module = module_in(path)
        if platform := compiled_for(module):
            return Source(module, platform)
        devices, mesh = _unpartitioned(module)
        require_fit(devices, cluster)
        arguments = enumerate(module.signature.parameters)
        on_host = [number for number, shape in arguments if shape.layout.memory_space == HOST_SPACE]
        if devices == 1 and cluster.device.platform == "tpu":  # It may be one device's share.
            return _built(module, 1, on_host, cluster)._replace(devices=None)
        for op in instructions_of(module):  # The reader of text leaves out the values of arrays.
            if op.opcode == b"constant" and not op.literal and op.shape.dimensions:
                op.opcode = b"iota"
                op.dimensions.append(0)
        return _built(module, devices, on_host, cluster).on_mesh(mesh)


def _unpartitioned(module: Any) -> tuple[int, dict[str, int]]:
    """How many devices its shardings speak of, and their mesh, unless it has been split already."""
    names = (each.name for each in module.computations if each.id == module.entry_computation_id)
    if any(b"_spmd" in name for name in names):
        return 1, {}
    counts, settings = [1], [module.frontend_attributes]
    for op in instructions_of(module):
        if op.sharding and (sharding := messages.parse(protos.Sharding, op.sharding)):
            counts.append(prod(sharding.tiles))
        if b"mesh<" in op.frontend_attributes:
            settings.append(op.frontend_attributes)
    meshes = meshes_in(messages.text(b"".join(settings)))
    if (devices := max([*counts, *(prod(x.values()) for x in meshes)])) > MOST_DEVICES:
        raise InputError(f"is sharded over more than {MOST_DEVICES:,} devices, the limit.")
    return devices, _mesh_among(meshes, devices)


def _mesh_among(meshes: list[dict[str, int]], devices: int) -> dict[str, int]:
    return next((axes for axes in meshes if devices > 1 and prod(axes.values()) == devices), {})


def unwrapped(program: Any) -> Any:
    """Flax and Equinox wrap a traced, lowered or compiled program in a class of their own."""
    for name, stage in _STAGES.items():
        if isinstance(inner := getattr(program, name, None), stage):
            return inner
    return program


def traced_and_lowered(function: Any, args: Sequence[Any], cluster: Slice) -> tuple[Any, Any]:
    device, kind = cluster.device, [*cluster.device.kinds, cluster.device.name][0]
    cards = cluster.size if device.platform == "gpu" else 1
    is_absent = device.platform != "cpu" and not is_present(cluster, cards)
    target = absent.Target(device.platform, kind, device.cores, device.compute_capability)
    with absent.targeting(target) if is_absent else nullcontext():
        traced = function if isinstance(function, jax.stages.Traced) else _traced(function, args)
        return traced, absent.lowered(traced, describer) if is_absent else traced.lower()


def _traced(function: Any, args: Sequence[Any]) -> Any:
    if hasattr(function, "trace"):  # It keeps its donation, shardings and static arguments.
        return unwrapped(function.trace(*args))
    own = TracedFunction(function, tuple(args))

    def flat(*arrays: Any) -> list[Any]:
        return jaxpr_as_fun(own.jaxpr)(*arrays)

    named = getattr(function, "func", function)
    flat.__name__ = getattr(named, "__name__", type(named).__name__)
    stages.name_arguments(flat, own.signature.traced_of(_leaf_names(function, args)))
    jitted = jax.jit(flat, donate_argnums=own.signature.donated)
    return jitted.trace(*own.signature.arrays(tuple(args)))


def _leaf_names(function: Any, args: Sequence[Any]) -> list[str]:
    try:
        named = inspect.signature(function).bind(*args).arguments
    except (TypeError, ValueError):
        named = {"args": args}
    paths = ((name, path) for name, x in named.items() for path, _ in jax.tree.leaves_with_path(x))
    return [name + jax.tree_util.keystr(path) for name, path in paths]
