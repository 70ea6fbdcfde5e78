"""The cost of a training step on one unpruned graph, and on a far larger one built from it.

    python -m benchmarks.huge_graph FILE WORK_FOLDER

Each row is a process that trains twice, and measures the second run, whose code is compiled. A
step's working memory is the process's peak in that run, less what it held before. That is measured
in a further process, whose allocator gives freed memory back at once. Linux only. Exits with 1 if a
target is missed.
"""

import argparse
import ctypes
import json
import tempfile
from pathlib import Path
from typing import Any

import tpugraphs as tg
from benchmarks import stand_ins
from benchmarks.commands import read_log, require, resident_bytes, run_python
from benchmarks.variants import VARIANTS

_CAP = 4  # GiB
_NODES = 500_000


def measure(file: Path, variant: str, steps: int) -> dict[str, float]:
    record = tg.load(file)
    # Every variant ranks whole lists, however much memory that takes.
    overrides = VARIANTS[variant] | {"memory_mib": 1e9, "checkpoint_every": steps}
    with tempfile.TemporaryDirectory() as out:
        for _ in range(2):
            ctypes.CDLL(None).malloc_trim(0)
            peak, before = resident_bytes("VmHWM"), resident_bytes("VmRSS")
            Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
            tg.train(record, "gst", steps=steps, overrides=overrides, out=out, overwrite=True)
        log = read_log(Path(out))
    # Head steps are all but free, and would flatter the time of a step.
    timed = [line for line in log if line["step"] <= 0.9 * steps]
    first, last = (timed[0], timed[-1]) if len(timed) > 1 else (dict.fromkeys(log[0], 0.0), log[0])
    elapsed = {key: last[key] - first[key] for key in ("seconds", "refill_seconds", "step")}
    return {
        "step_ms": 1000 * (elapsed["seconds"] - elapsed["refill_seconds"]) / elapsed["step"],
        "refill_ms": 1000 * log[-1]["refill_seconds"] / steps,
        "seconds": log[-1]["seconds"],
        "working_mib": (resident_bytes("VmHWM") - before) / 2**20,
        "peak_gib": max(peak, resident_bytes("VmHWM")) / 2**30,
    }


def row(file: Path, work: Path, variant: str, steps: int, memory: bool = True) -> dict[str, Any]:
    command = ["-m", "benchmarks.huge_graph", file, work, "--one", variant, "--steps", steps]
    figures = run_python(*command, cache=str(work / "cache"), cap=_CAP).result
    if figures is None:
        print(f"{file.stem}, {variant}: stopped at the cap of {_CAP} GiB", flush=True)
        return {}
    del figures["working_mib"]
    if memory:
        frugal = run_python(*command, cache=str(work / "cache"), MALLOC_MMAP_THRESHOLD_="65536")
        figures["working_mib"] = frugal.result["working_mib"]
    listed = ", ".join(f"{name} {value:.2f}" for name, value in figures.items())
    print(f"{file.stem}, {variant}, {steps} steps: {listed}", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    file, work, steps = arguments.file, arguments.work, arguments.steps
    if arguments.one:
        print(json.dumps(measure(file, arguments.one, steps)))
        return

    huge = work / f"{_NODES}-nodes.npz"
    work.mkdir(parents=True, exist_ok=True)
    stand_ins.write_repeated(huge, tg.load(file), _NODES, 600)
    small, large = (row(path, work, "+EFD", steps) for path in (file, huge))
    plain = row(file, work, "GST", steps, memory=False)
    for path in (file, huge):
        row(path, work, "whole graph", 5, memory=False)
    require({f"the large graph trains in {_CAP} GiB": bool(large)})

    def ratio(key: str) -> float:
        return max(small[key], large[key]) / min(small[key], large[key])

    speed_up = plain["seconds"] / small["seconds"]
    print(f"working memory within {ratio('working_mib'):.2f}x, step within {ratio('step_ms'):.2f}x")
    print(f"+EFD is {speed_up:.1f} times as fast as plain GST, refills included")
    require(
        {
            "working memory within 1.3 times": ratio("working_mib") <= 1.3,
            "step time within 1.5 times": ratio("step_ms") <= 1.5,
            "+EFD 3 times as fast as plain GST": speed_up >= 3,
        }
    )


if __name__ == "__main__":
    main()
