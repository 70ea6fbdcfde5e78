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


def draw(settings: SegmentSettings, segments: int, visit: int, seed: Sequence[int]) -> Draw:
    """A pool lasts for at most one pass over the segments, and in that time none comes twice.

    So a graph of one segment gets new configs at every visit. However many segments there are,
    an entry is filled once and then read until its segment's turn, or the pool's end.
    """
    count = min(settings.per_step, segments)
    uses_table = settings.history and settings.keep > 0
    lifetime = min(settings.pool_visits, segments // count) if uses_table else 1
    pool, place = divmod(visit, lifetime)
    order = np.random.default_rng([*seed, 0, pool]).permutation(segments)
    fresh = order[place * count : (place + 1) * count]
    # Once per segment, not per config: configs must differ by their choices alone.
    kept = np.random.default_rng([*seed, 1, visit]).random(segments) < settings.keep
    kept[fresh] = False
    return Draw(
        pool=pool,
        lasts=place + 1 < lifetime,
        fresh=tuple(fresh.tolist()),
        fresh_weight=settings.keep + (1 - settings.keep) * segments / count,
        stale=tuple(np.flatnonzero(kept).tolist()),
    )


def draw_for_head(settings: SegmentSettings, segments: int, visit: int) -> Draw:
    """While the head alone is tuned, every segment counts once, as it does in inference."""
    pool, place = divmod(visit, settings.pool_visits)
    return Draw(pool, place + 1 < settings.pool_visits, (), 0.0, tuple(range(segments)))
