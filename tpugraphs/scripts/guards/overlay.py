"""Gives a process a throwaway copy of all files and a network of its own, with Linux's namespaces.

Every mount is first made read-only. Folders are then covered with overlays, which show the real
files and keep all changes in memory. So a folder that cannot be covered is still safe.
"""

import fcntl
import os
import re
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

from tpugraphs.scripts import linux

_NEW_MOUNTS = 0x20000
_NEW_USERS = 0x10000000
_NEW_NETWORK = 0x40000000
_MOUNT_SETATTR = 442  # The system call has this number on all processors.
_CURRENT_FOLDER = -100
_RECURSIVELY = 0x8000
_READ_ONLY = 1
_PRIVATE = 1 << 18  # A private mount passes no later mount on to the rest of the system.
_SET_INTERFACE_FLAGS = 0x8914
_INTERFACE_UP = 1
_NOT_FILES = (Path("/proc"), Path("/sys"), Path("/dev"))


def enter(scratch: Path) -> None:
    """Moves this process into the namespaces. It must have only one thread.

    Raises:
        OSError: if the system does not allow it. The process is then unchanged.
    """
    if sys.platform != "linux":
        raise OSError("it is not Linux")
    # Entering cannot be undone, and some systems refuse only a later step. So a fork tries first.
    trial = os.fork()
    if not trial:
        try:
            _enter(scratch)
            os._exit(0)
        finally:
            os._exit(1)
    _, status = os.waitpid(trial, 0)
    if status:
        raise OSError("it allows no mount namespace with overlays")
    _enter(scratch)


def _enter(scratch: Path) -> None:
    working_folder = Path.cwd()
    changes = scratch / "changes"
    changes.mkdir(exist_ok=True)
    is_privileged = _unshare()
    _raise_loopback()
    attributes = struct.pack("QQQQ", _READ_ONLY, 0, _PRIVATE, 0)
    linux.call(
        "syscall", _MOUNT_SETATTR, _CURRENT_FOLDER, b"/", _RECURSIVELY, attributes, len(attributes)
    )

    mounts = _mount_points()
    folders = _coverable_in(Path("/"), mounts)
    if not is_privileged:
        # An overlay cannot copy up a folder of another owner, so these get overlays of their own.
        for users_folder in (Path.home().resolve(), working_folder):
            folders += _coverable_in(users_folder, mounts)
    folders = sorted({*folders, Path("/dev/shm")})
    # An overlay hides what lies below it, so every layer is opened before any is mounted.
    lower_layers = {folder: _opened(folder) for folder in folders if folder.is_dir()}
    _mount("tmpfs", changes, "size=25%")
    layers = _opened(changes)
    renaming = "redirect_dir=on" if is_privileged else "userxattr"
    for number, (folder, lower) in enumerate(lower_layers.items()):
        with suppress(OSError):  # Some file systems take no overlay, and stay read-only.
            _cover(folder, lower, layers / str(number), renaming)

    os.chdir(working_folder)  # The process still stands in the folder below the overlay.
    (scratch / "is-writable").touch()  # This fails if no overlay could be mounted.
    linux.renounce_privileges()


def _unshare() -> bool:
    """Makes the namespaces, and says whether that was possible without a new one for users."""
    with suppress(PermissionError):
        linux.call("unshare", _NEW_MOUNTS | _NEW_NETWORK)
        return True
    user = os.getuid()
    group = os.getgid()
    linux.call("unshare", _NEW_MOUNTS | _NEW_NETWORK | _NEW_USERS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return False


def _raise_loopback() -> None:
    """Lets the script's own processes reach each other. Nothing else is on their network."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))


def _mount_points() -> list[Path]:
    def unescaped(field: bytes) -> bytes:
        return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)

    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return [Path(os.fsdecode(unescaped(line.split()[4]))) for line in lines]


def _coverable_in(folder: Path, mounts: list[Path]) -> list[Path]:
    """Returns the largest folders within this one with no mount for an overlay to hide."""
    if folder in _NOT_FILES or folder.is_symlink() or not folder.is_dir():
        return []
    if not any(mount != folder and mount.is_relative_to(folder) for mount in mounts):
        return [folder]
    children = sorted(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) else []
    return [inner for child in children for inner in _coverable_in(child, mounts)]


def _opened(folder: Path) -> Path:
    """Returns a path that leads to this very folder, whatever is later mounted above it."""
    return Path(f"/proc/self/fd/{os.open(folder, os.O_PATH)}")


def _cover(folder: Path, lower: Path, layers: Path, options: str) -> None:
    upper = layers / "upper"
    work = layers / "work"
    upper.mkdir(parents=True)
    work.mkdir()
    upper.chmod(lower.stat().st_mode)
    _mount("overlay", folder, f"lowerdir={lower},upperdir={upper},workdir={work},{options}")


def _mount(file_system: str, folder: Path, options: str) -> None:
    name = file_system.encode()
    linux.call("mount", name, os.fsencode(folder), name, 0, options.encode())
