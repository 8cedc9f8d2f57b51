"""Each component's distribution at each time, mixed over the posterior's draws."""

import math

import numpy as np

from pmc_smc.filters.beliefs.marginals import Normal, WeightedPoints
from pmc_smc.machine.limits import require_memory

_POOL_VALUES, _SMALLEST_POOL, _LARGEST_POOL = 2**22, 200, 4_000


class MixtureOverDraws:
    """An equal mixture over draws, of shape (component, series, row). A draw counts wherever it is not NaN.

    Moments are exact. With several draws, quantiles come from a pool to which each adds a few points.
    """

    def __init__(self, shape: tuple[int, int, int], n_draws: int, levels: np.ndarray) -> None:
        pool = np.clip(_POOL_VALUES // math.prod(shape), _SMALLEST_POOL, _LARGEST_POOL)
        self._share = 0 if n_draws == 1 or not len(levels) else max(1, int(pool) // n_draws)
        n_points = self._share * n_draws or len(levels)
        require_memory(8 * math.prod(shape) * (3 + n_points), f"Quantiles at {math.prod(shape):,} points")
        self._levels, self._points = levels, np.full((*shape, n_points), np.nan)
        self._count, self._mean, self._squares = np.zeros((3, *shape))

    def add(
        self, draw: int, series: int, first_row: int, part: WeightedPoints | Normal, rng: np.random.Generator
    ) -> None:
        mean, variance = part.moments()
        at, counts = np.s_[:, series, first_row : first_row + mean.shape[1]], ~np.isnan(mean)
        self._count[at] += counts
        gap = np.where(counts, mean - self._mean[at], 0)
        self._mean[at] += gap / np.maximum(self._count[at], 1)
        self._squares[at] += np.where(counts, variance + gap * (mean - self._mean[at]), 0)
        if self._share:
            self._points[at][..., draw * self._share : (draw + 1) * self._share] = part.sample(
                self._share, rng
            )
        elif len(self._levels):
            self._points[at] = part.quantiles(self._levels)

    def summary(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean and sd as (series, row, component), and the quantiles with their level first."""
        count, points = np.where(self._count > 0, self._count, np.nan), self._points
        if self._share:
            points = _pooled_quantiles(points, self._levels)
        mean, sd = np.where(self._count > 0, self._mean, np.nan), np.sqrt(self._squares / count)
        return mean.transpose(1, 2, 0), sd.transpose(1, 2, 0), points.transpose(3, 1, 2, 0)


def _pooled_quantiles(points: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Along the last axis, of the points that are not NaN. It sorts them in place."""
    rows = points.reshape(-1, points.shape[-1])
    quantiles, at_once = np.empty((len(rows), len(levels))), max(1, _POOL_VALUES // rows.shape[1])
    for first in range(0, len(rows), at_once):
        piece = rows[first : first + at_once]
        piece.sort()  # NaN goes last, so a row that has nothing else gives NaN.
        ranks = np.ceil(np.outer((~np.isnan(piece)).sum(axis=1), levels)).astype(int) - 1
        quantiles[first : first + at_once] = np.take_along_axis(piece, ranks, axis=1)
    return quantiles.reshape(*points.shape[:-1], -1)
