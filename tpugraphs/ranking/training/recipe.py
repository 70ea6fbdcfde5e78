"""The settings of a training run, and reading them from TOML."""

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

_LOSSES = ("pairwise_hinge", "pairwise_logistic", "list_mle", "mse")


class TrainingSettings(Settings):
    steps: int = Field(ge=1, lt=2**31)
    graphs_per_step: int = Field(ge=1, le=4096)
    configs_per_graph: int = Field(ge=2, le=8192)
    loss: Annotated[Part, part_validator({x: f"tpugraphs.losses:{x}" for x in _LOSSES}), BY_NAME]
    mse_weight: float = Field(ge=0)
    dropout: float = Field(ge=0, lt=1)
    sign_dropout: float = Field(ge=0, le=1)
    free_cost: bool
    failures: bool
    learning_rate: float = Field(gt=0)
    warmup: float = Field(ge=0, lt=1)
    cosine: bool
    weight_decay: float = Field(ge=0)
    clip_norm: float = Field(gt=0)
    memory_mib: float = Field(gt=0)
    records_mib: float = Field(ge=0)
    checkpoint_every: int = Field(ge=1)


class ValidationSettings(Settings):
    every: int = Field(ge=1)
    configs_per_graph: int = Field(ge=2)
    metric: Literal["kendall_tau", "top5_slowdown"]


class Recipe(Settings):
    """A section for each table of the TOML file. `configs/layout.toml` explains every key."""

    kind: Kind
    inputs: InputSettings
    model: ModelSettings
    training: TrainingSettings
    segments: SegmentSettings
    validation: ValidationSettings

    @property
    def network(self) -> PureNetwork:
        return PureNetwork(feature_widths(self.kind, self.inputs), self.model)

    @property
    def encoder_steps(self) -> int:
        """The steps before those that tune the head alone."""
        return self.training.steps - int(self.segments.head_tuning * self.training.steps)

    def tunes_head(self, step: int) -> bool:
        return self.training.steps > self.encoder_steps <= step

    def changed(self, section: str, **values: Any) -> "Recipe":
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def continuing(self, begun: Mapping[str, Any] | None) -> "Recipe":
        """Work that was `begun` before a setting existed goes on as it was done then."""
        recipe = self
        for key, value in pinned_settings(begun).items() if begun else ():
            section, name = key.split(".")
            recipe = recipe.changed(section, **{name: value})
        return recipe

    def outcome_settings(self) -> dict[str, Any]:
        """By `section.key`, every setting on which the resulting weights can depend."""
        free = {"training": {"records_mib", "checkpoint_every"}, "kind": True}
        settings = flatten(self.model_dump(mode="json", exclude=free))  # type: ignore[arg-type]
        parts = self.model.network, self.training.loss, *self.inputs.features
        own = [part for part in parts if not part.is_built_in]
        return settings | {f"the code of {part}": part.source_checksum() for part in own}


def read_recipe(
    recipe: StrPath, overrides: Mapping[str, Any], default_kind: Kind, steps: int | None = None
) -> Recipe:
    """A named recipe or a file, with `overrides` such as `{"model.width": 32}` on top.

    A file need only give what differs from the named recipe of its `kind`.
    """
    path = _find(recipe)
    with reading(path):
        given = with_full_keys(_read_toml(path))
        kind = given.get("kind", default_kind)
        if kind not in get_args(Kind):
            raise InputError(f'kind must be "layout" or "tile", not {reprlib.repr(kind)}.')
        values = _read_toml(_named_recipes()[kind]) | given
        _validate(values)
    values |= with_full_keys(overrides)
    return _validate(values if steps is None else values | with_full_keys({"steps": steps}))


def stated_settings(recipe: StrPath) -> dict[str, Any]:
    """By `section.key`, what the recipe's own file sets."""
    return with_full_keys(_read_toml(_find(recipe)))


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Reads `KEY=VALUE` texts. A value is TOML, but text needs no quotes.

    >>> parse_overrides(["model.attention=False", "loss = mse", "learning_rate=3e-4"])
    {'model.attention': False, 'loss': 'mse', 'learning_rate': 0.0003}
    """
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set {assignment}: write KEY=VALUE, such as model.width=128.")
        overrides[key] = typed_value(text)
    return overrides


def _named_recipes() -> dict[str, Path]:
    # A wheel carries a copy of `configs/`; a checkout has the original.
    folder = Path(__file__).with_name("named_recipes")
    if not folder.is_dir():
        folder = Path(__file__).parents[3] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _find(recipe: StrPath) -> Path:
    named = _named_recipes()
    if isinstance(recipe, str) and recipe in named:
        return named[recipe]
    path = Path(recipe).expanduser()
    if not path.is_file():
        raise InputError(
            f"{recipe}: no such recipe. Give a TOML file, or one of: {', '.join(named)}."
        )
    return path


def _read_toml(path: Path) -> dict[str, Any]:
    return migrate_recipe(path, flatten(read_toml(path)))


def _known_keys() -> list[str]:
    keys = []
    for name, field in Recipe.model_fields.items():
        section = getattr(field.annotation, "model_fields", None)
        keys += [f"{name}.{key}" for key in section] if section else [name]
    return [key for key in keys if not key.startswith("inputs.feature_")]  # Training sets these.


def with_full_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens to `section.key`. The section may be left out where only one has the key."""
    known, full = _known_keys(), {}
    for key, value in flatten(values).items():
        matches = [name for name in known if key in (name, _leaf(name))]
        if len(matches) != 1:
            raise InputError(f"unknown setting {key[:80]!r}. {_suggestion(key, known)}")
        if matches[0] in full:
            raise InputError(f"{matches[0]} is set twice. Remove one.")
        full[matches[0]] = value
    return full


def _suggestion(key: str, known: list[str]) -> str:
    leaves = difflib.get_close_matches(_leaf(key)[:80].lower(), map(_leaf, known), n=1)
    close = [name for name in known if _leaf(name) in leaves]
    if close:
        return f"Did you mean {' or '.join(close)}?"
    return f"The settings are: {', '.join(known)}."


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _validate(values: Mapping[str, Any]) -> Recipe:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, leaf = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[leaf] = value
    try:
        return Recipe.model_validate(nested, context=NAMED_BY_THE_CALLER)
    except ValidationError as error:
        raise fault_in(error) from error
