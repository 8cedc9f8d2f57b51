"""The exact posterior of one parameter, for a scalar state, by the forward recursion on a grid."""

import numpy as np
from scipy import interpolate

_COARSE, _FINEST = 17, 4_001
_NEGLIGIBLE = 14  # A fall in the log posterior.


def normal(x, mean, sd):
    return np.exp(-0.5 * ((x - mean) / sd) ** 2) / (sd * np.sqrt(2 * np.pi))


def normal_moves(states, means, sd):
    """Row i holds the masses of a normal about means[i], on states that are spaced smoothly."""
    return normal(states, means[:, None], sd) * np.gradient(states)


def loglik(first, moves, densities):
    """`first` holds the masses of x_0. `densities` has a row for each observation: NaN if missing."""
    masses, total = first, 0.0
    for row in np.where(np.isnan(densities), 1.0, densities):
        masses = masses @ moves * row
        total += np.log(scale := masses.sum() + 1e-300)
        masses = np.where(masses > 1e-250 * scale, masses / scale, 0.0)
    return total


def posterior(system, low, high, knots):
    """Values and masses under a uniform prior. `system(value)` gives the arguments of `loglik`."""
    values = np.linspace(low, high, _COARSE)
    heights = np.array([loglik(*system(value)) for value in values])
    likely = np.flatnonzero(heights > heights.max() - _NEGLIGIBLE)
    low, high = values[np.clip([likely[0] - 1, likely[-1] + 1], 0, _COARSE - 1)]
    values, edges = np.linspace(low, high, knots), np.linspace(low, high, _FINEST)
    heights = np.array([loglik(*system(value)) for value in values])
    centres = (edges[1:] + edges[:-1]) / 2
    masses = np.exp(interpolate.Akima1DInterpolator(values, heights - heights.max())(centres))
    return centres, masses / masses.sum()
