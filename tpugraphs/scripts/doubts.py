"""Notes what a script does that may make a real run differ from the one that is watched."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax.experimental import multihost_utils

from tpugraphs.base.errors import is_users_file
from tpugraphs.scripts.request import Channels
from tpugraphs.scripts.whereabouts import calling_frame, line_at, users_line
from tpugraphs.xla.internals import hollow

# What these do depends on the number of hosts, whoever calls them.
_TAKE_ONE_HOSTS_DATA = {
    jax: ("make_array_from_process_local_data", "pmap"),
    multihost_utils: ("host_local_array_to_global_array",),
}
# Libraries ask these for their logs and their files, so they count only in the user's own code.
_COUNT_HOSTS = ("process_count", "local_device_count", "local_devices")
_MOST_READS_NOTED = 3


class Doubts:
    """Wraps the functions of JAX that concern hosts, and is told of reads of made-up values.

    Attributes:
        per_host_use: the first use of something that depends on the number of hosts.
        made_up_reads: a sentence for each of the first lines that read a made-up value.
    """

    def __init__(self, channels: Channels) -> None:
        self.per_host_use: str | None = None
        self.made_up_reads: list[str] = []
        self._channels = channels
        for module, names in _TAKE_ONE_HOSTS_DATA.items():
            for name in names:
                setattr(module, name, self._noting(getattr(module, name), name, by_anyone=True))
        for name in _COUNT_HOSTS:
            setattr(jax, name, self._noting(getattr(jax, name), name, by_anyone=False))

    def note_read(self, array: Any, method: str) -> None:
        """Notes that a made-up value reaches Python, unless it can steer nothing."""
        is_branch = method == "__bool__"
        is_being_saved = not hollow.is_small(array.size, 1)
        if is_being_saved or len(self.made_up_reads) == _MOST_READS_NOTED:
            return
        frame = calling_frame()
        is_users = is_users_file(frame.f_code.co_filename)
        if not is_users and method == "__array__":  # Libraries convert whatever they save or log.
            return
        line = users_line() or line_at(frame.f_code.co_filename, frame.f_lineno)
        if is_branch:
            sentence = f"{line} branches on a made-up value, so a real run may go another way."
        else:
            sentence = (
                f"{line} reads a made-up value, which is 0. If the script branches on it, a real "
                "run may go another way."
            )
        if sentence not in self.made_up_reads:
            self.made_up_reads.append(sentence)
            self._channels.note(sentence)

    def _noting(self, function: Callable[..., Any], name: str, *, by_anyone: bool) -> Any:
        @wraps(function)
        def noted(*args: Any, **options: Any) -> Any:
            frame = calling_frame()
            counts = by_anyone or is_users_file(frame.f_code.co_filename)
            if counts and not self.per_host_use:
                self.per_host_use = f"{name} at {line_at(frame.f_code.co_filename, frame.f_lineno)}"
            return function(*args, **options)

        return noted
