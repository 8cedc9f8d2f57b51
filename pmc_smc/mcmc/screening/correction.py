"""The gap between the filters' log-likelihood and the moment filter's, regressed on filter runs."""

from dataclasses import dataclass

import numpy as np

from pmc_smc.mcmc.screening.quadratic import fit_quadratic
from pmc_smc.mcmc.settings.screening import Correcting


@dataclass(frozen=True, eq=False)
class Correction:
    """A quadratic within a ball, and constant along each ray outside it, so that it cannot run away."""

    centre: np.ndarray
    whitening: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray

    @classmethod
    def none(cls, size: int) -> Correction:
        return cls(np.zeros(size), np.eye(size), np.zeros(size), np.zeros((size, size)))

    @classmethod
    def fit(
        cls, points: np.ndarray, gaps: np.ndarray, centre: np.ndarray, root: np.ndarray, n_fresh: int
    ) -> Correction:
        """To the last `n_fresh` points, and to earlier ones in the ball. `root` is that of a covariance."""
        whitening = np.linalg.inv(root)
        white = (points - centre) @ whitening.T
        is_used = np.linalg.norm(white, axis=1) < _radius(len(centre))
        is_used[-n_fresh:] = True
        white = _in_ball(white[is_used])
        fit = fit_quadratic(white, gaps[is_used] - 0.5 * (white**2).sum(axis=1))
        return cls(centre, whitening, fit.slope, fit.curvature - np.eye(len(centre)))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        white = _in_ball((points - self.centre) @ self.whitening.T)
        return np.vecdot(white, self.slope - 0.5 * white @ self.curvature)


def _radius(size: int) -> float:
    return size**0.5 + Correcting.reach


def _in_ball(white: np.ndarray) -> np.ndarray:
    return white / np.maximum(np.linalg.norm(white, axis=-1, keepdims=True) / _radius(white.shape[-1]), 1)
