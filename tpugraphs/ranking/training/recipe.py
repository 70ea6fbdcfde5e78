"""Defines the settings of a training run, and reads them from TOML."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, ValidationError

from tpugraphs.base.errors import InputError, reading
from tpugraphs.base.files import StrPath, read_toml
from tpugraphs.base.formats import migrate_recipe, pinned_settings
from tpugraphs.base.parts import BY_NAME, NAMED_BY_THE_CALLER, Part, part_validator
from tpugraphs.base.settings import Settings, fault_in, flatten, typed_value
from tpugraphs.data.schema import Kind
from tpugraphs.ranking.features.nodes import feature_widths
from tpugraphs.ranking.features.settings import InputSettings
from tpugraphs.ranking.models.network import ModelSettings, PureNetwork
from tpugraphs.segment.history import SegmentSettings

_BUILT_IN_LOSSES = {
    name: f"tpugraphs.losses:{name}"
    for name in ("pairwise_hinge", "pairwise_logistic", "list_mle", "mse")
}
_LONGEST_KEY_CHARACTERS = 80  # A message quotes no more of an unknown key than this.


class TrainingSettings(Settings):
    """The `training` section of a recipe."""

    steps: int = Field(ge=1, lt=2**31)
    graphs_per_step: int = Field(ge=1, le=4096)
    configs_per_graph: int = Field(ge=2, le=8192)
    loss: Annotated[Part, part_validator(_BUILT_IN_LOSSES), BY_NAME]
    mse_weight: float = Field(ge=0)
    dropout: float = Field(ge=0, lt=1)
    sign_dropout: float = Field(ge=0, le=1)
    free_cost: bool
    prior: float = Field(ge=0)
    failures: bool
    learning_rate: float = Field(gt=0)
    warmup: float = Field(ge=0, lt=1)
    cosine: bool
    weight_decay: float = Field(ge=0)
    clip_norm: float = Field(gt=0)
    memory_mib: Annotated[float, Field(gt=0)] | Literal["auto"]
    records_mib: Annotated[float, Field(ge=0)] | Literal["auto"]
    checkpoint_every: int = Field(ge=1)


class ValidationSettings(Settings):
    """The `validation` section of a recipe."""

    every: int = Field(ge=1)
    configs_per_graph: int = Field(ge=2)
    metric: Literal["kendall_tau", "top5_slowdown"]


class Recipe(Settings):
    """All settings of a run, with a section for each table of the TOML file.

    `configs/layout.toml` explains every key.
    """

    kind: Kind
    inputs: InputSettings
    model: ModelSettings
    training: TrainingSettings
    segments: SegmentSettings
    validation: ValidationSettings

    @property
    def network(self) -> PureNetwork:
        """The network that the recipe describes, without weights."""
        return PureNetwork(feature_widths(self.kind, self.inputs), self.model)

    @property
    def encoder_steps(self) -> int:
        """The number of steps that train the whole network, before those that tune the head."""
        head_steps = int(self.segments.head_tuning * self.training.steps)
        return self.training.steps - head_steps

    def tunes_head(self, step: int) -> bool:
        """Says whether this step trains the head alone."""
        has_head_steps = self.encoder_steps < self.training.steps
        return has_head_steps and step >= self.encoder_steps

    def changed(self, section: str, **values: Any) -> "Recipe":
        """Returns a copy with these values in one section. They are not validated."""
        new_section = getattr(self, section).model_copy(update=values)
        return self.model_copy(update={section: new_section})

    def continuing(self, begun: Mapping[str, Any] | None) -> "Recipe":
        """Returns the recipe with which to resume a run whose stored settings are `begun`.

        A run that began before a setting existed goes on as it was done then. One whose memory
        is "auto" keeps the memory that it began with, since that decides the length of its lists.
        """
        if not begun:
            return self
        recipe = self
        if self.training.memory_mib == "auto":
            recipe = recipe.changed("training", memory_mib=begun["training.memory_mib"])
        for key, value in pinned_settings(begun).items():
            section, name = key.split(".")
            recipe = recipe.changed(section, **{name: value})
        return recipe

    def outcome_settings(self) -> dict[str, Any]:
        """Returns every setting on which the resulting weights can depend, by `section.key`.

        A checksum of the source stands for each network, loss or feature that is not built in.
        """
        irrelevant = {"training": {"records_mib", "checkpoint_every"}, "kind": True}
        settings = flatten(self.model_dump(mode="json", exclude=irrelevant))  # type: ignore[arg-type]
        for part in (self.model.network, self.training.loss, *self.inputs.features):
            if not part.is_built_in:
                settings[f"the code of {part}"] = part.source_checksum()
        return settings


def read_recipe(
    recipe: StrPath, overrides: Mapping[str, Any], default_kind: Kind, steps: int | None = None
) -> Recipe:
    """Reads a recipe, and applies overrides to it.

    Args:
        recipe: a named recipe or a file. A file need only give what differs from the named recipe
            of its `kind`.
        overrides: keys to change, such as `{"model.width": 32}`.
        default_kind: the kind of a file that states none.
        steps: if given, this replaces `training.steps`.
    """
    path = _recipe_path(recipe)
    with reading(path):
        stated = with_full_keys(_read_flat(path))
        kind = stated.get("kind", default_kind)
        if kind not in get_args(Kind):
            raise InputError(f'kind must be "layout" or "tile", not {reprlib.repr(kind)}.')
        values = _read_flat(_named_recipes()[kind]) | stated
        _validated(values)  # This is checked before the overrides, so that a fault names the file.
    values |= with_full_keys(overrides)
    if steps is not None:
        values |= with_full_keys({"steps": steps})
    return _validated(values)


def stated_settings(recipe: StrPath) -> dict[str, Any]:
    """Returns just what the recipe's file sets, by `section.key`."""
    return with_full_keys(_read_flat(_recipe_path(recipe)))


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Reads `KEY=VALUE` texts. A value is written as in TOML or Python, but text needs no quotes.

    >>> parse_overrides(["model.attention=False", "loss = mse", "learning_rate=3e-4"])
    {'model.attention': False, 'loss': 'mse', 'learning_rate': 0.0003}
    """
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment}: write KEY=VALUE, such as model.width=128.")
        overrides[key.strip()] = typed_value(text.strip())
    return overrides


def with_full_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values by `section.key`, and refuses unknown keys.

    The section may be left out where only one section has the key.
    """
    known_keys = _known_keys()
    by_full_key = {}
    for key, value in flatten(values).items():
        matches = [known for known in known_keys if key in (known, _without_section(known))]
        if len(matches) != 1:
            shown_key = key[:_LONGEST_KEY_CHARACTERS]
            raise InputError(f"unknown setting {shown_key!r}. {_suggestion(key, known_keys)}")
        full_key = matches[0]
        if full_key in by_full_key:
            raise InputError(f"{full_key} is set twice. Remove one.")
        by_full_key[full_key] = value
    return by_full_key


def _named_recipes() -> dict[str, Path]:
    # A wheel carries a copy of `configs/`, and a checkout has the original.
    folder = Path(__file__).with_name("named_recipes")
    if not folder.is_dir():
        folder = Path(__file__).parents[3] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _recipe_path(recipe: StrPath) -> Path:
    named = _named_recipes()
    if isinstance(recipe, str) and recipe in named:
        return named[recipe]
    path = Path(recipe).expanduser()
    if not path.is_file():
        raise InputError(
            f"{recipe}: no such recipe. Give a TOML file, or one of: {', '.join(named)}."
        )
    return path


def _read_flat(path: Path) -> dict[str, Any]:
    """Returns a file's values by dotted keys, brought up to date if an older run stored them."""
    return migrate_recipe(path, flatten(read_toml(path)))


def _known_keys() -> list[str]:
    """Returns every key that a user may set, as `section.key`."""
    keys = []
    for name, field in Recipe.model_fields.items():
        section_fields = getattr(field.annotation, "model_fields", None)
        if section_fields:
            keys += [f"{name}.{key}" for key in section_fields]
        else:
            keys.append(name)
    return [key for key in keys if not key.startswith("inputs.feature_")]  # Training sets these.


def _suggestion(key: str, known_keys: list[str]) -> str:
    """Returns a sentence that names the keys most like an unknown one, or else all keys."""
    name = _without_section(key)[:_LONGEST_KEY_CHARACTERS].lower()
    closest_names = difflib.get_close_matches(name, map(_without_section, known_keys), n=1)
    close_keys = [known for known in known_keys if _without_section(known) in closest_names]
    if close_keys:
        return f"Did you mean {' or '.join(close_keys)}?"
    return f"The settings are: {', '.join(known_keys)}."


def _without_section(key: str) -> str:
    return key.rpartition(".")[2]


def _validated(values: Mapping[str, Any]) -> Recipe:
    """Returns the recipe that has these values, which go by `section.key`."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        if section:
            nested.setdefault(section, {})[name] = value
        else:
            nested[name] = value
    try:
        return Recipe.model_validate(nested, context=NAMED_BY_THE_CALLER)
    except ValidationError as error:
        raise fault_in(error) from error
