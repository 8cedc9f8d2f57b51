"""The moment filter: the twist that it gives a population, and the proposals that it screens."""

import functools
import logging

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from pmc_smc.machine.particles.crew import assisted
from pmc_smc.mcmc.screening.surface import MomentSurface
from pmc_smc.mcmc.settings.screening import Screening
from tests.building import estimates, model_of
from tests.mcmc.posteriors import assert_matches, grid, moments, sample
from tests.oracles import assert_unbiased

PEOPLE, RECOVERY, LOSS = 30, 0.35, 0.2
REPORTS = np.array([[3, 5, np.nan, 9, 7, 0, 3, 4], [2, 6, 9, 14, np.nan, 12, 11, 13]]).T


def outbreak(y, **options):
    """A closed population with waning immunity. One report is of a state, and one of a sum of two."""
    with pm.Model() as model:
        contact = pm.Uniform("contact", 0.3, 3)

        def move(x):
            infected = pm.Binomial.dist(x["S"], -pt.expm1(-contact * x["I"] / PEOPLE))
            cured, waned = pm.Binomial.dist(x["I"], RECOVERY), pm.Binomial.dist(x["R"], LOSS)
            return {
                "S": x["S"] - infected + waned,
                "I": x["I"] + infected - cured,
                "R": x["R"] + cured - waned,
            }

        smc.StateSpace(
            "y",
            initial={"S": PEOPLE - 3, "I": 3, "R": 0},
            transition=move,
            observation=lambda x: pm.Poisson.dist(0.6 * pt.stack([x["I"], x["I"] + x["R"]]) + 0.1),
            observed=y,
            **options,
        )
    return model


@functools.cache
def states_and_exits():
    """All states, and the chances of the recoveries and losses, as (infections, old state, new state)."""
    s, i = np.array([(s, i) for s in range(PEOPLE + 1) for i in range(PEOPLE + 1 - s)]).T
    r, counts = PEOPLE - s - i, np.arange(PEOPLE + 1)
    cured = i[:, None] + counts[:, None, None] - i
    tables = (stats.binom.pmf(np.arange(4 * PEOPLE), counts[:, None], p) for p in (RECOVERY, LOSS))
    # A negative count reads the zeros at the end of its table.
    return s, i, r, next(tables)[i[:, None], cured] * next(tables)[r[:, None], r[:, None] + cured - r]


def outbreak_loglik(y, contact):
    s, i, r, exits = states_and_exits()
    infections = stats.binom.pmf(np.arange(PEOPLE + 1)[:, None], s, -np.expm1(-contact * i / PEOPLE))
    moves = np.einsum("ka,kab->ab", infections, exits)
    masses, total = 1.0 * ((s == PEOPLE - 3) & (i == 3)), 0.0
    for row in y:
        reports = stats.poisson.pmf(row[:, None], 0.6 * np.array([i, i + r]) + 0.1)
        masses = masses @ moves * np.nanprod(reports, axis=0)
        total, masses = total + np.log(masses.sum()), masses / masses.sum()
    return total


@pytest.mark.parametrize("name", ["tilted", "hedged"])
@pytest.mark.parametrize("n_particles, length", [(2, 3), (24, 8)])
def test_the_filters_are_unbiased(name, n_particles, length):
    runs = estimates(outbreak(y := REPORTS[:length]), {"contact": 1.2}, 5_000, n_particles, filter=name)
    assert_unbiased(runs, outbreak_loglik(y, 1.2))


def approximate(model, **values):
    target = smc.PMH(model=model).target
    point = pm.initial_point.make_initial_point_fn(model=model, overrides=values)(0)
    return MomentSurface(target).terms(target.flatten(point))[1:].sum()


def test_the_moment_filter_is_near_the_exact_likelihood_of_small_counts():
    assert approximate(outbreak(REPORTS), contact=1.2) == pytest.approx(
        outbreak_loglik(REPORTS, 1.2), abs=0.5
    )


def test_threads_that_share_the_moment_filter_give_the_same_bits():
    surface = MomentSurface(smc.PMH(model=outbreak(REPORTS)).target)
    alone = surface.table(points := np.linspace(-2, 2, 200)[:, None])
    with assisted(3):
        np.testing.assert_array_equal(surface.table(points), alone)


def test_the_twist_is_nearly_exact_where_the_logs_are_linear():
    rng = np.random.default_rng(0)
    logs = np.cumsum(rng.normal(0, 0.15, (100, 2)), axis=0)[4::5]
    y = np.exp(rng.normal(logs, 0.1))
    model = model_of(
        initial=np.ones(2),
        transition=lambda x: x * pm.LogNormal.dist(0, 0.15, shape=2),
        observation=lambda x: pm.LogNormal.dist(pt.log(x), 0.1),
        substeps=5,
        observed=y,
    )
    rows = np.arange(1, 21)
    covariance = 5 * 0.15**2 * np.minimum.outer(rows, rows) + 0.1**2 * np.eye(20)
    exact = stats.multivariate_normal(cov=covariance).logpdf(np.log(y).T).sum() - np.log(y).sum()
    runs = estimates(model, replicates=400, n_particles=32, filter="tilted")
    assert_unbiased(runs, exact)
    assert runs.var() < estimates(model, replicates=400, n_particles=32 * 20, filter="bootstrap").var()


def test_the_twist_is_dropped_where_the_moments_overflow():
    model = model_of(
        initial={"size": np.ones(2), "phase": 0.0},
        transition=lambda x: {
            "size": x["size"] * pm.LogNormal.dist(0.1 * x["phase"], 0.3, shape=2),
            "phase": pt.sin(1e200 * x["phase"] + pm.Normal.dist()),
        },
        observation=lambda x: pm.Normal.dist(x["size"].sum(), 1),
        observed=[1.0, 0.5, 2.0, 3.0],
    )
    tilted, blind = (estimates(model, None, 2_000, 16, filter=name) for name in ("tilted", "bootstrap"))
    assert abs(tilted.mean() - blind.mean()) < 4 * np.sqrt((tilted.var() + blind.var()) / 2_000)


@pytest.fixture
def costly(monkeypatch):
    monkeypatch.setattr(Screening, "costly_run", 0)


def test_screened_proposals_give_the_exact_posterior(costly, caplog):
    points = grid(40, contact=(0.3, 3))
    exact = moments(points, np.array([outbreak_loglik(REPORTS, contact) for contact in points["contact"]]))
    with caplog.at_level(logging.INFO):
        idata = sample(outbreak(REPORTS), draws=600)
    assert "screened" in caplog.text
    assert_matches(idata, exact)


def seasonal(y=None):
    with pm.Model() as model:
        period, swing = pm.Uniform("period", 3, 60), pm.Uniform("swing", 0, 0.5)

        def move(x, time):
            contact = 0.8 * (1 + swing * pt.sin(2 * np.pi * time / period))
            infected = pm.Binomial.dist(x["S"], -pt.expm1(-contact * x["I"] / 5_000))
            change = infected - pm.Binomial.dist(x["I"], RECOVERY)
            return {"S": x["S"] - change, "I": x["I"] + change}

        smc.StateSpace(
            "y",
            initial={"S": 2_500, "I": 2_500},
            transition=move,
            observation=lambda x: pm.NegativeBinomial.dist(mu=0.1 * x["I"] + 0.1, alpha=200),
            times=np.arange(1.0, 121),
            t0=0.0,
            observed=y,
        )
    return model


def test_a_screened_fit_finds_a_short_period_under_a_wide_prior(costly):
    y = pm.draw(pm.do(seasonal(), {"period": 7.7, "swing": 0.3})["y"], random_seed=1)
    periods = sample(seasonal(y), draws=50).posterior["period"]
    assert np.all(abs(periods - 7.7) < 7.7**2 / 120 / 2)  # The half-width of a periodogram's peak.


@pytest.mark.parametrize("costly_run", [0, np.inf], ids=["screened", "general"])
def test_maximize_finds_a_short_period_under_a_wide_prior(costly_run, monkeypatch):
    monkeypatch.setattr(Screening, "costly_run", costly_run)
    y = pm.draw(pm.do(seasonal(), {"period": 5.1, "swing": 0.3})["y"], random_seed=1)
    found = smc.maximize(model=seasonal(y), random_seed=1, progressbar=False)
    assert abs(found.point["period"] - 5.1) < 5.1**2 / 120 / 2


@pytest.mark.slow
def test_a_screened_search_finds_the_exact_maximum(costly):
    contacts = np.linspace(0.3, 3, 60)
    heights = np.array([outbreak_loglik(REPORTS, contact) for contact in contacts])
    found = smc.maximize(model=outbreak(REPORTS), starts=3, random_seed=1, progressbar=False)
    assert outbreak_loglik(REPORTS, found.point["contact"]) > heights.max() - 0.1
