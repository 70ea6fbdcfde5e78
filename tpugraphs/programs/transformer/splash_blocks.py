"""The blocks in which the splash kernel works on a TPU, and the length that they need.

This is apart from `attention`, so that it can be used without Pallas, which is slow to import.
"""

from math import ceil

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.base.arrays import round_up
from tpugraphs.hardware.tiles import LANES


def block_size(length: int, window: int = 0) -> int:
    """Returns the side of the forward kernel's blocks, in tokens.

    Large blocks need fewer steps, and small ones let a mask skip more. If the chosen block does not
    divide the length, as many smaller blocks take its place, so that little of them is padding.

    >>> block_size(4096), block_size(8192), block_size(8192, window=512), block_size(4224)
    (1024, 2048, 512, 896)
    """
    candidates = LANGUAGE_MODEL.splash_blocks  # The widest comes first.
    usual_block = candidates[-2]
    narrowest_block = candidates[-1]
    limit_by_length = max(length // LANGUAGE_MODEL.fewest_splash_blocks, usual_block)
    limit_by_window = max(window or length, narrowest_block)
    limit = min(limit_by_length, limit_by_window)
    chosen_block = next(block for block in candidates if block <= limit)
    block_count = ceil(length / chosen_block)
    return round_up(ceil(length / block_count), multiple=LANES)


def padded_length(length: int, window: int = 0) -> int:
    """Returns the length, filled up to whole blocks.

    >>> padded_length(4000), padded_length(4096), padded_length(4224)
    (4096, 4096, 4480)
    """
    block = block_size(length, window)
    return ceil(length / block) * block


def fused_backward_block(length: int, block: int) -> int:
    """Returns how many keys the fused backward kernel takes at once.

    That is the least multiple of the forward kernel's `block` that cuts the padded `length` into
    equal parts, and into few enough of them.
    """
    most_parts = LANGUAGE_MODEL.most_fused_backward_blocks
    multiples = range(block, length + 1, block)
    return next(keys for keys in multiples if length % keys == 0 and length // keys <= most_parts)
