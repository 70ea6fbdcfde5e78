"""Running the `tpugraphs` command as a user would, with its time and peak memory."""

import json
import os
import subprocess
import sys
import time
from typing import Any, NamedTuple


class Run(NamedTuple):
    result: Any
    seconds: float
    gibibytes: float


def run(*arguments: object, cache: str) -> Run:
    return run_python("-m", "tpugraphs", *arguments, "--json", cache=cache)


def run_python(*arguments: object, cache: str) -> Run:
    """The process must print JSON."""
    command = [sys.executable, *map(str, arguments)]
    started = time.perf_counter()
    environment = os.environ | {"TPUGRAPHS_CACHE": cache}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Run(json.loads(printed), time.perf_counter() - started, usage.ru_maxrss * unit / 2**30)


def require(targets: dict[str, bool]) -> None:
    if missed := [target for target, met in targets.items() if not met]:
        sys.exit(f"Missed: {'; '.join(missed)}.")
