"""XLA's parsers and compilers. They abort on some input, so call these in a `Child`.

A module goes in and comes out as a serialised `HloModuleProto`, which can pass between processes.
JAX and jaxlib are slow to import, so each function imports what it needs.
"""

import re
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import psutil

from tpugraphs.xla import messages, protos

# The name of the file in which XLA dumps a module after its SPMD partitioner has run.
PARTITIONED = "*spmd-partitioner.after_spmd-partitioning*.pb"
# An attribute or a type of an MLIR dialect that XLA does not know.
_FOREIGN_ATTRIBUTE = re.compile(r"[#!](?!(?:stablehlo|mhlo|chlo|vhlo|sdy)\b)\w+[.<]")


def limit_memory(further_bytes: int) -> None:
    """Lets this process allocate only so much more, on Linux. A lower limit stays in force.

    A few bytes of text can describe an array of any size.
    """
    import jaxlib.xla_client  # noqa: F401 - It is loaded first, so its memory does not count.

    if sys.platform == "linux":
        import resource

        limit = psutil.Process().memory_info().data + further_bytes
        present_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)  # A negative one is no limit.
        if present_limit < 0 or present_limit >= limit:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def from_hlo_text(text: bytes) -> bytes:
    """Returns the module that HLO text describes."""
    from jaxlib import xla_client

    hlo: Any = vars(xla_client)["hlo"]
    return hlo.hlo_module_from_text(text.decode()).as_serialized_hlo_module_proto()


def from_stablehlo(code: bytes) -> bytes:
    """Returns the module that StableHLO text or bytecode converts to."""
    from jaxlib import _jax

    try:
        computation = _jax.mlir.mlir_module_to_xla_computation(code)
    except _jax.JaxRuntimeError as error:
        if "unregistered dialect" not in str(error):
            raise
        computation = _jax.mlir.mlir_module_to_xla_computation(_without_foreign_attributes(code))
    return computation.as_serialized_hlo_module_proto()


def stablehlo_text(bytecode: bytes) -> bytes:
    """Returns the text of StableHLO bytecode, without the values of its large constants."""
    from jaxlib import _jax

    with _mlir_context() as context:
        module = _jax.mlir.deserialize_portable_artifact(bytecode, context)
        return str(module.operation.get_asm(large_elements_limit=1)).encode()


def _without_foreign_attributes(code: bytes) -> bytes:
    """Returns StableHLO without the attributes of dialects that XLA does not know."""
    from jaxlib.mlir import ir

    def is_foreign(attribute: Any) -> bool:
        is_data = isinstance(attribute, ir.DenseElementsAttr | ir.StringAttr)
        return not is_data and bool(_FOREIGN_ATTRIBUTE.search(str(attribute)))

    def known_among(attributes: Any) -> Any:
        known = {named.name: named.attr for named in attributes if not is_foreign(named.attr)}
        return ir.DictAttr.get(known)

    def clean(op: Any) -> Any:
        for name in list(op.attributes):
            if name in ("arg_attrs", "res_attrs"):  # These hold a dictionary for each value.
                cleaned = [known_among(attributes) for attributes in op.attributes[name]]
                op.attributes[name] = ir.ArrayAttr.get(cleaned)
            elif is_foreign(op.attributes[name]):
                del op.attributes[name]
        return ir.WalkResult.ADVANCE

    with _mlir_context() as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(code)
        module.operation.walk(clean)
        return str(module.operation.get_asm(enable_debug_info=True)).encode()


def compiled(module: bytes, platform: str, count: int) -> bytes:
    """Returns the module as it is compiled for `count` of this machine's devices."""
    import jax  # Importing it also registers the custom calls.
    from jaxlib import xla_client

    client: Any
    if platform == "cpu":
        client = xla_client.make_cpu_client(num_devices=count)
    else:
        client = jax.devices()[0].client
    executable = _executable(module, client.compile_and_load, client.devices()[:count], {})
    return _module_of(executable)


def dump_partitioned(module: bytes, count: int, folder: str) -> None:
    """Partitions the module for `count` devices, and writes the `PARTITIONED` file to the folder.

    XLA then goes on to compile for a CPU, which may fail after the file is written.
    """
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(num_devices=1)  # Nothing runs, so one stands for all.
    flags = {
        "xla_dump_to": folder,
        "xla_dump_hlo_pass_re": "spmd-partitioning",
        "xla_dump_hlo_as_proto": True,
        "xla_disable_hlo_passes": "strip-memory-placement-annotations",
    }
    _executable(module, client.compile_and_load, client.devices() * count, flags)


def compiled_for_tpu(stablehlo: str, topology: str) -> bytes:
    """Returns the module that the TPU's compiler makes, for one core that need not be there."""
    from jax.interpreters.mlir import make_ir_context
    from jaxlib import xla_client
    from jaxlib.mlir.ir import Module

    device = _absent_tpu(topology)
    module = Module.parse(stablehlo, make_ir_context())
    devices = xla_client.DeviceList((device,))
    options = xla_client.CompileOptions()
    return _module_of(device.client.compile(module, devices, options))


def compiled_for_gpu(
    module: bytes, description: str, count: int, per_host: int, flags: dict[str, Any]
) -> bytes:
    """Compiles the module for GPUs that are only described.

    Args:
        module: what to compile.
        description: XLA's target config of one GPU.
        count: how many GPUs run the program.
        per_host: how many GPUs a host has.
        flags: XLA's options, by name.

    Returns:
        The peak memory in bytes as decimal digits, a space, and the compiled module.
    """
    from jax.experimental.topologies import get_topology_desc

    hosts = (count + per_host - 1) // per_host
    topology = f"1x{hosts}x{min(count, per_host)}"
    described: Any = get_topology_desc(
        platform="cuda", target_config=description, topology=topology
    )
    devices = described.devices
    executable = _executable(module, devices[0].client.compile, devices[:count], flags)
    peak_bytes = peak_bytes_in(executable.get_compiled_memory_stats())
    return b"%d %b" % (peak_bytes, _module_of(executable))


def peak_bytes_in(memory: Any) -> int:
    """Returns the peak memory of a compiled program, from jaxlib's `CompiledMemoryStats`."""
    arguments_and_outputs = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return arguments_and_outputs + memory.temp_size_in_bytes - memory.alias_size_in_bytes


def start_tpu_compiler(topology: str) -> None:
    """Loads the TPU's compiler, so that a failure to start is not blamed on a program."""
    _absent_tpu(topology)


@cache
def _absent_tpu(topology: str) -> Any:
    from jax.experimental.topologies import get_topology_desc

    return get_topology_desc(topology, "tpu").devices[0]


def _module_of(executable: Any) -> bytes:
    return executable.hlo_modules()[0].as_serialized_hlo_module_proto()


def _executable(
    module: bytes, compiler: Callable[..., Any], devices: list[Any], flags: dict[str, Any]
) -> Any:
    """Compiles the module with one of a client's methods, as one partition for each device."""
    from jaxlib import _jax, xla_client
    from jaxlib.mlir import ir

    options = xla_client.CompileOptions()
    options.num_partitions = len(devices)
    options.env_option_overrides = list(flags.items())
    ids = np.array([[device.id for device in devices]])
    options.device_assignment = xla_client.DeviceAssignment.create(ids)
    build = options.executable_build_options
    build.use_spmd_partitioning = len(devices) > 1
    build.use_shardy_partitioner = b"sdy" in module
    build.allow_spmd_sharding_propagation_to_output = [True]
    parsed = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(module), _mlir_context())
    _restore_donors(module, parsed)
    return compiler(parsed, xla_client.DeviceList(tuple(devices)), options)


def _restore_donors(module: bytes, converted: Any) -> None:
    """Marks the donated arguments that are tied to no result, which the conversion forgets.

    JAX leaves that tie to XLA wherever it leaves the results' shardings to XLA.
    """
    from jaxlib.mlir import ir

    donors = messages.parse_trusted(protos.HloModuleProto, module).donors.entries
    if not donors:
        return
    with converted.context:
        main: Any = ir.SymbolTable(converted.operation)["main"]
        attributes: list[dict[str, Any]] = [{} for _ in main.regions[0].blocks[0].arguments]
        if "arg_attrs" in main.attributes:
            attributes = [{it.name: it.attr for it in of} for of in main.attributes["arg_attrs"]]
        for donor in donors:
            attributes[donor.parameter]["jax.buffer_donor"] = ir.BoolAttr.get(True)
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, attributes)))


def _mlir_context() -> Any:
    """Returns an MLIR context with the dialects that JAX emits, without importing JAX."""
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

    context = ir.Context()
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    mhlo.register_mhlo_dialect(context)
    for dialect in (chlo, sdy, stablehlo):
        dialect.register_dialect(context)
    context.load_all_available_dialects()
    return context
