"""The programs that a command line can name, which are called *targets*.

A target is a built-in program, a transformer's preset or `config.json`, or a user's `file.py:name`.
"""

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
from tpugraphs.base.files import StrPath
from tpugraphs.base.parts import import_file, member_of
from tpugraphs.data.profile_forms import form_of
from tpugraphs.programs.entry_points import refuse_entry_point

FunctionCall = tuple[Callable[..., Any], tuple[Any, ...]]  # A function and its arguments.
# The same, and then the work that one call does, which is None unless the program states it.
CallWithWork = tuple[Callable[..., Any], tuple[Any, ...], Any]


def mlp(batch: int, widths: tuple[int, ...]) -> FunctionCall:
    """Returns a multilayer perceptron with these widths, and random arguments for it."""

    def forward(weights: list[Array], x: Array) -> Array:
        for matrix in weights:
            x = jnp.tanh(x @ matrix)
        return x

    *weights, x = _random(*pairwise(widths), (batch, widths[0]))
    return forward, (weights, x)


def cnn(batch: int, side: int, channels: tuple[int, ...]) -> FunctionCall:
    """Returns a convolutional classifier of square images, and random arguments for it."""

    def forward(kernels: list[Array], head: Array, x: Array) -> Array:
        for depth, kernel in enumerate(kernels):
            stride = 1 + depth % 2
            x = jax.lax.conv_general_dilated(
                x, kernel, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jnp.maximum(x, 0)
        return x.mean(axis=(1, 2)) @ head

    kernel_shapes = [(3, 3, inputs, outputs) for inputs, outputs in pairwise(channels)]
    head_shape = (channels[-1], 10)
    *kernels, head, x = _random(*kernel_shapes, head_shape, (batch, side, side, channels[0]))
    return forward, (kernels, head, x)


def attention(batch: int, length: int, width: int, heads: int) -> FunctionCall:
    """Returns a residual self-attention layer, and random arguments for it."""

    def forward(weights: list[Array], x: Array) -> Array:
        query, key, value = (
            (x @ matrix).reshape(batch, length, heads, -1) for matrix in weights[:3]
        )
        logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) / (width // heads) ** 0.5
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits), value)
        return x + mixed.reshape(x.shape) @ weights[3]

    matrix_shapes = [(width, width)] * 4
    *weights, x = _random(*matrix_shapes, (batch, length, width))
    return forward, (weights, x)


def _random(*shapes: tuple[int, ...]) -> list[np.ndarray]:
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
# The names of `Transformer`'s presets.
PRESETS = ("llama-1b", "llama-8b", "llama-70b", "llama-405b")


@dataclass(frozen=True)
class FileFunction:
    """A function in a file. It holds only their names, and imports the file where it is called."""

    path: Path
    name: str

    @property
    def __wrapped__(self) -> Any:
        """The object that the file defines under this name."""
        if str(self.path.parent) not in sys.path:  # `python file.py` would put it there too.
            sys.path.insert(0, str(self.path.parent))
        return member_of(import_file(self.path), self.name)

    def __call__(self, **keywords: Any) -> Any:
        return self.__wrapped__(**keywords)


def file_function(target: str) -> FileFunction:
    """Returns the function that `file.py:name` names, without importing the file."""
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        known = ", ".join([*BUILT_IN, *PRESETS])
        raise InputError(f"{target}: give file.py:name, or one of: {known}.")
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"{file}: no such file. Check the path.")
    return FileFunction(path.resolve(), name)


def build_of(target: str) -> Callable[..., Any]:
    """Returns a target's builder.

    The builder takes options as keywords. It returns a function, its arguments, and perhaps the
    work that a call does.
    """
    if is_transformer(target):
        from tpugraphs.programs.transformer.model import Transformer, presets

        transformer = presets()[target] if target in PRESETS else Transformer.from_config(target)
        return transformer.build
    build = file_function(target)
    with running_users_code(target):
        refuse_entry_point(build.path, build.name)
        if not callable(build.__wrapped__):
            raise InputError(f"{build.name} is no function.")
    return build


def is_transformer(target: str) -> bool:
    """Says whether a target is a transformer's preset, its `config.json`, or that file's folder."""
    path = Path(target).expanduser()
    is_config = path.suffix.lower() == ".json" and not form_of(path)
    return target in PRESETS or is_config or os.path.isfile(path / "config.json")  # noqa: PTH113


def is_built_in(target: str) -> bool:
    """Says whether a target comes with this library, and so needs no file."""
    return target in BUILT_IN or target in PRESETS


def target_name(target: str) -> str:
    """Returns the name of a target's record, and refuses a malformed target before any work."""
    if is_built_in(target):
        return target
    if is_transformer(target):
        return config_name(target)
    file, _, _ = target.rpartition(":")
    return f"{Path(file).stem}.{file_function(target).name}"


def config_name(config: StrPath) -> str:
    """Returns the name of the model that a `config.json`, or the folder of one, describes."""
    path = Path(config).expanduser().resolve()
    return path.parent.name if path.name == "config.json" else path.name.removesuffix(".json")


def target_names(targets: Iterable[str]) -> dict[str, str]:
    """Returns the name of each target's record, and checks that no two are the same."""
    names = {target: target_name(target) for target in targets}
    if len(set(names.values())) < len(names):
        raise InputError("two targets would get the same file. Rename a file or a function.")
    return names


def load_target(target: str, arguments_name: str | None) -> FunctionCall:
    """Returns a target's function and arguments, as `load_with_work` finds them."""
    function, args, _ = load_with_work(target, arguments_name)
    return function, args


def load_with_work(target: str, arguments_name: str | None, **keywords: Any) -> CallWithWork:
    """Returns a target's function, its arguments, and the work that it states.

    Args:
        target: the program. In `file.py:name`, `name` is a builder that returns `(function, args)`
            and perhaps the work, unless `arguments_name` is given.
        arguments_name: the name of the arguments in the same file, or of a function that makes
            them. With it, the target names the function itself.
        **keywords: any `mesh`, and the user's options. They go to whatever makes the arguments.
    """
    if is_transformer(target):
        return _call_builder(build_of(target), keywords)
    if target in BUILT_IN:
        if keywords:
            raise InputError("is not sharded, so it takes no --mesh, and has no --option.")
        function, args = BUILT_IN[target]()
        return function, args, None
    return _load_from_file(file_function(target), arguments_name, keywords)


def _load_from_file(
    source: FileFunction, arguments_name: str | None, keywords: dict[str, Any]
) -> CallWithWork:
    name = source.name
    if arguments_name is None:
        refuse_entry_point(source.path, name)
    member = source.__wrapped__
    if arguments_name is not None:
        built = (member, _load_arguments(FileFunction(source.path, arguments_name), keywords))
    elif callable(member) and (keywords or _accepts(member)):
        built = _call_builder(member, keywords)
    elif callable(member) and _accepts(member, mesh=None):
        raise InputError(f"{name} takes a mesh. Give one to estimate, as in --mesh data=4,model=2.")
    else:  # The file may hold the pair of a function and its arguments itself.
        built = member
    call = unpacked(built)
    if call is None:
        raise InputError(
            f"{name} must take no arguments and return (function, args). To measure {name} itself, "
            "name a tuple of its arguments with --args."
        )
    return call


def _load_arguments(source: FileFunction, keywords: dict[str, Any]) -> tuple[Any, ...]:
    args = source.__wrapped__
    if inspect.isfunction(args):
        args = _call_builder(args, keywords)
    return args if isinstance(args, tuple) else (args,)


def unpacked(built: Any) -> CallWithWork | None:
    """Returns the function, arguments and work that a builder returned, or None if it did not."""
    match built:
        case (function, tuple() | list() as args) if callable(function):
            return function, tuple(args), None
        case (function, tuple() | list() as args, work) if callable(function):
            return function, tuple(args), work
    return None


@contextmanager
def running_users_code(target: str) -> Iterator[None]:
    """Keeps what a user's code prints out of the results, and turns its errors into short ones."""
    with concerning(target), redirect_stdout(sys.stderr):
        try:
            yield
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            # A preset is not among these, since it can fail on the user's mesh.
            if target in BUILT_IN:
                raise
            raise InputError(f"raised {cause_of(error)}") from error


def _call_builder(builder: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """Calls a builder with the keywords. One that has no `mesh` gets it as its first argument."""
    if not keywords or _accepts(builder, **keywords):
        return builder(**keywords)
    options = {name: value for name, value in keywords.items() if name != "mesh"}
    if "mesh" in keywords and _accepts(builder, keywords["mesh"], **options):
        return builder(keywords["mesh"], **options)
    taken = ", ".join(inspect.signature(builder).parameters) or "nothing"
    raise InputError(f"is given {', '.join(keywords)}, but what makes its arguments takes {taken}.")


def _accepts(function: Any, *args: Any, **keywords: Any) -> bool:
    """Says whether a function's signature allows a call with these arguments."""
    try:
        inspect.signature(function).bind(*args, **keywords)
    except (TypeError, ValueError):
        return False
    return True
