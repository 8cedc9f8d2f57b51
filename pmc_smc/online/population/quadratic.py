"""The Gaussian shape of a cloud: its moments, and a quadratic fitted to log densities at its members."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

_RIDGE = 1e-9  # It only settles terms that the points cannot tell apart.


def moments(positions: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and a square root of the covariance that is never singular."""
    mean = np.average(positions, axis=0, weights=shares)
    covariance = np.atleast_2d(np.cov(positions.T, aweights=shares, ddof=0))
    floor = 1e-10 * covariance.diagonal() + np.square(1e-12 * mean) + 1e-200
    return mean, np.linalg.cholesky(covariance + np.diag(floor))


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
        factor = linalg.cho_factor(terms @ terms.T + _RIDGE * np.eye(len(terms)))
        coefficients = linalg.cho_solve(factor, terms @ (scaled := roots * (heights - level)))
        residuals, upper = scaled - coefficients @ terms, np.zeros((size, size))
        upper[np.triu_indices(size)] = coefficients[1 + size :]
        freedom = 1 - len(terms) * (weights @ weights)
        misfit = residuals @ residuals / freedom if freedom > 0 else np.inf
        return cls(level + coefficients[0], coefficients[1 : 1 + size], -upper - upper.T, misfit)
