"""Runs `tpugraphs contest` on a generated stand-in of the dataset, and kills it in each stage.

    python -m benchmarks.whole_contest WORK_FOLDER

It needs no data. The stand-in has all five collections and all three splits, with few and small
files, and the networks are narrowed. Its runtimes are random, so its scores mean nothing.

The command first runs undisturbed. It then runs in another folder, where it gets SIGKILL once in
each stage and is started again. Both must write the same submission, which `score` must accept.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.commands import run
from benchmarks.goals import at_least, report
from benchmarks.stand_ins import write_kernel, write_layout
from tpugraphs.data.record import COLLECTIONS

_FILES = {"train": 4, "valid": 2, "test": 2}  # Each collection has so many in each split.
_SETTINGS = ["--members=2", "--steps=40", "--set=width=16", "--set=checkpoint_every=10"]
_POLL_SECONDS = 0.005


def write_stand_in(root: Path) -> None:
    """Writes the files in the dataset's folders. As there, two searches share each program."""
    for collection in COLLECTIONS:
        source = collection.split(":")[1]
        for split_number, (split, count) in enumerate(_FILES.items()):
            folder = root / "npz" / collection.replace(":", "/") / split
            for seed in range(10 * split_number, 10 * split_number + count):
                if collection.startswith("tile"):
                    write_kernel(folder / f"program{seed}_0.npz", seed)
                else:
                    nodes = 200 + 20 * seed
                    write_layout(folder / f"{source}{seed}.npz", nodes, nodes // 25, 300, seed)


def _moments_to_kill(out: Path, log: Path) -> dict[str, Callable[[], bool]]:
    """Returns, for each stage, a test of whether the command is in the midst of it."""

    def has_said(words: str) -> Callable[[], bool]:
        return lambda: words in log.read_text()

    def has_written(pattern: str) -> Callable[[], bool]:
        return lambda: any(out.glob(pattern))

    return {
        "the forecast": has_said("Timing a few steps on layout:xla:default"),
        "reading": has_written("contest.json"),
        "joint training": has_written("member-1/layout/checkpoints/*/20"),
        "tuning": has_written("member-1/layout-nlp-default/checkpoints/*/20"),
        "tile training": has_written("member-1/tile-xla/checkpoints/*/20"),
        "the second member": has_written("member-2/layout/checkpoints/*/10"),
        "saving the ensembles": has_written("models/layout-nlp-random"),
        "judging": has_said("Judging the ensembles"),
        "submitting": has_written(".submission.csv.rows/*"),
    }


def kill_in_each_stage(arguments: list[str], out: Path, cache: str) -> dict[str, bool]:
    """Starts the command once for each stage. Returns whether it was still running at each kill."""
    log = out.with_suffix(".log")
    was_killed = {}
    for stage, has_come in _moments_to_kill(out, log).items():
        command = [sys.executable, "-m", "tpugraphs", *arguments, f"--out={out}"]
        environment = os.environ | {"TPUGRAPHS_CACHE": cache}
        with log.open("w") as stream:
            process = subprocess.Popen(command, stdout=stream, stderr=stream, env=environment)
        while process.poll() is None and not has_come():
            time.sleep(_POLL_SECONDS)
        process.kill()
        was_killed[stage] = process.wait() < 0
    return was_killed


def main() -> None:
    """Prints the expected and the real time, and the verdict."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    work = parser.parse_args().work
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as name:
        folder = Path(name)
        cache = str(folder / "cache")
        write_stand_in(folder / "data")
        arguments = ["contest", str(folder / "data"), *_SETTINGS]
        result, seconds, gibibytes = run(*arguments, "--out", folder / "whole", cache=cache)
        was_killed = kill_in_each_stage(arguments, folder / "killed", cache)
        run(*arguments, "--out", folder / "killed", cache=cache)
        whole, resumed = (folder / out / "submission.csv" for out in ("whole", "killed"))
        is_same = whole.read_bytes() == resumed.read_bytes()
        scored = run("score", resumed, "--data", folder / "data", cache=cache).result

    expected_seconds = sum(row["seconds"] for row in result["forecast"].values())
    print(f"It expected {expected_seconds:.0f} s and {result['memory_bytes'] / 2**30:.2f} GiB.")
    print(f"It took {seconds:.0f} s, with its forecast, and {gibibytes:.2f} GiB.")
    report(
        [
            *(at_least(f"killed in {stage}", killed, 1) for stage, killed in was_killed.items()),
            at_least("the same submission", is_same, 1),
            at_least("rows that score accepts", scored["rows"], len(COLLECTIONS) * _FILES["test"]),
        ]
    )


if __name__ == "__main__":
    main()
