"""Judging weights on held-out graphs while they are trained."""

import math
from typing import NamedTuple

import numpy as np

from tpugraphs import metrics
from tpugraphs.cost_model import CostModel
from tpugraphs.training import processes
from tpugraphs.training.examples import Examples
from tpugraphs.training.recipe import ValidationSettings


class Check(NamedTuple):
    error: float  # Lower is better. Infinite if the model's scores are not finite.
    figures: dict[str, float]


def validate(model: CostModel, examples: Examples, settings: ValidationSettings) -> Check:
    """Scores the same configs every time. Each process takes its share of the graphs."""
    own = []
    for index in processes.own_share(len(examples)):
        rng = np.random.default_rng(index)
        _, graph, configs, targets = examples[index].sample(settings.configs_per_graph, rng)
        scores = model.predict(graph, configs)
        if np.isfinite(scores).all():
            own.append([metrics.kendall_tau(scores, targets), metrics.slowdown(scores, targets, 5)])
    results = processes.gather(own)
    if len(results) < len(examples):
        return Check(math.inf, {})
    # A small sample of a graph's configs can have one runtime only, and so no tau.
    tau = float(np.mean([tau for tau, _ in results if not math.isnan(tau)] or [0]))
    slowdown = float(np.mean([slowdown for _, slowdown in results]))
    error = -tau if settings.metric == "kendall_tau" else slowdown
    return Check(error, {"valid_kendall_tau": tau, "valid_top5_slowdown": slowdown})
