"""Lists the candidates that a comparison has on some devices, and takes them through the tiers."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import jax

from tpugraphs.base.errors import InputError
from tpugraphs.comparing import proposals
from tpugraphs.comparing.choices import DEVICE, MESH, Choice, MeshAxes, choices_of, meshes_of
from tpugraphs.comparing.dispatch import Policy, dispatching
from tpugraphs.comparing.jobs import Study
from tpugraphs.comparing.plans.search import could_fit, search
from tpugraphs.comparing.plans.space import plans_for
from tpugraphs.comparing.scripts import script_candidates
from tpugraphs.comparing.standing import Candidate
from tpugraphs.comparing.tiers import Tiers
from tpugraphs.hardware.hosts import HostSettings
from tpugraphs.hardware.machine import (
    is_present,
)
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.transformer.builder import LanguageModel
from tpugraphs.scripts.script import Script
from tpugraphs.timing.reports.budget import Budget
from tpugraphs.timing.time_model import TimeModel


@dataclass(frozen=True)
class Task:
    """What `compare` was asked, apart from the devices. It explains most of the fields.

    Attributes:
        searched_model: the language model whose plans are searched, if there is one.
    """

    build: Callable[..., Any] | Script
    options: Mapping[str, Iterable[Any]]
    slices: int
    mesh: MeshAxes | None
    searched_model: LanguageModel | None
    hosts: HostSettings
    budget: Budget
    time_model: TimeModel
    propose: bool
    bounds_only: bool
    measure: int
    check: bool
    policy: Policy

    def require_choices(self, *, has_several_devices: bool, has_open_size: bool) -> None:
        """Raises if there is nothing to choose, or if a script is asked for what it cannot do."""
        has_mesh = self.mesh is not None or self.propose or self.searched_model is not None
        if isinstance(self.build, Script):
            if has_mesh or self.measure or self.bounds_only or self.policy.executor:
                raise InputError(
                    "a script makes its own mesh, and is only estimated, on this machine. Vary its "
                    "arguments with options."
                )
        elif has_open_size and not has_mesh:
            raise InputError("without a mesh, the program uses one device, whatever the size.")
        elif not (self.options or has_mesh or has_several_devices):
            raise InputError("there is nothing to compare. Give options, or the axes of a mesh.")

    def could_fit(self, cluster: Slice) -> bool:
        """Returns False if a quick sketch shows that a language model is far too large."""
        if not self.searched_model:
            return True
        cluster = self.hosts.applied_to(cluster)
        setups = [
            self.searched_model.setup(plan)
            for choice in choices_of(self.options, meshes=[])
            for plan in plans_for(self.searched_model, choice, cluster, [cluster])
        ]
        return could_fit(setups, cluster)

    def candidates_on(self, named: Mapping[str | None, Slice]) -> list[Candidate]:
        """Returns the candidates that were tried on these clusters, by the user's names."""
        clusters = {name: self.hosts.applied_to(cluster) for name, cluster in named.items()}
        if isinstance(self.build, Script):
            script = replace(self.build, timeout=self.policy.timeout or self.build.timeout)
            return script_candidates(
                script,
                self.options,
                clusters,
                self.time_model,
                self.budget,
                self.hosts,
                progress=self.policy.progress,
            )

        groups = _choice_groups(
            self.build, self.options, self.mesh, clusters, self.searched_model, self.propose
        )
        study = Study(
            build=self.build,
            choices=list(chain.from_iterable(groups)),
            devices=list(clusters),
            propose=self.propose,
            is_measured=self.measure > 0,
            slices=self.slices,
            hosts=self.hosts,
        )
        with dispatching(study, self.policy) as dispatch:
            tiers = Tiers(study, self.time_model, dispatch, self.budget)
            if self.searched_model:
                search(tiers, study, [len(group) for group in groups], self.searched_model)
            else:
                tiers.set_lower_bounds()
                if self.measure:
                    tiers.measure(self.measure, check=self.check)
                elif not self.bounds_only:
                    tiers.estimate(places=1)
        return tiers.tried


def _choice_groups(
    build: Callable[..., Any],
    options: Mapping[str, Iterable[Any]],
    axes: MeshAxes | None,
    clusters_by_name: Mapping[str | None, Slice],
    searched_model: LanguageModel | None,
    propose: bool,
) -> list[list[Choice]]:
    """Returns a group of choices for each device and each combination of what the user gave.

    In a search, a group has all the plans that complete its combination. Otherwise it has just the
    combination itself.
    """
    clusters = list(clusters_by_name.values())
    groups = []
    for name, cluster in clusters_by_name.items():
        if propose:
            choices = _proposed_choices(options, axes, cluster)
            keywords = set(choices[0]) - {MESH, proposals.OPTION}
        else:
            meshes = [] if axes is None else _meshes(axes, cluster)
            choices = choices_of(options, meshes)
            keywords = set(choices[0])
        _require_takes(build, keywords)

        if len(clusters) > 1:
            if DEVICE in choices[0]:
                raise InputError("with several devices, an option cannot be called 'device'.")
            choices = [{DEVICE: name} | choice for choice in choices]
        for choice in choices:
            if searched_model:
                groups.append(plans_for(searched_model, choice, cluster, clusters))
            else:
                groups.append([choice])
    return groups


def _proposed_choices(
    options: Mapping[str, Iterable[Any]], axes: MeshAxes | None, cluster: Slice
) -> list[Choice]:
    """Combines the user's options with each sharding strategy, on the meshes that suit it."""
    meshes = _meshes(proposals.AXES if axes is None else axes, cluster)
    if set(meshes[0]) != set(proposals.AXES):
        raise InputError("proposed shardings are over the axes data and model. Name no others.")
    strategies = list(proposals.STRATEGIES)
    choices = choices_of({proposals.OPTION: strategies, **options}, meshes)
    if any(choice[proposals.OPTION] not in strategies for choice in choices):
        raise InputError(f"a proposed sharding is one of: {', '.join(strategies)}.")
    suited = [
        choice for choice in choices if proposals.suits(choice[proposals.OPTION], choice[MESH])
    ]
    if not suited:
        raise InputError("none of these shardings makes use of such a mesh.")
    return suited


def _meshes(axes: MeshAxes, cluster: Slice) -> list[dict[str, int]]:
    """Returns the meshes of a cluster whose first axis spans its slices."""
    if not cluster.topology and not is_present(cluster):
        raise InputError(f"a mesh divides a slice. Give {cluster} a topology, as in tpu-v5e:4x4.")
    devices = cluster.size if cluster.topology else jax.device_count()
    spanning = []
    for mesh in meshes_of(axes, devices):
        first_size = next(iter(mesh.values()))
        if first_size % cluster.slices == 0:
            spanning.append(mesh)
    if not spanning:
        raise InputError(f"the mesh's first axis must span the {cluster.slices:,} slices.")
    return spanning


def _require_takes(build: Callable[..., Any], keywords: set[str]) -> None:
    """Raises unless `build` can be called with exactly these keywords."""
    try:
        inspect.signature(build).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        names = ", ".join(sorted(keywords)) or "nothing"
        raise InputError(f"build is called with {names}, but cannot be: {error}.") from error
