"""Redirects Python's writes into a temporary folder, where the script finds them again.

That folder, the *shadow*, mirrors the root of the file system. A folder of the shadow starts as a
link to the real one. When something in it is first changed, it becomes a true folder with a link
for each real entry. So removing or renaming a file only ever touches a link, and a file that is
opened for writing replaces its link.
"""

import builtins
import io
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_Function = Callable[..., Any]
_Translation = Callable[[Path], Path]


def redirect_into(scratch: Path) -> None:
    """Replaces Python's functions for files with ones that change only the shadow in `scratch`."""
    shadow = _Shadow(scratch)
    for name in ("stat", "lstat", "access", "listdir", "scandir"):
        setattr(os, name, shadow.wrap(getattr(os, name), shadow.for_reading))
    for name in ("mkdir", "remove", "unlink"):
        setattr(os, name, shadow.wrap(getattr(os, name), shadow.entry))
    for name in ("chmod", "chown", "utime", "truncate", "rmdir"):
        setattr(os, name, shadow.wrap(getattr(os, name), shadow.copy))
    for name in ("rename", "replace"):
        setattr(os, name, shadow.wrap(getattr(os, name), shadow.entry, shadow.entry))
    vars(os)["link"] = shadow.wrap(os.link, shadow.copy, shadow.entry)
    vars(os)["symlink"] = shadow.wrap(os.symlink, None, shadow.entry)
    vars(shutil)["rmtree"] = shadow.wrap(shutil.rmtree, shadow.copy)

    open_file = io.open
    open_descriptor = os.open

    def shadowed_open(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        translation = shadow.for_opening(
            writes=not set(mode).isdisjoint("wax+"), empties="w" in mode
        )
        return shadow.wrap(open_file, translation)(file, mode, *args, **options)

    def shadowed_os_open(path: Any, flags: int, *args: Any, **options: Any) -> Any:
        writes = bool(flags & _WRITING_FLAGS)
        translation = shadow.for_opening(writes=writes, empties=bool(flags & os.O_TRUNC))
        return shadow.wrap(open_descriptor, translation)(path, flags, *args, **options)

    vars(builtins)["open"] = vars(io)["open"] = shadowed_open
    vars(os)["open"] = shadowed_os_open


class _Shadow:
    """Translates a real path into the one that an operation should use instead."""

    def __init__(self, scratch: Path) -> None:
        self._exempt = (scratch, Path("/dev"), Path("/proc"))
        self._root = scratch / "shadow"
        self._root.symlink_to("/")
        self._thread = threading.local()
        self._lock = threading.RLock()

    def wrap(self, function: _Function, *translations: _Translation | None) -> _Function:
        """Returns the function with a translation applied to each of its first arguments."""

        @wraps(function)
        def shadowed(*args: Any, **options: Any) -> Any:
            is_relative_to_descriptor = options.get("dir_fd") is not None
            if is_relative_to_descriptor or getattr(self._thread, "is_translating", False):
                return function(*args, **options)
            with self._translating():
                paths = list(map(self._translated, args, translations))
            return function(*paths, *args[len(paths) :], **options)

        return shadowed

    def for_reading(self, path: Path) -> Path:
        """Returns where a path's content is now. That is the path itself, unless it was changed."""
        mirrored = self._mirror(path).resolve()
        return (
            mirrored if mirrored.is_relative_to(self._root) or mirrored != path.resolve() else path
        )

    def entry(self, path: Path) -> Path:
        """Returns a path's entry in a true folder of the shadow, which may be changed freely."""
        folder = self._unmirrored(self._mirror(path.parent).resolve())
        for ancestor in [*reversed(folder.parents), folder]:
            self._unlink_folder(self._mirror(ancestor))
        return self._mirror(folder) / path.name

    def copy(self, path: Path, *, with_content: bool = True) -> Path:
        """Returns a path's entry, after making that a true file or folder in place of a link."""
        entry = self.entry(self._unmirrored(self._mirror(path).resolve()))
        if entry.is_dir():
            self._unlink_folder(entry)
        elif entry.is_symlink():
            real = entry.resolve()
            entry.unlink()
            if with_content:
                shutil.copy(real, entry)
        return entry

    def for_opening(self, *, writes: bool, empties: bool) -> _Translation:
        """Returns the translation for a file that is opened in this way."""
        if writes:
            return lambda path: self.copy(path, with_content=not empties)
        return self.for_reading

    def _translated(self, argument: Any, translation: _Translation | None) -> Any:
        if translation is None or not isinstance(argument, str | bytes | os.PathLike):
            return argument
        path = Path(os.path.abspath(os.fsdecode(argument)))  # noqa: PTH100 - It also removes "..".
        if any(path.is_relative_to(folder) for folder in self._exempt):
            return argument
        translated = translation(path)
        return argument if translated == path else str(translated)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        """Lets this thread's calls through, since a translation uses the functions it serves."""
        with self._lock:
            self._thread.is_translating = True
            try:
                yield
            finally:
                self._thread.is_translating = False

    def _mirror(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def _unmirrored(self, path: Path) -> Path:
        return "/" / path.relative_to(self._root) if path.is_relative_to(self._root) else path

    def _unlink_folder(self, entry: Path) -> None:
        """Replaces a link to a folder by a true folder, with a link for each of its entries."""
        if entry.is_symlink() and entry.is_dir():
            real = entry.resolve()
            entry.unlink()
            entry.mkdir()
            for child in real.iterdir():
                (entry / child.name).symlink_to(child)
