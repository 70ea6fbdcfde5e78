"""Builds test beds: the sample's real graphs and layout options, with runtimes from plain rules.

The runtimes say nothing about a TPU. They show what a network is able to learn from plenty of
labels, and for that reason the rules share no code with the network's features.

A configurable node has three tensors: its output and two operands. A config pays for padding them,
and for copies between nodes whose layouts disagree. There are three rules:

- "operands" charges for the padded size of all three tensors. It charges for a copy where an
  operand's layout differs from that of its producer, up to 6 elementwise operations away.
- "outputs" charges for the padded size of the output alone. It charges for a copy where the most
  minor axes of two outputs differ, up to 4 elementwise operations apart.
- "unseen" is like "operands", but each option's padding has a random factor that no feature shows.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import tpugraphs as tg
from tpugraphs.base.arrays import AnyArray
from tpugraphs.data import schema
from tpugraphs.data.schema import OPCODES
from tpugraphs.ranking.features.tensors import find_tensors

Shape = tuple[int, ...]
Layout = list[int]  # The axes of a tensor, from the most minor one.

_ELEMENTWISE_NAMES = """
    add subtract multiply divide maximum minimum negate abs power
    exponential log tanh logistic sqrt rsqrt select compare convert
"""
_ELEMENTWISE = set(_ELEMENTWISE_NAMES.split())
_TILE = (128, 8)  # The two most minor axes are padded to multiples of these.
_OUTPUT = 0  # The output is the first of a node's three tensors.
_OPERANDS = (1, 2)
_POPULATION = 100
_MUTATIONS_PER_CHILD = 2  # On average.
_LEAST_MUTATION_RATE = 0.01


class Rule(NamedTuple):
    """How much a config pays for padding, and for copies between a producer and its consumer.

    Attributes:
        padded: The cost of a padded element of the output, of the input and of the kernel.
        copied: The cost of a copied element.
        hops: The most elementwise operations that may lie between a producer and its consumer.
        compares_outputs: Whether the producer's layout is compared with that of the consumer's
            output. Otherwise it is compared with that of the operand which reads it.
        axes: How many of the most minor axes must agree to avoid a copy.
        unseen: The sigma of a log-normal factor on each option's padding, which no feature shows.
    """

    padded: tuple[float, float, float]
    copied: float
    hops: int
    compares_outputs: bool
    axes: int
    unseen: float = 0


RULES = {
    "operands": Rule((1, 0.5, 0.25), 30, hops=6, compares_outputs=False, axes=6),
    "outputs": Rule((1, 0, 0), 10, hops=4, compares_outputs=True, axes=1),
    "unseen": Rule((1, 0.5, 0.25), 30, hops=6, compares_outputs=False, axes=6, unseen=1),
}


class Simulator:
    """Gives the runtime of a record's graph under any choice among its options, by a rule.

    A configurable node is known here by its column in an array of choices.
    """

    def __init__(self, record: tg.Record, rule: Rule) -> None:
        graph = record.graph
        self.options = record.configs.options
        tensor_nodes = find_tensors(graph, ()).nodes  # `[columns, 3]`, with -1 for no tensor.
        shapes = [_shape(sizes) for sizes in graph.node_feat[:, schema.SHAPE]]
        rng = np.random.default_rng(len(tensor_nodes))

        layouts = []  # This is indexed by column, then by option, and then by tensor.
        self._padding_costs = []  # Each column has an array of `[options]`.
        for nodes, options in zip(tensor_nodes, self.options, strict=True):
            tensor_shapes = [shapes[node] if node >= 0 else () for node in nodes]
            option_layouts = [_layouts(option, tensor_shapes) for option in options]
            layouts.append(option_layouts)
            elements = [list(map(_padded_elements, row, tensor_shapes)) for row in option_layouts]
            factors = rng.lognormal(0, rule.unseen, len(options))
            self._padding_costs.append(np.array(elements) @ rule.padded * factors)

        self._copy_costs = []  # Each pair has an array of `[producer's options, consumer's]`.
        for producer, consumer, operand in _flows(graph, tensor_nodes, shapes, rule.hops):
            compared = _OUTPUT if rule.compares_outputs else operand
            written = [option[_OUTPUT][: rule.axes] for option in layouts[producer]]
            wanted = [option[compared][: rule.axes] for option in layouts[consumer]]
            needs_copy = np.array([[source != target for target in wanted] for source in written])
            size = np.prod(shapes[tensor_nodes[producer, _OUTPUT]], dtype=float)
            self._copy_costs.append((producer, consumer, rule.copied * size * needs_copy))

    def __call__(self, choices: AnyArray) -> AnyArray:
        """Returns the `[configs]` runtimes of `[configs, columns]` choices."""
        columns = zip(self._padding_costs, choices.T, strict=True)
        runtimes = np.sum([costs[chosen] for costs, chosen in columns], axis=0)
        for producer, consumer, costs in self._copy_costs:
            runtimes += costs[choices[:, producer], choices[:, consumer]]
        return runtimes


def bed(record: tg.Record, rule: Rule, count: int, *, genetic: bool) -> tg.Record:
    """Returns a test bed: the record's graph with `count` new configs, timed by the rule.

    The configs come from a `genetic` search, or else are uniformly random.
    """
    simulator = Simulator(record, rule)
    rng = np.random.default_rng(0)
    option_counts = np.array([len(options) for options in simulator.options])
    # These are drawn for a genetic search too, since the manual's figures rest on the later draws.
    choices = rng.integers(option_counts, size=(count, len(option_counts)))
    if genetic:
        default = record.configs.choices[0]
        choices = _genetic_search(simulator, default, option_counts, count, rng)
    configs = tg.Configs.from_choices(simulator.options, choices).marked_as_search(genetic)
    return tg.Record(record.id, record.graph, configs, simulator(choices))


def _genetic_search(
    simulator: Simulator,
    default: AnyArray,
    option_counts: AnyArray,
    count: int,
    rng: np.random.Generator,
) -> AnyArray:
    """Returns `count` of the choices that a genetic search tries, in random order.

    The search starts from the compiler's default and from random configs. As in the dataset, a
    config then differs from the commonest options at a large share of its nodes.
    """
    shape = (_POPULATION, len(option_counts))
    mutation_rate = max(_MUTATIONS_PER_CHILD / len(option_counts), _LEAST_MUTATION_RATE)
    population = rng.integers(option_counts, size=shape)
    population[0] = default
    generations = []
    for _ in range(math.ceil(count / _POPULATION)):
        mothers, fathers = population[rng.integers(_POPULATION, size=(2, _POPULATION))]
        children = np.where(rng.random(shape) < 0.5, mothers, fathers)
        is_mutated = rng.random(shape) < mutation_rate
        children = np.where(is_mutated, rng.integers(option_counts, size=shape), children)
        generations.append(children)
        everyone = np.concatenate([population, children])
        population = everyone[np.argsort(simulator(everyone))[:_POPULATION]]
    return rng.permutation(np.concatenate(generations))[:count]


def _shape(sizes: AnyArray) -> Shape:
    return tuple(int(size) for size in sizes if size)


def _layouts(option: AnyArray, shapes: list[Shape]) -> list[Layout]:
    """Returns the layout that an option gives each of a node's three tensors.

    Where the option leaves the choice to the compiler, that is taken to be row-major order.
    """
    layouts = []
    for slots, shape in zip(option.reshape(3, -1).tolist(), shapes, strict=True):
        axes = [axis for axis in slots if 0 <= axis < len(shape)]
        row_major = list(reversed(range(len(shape))))
        layouts.append(axes or row_major)
    return layouts


def _padded_elements(layout: Layout, shape: Shape) -> float:
    sizes = np.array(shape, float)
    for axis, tile in zip(layout, _TILE, strict=False):
        sizes[axis] = np.ceil(sizes[axis] / tile) * tile
    return float(sizes.prod())


def _flows(
    graph: tg.Graph, tensor_nodes: AnyArray, shapes: list[Shape], hops: int
) -> Iterator[tuple[int, int, int]]:
    """Yields each pair of configurable nodes with at most `hops` elementwise operations between.

    A pair has the producer's column, the consumer's, and which of the consumer's tensors reads it.
    """
    elementwise_operands = defaultdict(list)
    for node, operand in graph.edge_index.tolist():
        is_elementwise = OPCODES[graph.node_opcode[node]] in _ELEMENTWISE
        if is_elementwise and shapes[node] == shapes[operand]:
            elementwise_operands[node].append(operand)
    columns = {node: column for column, node in enumerate(tensor_nodes[:, _OUTPUT].tolist())}
    for consumer, nodes in enumerate(tensor_nodes.tolist()):
        for tensor in _OPERANDS:
            reached = {nodes[tensor]}
            for _ in range(hops):
                reached |= {operand for node in reached for operand in elementwise_operands[node]}
            for producer_node in sorted(reached & columns.keys()):
                yield columns[producer_node], consumer, tensor
