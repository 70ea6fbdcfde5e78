"""Keeps a script from changing any file, and from reaching any service.

The best guard is `overlay`, under which every write succeeds and is thrown away. Where the system
does not allow that, `denial` has the kernel refuse all writes, and `shadow` redirects those that
Python makes, so that most scripts still run. A guard stops accidents, and not hostile code.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from tpugraphs.base.errors import InputError
from tpugraphs.scripts.guards import denial, overlay, shadow, sockets

GUARDS = ("overlay", "denial")
PYTHON_ALONE = "python"  # This one is tried only if the user allows it.


def guard(names: Sequence[str], scratch: Path) -> None:
    """Puts this process and its children under the first of these guards that the system offers.

    Args:
        names: the guards to try.
        scratch: a temporary folder that may really be written to.
    """
    by_name: dict[str, Callable[[Path], None]] = {
        "overlay": _overlay,
        "denial": _denial,
        PYTHON_ALONE: _python_alone,
    }
    causes = []
    for name in names:
        try:
            return by_name[name](scratch.resolve())
        except OSError as error:
            causes.append(error.strerror or str(error))
    raise InputError(
        f"was not run, since this system cannot guard your files from it ({'; '.join(causes)}). In "
        "a machine or container that you can throw away, add --unguarded (in Python, unguarded=)."
    )


def _overlay(scratch: Path) -> None:
    overlay.enter(scratch)
    sockets.refuse_services(scratch, has_own_network=True)


def _denial(scratch: Path) -> None:
    denial.deny_outside(scratch)
    _python_alone(scratch)


def _python_alone(scratch: Path) -> None:
    shadow.redirect_into(scratch)
    sockets.refuse_services(scratch, has_own_network=False)
