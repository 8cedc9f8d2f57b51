"""The weights of a cloud, and what they say after each row: evidence, ESS, moments and quantiles.

Results go into arrays that the caller gives. Ctrl-C during a kernel that returns an array would come out
as a SystemError.
"""

import math

import numpy as np

from pmc_smc.machine.jit import helper, kernel
from pmc_smc.machine.simd.emit import WIDTH
from pmc_smc.machine.simd.intrinsics import blockwise, floats
from pmc_smc.machine.simd.maths import exp_of_negative

GROUPS = 16

_exponentiate = blockwise(lambda log_weight, top: (exp_of_negative(log_weight - top),))


@kernel
def normalise(log_weights: np.ndarray, shares: np.ndarray) -> tuple[float, float]:
    """Fill `shares`, which has room for whole blocks of lanes.

    Gives the log of the mean weight, and the ESS as a share of the members: zero if none has weight.
    """
    count, top = len(log_weights), -math.inf
    for i in range(count):
        shares[i], top = log_weights[i], max(top, log_weights[i])
    for i in range(0, count, WIDTH):
        block = floats(shares.ctypes.data + 8 * i)
        _exponentiate(block, block, top)
    total = squares = 0.0
    for i in range(count):
        total, squares = total + shares[i], squares + shares[i] ** 2
    if total == 0:
        return -math.inf, 0.0
    for i in range(count):
        shares[i] *= 1 / total
    return top + math.log(total / count), total**2 / (squares * count)


@kernel
def group_variance(shares: np.ndarray) -> float:
    """The variance of the log of the mean weight, from the spread between groups."""
    size, squares = len(shares) // GROUPS, 0.0
    for group in range(GROUPS):
        squares += (shares[group * size : (group + 1) * size].sum() - 1 / GROUPS) ** 2
    return squares * GROUPS / (GROUPS - 1)


@helper
def _summarise(
    shares: np.ndarray, order: np.ndarray, values: np.ndarray, levels: np.ndarray, summary: np.ndarray
) -> None:
    """The mean, the sd, then the quantiles of sorted `values`, whose members are `order`."""
    shift = squares = cumulative = 0.0
    centre, level, found = values[len(values) // 2], levels[0], 0  # Moments about the median do not cancel.
    for i in range(len(values)):
        share, gap = shares[order[i]], values[i] - centre
        shift, squares, cumulative = shift + share * gap, squares + share * gap * gap, cumulative + share
        while cumulative >= level:
            summary[2 + found], found = values[i], found + 1
            level = levels[found] if found < len(levels) else math.inf
    summary[0], summary[1] = centre + shift, math.sqrt(max(squares - shift**2, 0.0))


@kernel
def follow_rows(
    log_weights: np.ndarray,
    loglik: np.ndarray,
    later: np.ndarray,
    least_ess: float,
    banked_variance: float,
    orders: np.ndarray,
    columns: np.ndarray,
    levels: np.ndarray,
    figures: np.ndarray,
    summaries: np.ndarray,
) -> int:
    """Reweigh in place as the members' `loglik` becomes each column of `later`, until the ESS is too low.

    Gives the number of rows before that one. For each of them `figures` gets the log evidence, its error and
    the ESS, and `summaries` gets (statistic, column) of the sorted `columns`.
    """
    count = len(log_weights)
    shares = np.empty(count + WIDTH)
    for row in range(later.shape[1]):
        for i in range(count):
            earlier = later[i, row - 1] if row else loglik[i]
            log_weights[i] += later[i, row] - earlier if earlier > -math.inf else -math.inf
        log_mean, ess_share = normalise(log_weights, shares)
        if ess_share < least_ess:
            return row
        error = math.sqrt(banked_variance + group_variance(shares[:count]))
        figures[row, 0], figures[row, 1], figures[row, 2] = log_mean, error, ess_share * count
        for column in range(len(columns)):
            _summarise(shares, orders[column], columns[column], levels, summaries[row, :, column])
    return later.shape[1]
