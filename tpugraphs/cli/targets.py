"""Estimates whatever a TARGET names: a script, a function, a language model or an HLO file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tpugraphs as tg
from tpugraphs.base.errors import InputError, concerning

if TYPE_CHECKING:
    from tpugraphs.hardware.hosts import Network
    from tpugraphs.hardware.slices import Slice


@dataclass(frozen=True)
class Target:
    """A program, as the command line describes it.

    Attributes:
        text: the TARGET itself, such as "train.py:step", "llama-8b" or "module.hlo". In
            "file.py:name", the name is usually that of a *builder*: a function that returns the
            function to estimate and its arguments.
        script: the script that `text` names, or None if it names none.
        arguments_name: the value of `--args`, which names the arguments in the same file. If it is
            given, `text` names the function to estimate, and not a builder.
        mesh_axes: the size of each axis of the mesh that `--mesh` asks for, or None.
        options: the keywords from `--option`. They go to whatever makes the arguments.
    """

    text: str
    script: "tg.Script | None"
    arguments_name: str | None
    mesh_axes: dict[str, int] | None
    options: dict[str, Any]


@dataclass(frozen=True)
class Conditions:
    """Everything that an estimate depends on, apart from the program.

    Each field is passed to `tg.estimate` as the keyword of the same name, and is explained there.
    """

    device: str | None
    slices: int
    model: "tg.TimeModel"
    costs: dict[str, float]
    loops: dict[str, float]
    tokens: float | None = None
    prices: dict[str, float] | None = None
    memory_fraction: float | None = None
    network: "Network | None" = None

    def estimate(self, program: object, *args: object, work: float | None = None) -> "tg.Estimate":
        """Calls `tg.estimate` under these conditions."""
        return tg.estimate(program, *args, work=work, **vars(self))

    def cluster(self) -> "Slice":
        """Returns the devices, with the share of their memory that JAX takes."""
        from tpugraphs.hardware.hosts import host_settings
        from tpugraphs.hardware.machine import named_or_local

        cluster = named_or_local(self.device, self.slices)
        return host_settings(self.memory_fraction, None, [cluster]).applied_to(cluster)


def estimate_target(target: Target, conditions: Conditions) -> "tg.Estimate":
    """Estimates a target. A language model for which no mesh is given gets its usual mesh.

    The estimate's `scenario`, which records what was estimated, keeps the TARGET as it was typed.
    """
    from tpugraphs.programs import targets

    if target.script:
        return _estimate_script(target, target.script, conditions)
    if targets.is_transformer(target.text):
        if not target.mesh_axes:
            target = replace(target, mesh_axes=_usual_mesh(target, conditions))
    elif _names_a_file(target.text):
        return _estimate_file(target, conditions)
    return _estimate_function(target, conditions)


def _names_a_file(text: str) -> bool:
    """Says whether a TARGET is meant as a path, though there may be no such file."""
    from tpugraphs.programs import targets

    if targets.is_built_in(text):
        return False
    return Path(text).expanduser().exists() or ":" not in text


def _estimate_script(target: Target, script: "tg.Script", conditions: Conditions) -> "tg.Estimate":
    from tpugraphs.scripts.script import filled

    if target.mesh_axes or target.arguments_name:
        raise InputError(
            f"{target.text}: is run as a script, which makes its own mesh and arguments. To name a "
            f"function in it, write {target.text}:name."
        )
    return tg.estimate_script(**vars(filled(script, target.options)), **vars(conditions))


def _estimate_file(target: Target, conditions: Conditions) -> "tg.Estimate":
    path = target.text
    if target.mesh_axes or target.arguments_name or target.options:
        raise InputError(f"{path}: is already traced, so it takes no --mesh, --option or --args.")
    estimate = conditions.estimate(path)
    return replace(estimate, scenario=replace(estimate.scenario, target=path))


def _estimate_function(target: Target, conditions: Conditions) -> "tg.Estimate":
    """Loads the target's function and arguments, and estimates them, with any mesh in effect."""
    from tpugraphs.programs import targets
    from tpugraphs.programs.meshes import mesh_for, within

    name = targets.target_name(target.text)
    keywords = dict(target.options)
    mesh = None
    if target.mesh_axes:
        mesh = mesh_for(target.mesh_axes, conditions.device, conditions.slices)
        keywords["mesh"] = mesh
    with targets.running_users_code(target.text), within(mesh):
        function, args, work = targets.load_with_work(
            target.text, target.arguments_name, **keywords
        )
        estimate = conditions.estimate(function, *args, work=work)

    # For a language model, the estimate already lists the value that was used for every option.
    # Those values take precedence over the ones that were typed.
    options = target.options | estimate.scenario.options
    scenario = replace(estimate.scenario, target=target.text, options=options)
    return replace(estimate, name=name, scenario=scenario)


def _usual_mesh(target: Target, conditions: Conditions) -> dict[str, int]:
    """Returns the mesh on which such a language model is usually run."""
    from tpugraphs.programs import targets
    from tpugraphs.programs.transformer.builder import LanguageModel
    from tpugraphs.programs.transformer.usual_mesh import usual_mesh

    model = LanguageModel.of(targets.build_of(target.text))
    assert model is not None
    cluster = conditions.cluster()
    with concerning(target.text):
        return usual_mesh(model, target.options, cluster)
