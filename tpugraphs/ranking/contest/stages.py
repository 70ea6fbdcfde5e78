"""Says what is trained for the contest, and which programs each member of an ensemble holds out.

The best teams trained one model on all layout collections together, since each collection teaches
much about the others. They then tuned a copy on each collection, and averaged several such models.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tpugraphs.data.record import split_id
from tpugraphs.ranking.training.recipe import Recipe, read_recipe
from tpugraphs.ranking.training.records import RecordSummary

JOINT = "layout"  # This names the stage that trains on all layout collections together.
_RECIPES = {
    JOINT: "full-layout",
    "layout:xla:default": "full-xla-default",
    "layout:xla:random": "full-xla-random",
    "layout:nlp:default": "full-nlp-default",
    "layout:nlp:random": "full-nlp-random",
    "tile:xla": "full-tile-xla",
}
HELD_OUT_ONE_IN = 10  # A member holds out one program in so many, to choose its weights by.
_FEWEST_PROGRAMS_TO_HOLD_OUT = 3


class Stage(NamedTuple):
    """One training run of each member.

    Attributes:
        name: `JOINT`, or the collection that the stage makes the model of.
        collections: those that it trains on.
    """

    name: str
    collections: tuple[str, ...]

    @property
    def is_tuning(self) -> bool:
        """Whether it starts from the member's joint model."""
        return self.name.startswith(f"{JOINT}:")

    def recipe(self, overrides: Mapping[str, Any], steps: int | None = None) -> Recipe:
        """Returns its recipe. A tuning stage has the inputs and the network of the joint one."""
        recipe = read_recipe(_RECIPES[self.name], overrides, "layout", steps)
        if not self.is_tuning:
            return recipe
        joint = read_recipe(_RECIPES[JOINT], overrides, "layout")
        return recipe.model_copy(update={"inputs": joint.inputs, "model": joint.model})


def stages_for(collections: Collection[str]) -> list[Stage]:
    """Returns a member's stages in their order, given the collections that can be trained on."""
    stages = [Stage(name, (name,)) for name in _RECIPES if name in collections]
    layout_collections = tuple(stage.name for stage in stages if stage.is_tuning)
    if layout_collections:
        stages.insert(0, Stage(JOINT, layout_collections))
    return stages


def folder_name(name: str) -> str:
    """Returns the name of a stage or a collection in a form that every file system takes."""
    return name.replace(":", "-")


def held_out_programs(records: Sequence[RecordSummary], member: int) -> set[str]:
    """Returns the training programs that a member validates on, and so never trains on.

    The dataset's `valid/` split is kept for the figures that stand beside the published ones, so
    it must choose nothing. A program is held out of all collections and stages at once. Each member
    holds out others, so that the ensemble as a whole learns from every program.
    """
    by_source = defaultdict(set)
    for record in records:
        collection, _ = split_id(record.id)
        source = str(collection).split(":")[1]  # This is "xla" or "nlp".
        by_source[source].add(record.program)
    held_out = set()
    for programs in by_source.values():
        if len(programs) >= _FEWEST_PROGRAMS_TO_HOLD_OUT:
            shuffled = sorted(programs, key=_shuffled)
            first = member % min(HELD_OUT_ONE_IN, len(shuffled))
            held_out.update(shuffled[first::HELD_OUT_ONE_IN])
    return held_out


def _shuffled(name: str) -> bytes:
    """Returns a key that sorts names at random, and alike on every machine."""
    return hashlib.sha256(name.encode(errors="replace")).digest()
