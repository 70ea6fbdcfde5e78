"""Writes a predicted timeline in Chrome's Trace Event Format, which Perfetto opens."""

import gzip
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpugraphs.base.files import SIGNATURE, require_replaceable, write_atomically
from tpugraphs.timing.model.timeline import Span, Timeline
from tpugraphs.timing.reports.kernel_rows import kernel_identity
from tpugraphs.xla.kernels import COLLECTIVES, Kernel

_Event = dict[str, Any]

# The format knows processes and threads. The device is one process, with a thread for each track.
_PROCESS_ID = 1
_THREAD_IDS = {"kernels": 1, "copies": 2, "network": 3}
_METADATA_EVENT = "M"
_COMPLETE_EVENT = "X"  # Such an event has a start and a duration.
_MOST_EVENTS = 200_000  # Beyond these, the later rounds of a loop are drawn as one event.


def write_trace(path: Path, title: str, timeline: Timeline, *, overwrite: bool) -> None:
    """Writes the timeline as JSON, which is compressed if the path ends in ".gz"."""
    require_replaceable(path, overwrite=overwrite)
    events = [*_naming_events(title), *_timeline_events(timeline, 0, _MOST_EVENTS)]
    trace = {"displayTimeUnit": "ns", "otherData": {"creator": SIGNATURE}, "traceEvents": events}
    content = json.dumps(trace).encode()
    if path.suffix == ".gz":
        content = _compressed(content)
    write_atomically(path, content)


def _compressed(content: bytes) -> bytes:
    """Compresses with gzip, and leaves this package's signature readable.

    The signature tells that the file may be replaced. It goes into the header's field for a file
    name, which is not compressed.
    """
    stream = io.BytesIO()
    with gzip.GzipFile(SIGNATURE, "wb", fileobj=stream) as gzip_file:
        gzip_file.write(content)
    return stream.getvalue()


def _naming_events(title: str) -> Iterator[_Event]:
    """Yields the events that give the device and its tracks their names."""
    yield {
        "ph": _METADATA_EVENT,
        "name": "process_name",
        "pid": _PROCESS_ID,
        "args": {"name": title},
    }
    for track, thread_id in _THREAD_IDS.items():
        yield {
            "ph": _METADATA_EVENT,
            "name": "thread_name",
            "pid": _PROCESS_ID,
            "tid": thread_id,
            "args": {"name": track},
        }


def _timeline_events(timeline: Timeline, offset: float, most_events: float) -> Iterator[_Event]:
    """Yields an event for each span of a timeline that begins `offset` seconds into the call.

    The timeline's loops share `most_events` equally.
    """
    loop_count = sum(span.inner is not None for span in timeline.spans)
    for span in timeline.spans:
        start = offset + span.start
        yield _event(span.kernel, span.kernel.op.name, start, start + span.seconds)
        if span.inner:
            yield from _round_events(span, span.inner, start, most_events / loop_count)


def _round_events(loop: Span, body: Timeline, start: float, most_events: float) -> Iterator[_Event]:
    """Yields the events of as many of a loop's rounds as fit, and one event for all the others."""
    if not body.spans or not loop.repeats:
        return
    rounds_that_fit = max(1, most_events // len(body.spans))
    shown_rounds = int(min(loop.repeats, rounds_that_fit))
    for round_number in range(shown_rounds):
        round_start = start + round_number * body.seconds
        yield from _timeline_events(body, round_start, most_events / shown_rounds)
    other_rounds = round(loop.repeats) - shown_rounds
    if other_rounds:
        name = f"{other_rounds:,} more rounds"
        yield _event(loop.kernel, name, start + shown_rounds * body.seconds, start + loop.seconds)


def _event(kernel: Kernel, name: str, start_seconds: float, end_seconds: float) -> _Event:
    # Perfetto keeps whole nanoseconds. If it rounded a start and a duration apart, neighbouring
    # events could overlap, so both ends are rounded here. The format itself takes microseconds.
    start_ns = round(start_seconds * 1e9)
    end_ns = round(end_seconds * 1e9)
    return {
        "ph": _COMPLETE_EVENT,
        "name": name,
        "pid": _PROCESS_ID,
        "tid": _THREAD_IDS[_track_of(kernel)],
        "ts": start_ns / 1e3,
        "dur": (end_ns - start_ns) / 1e3,
        "args": kernel_identity(kernel),
    }


def _track_of(kernel: Kernel) -> str:
    if not kernel.is_async:
        return "kernels"
    if any(op.opcode in COLLECTIVES for op in kernel.body):
        return "network"
    return "copies"
