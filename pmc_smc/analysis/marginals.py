"""Each component's distribution at each time, as weighted points or a Gaussian, and mixtures of them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from pmc_smc.machine.limits import require_memory

_POOL_VALUES, _SMALLEST_POOL, _LARGEST_POOL = 2**22, 200, 4_000


@dataclass(frozen=True)
class WeightedPoints:
    """`values` is (component, row, point) and `weights` (row, point). A row with no weight gives NaN."""

    values: np.ndarray
    weights: np.ndarray

    @cached_property
    def _usable(self) -> tuple[np.ndarray, np.ndarray]:
        """Finite values, and weights that sum to 1."""
        values, weights = self.values, self.weights
        if not (finite := np.isfinite(values)).all():
            values, weights = np.where(finite, values, 0), weights * finite.all(axis=0)
        with np.errstate(invalid="ignore"):
            return values, weights / weights.sum(axis=-1, keepdims=True)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance, as (component, row)."""
        values, weights = self._usable
        mean = np.vecdot(values, weights)
        deviations = values - mean[..., None]
        return mean, np.vecdot(deviations * weights, deviations)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """As (component, row, level)."""
        values, weights = self._usable
        order = np.argsort(values, axis=-1)
        values, weights = (np.take_along_axis(array, order, axis=-1) for array in (values, weights[None]))
        return _at_levels(values, weights, levels)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """`count` points of equal weight, as (component, row, point)."""
        values, weights = self._usable
        return _at_levels(values, weights[None], _strata(count, rng))


@dataclass(frozen=True)
class Normal:
    """`mean` and `variance` are (component, row)."""

    mean: np.ndarray
    variance: np.ndarray

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.mean, np.maximum(self.variance, 0)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        mean, variance = self.moments()
        return mean[..., None] + np.sqrt(variance)[..., None] * ndtri(levels)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.quantiles(_strata(count, rng))


def _strata(count: int, rng: np.random.Generator) -> np.ndarray:
    return (np.arange(count) + rng.random()) / count


def _at_levels(values: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """In each row, the first value at which the cumulative weight reaches each level."""
    *rows, length = weights.shape
    cumulative, empty = np.cumsum(weights, axis=-1), np.isnan(weights[..., :1])
    cumulative[empty[..., 0]] = 1
    # Rows are shifted apart, so that one search serves them all.
    number = np.arange(math.prod(rows)).reshape(*rows, 1)
    found = np.searchsorted((cumulative + 2 * number).ravel(), levels + 2 * number) - length * number
    return np.where(empty, np.nan, np.take_along_axis(values, np.minimum(found, length - 1), axis=-1))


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
