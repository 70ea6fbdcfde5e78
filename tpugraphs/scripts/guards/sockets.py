"""Keeps Python's sockets from reaching a service, where the kernel's guard does not cover them."""

import errno
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any


def refuse_services(scratch: Path, *, has_own_network: bool) -> None:
    """Lets this process's sockets reach only its own processes.

    Args:
        scratch: the temporary folder, in which Python's `multiprocessing` makes its sockets.
        has_own_network: whether a namespace already cuts off all addresses that are not files.
    """

    def is_allowed(family: int, address: Any) -> bool:
        if family != socket.AF_UNIX:
            return has_own_network
        path = os.fsdecode(address)
        return has_own_network if path.startswith("\0") else Path(path).is_relative_to(scratch)

    def checked(method: Callable[..., Any]) -> Callable[..., Any]:
        def send(sender: socket.socket, *args: Any) -> Any:
            if not is_allowed(sender.family, args[-1]):
                raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))
            return method(sender, *args)

        return send

    for name in ("connect", "connect_ex", "sendto"):  # Each takes the address last.
        setattr(socket.socket, name, checked(getattr(socket.socket, name)))
