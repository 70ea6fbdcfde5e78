"""The constants with which the built-in language model is written as a JAX program.

They decide which program is estimated, and not how fast a device runs it. So unlike the other
tables of assumptions, this one is not saved with a fitted time model.

Each entry gives a value, its unit and its meaning. A `guess` is set by hand, and a `fact` is taken
from a reference. The entries use these terms:

- In a mixture of experts, the tokens that go to one expert are a *group* of rows. A *grouped
  matmul* is one kernel that multiplies each group by its own expert's matrix. A group is *tall* if
  it has many rows.
- *Splash attention* is JAX's flash attention kernel for TPUs.
"""

from dataclasses import dataclass

from tpugraphs.assumptions.entries import fact, guess, table_for

_SET_BY_HAND = "It was set with the published measurements in view, and no fit moves it."


@dataclass(frozen=True)
class LanguageModelAssumptions:
    """What a tuned implementation of a language model is taken to do."""

    expert_capacity: float = guess(
        1.25,
        "ratio",
        "Where all experts run as one batched matmul, each has room for this many times the tokens"
        " that it would get if they were shared out evenly.",
        source="The usual capacity factor, as in the Switch Transformer.",
    )
    grouped_tile_rows: int = guess(
        512,
        "rows",
        "A tile of the experts' grouped matmul on a TPU has this number of rows, or twice as many"
        " if the groups are tall (see tall_group_tiles).",
        source=_SET_BY_HAND,
    )
    tall_group_tiles: int = guess(
        16,
        "tiles",
        "A grouped matmul doubles the height of its tiles if an expert's rows fill at least this"
        " number of tiles on average, and if the doubled height divides the rows.",
        source=_SET_BY_HAND,
    )
    widest_grouped_tile: int = guess(
        2048,
        "elements",
        "A tile of the experts' grouped matmul on a TPU spans at most this number of input"
        " features, and of output features.",
        source=_SET_BY_HAND,
    )
    splash_blocks: tuple[int, ...] = guess(
        (2048, 1024, 512),
        "tokens",
        "The splash attention kernel works in blocks of one of these sizes, listed widest first."
        " The last is for short sequences and narrow windows.",
        source="The blocks of the published kernels and recipes.",
    )
    fewest_splash_blocks: int = guess(
        4,
        "blocks",
        "The splash attention kernel takes its widest block only if a sequence holds at least this"
        " number of them, so that a causal mask can skip some.",
        source=_SET_BY_HAND,
    )
    most_fused_backward_blocks: int = guess(
        8,
        "blocks",
        "Splash attention's fused backward kernel cuts the keys into at most this number of blocks,"
        " since it writes the queries' gradient once for each block.",
    )
    most_logits: int = guess(
        2**28,
        "elements",
        "The training loss is tiled so that a device holds at most this number of logits at once.",
        source=_SET_BY_HAND,
    )
    weights_per_scale: int = fact(
        128,
        "weights",
        "In a 4-bit matrix, each group of this number of weights shares one scale.",
        source="The group size of nearly all AWQ and GPTQ checkpoints.",
    )
    usual_tensor_ways: int = guess(
        16,
        "devices",
        "Tensor parallelism usually spans at most this number of devices. With more, a layer's two"
        " all-reduces outweigh what its matmuls gain.",
    )
    usable_serving_memory: float = guess(
        0.9,
        "share",
        "A served model's weights and cache may take this share of a device's memory. The rest is"
        " left for activations.",
    )


# `table_for` needs a platform. Any would do, because these values are the same on all of them.
LANGUAGE_MODEL = table_for(LanguageModelAssumptions, "tpu")
