"""Has the kernel refuse a process's writes and connections: by Landlock, or by macOS's sandbox."""

import json
import os
import struct
import sys
from pathlib import Path

from tpugraphs.scripts import linux

# Landlock's system calls have these numbers on all processors.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_VERSION = 1
_RULE_FOR_A_FOLDER = 1

_WRITE_FILE = 1 << 1
_MAKE_OR_REMOVE_ANYTHING = 0b1_1111_1111 << 4
_MOVE_BETWEEN_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14
_CONNECT_BY_TCP = 1 << 1
# A kernel refuses a right that is newer than its version of Landlock.
_FILE_RIGHTS_BY_VERSION = {
    1: _WRITE_FILE | _MAKE_OR_REMOVE_ANYTHING,
    2: _MOVE_BETWEEN_FOLDERS,
    3: _TRUNCATE,
}
_FIRST_VERSION_WITH_TCP = 4


def deny_outside(scratch: Path) -> None:
    """Lets this process and its children write only in `scratch` and `/dev`, and connect nowhere.

    Raises:
        OSError: if the system has no way to do so.
    """
    writable = [scratch, Path("/dev")]  # The latter has `null`, terminals and shared memory.
    if sys.platform == "darwin":
        _enter_sandbox(writable)
    else:
        _enter_landlock(writable)


def _enter_landlock(writable: list[Path]) -> None:
    try:
        version = linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError as error:
        raise OSError("its kernel has no Landlock") from error
    file_rights = sum(
        rights for first, rights in _FILE_RIGHTS_BY_VERSION.items() if first <= version
    )
    network_rights = _CONNECT_BY_TCP if version >= _FIRST_VERSION_WITH_TCP else 0
    denied = struct.pack("QQ", file_rights, network_rights)
    ruleset = linux.call("syscall", _CREATE_RULESET, denied, len(denied), 0)
    for folder in writable:
        allowed = struct.pack("=Qi", file_rights, os.open(folder, os.O_PATH))
        linux.call("syscall", _ADD_RULE, ruleset, _RULE_FOR_A_FOLDER, allowed, 0)
    linux.renounce_privileges()
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0)


def _enter_sandbox(writable: list[Path]) -> None:
    folders = " ".join(f"(subpath {json.dumps(str(folder))})" for folder in writable)
    profile = (
        "(version 1) (allow default) (deny network-outbound (remote ip)) "
        f"(deny file-write*) (allow file-write* {folders})"
    )
    room_for_an_error = bytes(struct.calcsize("P"))
    linux.call("sandbox_init", profile.encode(), 0, room_for_an_error)
