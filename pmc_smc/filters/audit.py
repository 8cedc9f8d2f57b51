"""Compare a twisted or tilted filter with a robust one, to find likelihood that it misses.

Both are unbiased, so they differ by noise alone unless the fitted filter's likelihood lies partly in runs
too rare to happen. A share that is missed varies with the parameters, and so distorts their posterior.
The robust filter may be hundreds of times slower to sample with, so a finding counts only if it repeats.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pmc_smc.filters.choice import Choice
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.safety import referee
from pmc_smc.filters.spec import Inputs

REFEREE_COUNTS = (256, 256, 512, 1_024, 2_048)  # Of rounds, which are pooled.
_MOST_POINTS, _FITTED_RUNS = 14, 5
_CONFIRMING_RUNS, _CONFIRMING_GROWTH = 6, 8
_FEWEST_FITTED, _MOST_FITTED = 32, 16_384
# Shortfalls in log-likelihood: on average, and at one point.
_HARMLESS, _HARMFUL, _SUSPICIOUS = 0.06, 0.2, 2.5
_GROWTHS, _QUIET = (1, 4, 16), 0.55  # Of the fitted filter's count, until its sd is below that.
_MEDIAN_GAP = 0.954  # Between two standard normal draws.
_SHORT_SERIES = 100
_UNLIKELY = 9.0  # A fall in log density, or in log probability.


@dataclass(frozen=True)
class Audit:
    estimator: Estimator
    choices: list[Choice]
    rng: np.random.Generator

    def passes(self, points: Sequence[Inputs], beyond: Sequence[tuple[Inputs, float]] = ()) -> bool:
        """`beyond` lie past the chain's reach, each with its log prior less that of a typical point."""
        points = points[::-1][:_MOST_POINTS]
        with np.errstate(invalid="ignore", over="ignore"):
            claims = self._claims(points)
            if self._falls_short(points, claims) and self._falls_short(
                points, self._claims(points), again=True
            ):
                return False
            typical = np.median(claims.sum(axis=1))
            return not any(self._is_cut_off(inputs, prior - typical) for inputs, prior in beyond)

    def _fitted(self, inputs: Inputs, runs: int, growth: int = 1) -> np.ndarray:
        counts = (min(growth * max(_FEWEST_FITTED, own.n_particles), _MOST_FITTED) for own in self.choices)
        quiet = [Choice(own.method, count) for own, count in zip(self.choices, counts, strict=True)]
        return self.estimator.replicate(inputs, quiet, runs, self.rng)

    def _robust(self, inputs: Inputs, count: int) -> np.ndarray:
        choices = [Choice(referee(self.estimator), count)] * len(self.choices)
        return self.estimator.replicate(inputs, choices, 1, self.rng)[0]

    def _claims(self, points: Sequence[Inputs]) -> np.ndarray:
        """The median of quiet runs at each point, raised by what log-normal noise takes from a median."""
        for growth in _GROWTHS:
            runs = np.array([self._fitted(inputs, _FITTED_RUNS, growth) for inputs in points])
            gaps = np.median(np.abs(np.diff(runs, axis=1)), axis=(0, 1))
            sds = np.nan_to_num(gaps / _MEDIAN_GAP, posinf=0)
            if sds.max() < _QUIET:
                break
        # Shortfalls add up along a series, but its posterior narrows, so that they vary less across it.
        allowance = _HARMLESS * max(0, np.sqrt(self.estimator.n_rows / _SHORT_SERIES) - 1)
        return np.median(runs, axis=1) + np.minimum(sds, 1) ** 2 / 2 + allowance

    def _falls_short(self, points: Sequence[Inputs], claims: np.ndarray, again: bool = False) -> bool:
        """Stops as soon as it can tell. To check a finding `again` it runs every round, and needs less."""
        total, cleared = np.full(claims.shape, -np.inf), np.zeros(len(points), bool)
        for count, pooled in zip(REFEREE_COUNTS, np.cumsum(REFEREE_COUNTS), strict=True):
            total = np.logaddexp(total, np.log(count) + [self._robust(inputs, count) for inputs in points])
            shortfalls = np.nan_to_num(total - np.log(pooled) - claims)
            suspects = np.flatnonzero((shortfalls.max(axis=1) > _SUSPICIOUS) & ~cleared)
            if any(self._fails_at(points[index]) for index in suspects.tolist()):
                return True
            cleared[suspects] = True
            verdict = _is_short_on_average(np.clip(shortfalls, -1.5, 1.5), errors=0.5 if again else 1.5)
            if verdict is not None and not again:
                break
        return bool(verdict)

    def _is_cut_off(self, inputs: Inputs, offset: float) -> bool:
        """Whether the chain stops short of a likely point only because the fitted filter fails there."""
        claimed = offset + self._fitted(inputs, 2).sum(axis=1).max()
        if claimed > -_UNLIKELY / 2:
            return False
        found = offset + self._robust(inputs, REFEREE_COUNTS[-2 if claimed < -2 * _UNLIKELY else 0]).sum()
        return found > max(-_UNLIKELY, claimed + _SUSPICIOUS) and self._fails_at(inputs)

    def _fails_at(self, inputs: Inputs) -> bool:
        """A product of unbiased estimates exceeds the truth's by a factor k with probability at most 1/k."""
        claim, evidence = self._fitted(inputs, 2, _CONFIRMING_GROWTH).max(axis=0), np.zeros(len(self.choices))
        for _ in range(_CONFIRMING_RUNS):
            evidence += np.nan_to_num(self._robust(inputs, REFEREE_COUNTS[-1]) - claim, nan=-np.inf) - 0.5
            if not 0 < evidence.max() < _UNLIKELY:
                break
        return bool(evidence.max() >= _UNLIKELY)


def _is_short_on_average(shortfalls: np.ndarray, errors: float) -> bool | None:
    """By so many standard errors, from shortfalls as (point, series). None if they are too noisy to tell."""
    mean, variance = shortfalls.mean(), shortfalls.var()
    means, variances = shortfalls.mean(axis=0), shortfalls.var(axis=0)
    error, series_errors = np.sqrt(variance / shortfalls.size), np.sqrt(variances / len(shortfalls))
    if mean > _HARMLESS + errors * error or np.any(means > _HARMLESS + 4 * series_errors):
        return True
    # Noise in the robust filter lowers a mean by half its variance or more, and so could hide a shortfall.
    worst = max(max(mean, -0.15) + variance / 2 + error, np.max(means + variances / 2))
    return False if mean > -0.6 and worst < _HARMFUL else None
