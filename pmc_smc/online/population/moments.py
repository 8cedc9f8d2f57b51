"""The Gaussian shape of a cloud."""

import numpy as np


def moments(positions: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and a square root of the covariance that is never singular."""
    mean = np.average(positions, axis=0, weights=shares)
    covariance = np.atleast_2d(np.cov(positions.T, aweights=shares, ddof=0))
    floor = 1e-10 * covariance.diagonal() + np.square(1e-12 * mean) + 1e-200
    return mean, np.linalg.cholesky(covariance + np.diag(floor))
