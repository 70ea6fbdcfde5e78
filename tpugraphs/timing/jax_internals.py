"""What timing needs of JAX that JAX does not promise to keep: devices that are not there."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tpugraphs.data.hlo import messages
from tpugraphs.errors import InputError
from tpugraphs.jax_internals import ParserError

# With a folder to dump to, the module is written there as soon as it is partitioned.
_COMPILER = """
import os
import sys
import numpy as np
from jaxlib import _jax, xla_client
from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

source, platform, count, dump = sys.argv[1:]
with open(source, "rb") as file:
    code = file.read()
is_shardy = b"sdy" in code
if source.endswith(".pb"):
    code = _jax.mlir.hlo_to_stablehlo(code)
if not dump:
    import jax  # Slow, but it registers the custom calls.
is_cpu = platform == "cpu"
client = xla_client.make_cpu_client(num_devices=int(count)) if is_cpu else jax.devices()[0].client
devices = client.devices()[: int(count)]
options = xla_client.CompileOptions()
options.num_partitions = len(devices)
options.device_assignment = xla_client.DeviceAssignment.create(np.array([[d.id for d in devices]]))
build = options.executable_build_options
build.use_spmd_partitioning = len(devices) > 1
build.use_shardy_partitioner = is_shardy
build.allow_spmd_sharding_propagation_to_output = [True]
if dump:
    options.env_option_overrides = [
        ("xla_dump_to", dump),
        ("xla_dump_hlo_pass_re", "spmd-partitioning"),
        ("xla_dump_hlo_as_proto", True),
    ]
context, registry = ir.Context(), ir.DialectRegistry()
_jax_mlir_ext.register_dialects(registry)
context.append_dialect_registry(registry)
mhlo.register_mhlo_dialect(context)
for dialect in (chlo, sdy, stablehlo):
    dialect.register_dialect(context)
context.load_all_available_dialects()
module = ir.Module.parse(code, context)
compiled = client.compile_and_load(module, xla_client.DeviceList(tuple(devices)), options)
with open(source + ".partial", "wb") as file:
    file.write(compiled.hlo_modules()[0].as_serialized_hlo_module_proto())
os.replace(source + ".partial", source + ".compiled")
"""
_COMPILER_SECONDS = 1800
_PARTITIONED = "*spmd-partitioner.after_spmd-partitioning*.pb"


class Code(NamedTuple):
    """A program as XLA's compiler takes it, for so many devices."""

    content: bytes
    suffix: str  # ".pb" for an `HloModuleProto`, ".mlir" for StableHLO.
    devices: int


class Argument(NamedTuple):
    sharding: Any  # None where it is left to the compiler.
    is_donated: bool


def arguments_of(traced: Any, lowered: Any) -> list[Argument]:
    """For each input of the traced jaxpr. Lowering drops those that are not used."""
    import jax

    settings = lowered._lowering.compile_args
    shardings = dict(zip(sorted(settings["kept_var_idx"]), settings["in_shardings"], strict=True))
    donated = [each.donated for each in jax.tree.leaves(lowered.args_info)]
    donated = [False] * (len(traced.jaxpr.in_avals) - len(donated)) + donated  # Closed over.
    return [
        Argument(
            own if isinstance(own := shardings.get(place), jax.sharding.Sharding) else None, flag
        )
        for place, flag in enumerate(donated)
    ]


def code_of(lowered: Any) -> Code:
    module = lowered.compiler_ir("stablehlo")
    attributes = module.operation.attributes
    counts = [attributes[n].value for n in ("mhlo.num_partitions",) if n in attributes]
    text = module.operation.get_asm(binary=True, enable_debug_info=True)
    return Code(text, ".mlir", max([1, *counts]))


def platforms_of(lowered: Any) -> tuple[str, ...]:
    return tuple(getattr(lowered._lowering, "_platforms", None) or ())


def compiled_module(compiled: Any) -> Any:
    serialised = compiled.runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto()
    return messages.parse("HloModuleProto", serialised)


@cache
def simulated_devices(count: int) -> list[Any]:
    """Of a client of their own, so that `jax.devices()` stays as it is."""
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(num_devices=count)
    return client.devices()


@contextmanager
def pretending_to_be(kind: str, cores: int) -> Iterator[None]:
    """Pallas asks which TPU is present while it lowers a kernel."""
    import jax
    from jax._src.pallas.mosaic import tpu_info as home

    local = jax.devices()[0].device_kind
    previous = dict(home.registry)
    version = home.chip_version_from_device_kind(kind)
    for present in ("cpu", local):
        home.registry[present] = lambda: home.get_tpu_info_for_chip(version, cores)
    home.get_tpu_info.cache_clear()
    try:
        yield
    finally:
        home.registry.clear()
        home.registry.update(previous)
        home.get_tpu_info.cache_clear()


def run_compiler(code: Code, platform: str, *, partition_only: bool) -> Any:
    """One device's module. XLA aborts on some input, so it runs in a process of its own.

    What follows partitioning is the CPU's own affair, is slow, and fails on a TPU's custom calls.
    So with `partition_only` the process is ended there.
    """
    with tempfile.TemporaryDirectory(prefix="tpugraphs-") as name:
        folder = Path(name)
        (source := folder / f"program{code.suffix}").write_bytes(code.content)
        dump = str(folder / "dump") * partition_only
        arguments = [str(source), platform, str(code.devices), dump]
        command = [sys.executable, "-P", "-c", _COMPILER, *arguments]
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _COMPILER_SECONDS
            while time.monotonic() < deadline:
                has_ended = process.poll() is not None
                if module := _written(folder, partition_only=partition_only):
                    return module
                if has_ended:
                    report = (folder / "log").read_text(errors="replace")
                    step = "partition" if partition_only else "compile"
                    raise InputError(f"XLA could not {step} it ({ParserError(report[-10_000:])}).")
                time.sleep(0.03)
        finally:
            process.kill()
            process.wait()
    raise InputError(f"XLA did not finish with it in {_COMPILER_SECONDS} s.")


def _written(folder: Path, *, partition_only: bool) -> Any | None:
    """None while the file is missing, or still being written."""
    for path in folder.glob(f"dump/{_PARTITIONED}" if partition_only else "*.compiled"):
        content = path.read_bytes()
        found = messages.parse("HloProto" if partition_only else "HloModuleProto", content)
        module = found.module if found and partition_only else found
        if module and module.computations:
            return module
    return None
