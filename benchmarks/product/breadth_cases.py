"""Models that no other section uses, each with a point near its posterior and a stand-in for its trace."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

import pmc_smc as smc
from pmc_smc.analysis.draws import Draws
from pmc_smc.filters.choice import Choice
from pmc_smc.filters.estimator import Estimator
from pmc_smc.variables.terms import find_terms

DRAWS, PARTICLES, PANEL_ROWS = 200, 64, 30
_MOST_REPLAYED = 10**6  # Draws times rows.


def _wave(rows: int) -> np.ndarray:
    return np.sin(np.arange(rows) / 8)


def herd(rows: int) -> tuple[pm.Model, dict]:
    """Beverton-Holt growth with Gamma noise and a covariate, counted by the hour with overdispersion."""
    counts = np.random.default_rng(1).negative_binomial(10, 1 / (3 + 0.5 * _wave(rows)))
    with pm.Model() as model:
        growth, effect = pm.LogNormal("growth", 0.7, 0.3), pm.Normal("effect", 0, 0.3)
        smc.StateSpace(
            "y",
            initial=20.0,
            transition=lambda x, rain: pm.Gamma.dist(
                30, 30 * (1 + x / 20) / (growth * x * pt.exp(effect * rain))
            ),
            observation=lambda x: pm.NegativeBinomial.dist(mu=x, alpha=10),
            covariates={"rain": _wave(rows)},
            observed=pd.Series(counts, pd.date_range("2020-01-01", periods=rows, freq="h")),
        )
    return model, {"growth": 2.0, "effect": 0.1}


def track(rows: int, states: int = 4) -> tuple[pm.Model, dict]:
    """Damped velocities drive positions, which are seen with noise and with one value in ten missing."""
    rng, axes = np.random.default_rng(2), np.eye(states // 2)
    seen = rng.normal(size=(rows, len(axes))).cumsum(axis=0)
    seen[rng.random(seen.shape) < 0.1] = np.nan
    with pm.Model() as model:
        damping, push = pm.Beta("damping", 2, 2), pm.HalfNormal("push")
        smc.LinearGaussian(
            "y",
            A=np.kron(axes, [[1, 1], [0, 0]]) + damping * np.kron(axes, [[0, 0], [0, 1]]),
            Q=push**2 * np.kron(axes, np.diag([0, 1])),
            C=np.kron(axes, [1, 0]),
            R=0.25 * axes,
            m0=0.0,
            P0=np.eye(states),
            observed=seen,
        )
    return model, {"damping": 0.2, "push": 0.8}


def regimes(rows: int, states: int = 4) -> tuple[pm.Model, dict]:
    """Regimes of Poisson counts, with a free chance of staying in each, and the stationary start."""
    rng, means, same = np.random.default_rng(3), np.arange(1.0, states + 1) ** 2, np.eye(states)
    path = np.cumsum(rng.integers(states, size=rows) * (rng.random(rows) < 0.1)) % states
    with pm.Model() as model:
        stay, rates = pm.Beta("stay", 9, 1, shape=states), pm.LogNormal("rates", np.log(means), 0.2)
        moves = stay[:, None] * same + (1 - stay[:, None]) * (1 - same) / (states - 1)
        smc.HiddenMarkov("y", moves, lambda k: pm.Poisson.dist(rates[k]), observed=rng.poisson(means[path]))
    return model, {"stay": np.full(states, 0.9), "rates": means}


def panel(rows: int) -> tuple[pm.Model, dict]:
    """`rows` in all, as short series that each have their own persistence."""
    series = rows // PANEL_ROWS
    with pm.Model() as model:
        phi, noise = pm.Uniform("phi", -1, 1, shape=series), pm.HalfNormal("noise")
        smc.LGSS("y", phi, 1.0, noise, observed=np.random.default_rng(4).normal(0, 1.3, (series, PANEL_ROWS)))
    return model, {"phi": np.full(series, 0.3), "noise": 0.7}


def volatility(rows: int) -> tuple[pm.Model, dict]:
    returns = np.random.default_rng(5).normal(0, np.exp(0.4 * _wave(rows)))
    with pm.Model() as model:
        smc.StochasticVolatility("y", 0.0, pm.Beta("phi", 9, 1), pm.HalfNormal("sigma"), observed=returns)
    return model, {"phi": 0.9, "sigma": 0.25}


def level(rows: int) -> tuple[pm.Model, dict]:
    walk = np.random.default_rng(6).normal(size=(2, rows))
    with pm.Model() as model:
        smc.LocalLevel("y", pm.HalfNormal("drift"), 1.0, 0.0, observed=list(walk[0].cumsum() + walk[1]))
    return model, {"drift": 1.0}


@dataclass
class Case:
    """A model at one size, and what the calls need of it. Each part is made when it is first used."""

    build: Callable[[int], tuple[pm.Model, dict]]
    rows: int
    draws: int = DRAWS

    def __post_init__(self) -> None:
        self.model, self.point = self.build(self.rows)
        self.options = {"model": self.model, "random_seed": 1}
        self.quietly = self.options | {"progressbar": False}

    @cached_property
    def seedless(self) -> xr.DataTree:
        """Draws within 1% of the point. Sampling them for real would take longer than all that is timed."""
        rng, posterior = np.random.default_rng(7), {}
        for name, value in self.point.items():
            jitter = rng.uniform(0.99, 1.01, (2, self.draws // 2, *np.shape(value)))
            posterior[name] = _draws(name, value * jitter)
        return _trace(posterior)

    @cached_property
    def trace(self) -> xr.DataTree:
        """The same, with the seeds that PMH would store and, unless that takes too long, their estimates."""
        (term,) = find_terms(self.model)
        if term.seed is None:
            return self.seedless
        shape = (2, self.draws // 2, *term.seed.type.shape)
        seeds = Choice(term.spec.methods()[0], PARTICLES).fresh_seeds(np.random.default_rng(8), shape)
        trace = _trace(dict(self.seedless["posterior"].data_vars) | {"y_seed": _draws("y_seed", seeds)})
        if self.draws * self.rows <= _MOST_REPLAYED:
            logliks = []
            for batch in Draws(trace).batches(term):
                estimator = Estimator(term.spec, term.observed, batch.times, batch.seeds.shape[2])
                logliks += [estimator.loglik(batch.inputs(i), own).sum() for i, own in enumerate(batch.seeds)]
            trace["sample_stats"] = _trace({"pmh_loglik": _draws("", np.reshape(logliks, (2, -1)))})[
                "posterior"
            ]
        return trace

    @cached_property
    def smoothed(self) -> xr.DataTree:
        return smc.sample_states(self.trace, **self.quietly)

    @cached_property
    def filtered(self) -> xr.Dataset:
        return smc.filter_states(self.point, n_particles=PARTICLES, **self.quietly)

    @cached_property
    def predicted(self) -> xr.DataTree:
        return self.forecast()

    @cached_property
    def sampled(self) -> xr.DataTree:
        """A short run of PMH with no warm-up, to be resumed."""
        options = {"tune": 0, "chains": 1, "initvals": self.point, "compute_convergence_checks": False}
        return pm.sample(2, **options, **self.quietly)

    @property
    def profiled(self) -> tuple[str, np.ndarray]:
        name, value = list(self.point.items())[-1]
        return name, value * np.array([0.8, 1.0, 1.25])

    def counterfactual(self) -> xr.DataTree:
        """The last tenth of the rows again, with the first parameter a tenth lower."""
        (term,), steps, name = find_terms(self.model), self.rows // 10, next(iter(self.point))
        start = self.rows - steps if term.spec.index is None else term.spec.index[-1 - steps]
        return smc.forecast(self.trace, steps, start=start, do={name: 0.9 * self.model[name]}, **self.quietly)

    def forecast(self) -> xr.DataTree:
        steps = self.rows // 10
        covariates = {"rain": _wave(steps)} if self.build is herd else None
        return smc.forecast(self.trace, steps, covariates=covariates, **self.quietly)


def _draws(name: str, values: np.ndarray) -> xr.DataArray:
    return xr.DataArray(values, dims=("chain", "draw", *(f"{name}_dim_{i}" for i in range(values.ndim - 2))))


def _trace(variables: dict) -> xr.DataTree:
    posterior = xr.Dataset(variables)
    coords = {dim: np.arange(length) for dim, length in posterior.sizes.items()}
    return xr.DataTree.from_dict({"posterior": posterior.assign_coords(coords)})
