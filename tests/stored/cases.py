"""The models whose traces and checkpoints are stored here, each with its exact posterior on a grid.

All have a scalar state and one parameter, phi, with a uniform prior. The data follow from formulas, so that
they depend on no generator. Never change a case: its files were written for it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

import pmc_smc as smc

DATES = pd.date_range("2024-01-01", periods=40)
RAIN = np.arange(40) * 5 % 7 / 3
LEVELS = np.linspace(-7, 9, 161)


def waves(length, shift=0):
    t = np.arange(length) + shift
    return (1.5 * np.sin(0.35 * t) + np.sin(0.7 * t**2)).round(2)


def with_gap(y):
    return np.where(np.arange(len(y)) == 4, np.nan, y)


@dataclass(frozen=True)
class Case:
    """`declare(phi, y)` adds the series y to a model. `y` has time as its last axis.

    The exact answer comes from `move(new, old, phi, row)` and `density(y_t, x)`, for x in `values`.
    """

    declare: Callable
    y: np.ndarray
    move: Callable = lambda new, old, phi, row: stats.norm.pdf(new, phi * old, 1.0)
    density: Callable = lambda y_t, x: stats.norm.pdf(y_t, x, 0.5)
    values: np.ndarray = field(default_factory=lambda: LEVELS)
    start: float = 0.0
    support: tuple = (0.0, 1.0)
    has_rain: bool = False

    def model(self, n_rows=None):
        with pm.Model() as model:
            self.declare(pm.Uniform("phi", *self.support), self.y[..., :n_rows])
        return model

    def future(self, first, steps):
        """The covariates of some later rows."""
        rows = slice(first, first + steps)
        return {"rain": pd.Series(RAIN[rows], DATES[rows])} if self.has_rain else None

    def posterior(self, n_rows=None, ahead=0):
        """Given the first `n_rows`. The states go on for `ahead` more."""
        phi = np.linspace(*self.support, 51)[1::2]
        series = np.atleast_2d(self.y)[:, :n_rows]
        series = np.pad(series, [(0, 0), (0, ahead)], constant_values=np.nan)
        logliks, smoothed = zip(*(self._smooth(y, phi) for y in series), strict=True)
        loglik = np.sum(logliks, axis=0)
        shares = special.softmax(loglik)
        states = np.einsum("p,stpx->stx", shares, smoothed)
        mean = states @ self.values
        return Posterior(
            special.logsumexp(loglik, b=1 / len(phi)),
            (shares @ phi, shares @ phi**2 - (shares @ phi) ** 2),
            (mean, states @ self.values**2 - mean**2),
        )

    def _smooth(self, y, phi):
        """The forward and backward recursions: the log-likelihood by phi, and mass as (row, phi, value)."""
        x, width = self.values, self.values[1] - self.values[0]

        def moves_at(row):
            return self.move(x, x[:, None], phi[:, None, None], row) * width

        moves = [moves_at(row) for row in range(len(y))] if self.has_rain else [moves_at(0)] * len(y)
        densities = np.where(np.isnan(y)[:, None], 1.0, self.density(y[:, None], x))
        mass, loglik, filtered = np.tile(np.isclose(x, self.start) * 1.0, (len(phi), 1)), 0.0, []
        for move, density in zip(moves, densities, strict=True):
            mass = np.vecmat(mass, move) * density
            loglik += np.log(mass.sum(axis=1))
            filtered.append(mass := mass / mass.sum(axis=1, keepdims=True))
        later, smoothed = np.ones_like(mass), np.array(filtered)
        for row in reversed(range(len(y) - 1)):
            later = np.matvec(moves[row + 1], later * densities[row + 1])
            smoothed[row] *= (later := later / later.max(axis=1, keepdims=True))
        return loglik, smoothed / smoothed.sum(axis=2, keepdims=True)


@dataclass(frozen=True)
class Posterior:
    """Each pair is a mean and a variance. Those of the states are (series, row)."""

    log_evidence: float
    phi: tuple
    states: tuple


def linear(series, support=(0.0, 1.0), values=LEVELS, **options):
    def declare(phi, y):
        smc.LGSS("y", phi, 1.0, 0.5, observed=y, **options)

    return Case(declare, series, support=support, values=values)


def counts(drift, **options):
    def declare(phi, y):
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(drift(phi, x, pt), 0.5),
            observation=lambda x: pm.Poisson.dist(pt.exp(1 + x)),
            observed=y,
            **options,
        )

    return Case(
        declare,
        with_gap(np.exp(1 + 0.6 * waves(20)).round()),
        move=lambda new, old, phi, row: stats.norm.pdf(new, drift(phi, old, np), 0.5),
        density=lambda y_t, x: stats.poisson.pmf(y_t, np.exp(1 + x)),
    )


def _queue(phi, y):
    smc.StateSpace(
        "y",
        initial=3,
        transition=lambda n: pm.Binomial.dist(n, phi) + pm.Poisson.dist(1.5),
        observation=lambda n: pm.Poisson.dist(n + 0.5),
        observed=y,
        filter="tilted",
        n_particles=8,
    )


def _queue_move(new, old, phi, row):
    return stats.binom.pmf(new, old, phi) @ stats.poisson.pmf(new - old, 1.5)


def _heavy_tailed(phi, y):
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x: pm.StudentT.dist(6, mu=phi * x, sigma=0.6),
        observation=lambda x: pm.Normal.dist(x, 0.5),
        observed=y,
        filter="defensive",
        n_particles=8,
    )


def _rained_on(phi, y):
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x, rain: pm.Normal.dist(phi * x + 0.3 * rain, 1.0),
        observation=lambda x: pm.Normal.dist(x, 0.5),
        covariates={"rain": pd.Series(RAIN, DATES)[: len(y)]},
        observed=pd.Series(y, DATES[: len(y)]),
        filter="bootstrap",
        n_particles=16,
    )


def _regimes(phi, y):
    moves = pt.stack([[phi, 1 - phi], [1 - phi, phi]])
    smc.HiddenMarkov("y", moves, lambda k: pm.Normal.dist(k, 1.0), [1.0, 0.0], observed=y)


SERIES = with_gap(waves(20))
CASES = {
    "adapted": linear(SERIES, n_particles=4),
    "twisted": counts(lambda phi, x, _: phi * x),
    "hedged": counts(lambda phi, x, xp: 2 * phi * xp.tanh(x / 2), filter="hedged", n_particles=8),
    "tilted": Case(
        _queue,
        np.exp(1 + 0.6 * waves(20)).round(),
        move=_queue_move,
        density=lambda y_t, n: stats.poisson.pmf(y_t, n + 0.5),
        values=np.arange(50),
        start=3,
    ),
    "defensive": Case(
        _heavy_tailed, SERIES, move=lambda new, old, phi, row: stats.t.pdf(new, 6, phi * old, 0.6)
    ),
    "dated_bootstrap": Case(
        _rained_on,
        SERIES,
        move=lambda new, old, phi, row: stats.norm.pdf(new, phi * old + 0.3 * RAIN[row], 1.0),
        values=LEVELS[::2],
        has_rain=True,
    ),
    "panel": linear(np.array([SERIES, waves(20, 30), waves(20, 70)]), n_particles=4),
    "long": linear(waves(2_048), support=(0.5, 0.9), values=LEVELS[1::3]),
    "kalman": linear(SERIES, filter="exact"),
    "forward": Case(
        _regimes,
        SERIES,
        move=lambda new, old, phi, row: np.where(new == old, phi, 1 - phi),
        density=lambda y_t, k: stats.norm.pdf(y_t, k, 1.0),
        values=np.arange(2),
    ),
    "liu_west": linear(waves(160), support=(0.2, 1.0)),
}
TRACES = [name for name in CASES if name != "liu_west"]
# The rows that each learner had taken in. Liu and West's method sets in after 128.
CHECKPOINTS = {"twisted": 12, "kalman": 12, "dated_bootstrap": 12, "panel": 12, "liu_west": 140}
