"""The choices that make up the built-in language model's program.

They belong to the program and not to a time model, so no model stores them.
"""

from dataclasses import dataclass

from tpugraphs.assumptions.entries import fact, guess, table_for


@dataclass(frozen=True)
class LanguageModelAssumptions:
    """What a tuned implementation is taken to do."""

    expert_capacity: float = guess(
        1.25,
        "ratio",
        "An expert in a batch has room for so much more than an even share of the tokens.",
        source="The usual capacity factor, as in the Switch Transformer.",
    )
    grouped_tile_rows: int = guess(
        512,
        "rows",
        "A grouped matmul's tiles have so many rows, or twice as many where groups are tall.",
        source="It was set with the published measurements in view, and no fit moves it.",
    )
    tall_group_tiles: int = guess(
        16,
        "tiles",
        "A group is tall if it fills so many tiles.",
        source="It was set with the published measurements in view, and no fit moves it.",
    )
    widest_grouped_tile: int = guess(
        2048,
        "elements",
        "No side of such a tile is wider.",
        source="It was set with the published measurements in view, and no fit moves it.",
    )
    splash_blocks: tuple[int, ...] = guess(
        (2048, 1024, 512),
        "tokens",
        "The blocks that the splash kernel may take, widest first.",
        source="The blocks of the published kernels and recipes.",
    )
    fewest_splash_blocks: int = guess(
        4,
        "blocks",
        "The widest is taken only if a sequence has so many, so that a causal mask can skip some.",
        source="It was set with the published measurements in view, and no fit moves it.",
    )
    most_fused_backward_blocks: int = guess(
        8,
        "blocks",
        "The fused backward kernel writes the queries' gradient once for each block of keys, so"
        " it takes no more.",
    )
    most_logits: int = guess(
        2**28,
        "elements",
        "The loss is tiled so that a device holds no more at once.",
        source="It was set with the published measurements in view, and no fit moves it.",
    )
    weights_per_scale: int = fact(
        128,
        "weights",
        "So many 4-bit weights share a scale.",
        source="The group size of nearly all AWQ and GPTQ checkpoints.",
    )
    usual_tensor_ways: int = guess(
        16, "devices", "Beyond this, a layer's two all-reduces outweigh what its matmuls gain."
    )
    usable_serving_memory: float = guess(
        0.9,
        "share",
        "Weights and cache may take so much of the memory. The rest is left for activations.",
    )


LANGUAGE_MODEL = table_for(LanguageModelAssumptions, "tpu")  # They are the same on every platform.
