"""What a model knows from kernels like the one at hand, by their points (see `points_of`)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.hardware.roofline import TERMS, Roofline
from tpugraphs.timing.model.features import POINT_WIDTH

MOST_NEIGHBOURS = 20_000


@dataclass(frozen=True, eq=False)
class Coverage:
    """Where the kernels lie that a model has learned from."""

    points: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray, assumed: Assumptions) -> "Coverage":
        _, firsts = np.unique(np.round(points / assumed.coverage_grid), axis=0, return_index=True)
        return cls(points[firsts])

    def familiarity(self, points: np.ndarray, assumed: Assumptions) -> np.ndarray:
        """Returns 1 within it, a half at the network's reach from it, and soon 0 beyond."""
        reach = assumed.network_reach
        distances, _ = self._tree.query(
            points, eps=0.1, distance_upper_bound=assumed.farthest_reach * reach
        )
        return 1 / (1 + (np.asarray(distances) / reach) ** assumed.trust_falloff)

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points)


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Measured kernels, by which others like them are corrected.

    Attributes:
        seconds: what the roofline should have said of each, given the network's correction.
        weights: up to 1, for a kernel that was timed by itself.
    """

    points: np.ndarray
    terms: np.ndarray
    seconds: np.ndarray
    weights: np.ndarray

    @classmethod
    def nothing(cls) -> "Neighbours":
        return cls(np.zeros((0, POINT_WIDTH)), np.zeros((0, len(TERMS))), np.zeros(0), np.zeros(0))

    def followed_by(self, later: "Neighbours", assumed: Assumptions) -> "Neighbours":
        """A kernel that was measured again keeps its later time."""
        is_kept = later._tree.query(self.points)[0] > assumed.same_kernel_distance
        pairs = zip(self.arrays.values(), later.arrays.values(), strict=True)
        joined = (np.concatenate([old[is_kept], new]) for old, new in pairs)
        return Neighbours(*(array[-MOST_NEIGHBOURS:] for array in joined))

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in ("points", "terms", "seconds", "weights")}

    def recall(
        self, points: np.ndarray, roofline: Roofline, assumed: Assumptions
    ) -> tuple[np.ndarray, np.ndarray]:
        """The logarithm of a correction for each point, and how sure it is, from 0 to 1."""
        reach = assumed.farthest_neighbour * assumed.neighbour_bandwidth
        distances, found = self._tree.query(
            points, assumed.neighbour_count, distance_upper_bound=reach
        )
        # The tree gives the index past the end where there is no neighbour.
        errors = np.append(np.log(self.seconds / roofline.seconds(self.terms)), 0)[found]
        weights = np.append(self.weights, [0.0])[found] * np.exp(
            -0.5 * (distances / assumed.neighbour_bandwidth) ** 2
        )
        weights[distances < assumed.same_kernel_distance] *= assumed.same_kernel_weight
        total = weights.sum(axis=1) + assumed.neighbour_prior_weight
        return (weights * errors).sum(axis=1) / total, 1 - assumed.neighbour_prior_weight / total

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points)
