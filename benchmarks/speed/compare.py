"""Measures the speed and memory of our scoring and training, beside the Kaggle winner's network.

    make speed    # This sets up the peer's environment, and then runs:
    python -m benchmarks.speed.compare DATA WORK_FOLDER

The "peer" is our rebuild of that network in PyTorch, in `benchmarks.speed.peer`. A "side" is one of
the models that are timed: the peer, or one of these four from `benchmarks.speed.ours`.

- "default" is the shipped layout model, or the default recipe for a tile kernel.
- "dense" is the same model without shared states, so it computes every node of every config.
- "wide" is our network with about as many weights as the peer has.
- "tgraph" is the peer's architecture, built in our library.

The sides score 1,000 configs from each of five files in our sample of the TpuGraphs dataset. "wide"
and "tgraph" skip the file of tiles. The peer and three of our recipes then train on the sample's
five training programs.

Each side runs in a process of its own, and only one works at a time. Before the timing starts, the
peer tries several memory allocators, chunk sizes and numbers of threads, and keeps the fastest.
Results are stored in WORK_FOLDER, so an interrupted run resumes.

The times for scoring leave out the preparation of a graph and its options. The peer's also leave
out the preparation of its configs, while ours include building the configs' states. Training is
timed in a new process, and includes reading the files. Our caches on disk are filled beforehand, as
they would be when a user runs a `tpugraphs` command for the second time.
"""

import argparse
import ctypes.util
import os
import statistics
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import tpugraphs as tg
from benchmarks.goals import TIMED, Figure, at_least, at_most, report
from benchmarks.resuming import load_or_compute, work_folder
from benchmarks.speed.ours import WIDE
from benchmarks.speed.worker import Ask, start_worker

# Each case is the first file below `DATA/npz` that matches its pattern.
CASES = {
    "resnet50": "layout/xla/default/train/resnet50*",
    "efficientnet_b7": "layout/xla/default/train/efficientnet*",
    "nlp": "layout/nlp/default/test/*",
    "random": "layout/xla/random/test/*",
    "tile": "tile/xla/test/0a8a2b*",
}
# A "list" is the configs of one graph that a training step ranks together. The peer's have 64.
TRAINING_OVERRIDES: dict[str, dict[str, Any]] = {
    "default": {},
    "default, lists of 64": {"training.configs_per_graph": 64},
    "wide, lists of 64": {"training.configs_per_graph": 64, **WIDE},
}
SCORED_CONFIGS = 1000
TRIAL_CONFIGS = 128  # This many configs are enough to try a setting, or to warm up a slow side.
TURNS = 2
FAST_CALLS_PER_TURN = 7  # The fast sides take only milliseconds, so they are timed more often.

# With these tunables, glibc keeps the memory that is freed, and uses huge pages.
_KEEP_MEMORY = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"
_HUGE_PAGES = "glibc.malloc.hugetlb=1"


def start_peer(settings: Mapping[str, str]) -> AbstractContextManager[Ask]:
    """Starts the peer's worker, with the settings as further environment variables."""
    command = [".venv-peer/bin/python", "-m", "benchmarks.speed.peer"]
    return start_worker(command, {**os.environ, **settings})


def start_ours() -> AbstractContextManager[Ask]:
    """Starts a worker for one of our sides."""
    return start_worker([sys.executable, "-m", "benchmarks.speed.ours"], os.environ)


def sampled_rows(path: Path) -> list[int]:
    """Returns the indices of 1,000 of a file's configs, drawn at random with a fixed seed.

    If the file has fewer configs than that, they are drawn with replacement.
    """
    count = len(tg.load(path).configs)
    rng = np.random.default_rng(0)
    return rng.choice(count, SCORED_CONFIGS, replace=count < SCORED_CONFIGS).tolist()


def allocator_settings() -> list[dict[str, str]]:
    """Returns the environment variables of each allocator that this machine has."""
    allocators: list[dict[str, str]] = [{}]
    for tunables in (_KEEP_MEMORY, _HUGE_PAGES, f"{_KEEP_MEMORY}:{_HUGE_PAGES}"):
        allocators.append({"GLIBC_TUNABLES": tunables})
    for name in ("tcmalloc_minimal", "jemalloc"):
        library = ctypes.util.find_library(name)
        if library:
            allocators.append({"LD_PRELOAD": library})
    return allocators


def best_peer_settings(path: Path) -> dict[str, str]:
    """Returns the peer's fastest settings on a file, found by one pass of coordinate descent."""

    def trial_seconds(settings: dict[str, str]) -> float:
        rows = list(range(TRIAL_CONFIGS))
        with start_peer(settings) as ask:
            answers = [ask("score", path=str(path), rows=rows, attention=True) for _ in range(4)]
        seconds = min(answer["seconds"] for answer in answers)
        print(f"peer, {TRIAL_CONFIGS} configs: {seconds:.2f} s with {settings}", flush=True)
        return seconds

    cores = len(os.sched_getaffinity(0))
    chunks = [{"PAIRS_AT_ONCE": str(2**power)} for power in range(12, 17)]
    threads = [{"OMP_NUM_THREADS": str(count)} for count in (cores, max(cores // 2, 1))]
    best = {"PAIRS_AT_ONCE": str(2**14), "OMP_NUM_THREADS": str(cores)}
    for alternatives in (allocator_settings(), chunks, threads):
        candidates = [best | alternative for alternative in alternatives]
        best = min(candidates, key=trial_seconds)
    return best


def score_in_turns(scorers: Mapping[str, Ask], rows: list[int]) -> dict[str, list[dict[str, Any]]]:
    """Warms up each side, and returns the answers of its timed calls."""
    for side, score in scorers.items():
        is_slow = side in ("peer", "tgraph")
        score(rows=rows[:TRIAL_CONFIGS] if is_slow else rows)
    answers: dict[str, list[dict[str, Any]]] = {side: [] for side in scorers}
    for _ in range(TURNS):
        for side, score in scorers.items():
            calls = FAST_CALLS_PER_TURN if side in ("default", "wide") else 1
            answers[side] += [score(rows=rows) for _ in range(calls)]
    return answers


def scoring_figures(path: Path, peer_settings: Mapping[str, str]) -> dict[str, float]:
    """Returns each side's time, memory and number of weights for scoring configs of one file."""
    our_sides = ["dense", "default"]
    if "layout" in path.parts:
        our_sides = ["tgraph", "wide", *our_sides]
    rows = sampled_rows(path)
    all_rows = list(range(len(tg.load(path).configs)))
    # Here "default" is a folder of the dataset, as opposed to "random". It is not the side.
    job_arguments = {"path": str(path), "attention": "default" in path.parts}
    with ExitStack() as stack:
        ask = stack.enter_context(start_peer(peer_settings))
        scorers = {"peer": partial(ask, "score", **job_arguments)}
        for side in our_sides:
            ask = stack.enter_context(start_ours())
            scorers[side] = partial(ask, "score", side=side, **job_arguments)
        answers_by_side = score_in_turns(scorers, rows)
        whole_file_seconds = [scorers["default"](rows=all_rows)["seconds"] for _ in range(5)]

    figures = {
        "configs in the file": len(all_rows),
        "whole file, s": statistics.median(whole_file_seconds),
    }
    for side, answers in answers_by_side.items():
        figures[f"{side}, s"] = statistics.median(answer["seconds"] for answer in answers)
        figures[f"{side}, GiB"] = answers[-1]["gibibytes"]
        figures[f"{side}, weights"] = answers[-1]["parameters"]
    for side in our_sides:
        figures[f"peer / {side}"] = figures["peer, s"] / figures[f"{side}, s"]
    return figures


def training_figures(paths: list[str], peer_settings: Mapping[str, str]) -> dict[str, Any]:
    """Returns the rate, time and memory of each training run.

    Each run is a new process, whose time includes reading the files and building the inputs. A
    "pair" is one graph with one of its configs.
    """
    answers = {}
    for name, overrides in TRAINING_OVERRIDES.items():
        for _ in range(2):  # The first run only fills the caches on disk.
            with start_ours() as ask:
                answers[name] = ask("train", paths=paths, overrides=overrides)
        if name == "default":  # Time the peer next, so that both meet a similar load.
            with start_peer(peer_settings) as ask:
                answers["peer"] = ask("train", paths=paths, steps=3 * len(paths))
    return {
        name: {
            "pairs/s": answer["pairs"] / answer["seconds"],
            "seconds": answer["seconds"],
            "GiB": answer["gibibytes"],
        }
        for name, answer in answers.items()
    }


def verdicts(scoring: pd.DataFrame, training: dict[str, Any]) -> list[Figure]:
    """Judges our lead over the peer. For scoring, the worst of the three large graphs counts.

    Each measured value is followed by its goal and, in quotes, by any figure that the manual gives.
    """
    worst = scoring[["resnet50", "efficientnet_b7", "nlp"]].min(axis=1)
    peer = training["peer"]
    speedups = {name: run["pairs/s"] / peer["pairs/s"] for name, run in training.items()}
    return [
        at_least("default: scoring, over the peer", worst["peer / default"], 400, "418", TIMED),
        at_least("default: training", speedups["default"], 100, "229", TIMED),
        at_most("default: memory", training["default"]["GiB"] / peer["GiB"], 0.5),
        at_least("tgraph: scoring", worst["peer / tgraph"], 1, "1.2", TIMED),
        at_least("wide: weights", worst["wide, weights"], 215_000),
        at_least("wide: scoring", worst["peer / wide"], 30, "133", TIMED),
        at_least("wide: training", speedups["wide, lists of 64"], 20, "17", TIMED),
    ]


def main() -> None:
    """Prints the peer's settings, a table for scoring and one for training, and the verdict."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=work_folder)
    arguments = parser.parse_args()
    work = arguments.work
    files = {
        name: min(arguments.data.glob(f"npz/{pattern}.npz")) for name, pattern in CASES.items()
    }
    resnet = files["resnet50"]
    settings = load_or_compute(work / "settings.json", partial(best_peer_settings, resnet))
    print(f"The peer's settings: {settings}", flush=True)

    columns = {
        name: load_or_compute(work / f"{name}.json", partial(scoring_figures, path, settings))
        for name, path in files.items()
    }
    scoring = pd.DataFrame(columns)
    print(f"\nScoring 1,000 configs, warm\n{scoring.round(4).to_string()}", flush=True)

    paths = sorted(str(path) for path in resnet.parent.glob("*.npz"))
    training = load_or_compute(work / "training.json", partial(training_figures, paths, settings))
    table = pd.DataFrame(training).T
    print(f"\nTraining on the five programs\n{table.round(2).to_string()}", flush=True)
    report(verdicts(scoring, training))


if __name__ == "__main__":
    main()
