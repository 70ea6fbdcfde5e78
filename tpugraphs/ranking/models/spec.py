"""Describes a ranking model as `model.json` does: everything about it except its weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel

from tpugraphs.base.arrays import AnyArray
from tpugraphs.base.errors import InputError, concerning, warn
from tpugraphs.base.parts import Part, as_part
from tpugraphs.base.settings import Settings
from tpugraphs.data.schema import Kind
from tpugraphs.gnn import storage
from tpugraphs.ranking.features.nodes import feature_widths
from tpugraphs.ranking.features.settings import Feature, InputSettings, Segmentation
from tpugraphs.ranking.models.network import MOST_MEMBERS, ModelSettings, Network, PureNetwork


class ModelSpec(Settings):
    """The contents of `model.json`.

    Attributes:
        kind: "layout" or "tile".
        inputs: the `inputs` section of the recipe.
        model: the `model` section of the recipe.
        segmentation: which graphs are cut into segments, and how.
        provenance: how the model was trained. No score depends on it.
    """

    kind: Kind
    inputs: InputSettings
    model: ModelSettings
    segmentation: Segmentation | None
    provenance: dict[str, Any]

    @property
    def network(self) -> PureNetwork:
        """The network that these settings describe, without its weights."""
        return PureNetwork(feature_widths(self.kind, self.inputs), self.model)


def merged(members: Sequence[ModelSpec]) -> ModelSpec | None:
    """Returns the spec of one model that has all of these models as members of its ensemble.

    The members of one model run on the same batches. So the result is None if their settings
    differ, as `_settings_to_share` defines, or if there are more than `MOST_MEMBERS`.
    """
    member_count = sum(member.model.members for member in members)
    distinct_settings = {_settings_to_share(member) for member in members}
    if member_count > MOST_MEMBERS or len(distinct_settings) > 1:
        return None
    provenance: dict[str, Any] = {}
    for key in ("trained_on", "measured_by", "graphs"):
        items = {item for member in members for item in member.provenance.get(key, [])}
        provenance[key] = sorted(items)
    provenance["decisions"] = max(member.provenance.get("decisions", 0) for member in members)
    provenance["segments"] = {"when": _cuts_when(members[0])}
    model = members[0].model.model_copy(update={"members": member_count})
    # Members that cut graphs into segments only to fit in memory may do so at different sizes. The
    # ensemble takes the segmentation of the member that cuts the smallest graphs.
    first_to_cut = min(members, key=_cuts_above)
    return first_to_cut.model_copy(update={"model": model, "provenance": provenance})


def _settings_to_share(spec: ModelSpec) -> tuple[object, ...]:
    """Returns the settings that models must have in common to be merged."""
    one_member = spec.model.model_copy(update={"members": 1})
    if spec.segmentation is not None and _cuts_when(spec) == "auto":
        # With "auto", the sizes of segments depend on how much memory each model had in training.
        # They may differ, and only the method of cutting must agree.
        return spec.kind, spec.inputs, one_member, spec.segmentation.partition
    return spec.kind, spec.inputs, one_member, spec.segmentation


def _cuts_when(spec: ModelSpec) -> str:
    """Returns when training cut graphs into segments: "auto", "always" or "never".

    This is `segments.when` of the recipe that the model was trained with.
    """
    return spec.provenance.get("segments", {}).get("when", "auto")


def _cuts_above(spec: ModelSpec) -> int:
    """Returns the number of nodes above which a graph is cut, or 0 if none is ever cut."""
    return 0 if spec.segmentation is None else spec.segmentation.above


class _Provenance(BaseModel):
    """The keys of a provenance that code reads back, and whose values must have the right types."""

    trained_on: list[str] = []
    measured_by: list[str] = []
    graphs: list[str] = []
    decisions: int = 0
    segments: dict[str, str | float] = {}


def _checked_provenance(provenance: dict[str, Any]) -> dict[str, Any]:
    _Provenance(**provenance)  # This raises an error if a value has the wrong type.
    return provenance


class _Stored(ModelSpec, storage.Description):
    """A spec as it is read from a file, where a user's network and features are only names."""

    provenance: Annotated[dict[str, Any], AfterValidator(_checked_provenance)]


def read_model(
    folder: Path, network: type[Network] | str | None, features: Sequence[Feature | str]
) -> tuple[ModelSpec, dict[str, AnyArray]]:
    """Reads a model folder, adds the user's code, and checks that the weights fit the network."""
    stored, weights = storage.RANKING.read(folder, _Stored)
    with concerning(folder / storage.RANKING.file):
        spec = _with_code(stored, network, features)
        stored_shapes = {name: np.shape(array) for name, array in weights.items()}
        if stored_shapes != spec.network.shapes():
            raise InputError(
                f"its weights do not fit the network, or these settings. {storage.RESTORE}"
            )
    return spec, weights


def _with_code(
    stored: _Stored, network: type[Network] | str | None, features: Sequence[Feature | str]
) -> ModelSpec:
    """Puts the caller's network and features in place of the names that the file holds."""
    needed_networks = [] if stored.model.network.is_built_in else [stored.model.network]
    supplied_networks = [] if network is None else [network]
    network_parts = _supplied_parts("network", needed_networks, supplied_networks)
    feature_parts = _supplied_parts("feature", stored.inputs.features, features)

    fields = {key: getattr(stored, key) for key in ModelSpec.model_fields}
    fields["inputs"] = stored.inputs.model_copy(update={"features": tuple(feature_parts)})
    if network_parts:
        fields["model"] = stored.model.model_copy(update={"network": network_parts[0]})
    return ModelSpec(**fields)


def _supplied_parts(
    role: Literal["network", "feature"], needed: Sequence[Part], supplied: Sequence[object]
) -> list[Part]:
    """Returns the caller's networks or features as `Part`s, which are pieces of code with names.

    It raises an error if their number is not the number that the model needs. It warns if one has a
    different name from the one that the model was trained with.
    """
    if len(supplied) != len(needed):
        if not needed:
            raise InputError(f"has no {role} of a user's own, but one was given. Leave it out.")
        flags = " ".join(f"--{role} {part}" for part in needed)
        keyword = "network=" if role == "network" else "features="
        raise InputError(
            f"needs code that only you can give, since loading imports none: {flags} (in "
            f"Python, {keyword})."
        )
    parts = [as_part(code) for code in supplied]
    for trained, part in zip(needed, parts, strict=True):
        if _name_without_module(trained) != _name_without_module(part):
            warn(f"The model was trained with the {role} {trained}, and is given {part}.")
    return parts


def _name_without_module(part: Part) -> str:
    return part.name.rpartition(":")[2]
