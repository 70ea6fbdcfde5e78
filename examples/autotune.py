"""An autotuner's loop on the public API: propose, score, measure, update."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

import tpugraphs as tg


def autotune(
    model: tg.CostModel,
    record: tg.Record,
    options: Sequence[NDArray[np.integer]],
    measure: Callable[[tg.Configs], ArrayLike],
    rounds: int = 5,
) -> tg.Record:
    """Searches each node's `options`, which the model need not have seen, 8 measurements a round.

    `measure` gives a runtime per config, or NaN for a failed run. Returns the record with every
    run added; the best is `record.configs[np.nanargmin(record.runtimes)]`.
    """
    rng = np.random.default_rng(0)
    counts = [len(rows) for rows in options]
    for _ in range(rounds):
        choices = rng.integers(counts, size=(256, len(options)))
        # One context for the whole round, so that scores compare from generation to generation.
        score = model.scorer(record.graph, context=tg.Configs.from_choices(options, choices))
        for _ in range(8):
            choices = np.unique(choices, axis=0)
            best = choices[np.argsort(score(tg.Configs.from_choices(options, choices)))[:32]]
            parents = np.repeat(best, 7, axis=0)
            mutated = rng.random(parents.shape) < 2 / len(options)
            children = np.where(mutated, rng.integers(counts, size=parents.shape), parents)
            choices = np.concatenate([best, children])
        # The four favourites, and four of their kin to learn from.
        picked = np.concatenate([best[:4], rng.choice(children, 4, replace=False)])
        configs = tg.Configs.from_choices(options, picked)
        record = record.with_measurements(configs, measure(configs))
        model = tg.train(record, init=model, steps=50, progress=False)
    return record
