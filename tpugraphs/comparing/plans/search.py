"""Estimates the plans that promise most, in waves, each of which learns from those before.

A language model has hundreds of plans, and an estimate takes seconds. So a cheap sketch orders the
plans, and each wave of estimates corrects the sketches of those that are still untried.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from statistics import geometric_mean
from typing import TypeVar

from jax.sharding import AbstractMesh, Mesh

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.comparing.jobs import Study
from tpugraphs.comparing.plans.sketch import Sketch, training_sketch
from tpugraphs.comparing.standing import BOUNDED, Candidate
from tpugraphs.comparing.tiers import Tiers
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.transformer.arguments import serving_bytes
from tpugraphs.programs.transformer.builder import LanguageModel
from tpugraphs.programs.transformer.setup import Setup

_FIRST_WAVE_SIZE = 4
_LATER_WAVE_SIZE = 2
_USUAL_WAVES = 4
_MOST_WAVES = 6  # Those beyond the usual ones are tried only while nothing has fitted.
_OPTIMISM = 0.97  # It scales the time expected on an untried mesh, so that such meshes get a turn.
_HOPELESS_SHARE = 1.3  # The search gives up if every plan needs more than this times the memory.

# For serving, so many meshes are estimated, each with so many batch sizes.
_SERVING_MESHES = 3
_SERVING_BATCHES = 4

_Item = TypeVar("_Item")


def search(tiers: Tiers, study: Study, group_sizes: list[int], model: LanguageModel) -> None:
    """Estimates the promising plans of a study.

    The study's choices come in groups of these sizes. Each group is searched by itself, but the
    waves of all groups are estimated together.
    """
    searches = []
    for start, end in pairwise(accumulate(group_sizes, initial=0)):
        setups = {number: model.setup(study.choices[number]) for number in range(start, end)}
        cluster = study.cluster(start)
        if setups[start].job == "train":
            searches.append(_TrainingSearch(setups, cluster, tiers.candidates).waves())
        else:
            only_wave = _serving_plans(setups, cluster.device.memory_bytes)
            searches.append(iter([only_wave]))
    while wave := [number for waves in searches for number in next(waves, ())]:
        tiers.attempt(wave)


def could_fit(setups: Iterable[Setup], cluster: Slice) -> bool:
    """Says whether any of these plans comes near enough to fitting to be worth an estimate."""
    sizes = (
        training_sketch(setup, cluster).bytes if setup.job == "train" else serving_bytes(setup)
        for setup in setups
    )
    return any(size <= _HOPELESS_SHARE * cluster.device.memory_bytes for size in sizes)


class _TrainingSearch:
    """Picks the training plans to estimate. It reads the estimates from `candidates`."""

    def __init__(
        self, setups: dict[int, Setup], cluster: Slice, candidates: list[Candidate]
    ) -> None:
        self._sketches = {
            number: training_sketch(setup, cluster) for number, setup in setups.items()
        }
        self._meshes = {number: setup.mesh for number, setup in setups.items()}
        self._memory_bytes = cluster.device.memory_bytes
        self._candidates = candidates
        self._tried: list[int] = []

    def waves(self) -> Iterator[list[int]]:
        """Yields waves of plans on distinct meshes. The caller estimates one before the next."""
        for waves_done in range(_MOST_WAVES):
            wave_size = _FIRST_WAVE_SIZE if waves_done == 0 else _LATER_WAVE_SIZE
            plans = self._promising_plans(is_overtime=waves_done >= _USUAL_WAVES)
            wave = self._first_of_each_mesh(plans)[:wave_size]
            if not wave:
                return
            self._tried += wave
            yield wave

    def _promising_plans(self, *, is_overtime: bool) -> list[int]:
        """Returns the untried plans that are worth an estimate, the most promising first."""
        has_fitted = any(self._candidates[number].fits for number in self._tried)
        if has_fitted and is_overtime:
            return []
        expected = self._corrected_sketches()
        fitting = [number for number in expected if expected[number].bytes <= self._memory_bytes]
        if has_fitted or (fitting and not is_overtime):
            return sorted(fitting, key=lambda number: expected[number].seconds)

        # Nothing has fitted so far, so look for any plan that does.
        smallest_first = sorted(expected, key=lambda number: expected[number].bytes)
        if self._tried and smallest_first:
            least_bytes = expected[smallest_first[0]].bytes
            if least_bytes > _HOPELESS_SHARE * self._memory_bytes:
                return []
        return smallest_first

    def _first_of_each_mesh(self, numbers: list[int]) -> list[int]:
        firsts: dict[Mesh | AbstractMesh, int] = {}
        for number in numbers:
            firsts.setdefault(self._meshes[number], number)
        return list(firsts.values())

    def _corrected_sketches(self) -> dict[int, Sketch]:
        """Returns the sketch of each untried plan, corrected by the estimates so far.

        The correction is the mean ratio of estimate to sketch on the plan's mesh, or on all meshes
        if its own has no estimate.
        """
        ratios = self._ratios_to_sketches()
        overall = _geometric_mean(list(ratios.values()) or [Sketch(1, 1)])
        on_untried_mesh = Sketch(overall.seconds * _OPTIMISM, overall.bytes)
        ratios_by_mesh: dict[Mesh | AbstractMesh, list[Sketch]] = {}
        for number, ratio in ratios.items():
            ratios_by_mesh.setdefault(self._meshes[number], []).append(ratio)
        corrections = {mesh: _geometric_mean(on_mesh) for mesh, on_mesh in ratios_by_mesh.items()}

        corrected = {}
        for number, sketch in self._sketches.items():
            if number not in self._tried:
                ratio = corrections.get(self._meshes[number], on_untried_mesh)
                seconds = sketch.seconds * ratio.seconds
                corrected[number] = Sketch(seconds, sketch.bytes * ratio.bytes)
        return corrected

    def _ratios_to_sketches(self) -> dict[int, Sketch]:
        """Returns the time and memory of each estimated plan, as multiples of its sketch's."""
        ratios = {}
        for number in self._tried:
            candidate = self._candidates[number]
            sketch = self._sketches[number]
            is_estimated = candidate.tier > BOUNDED and not candidate.failure
            if is_estimated and candidate.seconds and candidate.peak_interval:
                time_ratio = candidate.seconds / sketch.seconds
                _, highest_peak = candidate.peak_interval  # This decides whether a plan fits.
                ratios[number] = Sketch(time_ratio, highest_peak / sketch.bytes)
        return ratios


def _geometric_mean(ratios: list[Sketch]) -> Sketch:
    return Sketch(
        seconds=geometric_mean([ratio.seconds for ratio in ratios]),
        bytes=geometric_mean([ratio.bytes for ratio in ratios]),
    )


def _serving_plans(setups: dict[int, Setup], memory_bytes: int) -> list[int]:
    """Picks plans that span the trade between latency and throughput.

    The meshes go from the narrowest replica that holds the weights to the widest, and the batches
    from one sequence up. If no plan fits, the smallest is picked.
    """
    sizes = {number: serving_bytes(setup) for number, setup in setups.items()}
    usable_bytes = LANGUAGE_MODEL.usable_serving_memory * memory_bytes
    fitting = [number for number in setups if sizes[number] <= usable_bytes]
    if not fitting:
        return [min(sizes, key=lambda number: sizes[number])]

    # Weights that are split over `data` are gathered for each token, so that axis is kept small.
    least_data_ways = min(setups[number].mesh.shape["data"] for number in fitting)
    # For each number of devices in a replica, this has the plans of the first such mesh.
    plans_by_width: dict[int, list[int]] = {}
    for number in fitting:
        mesh = setups[number].mesh
        if mesh.shape["data"] != least_data_ways:
            continue
        plans = plans_by_width.setdefault(mesh.size // mesh.shape["replica"], [])
        if not plans or setups[plans[0]].mesh == mesh:
            plans.append(number)

    picked = []
    for width in _evenly_spaced(sorted(plans_by_width), _SERVING_MESHES):
        picked += _evenly_spaced(plans_by_width[width], _SERVING_BATCHES)
    return picked


def _evenly_spaced(items: list[_Item], count: int) -> list[_Item]:
    """Returns up to `count` of the items: the first, the last, and others evenly between."""
    places = {round(step * (len(items) - 1) / (count - 1)) for step in range(count)}
    return [items[place] for place in sorted(places)]
