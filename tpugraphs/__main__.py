"""The entry point of the `tpugraphs` command. It makes sure that Ctrl-C always stops the process.

Python turns Ctrl-C into a `KeyboardInterrupt`, which can get lost in two places. During an import,
a library may mistake it for a missing module and carry on. And Python ignores any exception in a
callback of the garbage collector, where JAX registers one. In both cases we end the process at
once, without raising. That is safe, because the package writes every file atomically.
"""

import os
import signal
import sys
import threading
import traceback
from types import FrameType
from typing import NoReturn

_INTERRUPTED_STATUS = 128 + signal.SIGINT  # Shells give this status to a process killed by Ctrl-C.
_SECONDS_TO_UNWIND = 2  # After Ctrl-C, the main thread gets this long to clean up.
_STDERR = 2
_SHOW_CURSOR = b"\x1b[?25h"


def run() -> None:
    """Installs the handlers for Ctrl-C, and only then imports and runs the command line."""
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupt)
    sys.unraisablehook = _on_dropped_exception
    from tpugraphs.cli import main

    main()


def _interrupt(_: int, frame: FrameType | None) -> None:
    if _is_importing(frame):
        _stop()
    # Python waits for this thread before it exits, because it is not a daemon. So even if some code
    # swallows the interrupt, the process ends with the status of an interrupted run.
    threading.Thread(target=_stop_after_main_thread).start()
    raise KeyboardInterrupt


def _is_importing(frame: FrameType | None) -> bool:
    files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    return any("importlib._bootstrap" in file for file in files)


def _on_dropped_exception(dropped: "sys.UnraisableHookArgs") -> None:
    if isinstance(dropped.exc_value, KeyboardInterrupt):
        _stop()
    sys.__unraisablehook__(dropped)


def _stop_after_main_thread() -> None:
    threading.main_thread().join(_SECONDS_TO_UNWIND)
    _stop()


def _stop() -> NoReturn:
    """Ends the process at once, and cleans up nothing except the terminal's cursor."""
    if os.isatty(_STDERR):
        os.write(_STDERR, _SHOW_CURSOR + b"\n")  # A progress bar hides the cursor.
    os._exit(_INTERRUPTED_STATUS)


if __name__ == "__main__":
    run()
