"""Running a network over a graph for any number of configs, exactly and in bounded memory.

Scores are summed in float64. A component that is too large by itself is cut along the configs, and
each attention layer then takes one more pass to add up its means. With `model.attended` those come
from a sample that is chosen by the configs' content, so that order has no effect.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tpugraphs.base.arrays import AnyArray, expand, pad_rows
from tpugraphs.data.configs import Configs, fixed_sample, merge_repeats, option_table
from tpugraphs.data.options import OptionTable
from tpugraphs.gnn.weights import Weights
from tpugraphs.ranking.features.search import Signs, no_signs, read_signs, signs_for
from tpugraphs.ranking.models.network import Output, PureNetwork
from tpugraphs.ranking.sharing.batch import (
    Batch,
    bucket_sizes,
    build_batch,
    last_states,
    pad_batch,
    pad_to_score,
    sizes_of,
)
from tpugraphs.ranking.sharing.graph import PreparedGraph
from tpugraphs.ranking.sharing.grid import grid_batch, grid_width
from tpugraphs.ranking.sharing.states import Chunk, Chunker, StateIndex, dense_states

Scores = NDArray[np.float64]
Sums = NDArray[np.float64]  # [configs, outputs]: the network's outputs, added up over the nodes.
Means = tuple[AnyArray, ...]  # Each [nodes, ...]: the means over configs that a network asked for.
Indexed = tuple[StateIndex, Batch]

_READOUT_ROWS = 1024


class Reference(NamedTuple):
    """The statistics of a context, which make later scores comparable with its own."""

    options: OptionTable
    signs: Signs
    means: list[Means]  # For each segment.
    mean_sum: AnyArray
    mean_score: float


@dataclass(frozen=True)
class Scoring:
    """One network, with its weights, on the segments of one graph."""

    network: PureNetwork
    weights: Weights
    segments: Sequence[PreparedGraph]
    feature_version: int
    chunker: Chunker = field(default_factory=Chunker)  # It has no bearing on the scores.

    def predict(self, configs: Configs) -> tuple[Scores, Reference]:
        """Scores configs as their own context."""
        configs, inverse = merge_repeats(configs)
        reads_signs = self.network.settings.search_signs
        signs = read_signs(configs, self.feature_version) if reads_signs else no_signs(configs)
        sums: Any = 0
        means, attended = [], self.network.settings.attended
        is_sampled = 0 < attended < len(configs) and self.network.output_shapes.means
        sample = fixed_sample(configs, attended) if is_sampled else None
        for segment in self.segments:
            known = None if sample is None else self._means(segment, sample, signs)
            own, found = self.sums(segment, configs, signs, known)
            sums += own
            means.append(found)
        scores = self._scores(sums, mean_sum := sums.mean(axis=0))
        reference = Reference(option_table(configs), signs, means, mean_sum, float(scores.mean()))
        return (scores - reference.mean_score)[inverse], reference

    def in_context(self, configs: Configs, reference: Reference) -> Scores:
        configs, inverse = merge_repeats(configs)
        signs = signs_for(option_table(configs), reference.options, reference.signs)
        pairs = zip(self.segments, reference.means, strict=True)
        sums: Any = sum(self.sums(segment, configs, signs, means)[0] for segment, means in pairs)
        return self.from_sums(sums, reference)[inverse]

    def from_sums(self, sums: Sums, reference: Reference) -> Scores:
        return self._scores(sums, reference.mean_sum) - reference.mean_score

    def sums(
        self, segment: PreparedGraph, configs: Configs, signs: Signs, means: Means | None = None
    ) -> tuple[Sums, Means]:
        """For distinct configs. Without `means` they are the context, and theirs come back."""
        if len(segment) == 0:
            return np.zeros((len(configs), self.network.outputs)), ()
        total: Any = 0
        found = []
        for chunk in self._chunks(segment, configs):
            known = tuple(mean[chunk.nodes] for mean in means or ())
            if chunk.states is None:
                known = self._all_means(chunk, configs, signs, known)
            blocks = []
            for index, output in self._outputs(_output, chunk, configs, signs, known):
                blocks.append(_sum_over_nodes(index, output.values))
            total += np.concatenate(blocks)[: len(configs)]
            found.append([np.asarray(mean)[: len(chunk.graph)] for mean in output.means])
        return total, tuple(map(np.concatenate, zip(*found, strict=True)))

    def differences(self, configs: Configs, reference: Reference) -> tuple[AnyArray, Scores]:
        """For two configs: nodes, and what each adds to the first's score less the second's.

        Where a readout follows the sum, a node's part is its change times the readout's mean slope
        on the way from one sum to the other.
        """
        configs, inverse = merge_repeats(configs)
        signs, parts = signs_for(option_table(configs), reference.options, reference.signs), []
        for segment, means in zip(self.segments, reference.means, strict=True):
            for chunk in self._chunks(segment, configs):
                known = tuple(mean[chunk.nodes] for mean in means)
                blocks = [
                    np.asarray(output.values)[last_states(index)]
                    for index, output in self._outputs(_output, chunk, configs, signs, known)
                ]
                parts.append(np.concatenate(blocks, axis=1)[:, inverse])
        terms = np.concatenate([np.zeros((0, 2, self.network.outputs)), *parts])
        sums = terms.sum(axis=0)
        start, end = sums - reference.mean_sum if self.network.is_centred else sums
        path = np.linspace(start, end, 256, dtype=np.float32)
        slope = np.array(_slope(self.network, self.weights, path), float)
        first, second = self._scores(sums, reference.mean_sum)
        if (change := sums[0] - sums[1]).any():  # What the finite steps of the path have missed.
            slope += (first - second - slope @ change) * change / (change @ change)
        ids = np.concatenate([segment.ids for segment in self.segments])
        nodes, owners = np.unique(ids, return_inverse=True)  # A copy counts at its consumer.
        added = np.bincount(owners, (terms[:, 0] - terms[:, 1]) @ slope, len(nodes))
        return nodes, added.astype(np.float64)

    def _chunks(self, segment: PreparedGraph, configs: Configs) -> Iterator[Chunk]:
        if self.network.reach is not None:
            yield from self.chunker.chunks(segment, configs, self.network.rounds)
        elif len(segment):  # The network may look across components.
            fits = len(configs) <= grid_width(segment, len(configs), self.chunker.max_rows)
            states = dense_states(segment, configs, 1) if fits else None
            yield Chunk(slice(0, len(segment)), segment, states)

    def _outputs(
        self, run: Callable[..., Any], chunk: Chunk, configs: Configs, signs: Signs, known: Means
    ) -> Iterator[tuple[StateIndex, Any]]:
        """For as many configs at a time as fit. The next batch is built while this one runs."""
        batches, running = self._grids if self.network.reach is None else self._shared, []
        for index, batch in batches(chunk, configs, signs):
            means = tuple(pad_rows(mean, len(batch.nodes.opcodes)) for mean in known)
            running.append((index, run(self.network, self.weights, batch, means)))
            if len(running) > 1:
                yield running.pop(0)
        yield from running

    def _shared(self, chunk: Chunk, configs: Configs, signs: Signs) -> Iterator[Indexed]:
        pad = pad_to_score if self.network.has_halves else pad_batch
        for _, index in self.chunker.blocks(chunk, configs, self.network.rounds):
            batch = build_batch(index, signs)
            yield index, pad(batch, bucket_sizes(sizes_of(batch)))

    def _grids(self, chunk: Chunk, configs: Configs, signs: Signs) -> Iterator[Indexed]:
        width = grid_width(chunk.graph, len(configs), self.chunker.max_rows)
        for first in range(0, len(configs), width):
            yield grid_batch(chunk.graph, configs[first : first + width], width, signs)

    def _means(self, segment: PreparedGraph, configs: Configs, signs: Signs) -> Means:
        chunks = list(self._chunks(segment, configs))
        if len(chunks) == 1 and chunks[0].states is None:
            return self._all_means(chunks[0], configs, signs, ())
        return self.sums(segment, configs, signs)[1]

    def _all_means(self, chunk: Chunk, configs: Configs, signs: Signs, known: Means) -> Means:
        """A mean needs the earlier ones, so in a chunk of several blocks each takes a pass."""
        while len(known) < len(self.network.output_shapes.means):
            total = sum(
                np.asarray(mean, np.float64)[: len(chunk.graph)] * index.total
                for index, mean in self._outputs(_next_mean, chunk, configs, signs, known)
            )
            known += (np.asarray(total / len(configs), np.float32),)
        return known

    def _scores(self, sums: Sums, mean: AnyArray) -> Scores:
        sums = sums - mean if self.network.is_centred else sums
        if not self.network.has_readout:  # In 64 bits.
            return sums.reshape(len(sums), self.network.settings.members, -1)[..., 0].mean(axis=1)
        blocks = np.split(sums.astype(np.float32), range(_READOUT_ROWS, len(sums), _READOUT_ROWS))
        scores = [_readout(self.network, self.weights, pad_rows(b, _READOUT_ROWS)) for b in blocks]
        return np.concatenate(scores, dtype=np.float64)[: len(sums)]


def _sum_over_nodes(index: StateIndex, values: Array) -> Sums:
    """By scope first, of which there are far fewer, and only then by config.

    In float32, a sum over thousands of nodes would bury the differences between configs.
    """
    scopes, total = index.scopes[-1], int(index.starts[-1])
    _, entries = expand(index.starts[scopes], index.counts[-1])
    used = np.unique(scopes)
    picks = index.numbers[used] + index.starts[used, None]
    own = np.asarray(values)[: len(entries)]
    if own.shape[1] == 1:
        return np.bincount(entries, own[:, 0], total).take(picks).sum(axis=0)[:, None]
    # As sparse products, so that no [scopes, configs, outputs] array is made.
    return one_hot(picks.T, total) @ (one_hot(entries[:, None], total).T @ own)


def one_hot(picks: AnyArray, total: int) -> "csr_array[np.float64]":
    """Row `i` has a 1 in each of the columns `picks[i]`."""
    starts = np.arange(len(picks) + 1) * picks.shape[1]
    return csr_array((np.ones(picks.size), picks.ravel(), starts), (len(picks), total))


@partial(jax.jit, static_argnums=0)
def _output(network: PureNetwork, weights: Weights, batch: Batch, known: Any) -> Output:
    return network.apply(weights, batch, known)


@partial(jax.jit, static_argnums=0)
def _next_mean(network: PureNetwork, weights: Weights, batch: Batch, known: Any) -> Array:
    """The compiler drops the layers after the one that is asked for."""
    return network.apply(weights, batch, known).means[len(known)]


@partial(jax.jit, static_argnums=0)
def _readout(network: PureNetwork, weights: Weights, sums: Any) -> Array:
    return network.scores(weights, sums).mean(axis=0)


@partial(jax.jit, static_argnums=0)
def _slope(network: PureNetwork, weights: Weights, sums: Any) -> Array:
    return jax.grad(lambda rows: network.scores(weights, rows).mean())(sums).sum(axis=0)
