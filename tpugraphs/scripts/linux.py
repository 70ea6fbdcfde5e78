"""Calls into Linux's C library, for the few system calls that Python's `os` lacks."""

import ctypes
import os
import signal
import sys

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
_SET_NO_NEW_PRIVILEGES = 38

_library = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | None) -> int:
    """Calls a function of the C library, and raises `OSError` if it fails."""
    # A plain `int` would be passed in 32 bits, and leave the rest of its register undefined.
    widened = [ctypes.c_long(it) if isinstance(it, int) else it for it in arguments]
    result = getattr(_library, function)(*widened)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def adopt_orphans() -> None:
    """Keeps every descendant in this process's tree, even one that has made itself a daemon."""
    _control(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends."""
    _control(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def renounce_privileges() -> None:
    """Makes sure that no program which this process starts gains rights, as `sudo` would."""
    _control(_SET_NO_NEW_PRIVILEGES, 1)


def _control(option: int, value: int) -> None:
    if sys.platform == "linux":
        call("prctl", option, value, 0, 0, 0)
