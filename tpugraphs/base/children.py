"""Calls functions in a child process, so that a crash or a hang harms nothing else.

`multiprocessing` does not serve here: it would import the user's script again, and it cannot kill
one job of a pool. Instead, the parent pickles each call and sends it down a pipe. A pickle thus
always comes from the very process that makes the call, and never from a file. Replies are plain
bytes.
"""

import os
import queue
import re
import signal
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import cloudpickle
import psutil

_Result = TypeVar("_Result")

_IMPORT_ROOT = str(Path(__file__).parents[2])

# A message starts with its status and the length of its content.
_HEADER = struct.Struct("<BQ")
# A reply's status says how the call ended. That of a request is ignored.
_RETURNED = 0
_RAISED = 1
_INTERRUPTED = 2

_LONGEST_REPORT_BYTES = 10_000  # A compiler that crashes may print a whole program.
_LONGEST_CAUSE_CHARACTERS = 200  # A cause must fit in a one-line message.
# These find the cause in a report. The most telling comes first.
_CAUSE_PATTERNS = (
    r"(?:\d+:\d+: )?error: .*",  # A compiler's diagnostic.
    r"Check failed.*",  # A failed assertion in XLA.
    r"\w*Error: .*",  # A Python exception.
)


class ChildError(Exception):
    """A call raised an exception, or its process died. The message gives the cause.

    Args:
        report: all that the child said. It is kept as the attribute `report`.
        crash: the signal or exit status, if the process died.
    """

    def __init__(self, report: str, crash: str | None = None) -> None:
        self.report = report
        cause = _cause_in(report)
        if not crash:
            message = _shortened(cause or report)
        elif cause:
            message = f"crashed ({crash}): {_shortened(cause)}"
        else:
            message = f"crashed ({crash})"
        super().__init__(message)


def _cause_in(report: str) -> str | None:
    for pattern in _CAUSE_PATTERNS:
        match = re.search(pattern, report)
        if match:
            return match[0]
    return None


def _shortened(cause: str) -> str:
    """Cuts a long message between words."""
    if len(cause) <= _LONGEST_CAUSE_CHARACTERS:
        return cause
    whole_words = cause[:_LONGEST_CAUSE_CHARACTERS].rsplit(" ", 1)[0]
    return f"{whole_words} …"


class Child:
    """A process that takes one call after another, and ends with its parent at the latest.

    Args:
        environment: variables to set for the child, on top of this process's own.
        is_heard: whether what the child prints goes to this process's standard error.
    """

    def __init__(
        self, environment: Mapping[str, str] | None = None, *, is_heard: bool = False
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - It lives as long as the process.
        # Two threads may close a child at once: its owner's, and that of a call that it died in.
        self._closing = threading.Lock()
        self._folder = tempfile.TemporaryDirectory(prefix="tpugraphs-", ignore_cleanup_errors=True)
        self._process = subprocess.Popen(
            _python_calling(__name__, "serve"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if is_heard else self._log,
            env={**os.environ, **(environment or {}), "TMPDIR": self._folder.name},
            start_new_session=True,  # Otherwise Ctrl-C would reach it first, and look like a crash.
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)

    @property
    def is_alive(self) -> bool:
        """Whether the process is still running."""
        return self._process.poll() is None

    def call(
        self, function: Callable[..., bytes | None], *args: Any, seconds: float | None = None
    ) -> bytes:
        """Calls the function in the child, and waits for the bytes that it returns.

        Raises:
            ChildError: if the function raises an exception, or the process dies.
            TimeoutError: after `seconds`. The child is then ended.
        """
        try:
            return self.submit(function, *args).result(seconds)
        except (TimeoutError, KeyboardInterrupt):
            self.close()
            raise

    def submit(self, function: Callable[..., bytes | None], *args: Any) -> Future[bytes]:
        """Starts a call in the child, and does not wait for it."""
        return in_thread(self._exchange, cloudpickle.dumps((function, args)))

    def close(self) -> None:
        """Ends the process and all that it started, and deletes its temporary files."""
        with self._closing:
            if self.is_alive:
                _kill_tree(self._process.pid)
            self._process.wait()
            for stream in (self._requests, self._replies, self._log):
                with suppress(OSError):
                    stream.close()
            self._folder.cleanup()

    def _exchange(self, request: bytes) -> bytes:
        """Sends one request, and waits for its reply."""
        with suppress(OSError, struct.error):
            _send(self._requests, _RETURNED, request)
            status, reply = _receive(self._replies)
            if status == _INTERRUPTED:
                raise KeyboardInterrupt
            if status == _RAISED:
                raise ChildError(reply[:_LONGEST_REPORT_BYTES].decode(errors="replace"))
            return reply

        # A pipe broke or the reply was cut short, so the process has died.
        exit_code = self._process.wait()
        self._log.seek(0)
        report = self._log.read()[-_LONGEST_REPORT_BYTES:].decode(errors="replace")
        self.close()
        crash = signal.strsignal(-exit_code) if exit_code < 0 else f"exit status {exit_code}"
        raise ChildError(report, crash)


def start_python(
    module: str, *arguments: str, descriptors: Sequence[int]
) -> subprocess.Popen[bytes]:
    """Starts a new Python that calls the `main` of one of our modules, and inherits open files."""
    return subprocess.Popen([*_python_calling(module, "main"), *arguments], pass_fds=descriptors)


def _python_calling(module: str, function: str) -> list[str]:
    code = f"import sys; sys.path.append({_IMPORT_ROOT!r}); import {module} as m; m.{function}()"
    return [sys.executable, "-P", "-c", code]


def in_thread(function: Callable[..., _Result], *args: Any) -> Future[_Result]:
    """Runs the function in a daemon thread, and returns its future result.

    Unlike the thread of a pool, this one does not keep the process from ending if it hangs.
    """
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def serve() -> None:
    """Answers the parent's requests. This is the child's main function."""
    # The pipes move to other descriptors, so that what a call prints or reads cannot touch them.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    waiting: queue.Queue[bytes] = queue.Queue()

    def listen() -> None:
        """Queues requests until the parent is gone, and then ends the process, even in a call."""
        with suppress(Exception):
            while True:
                _, request = _receive(requests)
                waiting.put(request)
        _kill_tree(os.getpid())

    in_thread(listen)
    try:
        while request := waiting.get():
            _send(replies, *_reply_to(request))
    finally:
        # A reply to a parent that is gone ends this process, perhaps before the listener is done.
        _kill_descendants(psutil.Process())


def _reply_to(request: bytes) -> tuple[int, bytes]:
    """Makes a call, and returns the status and the content of its reply."""
    try:
        function, args = cloudpickle.loads(request)
        return _RETURNED, function(*args) or b""
    except KeyboardInterrupt:
        return _INTERRUPTED, b""
    except Exception as error:
        return _RAISED, f"{type(error).__name__}: {error}".encode(errors="replace")


def _send(stream: IO[bytes], status: int, content: bytes) -> None:
    stream.writelines([_HEADER.pack(status, len(content)), content])
    stream.flush()


def _receive(stream: IO[bytes]) -> tuple[int, bytes]:
    """Returns a message's status and content. Raises `struct.error` if it is cut short."""
    status, length = _HEADER.unpack(stream.read(_HEADER.size))
    (content,) = struct.unpack(f"{length}s", stream.read(length))
    return status, content


def _kill_tree(pid: int) -> None:
    """Kills a process's descendants, and then the process."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        _kill_descendants(root)
        root.kill()


def _kill_descendants(root: psutil.Process) -> None:
    """Kills all processes below this one, and any that they start in the meantime."""
    killed: set[psutil.Process] = set()
    while newcomers := [it for it in root.children(recursive=True) if it not in killed]:
        killed.update(newcomers)
        for process in newcomers:
            with suppress(psutil.Error):
                process.kill()
