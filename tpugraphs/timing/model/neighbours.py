"""Looks up the measured kernels that are like a new one, by their points (see `points_of`).

`Coverage` says how far to trust a network, which knows nothing far from the kernels that it was
trained on. `Neighbours` corrects a kernel by the errors on the nearest measured ones. It needs no
training, so even a single profile improves a model.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.hardware.roofline import TERMS, Roofline
from tpugraphs.timing.model.features import POINT_WIDTH


@dataclass(frozen=True, eq=False)
class Coverage:
    """The region of the kernels that a network has learned from.

    Attributes:
        points: `[kernels, POINT_WIDTH]`, the points of enough of those kernels to mark the region.
    """

    points: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray, assumed: Assumptions) -> "Coverage":
        """Returns the coverage of these points. It keeps the first in each cell of a grid."""
        cells = np.round(points / assumed.coverage_grid)
        _, first_in_cell = np.unique(cells, axis=0, return_index=True)
        return cls(points[first_in_cell])

    def familiarity(self, points: np.ndarray, assumed: Assumptions) -> np.ndarray:
        """Returns how far to trust the network at each point, from 0 to 1.

        Trust is 1 at a covered point and a half at the distance `network_reach` from the nearest
        one. Beyond that it soon falls to 0.
        """
        reach = assumed.network_reach
        distances, _ = self._tree.query(
            points,
            eps=assumed.coverage_search_tolerance,
            distance_upper_bound=assumed.farthest_reach * reach,
        )
        return 1 / (1 + (np.asarray(distances) / reach) ** assumed.trust_falloff)

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points)


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Measured kernels, from oldest to newest, which correct the kernels that are like them.

    They hold their terms and times, and not their errors, so that they stay right when the
    roofline is fitted again.

    Attributes:
        points: `[kernels, POINT_WIDTH]`, the point of each kernel.
        terms: `[kernels, terms]`, its roofline terms.
        seconds: `[kernels]`, what the roofline should have predicted for it. That is its measured
            time divided by the network's factor.
        weights: `[kernels]`, 1 for a kernel that was timed by itself. If only its whole program
            was timed, the weight is its share of that time.
    """

    points: np.ndarray
    terms: np.ndarray
    seconds: np.ndarray
    weights: np.ndarray

    @classmethod
    def empty(cls) -> "Neighbours":
        """Returns an empty set of neighbours, which corrects nothing."""
        return cls(
            points=np.zeros((0, POINT_WIDTH)),
            terms=np.zeros((0, len(TERMS))),
            seconds=np.zeros(0),
            weights=np.zeros(0),
        )

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The four arrays, by the names under which a model stores them."""
        return {
            "points": self.points,
            "terms": self.terms,
            "seconds": self.seconds,
            "weights": self.weights,
        }

    def merged_with(self, later: "Neighbours", assumed: Assumptions) -> "Neighbours":
        """Returns these neighbours together with ones that were measured later.

        A kernel that was measured again keeps only its later time. If there are more kernels than
        `most_neighbours`, the oldest are dropped.
        """
        distances_to_later, _ = later._tree.query(self.points)
        is_kept = distances_to_later > assumed.same_kernel_distance
        arrays = {}
        for name, earlier_array in self.arrays.items():
            joined = np.concatenate([earlier_array[is_kept], later.arrays[name]])
            arrays[name] = joined[-assumed.most_neighbours :]
        return Neighbours(**arrays)

    def recall(
        self, points: np.ndarray, roofline: Roofline, assumed: Assumptions
    ) -> tuple[np.ndarray, np.ndarray]:
        """Averages the roofline's errors on the measured kernels that are nearest to each point.

        This is Nadaraya-Watson regression with Gaussian weights, over the k nearest neighbours. A
        prior weight on an error of 0 makes the correction fade where they are few or far away.

        Returns:
            Two arrays of `[points]`: the logarithm of the factor that corrects each kernel, and the
            sureness of that correction. Sureness is the neighbours' share of all the weight, from 0
            to 1.
        """
        reach = assumed.farthest_neighbour * assumed.neighbour_bandwidth
        # Both are `[points, neighbour_count]`.
        distances, indices = self._tree.query(
            points, assumed.neighbour_count, distance_upper_bound=reach
        )

        # For a missing neighbour the tree gives the index past the end, so a 0 is put there.
        measured_log_errors = np.log(self.seconds / roofline.seconds(self.terms))
        log_errors = np.append(measured_log_errors, 0)[indices]
        closeness = np.exp(-0.5 * (distances / assumed.neighbour_bandwidth) ** 2)
        weights = np.append(self.weights, [0.0])[indices] * closeness
        weights[distances < assumed.same_kernel_distance] *= assumed.same_kernel_weight

        total_weight = weights.sum(axis=1) + assumed.neighbour_prior_weight
        log_corrections = (weights * log_errors).sum(axis=1) / total_weight
        sureness = 1 - assumed.neighbour_prior_weight / total_weight
        return log_corrections, sureness

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points)
