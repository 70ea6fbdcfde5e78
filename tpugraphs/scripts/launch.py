"""The main function of a script's process, which guards the process and then runs the script.

Nothing here imports JAX. The script does that itself, so that the variables which it sets first,
such as `JAX_ENABLE_X64`, take effect as they would in a real run.
"""

import errno
import faulthandler
import json
import runpy
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from wrapt import register_post_import_hook

from tpugraphs.base.errors import InputError, cause_of
from tpugraphs.scripts import guards, linux
from tpugraphs.scripts.request import Channels, Request

STACK_SIGNAL = signal.SIGUSR2
_NETWORK_ERRORS = (errno.ENETUNREACH, errno.ECONNREFUSED, errno.EHOSTUNREACH, -2, -3)
_WRITING_ERRORS = (errno.EROFS, errno.EACCES, errno.ENOSPC, errno.EXDEV)


def main() -> NoReturn:
    """Runs the request that the command line names. The other arguments are the `Channels`."""
    request_file = Path(sys.argv[1])
    request = Request.load(request_file)
    channels = Channels(*map(int, sys.argv[2:]))
    faulthandler.register(STACK_SIGNAL, channels.stack, all_threads=False)
    try:
        guards.guard(request.guards, scratch=request_file.parent)
    except InputError as error:
        _fail(channels, str(error))
    linux.die_with_parent()

    endings: list[Callable[[], None]] = []

    def start_watching(_: object) -> None:
        from tpugraphs.scripts.watching import Watcher

        endings.append(Watcher(request, channels).on_end)

    register_post_import_hook(start_watching, "jax")
    try:
        _run(request)
    except SystemExit as ending:
        if ending.code:
            _fail(channels, f"exited before its step, with {ending.code!r}.")
    except BaseException as error:
        # In a user's own namespace, an overlay cannot copy what has another owner or group.
        if "overlay" in request.guards and errno.EOVERFLOW in _error_numbers(error):
            channels.answer(json.dumps({"needs_no_overlay": True}))
        _print_traceback(error)
        _fail(channels, f"raised {cause_of(error).rstrip('.')}.{_hint_for(error)}")
    for on_end in endings:
        on_end()
    _fail(channels, "ended without importing JAX, so it has no step to estimate.")


def _run(request: Request) -> None:
    """Runs the script as `python` or `python -m` would."""
    sys.argv = [request.path, *request.args]
    if request.is_module:
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(request.path, run_name="__main__", alter_sys=True)
    else:
        path = Path(request.path).absolute()
        sys.path.insert(0, str(path.resolve().parent))
        runpy.run_path(str(path), run_name="__main__")


def _print_traceback(error: BaseException) -> None:
    """Prints an error as Python would have, without the frames that led to the script."""
    start = error.__traceback__
    while start and start.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        start = start.tb_next
    traceback.print_exception(type(error), error, start)
    sys.stderr.flush()


def _error_numbers(error: BaseException | None) -> Iterator[int | None]:
    """Yields the `errno` of an error, and of each that led to it."""
    while error:
        yield getattr(error, "errno", None)
        error = error.__cause__ or error.__context__


def _hint_for(error: BaseException) -> str:
    """Returns a sentence on the guard, if that is what may have caused an error."""
    for number in _error_numbers(error):
        if number in _NETWORK_ERRORS:
            return " A script has no network here. Give it local or made-up data, and local paths."
        if number in _WRITING_ERRORS:
            return " The guard on your files may be the cause. Turn off what the script saves."
    return ""


def _fail(channels: Channels, cause: str) -> NoReturn:
    channels.answer(json.dumps({"failure": cause.encode(errors="replace").decode()}))
