"""Where an op comes from: the user's line and module, and the pass of a gradient that it is in."""

import linecache
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple, TypeVar

from tpugraphs.xla import protos
from tpugraphs.xla.messages import text

_Entry = TypeVar("_Entry")

# The files of frameworks and of Python itself, which an op is never blamed on.
_FRAMEWORK_FILE = re.compile(
    r"-packages/(jax|flax|equinox|keras|keras_hub|optax|haiku|chex|einops|jaxtyping|optree)/"
    r"|/lib/python[\d.]+/\w+\.py$|^<frozen"
)
# The files of this library's built-in programs, which count as the user's.
_BUILT_IN_PROGRAM_FILE = re.compile(r"tpugraphs/programs/(targets|\w+/(?!setup|matmuls)\w+)\.py$")
# The files from which this library traces a program. Frames beyond them are no part of it.
_TRACER_FILE = re.compile(r"tpugraphs/(xla|compiler|scripts)/")
# The frameworks that put their modules' names into an op's scope, so that no class need be named.
_NAMES_ITS_MODULES = re.compile(r"-packages/(flax/linen|keras|haiku)/")
# The scopes that JAX and Equinox put among the user's. The first alternative is the empty scope.
_FRAMEWORK_SCOPE = re.compile(
    r"|while|body|cond|body_pred|scan|branch_\d+_fun|checkpoint|rematted_computation|remat\d?"
    r"|shard_map|(closed|core|custom_[a-z]+)_call\w*|tpugraphs_\w+|eqx\..*|.*->.*"
    r"|\w+_splash|splash_m[hq]a_\w+|flash_mha_\w+"
)
# A `jit(name)`, the brackets of a transformation such as `jvp(...)`, and a Pallas kernel's name.
_SCOPE_WRAPPER = re.compile(r"p?jit\([^()]*\)|\w+\(|\)|[^/]+/(?=pallas_call$)")
# The pass of a gradient, by its sign in a scope. The first sign that is present decides.
_PASSES = {"rematted_computation": "recomputation", "transpose(": "backward", "jvp(": "forward"}


class Origin(NamedTuple):
    """Where in the user's program an op was made. Each part is None if the program does not say.

    Attributes:
        source: the user's "file:line".
        owner: the user's innermost class, or else "function()".
        scope: JAX's name for the op, as in "jit(step)/transpose(jvp(Net))/Dense_0/dot_general".
    """

    source: str | None = None
    owner: str | None = None
    scope: str | None = None

    @property
    def module(self) -> str | None:
        """The path of the user's module: the owner, and then the scopes that the user named.

        A function is left out where there are such scopes.

        >>> Origin(None, "loss()", "jit(step)/transpose(jvp(Net))/while/body/Dense_0/mul").module
        'Net/Dense_0'
        >>> Origin(None, "Block", "jit(step)/jvp(eqx.nn.Linear)/gate/mul").module
        'Block/gate'
        """
        scopes = _users_scopes(self.scope or "")
        if not scopes:
            return self.owner or None
        if _is_class(self.owner):
            return f"{self.owner}/{scopes}"
        return scopes

    @property
    def gradient_pass(self) -> str | None:
        """The op's pass: "forward", "backward" or "recomputation", or None outside a gradient."""
        scope = self.scope or ""
        for sign, name in _PASSES.items():
            if sign in scope:
                return name
        return None

    def within(self, call: "Origin") -> "Origin":
        """Returns this origin, completed from that of the call that the op was inlined from.

        A function is lowered once, so its ops alone say nothing of each call of it.
        """
        scope = self.scope or ""
        if call.scope and not scope.startswith(call.scope):
            scope = f"{call.scope}/{scope}"
        owner = self.owner
        if call.owner and not _is_class(owner):
            owner = call.owner
        return Origin(self.source or call.source, owner, scope or None)


class _Frame(NamedTuple):
    file: str
    line: int
    function: str  # The qualified name, as in "Block.__call__.<locals>.step".


class Origins:
    """Reads origins from the metadata of a module's instructions, and its table of `stacks`."""

    def __init__(self, stacks: protos.Stacks) -> None:
        self._stacks = stacks
        self._text = cache(text)
        self._source_and_owner = cache(self._find_source_and_owner)
        self._has_named_modules = any(
            _NAMES_ITS_MODULES.search(text(file)) for file in stacks.files
        )

    def __call__(self, metadata: protos.Metadata) -> Origin:
        """Returns the origin of the instruction that has this metadata."""
        source, owner = self._source_and_owner(metadata.stack_frame)
        if not source:
            file = self._text(metadata.source_file)
            if file and _may_be_blamed(file):
                source = f"{file}:{metadata.source_line}"
        return Origin(source, owner, self._text(metadata.op_name) or None)

    def _find_source_and_owner(self, frame_id: int) -> tuple[str | None, str | None]:
        """Prefers the user's own files to an installed model's. A framework's never count."""
        blamable = [frame for frame in self._frames(frame_id) if _may_be_blamed(frame.file)]
        users_frames = [frame for frame in blamable if _is_users_file(frame.file)]
        frames = users_frames or blamable
        if not frames:
            return None, None
        innermost = frames[0]
        return f"{innermost.file}:{innermost.line}", self._owner(frames)

    def _owner(self, frames: Sequence[_Frame]) -> str | None:
        """Returns the innermost class among the frames, or else the innermost named function."""
        names: list[str] = []
        for frame in frames:
            names += reversed(frame.function.split(".<locals>."))
        if not self._has_named_modules:
            for name in names:
                if "." in name:  # It is a method.
                    return name.split(".")[-2]
        for name in names:
            if name and not name.startswith("<"):  # That leaves out "<lambda>" and "<module>".
                return f"{name}()"
        return None

    def _frames(self, frame_id: int) -> Iterator[_Frame]:
        """Yields a stack's frames from the innermost, as far as this library's call of it."""
        stacks = self._stacks
        for _ in stacks.frames:  # This limits the walk, since a damaged table may form a circle.
            frame = _entry(stacks.frames, frame_id)
            if frame is None:
                return
            location = _entry(stacks.locations, frame.location)
            if location is None:
                return
            file = self._text(_entry(stacks.files, location.file) or b"").replace("\\", "/")
            if not file or _TRACER_FILE.search(file):
                return
            function = self._text(_entry(stacks.functions, location.function) or b"")
            yield _Frame(file, location.line, function)
            frame_id = frame.parent


def line_checksums(sources: Iterable[str | None]) -> dict[str, int]:
    """Returns a checksum of the code at each "file:line" that is on this machine.

    A line can be recognised by its checksum after an edit has moved it.
    """
    checksums = {}
    for source in dict.fromkeys(sources):
        match = re.fullmatch(r"(.+\.py):(\d{1,9})", source or "")
        if not match:
            continue
        file, line = match.groups()
        if os.path.isfile(file):  # noqa: PTH113 - `Path.is_file` raises for an overlong name.
            code = linecache.getline(file, int(line))
            checksums[match[0]] = zlib.crc32(code.encode())
    return checksums


def _entry(table: Sequence[_Entry], entry_id: int) -> _Entry | None:
    """Returns an entry of a table whose ids start at 1, or None if it has no such entry."""
    return table[entry_id - 1] if 0 < entry_id <= len(table) else None


def _is_class(owner: str | None) -> bool:
    if not owner:
        return False
    return not owner.endswith("()")


def _is_users_file(file: str) -> bool:
    return "-packages" not in file or bool(_BUILT_IN_PROGRAM_FILE.search(file))


@cache
def _may_be_blamed(file: str) -> bool:
    if "tpugraphs/programs/" in file:
        return bool(_BUILT_IN_PROGRAM_FILE.search(file))
    return not _FRAMEWORK_FILE.search(file) and not _TRACER_FILE.search(file)


@lru_cache(1 << 14)
def _users_scopes(scope: str) -> str:
    """Returns the parts of a scope that the user named, joined by slashes."""
    first_scope, _, _ = scope.partition(";")  # Ops that XLA merged list all of their scopes.
    *names, _primitive = _SCOPE_WRAPPER.sub("", first_scope).split("/")
    users_names = [name for name in names if not _FRAMEWORK_SCOPE.fullmatch(name)]
    return "/".join(dict.fromkeys(users_names))  # A recomputed op has its scopes twice.
