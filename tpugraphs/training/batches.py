"""From visits to the arrays that a device takes in a step."""

from collections.abc import Sequence

import numpy as np

from tpugraphs.inputs.padding import Sizes, pad_plan, pad_rows
from tpugraphs.inputs.plan import build_plan, join_plans, readout
from tpugraphs.inputs.states import StateFinder, dense_states, shared_states
from tpugraphs.segment.objective import Batch
from tpugraphs.training.memory import fitting_states
from tpugraphs.training.recipe import Recipe
from tpugraphs.training.sampling import Visit

_IDS_PER_LANE = 1 << 20


def build_batch(
    visits: Sequence[Visit], recipe: Recipe, find_states: StateFinder = shared_states
) -> Batch:
    """Each list is its own context for attention. Padding and `stale` come later."""
    find_states = find_states if recipe.model.is_local else dense_states
    shape = (len(visits), recipe.training.configs_per_graph)
    ranks, log_ratios = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    where = np.zeros(shape, bool)
    fresh_weights = np.zeros((len(visits), recipe.segments.per_step), np.float32)
    plans, readouts, slots, node_ids, first_state = [], [], [], [], 0
    for row, (key, pool, signs, segments, draw) in enumerate(visits):
        # While the head is tuned nothing is fresh, and a plan without nodes stands in.
        fresh = [segments[index] for index in draw.fresh] or [segments[0].part(slice(0, 0))]
        found = fitting_states(fresh, pool.configs, recipe, find_states)
        for place, states in enumerate(found):
            plans.append(build_plan(states, signs))
            readouts.append(pad_rows(readout(states).T, shape[1]).T + first_state)
            slots.append(np.full(len(states.graph), row * fresh_weights.shape[1] + place, np.int32))
            first_state += len(plans[-1].layers[-1].nodes)
        fresh_weights[row] = draw.fresh_weight
        node_ids.append(key.lane * _IDS_PER_LANE + np.arange(sum(map(len, fresh))))

        # Times differ in their fifth digit, so they are compared here, in 64 bits.
        targets = pool.targets[: len(found[0].configs)]
        ranks[row, : len(targets)] = np.unique(targets, return_inverse=True)[1]
        log_ratios[row, : len(targets)] = np.log(targets / targets.min())
        where[row, : len(targets)] = True

    return Batch(
        plan=join_plans(plans),
        readout=np.concatenate(readouts),
        slots=np.concatenate(slots),
        node_ids=np.concatenate(node_ids).astype(np.uint32),
        fresh_weights=fresh_weights,
        stale=np.zeros((*shape, recipe.model.outputs), np.float32),
        ranks=ranks,
        log_ratios=log_ratios,
        where=where,
    )


def pad_batch(batch: Batch, sizes: Sizes) -> Batch:
    return batch._replace(
        plan=pad_plan(batch.plan, sizes),
        readout=pad_rows(batch.readout, sizes.nodes),
        slots=pad_rows(batch.slots, sizes.nodes, batch.fresh_weights.size),
        node_ids=pad_rows(batch.node_ids, sizes.nodes),
    )
