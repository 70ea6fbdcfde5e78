"""Measures how fast this machine reads and trains on each collection, from one typical file."""

import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import jax
from pydantic import BaseModel

from tpugraphs.data.finding import RecordLocation
from tpugraphs.data.record import SPLITS
from tpugraphs.gnn import hosts
from tpugraphs.gnn.optimising import initial_optimiser_state
from tpugraphs.gnn.trainer import prefetch_workers
from tpugraphs.gnn.weights import default_jax_settings
from tpugraphs.ranking.contest.dataset import Dataset, FileSize, size_of
from tpugraphs.ranking.contest.stages import Stage
from tpugraphs.ranking.training.memory import with_memory_settled
from tpugraphs.ranking.training.recipe import Recipe
from tpugraphs.ranking.training.records import RecordSummary, check_records, has_order_to_learn
from tpugraphs.ranking.training.run import settled
from tpugraphs.ranking.training.sampling import step_bytes
from tpugraphs.ranking.training.task import RankingTask

_MOST_SIZED_FILES = 256  # Of a larger split, the headers of so many files stand for all.
_TIMED_STEPS = 2
_FORWARD_SHARE = 1 / 3  # Scoring a list takes this share of the time of training on it.


class Pace(BaseModel):
    """What one collection costs on this machine.

    Attributes:
        training_files: the number of its training files.
        reading_seconds: the time to read all of its files for the first time.
        compiling_seconds: the time to compile one shape of the training step.
        step_seconds: the mean time of a training step.
        scoring_seconds: the mean time for one network to score one config.
        judged_configs: roughly how many configs of `valid/` and `test/` will be scored.
        step_bytes: the working memory of a step on the largest graph.
        training_bytes: the memory that all of its training records would take.
        cache_bytes: the size of all of its records in the cache.
        weights_bytes: the size of one network's weights.
    """

    training_files: int
    reading_seconds: float
    compiling_seconds: float
    step_seconds: float
    scoring_seconds: float
    judged_configs: float
    step_bytes: float
    training_bytes: float
    cache_bytes: float
    weights_bytes: float


def measure_pace(
    dataset: Dataset, collection: str, overrides: Mapping[str, Any], judged_configs: int
) -> Pace | None:
    """Trains for a few steps on the file whose size is nearest to the collection's mean.

    Args:
        dataset: the files.
        collection: one that has training files.
        overrides: changes to its recipe.
        judged_configs: how many configs of a layout file in `valid/` are scored.

    Returns:
        The pace, or None if no training file has an order to learn.
    """
    files = {split: dataset.files(collection, split) for split in SPLITS}
    sizes = {split: _sizes_of_some(files[split]) for split in SPLITS}

    def total(split: str, amounts: Sequence[float]) -> float:
        return len(files[split]) * fmean(amounts) if amounts else 0

    mean_work = fmean(size.work for size in sizes["train"].values())
    nearest_first = sorted(sizes["train"], key=lambda x: abs(sizes["train"][x].work - mean_work))
    for typical in nearest_first:
        started = time.perf_counter()
        is_usable = has_order_to_learn(dataset.read([typical])[0])
        reading_seconds = time.perf_counter() - started
        if is_usable:
            break
    else:
        return None

    summaries = check_records(dataset.read([typical]), "train on", progress=False)
    recipe = Stage(collection, (collection,)).recipe(overrides)
    recipe = with_memory_settled(settled(recipe, summaries, None))
    compiling_seconds, step_seconds, typical_bytes, weights_bytes = _time_steps(summaries, recipe)
    typical_size = sizes["train"][typical]
    step_seconds *= mean_work / typical_size.work
    training = recipe.training
    configs_in_a_step = training.graphs_per_step * training.configs_per_graph

    largest_work = max(size.work for size in sizes["train"].values())
    most_step_bytes = float(training.memory_mib) * 2**20 * training.graphs_per_step
    inflated_bytes = 0.0
    cached_bytes = {}
    for split in SPLITS:
        inflated_bytes += total(split, [size.inflated_bytes for size in sizes[split].values()])
        cached_bytes[split] = total(split, [size.cached_bytes for size in sizes[split].values()])
    most_judged = judged_configs if recipe.kind == "layout" else float("inf")
    of_valid = total("valid", [min(size.configs, most_judged) for size in sizes["valid"].values()])
    return Pace(
        training_files=len(files["train"]),
        reading_seconds=reading_seconds * inflated_bytes / typical_size.inflated_bytes,
        compiling_seconds=compiling_seconds,
        step_seconds=step_seconds,
        scoring_seconds=step_seconds * _FORWARD_SHARE / configs_in_a_step,
        judged_configs=of_valid + total("test", [size.configs for size in sizes["test"].values()]),
        step_bytes=min(typical_bytes * largest_work / typical_size.work, most_step_bytes),
        training_bytes=cached_bytes["train"],
        cache_bytes=sum(cached_bytes.values()),
        weights_bytes=weights_bytes,
    )


def _sizes_of_some(files: list[RecordLocation]) -> dict[RecordLocation, FileSize]:
    stride = len(files) // _MOST_SIZED_FILES + 1
    return {file: size_of(file.path) for file in files[::stride]}


@default_jax_settings()
def _time_steps(records: Sequence[RecordSummary], recipe: Recipe) -> tuple[float, float, int, int]:
    """Returns the seconds to compile and to run a step, and the bytes of it and of the weights."""
    task = RankingTask(records, [], recipe, seed=0)
    weights = task.initial_weights()
    moments = initial_optimiser_state(task.objective, weights)
    weights, moments = hosts.replicated((weights, moments))

    # The same lists are built and run each time, so that only the first run compiles.
    building_seconds = []
    running_seconds = []
    for _ in range(_TIMED_STEPS + 1):
        started = time.perf_counter()
        inputs = task.inputs(0)
        built = time.perf_counter()
        jax.block_until_ready(task.step(weights, moments, inputs, 0).loss)
        building_seconds.append(built - started)
        running_seconds.append(time.perf_counter() - built)

    # Threads build the next lists while a step runs, so the slower of the two sets the pace.
    step_seconds = max(min(running_seconds), min(building_seconds) / prefetch_workers())
    compiling_seconds = running_seconds[0] - min(running_seconds)
    working_bytes = step_bytes(recipe.network, inputs.shape, recipe.training.configs_per_graph)
    return compiling_seconds, step_seconds, working_bytes, sum(x.nbytes for x in weights.values())
