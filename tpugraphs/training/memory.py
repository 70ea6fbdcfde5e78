"""What fits in a step: how long a list may be, and which graphs must be cut."""

from collections.abc import Sequence

import numpy as np

from tpugraphs.data.configs import Configs
from tpugraphs.inputs.padding import Sizes, bucket_sizes
from tpugraphs.inputs.prepared import PreparedGraph
from tpugraphs.inputs.settings import Segmentation
from tpugraphs.inputs.states import StateFinder, States
from tpugraphs.models.settings import ModelSettings
from tpugraphs.training.recipe import Recipe

SHORTEST_LIST = 4
_USUAL_LINKS = 3  # For each node: the dataset's graphs have about 1.6 edges a node.


def step_bytes(model: ModelSettings, sizes: Sizes, configs: int) -> int:
    """A step's working memory. The factors come from XLA's own account of compiled steps."""
    rows = (18 if model.attention else 10) * sum(sizes.states) + sum(sizes.messages)
    each = 4 * model.width * rows + 6 * configs**2
    return model.members * each + 6 * configs * sizes.nodes * model.outputs


def segmentation_for(recipe: Recipe, earlier: Segmentation | None = None) -> Segmentation | None:
    """With "auto", a graph is cut if even the shortest list might not fit.

    A model that is trained further then also goes on cutting the graphs that it cut `earlier`.
    """
    settings, layers = recipe.segments, recipe.model.layers
    if settings.when == "never" or not recipe.model.is_ours:
        return None
    above = settings.nodes
    if settings.when == "auto":
        node = Sizes(1, (SHORTEST_LIST,) * (layers + 1), (SHORTEST_LIST * _USUAL_LINKS,) * layers)
        above = max(1, int(_budget(recipe) // step_bytes(recipe.model, node, SHORTEST_LIST)))
        if earlier and earlier.above <= above:
            return earlier
    return Segmentation(above=above, nodes=min(settings.nodes, above), partition=settings.partition)


def fitting_states(
    segments: Sequence[PreparedGraph], configs: Configs, recipe: Recipe, find_states: StateFinder
) -> list[States]:
    """Each segment's states, for as many of the first configs as fit in the memory budget."""
    while True:
        found = [find_states(segment, configs, recipe.model.layers) for segment in segments]
        needed = step_bytes(recipe.model, bucket_sizes(_sizes(found)), len(configs))
        if needed <= _budget(recipe) or len(configs) <= SHORTEST_LIST:
            return found
        share = min(_budget(recipe) / needed, 0.8)
        configs = configs[: max(int(len(configs) * share), SHORTEST_LIST)]


def _budget(recipe: Recipe) -> float:
    return recipe.training.memory_mib * 2**20


def _sizes(found: Sequence[States]) -> Sizes:
    counts = np.hstack([states.counts for states in found])
    links = np.concatenate([np.diff(states.graph.links.starts) for states in found])
    return Sizes(
        len(links), tuple(counts.sum(axis=1).tolist()), tuple((counts[1:] @ links).tolist())
    )
