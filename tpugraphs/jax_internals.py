"""Interfaces that JAX does not promise to keep. After an upgrade, look at all files of this name.

JAX is imported inside the functions, since reading HLO text does not need it in this process.
"""

import hashlib
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, Literal, NamedTuple

import numpy as np

from tpugraphs.errors import InputError

_PARSER = """
import sys
from jaxlib import _jax, xla_client

source = sys.stdin.buffer.read()
if sys.platform == "linux":  # A few bytes can describe an array of any size.
    import resource

    with open("/proc/self/statm") as usage:
        limit = int(usage.read().split()[5]) * resource.getpagesize() + 2**29 + 200 * len(source)
    if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[0] < limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
try:
    if sys.argv[1] == "hlo":
        module = xla_client.hlo.hlo_module_from_text(source.decode())
    else:
        module = _jax.mlir.mlir_module_to_xla_computation(source)
    sys.stdout.buffer.write(module.as_serialized_hlo_module_proto())
except Exception as error:
    sys.stdout.buffer.write(f"{type(error).__name__}: {error}".encode(errors="replace"))
    sys.exit(2)
"""


class JitSettings(NamedTuple):
    """By the place of a flat argument."""

    donated: list[int]
    shardings: dict[int, Any]


class ParserError(Exception):
    """Its message is the cause in a line, and `report` all that the parser said."""

    def __init__(self, report: str) -> None:
        self.report = report = report[:10_000]
        patterns = r"(?:\d+:\d+: )?error: .*", r"Check failed.*", r"\w*Error: .*"
        causes = [found[0] for pattern in patterns if (found := re.search(pattern, report))]
        if re.search("MemoryError|bad_alloc|out of memory", report):
            causes = ["it describes more data than may be allocated"]
        super().__init__([*causes, "the parser crashed"][0][:200])


def run_parser(language: Literal["hlo", "stablehlo"], source: bytes) -> bytes:
    """A serialised `HloModuleProto`. XLA's parsers abort on some input, so they run apart."""
    seconds = 60 + len(source) // 100_000
    command = [sys.executable, "-P", "-c", _PARSER, language]
    try:
        done = subprocess.run(command, input=source, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as error:
        raise InputError(f"XLA's parser did not finish reading it in {seconds} s.") from error
    if done.returncode:
        report = done.stdout if done.returncode == 2 else done.stderr
        raise ParserError(report.decode(errors="replace"))
    return done.stdout


def is_whole_cache_entry(content: bytes) -> bool:
    """Whether JAX can unpack this file of its compilation cache."""
    from jax._src.compilation_cache import decompress_executable

    try:
        return bool(decompress_executable(content))
    except Exception:  # Each of the compressors that JAX may use has an error of its own.
        return False


def serialised_module(program: Any) -> bytes | None:
    """The HLO of a lowered or traced function, or of one of jaxlib's modules. Else None."""
    if hasattr(program, "lower") and hasattr(program, "jaxpr"):
        program = program.lower()
    if hasattr(program, "compiler_ir"):
        program = program.compiler_ir("hlo")
    serialise = getattr(program, "as_serialized_hlo_module_proto", None)
    return serialise and serialise()


def jit_settings(closed: Any) -> JitSettings | None:
    """If the jaxpr is nothing but a call of a jitted function."""
    from jax.sharding import Sharding

    if [equation.primitive.name for equation in closed.eqns] != ["jit"]:
        return None
    call, settings = closed.eqns[0], JitSettings([], {})
    places = {id(variable): place for place, variable in enumerate(inner_jaxpr(closed).invars)}
    stated = zip(call.params["donated_invars"], call.params["in_shardings"], strict=True)
    for variable, (is_donated, sharding) in zip(call.invars, stated, strict=True):
        if (place := places.get(id(variable))) is not None:
            settings.donated.extend([place] * is_donated)
            if isinstance(sharding, Sharding):
                settings.shardings[place] = sharding
    return settings


def inner_jaxpr(closed: Any) -> Any:
    """The jaxpr of a closed one. Later versions of JAX make the two classes one."""
    from jax.extend.core import Jaxpr

    return closed if isinstance(closed, Jaxpr) else closed.jaxpr


def with_outputs(closed: Any, places: Sequence[int]) -> Any:
    jaxpr = inner_jaxpr(closed)
    if len(places) == len(jaxpr.outvars):
        return closed
    fewer = jaxpr.replace(
        outvars=[jaxpr.outvars[place] for place in places],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    return fewer if closed is jaxpr else closed.replace(jaxpr=fewer)


def scan_counts(scan: Any) -> tuple[int, int]:
    """How many of its operands are constants, and how many are carried."""
    if "num_consts" in scan.params:
        return scan.params["num_consts"], scan.params["num_carry"]
    constants, carried, _ = scan.params["ft_in"].unpack()
    return len(constants), len(carried)


def as_function(jaxpr: Any) -> Callable[..., list[Any]]:
    from jax.extend.core import jaxpr_as_fun

    return jaxpr_as_fun(jaxpr)


def structure_checksum(closed: Any) -> str:
    """Of a jaxpr's operations, wiring, shapes and types. Names and constant arrays do not count.

    It is built from plain values, so that it is the same in every process and on every platform.
    """
    from jax.extend.core import ClosedJaxpr, Jaxpr, Literal as Constant

    def plain(value: Any) -> Any:
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return program(getattr(value, "jaxpr", value))
        if isinstance(value, tuple | list):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, Number | str | np.dtype) else None

    def program(jaxpr: Any) -> list[Any]:
        numbers: dict[Any, int] = {}

        def variables(group: Any) -> list[Any]:
            return [
                (
                    str(v.val) if isinstance(v, Constant) else numbers.setdefault(v, len(numbers)),
                    getattr(v.aval, "shape", None),
                    str(getattr(v.aval, "dtype", None)),
                )
                for v in group
            ]

        parts = [variables([*jaxpr.constvars, *jaxpr.invars])]
        for equation in jaxpr.eqns:
            params = {key: plain(v) for key, v in sorted(equation.params.items()) if key != "name"}
            given = [(key, value) for key, value in params.items() if value]
            parts.append(
                [equation.primitive.name, given, variables([*equation.invars, *equation.outvars])]
            )
        return [*parts, variables(jaxpr.outvars)]

    return hashlib.sha256(repr(plain(closed)).encode()).hexdigest()


def tpu_compiler(topology: str) -> Callable[[str], str]:
    """From StableHLO text to optimised HLO text, for one core of a TPU that need not be there."""
    from jax.experimental.topologies import get_topology_desc
    from jax.interpreters.mlir import make_ir_context
    from jaxlib import xla_client
    from jaxlib.mlir.ir import Module

    device: Any = get_topology_desc(topology, "tpu").devices[0]

    def compile_text(stablehlo: str) -> str:
        module = Module.parse(stablehlo, make_ir_context())
        devices, options = xla_client.DeviceList((device,)), xla_client.CompileOptions()
        return device.client.compile(module, devices, options).hlo_modules()[0].to_string()

    return compile_text
