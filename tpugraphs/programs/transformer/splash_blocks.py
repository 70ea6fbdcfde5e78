"""The blocks in which the splash kernel works on a TPU, and the length that they need."""

from math import ceil

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.hardware.tiles import LANES


def block_size(length: int, window: int = 0) -> int:
    """Returns the side of the forward kernel's blocks.

    Large blocks need fewer steps, and small ones let a mask skip more. A length that the block
    would not divide is cut into as many equal blocks, so that little of it is padding.

    >>> block_size(4096), block_size(8192), block_size(8192, window=512), block_size(4224)
    (1024, 2048, 512, 896)
    """
    *_, usual, narrowest = LANGUAGE_MODEL.splash_blocks
    by_length = max(length // LANGUAGE_MODEL.fewest_splash_blocks, usual)
    limit = min(by_length, max(window or length, narrowest))
    widest = next(size for size in LANGUAGE_MODEL.splash_blocks if size <= limit)
    blocks = ceil(length / widest)
    return ceil(length / blocks / LANES) * LANES


def padded_length(length: int, window: int = 0) -> int:
    """Returns the length, filled up to whole blocks.

    >>> padded_length(4000), padded_length(4096), padded_length(4224)
    (4096, 4096, 4480)
    """
    block = block_size(length, window)
    return ceil(length / block) * block


def fused_backward_block(length: int, block: int) -> int:
    """Returns how many keys the fused backward kernel takes at once, of a padded length."""
    sizes = range(block, length + 1, block)
    return next(
        n
        for n in sizes
        if length % n == 0 and length <= LANGUAGE_MODEL.most_fused_backward_blocks * n
    )
