"""Look for likelihood that a filter misses, by comparing it with a robust filter of many particles.

Both are unbiased. So if the chosen filter's log estimates are normal, with mean m and variance v, the robust
filter should find m + v/2. Where it finds more, the rest lies in runs too rare for a chain to see. That share
varies with the parameters, and so distorts their posterior.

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

# Shortfalls in log-likelihood. One of 0.1 in half of a posterior moves its CDF by 0.025, which a chain of
# 1,500 effective draws can just show.
_HARMLESS, _HARMFUL = 0.03, 0.1
_NOT_QUITE_NORMAL = 0.1  # The share of v by which m + v/2 may be off.
_SHORT_SERIES = 100  # Past so many rows shortfalls add up, but vary less across the narrowing posterior.
_SUSPICIOUS = 2.5  # At one point, it is looked into. A mean counts no point for more than this.
_OUT_OF_SIGHT = -3.0  # A referee this far below, for its noise, will show nothing.
_SURE, _LIKELY, _SURE_OF_A_SERIES = 3.0, 1.5, 5.0  # In standard errors.
_UNLIKELY = 9.0  # A fall in log density, or in log probability.
_CONFIRMING_RUNS, _CONFIRMING_GROWTH = 6, 8


@dataclass(frozen=True)
class Audit:
    gauge: Gauge
    choices: list[Choice]
    referee: Method

    def shortfall(self, beyond: Sequence[tuple[Inputs, float]] = ()) -> float:
        """The log-likelihood that the filter is found to miss: zero if none, and infinite if a lot.

        `beyond` holds points outside the range that the chain has visited, which it may shun only because
        the filter fails there. Each comes with its log prior less that of a typical point.
        """
        with np.errstate(invalid="ignore", over="ignore"):
            missed, typical = self._compare()
            if not missed and any(self._is_cut_off(inputs, prior - typical) for inputs, prior in beyond):
                return np.inf
        return missed

    def _own(self, inputs: Inputs, runs: int, growth: int = 1) -> np.ndarray:
        grown = [Choice(own.method, growth * own.n_particles) for own in self.choices]
        return self.gauge.estimator.replicate(inputs, grown, runs, self.gauge.rng)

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
        budget = max(_LEAST_BUDGET, allowed * own_cost)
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
            suspects = set(np.flatnonzero(shortfalls.max(axis=1) > _SUSPICIOUS).tolist()) - cleared
            if any(self._fails_at(points[index]) for index in sorted(suspects)):
                return np.inf, np.nan
            cleared |= suspects
            is_last = budget < len(points) * pooled * robust_cost or np.all(
                np.median(shortfalls, axis=0) < _OUT_OF_SIGHT
            )
            if (is_short := self._is_short(shortfalls, variances, is_last)) is not None:
                missed = np.clip(shortfalls, -_SUSPICIOUS, _SUSPICIOUS).mean(axis=0).max()
                return is_short * float(missed), float(np.median(claims.sum(axis=1)))

    def _is_short(self, shortfalls: np.ndarray, variances: np.ndarray, is_last: bool) -> bool | None:
        """From shortfalls as (point, series). None if another round is needed to tell."""
        length = max(1, np.sqrt(self.gauge.estimator.n_rows / _SHORT_SERIES))
        excess = np.clip(shortfalls, -_SUSPICIOUS, _SUSPICIOUS) - _NOT_QUITE_NORMAL * variances
        error = excess.std(ddof=1) / np.sqrt(excess.size)
        errors = np.maximum(excess.std(axis=0, ddof=1) / np.sqrt(len(excess)), error)
        is_sure = len(excess) == _MOST_POINTS or not is_last  # Few points give a poor standard error.
        if excess.mean() > length * _HARMLESS + (_LIKELY if is_last and is_sure else _SURE) * error or np.any(
            excess.mean(axis=0) > length * _HARMFUL + _SURE_OF_A_SERIES * errors
        ):
            return True
        # Noise in the robust filter lowers its mean by half its variance, and so could hide a shortfall.
        worst = np.max(np.maximum(excess.mean(axis=0), 0) + excess.var(axis=0) / 2) + _LIKELY * error
        return False if is_last or worst < length * _HARMFUL else None

    def _is_cut_off(self, inputs: Inputs, offset: float) -> bool:
        """Whether the chain stops short of a likely point only because its filter fails there."""
        claimed = offset + self._own(inputs, 2).sum(axis=1).max()
        if claimed > -_UNLIKELY / 2:
            return False
        found = offset + self._robust(inputs, _OWN_GROWTH if claimed < -2 * _UNLIKELY else 1).sum()
        return found > max(-_UNLIKELY, claimed + _SUSPICIOUS) and self._fails_at(inputs)

    def _fails_at(self, inputs: Inputs) -> bool:
        """A product of unbiased estimates exceeds the truth's by a factor k with probability at most 1/k."""
        claim, evidence = self._own(inputs, 2, _OWN_GROWTH).max(axis=0), np.zeros(len(self.choices))
        for _ in range(_CONFIRMING_RUNS):
            found = self._robust(inputs, _CONFIRMING_GROWTH)
            evidence += np.nan_to_num(found - claim, nan=-np.inf) - 0.5  # The claim may be this much low.
            if not 0 < evidence.max() < _UNLIKELY:
                break
        return bool(evidence.max() >= _UNLIKELY)


def _bulk(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """m + v/2 and v, from (point, run, series). A lucky or a hopeless run counts as a moderate one."""
    centre = np.median(runs, axis=1, keepdims=True)
    deviations = np.nan_to_num(runs - centre, posinf=0)
    widest = _SURE * np.sqrt(np.pi / 2) * np.minimum(np.abs(deviations), _UNLIKELY).mean(axis=(0, 1))
    deviations = np.clip(deviations, -widest, widest)
    variances = deviations.var(axis=1, ddof=1)
    return centre[:, 0] + deviations.mean(axis=1) + variances / 2, variances
