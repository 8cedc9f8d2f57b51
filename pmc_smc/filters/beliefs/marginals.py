"""Each component's distribution at each time, as weighted points or a Gaussian."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from pmc_smc.machine.quantiles import weighted_quantiles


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
        with np.errstate(over="ignore"):  # After a vague start, a variance may pass the largest float.
            return mean, np.vecdot(deviations * weights, deviations)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """As (component, row, level)."""
        values, weights = self._usable
        found = np.empty((*values.shape[:2], len(levels)))
        for component, out in zip(values, found, strict=True):
            weighted_quantiles(
                *(np.ascontiguousarray(each, float) for each in (component, weights, levels)), out
            )
        return found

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
