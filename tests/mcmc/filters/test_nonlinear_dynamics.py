"""The twist under nonlinear dynamics, which can give the states several modes."""

import functools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from tests.building import estimates, model_of, ricker_counts, ricker_dynamics
from tests.mcmc.posteriors import assert_matches, grid, moments, sample
from tests.oracles import assert_unbiased, quadrature


def ricker(log_r, sigma, scale, length):
    y = ricker_counts(log_r, sigma, scale, np.log(7), length, seed=4)
    with pm.Model() as model:
        smc.StateSpace("y", **ricker_dynamics(log_r, pm.HalfNormal("sigma"), scale, np.log(7)), observed=y)
    return model, y


def ricker_loglik(y, log_r, sigma, scale):
    def moves(new, old):
        return stats.norm.pdf(new, log_r + old - np.exp(old), sigma)

    def counts(value, x, _):
        return stats.poisson(scale * np.exp(x)).pmf(value)

    return quadrature(y, np.linspace(-45, 5, 2_501), np.log(7), moves, counts).increments.sum()


def test_the_twist_follows_chaotic_dynamics_through_small_counts():
    model, y = ricker(3.8, 0.5, np.e, 100)
    options = {"filter": "twisted", "n_particles": 256, "replicates": 20, "model": model, "random_seed": 1}
    for sigma in (0.35, 0.5):
        runs = smc.estimate_loglik({"sigma": sigma}, **options)
        assert abs(np.median(runs) - ricker_loglik(y, 3.8, sigma, np.e)) < 1  # A wrong mode loses tens.


# Ricker series with little noise, as (log r, scale, counts). At some sigmas their paths have several modes.
RUGGED = {
    "crashes": (
        3.98,
        4.74,
        "45 0 3 90 0 0 1 12 35 4 97 0 0 0 0 43 1 49 0 3 70 0 0 0 73 0 0 8 68 0 0 9 63 0 0 4 95 0 0 0",
    ),
    "two phases": (
        3.05,
        3.84,
        "14 4 27 1 5 22 1 22 0 7 6 35 1 8 30 0 13 28 2 15 8 15 4 22 0 15 10 17 8 25 1 5 22 0 16 12 15 11 "
        "12 4",
    ),
    "few counts": (
        3.22,
        3.27,
        "17 6 14 0 10 18 1 45 0 1 4 25 0 0 16 4 25 1 17 6 29 0 5 14 5 29 0 2 17 0 4 34 0 2 21 1 28 0 4 33",
    ),
}


def rugged(case, **options):
    log_r, scale, counts = RUGGED[case]
    with pm.Model() as model:
        dynamics = ricker_dynamics(log_r, pm.Uniform("sigma", 0.04, 0.44), scale, 1.0)
        smc.StateSpace("y", **dynamics, observed=np.array(counts.split(), int), **options)
    return model


@functools.cache
def rugged_posterior(case):
    log_r, scale, counts = RUGGED[case]
    # Fine at the top, where the map is steep.
    states = np.append(np.arange(-24, 1, 0.025), np.arange(1, 3.6, 0.002))

    def loglik(sigma):
        ahead, total = stats.norm.pdf(states, log_r + 1 - np.e, sigma), 0.0
        moves = stats.norm.pdf(states, (log_r + states - np.exp(states))[:, None], sigma)
        for count in map(int, counts.split()):
            masses = ahead * np.gradient(states) * stats.poisson.pmf(count, scale * np.exp(states))
            total, ahead = total + np.log(masses.sum()), masses @ moves / masses.sum()
        return total

    points = grid(30, sigma=(0.04, 0.44))
    return moments(points, np.array([loglik(sigma) for sigma in points["sigma"]]))


@pytest.mark.parametrize("case", RUGGED)
@pytest.mark.slow
def test_modes_that_the_twist_misses_do_not_distort_the_posterior(case):
    assert_matches(sample(rugged(case), chains=8), rugged_posterior(case))


def test_the_hedged_filter_gives_the_exact_posterior_and_its_paths_can_be_replayed():
    model = rugged("crashes", filter="hedged")
    idata = sample(model)
    assert_matches(idata, rugged_posterior("crashes"))
    paths = smc.sample_states(idata.isel(draw=slice(100)), model=model, random_seed=1, progressbar=False)
    # After 97 counts the state is known to about a tenth.
    assert paths.states["y_state"].values[..., 10].mean() == pytest.approx(np.log(97 / 4.74), abs=0.3)


@pytest.mark.parametrize("seed, angle", [(0, 1.5), (1, 2.0), (2, 2.5), (3, 3.0)])
def test_the_twist_follows_a_state_that_noise_reaches_only_through_another(seed, angle):
    rng, speed, y = np.random.default_rng(seed), 0.0, []
    for _ in range(200):
        angle, speed = angle + 0.1 * speed, rng.normal(0.97 * speed - np.sin(angle), 0.15)
        y.append(rng.normal(angle, 0.5))
    model = model_of(
        initial={"angle": pm.Normal.dist(2.5, 0.5), "speed": pm.Normal.dist(0, 0.5)},
        transition=lambda x: {
            "angle": x["angle"] + 0.1 * x["speed"],
            "speed": pm.Normal.dist(0.97 * x["speed"] - pt.sin(x["angle"]), 0.15),
        },
        observation=lambda x: pm.Normal.dist(x["angle"], 0.5),
        observed=y,
    )
    twisted = estimates(model, replicates=50, n_particles=256, filter="twisted")
    blind = estimates(model, replicates=10, n_particles=50_000, filter="bootstrap")
    assert abs(twisted.mean() - blind.mean()) < 4 * np.sqrt(twisted.var() / 50 + blind.var() / 10) < 1


def test_rounding_makes_no_absurd_point_likely():
    """The probability of counts is at most 1, so by Markov's inequality an estimate is hardly ever e^20."""
    model, _ = ricker(3.8, 0.3, 10, 50)
    options = {"filter": "twisted", "n_particles": 16, "replicates": 100, "model": model, "random_seed": 1}
    for sigma in np.geomspace(10, 1_000, 40):
        assert smc.estimate_loglik({"sigma": sigma}, **options).max() < 20


@pytest.mark.parametrize("noise", ["independent", "lattice"])
@pytest.mark.parametrize("n_particles", [3, 40])
def test_the_hedged_filter_is_unbiased(n_particles, noise):
    model, y = ricker(2.0, 0.5, 3.0, 3 if n_particles == 3 else 12)
    runs = estimates(model, {"sigma": 0.5}, 10_000, n_particles, filter="hedged", noise=noise)
    assert_unbiased(runs, ricker_loglik(y, 2.0, 0.5, 3.0))
