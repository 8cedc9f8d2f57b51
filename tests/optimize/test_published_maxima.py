"""`maximize` on public series, against maxima and curvatures that other code works out."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from hmmlearn.hmm import PoissonHMM
from scipy import stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import pmc_smc as smc
from tests.optimize.test_maximize import QUIET, flat, interpreted_and_strict  # noqa: F401


def assert_is_the_maximum(result, loglik, published):
    """`loglik` takes the entries of `result.point`. Newton's step on it gives the top and its curvature."""
    point, errors = flat(result.point), flat(result.standard_errors)

    def scaled(offset):
        return loglik(point + errors * offset)

    zero = np.zeros(len(point))
    covariance = np.linalg.inv(-approx_hess(zero, scaled, epsilon=0.02))
    slope = approx_fprime(zero, scaled, epsilon=0.02, centered=True)
    assert result.converged
    assert result.loglik == pytest.approx(published, abs=0.05)
    assert scaled(zero) == pytest.approx(published, abs=0.05)
    assert slope @ covariance @ slope / 2 < 0.05
    np.testing.assert_allclose(np.sqrt(covariance.diagonal()), 1, rtol=0.1)


def test_nile(reference_data):
    flow = reference_data("nile")["flow"].to_numpy(float)
    with pm.Model():
        noise, level = pm.HalfNormal("noise", 300), pm.HalfNormal("level", 300)
        smc.LocalLevel("y", level, noise, pm.Flat.dist(), observed=flow)
        result = smc.maximize(starts=2, **QUIET)
    other = sm.tsa.UnobservedComponents(flow, "local level", use_exact_diffuse=True)
    assert_is_the_maximum(result, lambda sds: other.loglikeobs(sds**2)[1:].sum(), -632.5456)


def test_earthquakes(reference_data):
    counts = reference_data("earthquakes")["count"].to_numpy()
    with pm.Model():
        leave, rates = pm.Beta("leave", 1, 4, shape=2), pm.LogNormal("rates", np.log([15, 25]), 0.5)
        P = pt.stack([[1 - leave[0], leave[0]], [leave[1], 1 - leave[1]]])
        smc.HiddenMarkov("y", P, lambda k: pm.Poisson.dist(rates[k]), observed=counts)
        result = smc.maximize(starts=2, **QUIET)

    def loglik(entries):
        (up, down), other = entries[:2], PoissonHMM(2)
        other.startprob_, other.lambdas_ = np.array([down, up]) / (up + down), entries[2:, None]
        other.transmat_ = np.array([[1 - up, up], [down, 1 - down]])
        return other.score(counts[:, None])

    assert_is_the_maximum(result, loglik, -342.3183)


@pytest.mark.slow
def test_hamilton():
    reference = pytest.importorskip("statsmodels.tsa.regime_switching.tests.test_markov_autoregression")
    growth = np.array(reference.rgnp)
    regimes = np.array(list(itertools.product([0, 1], repeat=5)))  # Now, and at each lag.
    follows = (regimes[None, :, 1:] == regimes[:, None, :-1]).all(axis=2)
    with pm.Model():
        to_first, levels = pm.Beta("to_first", [4, 1], [1, 4]), pm.Normal("levels", [0, 1])
        variance, ar = pm.HalfNormal("variance"), pm.Normal("ar", 0, 0.3, shape=4)
        chances, means = pt.stack([to_first, 1 - to_first], axis=1), levels[regimes]
        smc.HiddenMarkov(
            "y",
            follows * chances[regimes[:, :1], regimes[:, 0]],
            lambda k, y_past: pm.Normal.dist(means[k, 0] + ar @ (y_past - means[k, 1:]), pt.sqrt(variance)),
            presample=growth[:4],
            observed=growth[4:],
        )
        result = smc.maximize(starts=1, **QUIET)
    other = sm.tsa.MarkovAutoregression(growth, k_regimes=2, order=4, switching_ar=False)
    assert_is_the_maximum(result, other.loglike, -181.2634)


@pytest.mark.slow
def test_polio(reference_data):
    polio = reference_data("polio")
    t, cases = polio["t"].to_numpy(), polio["cases"].to_numpy()
    waves = [wave(2 * np.pi * t / period) for period in (12, 6) for wave in (np.cos, np.sin)]
    design = np.column_stack([np.ones(len(t)), t / 1000, *waves])
    with pm.Model():
        b, rho, sigma = pm.Normal("b", 0, 5, shape=6), pm.Uniform("rho", -1, 1), pm.HalfNormal("sigma")
        smc.StateSpace(
            "y",
            initial=pm.Normal.dist(0, sigma / pt.sqrt(1 - rho**2)),
            transition=lambda u: pm.Normal.dist(rho * u, sigma),
            observation=lambda u, z: pm.Poisson.dist(pt.exp(z @ b + u)),
            covariates={"z": design},
            observed=cases,
        )
        result = smc.maximize(starts=2, **QUIET)

    def by_quadrature(entries):
        (*b, rho, sigma), (grid, width) = entries, np.linspace(-4.5, 4.5, 61, retstep=True)
        moves = width * stats.norm.pdf(grid, rho * grid[:, None], sigma)
        weights, total = width * stats.norm.pdf(grid, 0, sigma / np.sqrt(1 - rho**2)), 0.0
        for row in stats.poisson.pmf(cases[:, None], np.exp((design @ b)[:, None] + grid)):
            weights = weights @ moves * row
            total, weights = total + np.log(weights.sum()), weights / weights.sum()
        return total

    assert_is_the_maximum(result, by_quadrature, -248.255)
