"""Finds the programs in a folder from `--xla_dump_to`, each at the stage that suits a device."""

import re
from pathlib import Path

import jax

from tpugraphs.base.errors import InputError, concerning
from tpugraphs.compiler.sources import compiled_platform
from tpugraphs.data.finding import dumped_modules, files_under, is_readable
from tpugraphs.data.formats import module_in
from tpugraphs.data.profile_forms import form_of, refuse_profiles
from tpugraphs.hardware.slices import Slice

Stages = list[Path]  # XLA dumps one program several times, at different stages of compiling it.

_MOST_CANDIDATES = 8  # Each program takes seconds to estimate.
_MATMUL = re.compile(rb"dot_general|convolution|\bdot\b")
_JITTED_NAME = re.compile(r"\.p?jit_+(\w+)")
# The names of JAX's private jitted functions begin with these.
_JAX_PRIVATE_PREFIXES = ("threefry", "random_", "unstack", "multi_slice")
# These parts of a file's name tell its stage.
_COMPILED = "after_optimizations."
_PARTITIONED = "spmd-partitioner.after_spmd-partitioning"
_LOWERED = "before_optimizations."


def programs_in(folder: Path) -> list[Stages]:
    """Returns the programs in a folder, beginning with the one that has the largest file.

    If no file is named as XLA names its dumps, each file of HLO or StableHLO is a program.
    """
    files = files_under(folder)
    programs = []
    for stages in dumped_modules(files):
        readable_stages = [path for path in stages if is_readable(path)]
        if readable_stages:
            programs.append(readable_stages)
    if not programs:
        programs = [[file] for file in files if is_readable(file) and not form_of(file)]
    if not programs:
        refuse_profiles(*files)
        raise InputError("holds no HLO or StableHLO. Give the folder of `--xla_dump_to`.")
    return sorted(programs, key=_largest_file_bytes, reverse=True)


def likeliest(programs: list[Stages]) -> list[Stages]:
    """Returns the first few programs that may be the user's step.

    JAX also compiles each op that runs outside a `jit`, so a dump holds many small programs that
    bear the name of one of JAX's functions. Those count only if they have a matmul.
    """
    candidates = [
        stages
        for stages in programs
        if not _is_named_by_jax(stages[0]) or _MATMUL.search(stages[0].read_bytes())
    ]
    return (candidates or programs)[:_MOST_CANDIDATES]


def best_stage(stages: Stages, cluster: Slice) -> Path:
    """Returns the latest stage of a program that still holds for this device."""
    if len(stages) == 1:
        return stages[0]
    # Protobuf files come first, since text does not say which line of source an op is from.
    stages = sorted(stages, key=lambda path: path.suffix != ".pb")
    compiled = _first_named(stages, _COMPILED)
    if compiled:
        with concerning(compiled.name):
            if compiled_platform(module_in(compiled)) == cluster.device.platform:
                return compiled
    return _first_named(stages, _PARTITIONED) or _first_named(stages, _LOWERED) or stages[0]


def _largest_file_bytes(stages: Stages) -> int:
    return max(path.stat().st_size for path in stages)


def _first_named(stages: Stages, name_part: str) -> Path | None:
    return next((path for path in stages if name_part in path.name), None)


def _is_named_by_jax(path: Path) -> bool:
    """Says whether the dumped program bears the name of one of JAX's own functions."""
    match = _JITTED_NAME.search(f"{path.parent.name}/{path.name}")
    if not match:
        return False
    function_name = match[1]
    libraries = (jax.numpy, jax.lax, jax.random, jax.nn)
    is_public = any(function_name in vars(library) for library in libraries)
    return is_public or function_name.startswith(_JAX_PRIVATE_PREFIXES)
