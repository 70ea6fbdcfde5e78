"""Measures what would keep an accelerator waiting: the main thread's work, and the compilations.

    python -m benchmarks.host_work DATA

It trains the recipe `full-layout`, narrowed, on the sample's two largest graphs, and takes the
processor time of the main thread alone. The step itself runs in XLA's threads, and is not counted.
The lists have their full length, and the network's width has no bearing on the host's work.

It then counts the shapes that the full recipe would compile for 61 generated graphs, whose sizes
span those of the dataset.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import tpugraphs as tg
from benchmarks.goals import at_most, report
from benchmarks.stand_ins import planted_record
from tpugraphs.data.loading import as_lazy
from tpugraphs.gnn.log import LogLine
from tpugraphs.ranking.sharing.batch import bucket_sizes, sizes_of
from tpugraphs.ranking.training.recipe import read_recipe
from tpugraphs.ranking.training.records import check_records
from tpugraphs.ranking.training.task import RankingTask

LARGEST_GRAPHS = ("efficientnet", "mask_rcnn")
_STEPS = 60
_GRAPHS = 61
_NODES = (372, 43_615)
_PASSES = 3  # Shapes are counted over so many passes through the graphs.


def main_thread_milliseconds(path: Path) -> float:
    """Returns the main thread's processor time for a step, late in the run."""
    clocks = {}

    def note_clock(line: LogLine, _: tg.CostModel) -> None:
        clocks[line["step"]] = time.thread_time()

    tg.train(path, "full-layout", steps=_STEPS, overrides={"width": 16}, callback=note_clock)
    *_, earlier, last = sorted(clocks)
    return 1000 * (clocks[last] - clocks[earlier]) / (last - earlier)


def count_shapes() -> tuple[int, int, float]:
    """Returns the counts of usual buckets and of planned shapes, and the ratio of their states."""
    node_counts = np.geomspace(*_NODES, _GRAPHS, dtype=int).tolist()
    # The number of configs limits a list's length, so that varies too.
    records = [
        planted_record(seed, nodes, configs=(16, 64, 300)[seed % 3])
        for seed, nodes in enumerate(node_counts)
    ]
    summaries = check_records(as_lazy(records), "train on")
    recipe = read_recipe("full-layout", {"extras": []}, "layout")
    task = RankingTask(summaries, [], recipe, seed=0)
    usual = []
    planned = []
    for step in range(_PASSES * _GRAPHS):
        inputs = task.inputs(step)
        usual.append(bucket_sizes(sizes_of(inputs.by_device[0].lists.batch)))
        planned.append(inputs.shape)
    states = [sum(sum(shape.states) for shape in shapes) for shapes in (planned, usual)]
    return len(set(usual)), len(set(planned)), states[0] / states[1]


def main() -> None:
    """Prints both figures, and the verdict."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data / "npz/layout/xla/default/train"
    figures = []
    for name in LARGEST_GRAPHS:
        milliseconds = main_thread_milliseconds(min(folder.glob(f"{name}*.npz")))
        figures.append(at_most(f"{name}: ms of the main thread in a step", milliseconds, 5))
    usual, planned, ratio = count_shapes()
    print(f"{usual} usual buckets became {planned} shapes, with {ratio:.2f} times as many states.")
    report([*figures, at_most("shapes", planned, 12)])


if __name__ == "__main__":
    main()
