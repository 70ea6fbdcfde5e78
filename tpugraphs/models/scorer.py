"""Scoring call after call in one context, as a search loop does."""

import threading

import numpy as np

from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.configs import Configs, ConfigsLike, configs_for, option_table
from tpugraphs.data.graph import Graph
from tpugraphs.data.options import OptionTable
from tpugraphs.inputs.search import signs_for
from tpugraphs.models.incremental import KeptStates, can_keep_states
from tpugraphs.models.scoring import Scores, Scoring

_MOST_OPTIONS = 64  # For each column, on average. Beyond that, earlier options are forgotten.


class Scorer:
    """`kept` has the states of each segment, or nothing where they are not kept."""

    def __init__(
        self, scoring: Scoring, graph: Graph, context: Configs, cache_bytes: float
    ) -> None:
        self._scoring, self._graph, self._context = scoring, graph, scoring.context(context)
        encoder, segments, columns = scoring.encoder, scoring.segments, context.choices.shape[1]
        keeps = cache_bytes > 0 and all(can_keep_states(encoder, part) for part in segments)
        self.kept = [
            KeptStates(encoder, segment, normalisers, columns, cache_bytes / len(segments))
            for segment, normalisers in zip(segments, self._context.normalisers, strict=True)
            if keeps
        ]
        self._options: OptionTable | None = None
        self._lock = threading.Lock()

    def __call__(self, configs: ConfigsLike) -> Scores:
        configs = configs_for(self._graph, configs)
        if len(configs) == 0:
            return np.zeros(0)
        if not self.kept:
            return self._scoring.in_context(configs, self._context)
        with self._lock:
            choices = self._own_choices(configs)
            sums = np.sum([kept.sums(choices) for kept in self.kept], axis=0)
        return self._scoring.from_sums(sums, self._context)

    def _own_choices(self, configs: Configs) -> AnyArray:
        """States are known by their options' numbers, so those must last from call to call."""
        given, known = option_table(configs), self._options
        if known is None or len(known.rows) > len(given.rows) + _MOST_OPTIONS * len(given.counts):
            known = self._use(given, renumbered=True)
        if known.is_like(given):
            return configs.choices
        if (rows := known.find(given)).min() < 0:
            known = self._use(known.extended(given), renumbered=False)
            rows = known.find(given)
        return (rows - known.starts[given.columns])[configs.choices + given.starts[:-1]]

    def _use(self, options: OptionTable, *, renumbered: bool) -> OptionTable:
        self._options = None  # Until every segment has them.
        signs = signs_for(options, self._context.options, self._context.signs)
        for kept in self.kept:
            kept.use(options, signs, renumbered=renumbered)
        self._options = options
        return options
