"""The entry to a comparison, which checks what was asked and runs the tiers."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from itertools import chain
from typing import Any

import jax

from tpugraphs.base.errors import InputError
from tpugraphs.base.files import StrPath
from tpugraphs.comparing import proposals
from tpugraphs.comparing.choices import DEVICE, MESH, Choice, MeshAxes, choices_of, meshes_of
from tpugraphs.comparing.comparison import Comparison
from tpugraphs.comparing.dispatch import Policy, dispatching
from tpugraphs.comparing.jobs import Study
from tpugraphs.comparing.plans.search import search
from tpugraphs.comparing.plans.space import plans_for
from tpugraphs.comparing.scripts import script_candidates
from tpugraphs.comparing.standing import Candidate, ranked
from tpugraphs.comparing.tiers import Tiers
from tpugraphs.hardware.hosts import Network, host_settings
from tpugraphs.hardware.machine import (
    DeviceLike,
    device_name,
    is_present,
    named_or_local,
    require_present,
)
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.transformer.builder import LanguageModel
from tpugraphs.scripts.script import Script
from tpugraphs.timing.reports.budget import budget_of
from tpugraphs.timing.time_model import TimeModel, as_time_model, warn_if_uncalibrated

_LONGEST_TIMEOUT_SECONDS = 1e6


def compare(
    build: Callable[..., Any] | Script,
    options: Mapping[str, Iterable[Any]] | None = None,
    *,
    device: DeviceLike | list[DeviceLike] | None = None,
    slices: int = 1,
    mesh: MeshAxes | None = None,
    tokens: float | None = None,
    prices: Mapping[str, float] | None = None,
    memory_fraction: float | None = None,
    network: Network | None = None,
    measure: int = 0,
    model: TimeModel | StrPath | None = None,
    propose: bool = False,
    bounds_only: bool = False,
    check: bool = True,
    executor: Executor | None = None,
    timeout: float | None = None,
    fresh: bool = False,
    progress: bool = False,
) -> Comparison:
    """Ranks the variants of a program by their time for the same work, and tells which fit.

    A variant, or candidate, is one combination of the options' values, on one mesh and one device.
    Effort is spent in three tiers. Every candidate is traced, which gives a lower bound on its
    time and memory. Those that could still win are estimated, as by `estimate`. If you ask for it,
    the best are then run. The device need not be present unless candidates are run.

    The work is done in other processes, so that a candidate that hangs or crashes fails alone. The
    same call resumes a comparison that was interrupted.

    Args:
        build: makes one candidate. It takes a value of each option as keywords, and `mesh` if
            there is one. It returns `(function, args)`, whose arguments may be
            `jax.ShapeDtypeStruct`s. If the options change how much a call does, return
            `(function, args, work)`, where `work` is a number such as the tokens of a call. You
            may give a `Script` in place of a function. Each variant of it is then estimated as by
            `estimate_script`, so it takes no `mesh`, and is neither bounded nor measured.
        options: the values to try, by the option's name. Every combination is a candidate.
        device: a device or a slice, such as "tpu-v5e:4x4", in any form that `estimate` takes. With
            a list of several, candidates are ranked across them. By default, this machine's.
        slices: how many copies of that slice work together. The mesh's first axis spans them.
        mesh: the names of the mesh's axes. Every way to divide the devices among these axes is
            tried. To fix the size of some axes, give a dict from each name to its size, or to None
            for an axis whose size is to be searched. If there is no `mesh` and `build` is a
            `Transformer.build`, a search chooses the mesh, and whichever of the rematerialisation,
            offloading and microbatches you have not given.
        tokens: the work of the whole job, from which each candidate's `days` and `cost` follow.
        prices: the dollars of a chip-hour, by device, as for `estimate`. With prices, candidates
            are ranked by cost.
        memory_fraction: the share of a GPU's memory that JAX takes, as for `estimate`.
        network: the bytes a second that each chip can send to other hosts or slices. A dict gives
            each device its own.
        measure: how many of the best candidates to run on the device.
        model: a `TimeModel`, which the measurements update in place, or its folder. By default,
            the pretrained one.
        propose: whether to try data-parallel, FSDP and tensor-parallel shardings of a program whose
            `build` knows of no mesh. The first of its `args` must hold the parameters.
        bounds_only: whether to stop after the lower bounds.
        check: whether a measured candidate fails if its results differ from those of the first
            one listed.
        executor: runs the jobs that trace and compile the candidates, perhaps on other machines. By
            default, there is a process for each of this machine's cores, up to eight.
        timeout: the seconds that one job may take. By default, 120 to trace and 900 to compile.
        fresh: whether to ignore all cached results.
        progress: whether to show progress bars.

    Returns:
        A `Comparison`, which has the candidates in order and says why the winner wins.

    Examples:
        >>> import jax
        >>> import tpugraphs as tg
        >>> def build(dtype):
        ...     matrix = jax.ShapeDtypeStruct((8192, 8192), dtype)
        ...     return (lambda a, b: a @ b), (matrix, matrix)
        >>> options = {"dtype": ["bfloat16", "int8"]}
        >>> tg.compare(build, options, device="tpu-v5e").best  # doctest: +SKIP
        {'dtype': 'int8'}
    """
    clusters_by_name = _named_clusters(device, slices)
    hosts = host_settings(memory_fraction, network, list(clusters_by_name.values()))
    clusters_by_name = {
        name: hosts.applied_to(cluster) for name, cluster in clusters_by_name.items()
    }
    clusters = list(clusters_by_name.values())
    budget = budget_of(tokens, prices, clusters)
    _check_effort(measure, timeout, clusters, bounds_only=bounds_only)
    if measure and not executor:
        require_present(clusters[0])

    time_model = as_time_model(model)
    if isinstance(build, Script):
        if mesh is not None or measure or propose or bounds_only or executor:
            raise InputError(
                "a script makes its own mesh, and is only estimated, on this machine. Vary its "
                "arguments with options."
            )
        script = replace(build, timeout=timeout or build.timeout)
        candidates = script_candidates(
            script, options or {}, clusters_by_name, time_model, budget, hosts, progress=progress
        )
        return _comparison_of(candidates, time_model, clusters, None)

    language_model = LanguageModel.of(build)
    may_search = mesh is None and not (measure or bounds_only or propose)
    searched_model = language_model if may_search else None
    if not (options or mesh is not None or propose or searched_model or len(clusters) > 1):
        raise InputError("there is nothing to compare. Give options, or the axes of a mesh.")
    groups = _choice_groups(build, options or {}, mesh, clusters_by_name, searched_model, propose)
    study = Study(
        build=build,
        choices=list(chain.from_iterable(groups)),
        devices=list(clusters_by_name),
        propose=propose,
        is_measured=measure > 0,
        slices=slices,
        hosts=hosts,
    )

    with dispatching(study, Policy(executor, timeout, fresh, progress)) as dispatch:
        tiers = Tiers(study, time_model, dispatch, budget)
        if searched_model:
            search(tiers, study, [len(group) for group in groups], searched_model)
        else:
            tiers.set_lower_bounds()
            if measure:
                tiers.measure(measure, check=check)
            elif not bounds_only:
                tiers.estimate(places=1)
    return _comparison_of(tiers.tried, time_model, clusters, language_model)


def _comparison_of(
    candidates: list[Candidate],
    time_model: TimeModel,
    clusters: list[Slice],
    language_model: LanguageModel | None,
) -> Comparison:
    for cluster in clusters:
        warn_if_uncalibrated(time_model, cluster.device)
    by_full_name = {str(cluster): cluster for cluster in clusters}
    return Comparison(ranked(candidates), time_model, by_full_name, language_model)


def _named_clusters(
    device: DeviceLike | list[DeviceLike] | None, slices: int
) -> dict[str | None, Slice]:
    """Returns each cluster by the name that the user has for it. None names this machine."""
    devices: Iterable[DeviceLike | None] = device if isinstance(device, list | tuple) else [device]
    names = [device_name(entry) for entry in devices] or [None]
    clusters = {name: named_or_local(name, slices) for name in names}
    if len({str(cluster) for cluster in clusters.values()}) < len(names):
        raise InputError("two of the devices are the same. Name each once.")
    return clusters


def _check_effort(
    measure: int, timeout: float | None, clusters: list[Slice], *, bounds_only: bool
) -> None:
    """Checks the arguments that say how far the comparison goes."""
    if isinstance(measure, bool) or not isinstance(measure, int) or measure < 0:
        raise InputError(f"measure is {measure!r}. Give how many to measure, from 0 up.")
    if timeout is not None and not 0 < timeout <= _LONGEST_TIMEOUT_SECONDS:
        raise InputError(f"timeout is {timeout}. Give seconds above 0, up to a million.")
    if measure and bounds_only:
        raise InputError("measuring needs estimates, so it does not go with bounds only.")
    if measure and len(clusters) > 1:
        raise InputError("measuring is on one device. Name only that.")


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
