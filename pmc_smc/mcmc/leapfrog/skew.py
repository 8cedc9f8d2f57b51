"""Take the skew out of single coordinates.

The log of a scale that may be near zero has a long tail on one side, in which a trajectory is too short, and
a wall on the other, at which its steps are too long. Such a coordinate w is written as

    w = c + a (z - t (sqrt(1 + z^2) - 1)),     z = (u - c) / a,

whose slope in u goes from 1 + t to 1 - t: the sinh-arcsinh transformation (Jones and Pewsey 2009), rescaled.
It stretches a tail only by a factor, so a poor t does little harm.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pmc_smc.mcmc.settings.leapfrog import Skewing


def bend(u: Any, centre: Any, scale: Any, skew: Any) -> tuple[Any, Any, Any]:
    """w, its slope, and the slope of that one's log. It serves arrays, and numbers in compiled code."""
    z = (u - centre) / scale
    root = np.sqrt(1 + z * z)
    slope = 1 - skew * z / root
    return u - scale * skew * (root - 1), slope, -skew / (scale * root * root * root * slope)


def straighten(w: Any, centre: Any, scale: Any, skew: Any) -> Any:
    """The inverse of `bend`."""
    y = (w - centre) / scale - skew
    return centre + scale * (y + skew * np.sqrt(y * y + 1 - skew * skew)) / (1 - skew * skew)


@dataclass(frozen=True, eq=False)
class Skew:
    """The `coordinates` that change, each with its c, a and t. The methods also take tables of points."""

    coordinates: np.ndarray
    centres: np.ndarray
    scales: np.ndarray
    skews: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, gradients: np.ndarray) -> Skew:
        """Minimise Var(u) Var(gradient in u), which is at least 1, and just that for a lone Gaussian."""
        size, centres, scales = points.shape[1], np.median(points, axis=0), points.std(axis=0)
        measures = np.empty((len(Skewing.skews), size))
        for measure, skew in zip(measures, Skewing.skews, strict=True):
            new, slopes = cls(np.arange(size), centres, scales, np.full(size, skew)).enter(points, gradients)
            measure[:] = new.var(axis=0) * slopes.var(axis=0)
        before = points.var(axis=0) * gradients.var(axis=0)
        is_skewed = np.log(before / measures.min(axis=0)) > Skewing.least_gain + 1 / np.sqrt(len(points))
        chosen = np.flatnonzero(is_skewed & (measures.min(axis=0) < Skewing.most_entangled))
        return cls(chosen, centres[chosen], scales[chosen], Skewing.skews[measures.argmin(axis=0)[chosen]])

    @property
    def shapes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.centres, self.scales, self.skews

    def enter(self, points: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From w to u, with the gradients of the log density."""
        points, gradients, own = points.copy(), gradients.copy(), np.s_[..., self.coordinates]
        points[own] = straighten(points[own], *self.shapes)
        _, slopes, turns = bend(points[own], *self.shapes)
        gradients[own] = gradients[own] * slopes + turns
        return points, gradients

    def leave(self, points: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `enter`."""
        points, gradients, own = points.copy(), gradients.copy(), np.s_[..., self.coordinates]
        points[own], slopes, turns = bend(points[own], *self.shapes)
        gradients[own] = (gradients[own] - turns) / slopes
        return points, gradients


UNSKEWED = Skew(np.empty(0, np.int64), *np.empty((3, 0)))
