"""What is done with one candidate's code, wherever an executor puts it: trace, compile, run."""

import hashlib
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from tpugraphs.comparing import proposals
from tpugraphs.comparing.bounds import demands_of
from tpugraphs.comparing.choices import MESH, Choice, described
from tpugraphs.comparing.results import Checked, Compiled, Timed, Timings, Traced
from tpugraphs.data.profiles.timed_modules import write_timed_module
from tpugraphs.errors import InputError
from tpugraphs.timing import jax_internals, sources
from tpugraphs.timing.devices import Slice
from tpugraphs.timing.profiling import Runnable, profiled, runnable
from tpugraphs.tuning.checking import OutputCheck
from tpugraphs.tuning.function import TracedFunction
from tpugraphs.tuning.measurement import describe_device, seconds_of, time_interleaved
from tpugraphs.tuning.programs import Program

_SECONDS_EACH, _FEWEST_ROUNDS, _MOST_ROUNDS = 1.5, 3, 60


class Study(NamedTuple):
    """All that a job needs to know. A job names a candidate by its place among the `choices`."""

    build: Callable[..., Any]
    choices: list[Choice]
    device: str | None
    propose: bool

    @property
    def where(self) -> Slice:
        return sources.named_or_local(self.device)


def trace(study: Study, number: int) -> Traced:
    with _built(study, number) as ((function, args), code):
        traced, lowered = sources.traced_and_lowered(*_jitted(function, args), study.where)
    devices = jax_internals.code_of(lowered).devices
    sources.require_fit(devices, study.where)
    avals = [*traced.jaxpr.in_avals, None, *traced.jaxpr.out_avals]
    return Traced(
        program=_checksum(lowered.as_text(), study.where, describe_device(jax.devices()[0])),
        shapes=_checksum(
            *(getattr(aval, key, None) for aval in avals for key in ("shape", "dtype"))
        ),
        devices=devices,
        demands=demands_of(traced.jaxpr, jax_internals.arguments_of(traced, lowered), devices),
        code=code,
    )


def compile_for_device(study: Study, number: int) -> Compiled:
    """For an absent TPU, only as far as partitioning."""
    with _built(study, number) as (program, _):
        source = sources.source_of(*_jitted(*program), study.where)
    return Compiled(
        module=zlib.compress(source.module.SerializeToString()),
        compiled_for=source.compiled_for,
        devices=source.devices,
        peak_bytes=source.peak_bytes,
    )


def check(study: Study, number: int, reference: int | None) -> Checked:
    """Runs it, and raises if its results are not those of the reference."""
    if reference is None:
        with _runnable(study, number) as program:
            seconds_of(program.compiled())
        return Checked()
    is_half = any(_has_half_precision(study, each) for each in (number, reference))
    with _runnable(study, reference) as program:
        original, inputs = program.compiled(), jax.device_get(program.arrays)
        expected = OutputCheck(original.on, program.arrays, half_precision=is_half)
    del program, original  # Both may not fit on the device.
    with _runnable(study, number) as program:
        own = program.compiled()
        fault = expected.fault(own.on(*program.arrays))
        if fault:  # It may only have been built with other random numbers.
            places = (array.sharding for array in program.arrays)
            fault = expected.fault(own.on(*map(jax.device_put, inputs, places)))
    if fault:
        cause = fault.replace(" from the original's", "")
        raise InputError(
            f"its results are not those of {described(study.choices[reference])}: {cause}"
        )
    return Checked()


def time_together(study: Study, numbers: Sequence[int]) -> Timings:
    """In alternating turns, so that a slow spell of the machine hits all alike."""
    calls = {}
    for number in numbers:
        with _runnable(study, number) as program:
            calls[program.name] = program.compiled()
    slowest = max(map(seconds_of, calls.values()))
    rounds = int(np.clip(_SECONDS_EACH / slowest, _FEWEST_ROUNDS, _MOST_ROUNDS))
    timings = time_interleaved([*calls.values()], rounds)
    profiles = {profile.name: (module, profile) for module, profile in profiled(calls)}
    found = []
    for name, timing in zip(calls, timings, strict=True):
        if isinstance(timing, Exception):
            raise timing
        with tempfile.TemporaryDirectory(prefix="tpugraphs-") as folder:
            if name in profiles:
                module, profile = profiles[name]
                if study.where.device.platform != "tpu":
                    profile = replace(profile, seconds=timing.seconds)
                write_timed_module(Path(folder, "profile"), module, profile)
            files = [zlib.compress(path.read_bytes()) for path in sorted(Path(folder).glob("p*"))]
        found.append(Timed(seconds=timing.seconds, noise=timing.noise, profile=files))
    return Timings(each=found)


@contextmanager
def _built(study: Study, number: int) -> Iterator[tuple[Program, str | None]]:
    """Within its mesh. A proposal comes with its code."""
    keywords = dict(study.choices[number])
    mesh = sources.mesh_for(keywords.pop(MESH), study.device) if MESH in keywords else None
    strategy = keywords.pop(proposals.OPTION) if study.propose else None
    keywords |= {MESH: mesh} if mesh and not strategy else {}
    with jax.set_mesh(mesh) if mesh else nullcontext():
        match study.build(**keywords):
            case (function, tuple() | list() as args) if callable(function):
                program = function, tuple(args)
            case _:
                raise InputError("build must return (function, args).")
        yield _sharded(program, strategy, mesh) if mesh and strategy else (program, None)


def _sharded(program: Program, strategy: str, mesh: Mesh) -> tuple[Program, str]:
    function, args = program
    traced = TracedFunction(function, args)
    signature, arrays = traced.signature, traced.signature.arrays(args)
    paths = signature.traced_of([path for path, _ in jax.tree.leaves_with_path(args)])
    specs = proposals.proposed(traced.jaxpr, paths, strategy, mesh.shape)
    abstract = [
        jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=NamedSharding(mesh, spec))
        for kind, spec in zip(map(jax.typeof, arrays), specs, strict=True)
    ]
    if {*mesh.devices.flat} <= {*jax.devices()}:  # It can be measured, and so keeps its data.
        for place, array in enumerate(arrays):
            if not isinstance(array, jax.ShapeDtypeStruct):
                abstract[place] = jax.device_put(array, abstract[place].sharding)
    code = proposals.code_for(paths, specs, mesh.shape)
    return (signature.jit(traced.rebuilt(traced.jaxpr)), tuple(abstract)), code


def _jitted(function: Any, args: tuple[Any, ...]) -> Program:
    if hasattr(function, "trace"):
        return function, args
    traced = TracedFunction(function, args)
    return traced.signature.jit(traced.rebuilt(traced.jaxpr)), (*traced.signature.arrays(args),)


@contextmanager
def _runnable(study: Study, number: int) -> Iterator[Runnable]:
    sources.require_present(study.where)
    with _built(study, number) as ((function, args), _):
        yield runnable(f"candidate_{number}", function, args)


def _has_half_precision(study: Study, number: int) -> bool:
    with _built(study, number) as (program, _):
        return bool(re.search(r":(bf16|f16|f8)\w*\[", str(TracedFunction(*program).jaxpr)))


def _checksum(*parts: object) -> str:
    return hashlib.sha256(repr([*map(str, parts)]).encode()).hexdigest()[:32]
