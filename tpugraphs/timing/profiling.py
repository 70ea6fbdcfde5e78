"""Measuring programs on this machine's device: each as a whole, and kernel by kernel."""

import re
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpugraphs.data.hlo.program import read_program
from tpugraphs.data.profiles.profile import Profile
from tpugraphs.data.profiles.xplane import read_xplane
from tpugraphs.timing.jax_internals import compiled_module
from tpugraphs.tuning.measurement import settle_allocator

# A shared machine changes its speed from one moment to the next, so each program is timed in many
# short turns, with the others' turns between. A slow program gets fewer.
_ROUNDS, _FEWEST_ROUNDS = 9, 3
_TURN_SECONDS, _PROGRAM_SECONDS = 0.0015, 0.08
_MOST_CALLS = 8  # In a turn.
_LARGEST_CONSTANT = 1024


class Runnable(NamedTuple):
    name: str
    lowered: Any
    arrays: list[Any]


def runnable(name: str, function: Callable[..., Any], args: Sequence[Any]) -> Runnable:
    """It is called many times on the same arrays, so it donates none. Abstract ones are zeros."""
    leaves, structure = jax.tree.flatten(tuple(args))
    is_array = [hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in leaves]

    def call(*arrays: Any) -> Any:
        given = iter(arrays)
        filled = [next(given) if own else leaf for leaf, own in zip(leaves, is_array, strict=True)]
        return function(*jax.tree.unflatten(structure, filled))

    call.__name__ = re.sub(r"\W", "_", name, flags=re.ASCII)  # By which a profile knows it.
    arrays = [_on_device(leaf) for leaf, own in zip(leaves, is_array, strict=True) if own]
    return Runnable(name, jax.jit(call).lower(*arrays), arrays)


def measured(programs: Sequence[Runnable]) -> list[tuple[Any, Profile]]:
    """The compiled module and the profile of each that runs any kernel.

    The whole is timed without the profiler, which slows programs of many small kernels.
    """
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(lambda program: program.lowered.compile(), programs))
    calls = [_Call(each, program.arrays) for each, program in zip(compiled, programs, strict=True)]
    settle_allocator()
    seconds = _in_turns(calls)
    modules = [_without_sources(compiled_module(each)) for each in compiled]
    given = [read_program(module) for module in modules]
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory(prefix="tpugraphs-") as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            _in_turns(calls)
        (path,) = Path(folder).rglob("*.xplane.pb")
        profiles = {each.name: each for each in read_xplane(path, {p.name: p for p in given})}
    is_tpu = jax.default_backend() == "tpu"  # Its own clock leaves out the host's delays.
    return [
        (module, replace(found, name=program.name, seconds=found.seconds if is_tpu else whole))
        for program, module, own, whole in zip(programs, modules, given, seconds, strict=True)
        if (found := profiles.get(own.name))
    ]


class _Call:
    def __init__(self, compiled: Any, arrays: list[Any]) -> None:
        self._compiled, self._arrays = compiled, arrays
        self.usual = self()

    def __call__(self) -> float:
        start = time.perf_counter()
        jax.block_until_ready(self._compiled(*self._arrays))
        return time.perf_counter() - start


def _in_turns(calls: Sequence[_Call]) -> list[float]:
    turns: list[list[float]] = [[] for _ in calls]
    for number in range(_ROUNDS):
        for call, own in zip(calls, turns, strict=True):
            rounds = np.clip(_PROGRAM_SECONDS / call.usual, _FEWEST_ROUNDS, _ROUNDS)
            if len(own) <= number * rounds / _ROUNDS:
                if call.usual < _PROGRAM_SECONDS / _ROUNDS:
                    call()  # The others have pushed its data out of the cache.
                count = int(np.clip(_TURN_SECONDS / call.usual + 1, 1, _MOST_CALLS))
                own.append(statistics.median(call() for _ in range(count)))
                call.usual = statistics.median(own)
    return [call.usual for call in calls]


def _on_device(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
    return jax.device_put(leaf)


def _without_sources(module: Any) -> Any:
    """It is stored, and may be shared. Paths and data bear on no time."""
    module.ClearField("stacks")
    for computation in module.computations:
        for instruction in computation.instructions:
            instruction.ClearField("metadata")
            if len(instruction.literal) > _LARGEST_CONSTANT:
                instruction.ClearField("literal")
    return module
