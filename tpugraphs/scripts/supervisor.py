"""Starts a script's process and waits for it. If it never answers, this says where it stood.

The supervisor runs no code of the user's. So it can end the script even while that holds Python's
lock in native code, and it does so as soon as its own parent is gone.
"""

import json
import re
import signal
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import psutil

from tpugraphs.base.children import start_python
from tpugraphs.base.errors import is_users_file
from tpugraphs.scripts import linux
from tpugraphs.scripts.launch import STACK_SIGNAL
from tpugraphs.scripts.messages import Recording
from tpugraphs.scripts.request import Channels, Request
from tpugraphs.scripts.whereabouts import line_at

_FRAME = re.compile(r'File "(.*)", line (\d+) in ')
_SECONDS_TO_PRINT_A_STACK = 0.5


def supervise(request: Request, seconds: float) -> bytes:
    """Runs a script, and returns its `Recording` as JSON. The caller must end all processes."""
    linux.adopt_orphans()
    request_file = Path(tempfile.gettempdir(), "request.json")
    request.save(request_file)
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in Channels._fields]
        recording_file, notes_file, stack_file = files
        channels = Channels(*(file.fileno() for file in files))
        arguments = [str(request_file), *map(str, channels)]
        process = start_python("tpugraphs.scripts.launch", *arguments, descriptors=channels)
        try:
            status = psutil.Process(process.pid).wait(seconds)
        except psutil.TimeoutExpired:
            process.send_signal(STACK_SIGNAL)
            time.sleep(_SECONDS_TO_PRINT_A_STACK)
            recording = Recording(failure=_timeout_message(seconds, _text_of(stack_file)))
        else:
            assert status is not None  # Only a process that is not our child has none.
            recording = _answer(_text_of(recording_file), status)
        if recording.failure:
            notes = map(json.loads, _text_of(notes_file).splitlines())
            recording.failure = " ".join([recording.failure, *notes])
    return recording.model_dump_json().encode()


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _answer(text: str, status: int) -> Recording:
    if text:
        return Recording.model_validate_json(text)
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return Recording(failure=f"its process ended before it reached a step ({cause}).")


def _timeout_message(seconds: float, stack: str) -> str:
    """Names the innermost line of the user's own code in a traceback of Python's `faulthandler`."""
    frames = _FRAME.findall(stack)
    users_frames = [frame for frame in frames if is_users_file(frame[0])]
    place = ""
    if frames:
        file, line = (users_frames or frames)[0]
        place = f" It stood at {line_at(file, int(line))}."
    return (
        f"reached no step in {seconds:g} s.{place} If it waits for data, give it made-up data. If "
        "it only needs longer, raise --timeout (in Python, timeout=)."
    )
