"""Families that are built to fool a particle filter. Each has one parameter, theta, with a uniform prior."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

import pmc_smc as smc
from benchmarks.product.fooling.grid import normal, normal_moves, posterior


def problem(low, high, y, functions, system, knots=41):
    """`functions(theta)` gives the arguments of `StateSpace`, and `system(theta)` those of `grid.loglik`."""
    with pm.Model() as model:
        smc.StateSpace("y", **functions(pm.Uniform("theta", low, high)), observed=y)
    return model, {"theta": posterior(system, low, high, knots)}


def path(rng, length, move, start=0.0):
    states = [start]
    for _ in range(length):
        states.append(move(states[-1], rng.standard_normal()))
    return np.array(states[1:])


def autoregression(y, states, observation, densities, *, phi, start_sd, low=0.2, high=2.5):
    """x_t ~ N(phi x, theta)."""
    return problem(
        low,
        high,
        y,
        lambda theta: {
            "initial": pm.Normal.dist(0, start_sd),
            "transition": lambda x: pm.Normal.dist(phi * x, theta),
            "observation": observation,
        },
        lambda theta: (
            normal_moves(states, np.zeros(1), start_sd)[0],
            normal_moves(states, phi * states, theta),
            densities,
        ),
    )


def _censored(y, states, sd, lower, upper):
    y = y[:, None]
    below, above = stats.norm.cdf(lower, states, sd), stats.norm.sf(upper, states, sd)
    return np.where(y <= lower, below, np.where(y >= upper, above, normal(y, states, sd)))


def _censored_autoregression(rng, lower, upper, phi):
    sd, states = 0.1, np.arange(-16, 16, 0.06)
    y = np.clip(rng.normal(path(rng, 60, lambda x, z: phi * x + 0.8 * z), sd), lower, upper)

    def observation(x):
        return pm.Censored.dist(pm.Normal.dist(x, sd), lower=lower, upper=upper)

    densities = _censored(y, states, sd, lower, upper)
    return autoregression(y, states, observation, densities, phi=phi, start_sd=1, high=1.6)


def censored_below(rng):
    return _censored_autoregression(rng, 0.0, np.inf, 0.93)


def censored_on_both_sides(rng):
    return _censored_autoregression(rng, -0.7, 0.7, 0.9)


def censored_above(rng):
    """The parameter is the sensor's own noise, which sets how sharp the bound is."""
    states = np.arange(-8, 14, 0.04)
    y = np.minimum(rng.normal(path(rng, 70, lambda x, z: 0.9 * x + 0.7 * z), 0.2), 0.0)
    first, moves = normal_moves(states, np.zeros(1), 0.7)[0], normal_moves(states, 0.9 * states, 0.7)
    return problem(
        0.05,
        1.0,
        y,
        lambda theta: {
            "initial": pm.Normal.dist(0, 0.7),
            "transition": lambda x: pm.Normal.dist(0.9 * x, 0.7),
            "observation": lambda x: pm.Censored.dist(pm.Normal.dist(x, theta), lower=None, upper=0.0),
        },
        lambda theta: (first, moves, _censored(y, states, theta, -np.inf, 0.0)),
    )


def run_of_zeros(rng):
    y, states = (
        np.append(rng.poisson(1.5, 4) + (np.arange(4) == 3), np.zeros(45, int)),
        np.arange(-110, 25, 0.3),
    )
    densities = stats.poisson.pmf(y[:, None], np.exp(states))
    return autoregression(
        y, states, lambda x: pm.Poisson.dist(pt.exp(x)), densities, phi=1, start_sd=100, low=0.5, high=4
    )


def vague_start(rng):
    """Zeros come first, so that only the prior bounds the early states."""
    y, states = np.append(np.zeros(25, int), rng.poisson(3, 6) + 1), np.arange(-70, 15, 0.2)
    densities = stats.poisson.pmf(y[:, None], np.exp(states))
    return autoregression(
        y, states, lambda x: pm.Poisson.dist(pt.exp(x)), densities, phi=1, start_sd=1_000, low=0.3, high=3
    )


def all_successes(rng):
    y, states = (
        np.r_[rng.binomial(10, 0.6, 8), np.full(30, 10), rng.binomial(9, 0.7, 2)],
        np.arange(-12, 50, 0.15),
    )
    densities = stats.binom.pmf(y[:, None], 10, special.expit(states))
    return autoregression(y, states, lambda x: pm.Binomial.dist(10, logit_p=x), densities, phi=1, start_sd=3)


def signs_only(rng):
    """The data say little more than which side of zero the state is on."""
    states = np.arange(-12, 12, 0.05)
    y = rng.binomial(1, special.expit(10 * path(rng, 80, lambda x, z: 0.9 * x + 0.5 * z)))
    densities = stats.bernoulli.pmf(y[:, None], special.expit(10 * states))
    return autoregression(
        y,
        states,
        lambda x: pm.Bernoulli.dist(logit_p=10 * x),
        densities,
        phi=0.9,
        start_sd=1,
        low=0.1,
        high=1.2,
    )


def squared_state(rng):
    states = np.arange(-7, 7, 0.03)
    y = rng.normal(path(rng, 40, lambda x, z: 0.8 * x + 0.6 * z) ** 2, 0.5)
    densities = normal(y[:, None], states**2, 0.5)
    return autoregression(y, states, lambda x: pm.Normal.dist(x * x, 0.5), densities, phi=0.8, start_sd=1)


def outliers(rng):
    """Each outlier is either the sensor's fault or a move of the state."""
    states = np.arange(-10, 10, 0.04)
    y = path(rng, 50, lambda x, z: 0.8 * x + 0.5 * z) + 0.2 * np.clip(rng.standard_t(2, 50), -25, 25)
    y[[12, 30, 31]] += [2.5, -3, -3]
    densities = stats.t.pdf(y[:, None], 2, states, 0.2)
    return autoregression(
        y, states, lambda x: pm.StudentT.dist(2, mu=x, sigma=0.2), densities, phi=0.8, start_sd=1
    )


def wild_volatility(rng):
    states = np.arange(-30, 30, 0.15)
    y = rng.normal(0, np.exp(path(rng, 100, lambda x, z: 0.7 * x + 2 * z) / 2))
    densities = normal(y[:, None], 0, np.exp(states / 2))
    return autoregression(
        y, states, lambda x: pm.Normal.dist(0, pt.exp(x / 2)), densities, phi=0.7, start_sd=2, low=0.5, high=4
    )


def _branching(y, start, offspring, masses):
    states = np.arange(260)
    densities = stats.poisson.pmf(y[:, None], 0.3 * states + 0.05)
    return problem(
        0.5,
        2.5,
        y,
        lambda theta: {
            "initial": start,
            "transition": lambda x: offspring(x, theta),
            "observation": lambda x: pm.Poisson.dist(0.3 * x + 0.05),
        },
        lambda theta: (1.0 * (states == start), masses(states, theta), densities),
    )


def _poisson_moves(states, means):
    return np.exp(special.xlogy(states, means[:, None]) - means[:, None] - special.gammaln(states + 1))


def late_take_off(rng):
    y = np.append(np.zeros(rng.integers(14, 30), int), rng.poisson([1, 2, 4, 7, 12, 20, 30]))
    return _branching(
        y, 1, lambda x, r: pm.Poisson.dist(r * x), lambda states, r: _poisson_moves(states, r * states)
    )


def second_wave(rng):
    """Superspreading makes extinction likely in the lull, which the second wave rules out."""
    y = np.r_[rng.poisson([2, 3, 1]), np.zeros(12, int), rng.poisson([1, 3, 6, 10]) + 1]

    def masses(states, r):
        moves = stats.nbinom.pmf(states, 0.5 * np.maximum(states[:, None], 1), 0.5 / (0.5 + r))
        return np.vstack([states == 0, moves[1:]])

    return _branching(
        y, 4, lambda x, r: pm.NegativeBinomial.dist(mu=r * x, alpha=0.5 * pt.maximum(x, 1)), masses
    )


def escape_from_fixation(rng):
    """An allele that is missed in 25 small samples, then common. Zero and fixation both absorb."""
    size = 80
    y, states = np.append(np.zeros(25, int), rng.binomial(6, [0.2, 0.3, 0.5, 0.6, 0.7])), np.arange(size + 1)
    y[-1] = max(y[-1], 3)

    def share(x, theta):
        return x * (1 + theta) / (size + x * theta)

    densities = stats.binom.pmf(y[:, None], 6, 0.002 + 0.996 * states / size)
    return problem(
        -0.4,
        1.0,
        y,
        lambda theta: {
            "initial": 2,
            "transition": lambda x: pm.Binomial.dist(size, pt.clip(share(x, theta), 0, 1)),
            "observation": lambda x: pm.Binomial.dist(6, 0.002 + 0.996 * x / size),
        },
        lambda theta: (
            1.0 * (states == 2),
            stats.binom.pmf(states, size, np.clip(share(states[:, None], theta), 0, 1)),
            densities,
        ),
    )


def _ricker(rng, low, high, parameters):
    """`parameters(theta)` gives the log growth rate and the noise."""
    # The states crowd where the map is steep: x + exp(x) is evenly spaced.
    even, scale = np.arange(-40, 48, 0.16), 2.0
    states = even - special.wrightomega(even)
    log_sizes = path(rng, 40, lambda x, z: 3.5 + x - np.exp(x) + 0.3 * z, start=1.0)
    y = rng.poisson(scale * np.exp(log_sizes))
    densities, start = stats.poisson.pmf(y[:, None], scale * np.exp(states)), np.argmin(abs(states - 1))

    def functions(theta):
        log_r, sd = parameters(theta)
        return {
            "initial": states[start],
            "transition": lambda x: pm.Normal.dist(log_r + x - pt.exp(x), sd),
            "observation": lambda x: pm.Poisson.dist(scale * pt.exp(x)),
        }

    def system(theta):
        log_r, sd = parameters(theta)
        return (
            np.eye(len(states))[start],
            normal_moves(states, log_r + states - np.exp(states), sd),
            densities,
        )

    return problem(low, high, y, functions, system)


def chaotic_growth_rate(rng):
    return _ricker(rng, 2.5, 4.5, lambda theta: (theta, 0.3))


def chaotic_noise(rng):
    return _ricker(rng, 0.2, 1.2, lambda theta: (3.5, theta))


def double_well(rng):
    """The state may cross between the wells at any time in the gaps."""
    states = np.arange(-5, 5, 0.03)

    def mean(x, tanh):
        return 0.4 * x + tanh(2 * x)

    y = rng.normal(path(rng, 70, lambda x, z: mean(x, np.tanh) + 0.6 * z), 0.5)
    y[10:22] = y[35:50] = np.nan
    return problem(
        0.2,
        1.2,
        y,
        lambda theta: {
            "initial": pm.Normal.dist(0, 1),
            "transition": lambda x: pm.Normal.dist(mean(x, pt.tanh), theta),
            "observation": lambda x: pm.Normal.dist(x, 0.5),
        },
        lambda theta: (
            normal_moves(states, np.zeros(1), 1)[0],
            normal_moves(states, mean(states, np.tanh), theta),
            normal(y[:, None], states, 0.5),
        ),
    )


FAMILIES = {
    "Censored below": censored_below,
    "Censored above": censored_above,
    "Censored on both sides": censored_on_both_sides,
    "A run of zero counts": run_of_zeros,
    "Zeros after a vague start": vague_start,
    "A run of all successes": all_successes,
    "Signs only": signs_only,
    "The state's square": squared_state,
    "Outliers": outliers,
    "Wild volatility": wild_volatility,
    "Late take-off": late_take_off,
    "A second wave": second_wave,
    "Escape from fixation": escape_from_fixation,
    "Chaos, growth rate": chaotic_growth_rate,
    "Chaos, noise": chaotic_noise,
    "Double well with gaps": double_well,
}
