"""The optimiser that trains every network here, on weights that are named by their paths."""

from collections.abc import Collection
from typing import Any

import optax

from tpugraphs.models.network import Weights

_FAST = 100


def adamw(rate: Any, weight_decay: float, clip_norm: float, fast: Collection[str] = ()) -> Any:
    """With clipping. Only matrices decay, and the `fast` weights have a rate of their own."""

    def matrices(weights: Weights) -> dict[str, bool]:
        return {name: name.endswith((".kernel", ".embedding")) for name in weights}

    update = optax.adamw(rate, weight_decay=weight_decay, mask=matrices)
    if fast:
        # These are logs, so a gradient shrinks with its weight. A short memory keeps it falling.
        of_logs = optax.adam(_FAST * rate, b2=0.95, eps=1e-16)
        update = optax.partition(
            {False: update, True: of_logs}, lambda weights: {name: name in fast for name in weights}
        )
    return optax.chain(optax.clip_by_global_norm(clip_norm), update)


def rise_and_decay(peak: float, steps: int, warmup: int, *, cosine: bool = True) -> Any:
    """A learning rate for each step. None is 0."""
    rise = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    decay = optax.cosine_decay_schedule(peak, steps - warmup, alpha=0 if cosine else 1)
    return optax.join_schedules([rise, decay], [warmup])
