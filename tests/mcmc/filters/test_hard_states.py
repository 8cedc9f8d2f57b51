"""filter="auto" stays exact where a Gaussian fit to the states would miss a mode or a tail."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from pmc_smc.filters.catalogue import FILTERS
from tests.mcmc.posteriors import assert_matches, grid, moments, sample
from tests.oracles import assert_unbiased, quadrature

STATES = np.linspace(-14, 14, 561)


def linear(x, _):
    return 0.7 * x + 0.3


def two_wells(x, tanh):
    return 3 * tanh(x) + 0.1


# The mean of the move, then the observation for PyMC and for SciPy.
CASES = {
    "square": (linear, lambda x: pm.Normal.dist(x**2 / 2, 0.5), lambda x: stats.norm(x**2 / 2, 0.5)),
    "absolute": (linear, lambda x: pm.Normal.dist(abs(x), 0.4), lambda x: stats.norm(abs(x), 0.4)),
    "cauchy": (linear, lambda x: pm.Cauchy.dist(x, 0.3), lambda x: stats.cauchy(x, 0.3)),
    "periodic": (
        linear,
        lambda x: pm.Poisson.dist(6 + 5 * pt.sin(x)),
        lambda x: stats.poisson(6 + 5 * np.sin(x)),
    ),
    "wells": (two_wells, lambda x: pm.Poisson.dist(pt.exp(x / 8)), lambda x: stats.poisson(np.exp(x / 8))),
}


def density(law, value):
    return law.pmf(value) if hasattr(law, "pmf") else law.pdf(value)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_the_posterior_is_exact(case):
    (mean, observation, law), rng = CASES[case], np.random.default_rng(5)
    x, y = 0.0, []
    for _ in range(30):
        x = rng.normal(mean(x, np.tanh), 1.2)
        y.append(law(x).rvs(random_state=rng))
    with pm.Model() as model:
        sigma = pm.Uniform("sigma", 0.4, 2.4)
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(mean(x, pt.tanh), sigma),
            observation=observation,
            observed=y,
        )

    def loglik(sigma):
        moves = stats.norm(0, sigma).pdf
        steps = quadrature(
            y,
            STATES,
            0.0,
            lambda new, old: moves(new - mean(old, np.tanh)),
            lambda v, x, _: density(law(x), v),
        )
        return steps.increments.sum()

    points, idata = grid(40, sigma=(0.4, 2.4)), sample(model)
    assert_matches(idata, moments(points, np.array([loglik(sigma) for sigma in points["sigma"]])))
    assert case == "wells" or FILTERS["twisted"].code not in idata.sample_stats.pmh_filter
    estimates = smc.estimate_loglik({"sigma": 1.2}, replicates=600, model=model, random_seed=1)
    assert_unbiased(estimates, loglik(1.2))


def test_a_mode_that_only_the_dynamics_hold_is_not_missed():
    """The first step lands in one of two wells. The twist settles in one, and so lacks the other."""
    with pm.Model() as model:
        level = pm.Normal("level", 0, 0.1)
        smc.StateSpace(
            "y",
            initial=pm.Normal.dist(0.05, 1),
            transition=lambda x: pm.Normal.dist(x**2, 0.05),
            observation=lambda x: pm.Normal.dist(x + level, 0.05),
            observed=[1.0],
        )
    states, spread = np.linspace(-6, 6, 20_001), np.hypot(0.05, 0.05)
    exact = np.log(
        np.trapezoid(stats.norm(0.05).pdf(states) * stats.norm(states**2, spread).pdf(1.0), states)
    )
    options = {"point": {"level": 0.0}, "replicates": 2_000, "model": model, "random_seed": 1}
    assert np.median(smc.estimate_loglik(filter="twisted", n_particles=64, **options)) < exact - 0.4
    assert_unbiased(smc.estimate_loglik(**options), exact)


def epidemic(y, **options):
    """Infectives recover and import cases, at a rate with Gaussian noise, and some are reported."""
    with pm.Model() as model:
        stay = pm.Uniform("stay", 0, 1)
        smc.StateSpace(
            "y",
            initial=pm.Poisson.dist(12),
            transition=lambda n: (
                pm.Binomial.dist(n, stay) + pm.Poisson.dist(pt.exp(pm.Normal.dist(0.5, 0.3)))
            ),
            observation=lambda n: pm.Poisson.dist(0.8 * n + 0.01),
            observed=y,
            **options,
        )
    return model


def epidemic_loglik(y, stay):
    counts, (z, weights) = np.arange(90), np.polynomial.hermite_e.hermegauss(40)
    imports = stats.poisson(np.exp(0.5 + 0.3 * z)).pmf(counts[:, None]) @ weights / weights.sum()
    moves = np.array([np.convolve(stats.binom(n, stay).pmf(counts), imports)[:90] for n in counts])
    masses, total = stats.poisson(12).pmf(counts), 0.0
    for value in y:
        masses = masses @ moves * (1 if np.isnan(value) else stats.poisson(0.8 * counts + 0.01).pmf(value))
        total, masses = total + np.log(masses.sum()), masses / masses.sum()
    return total


CASES_REPORTED = [14, 19, np.nan, 9, 2, 0, 0, 6]


@pytest.mark.parametrize("ess_threshold", [0, 0.5, 1])
@pytest.mark.parametrize("n_particles, length", [(2, 2), (30, 8)])
def test_the_tilted_filter_is_unbiased(n_particles, length, ess_threshold):
    y = CASES_REPORTED[:length]
    model = epidemic(y, filter="tilted", n_particles=n_particles, ess_threshold=ess_threshold)
    estimates = smc.estimate_loglik({"stay": 0.7}, replicates=10_000, model=model, random_seed=1)
    assert_unbiased(estimates, epidemic_loglik(y, 0.7))


def test_a_count_model_that_is_sampled_tilted_is_exact():
    points = grid(60, stay=(0, 1))
    exact = moments(points, np.array([epidemic_loglik(CASES_REPORTED, stay) for stay in points["stay"]]))
    assert_matches(sample(epidemic(CASES_REPORTED, filter="tilted")), exact)


@pytest.mark.parametrize("n_particles", [40, 56, 100, 160, 320])
def test_no_count_makes_the_lattices_rows_move_together(n_particles):
    """At these counts the first row's step is near sqrt(2) - 1, which a later row must then avoid."""
    with pm.Model() as model:
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: 0.5 * x + pm.Normal.dist(0, 1) * pm.Normal.dist(0, 1),
            observation=lambda x: pm.Normal.dist(x, 1),
            observed=np.random.default_rng(0).normal(0, 1.5, 40),
        )
    options = {"filter": "bootstrap", "n_particles": n_particles, "replicates": 200, "random_seed": 1}
    lattice, plain = (
        smc.estimate_loglik({}, noise=noise, model=model, **options) for noise in ("lattice", "independent")
    )
    assert lattice.var() < plain.var()
