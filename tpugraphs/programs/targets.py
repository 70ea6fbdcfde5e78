"""The programs that a command line can name: a built-in one, or `file.py:name`."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpugraphs.base.errors import InputError, cause_of, concerning
from tpugraphs.base.parts import import_file, member_of
from tpugraphs.data.profile_forms import form_of

FunctionCall = tuple[Callable[..., Any], tuple[Any, ...]]  # A function and its arguments.


def mlp(batch: int, widths: tuple[int, ...]) -> FunctionCall:
    def forward(weights: list[Array], x: Array) -> Array:
        for matrix in weights:
            x = jnp.tanh(x @ matrix)
        return x

    *weights, x = _random(*pairwise(widths), (batch, widths[0]))
    return forward, (weights, x)


def cnn(batch: int, side: int, channels: tuple[int, ...]) -> FunctionCall:
    def forward(kernels: list[Array], head: Array, x: Array) -> Array:
        for depth, kernel in enumerate(kernels):
            stride = 1 + depth % 2
            x = jax.lax.conv_general_dilated(
                x, kernel, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jnp.maximum(x, 0)
        return x.mean(axis=(1, 2)) @ head

    shapes = [(3, 3, *pair) for pair in pairwise(channels)]
    *kernels, head, x = _random(*shapes, (channels[-1], 10), (batch, side, side, channels[0]))
    return forward, (kernels, head, x)


def attention(batch: int, length: int, width: int, heads: int) -> FunctionCall:
    def forward(weights: list[Array], x: Array) -> Array:
        query, key, value = ((x @ w).reshape(batch, length, heads, -1) for w in weights[:3])
        logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) / (width // heads) ** 0.5
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits), value)
        return x + mixed.reshape(x.shape) @ weights[3]

    *weights, x = _random(*[(width, width)] * 4, (batch, length, width))
    return forward, (weights, x)


def _random(*shapes: tuple[int, ...]) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.normal(0, 0.1, shape).astype(np.float32) for shape in shapes]


BUILT_IN: dict[str, Callable[[], FunctionCall]] = {
    "mlp-small": partial(mlp, 256, (128, 256, 256, 64)),
    "mlp-medium": partial(mlp, 64, (512, 512, 256, 512, 128)),
    "mlp-large": partial(mlp, 1024, (256, 128, 512, 128, 256, 32)),
    "cnn-small": partial(cnn, 8, 16, (8, 16, 32)),
    "cnn-medium": partial(cnn, 16, 24, (4, 16, 16, 32)),
    "cnn-large": partial(cnn, 16, 32, (8, 32, 32, 64)),
    "attention-small": partial(attention, 4, 64, 64, 4),
    "attention-medium": partial(attention, 8, 96, 96, 4),
    "attention-large": partial(attention, 4, 192, 128, 8),
}
PRESETS = ("llama-1b", "llama-8b", "llama-70b", "llama-405b")  # Of a `Transformer`.


@dataclass(frozen=True)
class FileFunction:
    """A function of a file, which is imported wherever it is called."""

    path: Path
    name: str

    @property
    def __wrapped__(self) -> Any:
        if str(self.path.parent) not in sys.path:  # As for `python file.py`.
            sys.path.insert(0, str(self.path.parent))
        return member_of(import_file(self.path), self.name)

    def __call__(self, **keywords: Any) -> Any:
        return self.__wrapped__(**keywords)


def file_function(target: str) -> FileFunction:
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        known = ", ".join([*BUILT_IN, *PRESETS])
        raise InputError(f"{target}: give file.py:name, or one of: {known}.")
    if not (path := Path(file).expanduser()).is_file():
        raise InputError(f"{file}: no such file. Check the path.")
    return FileFunction(path.resolve(), name)


def build_of(target: str) -> Callable[..., Any]:
    """It takes options as keywords, and returns a function, its arguments, and perhaps its work."""
    if is_transformer(target):
        from tpugraphs.programs.transformer.model import Transformer, presets

        return (presets()[target] if target in PRESETS else Transformer.from_config(target)).build
    build = file_function(target)
    with running_users_code(target):
        if not callable(build.__wrapped__):
            raise InputError(f"{build.name} is no function.")
    return build


def is_transformer(target: str) -> bool:
    """A preset, a `config.json`, or its folder."""
    path = Path(target).expanduser()
    is_config = path.suffix.lower() == ".json" and not form_of(path)
    return target in PRESETS or is_config or os.path.isfile(path / "config.json")  # noqa: PTH113


def is_built_in(target: str) -> bool:
    return target in BUILT_IN or target in PRESETS


def target_name(target: str) -> str:
    """What its record is called. Also refuses a target that cannot be one, before any work."""
    if is_built_in(target):
        return target
    if is_transformer(target):
        path = Path(target).expanduser().resolve()
        return path.parent.name if path.name == "config.json" else path.name.removesuffix(".json")
    return f"{Path(target.rpartition(':')[0]).stem}.{file_function(target).name}"


def target_names(targets: Iterable[str]) -> dict[str, str]:
    names = {target: target_name(target) for target in targets}
    if len({*names.values()}) < len(names):
        raise InputError("two targets would get the same file. Rename a file or a function.")
    return names


def load_target(target: str, arguments_name: str | None) -> FunctionCall:
    return load_with_work(target, arguments_name)[:2]


def load_with_work(
    target: str, arguments_name: str | None, **keywords: Any
) -> tuple[Callable[..., Any], tuple[Any, ...], Any]:
    """`name` returns `(function, args)`, and perhaps its work; or `arguments_name` gives its args.

    Whichever of them makes the args takes the keywords: any `mesh`, and the user's options.
    """
    if is_transformer(target):
        return _called(build_of(target), keywords)
    if target in BUILT_IN:
        if keywords:
            raise InputError("is not sharded, so it takes no --mesh, and has no --option.")
        return *BUILT_IN[target](), None
    named = file_function(target)
    program, name = named.__wrapped__, named.name
    if arguments_name is not None:
        args = FileFunction(named.path, arguments_name).__wrapped__
        args = _called(args, keywords) if inspect.isfunction(args) else args
        program = program, args if isinstance(args, tuple) else (args,)
    elif callable(program) and (keywords or _takes(program)):
        program = _called(program, keywords)
    elif callable(program) and _takes(program, mesh=None):
        raise InputError(f"{name} takes a mesh. Give one to estimate, as in --mesh data=4,model=2.")
    if built := unpacked(program):
        return built
    raise InputError(
        f"{name} must take no arguments and return (function, args). To measure {name} itself, "
        "name a tuple of its arguments with --args."
    )


def unpacked(built: Any) -> tuple[Callable[..., Any], tuple[Any, ...], Any] | None:
    """The function, arguments and any work that a user's code has returned, if it has."""
    match built:
        case (function, tuple() | list() as args, *work) if callable(function) and not work[1:]:
            return function, tuple(args), [*work, None][0]
    return None


@contextmanager
def running_users_code(target: str) -> Iterator[None]:
    """Keeps what it prints out of the results, and turns its errors into a short message."""
    with concerning(target), redirect_stdout(sys.stderr):
        try:
            yield
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            if target in BUILT_IN:  # A sharded one can fail on the user's mesh.
                raise
            raise InputError(f"raised {cause_of(error)}") from error


def _called(maker: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    others = {name: value for name, value in keywords.items() if name != "mesh"}
    if not keywords or _takes(maker, **keywords):
        return maker(**keywords)
    if "mesh" in keywords and _takes(maker, keywords["mesh"], **others):
        return maker(keywords["mesh"], **others)
    taken = ", ".join(inspect.signature(maker).parameters) or "nothing"
    raise InputError(f"is given {', '.join(keywords)}, but what makes its arguments takes {taken}.")


def _takes(function: Any, *args: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **keywords)
    except (TypeError, ValueError):
        return False
    return True
