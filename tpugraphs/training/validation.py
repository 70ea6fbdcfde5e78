"""Judging weights on held-out graphs while they are trained."""

import math

import numpy as np

from tpugraphs import metrics
from tpugraphs.cost_model import CostModel
from tpugraphs.training.examples import Pools
from tpugraphs.training.recipe import ValidationSettings


class Validation:
    """Scores the same configs every time, and remembers the best model and its step."""

    def __init__(self, pools: Pools, settings: ValidationSettings) -> None:
        self._pools = pools
        self._count = settings.configs_per_graph
        self._metric = settings.metric
        self._least_error = math.inf
        self.best: tuple[CostModel, int] | None = None

    def check(self, model: CostModel, step: int) -> dict[str, float]:
        """The mean of each metric, or nothing if the model's scores are not finite."""
        taus, slowdowns = [], []
        rng = np.random.default_rng(0)
        for index in range(len(self._pools)):
            _, graph, configs, targets = self._pools[index].sample(self._count, rng)
            scores = model.predict(graph, configs)
            if not np.isfinite(scores).all():
                return {}
            taus.append(metrics.kendall_tau(scores, targets))
            slowdowns.append(metrics.slowdown(scores, targets, 5))
        # A small sample of a graph's configs can have one runtime only, and so no tau.
        tau = float(np.mean([tau for tau in taus if not math.isnan(tau)] or [0]))
        slowdown = float(np.mean(slowdowns))
        error = -tau if self._metric == "kendall_tau" else slowdown
        if error <= self._least_error:
            self._least_error, self.best = error, (model, step)
        return {"valid_kendall_tau": tau, "valid_top5_slowdown": slowdown}
