"""Weighted quantiles with no sort: a histogram finds the bin that holds one, and then that bin is divided."""

import math

import numpy as np

from pmc_smc.machine.jit import helper, kernel

_BINS = 256  # Two rounds then leave one value of some thousands.


@helper
def _bin(value: float, low: float, high: float) -> int:
    """Halves keep the differences finite."""
    return int((_BINS - 1) * ((value / 2 - low / 2) / (high / 2 - low / 2)))


@helper
def _histogram(
    values: np.ndarray, weights: np.ndarray, count: int, bins: np.ndarray, masses: np.ndarray
) -> bool:
    """Of the first `count` values. False if they are all alike."""
    low, high = math.inf, -math.inf
    for i in range(count):
        low, high = min(low, values[i]), max(high, values[i])
    if low / 2 == high / 2:
        return False
    for place in range(_BINS):
        masses[place] = 0.0
    for i in range(count):
        bins[i] = _bin(values[i], low, high)
    for i in range(count):
        masses[bins[i]] += weights[i]
    return True


@helper
def _find(masses: np.ndarray, level: float) -> tuple[int, float]:
    """The bin in which the cumulative weight reaches `level`, and what is then left of that."""
    found, left = 0, level
    for place in range(_BINS):
        if masses[place] > 0 and level > 0:
            found, left, level = place, level, level - masses[place]
    return found, left


@kernel
def weighted_quantiles(values: np.ndarray, weights: np.ndarray, levels: np.ndarray, out: np.ndarray) -> None:
    """The least of each row's finite `values` at which its `weights`, which add up to 1, reach each level."""
    length = values.shape[1]
    bins, masses, kept = np.empty((2, length), np.int32), np.empty((2, _BINS)), np.empty((2, length))
    for row in range(len(values)):
        if math.isnan(weights[row, 0]):
            out[row] = math.nan
            continue
        varies = _histogram(values[row], weights[row], length, bins[0], masses[0])
        for column in range(len(levels)):
            left, count, depth, own, shares = levels[column], length, 0, values[row], weights[row]
            while varies and (depth == 0 or _histogram(own, shares, count, bins[1], masses[1])):
                (place, left), before, count = _find(masses[depth], left), count, 0
                for i in range(before):
                    if bins[depth, i] == place:
                        kept[0, count], kept[1, count], count = own[i], shares[i], count + 1
                depth, own, shares = 1, kept[0], kept[1]
            out[row, column] = own[0]
