"""A quadratic through log densities by weighted least squares. With few points, see `shrunk_quadratic.py`."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

_RIDGE = 1e-9  # It only settles terms that the points cannot tell apart.


def quadratic_terms(points: np.ndarray) -> np.ndarray:
    """As (term, point): 1, the coordinates, then their products in the order of `np.triu_indices`."""
    rows, columns = np.triu_indices(points.shape[1])
    return np.vstack([np.ones(len(points)), points.T, points.T[rows] * points.T[columns]])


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
        terms = quadratic_terms(points) * roots
        gram = terms @ terms.T
        factor = linalg.cho_factor(gram + _RIDGE * np.diag(gram.diagonal() + 1))
        coefficients = linalg.cho_solve(factor, terms @ (scaled := roots * (heights - level)))
        residuals, upper = scaled - coefficients @ terms, np.zeros((size, size))
        upper[np.triu_indices(size)] = coefficients[1 + size :]
        freedom = 1 - len(terms) * (weights @ weights)
        misfit = residuals @ residuals / freedom if freedom > 0 else np.inf
        return cls(level + coefficients[0], coefficients[1 : 1 + size], -upper - upper.T, misfit)
