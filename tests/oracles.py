"""Slow, readable filters that share no code with the library.

As everywhere, x_0 is not observed, the state moves before each observation, and NaN is missing.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats


@dataclass(frozen=True)
class Filtered:
    """Each array has a row for each observation."""

    increments: np.ndarray
    predicted_mean: np.ndarray
    predicted_variance: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @property
    def loglik(self):
        return self.increments.sum()


def _collect(rows):
    return Filtered(*map(np.array, zip(*rows, strict=True)))


def kalman(y, A, Q, C, R, m0, P0, c=0.0, d=0.0):
    """x_t = A x + c + N(0, Q) and y_t = C x_t + d + N(0, R). All but m0 and P0 may vary over time."""
    y = np.asarray(y, dtype=float).reshape(len(y), -1)
    mean, variance = np.atleast_1d(m0).astype(float), np.atleast_2d(P0)
    (steps, p), n = y.shape, len(mean)
    shapes = [(n, n), (n,), (n, n), (p, n), (p,), (p, p)]
    system = [
        np.broadcast_to(m, (steps, *shape)) for m, shape in zip((A, c, Q, C, d, R), shapes, strict=True)
    ]
    rows = []
    for y_t, A, c, Q, C, d, R in zip(y, *system, strict=True):
        predicted = mean, variance = A @ mean + c, A @ variance @ A.T + Q
        seen, increment = ~np.isnan(y_t), 0.0
        if seen.any():
            error = (y_t - C @ mean - d)[seen]
            spread = (C @ variance @ C.T + R)[np.ix_(seen, seen)]
            gain = variance @ C[seen].T @ np.linalg.inv(spread)
            increment = stats.multivariate_normal.logpdf(error, cov=spread)
            mean, variance = mean + gain @ error, variance - gain @ spread @ gain.T
        rows.append((increment, *predicted, mean, variance))
    return _collect(rows)


def lgss(y, phi, sigma_v, sigma_e, x0=0.0, sd0=0.0):
    return kalman(y, phi, sigma_v**2, 1.0, sigma_e**2, x0, sd0**2)


def quadrature(y, grid, initial, transition, observation):
    """A scalar state on an even `grid`. It is exact for a state whose values are the integers in `grid`.

    `initial` is a number, or a density of x_0. `transition(new, old)` and `observation(y_t, x, row)`
    are densities too, and must broadcast.
    """
    width = grid[1] - grid[0]
    moves = transition(grid[:, None], grid) * width
    mass = moves @ initial(grid) * width if callable(initial) else transition(grid, initial) * width

    def moments(mass):
        mean = np.average(grid, weights=mass)
        return mean, np.average((grid - mean) ** 2, weights=mass)

    rows = []
    for row, y_t in enumerate(np.asarray(y, dtype=float)):
        joint = mass if np.isnan(y_t).all() else mass * observation(y_t, grid, row)
        rows.append((np.log(joint.sum()), *moments(mass), *moments(joint)))
        mass = moves @ joint / joint.sum()
    return _collect(rows)


QUEUE_LENGTHS = np.arange(40)


def queue_moves(new, old):
    """Each of `old` stays with chance 0.6, and Poisson(1.5) arrive."""
    return sum(stats.binom.pmf(kept, old, 0.6) * stats.poisson.pmf(new - kept, 1.5) for kept in QUEUE_LENGTHS)


def queue(y):
    """A queue that starts with 3 and is counted as Poisson(length + 0.5)."""
    return quadrature(y, QUEUE_LENGTHS, 3, queue_moves, lambda y_t, n, _: stats.poisson.pmf(y_t, n + 0.5))


def assert_unbiased(estimates, exact, most_error=0.1):
    """The mean of exp(estimate - exact) is 1 within four standard errors, which must be small."""
    ratios = np.exp(estimates - exact)
    error = ratios.std(ddof=1) / np.sqrt(len(ratios))
    assert error < most_error, f"a standard error of {error:.3f} could hide a bias"
    assert abs(ratios.mean() - 1) <= 4 * error + 1e-6, f"mean {ratios.mean():.5f}, standard error {error:.5f}"
