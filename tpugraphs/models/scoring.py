"""From the sums over a graph's segments to scores within a context."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from numpy.typing import NDArray

from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.configs import Configs, merge_repeats, option_table
from tpugraphs.data.options import OptionTable
from tpugraphs.inputs.features import option_shares
from tpugraphs.inputs.padding import pad_rows
from tpugraphs.inputs.prepared import PreparedGraph
from tpugraphs.models.architecture import Architecture, Weights
from tpugraphs.models.compilation import compiled
from tpugraphs.models.encoder import Encoder, Normalisers, Sums

Scores = NDArray[np.float64]

_HEAD_ROWS = 1024


class Context(NamedTuple):
    """All that a score takes from the other candidates."""

    options: OptionTable
    option_shares: AnyArray
    normalisers: list[Normalisers]  # For each segment.
    mean_sum: AnyArray
    mean_score: float


@dataclass(frozen=True)
class Scoring:
    """One model on one graph, a segment at a time."""

    encoder: Encoder
    segments: Sequence[PreparedGraph]

    def predict(self, configs: Configs) -> Scores:
        """Scores configs against each other."""
        distinct, inverse = merge_repeats(configs)
        shares = option_shares(distinct)
        sums = _total(self.encoder.as_context(s, distinct, shares)[0] for s in self.segments)
        scores = self._scores(sums - sums.mean(axis=0))
        return (scores - scores.mean())[inverse]

    def context(self, configs: Configs) -> Context:
        """What it takes to score others as `predict` scores these."""
        distinct, _ = merge_repeats(configs)
        shares, normalisers = option_shares(distinct), []

        def encode(segment: PreparedGraph) -> Sums:
            sums, found = self.encoder.as_context(segment, distinct, shares)
            normalisers.append(found)
            return sums

        sums = _total(map(encode, self.segments))
        mean = sums.mean(axis=0)
        mean_score = float(self._scores(sums - mean).mean())
        return Context(option_table(distinct), shares, normalisers, mean, mean_score)

    def in_context(self, configs: Configs, context: Context) -> Scores:
        distinct, inverse = merge_repeats(configs)
        rows = context.options.find(option_table(distinct))
        shares = np.where(rows >= 0, context.option_shares[rows], 0)
        sums = _total(
            self.encoder.in_context(segment, distinct, shares, normalisers)
            for segment, normalisers in zip(self.segments, context.normalisers, strict=True)
        )
        return (self._scores(sums - context.mean_sum) - context.mean_score)[inverse]

    def _scores(self, centred: Sums) -> Scores:
        architecture, weights = self.encoder.architecture, self.encoder.weights
        if architecture.settings.readout == "sum":
            return centred[:, 0]
        blocks = np.split(centred.astype(np.float32), range(_HEAD_ROWS, len(centred), _HEAD_ROWS))
        scores = [_head(architecture, weights, pad_rows(block, _HEAD_ROWS)) for block in blocks]
        return np.concatenate(scores, dtype=np.float64)[: len(centred)]


def _total(parts: Iterable[Sums]) -> Sums:
    return reduce(np.add, parts)


@partial(compiled, static_argnums=0)
def _head(architecture: Architecture, weights: Weights, centred: Any) -> Array:
    return architecture.network(weights).scores(centred)
