"""Caches the partitioned module of each published step, since partitioning one takes seconds."""

import json
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import grimp

import tpugraphs as tg
from tpugraphs.base.cache import Cache, key_of
from tpugraphs.compiler.backend import Source
from tpugraphs.compiler.sources import compiler_for, source_of
from tpugraphs.hardware.slices import Slice
from tpugraphs.xla import messages, protos

# A module is made by these, and by all that they import.
_MAKERS = (
    "tpugraphs.programs.transformer.model",
    "tpugraphs.programs.meshes",
    source_of.__module__,
)


def partitioned_module(
    description: str, build: Callable[[], Sequence[Any]], devices: int, cluster: Slice
) -> Source:
    """Returns one device's module of a program.

    Args:
        description: all that decides the program, besides our code.
        build: returns a sequence that starts with the program's function and its arguments.
        devices: how many devices the program is split over.
        cluster: the slice that it runs on.
    """
    modules = Cache("benchmarks/steps")
    route = compiler_for(cluster, devices).route
    key = key_of(_code_checksum(), description, cluster.device.name, route)
    content = modules.read(key, zlib.decompress)
    if content is None:
        function, args, *_ = build()
        content = _encode(source_of(function, args, cluster))
        modules.write(key, zlib.compress(content))
    return _decode(content)


def files_that_make_a_module() -> list[Path]:
    """Returns the benchmarks' programs, the table of devices, and all that the makers import."""
    imports = grimp.build_graph("tpugraphs", cache_dir=None)
    names = set(_MAKERS).union(*(imports.find_upstream_modules(name) for name in _MAKERS))
    specs = [find_spec(name) for name in sorted(names)]
    sources = [Path(spec.origin) for spec in specs if spec and spec.origin]
    here = Path(__file__).parent
    programs = sorted([*here.glob("*.py"), *here.with_name("models").glob("*.py")])
    return [*programs, Path(tg.__file__).parent / "hardware/devices.toml", *sources]


@cache
def _code_checksum() -> str:
    libraries = [version(name) for name in ("flax", "jax", "jaxlib", "optax")]
    return key_of(*libraries, *(path.read_bytes() for path in files_that_make_a_module()))


def _encode(source: Source) -> bytes:
    """Returns a line of JSON with the source's other fields, and then its module."""
    module, *fields = source
    return b"%b\n%b" % (json.dumps(fields).encode(), module.SerializeToString())


def _decode(content: bytes) -> Source:
    header, _, module = content.partition(b"\n")
    source = Source(messages.parse_trusted(protos.HloModuleProto, module), *json.loads(header))
    return source._replace(mesh=tuple(source.mesh), axis_names=tuple(source.axis_names))
