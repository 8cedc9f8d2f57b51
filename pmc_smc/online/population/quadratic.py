"""A quadratic fitted by least squares to log densities at the members of a cloud."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

_RIDGE = 1e-9  # For each point. It only settles terms that the points cannot tell apart.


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
    def through(cls, points: np.ndarray, heights: np.ndarray) -> Quadratic:
        """`points` should be standardised. Those with no finite height are left out."""
        points, heights = points[np.isfinite(heights)], heights[np.isfinite(heights)]
        (count, size), level = points.shape, heights.mean()
        rows, columns = np.triu_indices(size)
        design = np.column_stack([np.ones(count), points, points[:, rows] * points[:, columns]])
        gram = design.T @ design + _RIDGE * count * np.eye(design.shape[1])
        coefficients = linalg.cho_solve(linalg.cho_factor(gram), (heights - level) @ design)
        residuals, upper = heights - level - design @ coefficients, np.zeros((size, size))
        upper[rows, columns] = coefficients[1 + size :]
        misfit = residuals @ residuals / (count - len(gram)) if count > len(gram) else np.inf
        return cls(level + coefficients[0], coefficients[1 : 1 + size], -upper - upper.T, misfit)
