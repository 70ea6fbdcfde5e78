"""What JAX knows of a traced, lowered or compiled program, and does not tell.

JAX is imported inside the functions, since reading a file does not need it.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from tpugraphs.xla import messages, protos

if TYPE_CHECKING:
    from jax.stages import Compiled, Lowered, Traced


class Argument(NamedTuple):
    """How a program takes one of its arrays.

    Attributes:
        sharding: the array's sharding, or None where that is left to the compiler.
        is_donated: whether the program may reuse the array's memory.
        is_on_host: whether the array lies in the host's memory.
    """

    sharding: Any
    is_donated: bool
    is_on_host: bool


class _PathParameter(inspect.Parameter):
    """A parameter whose name need be no identifier, since it is kept as the annotation."""

    name = property(lambda self: self.annotation)


def name_arguments(function: Any, names: list[str]) -> None:
    """Gives a function a signature with these names, after which JAX names its parameters."""
    parameters = [
        _PathParameter("path", _PathParameter.POSITIONAL_ONLY, annotation=name) for name in names
    ]
    function.__signature__ = inspect.Signature(parameters)


def arguments_of(traced: "Traced", lowered: "Lowered") -> list[Argument]:
    """Returns an `Argument` for each input of the traced jaxpr, even one that lowering drops."""
    import jax

    lowering: Any = lowered._lowering
    # Lowering keeps only the inputs that are used, and newer JAX puts large constants before them.
    constant_count = len(lowering.const_args)
    kept = [number - constant_count for number in sorted(lowering.compile_args["kept_var_idx"])]
    shardings = {
        number: sharding
        for number, sharding in zip(kept, lowering.compile_args["in_shardings"], strict=True)
        if isinstance(sharding, jax.sharding.Sharding)
    }

    # The arrays that the function closes over come first, and are never donated.
    donations = [info.donated for info in jax.tree.leaves(lowered.args_info)]
    closed_over_count = len(traced.jaxpr.in_avals) - len(donations)
    donations = [False] * closed_over_count + donations

    arguments = []
    for number, is_donated in enumerate(donations):
        sharding = shardings.get(number)
        arguments.append(Argument(sharding, is_donated, _is_on_host(sharding)))
    return arguments


def results_on_host(traced: "Traced", lowered: "Lowered") -> list[bool]:
    """Says for each output of the traced jaxpr whether it lies in the host's memory."""
    lowering: Any = lowered._lowering
    shardings = lowering.compile_args["out_shardings"]
    token_count = len(shardings) - len(traced.jaxpr.out_avals)  # Those of ordered effects lead.
    return [_is_on_host(sharding) for sharding in shardings[token_count:]]


def _is_on_host(sharding: object) -> bool:
    return str(getattr(sharding, "memory_kind", None)).endswith("_host")


def header_of(lowered: "Lowered") -> str:
    """Returns StableHLO text of no more than a program's meshes and its arguments' attributes."""
    return header_of_module(lowered.compiler_ir("stablehlo"))


def header_of_module(module: Any) -> str:
    """Returns the text that `header_of` does, from the program's MLIR module."""
    lines = []
    for op in module.body.operations:
        if op.operation.name == "sdy.mesh":
            lines.append(str(op))
        elif op.attributes["sym_name"].value == "main" and "arg_attrs" in op.attributes:
            arguments = [
                f"%arg{number}: {attributes}"
                for number, attributes in enumerate(op.attributes["arg_attrs"])
            ]
            lines.append(f"func.func @main({', '.join(arguments)}) {{")
    return "\n".join(lines)


@contextmanager
def configured(settings: Mapping[str, Any]) -> Iterator[None]:
    """Gives this thread these values of JAX's config, where its own differ.

    A thread does not inherit what `jax.default_matmul_precision` and its like have set.
    """
    import jax

    holders: Any = jax.config._value_holders
    with ExitStack() as stack:
        for name, value in settings.items():
            if jax.config.values.get(name, value) != value:
                stack.enter_context(holders[name](value))
        yield


def platforms_of(lowered: "Lowered") -> tuple[str, ...]:
    """Returns the platforms that a program was lowered for, or none if JAX does not say."""
    return tuple(getattr(lowered._lowering, "_platforms", None) or ())


def compiled_module(compiled: "Compiled") -> protos.HloModuleProto:
    """Returns the optimised HLO of a compiled function."""
    executable: Any = compiled.runtime_executable()
    serialised = executable.hlo_modules()[0].as_serialized_hlo_module_proto()
    return messages.parse_trusted(protos.HloModuleProto, serialised)


def is_whole_cache_entry(content: bytes) -> bool:
    """Says whether JAX can unpack this file of its compilation cache."""
    from jax._src.compilation_cache import decompress_executable

    try:
        return bool(decompress_executable(content))
    except Exception:  # Each of the compressors that JAX may use has an error of its own.
        return False


def serialised_module(program: Any) -> bytes | None:
    """Returns the HLO of a lowered or traced function, or of one of jaxlib's modules.

    For anything else it returns None.
    """
    if hasattr(program, "lower") and hasattr(program, "jaxpr"):
        program = program.lower()
    if hasattr(program, "compiler_ir"):
        program = program.compiler_ir("hlo")
    serialise = getattr(program, "as_serialized_hlo_module_proto", None)
    return serialise() if serialise else None


def partitions_of(lowered: "Lowered") -> int:
    """Returns over how many devices a lowered program is partitioned."""
    module: Any = lowered.compiler_ir("stablehlo")
    return max(1, module.operation.attributes["mhlo.num_partitions"].value)
