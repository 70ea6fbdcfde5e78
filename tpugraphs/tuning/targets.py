"""Finding the program that a command line names: a built-in one, or `file.py:name`."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from tpugraphs.errors import InputError, concerning
from tpugraphs.tuning.programs import BUILT_IN, Program


def target_name(target: str) -> str:
    """What its record is called. Also refuses a target that cannot be one, before any work."""
    if target in BUILT_IN:
        return target
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{target}: give file.py:name, or one of: {', '.join(BUILT_IN)}.")
    if not Path(file).expanduser().is_file():
        raise InputError(f"{file}: no such file. Check the path.")
    return f"{Path(file).stem}.{name}"


def load_target(target: str, arguments_name: str | None) -> Program:
    """`name` takes nothing and returns `(function, args)`; or `arguments_name` gives its args."""
    if target in BUILT_IN:
        return BUILT_IN[target]()
    file, _, name = target.rpartition(":")
    module = _import(Path(file).expanduser().resolve())
    program = _member(module, name)
    if arguments_name is not None:
        args = _member(module, arguments_name)
        args = args() if inspect.isfunction(args) else args
        program = program, args if isinstance(args, tuple) else (args,)
    elif callable(program) and _needs_no_arguments(program):
        program = program()
    match program:
        case (function, tuple() | list() as args) if callable(function):
            return function, tuple(args)
    raise InputError(
        f"{name} must take no arguments and return (function, args). To measure {name} itself, "
        "name a tuple of its arguments with --args."
    )


@contextmanager
def running_users_code(target: str) -> Iterator[None]:
    """Keeps what it prints out of the results, and turns its errors into a short message."""
    with concerning(target), redirect_stdout(sys.stderr):
        try:
            yield
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            if target in BUILT_IN:
                raise
            file = Path(target.rpartition(":")[0]).expanduser().resolve()
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f" at line {frame.lineno}" for frame in frames if Path(frame.filename) == file]
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"raised {type(error).__name__}{''.join(lines[-1:])}: {cause}"
            ) from error


def _import(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"_tpugraphs_target_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise InputError("is not a Python file. Give file.py:name.")
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # As for `python file.py`.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _member(module: Any, name: str) -> Any:
    if not hasattr(module, name):
        raise InputError(f"the file defines no {name}. Check the spelling.")
    return getattr(module, name)


def _needs_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True
