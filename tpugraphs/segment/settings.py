"""The `segments` section of a recipe."""

from typing import Literal

from pydantic import Field

from tpugraphs.inputs.settings import Partitioner
from tpugraphs.settings import Settings


class SegmentSettings(Settings):
    when: Literal["auto", "always", "never"]
    nodes: int = Field(ge=1)
    partition: Partitioner
    per_step: int = Field(ge=1, le=4096)
    keep: float = Field(ge=0, le=1)
    keep_rises: bool
    history: bool
    pool_life: float = Field(ge=0, le=1)
    table_mib: float = Field(ge=0)
    head_tuning: float = Field(ge=0, lt=1)
