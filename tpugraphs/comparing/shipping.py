"""A user's `build`, made ready for other processes."""

import hashlib
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from tpugraphs.errors import warn

_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))


def serialised(study: Any) -> bytes | None:
    """The module of its `build` goes along, if another process could not import it."""
    named = getattr(study.build, "func", study.build)
    home = sys.modules.get(getattr(named, "__module__", ""))
    by_value = [home] if home and not _is_importable(home) else []
    try:
        for module in by_value:
            cloudpickle.register_pickle_by_value(module)
        return cloudpickle.dumps(study)
    except Exception as error:
        warn(
            f"build cannot be sent to another process ({error}). It runs in this one, where a "
            "crash ends the comparison. Make devices, meshes and open files inside build."
        )
        return None
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)


def users_code_checksum() -> str:
    """Of every file of the user's own that has been imported."""
    checksum = hashlib.sha256()
    for name in sorted({*filter(is_users_file, map(_file_of, [*sys.modules.values()]))}):
        with suppress(OSError):
            checksum.update(Path(name).read_bytes())
    return checksum.hexdigest()


def is_users_file(name: str) -> bool:
    return name.endswith(".py") and "-packages" not in name and not name.startswith(_LIBRARIES)


def _is_importable(module: ModuleType) -> bool:
    file, parts = Path(_file_of(module)), module.__name__.split(".")
    home = file.parent if file.stem == "__init__" else file.with_suffix("")
    return not is_users_file(str(file)) or any(Path(p, *parts).absolute() == home for p in sys.path)


def _file_of(module: Any) -> str:
    return str(getattr(module, "__dict__", {}).get("__file__") or "")
