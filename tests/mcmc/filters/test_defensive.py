"""The defensive and linearised filters stay exact across shocks, poles, atoms and second modes."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pmc_smc as smc
from pmc_smc.filters.catalogue import FILTERS
from tests.building import estimates, model_of, random_walk
from tests.mcmc.posteriors import assert_matches, grid, moments, sample
from tests.oracles import assert_unbiased, quadrature

LINEARISED = FILTERS["linearised"].code


@pytest.mark.parametrize("noise", ["independent", "lattice", "antithetic"])
@pytest.mark.parametrize("n_particles", [2, 21])
def test_the_defensive_filter_is_unbiased_across_a_shock(noise, n_particles):
    y = [0.4, np.nan, -12.0, -7.5][: 3 if n_particles == 2 else 4]
    with pm.Model() as model:
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.StudentT.dist(3, mu=0.8 * x, sigma=0.7),
            observation=lambda x: pm.Laplace.dist(1 - 2 * x, 0.6),
            observed=y,
        )
    moves, errors = stats.t(3, scale=0.7).pdf, stats.laplace(scale=0.6).pdf
    states = np.linspace(-30, 30, 3_001)
    exact = quadrature(
        y, states, 0.0, lambda new, old: moves(new - 0.8 * old), lambda v, x, _: errors(v - 1 + 2 * x)
    )
    options = {"filter": "defensive", "noise": noise, "n_particles": n_particles}
    estimates = smc.estimate_loglik({}, replicates=20_000, model=model, random_seed=1, **options)
    assert_unbiased(estimates, exact.increments.sum())


def test_the_defensive_filter_refuses_a_move_with_an_atom():
    with pm.Model(), pytest.raises(ValueError, match="continuous state"):
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pt.clip(pm.Normal.dist(x, 1), 0, np.inf),
            observation=lambda x: pm.Normal.dist(x, 1),
            observed=[1.0],
            filter="defensive",
        )


@pytest.mark.parametrize("name", ["defensive", "linearised"])
@pytest.mark.parametrize(
    "transition",
    [lambda x: pm.Normal.dist(x, x), lambda x: pm.Gamma.dist(x + 1e-9, 1)],
    ids=["no spread", "underflow"],
)
def test_a_move_that_collapses_to_a_point_keeps_its_mass(name, transition):
    model = model_of(**random_walk(transition=transition), observed=[0.5])
    assert_unbiased(estimates(model, filter=name), stats.norm.logpdf(0.5), 0.02)


def test_a_shock_whose_density_underflows_is_followed():
    model = model_of(**random_walk(transition=lambda x: pm.Laplace.dist(x, 2)), observed=[5_000.0])
    assert_unbiased(estimates(model, filter="defensive"), -np.log(4) - 2_500 + 1 / 8)


def sharp_counts():
    rng, x, y = np.random.default_rng(2), 0.0, []
    for _ in range(25):
        x = 0.7 * x + 0.4 * rng.standard_t(4)
        y.append(rng.poisson(np.exp(4 + x)))
    y[5], y[12] = np.nan, 0
    return (
        y,
        np.linspace(-9, 5, 1_001),
        0.0,
        (
            lambda x, s: pm.StudentT.dist(4, mu=0.7 * x, sigma=s),
            lambda new, old, s: stats.t.pdf(new, 4, 0.7 * old, s),
        ),
        (lambda x: pm.Poisson.dist(pt.exp(4 + x)), lambda v, x, _: stats.poisson.pmf(v, np.exp(4 + x))),
    )


def positive_state():
    """The observation density has one peak in the state, but is not log-concave."""
    rng, x, y = np.random.default_rng(3), 2.0, []
    for _ in range(25):
        x = rng.gamma(4, (1 + 0.5 * x) / 4)
        y.append(rng.lognormal(np.log(x), 0.08))
    return (
        y,
        np.linspace(0.01, 12, 1_201),
        2.0,
        (
            lambda x, s: pm.Gamma.dist(s**-2, s**-2 / (1 + 0.5 * x)),
            lambda new, old, s: stats.gamma.pdf(new, s**-2, scale=s**2 * (1 + 0.5 * old)),
        ),
        (lambda x: pm.LogNormal.dist(pt.log(x), 0.08), lambda v, x, _: stats.lognorm.pdf(v, 0.08, scale=x)),
    )


def unseen_sign():
    rng, x, y = np.random.default_rng(4), 0.0, []
    for _ in range(25):
        x = rng.laplace(0.7 * x + 0.1, 0.5)
        y.append(rng.normal(x**2, 0.1))
    return (
        y,
        np.linspace(-6, 6, 1_201),
        0.0,
        (
            lambda x, s: pm.Logistic.dist(0.7 * x + 0.1, s),
            lambda new, old, s: stats.logistic.pdf(new, 0.7 * old + 0.1, s),
        ),
        (lambda x: pm.Normal.dist(x**2, 0.1), lambda v, x, _: stats.norm.pdf(v, x**2, 0.1)),
    )


@pytest.mark.parametrize("case", [sharp_counts, positive_state, unseen_sign])
@pytest.mark.slow
def test_auto_is_exact_and_linearises_only_a_single_peak(case):
    y, states, start, (transition, move), (observation, observe) = case()
    with pm.Model() as model:
        spread = pm.Uniform("spread", 0.15, 0.95)
        smc.StateSpace(
            "y",
            initial=start,
            transition=lambda x: transition(x, spread),
            observation=observation,
            observed=y,
        )
    points, idata = grid(25, spread=(0.15, 0.95)), sample(model)
    logliks = [
        quadrature(y, states, start, lambda new, old, s=s: move(new, old, s), observe).loglik
        for s in points["spread"]
    ]
    assert_matches(idata, moments(points, np.array(logliks)))
    assert ((idata.sample_stats.pmh_filter == LINEARISED) == (case is not unseen_sign)).all()
    described_by = smc.filter_states(idata, model=model, random_seed=1, progressbar=False).attrs["filter"]
    assert described_by == ("bootstrap" if case is unseen_sign else "linearised")


def test_the_linearised_filter_takes_a_panel_of_vector_observations_with_gaps():
    y = np.array([[[3, 9], [np.nan, 2], [np.nan, np.nan], [0, 0]], [[10, 10], [5, np.nan], [1, 4], [7, 7]]])
    model = model_of(
        initial=0.0,
        transition=lambda x: pm.Logistic.dist(0.5 * x, 0.7),
        observation=lambda x: pm.Binomial.dist(10, logit_p=x + np.array([0.0, 1.0])),
        observed=y,
    )

    def loglik(series):
        def observe(row, x, _):
            masses = stats.binom.pmf(series[int(row)], 10, special.expit(x[:, None] + [0, 1]))
            return np.nanprod(masses, axis=1)

        move = lambda new, old: stats.logistic.pdf(new, 0.5 * old, 0.7)  # noqa: E731
        return quadrature(np.arange(4.0), np.linspace(-25, 25, 801), 0.0, move, observe).loglik

    assert_unbiased(estimates(model, replicates=2_000, filter="linearised"), sum(map(loglik, y)), 0.02)
