"""The optimiser that trains every network here, on weights that are named by their paths."""

from typing import Any

import optax

from tpugraphs.models.network import Weights

_FAST = 100


def adamw(rate: Any, weight_decay: float, clip_norm: float) -> Any:
    """With clipping. Only matrices decay, and the few weights named `overall` learn faster."""

    def matrices(weights: Weights) -> dict[str, bool]:
        return {name: name.endswith((".kernel", ".embedding")) for name in weights}

    def overall(weights: Weights) -> dict[str, bool]:
        return {name: name.endswith(".overall") for name in weights}

    return optax.chain(
        optax.clip_by_global_norm(clip_norm),
        optax.adamw(rate, weight_decay=weight_decay, mask=matrices),
        optax.masked(optax.scale(_FAST), overall),
    )


def rise_and_decay(peak: float, steps: int, warmup: int, *, cosine: bool = True) -> Any:
    """A learning rate for each step. None is 0."""
    rise = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    decay = optax.cosine_decay_schedule(peak, steps - warmup, alpha=0 if cosine else 1)
    return optax.join_schedules([rise, decay], [warmup])
