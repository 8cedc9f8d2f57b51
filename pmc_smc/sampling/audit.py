"""Compare a twisted or tilted filter with a robust one, to find likelihood that it misses.

Both are unbiased, so they differ by noise alone unless the fitted filter's likelihood lies partly in runs
too rare to happen. A share that is missed varies with the parameters, and so distorts their posterior.
"""

from collections.abc import Sequence

import numpy as np

from pmc_smc.distributions.choice import Choice
from pmc_smc.distributions.estimator import Estimator
from pmc_smc.distributions.safety import referee
from pmc_smc.distributions.spec import Inputs

REFEREE_COUNTS = (256, 640, 1_536, 4_096)
_MOST_POINTS, _FITTED_RUNS = 14, 5
_HARMLESS, _HARMFUL = 0.06, 0.15  # Mean shortfalls in log-likelihood.
_CUT_OFF = 2.5  # A shortfall at one point that noise hardly explains.
_UNLIKELY = 9.0  # A fall in log density.


def agrees_with_robust(
    estimator: Estimator,
    points: Sequence[Inputs],
    choices: list[Choice],
    rng: np.random.Generator,
    beyond: Sequence[tuple[Inputs, float]] = (),
) -> bool:
    """`beyond` lie past the chain's reach, each with its log prior less that of a typical point."""
    points, method = points[::-1][:_MOST_POINTS], referee(estimator)
    quiet = [Choice(choice.method, max(32, choice.n_particles)) for choice in choices]

    def robust(inputs: Inputs, count: int) -> np.ndarray:
        return estimator.replicate(inputs, [Choice(method, count)] * len(choices), 1, rng)[0]

    with np.errstate(invalid="ignore"):
        claims = _usual(np.array([estimator.replicate(p, quiet, _FITTED_RUNS, rng) for p in points]))
        for count in REFEREE_COUNTS:
            misses = _falls_short(np.array([robust(inputs, count) for inputs in points]) - claims)
            if misses is not None:
                break
    typical = np.median(claims.sum(axis=1))

    def is_cut_off(inputs: Inputs, prior: float) -> bool:
        """Whether the chain stops short of a likely point only because the fitted filter fails there."""
        claimed = prior + estimator.replicate(inputs, quiet, 2, rng).sum(axis=1).max() - typical
        if claimed > -_UNLIKELY / 2:
            return False
        found = prior + robust(inputs, REFEREE_COUNTS[2 if claimed < -2 * _UNLIKELY else 0]).sum() - typical
        return found > max(-_UNLIKELY, claimed + _CUT_OFF)

    return not misses and not any(is_cut_off(*probe) for probe in beyond)


def _usual(runs: np.ndarray) -> np.ndarray:
    """From (point, run, series), the median run, raised by what log-normal noise would take from it."""
    variance = np.fmin(_robust_sd(np.diff(runs, axis=1), axis=(0, 1)), 1) ** 2 / 2
    return np.median(runs, axis=1) + variance / 2


def _falls_short(shortfalls: np.ndarray) -> bool | None:
    """From robust less fitted estimates, as (point, series). None if they are too noisy to tell."""
    shortfalls = np.clip(np.nan_to_num(shortfalls), -1e3, 1e3)
    if shortfalls.max() > min(3 + 4 * _robust_sd(shortfalls - np.median(shortfalls)), 6.5):
        return True
    shortfalls = np.maximum(shortfalls, -1.5)  # The robust filter's own failures tell nothing.
    mean, variance = shortfalls.mean(), shortfalls.var()
    error = np.sqrt(variance / shortfalls.size)
    series_errors = np.sqrt(np.maximum(shortfalls.var(axis=0), variance) / len(shortfalls))
    if mean > _HARMLESS + 1.5 * error or np.any(shortfalls.mean(axis=0) > _HARMLESS + 3.5 * series_errors):
        return True
    # Noise in the robust filter lowers the mean by half its variance, and so could hide a shortfall.
    return False if mean > -0.6 and mean + variance / 2 + error < _HARMFUL else None


def _robust_sd(deviations: np.ndarray, axis: tuple[int, ...] | None = None) -> np.ndarray:
    return 1.5 * np.median(np.abs(deviations), axis=axis)
