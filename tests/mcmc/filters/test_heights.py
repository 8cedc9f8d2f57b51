"""Models on which a filter can look quiet while it misses most of the likelihood."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from benchmarks.product.fooling import filters as families
from benchmarks.product.fooling.fits import errors
from pmc_smc.filters.catalogue import FILTERS
from tests import oracles
from tests.building import estimates, model_of
from tests.mcmc.posteriors import sample


@dataclass
class Case:
    model: pm.Model
    exact: Any  # From `oracles.quadrature`.


def censored_run(sd=0.1):
    y = np.r_[np.tile([1.0, 4.0], 10), 1.0, np.zeros(10), 1.0, np.zeros(3)]
    model = model_of(
        initial=1.0,
        transition=lambda x: pm.Normal.dist(x, 1),
        observation=lambda x: pm.Censored.dist(pm.Normal.dist(x, sd), lower=0, upper=None),
        observed=y,
    )

    def density(y_t, x, _):
        return stats.norm.pdf(y_t, x, sd) if y_t else stats.norm.cdf(0, x, sd)

    return Case(model, oracles.quadrature(y, np.arange(-13, 5, sd / 2), 1.0, stats.norm.pdf, density))


def zeros_after_a_vague_start():
    y = [0, 1, 1] + [0] * 47
    model = model_of(
        initial=pm.Normal.dist(0, 1_000),
        transition=lambda x: pm.Normal.dist(x, 1.8),
        observation=lambda x: pm.Poisson.dist(pt.exp(x)),
        observed=y,
    )
    exact = oracles.quadrature(
        y,
        np.arange(-90, 20, 0.2),
        stats.norm(0, 1_000).pdf,
        lambda new, old: stats.norm.pdf(new, old, 1.8),
        lambda y_t, x, _: stats.poisson.pmf(y_t, np.exp(x)),
    )
    return Case(model, exact)


def late_take_off():
    y = [0] * 20 + [1, 2, 4, 7, 12, 22, 35]
    model = model_of(
        initial=1,
        transition=lambda x: pm.Poisson.dist(1.5 * x),
        observation=lambda x: pm.Poisson.dist(0.3 * x + 0.05),
        observed=y,
    )
    exact = oracles.quadrature(
        y,
        np.arange(300),
        1,
        lambda new, old: stats.poisson.pmf(new, 1.5 * old),
        lambda y_t, x, _: stats.poisson.pmf(y_t, 0.3 * x + 0.05),
    )
    return Case(model, exact)


@pytest.fixture(scope="module", params=[censored_run, zeros_after_a_vague_start, late_take_off])
def case(request):
    return request.param()


def test_the_default_estimate_reaches_the_likelihood(case):
    runs = smc.estimate_loglik({}, replicates=400, model=case.model, random_seed=1)
    oracles.assert_unbiased(runs, case.exact.loglik, most_error=0.05)


def test_the_last_filtered_state_is_right(case):
    runs = [
        smc.filter_states({}, model=case.model, random_seed=seed, progressbar=False)["filtered_mean"][-1]
        for seed in range(6)
    ]
    # The exact filtered sd over the root of 100 is a loose bound on the error of one run.
    assert abs(np.mean(runs) - case.exact.mean[-1]) < 4 * np.sqrt(case.exact.variance[-1] / 100 / 6)


@pytest.mark.parametrize("build", [censored_run, lambda: censored_run(0.02), zeros_after_a_vague_start])
def test_the_twisted_filter_is_quiet_and_right_where_the_density_is_flat(build):
    flat = build()
    runs = estimates(flat.model, filter="twisted", n_particles=64, replicates=1_000)
    oracles.assert_unbiased(runs, flat.exact.loglik, most_error=0.01)


def test_the_twisted_filter_widens_along_a_sum_of_states():
    """Two walks whose sum is censored are one walk."""
    single = censored_run()
    model = model_of(
        initial=[0.4, 0.6],
        transition=lambda x: pm.Normal.dist(x, np.array([0.6, 0.8])),
        observation=lambda x: pm.Censored.dist(pm.Normal.dist(x.sum(), 0.1), lower=0, upper=None),
        observed=single.model.rvs_to_values[single.model["y"]].data,
    )
    oracles.assert_unbiased(estimates(model, filter="twisted"), single.exact.loglik, most_error=0.02)


def test_the_surviving_filter_keeps_a_continuous_state_from_being_absorbed():
    y = [0] * 25 + [3, 5, 6]
    model = model_of(
        initial=0.5,
        transition=lambda x: pt.switch(x > 0, pt.maximum(x + pm.Normal.dist(), 0), 0),
        observation=lambda x: pm.Poisson.dist(x + 0.01),
        observed=y,
    )
    grid = np.arange(0.01, 14, 0.02)  # Absorbed paths hold e^-60 of the likelihood, and are left out.
    exact = oracles.quadrature(
        y, grid, 0.5, stats.norm.pdf, lambda y_t, x, _: stats.poisson.pmf(y_t, x + 0.01)
    )
    oracles.assert_unbiased(smc.estimate_loglik({}, replicates=400, model=model, random_seed=1), exact.loglik)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (families.censored_below, "twisted"),
        (families.run_of_zeros, "twisted"),
        (families.late_take_off, "surviving"),
        (families.chaotic_noise, "hedged"),
    ],
)
def test_the_posterior_is_exact_in_its_mean_and_tails(family, expected):
    model, reference = family(np.random.default_rng(1))
    idata = sample(model)
    assert np.abs(errors(idata.posterior["theta"].values, *reference["theta"])).max() < 4
    assert np.all(idata.sample_stats["pmh_filter"] == FILTERS[expected].code)


@pytest.mark.parametrize("name", ["bootstrap", "tilted"])
@pytest.mark.slow
def test_a_named_filter_is_not_trusted_for_its_quietness(name):
    with pytest.raises(ValueError, match=f"the {name} filter misses about 38. of the log-likelihood"):
        smc.estimate_loglik({}, filter=name, model=late_take_off().model, random_seed=1)


def rare_import():
    with pm.Model() as model:
        growth = pm.Uniform("growth", 1, 2)
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: growth * x + 20 * pm.Bernoulli.dist(1e-9),
            observation=lambda x: pm.Poisson.dist(x + 0.1),
            observed=[0, 0, 0, 0, 22, 35],
        )
    return model


@pytest.mark.parametrize(
    "call",
    [
        sample,
        lambda model: smc.estimate_loglik({"growth": 1.5}, model=model, random_seed=1),
        lambda model: smc.filter_states({"growth": 1.5}, model=model, random_seed=1, progressbar=False),
    ],
)
def test_rows_that_only_a_very_rare_move_reaches_are_named(call):
    with pytest.raises(ValueError, match=r"No filter reaches the data at row 4 \(t = 5\), row 5"):
        call(rare_import())


def test_a_row_far_beyond_every_particle_is_named():
    model = model_of(
        initial=np.full(2, 5.0),
        transition=lambda x: pm.Uniform.dist(0.9 * x, 1.1 * x) + pm.Exponential.dist(1, shape=2),
        observation=lambda x: pm.Normal.dist(x.sum(), 1),
        observed=[12.0, 13, 16, 170, 172],
    )
    with pytest.raises(ValueError, match=r"No filter reaches the data at .*row 3 \(t = 4\)"):
        smc.filter_states({}, model=model, random_seed=1, progressbar=False)
