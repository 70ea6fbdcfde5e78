"""The entry to a comparison, which checks what was asked."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from typing import Any

from tpugraphs.base.errors import InputError
from tpugraphs.base.files import StrPath
from tpugraphs.comparing.choices import MeshAxes
from tpugraphs.comparing.comparison import Comparison
from tpugraphs.comparing.dispatch import Policy
from tpugraphs.comparing.sizes import search_sizes
from tpugraphs.comparing.standing import ranked
from tpugraphs.comparing.task import Task
from tpugraphs.hardware.hosts import Network, host_settings
from tpugraphs.hardware.machine import (
    DeviceLike,
    device_name,
    named_or_local,
    require_present,
)
from tpugraphs.hardware.slices import Slice, without_any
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
            A name such as "tpu-v6e:any" searches the sizes that are sold, from the smallest that
            fits to the cheapest.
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
    clusters = list(clusters_by_name.values())
    has_open_size = any(name and without_any(name) for name in clusters_by_name)
    _check_effort(measure, timeout, len(clusters) > 1 or has_open_size, bounds_only=bounds_only)
    if measure and not executor:
        require_present(clusters[0])

    language_model = None if isinstance(build, Script) else LanguageModel.of(build)
    may_search = mesh is None and not (measure or bounds_only or propose)
    task = Task(
        build=build,
        options=options or {},
        slices=slices,
        mesh=mesh,
        searched_model=language_model if may_search else None,
        hosts=host_settings(memory_fraction, network, clusters),
        budget=budget_of(tokens, prices, clusters),
        time_model=as_time_model(model),
        propose=propose,
        bounds_only=bounds_only,
        measure=measure,
        check=check,
        policy=Policy(executor, timeout, fresh, progress),
    )
    task.require_choices(has_several_devices=len(clusters) > 1, has_open_size=has_open_size)

    if has_open_size:
        candidates, clusters = search_sizes(
            clusters_by_name, slices, task.candidates_on, task.could_fit
        )
    else:
        candidates = task.candidates_on(clusters_by_name)
    for cluster in clusters:
        warn_if_uncalibrated(task.time_model, cluster.device)
    by_full_name = {str(cluster): task.hosts.applied_to(cluster) for cluster in clusters}
    is_search = task.searched_model is not None
    return Comparison(
        ranked(candidates), task.time_model, by_full_name, language_model, is_search, task.budget
    )


def _named_clusters(
    device: DeviceLike | list[DeviceLike] | None, slices: int
) -> dict[str | None, Slice]:
    """Returns each cluster by the name that the user has for it. None names this machine.

    A cluster whose size is left open has no topology.
    """
    devices: Iterable[DeviceLike | None] = device if isinstance(device, list | tuple) else [device]
    names = [device_name(entry) for entry in devices] or [None]
    clusters = {name: named_or_local(without_any(name or "") or name, slices) for name in names}
    if len({str(cluster) for cluster in clusters.values()}) < len(names):
        raise InputError("two of the devices are the same. Name each once.")
    return clusters


def _check_effort(
    measure: int, timeout: float | None, has_several_devices: bool, *, bounds_only: bool
) -> None:
    """Checks the arguments that say how far the comparison goes."""
    if isinstance(measure, bool) or not isinstance(measure, int) or measure < 0:
        raise InputError(f"measure is {measure!r}. Give how many to measure, from 0 up.")
    if timeout is not None and not 0 < timeout <= _LONGEST_TIMEOUT_SECONDS:
        raise InputError(f"timeout is {timeout}. Give seconds above 0, up to a million.")
    if measure and bounds_only:
        raise InputError("measuring needs estimates, so it does not go with bounds only.")
    if measure and has_several_devices:
        raise InputError("measuring is on one device. Name only that.")
