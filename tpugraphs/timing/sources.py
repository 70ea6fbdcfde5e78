"""The module that is to be timed, from a JAX function, a file or a dump folder."""

import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from tpugraphs import jax_internals as parsers
from tpugraphs.data.finding import dumped_modules, existing, files_under, is_readable
from tpugraphs.data.formats import module_in
from tpugraphs.data.hlo import messages
from tpugraphs.errors import InputError, concerning
from tpugraphs.files import StrPath
from tpugraphs.timing import jax_internals
from tpugraphs.timing.devices import MOST_CHIPS, Slice, device_of_kind, known_devices, slice_named


class Source(NamedTuple):
    """One device's module.

    Attributes:
        compiled_for: the platform whose kernels it has. None if it has not been compiled.
        devices: how many it is split over. None if the module does not say.
        peak_bytes: by the compiler's own account.
    """

    module: Any
    compiled_for: str | None
    devices: int | None = None
    peak_bytes: int | None = None


def simulated_mesh(**axes: int) -> Mesh:
    """A mesh of devices that need not be there, to write the shardings for `estimate` with.

    Its axes are `Auto`. Your own `jax.devices()` stay as they are.

    >>> dict(simulated_mesh(data=4, model=2).shape)
    {'data': 4, 'model': 2}
    """
    if not axes or not all(
        isinstance(size, int | np.integer) and size > 0 for size in axes.values()
    ):
        raise InputError("a mesh needs axes with whole sizes from 1 up, as in data=4, model=2.")
    if (count := prod(axes.values())) > MOST_CHIPS:
        raise InputError(f"the mesh has {count:,} devices, above the limit of {MOST_CHIPS:,}.")
    return _mesh_of(jax_internals.simulated_devices(int(count)), axes)


def mesh_for(axes: dict[str, int], device: str | None) -> Mesh:
    """Of this machine's devices if they are the ones meant, and else simulated."""
    where, count = named_or_local(device), prod(axes.values())
    if where.topology and count != where.size:
        _refuse_mesh(count, where)
    if is_present(where, count):
        return _mesh_of(jax.devices()[:count], axes)
    if not device:
        raise InputError(
            f"the mesh has {count:,} devices, but this machine has {jax.device_count():,}. Name a "
            "slice, as in --device tpu-v5e:4x4."
        )
    return simulated_mesh(**axes)


def _mesh_of(devices: Sequence[Any], axes: dict[str, int]) -> Mesh:
    grid = np.array(devices).reshape(*axes.values())
    return Mesh(grid, tuple(axes), axis_types=(AxisType.Auto,) * len(axes))


def local_slice() -> Slice:
    present = jax.devices()[0]
    device = device_of_kind(present.device_kind) or known_devices().get(present.platform)
    if device is None:
        raise InputError(f"this machine's {present.device_kind} is not known. Name a device.")
    return Slice(device)


def named_or_local(device: str | None) -> Slice:
    return slice_named(device) if device else local_slice()


def source_of(program: Any, args: Sequence[Any], where: Slice) -> Source:
    if isinstance(program, str | Path):
        return _read(program, where)
    if isinstance(program, jax.stages.Compiled):
        return _compiled(program)
    if isinstance(program, jax.stages.Lowered):
        lowered = program
    elif callable(program) or isinstance(program, jax.stages.Traced):
        _, lowered = traced_and_lowered(program, args, where)
    else:
        raise InputError(
            f"cannot estimate a {type(program).__name__}. Give a function and its arguments, a "
            "lowered or compiled program, or the path of HLO or StableHLO."
        )
    code = jax_internals.code_of(lowered)
    require_fit(code.devices, where)
    if is_present(where, code.devices) and _is_for_this_machine(lowered):
        return _compiled(lowered.compile())._replace(devices=code.devices)
    if code.devices == 1 and where.device.platform == "tpu":
        return Source(
            messages.parse("HloModuleProto", parsers.serialised_module(lowered) or b""), None, 1
        )
    return _built(code, where)


def require_fit(devices: int, where: Slice) -> None:
    if where.topology and devices > 1 and devices != where.size:
        _refuse_mesh(devices, where)


def _refuse_mesh(devices: int, where: Slice) -> None:
    raise InputError(
        f"the mesh has {devices:,} devices, but the slice {where} has {where.size:,}. Change "
        "one of them, or name the device without a topology."
    )


def compiled_for(module: Any) -> str | None:
    """By what only that platform's compiler leaves in a module."""
    platform = "cpu" if module.schedule.entries else None
    for op in _instructions(module):
        if (
            op.custom_call_target.startswith((b"__cublas", b"__cudnn"))
            or b"triton" in op.backend_config
        ):
            return "gpu"
        if op.shape.layout.tiles and (module.schedule.entries or op.opcode == b"fusion"):
            return "tpu"
        if op.fusion_kind == b"kInput" or b'"operation_queue_id"' in op.backend_config:
            platform = "gpu"
    return platform


def _instructions(module: Any) -> Iterator[Any]:
    return (op for computation in module.computations for op in computation.instructions)


def is_present(where: Slice, devices: int = 1) -> bool:
    present = jax.devices()
    kind = device_of_kind(present[0].device_kind) or known_devices().get(present[0].platform)
    return kind is where.device and devices <= len(present)


def require_present(where: Slice) -> None:
    if not is_present(where, where.size):
        raise InputError(f"this machine has no {where}, so nothing can be measured on it here.")


def _is_for_this_machine(lowered: Any) -> bool:
    return ("tpu" in jax_internals.platforms_of(lowered)) == (jax.default_backend() == "tpu")


def traced_and_lowered(function: Any, args: Sequence[Any], where: Slice) -> tuple[Any, Any]:
    device = where.device
    is_absent_tpu = device.platform == "tpu" and not is_present(where)
    pretending = jax_internals.pretending_to_be
    with pretending(device.kinds[-1], device.cores) if is_absent_tpu else nullcontext():
        if not isinstance(traced := function, jax.stages.Traced):
            # One that is jitted already keeps its donation, shardings and static arguments.
            traced = (function if hasattr(function, "trace") else jax.jit(function)).trace(*args)
        traced = getattr(traced, "traced", traced)  # Flax wraps it.
        return traced, traced.lower(lowering_platforms=("tpu",) if is_absent_tpu else None)


def _compiled(compiled: Any) -> Source:
    module, memory = jax_internals.compiled_module(compiled), compiled.memory_analysis()
    devices = compiled.runtime_executable().local_devices()
    peak = None
    if memory is not None:
        sizes = (
            memory.argument_size_in_bytes,
            memory.output_size_in_bytes,
            memory.temp_size_in_bytes,
        )
        peak = sum(sizes) - memory.alias_size_in_bytes
    return Source(module, devices[0].platform, None, peak)


def _built(code: jax_internals.Code, where: Slice) -> Source:
    platform = where.device.platform
    if platform == "tpu":
        module = jax_internals.run_compiler(code, "cpu", partition_only=True)
        return Source(module, None, code.devices)
    if platform == "gpu" and not is_present(where, code.devices):
        raise InputError(
            f"is not compiled for {where.device.name}, and this machine has no such device. "
            "Kernels are predicted only for TPUs. Give the optimised HLO from one that has."
        )
    return Source(
        jax_internals.run_compiler(code, platform, partition_only=False), platform, code.devices
    )


def _read(given: StrPath, where: Slice) -> Source:
    path = existing(given)
    with concerning(path):
        path = _best_of_dump(path, where) if path.is_dir() else path
    with concerning(path):
        module = module_in(path)
        if platform := compiled_for(module):
            return Source(module, platform)
        require_fit(devices := _unpartitioned_devices(module), where)
        if devices == 1 and where.device.platform == "tpu":
            return Source(module, None)
        for op in _instructions(module):  # The reader of text leaves out the values of arrays.
            if op.opcode == b"constant" and not op.literal and op.shape.dimensions:
                op.opcode = b"iota"
                op.dimensions.append(0)
        return _built(jax_internals.Code(module.SerializeToString(), ".pb", devices), where)


def _unpartitioned_devices(module: Any) -> int:
    """How many devices its shardings speak of, unless it has been split already."""
    names = (each.name for each in module.computations if each.id == module.entry_computation_id)
    if any(b"_spmd" in name for name in names):
        return 1
    counts = [1]
    settings = [module.frontend_attributes]
    for op in _instructions(module):
        if op.sharding and (sharding := messages.parse("Sharding", op.sharding)):
            counts.append(prod(sharding.tiles))
        if b"mesh<" in op.frontend_attributes:
            settings.append(op.frontend_attributes)
    for axes in re.findall(rb"mesh<\[([^\]]*)\]", b"".join(settings)):
        counts.append(prod(map(int, re.findall(rb"=(\d{1,9})", axes))))
    if max(counts) > MOST_CHIPS:
        raise InputError(f"is sharded over more than {MOST_CHIPS:,} devices, the limit.")
    return max(counts)


def _best_of_dump(folder: Path, where: Slice) -> Path:
    """Of the largest module there, the latest stage that still holds for this device."""
    files = files_under(folder)
    modules = [[*filter(is_readable, stages)] for stages in dumped_modules(files)]
    modules = [*filter(None, modules)] or [[file] for file in files if is_readable(file)]
    if not modules:
        raise InputError("holds no HLO or StableHLO. Give the folder of `--xla_dump_to`.")
    stages = max(modules, key=lambda each: max(path.stat().st_size for path in each))
    stages.sort(key=lambda path: path.suffix != ".pb")  # Text has no source lines.

    def first(part: str) -> list[Path]:
        return [path for path in stages if part in path.name][:1]

    for final in first("after_optimizations."):
        with concerning(final.name):
            if compiled_for(module_in(final)) == where.device.platform:
                return final
    earlier = first("spmd-partitioner.after_spmd-partitioning") + first("before_optimizations.")
    return [*earlier, *stages][0]
