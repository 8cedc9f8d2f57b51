"""A quadratic fitted by least squares to log densities at the members of a cloud."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

_RIDGE = 1e-9  # It only settles terms that the points cannot tell apart.


@dataclass(frozen=True)
class Quadratic:
    """height + slope @ z - z @ curvature @ z / 2, with the variance of what that leaves unexplained."""

    height: float
    slope: np.ndarray
    curvature: np.ndarray
    misfit: float

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.height + np.vecdot(points, self.slope - points @ self.curvature / 2)

    @classmethod
    def through(cls, points: np.ndarray, heights: np.ndarray, weights: np.ndarray | float = 1.0) -> Quadratic:
        """`points` should be standardised. Those with no finite height are left out."""
        weights = weights * np.isfinite(heights)
        points, heights, weights = (each[weights > 0] for each in (points, heights, weights / weights.sum()))
        size, level, roots = points.shape[1], weights @ heights, np.sqrt(weights)
        rows, columns = np.triu_indices(size)
        terms = np.vstack([np.ones(len(points)), points.T, points.T[rows] * points.T[columns]]) * roots
        factor = linalg.cho_factor(terms @ terms.T + _RIDGE * np.eye(len(terms)))
        coefficients = linalg.cho_solve(factor, terms @ (scaled := roots * (heights - level)))
        residuals, upper = scaled - coefficients @ terms, np.zeros((size, size))
        upper[rows, columns] = coefficients[1 + size :]
        freedom = 1 - len(terms) * (weights @ weights)
        misfit = residuals @ residuals / freedom if freedom > 0 else np.inf
        return cls(level + coefficients[0], coefficients[1 : 1 + size], -upper - upper.T, misfit)
