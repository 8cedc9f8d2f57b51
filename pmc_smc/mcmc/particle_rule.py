"""Let the particle count follow the noise, where that varies much across the posterior.

A chain sticks in a noisy corner however small it is, and one count that suits the corner is wasted on the
rest. Every count gives an unbiased estimate, so the posterior is exact when the count is a fixed function
of the parameters.
"""

from dataclasses import dataclass

import numpy as np

from pmc_smc.filters.choice import Choice
from pmc_smc.filters.tuning import Pilot

_REPLICATES = 6
_VARIANCES = 0.03 * 2.0 ** np.arange(9)  # Of each level, before its count changes. Less does not matter.
_LEAST_RANGE = 3  # Of the counts at the probes, for a rule to be worth having.
_LARGEST_ERROR = 0.9  # Of the regression, in the log of the variance. Chance alone gives 0.7.


@dataclass(frozen=True)
class ParticleRule:
    """At v in the block's chart, `choices[intercept + slopes @ v]`, rounded down and into range."""

    intercept: float
    slopes: np.ndarray
    choices: tuple[Choice, ...]
    typical: Choice


def fit_rule(pilot: Pilot, choice: Choice, charted: np.ndarray) -> ParticleRule | None:
    """Regress the log variance at the pilot's points, which are `charted`. None if it is no use."""
    runs = np.array([pilot.estimator.replicate(p, [choice], _REPLICATES, pilot.rng) for p in pilot.points])
    if not np.isfinite(runs).all():
        return None
    logs = np.log(np.maximum(runs[..., 0].var(axis=1, ddof=1) / _VARIANCES[0], 1))
    centre, sds = charted.mean(axis=0), charted.std(axis=0)
    standard = (charted - centre) / sds
    slopes = np.linalg.solve(standard.T @ standard + np.eye(len(centre)), standard.T @ logs)
    fitted = logs.mean() + standard @ slopes
    choices = tuple(pilot.best([choice], variance[None]).choices[0] for variance in _VARIANCES)
    levels = np.clip(fitted / np.log(2) + 1, 0, len(choices) - 1).astype(int)
    counts = [choices[level].n_particles for level in levels]
    error = np.sqrt(np.sum((logs - np.maximum(fitted, 0)) ** 2) / (len(logs) - len(centre) - 1))
    if max(counts) < _LEAST_RANGE * min(counts) or error > _LARGEST_ERROR:
        return None
    slopes /= sds * np.log(2)
    intercept = logs.mean() / np.log(2) + 1 - centre @ slopes
    return ParticleRule(intercept, slopes, choices, choices[int(np.median(levels))])
