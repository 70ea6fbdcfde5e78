"""One side of the comparison in a process of its own, which answers a line of JSON with another.

It needs only the standard library, since the peer's environment imports it too.
"""

import json
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from benchmarks.commands import resident_bytes

Ask = Callable[..., dict[str, Any]]

MOST_BYTES = 16 << 30  # An allocator that never gives memory back could otherwise take it all.


def serve(**jobs: Callable[..., Mapping[str, Any]]) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    for line in sys.stdin:
        job, arguments = json.loads(line)
        result = jobs[job](**arguments)
        peak = resident_bytes("VmHWM") / 2**30  # getrusage would count the parent's peak too.
        print(json.dumps({**result, "gibibytes": peak}), flush=True)


@contextmanager
def started(command: Sequence[str], environment: Mapping[str, str]) -> Iterator[Ask]:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as process:

        def ask(job: str, **arguments: Any) -> dict[str, Any]:
            print(json.dumps([job, arguments]), file=process.stdin, flush=True)
            if not (process.stdout and (line := process.stdout.readline())):
                sys.exit(f"Failed: {job} in {' '.join(command)}")
            return json.loads(line)

        yield ask
