"""Look for likelihood that a filter misses, by comparing it with a robust filter of many particles.

Both are unbiased. So if the chosen filter's log estimates are normal, with median m and variance v, the
robust filter should find m + v/2. Where it finds more, the rest lies in lucky runs, which a chain sticks on
or never sees. That share varies with the parameters, and so distorts their posterior. v is taken from the
runs below m, so that lucky ones cannot account for themselves.

`measure.py` sees a gross shortfall. This test pools rounds of growing size until it can tell one of a few
percent, or has spent its share of the fit's cost.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pmc_smc.filters.choice import Choice, Method
from pmc_smc.filters.measure import Gauge
from pmc_smc.filters.spec import Inputs

_FIRST_COUNT, _OWN_GROWTH = 256, 4  # The referee's particles: at least so many, and so many times its own.
_FEWEST_POINTS, _MOST_POINTS = 4, 16
_FIRST_RUNS, _MOST_RUNS = 3, 24  # Of the chosen filter, at a point and in a round.
# The budget, in nanoseconds and in runs of the chosen filter, of which a chain makes some 3,000.
_LEAST_BUDGET, _RUNS_IN_BUDGET, _RUNS_IF_STEERED = 4e7, 100, 400
_MOST_BUDGET = 2e10  # Such a filter's chain is short too, so it would show only a larger shortfall.

# Shortfalls in log-likelihood. One of 0.1 in half of a posterior moves its CDF by 0.025, which a chain of
# 1,500 effective draws can just show.
_HARMLESS, _HARMFUL = 0.03, 0.1
_NOT_QUITE_NORMAL = 0.1  # The share of v by which m + v/2 may be off.
_SHORT_SERIES = 100  # Past so many rows shortfalls add up, but vary less across the narrowing posterior.
HARMFUL_AT_A_POINT = 0.4  # A tail of 1% that loses this much is just seen to be light.
_LARGEST_COUNTED = 2.5  # At one point, in a mean.
_OUT_OF_SIGHT = -3.0  # A referee this far below, for its noise, will show nothing.
_SURE, _LIKELY, _SURE_OF_A_SERIES = 3.0, 1.5, 5.0  # In standard errors.
_TAIL, _UNLIKELY = 4.0, 9.0  # Falls in log density: to about the 0.1% quantile, and to where nothing matters.
_MOST_SUSPECTS = 2  # Points that are looked into after a round.
_CONFIRMING_ROUNDS, _CONFIRMING_RUNS, _CONFIRMING_GROWTH = 3, 6, 2


@dataclass(frozen=True)
class Audit:
    gauge: Gauge
    choices: list[Choice]
    referee: Method

    @property
    def _length(self) -> float:
        """By how much more a long series' filter may fall short."""
        return max(1, np.sqrt(self.gauge.estimator.n_rows / _SHORT_SERIES))

    @property
    def _allowed(self) -> float:
        """The shortfall that one point may have."""
        return HARMFUL_AT_A_POINT + (self._length - 1) * _HARMFUL

    def shortfall(self, beyond: Sequence[tuple[Inputs, float]] = ()) -> float:
        """The log-likelihood that the filter is found to miss: zero if none.

        `beyond` holds points outside the range that the chain has visited, which it may shun only because
        the filter fails there. Each comes with its log prior less that of a typical point.
        """
        with np.errstate(invalid="ignore", over="ignore"):
            missed, typical = self._compare()
            if not missed and any(self._is_cut_off(inputs, prior - typical) for inputs, prior in beyond):
                return HARMFUL_AT_A_POINT
        return missed

    def _own(self, inputs: Inputs, runs: int) -> np.ndarray:
        return self.gauge.estimator.replicate(inputs, self.choices, runs, self.gauge.rng)

    def _refereeing(self, growth: int = 1) -> list[Choice]:
        def count(own: Choice) -> int:
            return max(_FIRST_COUNT, own.n_particles * (_OWN_GROWTH if own.method == self.referee else 1))

        return [Choice(self.referee, growth * count(own)) for own in self.choices]

    def _robust(self, inputs: Inputs, growth: int = 1) -> np.ndarray:
        return self.gauge.estimator.replicate(inputs, self._refereeing(growth), 1, self.gauge.rng)[0]

    def _compare(self) -> tuple[float, float]:
        """The shortfall at the gauge's points, and the typical log-likelihood there."""
        own_cost, robust_cost = (
            len(each) * self.gauge.cost(each[0]) for each in (self.choices, self._refereeing())
        )
        allowed = _RUNS_IF_STEERED if self.choices[0].method.kind.is_steered else _RUNS_IN_BUDGET
        budget = np.clip(allowed * own_cost, _LEAST_BUDGET, _MOST_BUDGET)
        affordable = budget / (2 * (_FIRST_RUNS * own_cost + robust_cost))
        points = self.gauge.points[::-1][: int(np.clip(affordable, _FEWEST_POINTS, _MOST_POINTS))]
        runs, found = np.empty((len(points), 0, len(self.choices))), np.array(-np.inf)
        pooled, cleared = 0, set[int]()
        while True:  # Each round doubles what has been pooled.
            growth = max(1, pooled)
            count = min(_FIRST_RUNS * growth, _MOST_RUNS)
            runs = np.concatenate([runs, [self._own(inputs, count) for inputs in points]], axis=1)
            found = np.logaddexp(found, np.log(growth) + [self._robust(inputs, growth) for inputs in points])
            pooled, budget = pooled + growth, budget - len(points) * (count * own_cost + growth * robust_cost)
            claims, variances = _bulk(runs)
            shortfalls = np.nan_to_num(found - np.log(pooled) - claims)
            is_suspect = (shortfalls - _NOT_QUITE_NORMAL * variances).max(axis=1) > self._allowed
            suspects = set(np.flatnonzero(is_suspect).tolist()) - cleared
            worst = sorted(suspects, key=lambda index: -shortfalls[index].max())[:_MOST_SUSPECTS]
            for index in worst:
                if self._fails_at(points[index], self._allowed):
                    return float(shortfalls[index].max()), np.nan
            cleared.update(worst)
            is_last = budget < len(points) * pooled * robust_cost or np.all(
                np.median(shortfalls, axis=0) < _OUT_OF_SIGHT
            )
            if (is_short := self._is_short(shortfalls, variances, bool(is_last))) is not None:
                missed = np.clip(shortfalls, -_LARGEST_COUNTED, _LARGEST_COUNTED).mean(axis=0).max()
                return is_short * float(missed), float(np.median(claims.sum(axis=1)))

    def _is_short(self, shortfalls: np.ndarray, variances: np.ndarray, is_last: bool) -> bool | None:
        """From shortfalls as (point, series). None if another round is needed to tell."""
        harmful = self._length * _HARMFUL
        excess = np.clip(shortfalls, -_LARGEST_COUNTED, _LARGEST_COUNTED) - _NOT_QUITE_NORMAL * variances
        error = excess.std(ddof=1) / np.sqrt(excess.size)
        errors = np.maximum(excess.std(axis=0, ddof=1) / np.sqrt(len(excess)), error)
        is_sure = len(excess) == _MOST_POINTS or not is_last  # Few points give a poor standard error.
        if excess.mean() > harmful - _HARMFUL + _HARMLESS + (
            _LIKELY if is_last and is_sure else _SURE
        ) * error or np.any(excess.mean(axis=0) > harmful + _SURE_OF_A_SERIES * errors):
            return True
        # Noise in the robust filter lowers its mean by half its variance, and so could hide a shortfall.
        worst = np.max(np.maximum(excess.mean(axis=0), 0) + excess.var(axis=0) / 2) + _LIKELY * error
        return False if is_last or worst < harmful else None

    def _is_cut_off(self, inputs: Inputs, offset: float) -> bool:
        """Whether the chain may stop short of a likely point because its filter fails there."""
        claimed, found = self._own(inputs, 1)[0], self._robust(inputs)
        depth = -offset - max(claimed.sum(), found.sum())
        allowed = self._allowed + max(0, depth - _TAIL) / 2
        return depth < _UNLIKELY and (found - claimed).max() > allowed and self._fails_at(inputs, allowed)

    def _fails_at(self, inputs: Inputs, allowed: float) -> bool:
        """Whether fresh runs at one point confirm a shortfall there."""
        runs, found = np.empty((1, 0, len(self.choices))), list[np.ndarray]()
        for _ in range(_CONFIRMING_ROUNDS):
            runs = np.concatenate([runs, self._own(inputs, _CONFIRMING_RUNS)[None]], axis=1)
            found.append(self._robust(inputs, _CONFIRMING_GROWTH))
            (claim,), (variance,) = _bulk(runs)
            excess = np.nan_to_num(np.mean(found, axis=0) - claim - _NOT_QUITE_NORMAL * variance) - allowed
            if excess.max() < 0:
                return False
        # The variances of a median and of half a variance, and that of the referee.
        error = np.sqrt(
            (np.pi / 2 * variance + variance**2) / runs.shape[1] + np.var(found, axis=0) / len(found)
        )
        return bool(np.any(excess > _LIKELY * np.nan_to_num(error)))


def _bulk(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """m + v/2 and v, from (point, run, series)."""
    median = np.median(runs, axis=1)
    below = np.clip(np.nan_to_num(median[:, None] - runs), 0, _UNLIKELY).mean(axis=1)
    if_standard = (1 - 0.88 / runs.shape[1]) / np.sqrt(2 * np.pi)  # From the normal's order statistics.
    variances = (below / if_standard) ** 2
    return median + variances / 2, variances
