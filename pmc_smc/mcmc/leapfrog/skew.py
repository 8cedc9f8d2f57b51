"""Take the skew out of single coordinates.

The log of a scale that may be near zero has a long tail on one side, in which a trajectory is too short, and
a wall on the other, at which its steps are too long. Such a coordinate w is written as

    w = c + a (z - t (sqrt(1 + z^2) - 1)),     z = (u - c) / a,

whose slope in u goes from 1 + t to 1 - t: the sinh-arcsinh transformation (Jones and Pewsey 2009), rescaled.
It stretches a tail only by a factor, so a poor t does little harm.

Two scales whose squares add up, such as those of a level and of its errors, have a posterior that is an arc.
On the log scale it is an L with long thin arms, which warm-up may never enter. So a log is first made linear
in the scale itself, down to a knee at 1 / q of the median:

    exp(w - c) = softplus(s + k (v - c)) / q,

with s and k such that v and w agree at c, and in slope. The skew is then taken out of v.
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


def curl(v: Any, centre: Any, ratio: Any) -> tuple[Any, Any, Any]:
    """From v to w, as `bend` gives them. `ratio` is q."""
    at_centre = -np.expm1(-ratio)
    rate = ratio / at_centre
    argument = ratio + np.log(at_centre) + rate * (v - centre)
    soft = np.logaddexp(0.0, argument)
    slope = -rate * np.expm1(-soft) / soft
    return centre + np.log(soft / ratio), slope, rate * np.exp(-soft) - slope


def uncurl(w: Any, centre: Any, ratio: Any) -> Any:
    """The inverse of `curl`."""
    soft, at_centre = ratio * np.exp(w - centre), -np.expm1(-ratio)
    return centre + (soft - ratio + np.log(-np.expm1(-soft) / at_centre)) * at_centre / ratio


@dataclass(frozen=True, eq=False)
class Skew:
    """The `coordinates` that change, each with its c, a, t and q. A q of 0 leaves a log as it is."""

    coordinates: np.ndarray
    shapes: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, gradients: np.ndarray, is_log: np.ndarray) -> Skew:
        """Minimise Var(u) Var(gradient in u), which is at least 1, and just that for a lone Gaussian."""
        every, centres = np.arange(points.shape[1]), np.median(points, axis=0)
        margin = Skewing.least_gain + 1 / np.sqrt(len(points))

        def fitted(ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """The best shapes with these q, and the logs of their measures."""
            shapes = np.column_stack([centres, points.std(axis=0), np.zeros(len(every)), ratios])
            measures = np.empty((len(Skewing.skews), len(every)))
            for measure, shapes[:, 2] in zip(measures, Skewing.skews, strict=True):
                new, slopes = cls(every, shapes).enter(points, gradients)
                measure[:] = np.log(np.nan_to_num(new.var(axis=0) * slopes.var(axis=0), nan=np.inf))
            least, unskewed = measures.min(axis=0), measures[np.argmin(np.abs(Skewing.skews))]
            is_skewed = (unskewed - least > margin) & (least < np.log(Skewing.most_entangled))
            shapes[:, 2] = is_skewed * Skewing.skews[measures.argmin(axis=0)]
            return shapes, np.where(is_skewed, least, unskewed)

        ratios = np.where(is_log, 1 / (Skewing.knee * np.exp(points - centres).std(axis=0)), 0)
        (plain, before), (curled, after) = fitted(np.zeros(len(every))), fitted(ratios)
        shapes = np.where((after < before + Skewing.least_gain)[:, None], curled, plain)
        chosen = np.flatnonzero(shapes[:, 2:].any(axis=1))
        return cls(chosen, shapes[chosen])

    def _maps(self) -> list[tuple[np.ndarray, Any, Any, np.ndarray]]:
        """From u to w: the columns that each map changes, the map, its inverse, and its arguments."""
        is_curled = self.shapes[:, 3] > 0
        return [
            (self.coordinates, bend, straighten, self.shapes[:, :3].T),
            (self.coordinates[is_curled], curl, uncurl, self.shapes[is_curled, ::3].T),
        ]

    def enter(self, points: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From a table of w to one of u, with the gradients of the log density."""
        points, gradients = points.copy(), gradients.copy()
        for own, forward, inverse, shapes in reversed(self._maps()):
            points[:, own] = inverse(points[:, own], *shapes)
            _, slopes, turns = forward(points[:, own], *shapes)
            gradients[:, own] = gradients[:, own] * slopes + turns
        return points, gradients

    def leave(self, points: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `enter`."""
        points, gradients = points.copy(), gradients.copy()
        for own, forward, _, shapes in self._maps():
            points[:, own], slopes, turns = forward(points[:, own], *shapes)
            gradients[:, own] = (gradients[:, own] - turns) / slopes
        return points, gradients


UNSKEWED = Skew(np.empty(0, np.int64), np.empty((0, 4)))
