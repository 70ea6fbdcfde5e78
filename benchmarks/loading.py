"""`tg.load`, first and cached, against `np.load` of all a file's arrays.

    python -m benchmarks.loading FILE.npz...

They take turns, and the medians count. Exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from timeit import timeit

import numpy as np

from benchmarks.commands import require
from tpugraphs.data.loading import load


def compare(path: Path, repeats: int) -> dict[str, bool]:
    calls = [lambda: dict(np.load(path)), lambda: load(path), lambda: load(path)]
    rounds = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as os.environ["TPUGRAPHS_CACHE"]:
            rounds.append([1000 * timeit(call, number=1) for call in calls])
    plain, first, cached = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{path.stem}: np.load {plain:.1f} ms, first load {first:.1f} ms ({first / plain:.2f}x), "
        f"cached {cached:.1f} ms"
    )
    return {
        f"{path.stem} first loads within twice np.load's time": first <= 2 * plain,
        f"{path.stem} loads from the cache in under 50 ms": cached < 50,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    results = [compare(path, arguments.repeats) for path in arguments.files]
    require({target: met for result in results for target, met in result.items()})


if __name__ == "__main__":
    main()
