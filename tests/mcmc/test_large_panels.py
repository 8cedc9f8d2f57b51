"""Panels of many series, against quadrature on the Kalman likelihood."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pmc_smc as smc
from pmc_smc.mcmc.panel.partition import find_partition
from tests.mcmc.posteriors import assert_matches, autoregression, grid, lgss_loglik, moments, sample

COUNT, ROWS, PHI, NOISE = 48, 6, 0.5, 0.7


def levels_data(levels):
    shocks, errors = np.random.default_rng(4).standard_normal((2, len(levels), ROWS))
    return levels[:, None] + autoregression(PHI, 0.6 * shocks) + NOISE * errors


def panel(y, level, sigma=0.6, **options):
    smc.StateSpace(
        "y",
        initial=0.0,
        transition=lambda x: pm.Normal.dist(PHI * x, sigma),
        observation=lambda x, series: pm.Normal.dist(level[series] + x, NOISE),
        observed=y,
        **options,
    )


def test_a_pooled_panel_bears_noise_that_would_freeze_a_joint_move():
    y = levels_data(np.zeros(500))
    with pm.Model() as model:
        smc.LGSS("y", pm.Uniform("phi", -1, 1), 0.6, NOISE, filter="adapted", n_particles=8, observed=y)
    points = grid(400, phi=(0.2, 0.8))
    exact = moments(points, lgss_loglik(y.T[..., None], points["phi"], 0.6, NOISE).sum(axis=0))
    idata = sample(model, draws=400, chains=1)
    assert float(idata.sample_stats.pmh_loglik.std()) > 2.5
    assert_matches(idata, exact, least_ess=100)


@pytest.mark.parametrize("centred", [True, False])
def test_random_effects(centred):
    y = levels_data(np.random.default_rng(1).normal(1, 0.5, COUNT))
    with pm.Model() as model:
        spread, sigma = pm.HalfNormal("spread"), pm.Uniform("sigma", 0.1, 1.2)
        if centred:
            level = pm.Normal("level", 1, spread, shape=COUNT)
        else:
            level = pm.Deterministic("level", 1 + spread * pm.Normal("z", shape=COUNT))
        panel(y, level, sigma, filter="adapted")
    # Each series is jointly normal with its level, so both integrate out in closed form.
    points, lags = grid(80, spread=(0, 1.4), sigma=(0.1, 1.2)), np.subtract.outer(*[np.arange(ROWS)] * 2)
    between, within = (points[name][..., None, None] ** 2 for name in ("spread", "sigma"))
    responses = np.tril(PHI ** np.abs(lags))
    covariance = between + within * (responses @ responses.T) + NOISE**2 * np.eye(ROWS)
    solved = np.linalg.solve(covariance, (y - 1).T)
    log_density = -0.5 * ((solved * (y - 1).T).sum(axis=(2, 3)) + COUNT * np.linalg.slogdet(covariance)[1])
    log_density -= points["spread"] ** 2 / 2
    weights = special.softmax(log_density)
    levels = 1 + np.tensordot(weights, between[..., 0] * solved.sum(axis=2))
    idata = sample(model, draws=600, chains=1)
    assert_matches(idata, moments(points, log_density) | {"level": (levels, None)}, least_ess=100)
    # A sweep runs each filter a few times, however many series there are.
    assert (idata.sample_stats.pmh_filter_runs <= COUNT * idata.sample_stats.pmh_iterations).all()

    # The paths come from the stored seeds, and their mean is the observations' less the level and the error.
    states = smc.sample_states(
        idata.isel(draw=slice(None, None, 4)), model=model, random_seed=1, progressbar=False
    )
    means = np.tensordot(weights, within * (responses @ responses.T) @ solved).T
    paths = states["states"]["y_state"].to_numpy()[0]
    errors = (paths.mean(axis=0) - means) / paths.std(axis=0) * np.sqrt(len(paths))
    assert np.sqrt(np.mean(errors**2)) < 1.4


def test_each_series_has_two_modes_of_unequal_mass():
    y = levels_data(np.full(COUNT, 4.0))
    with pm.Model() as model:
        panel(y, pm.Normal("root", 1, 2, shape=COUNT) ** 2, filter="adapted")
    roots = np.linspace(-4, 4, 1601)
    logliks = lgss_loglik(y.T[..., None] - roots**2, PHI, 0.6, NOISE)
    weights = special.softmax(logliks + stats.norm(1, 2).logpdf(roots), axis=1)
    idata = sample(model, draws=500, chains=1)
    assert_matches(idata, {"root": (weights @ roots, None)}, least_ess=100)
    assert (idata.sample_stats.pmh_iterations < COUNT).all()  # The series did not move one by one.


def test_a_shared_parameter_with_two_modes():
    y = levels_data(np.full(COUNT, 1.0))
    with pm.Model() as model:
        panel(y, pt.full(COUNT, pm.Normal("root", 0.5, 1) ** 2))
    roots = np.linspace(-1.5, 1.5, 3001)
    logliks = lgss_loglik(y.T[..., None] - roots**2, PHI, 0.6, NOISE).sum(axis=0)
    exact = moments({"root": roots}, logliks + stats.norm(0.5, 1).logpdf(roots))
    assert_matches(sample(model, draws=500, chains=1), exact, least_ess=100)


def test_what_belongs_to_a_group():
    y, sites = levels_data(np.zeros(COUNT)), np.random.default_rng(0).permutation(COUNT) % 12
    with pm.Model() as model:
        effect, tied = pm.Normal("effect", shape=(2, 12)), pm.Normal("tied", shape=12)
        pm.Potential("smooth", -(pt.diff(tied) ** 2))
        pm.Potential("summed", 1 - 0.5 * (effect**2).sum())
        panel(y, (pt.maximum(effect[0] - 1, 0) + effect[1] + tied)[sites], filter="adapted")
        target = smc.PMH().target
    partition = find_partition(target, target.flatten(model.initial_point()))
    np.testing.assert_array_equal(partition.own, target.places["effect"].T)
    np.testing.assert_array_equal(partition.shared, target.places["tied"])
    np.testing.assert_array_equal(partition.units, sites)


def test_a_resumed_run_equals_an_unbroken_one():
    with pm.Model() as model:
        level = pm.Normal("level", 1, pm.HalfNormal("spread"), shape=COUNT)
        panel(levels_data(np.linspace(0, 2, COUNT)), level, filter="adapted")
    resumed = smc.resume(sample(model, draws=10, chains=1), 10, model=model, progressbar=False)
    np.testing.assert_array_equal(
        resumed.posterior["level"], sample(model, draws=20, chains=1).posterior["level"]
    )
