"""The gap between the filters' log-likelihood and the moment filter's, regressed on filter runs.

Besides a quadratic in the parameters, the regressors are the moment filter's own log-likelihoods of the rows.
It errs most at a few surprising rows, so these predict the gap's shape from far fewer runs.
"""

from dataclasses import dataclass

import numpy as np

from pmc_smc.mcmc.kernel.shrunk_quadratic import fit_shrunk_quadratic
from pmc_smc.mcmc.screening.surface import total
from pmc_smc.mcmc.settings.screening import Correcting


@dataclass(frozen=True, eq=False)
class Correction:
    """It is bounded, so that it cannot run away: the quadratic is constant along each ray outside a ball."""

    centre: np.ndarray
    whitening: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray
    loadings: np.ndarray  # Of the rows.
    trend: np.ndarray  # The level and the slopes of their weighted sum, which the quadratic has taken over.

    @classmethod
    def fit(
        cls, points: np.ndarray, terms: np.ndarray, gaps: np.ndarray, moments: tuple, n_fresh: int
    ) -> Correction:
        """To the last `n_fresh` points, and earlier ones in the ball. `moments` are a mean and a root."""
        centre, whitening = moments[0], np.linalg.inv(moments[1])
        white = (points - centre) @ whitening.T
        is_used = np.linalg.norm(white, axis=1) < _radius(len(centre))
        is_used[-n_fresh:] = True
        white, rows = _in_ball(white[is_used]), terms[is_used, 1:]
        linear = np.column_stack([np.ones(len(white)), white])
        trends = np.linalg.lstsq(linear, rows)[0]
        fit = fit_shrunk_quadratic(
            white, gaps[is_used] - 0.5 * (white**2).sum(axis=1), rows - linear @ trends
        )
        curvature = fit.curvature - np.eye(len(centre))
        return cls(centre, whitening, fit.slope, curvature, fit.loadings, trends @ fit.loadings)

    def __call__(self, points: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """At a point or at several, given `MomentSurface.terms` there."""
        white = _in_ball((points - self.centre) @ self.whitening.T)
        by_rows = np.nan_to_num(terms[..., 1:] @ self.loadings - self.trend[0] - white @ self.trend[1:])
        by_rows = np.clip(by_rows, -Correcting.most_by_rows, Correcting.most_by_rows)
        return np.vecdot(white, self.slope - 0.5 * white @ self.curvature) + by_rows


def corrected(points: np.ndarray, terms: np.ndarray, correction: Correction | None) -> np.ndarray:
    """The surrogate's log density."""
    return total(terms) + (correction(points, terms) if correction else 0.0)


def _radius(size: int) -> float:
    return size**0.5 + Correcting.reach


def _in_ball(white: np.ndarray) -> np.ndarray:
    return white / np.maximum(np.linalg.norm(white, axis=-1, keepdims=True) / _radius(white.shape[-1]), 1)
