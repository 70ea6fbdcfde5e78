"""Which configs and segments a visit to a graph uses. Nothing depends on earlier steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpugraphs.segment.settings import SegmentSettings


class Draw(NamedTuple):
    """Visits that share a `pool` rank the same configs, so they can share table entries."""

    pool: int
    lasts: bool  # Whether the next visit has this pool too.
    fresh: tuple[int, ...]  # Segments that are encoded with gradients.
    fresh_weight: float
    stale: tuple[int, ...]  # Segments that count once, without gradients.


def draw(
    settings: SegmentSettings, segments: int, visit: int, visits: float, seed: Sequence[int]
) -> Draw:
    """A pool lasts for at most one pass over the segments, and in that time none comes twice.

    So a graph of one segment gets new configs at every visit. However many segments there are,
    an entry is filled once and then read until its segment's turn, or the pool's end. `visits` is
    how many the graph gets in the whole run.
    """
    count = min(settings.per_step, segments)
    uses_table = settings.history and settings.keep > 0
    lifetime = min(_most_visits(settings, visits), segments // count) if uses_table else 1
    pool, place = divmod(visit, lifetime)
    order = np.random.default_rng([*seed, 0, pool]).permutation(segments)
    fresh = order[place * count : (place + 1) * count]
    keep = settings.keep
    if uses_table and settings.keep_rises:
        # Entries go stale ever more slowly as the rate decays, and dropping them only adds noise.
        keep += (1 - keep) * min(2 * visit / visits, 1)
    # Once per segment, not per config: configs must differ by their choices alone.
    kept = np.random.default_rng([*seed, 1, visit]).random(segments) < keep
    kept[fresh] = False
    return Draw(
        pool=pool,
        lasts=place + 1 < lifetime,
        fresh=tuple(fresh.tolist()),
        fresh_weight=keep + (1 - keep) * segments / count,
        stale=tuple(np.flatnonzero(kept).tolist()),
    )


def draw_for_head(settings: SegmentSettings, segments: int, visit: int, visits: float) -> Draw:
    """While the head alone is tuned, every segment counts once, as it does in inference."""
    lifetime = _most_visits(settings, visits)
    pool, place = divmod(visit, lifetime)
    return Draw(pool, place + 1 < lifetime, (), 0.0, tuple(range(segments)))


def _most_visits(settings: SegmentSettings, visits: float) -> int:
    """How wrong an entry is depends on how much of the run has passed since it was written."""
    return max(1, round(settings.pool_life * visits))
