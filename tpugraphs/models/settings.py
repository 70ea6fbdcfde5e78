"""The `model` section of a recipe, and what follows from it."""

from typing import Literal

from pydantic import Field

from tpugraphs.data.schema import TILE_FEATURES
from tpugraphs.settings import Settings

MOST_MEMBERS = 64
POOLED_WIDTH = 16  # The history table holds this many numbers for each (segment, config).


class ModelSettings(Settings):
    family: Literal["tpugraphs", "tgraph", "paper-gcn", "paper-sage", "paper-sage-late"]
    width: int = Field(ge=2, le=4096)
    layers: int = Field(ge=0, le=32)
    attention: bool
    search_signs: bool
    readout: Literal["sum", "pooled"]
    members: int = Field(ge=1, le=MOST_MEMBERS)

    @property
    def outputs(self) -> int:
        """How many numbers each node adds to its graph's sum, over all members."""
        own = 1 if self.readout == "sum" else POOLED_WIDTH
        paper = {"paper-gcn": 2 * self.width + 1, "paper-sage": self.width}
        late = {"paper-sage-late": self.width + TILE_FEATURES + 1}
        return self.members * ({"tpugraphs": own, "tgraph": 2} | paper | late)[self.family]

    @property
    def normalisers(self) -> int:
        """How many times attention is applied."""
        counts = {"tpugraphs": self.layers + 1, "tgraph": self.layers + 2}
        return self.attention * counts.get(self.family, 0)

    @property
    def is_ours(self) -> bool:
        """Only our own family centres sums on the context, takes segments and keeps states."""
        return self.family == "tpugraphs"

    @property
    def is_local(self) -> bool:
        """Whether a node depends on its neighbourhood alone, as shared states need."""
        return self.family != "tgraph"
