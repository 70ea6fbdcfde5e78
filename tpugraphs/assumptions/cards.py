"""What is assumed of a GPU where the TOML file that describes it leaves a figure out.

These figures belong to the device and not to a time model, so no model stores them.
"""

from dataclasses import dataclass

from tpugraphs.assumptions.entries import fact, guess, table_for

_DATA_SHEETS = "NVIDIA's data sheets."
_LISTED_CARDS = "This is the usual figure among the cards in devices.toml."


@dataclass(frozen=True)
class CardAssumptions:
    """The usual figures of a card on PCIe. A figure in the file always takes precedence."""

    # Arithmetic.
    card_matrix_size: int = guess(
        64,
        "elements",
        "A described GPU pads its matmuls to squares of this side.",
        source=_LISTED_CARDS,
    )
    card_lanes_per_core: int = guess(
        128,
        "lanes",
        "Each streaming multiprocessor of a described GPU does this many float32 operations in "
        "one clock.",
        source="NVIDIA's cards have this many from compute capability 8.6 on.",
    )
    card_clock_hz: float = guess(
        1.8e9, "Hz", "The rate of a described GPU's vector operations follows from this clock."
    )
    card_eight_bit_speedup: float = guess(
        2,
        "ratio",
        "A described GPU multiplies int8 and float8 this many times as fast as bfloat16.",
        source=_LISTED_CARDS,
    )
    card_tf32_slowdown: float = guess(
        2,
        "ratio",
        "A described GPU takes this many times as long for tf32 matmuls as for bfloat16 ones.",
        source=_LISTED_CARDS,
    )
    card_float64_slowdown: float = guess(
        64,
        "ratio",
        "A described GPU takes this many times as long for float64 matmuls as for float32 ones.",
        source="The L4, the L40S and the A10G have this ratio.",
    )
    first_tf32_capability: float = fact(
        8.0,
        "compute capability",
        "GPUs multiply in tf32 from this version on.",
        source=_DATA_SHEETS,
    )
    first_float8_capability: float = fact(
        8.9,
        "compute capability",
        "GPUs multiply in float8 from this version on.",
        source=_DATA_SHEETS,
    )

    # Memory and links.
    card_l2_mib: float = guess(
        50.0, "MiB", "A described GPU has an L2 cache of this size.", source="This is an H100's."
    )
    card_slot_bandwidth: float = guess(
        3.2e10,
        "bytes a second",
        "A described GPU reaches its host, and the host's other cards, at this rate.",
        source="This is the rate of PCIe 4.0 x16.",
    )
    cards_per_host: int = guess(
        8, "cards", "One host holds this many described GPUs.", source=_LISTED_CARDS
    )
    card_network_bandwidth: float = guess(
        2.5e10,
        "bytes a second",
        "A described GPU reaches other hosts at this rate.",
        source="This is a DGX A100's, with 200 Gbit/s for each card.",
    )

    # What XLA's GPU compiler is told of any absent card.
    cores_by_capability: tuple[tuple[str, int, int, int], ...] = fact(
        (
            ("0.0", 100, 1536, 64),
            ("8.0", 164, 2048, 64),
            ("8.1", 100, 1536, 128),
            ("9.0", 228, 2048, 128),
            ("11.0", 100, 1536, 128),
        ),
        "",
        "From each of these compute capabilities on, a streaming multiprocessor has this many KiB "
        "of shared memory, threads, and float32 units.",
        source="NVIDIA's CUDA programming guide. Cards before 8.0 and after 10.x are approximated.",
    )


USUAL_CARD = table_for(CardAssumptions, "gpu")
