"""Families written after the filters and the search, to see whether those were tuned to the others."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

from benchmarks.product.fooling.filters import autoregression, path, problem
from benchmarks.product.fooling.grid import normal, normal_moves


def detection_limit(rng):
    """A concentration with log-normal error, which is mostly below what the assay can see."""
    states, limit, sd = np.arange(-20, 12, 0.05), 2.0, 0.15
    logs = rng.normal(path(rng, 70, lambda x, z: 0.9 * x + 0.6 * z), sd)
    y = np.maximum(np.exp(logs), limit)
    seen = normal(np.log(y)[:, None], states, sd) / y[:, None]
    densities = np.where(y[:, None] <= limit, stats.norm.cdf(np.log(limit), states, sd), seen)

    def observation(x):
        return pm.Censored.dist(pm.LogNormal.dist(x, sd), lower=limit, upper=None)

    return autoregression(y, states, observation, densities, phi=0.9, start_sd=1, high=1.8)


def rare_events(rng):
    """Long runs of failures, whose density is flat on one side and has a cliff on the other."""
    states, y = np.arange(-70, 15, 0.2), np.zeros(60, int)
    y[rng.integers(5, 50) + np.arange(4)] = 1
    hazards = np.exp(np.minimum(states, 5))
    densities = np.where(y[:, None], -np.expm1(-hazards), np.exp(-hazards))

    def observation(x):
        return pm.Bernoulli.dist(-pt.expm1(-pt.exp(x)))

    return autoregression(y, states, observation, densities, phi=0.98, start_sd=5, low=0.3, high=2.5)


def smouldering_infection(rng):
    """An SIS epidemic that goes unseen for many weeks, when it would nearly always have died out."""
    size = 60
    states = np.arange(size + 1)
    y = np.append(np.zeros(rng.integers(12, 22), int), rng.binomial([3, 6, 12, 18, 22], 0.4) + 1)

    def moves(theta):
        still_ill = stats.binom.pmf(states, states[:, None], 0.4)
        caught = stats.binom.pmf(states, size - states[:, None], -np.expm1(-theta * states[:, None] / size))
        return np.array([np.convolve(*pair)[: size + 1] for pair in zip(still_ill, caught, strict=True)])

    return problem(
        0.3,
        3.0,
        y,
        lambda theta: {
            "initial": 1,
            "transition": lambda x: (
                pm.Binomial.dist(x, 0.4) + pm.Binomial.dist(size - x, -pt.expm1(-theta * x / size))
            ),
            "observation": lambda x: pm.Poisson.dist(0.4 * x + 0.02),
        },
        lambda theta: (
            1.0 * (states == 1),
            moves(theta),
            stats.poisson.pmf(y[:, None], 0.4 * states + 0.02),
        ),
    )


def wrapped_phase(rng):
    """A drifting phase that is seen through its cosine, so neither its direction nor its turns are known."""
    states, sd = np.arange(-32, 32, 0.08), 0.3
    y = rng.normal(np.cos(path(rng, 35, lambda x, z: 0.95 * x + 0.7 * z)), sd)
    densities = normal(y[:, None], np.cos(states), sd)
    return autoregression(
        y, states, lambda x: pm.Normal.dist(pt.cos(x), sd), densities, phi=0.95, start_sd=1, high=1.6
    )


def direction_of_a_drift(rng):
    """Counts that grow with the state's distance from its start, which is a little off centre."""
    states = np.arange(-14, 14, 0.05)

    def rate(x, sigmoid):
        return 0.5 + 20 * sigmoid(0.3 * (x - 0.1) ** 2 - 3)

    y = rng.poisson(rate(path(rng, 50, lambda x, z: 0.85 * x + 0.5 + 0.3 * z), special.expit))
    return problem(
        -1.0,
        1.0,
        y,
        lambda theta: {
            "initial": pm.Normal.dist(0, 0.5),
            "transition": lambda x: pm.Normal.dist(0.85 * x + theta, 0.3),
            "observation": lambda x: pm.Poisson.dist(rate(x, pt.sigmoid)),
        },
        lambda theta: (
            normal_moves(states, np.zeros(1), 0.5)[0],
            normal_moves(states, 0.85 * states + theta, 0.3),
            stats.poisson.pmf(y[:, None], rate(states, special.expit)),
        ),
        knots=121,
    )


FAMILIES = {
    "A detection limit": detection_limit,
    "Rare events": rare_events,
    "A smouldering infection": smouldering_infection,
    "A wrapped phase": wrapped_phase,
    "The direction of a drift": direction_of_a_drift,
}
