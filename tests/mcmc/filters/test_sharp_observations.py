"""Observations that are much sharper than the move, against a recursion on a grid."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from pmc_smc.filters.catalogue import FILTERS
from tests.building import estimates, model_of
from tests.mcmc.posteriors import assert_matches, grid, moments, sample
from tests.oracles import assert_unbiased, quadrature

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(12)


def near_the_data(y, start, error, density):
    """The log-likelihood of y = x + Normal(0, error), by quadrature about each row."""
    states, masses, loglik = np.array([start]), np.ones(1), 0.0
    for value in y:
        new = value + error * NODES
        states, masses = new, density(new[:, None], states) @ masses * WEIGHTS / WEIGHTS.sum()
        loglik, masses = loglik + np.log(masses.sum()), masses / masses.sum()
    return loglik


def square_root_move(x, scale):
    return pm.Gamma.dist(pm.Poisson.dist(0.8 * x / scale) + 0.4 / scale, 1 / scale)


def square_root_density(new, old, scale):
    return stats.ncx2.pdf(new, 0.8 / scale, 1.6 * old / scale, scale=scale / 2)


def test_a_gamma_after_a_count_is_unbiased_and_quiet():
    y = [2.3, 1.4, 1.9, 3.1, 2.6, 2.2]
    model = model_of(
        initial=2.0,
        transition=lambda x: square_root_move(x, 0.05),
        observation=lambda x: pm.Normal.dist(x, 0.01),
        observed=y,
    )
    own, plain = (estimates(model, {}, 2_000, 32, filter=name) for name in ("conditioned", "bootstrap"))
    assert_unbiased(own, near_the_data(y, 2.0, 0.01, lambda *x: square_root_density(*x, 0.05)), 0.02)
    assert own.var() < plain.var() / 100


@pytest.mark.parametrize("shape", [0.05, 0.6, 30, 1e12])
def test_counts_with_gamma_noise_are_unbiased(shape):
    y, counts = [31, np.nan, 12, 55], np.arange(200)
    model = model_of(
        initial=20,
        transition=lambda n: pm.Poisson.dist(15 * pm.Gamma.dist(shape, shape)) + pm.Binomial.dist(n, 0.5),
        observation=lambda n: pm.Normal.dist(n, 5.0 if shape > 1e6 else 1.0),
        observed=y,
    )
    born = stats.nbinom.pmf(counts[:, None] - counts, shape, shape / (shape + 15))
    born = stats.poisson.pmf(counts[:, None] - counts, 15) if shape > 1e6 else born
    exact = quadrature(
        y,
        counts,
        20,
        lambda new, old: (born @ stats.binom.pmf(counts[:, None], old, 0.5)).squeeze(),
        lambda value, n, _: stats.norm.pdf(value, n, 5.0 if shape > 1e6 else 1.0),
    )
    assert_unbiased(estimates(model, {}, 3_000, 256, filter="conditioned"), exact.loglik, 0.04)


def test_several_states_and_observations_with_gaps_are_unbiased():
    y = np.array([[0.5, 1.2], [np.nan, -0.4], [np.nan, np.nan], [-1.0, np.nan]])
    model = model_of(
        initial=np.zeros(2),
        transition=lambda x: pm.Laplace.dist(0.6 * x, 0.8),
        observation=lambda x: pm.Normal.dist(x, 0.1),
        observed=y,
    )
    laws = (
        lambda new, old: stats.laplace.pdf(new, 0.6 * old, 0.8),
        lambda value, x, _: stats.norm.pdf(value, x, 0.1),
    )
    exact = sum(quadrature(series, np.linspace(-9, 9, 1_801), 0.0, *laws).loglik for series in y.T)
    assert_unbiased(estimates(model, {}, 2_000, 16, filter="conditioned"), exact, 0.03)


def test_sub_steps_bridge_to_a_sum_that_is_observed():
    y = np.array([2.5, np.nan, -1.0, 4.0])
    model = model_of(
        initial={"sum": 0.0, "time": 0.0},
        transition=lambda x, dt: {
            "sum": x["sum"] + pm.Normal.dist(dt, pt.sqrt(dt)),
            "time": x["time"] + dt,
        },
        observation=lambda x: pm.Normal.dist(x["sum"], 0.05 * pt.sqrt(x["time"])),
        accumulate=["sum", "time"],
        times=[1.0, 2.0, 2.5, 4.5],
        t0=0.0,
        max_dt=0.25,
        observed=y,
    )
    gaps = np.array([1, 1, 0.5, 2])
    exact = np.nansum(stats.norm.logpdf(y, gaps, np.sqrt(gaps * (1 + 0.05**2))))
    runs = estimates(model, {}, 1_000, 32, filter="conditioned")
    assert_unbiased(runs, exact, 0.02)
    assert runs.var() < 0.2  # The last sub-step alone would have to move by four of its sds.


def simulated(step, start, length):
    rng, states = np.random.default_rng(0), [start]
    for _ in range(length):
        states.append(step(rng, states[-1]))
    return np.array(states[1:])


def test_auto_conditions_a_sharply_observed_diffusion():
    y = simulated(lambda rng, x: rng.gamma(rng.poisson(16 * x) + 8, 0.05), 2.0, 60)
    with pm.Model() as model:
        scale = pm.Uniform("scale", 0.02, 0.12)
        smc.StateSpace(
            "y",
            initial=2.0,
            transition=lambda x: square_root_move(x, scale),
            observation=lambda x: pm.Normal.dist(x, 0.01),
            observed=y,
        )
    points, idata = grid(60, scale=(0.02, 0.12)), sample(model)
    logliks = [
        near_the_data(y, 2.0, 0.01, lambda *x, s=s: square_root_density(*x, s)) for s in points["scale"]
    ]
    assert_matches(idata, moments(points, np.array(logliks)))
    assert (idata.sample_stats.pmh_filter == FILTERS["conditioned"].code).all()


@pytest.mark.slow
def test_a_fit_is_refused_where_a_filter_would_find_one_of_two_draws():
    with pm.Model() as model:
        spread = pm.Uniform("spread", 0.2, 1)
        smc.StateSpace(
            "y",
            initial={"now": 0.5, "before": 0.0},
            transition=lambda x: {"now": abs(pm.Normal.dist(0.7 * x["now"], spread)), "before": x["now"]},
            observation=lambda x: pm.Normal.dist(x["now"], 1e-7),
            observed=simulated(lambda rng, x: abs(rng.normal(0.7 * x, 0.5)), 0.5, 20),
        )
    with pytest.raises(ValueError, match="No filter"):
        sample(model)
