"""Our worker for `benchmarks.speed.compare`, with the default threads and the default allocator.

It scores as one of four "sides":

- "default" is the shipped layout model, or the default recipe for a tile kernel.
- "dense" is the same model without sharing states, so that it computes every node of every config.
- "wide" is our network with about as many weights as the peer has.
- "tgraph" is the peer's own architecture, in our library.
"""

import time
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np

import tpugraphs as tg
from benchmarks.speed.worker import serve
from tpugraphs.cli.compilation import use_compilation_cache
from tpugraphs.gnn.optimising import StepResult
from tpugraphs.gnn.weights import Weights
from tpugraphs.ranking.models.model import scoring_of
from tpugraphs.ranking.sharing.states import Chunker, dense_states
from tpugraphs.ranking.training.task import RankingTask, StepInputs

WIDE = {"width": 146, "attention": True}  # This gives about as many weights as the peer has.

_ONE_STEP = {"steps": 1, "graphs_per_step": 1, "training.configs_per_graph": 4}

_load = cache(tg.load)


@cache
def _model(path: str, side: str, attention: bool) -> tg.CostModel:
    """Returns a side's model for a file.

    Speed does not depend on the weights, so a model that does not ship is trained for only one
    step, on made-up runtimes.
    """
    record = _load(path)
    made_up = record.with_measurements(record.configs[:4], np.arange(1, 5))
    if side == "tgraph":
        return tg.train(made_up, "tgraph", overrides=_ONE_STEP | {"attention": attention})
    if side == "wide":
        return tg.train(made_up, overrides=_ONE_STEP | WIDE)
    if record.kind == "tile":
        return tg.train(made_up, overrides=_ONE_STEP)
    return tg.CostModel.pretrained()


def score(path: str, rows: list[int], attention: bool, side: str) -> dict[str, float]:
    """Scores some configs of a file. Returns the seconds, and the model's number of weights.

    The configs are built anew in each call, so that only the features of the graph and of its
    options are cached. `attention` applies only to the side "tgraph".
    """
    record = _load(path)
    model = _model(path, side, attention)
    configs = tg.Configs.from_choices(record.configs.options, record.configs.choices[rows])
    started = time.perf_counter()
    if side == "dense":
        dense_scoring = replace(scoring_of(model, record.graph), chunker=Chunker(dense_states))
        scores, _ = dense_scoring.predict(configs)
    else:
        scores = model.predict(record.graph, configs)
    assert np.isfinite(scores).all()
    seconds = time.perf_counter() - started
    trainable = model.spec.network.trainable(model.weights)
    return {"seconds": seconds, "parameters": sum(array.size for array in trainable.values())}


def train(paths: list[str], overrides: dict[str, Any]) -> dict[str, float]:
    """Trains on some files. Returns the seconds, and the number of (graph, config) pairs ranked.

    The pairs are counted in each step, since a list may be shortened to fit in memory.
    """
    pairs_by_step = []
    real_step = RankingTask.step

    def counting_step(
        task: RankingTask, weights: Weights, moments: Any, inputs: StepInputs, step: int
    ) -> StepResult:
        pairs_by_step.append(sum(int(device.lists.where.sum()) for device in inputs.by_device))
        return real_step(task, weights, moments, inputs, step)

    with patch.object(RankingTask, "step", counting_step):
        started = time.perf_counter()
        tg.train(paths, overrides=overrides)
        seconds = time.perf_counter() - started
    # The last step only checks that the final loss is finite.
    return {"seconds": seconds, "pairs": sum(pairs_by_step[:-1])}


if __name__ == "__main__":
    use_compilation_cache()
    serve(score=score, train=train)
