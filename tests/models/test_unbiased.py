"""Every filter's estimate has the exact likelihood as its mean, whatever its settings."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from tests import oracles
from tests.building import estimates, exact, model_of, queue_model, random_walk

FILTERS = ["bootstrap", "adapted", "twisted", "guided", "auxiliary", "defensive", "tilted", "linearised"]
FILTERS += ["conditioned"]
SCHEMES = ["systematic", "stratified", "multinomial", "residual"]
Y = np.array([0.9, -0.6, np.nan, 1.6])
COUNTS = np.array([2, 0, 5, np.nan, 3, 1])
GRID = np.linspace(-7, 7, 400)


def counts_density(y, x, _):
    return stats.poisson.pmf(y, np.exp(x))


def counts(x):
    return pm.Poisson.dist(pt.exp(x))


@cache
def queue_case():
    return queue_model(COUNTS[2:]), oracles.queue(COUNTS[2:]).loglik


@cache
def bent_model():
    """Its mean is not linear, so that no filter is exact."""
    model = model_of(
        initial=pm.Normal.dist(0.3, 0.8),
        transition=lambda x: pm.Normal.dist(0.5 * x + 0.5 * pt.sin(x), 0.7),
        observation=lambda x: pm.Normal.dist(x, 1.0),
        proposal=lambda x, y: pm.Normal.dist(0.5 * x + 0.3 * y, 0.8),
        observed=Y,
    )
    reference = oracles.quadrature(
        Y,
        GRID,
        stats.norm(0.3, 0.8).pdf,
        lambda new, old: stats.norm.pdf(new, 0.5 * old + 0.5 * np.sin(old), 0.7),
        lambda y, x, _: stats.norm.pdf(y, x),
    )
    return model, reference.loglik


def test_the_two_oracles_agree():
    by_grid = oracles.quadrature(
        Y,
        GRID,
        0.5,
        lambda new, old: stats.norm.pdf(new, 0.8 * old, 0.7),
        lambda y, x, _: stats.norm.pdf(y, x),
    )
    for name, values in vars(oracles.lgss(Y, 0.8, 0.7, 1.0, 0.5)).items():
        np.testing.assert_allclose(getattr(by_grid, name), values.ravel(), atol=1e-8)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("noise", ["auto", "independent", "lattice"])
@pytest.mark.parametrize("name", FILTERS)
def test_every_filter_noise_scheme_and_threshold_is_unbiased(name, noise, scheme):
    model, expected = queue_case() if name == "tilted" else bent_model()
    for threshold in (0, 0.5, 1):
        for n_particles, replicates in ((2, 4000), (11, 1000)):
            options = {"filter": name, "noise": noise, "resampling": scheme, "ess_threshold": threshold}
            oracles.assert_unbiased(estimates(model, {}, replicates, n_particles, **options), expected, 0.04)


POSITIVE = np.linspace(0.005, 14, 1400)
# A move, its density, and a grid that holds it.
UNLIKE_A_NORMAL = {
    "Laplace": (
        lambda x: pm.Laplace.dist(0.7 * x, 0.5),
        lambda new, old: stats.laplace.pdf(new, 0.7 * old, 0.5),
        np.linspace(-7, 7, 1401),
    ),
    "spread follows the state": (
        lambda x: pm.Normal.dist(0.7 * x, pt.sqrt(0.2 + 0.1 * x**2)),
        lambda new, old: stats.norm.pdf(new, 0.7 * old, np.sqrt(0.2 + 0.1 * old**2)),
        GRID,
    ),
    "gamma": (
        lambda x: pm.Gamma.dist(3 + 2 * x, 4),
        lambda new, old: stats.gamma.pdf(new, 3 + 2 * old, scale=0.25),
        POSITIVE,
    ),
}


@pytest.mark.parametrize("move", UNLIKE_A_NORMAL)
def test_any_move_is_tilted_without_bias(move):
    transition, density, grid = UNLIKE_A_NORMAL[move]
    model = model_of(initial=1.0, transition=transition, observation=pm.Normal.dist, observed=Y)
    expected = oracles.quadrature(Y, grid, 1.0, density, lambda y, x, _: stats.norm.pdf(y, x)).loglik
    for name in ("tilted", "hedged", "conditioned"):
        oracles.assert_unbiased(estimates(model, {}, 2000, 8, filter=name), expected, 0.02)


def test_steering_clear_of_extinction_is_unbiased():
    y = np.array([0, 0, 0, 1, 0, 3])
    model = model_of(
        initial=1,
        transition=lambda n: pm.Poisson.dist(1.1 * n),
        observation=lambda n: pm.Poisson.dist(0.5 * n + 0.1),
        observed=y,
    )
    expected = oracles.quadrature(
        y,
        np.arange(60),
        1,
        lambda new, old: stats.poisson.pmf(new, 1.1 * old),
        lambda y, n, _: stats.poisson.pmf(y, 0.5 * n + 0.1),
    )
    oracles.assert_unbiased(estimates(model, {}, 4000, 8, filter="surviving"), expected.loglik, 0.03)


@pytest.mark.parametrize(
    "lookahead",
    [lambda x, y: -0.2 * (y - x) ** 2, lambda x, y: pm.Normal.dist(x, 2.0), lambda x: 50 * x],
    ids=["log weight", "distribution", "misleading"],
)
def test_any_lookahead_is_unbiased(lookahead):
    model = model_of(**random_walk(), lookahead=lookahead, observed=Y)
    oracles.assert_unbiased(estimates(model, replicates=2000), oracles.lgss(Y, 1, 1, 1).loglik)


@pytest.mark.parametrize("substeps", [1, 2])
def test_a_proposal_for_named_and_discrete_states_is_unbiased(substeps):
    model = model_of(
        initial={"count": 0, "level": 0.0},
        transition=lambda x: {"count": pm.Poisson.dist(2), "level": x["level"] + pm.Normal.dist()},
        observation=lambda x: pm.Normal.dist(x["level"], 1.0),
        proposal=lambda x, y: {
            "count": pm.Poisson.dist(2.3),
            "level": pm.StudentT.dist(5, mu=(x["level"] + y) / 2),
        },
        substeps=substeps,
        observed=Y,
    )
    oracles.assert_unbiased(estimates(model, filter="guided"), oracles.lgss(Y, 1, substeps**0.5, 1).loglik)


def test_a_proposal_for_a_shifted_count_is_unbiased():
    model = model_of(
        initial=0,
        transition=lambda n: n + pm.Poisson.dist(1.0),
        observation=lambda n: pm.Poisson.dist(n + 0.5),
        proposal=lambda n: n + pm.Poisson.dist(0.8),
        observed=COUNTS,
    )
    expected = oracles.quadrature(
        COUNTS,
        np.arange(40),
        0,
        lambda new, old: stats.poisson.pmf(new - old, 1.0),
        lambda y, n, _: stats.poisson.pmf(y, n + 0.5),
    )
    oracles.assert_unbiased(estimates(model, filter="guided"), expected.loglik)


GAUSSIAN = {
    "Normal(m, s)": lambda m, s: pm.Normal.dist(m, s),
    "Normal(m, tau)": lambda m, s: pm.Normal.dist(m, tau=s**-2),
    "m + Normal(0, s)": lambda m, s: m + pm.Normal.dist(0, s),
    "m + s Normal()": lambda m, s: m + s * pm.Normal.dist(),
    "m - Normal() / k": lambda m, s: m - pm.Normal.dist() / (1 / s),
    "two draws": lambda m, s: pm.Normal.dist(pm.Normal.dist(m, 0.6 * s), 0.8 * s),
}
LOG_NORMAL = {
    "LogNormal(m, s)": lambda x, s: pm.LogNormal.dist(0.8 * pt.log(x), s),
    "exp(Normal(m, s))": lambda x, s: pt.exp(pm.Normal.dist(0.8 * pt.log(x), s)),
    "f exp(Normal(0, s))": lambda x, s: x**0.8 * pt.exp(pm.Normal.dist(0, s)),
    "f LogNormal(0, s)": lambda x, s: pm.LogNormal.dist(0, s) * x**0.8,
    "f / exp(s Normal())": lambda x, s: x**0.8 / pt.exp(s * pm.Normal.dist()),
}


def assert_twisted_is_unbiased_and_quiet(model):
    expected = oracles.quadrature(
        COUNTS, GRID, 0.0, lambda new, old: stats.norm.pdf(new, 0.8 * old, 0.6), counts_density
    )
    twisted, plain = (estimates(model, {"s": 0.6}, filter=name) for name in ("twisted", "bootstrap"))
    oracles.assert_unbiased(twisted, expected.loglik)
    assert twisted.var() < plain.var() / 4


@pytest.mark.parametrize("spelling", GAUSSIAN)
def test_every_spelling_of_a_gaussian_move_is_recognised(spelling):
    def model_with(observation, observed):
        with pm.Model() as model:
            s = pm.HalfNormal("s")
            move = GAUSSIAN[spelling]
            smc.StateSpace(
                "y",
                initial=0,
                transition=lambda x: move(0.8 * x, s),
                observation=observation,
                observed=observed,
            )
        return model

    assert_twisted_is_unbiased_and_quiet(model_with(counts, COUNTS))
    linear, expected = (
        model_with(lambda x: GAUSSIAN["m + s Normal()"](x, 0.5), Y),
        oracles.lgss(Y, 0.8, 0.6, 0.5).loglik,
    )
    assert exact(linear, s=0.6) == pytest.approx(expected)
    oracles.assert_unbiased(estimates(linear, {"s": 0.6}, filter="adapted"), expected)


@pytest.mark.parametrize("spelling", LOG_NORMAL)
def test_every_spelling_of_a_log_normal_move_is_twisted(spelling):
    with pm.Model() as model:
        s, move = pm.HalfNormal("s"), LOG_NORMAL[spelling]
        smc.StateSpace(
            "y", initial=1, transition=lambda x: move(x, s), observation=pm.Poisson.dist, observed=COUNTS
        )
    assert_twisted_is_unbiased_and_quiet(model)


def test_the_adapted_and_twisted_filters_take_a_spread_that_depends_on_the_state():
    model = model_of(
        **random_walk(transition=lambda x: pm.Normal.dist(0.5 * x, pt.sqrt(0.5 + 0.2 * x**2))), observed=Y
    )
    expected = oracles.quadrature(
        Y,
        2 * GRID,
        0.0,
        lambda new, old: stats.norm.pdf(new, 0.5 * old, np.sqrt(0.5 + 0.2 * old**2)),
        lambda y, x, _: stats.norm.pdf(y, x),
    )
    for name in ("adapted", "twisted"):
        oracles.assert_unbiased(estimates(model, filter=name), expected.loglik)


def test_a_sharply_observed_diffusion_of_two_states_is_twisted_across_its_substeps():
    def move(x, dt):
        level, volatility = x
        return [
            pm.Normal.dist(level, (0.4 + 0.3 * pt.tanh(volatility + level)) * dt**0.5),
            pm.Normal.dist(volatility * (1 - 0.3 * dt), 0.3 * dt**0.5),
        ]

    y = np.array([0.3, -0.2, np.nan, 0.7])
    model = model_of(
        initial=[0.0, 0.0],
        transition=move,
        observation=lambda x: pm.Normal.dist(x[0], 0.15),
        substeps=2,
        observed=y,
    )
    rng, count = np.random.default_rng(0), 2_000_000
    level, volatility, weights = np.zeros(count), np.zeros(count), np.ones(count)
    for step in range(2 * len(y)):
        level = rng.normal(level, (0.4 + 0.3 * np.tanh(volatility + level)) * 0.5**0.5)
        volatility = rng.normal(0.85 * volatility, 0.3 * 0.5**0.5)
        if step % 2 and not np.isnan(seen := y[step // 2]):
            weights *= stats.norm.pdf(seen, level, 0.15)
    twisted, adapted = (estimates(model, {}, 4000, 8, filter=name) for name in ("twisted", "adapted"))
    ratios, error = np.exp(twisted) / weights.mean(), weights.std() / weights.mean() / count**0.5
    assert abs(ratios.mean() - 1) < 4 * np.hypot(error, ratios.std() / len(ratios) ** 0.5) < 0.04
    assert twisted.var() < adapted.var() / 2


# Level, slope and a season of three, whose lagged term has no noise of its own.
A = np.array([[1.0, 1, 0, 0], [0, 1, 0, 0], [0, 0, -1, -1], [0, 0, 1, 0]])
SCALES, C = np.array([0.2, 0.05, 0.15, 0.0]), np.array([1.0, 0, 1, 0])
START, START_SCALE = np.array([0.5, 0.0, 0.3, -0.3]), 0.2
SEASONAL = {
    "MvNormal": lambda x: pm.MvNormal.dist(A @ x, np.diag(SCALES**2)),
    "Normal": lambda x: pm.Normal.dist(A @ x, SCALES),
    "loading": lambda x: A @ x + np.diag(SCALES)[:, :3] @ pm.Normal.dist(shape=3),
    "list": lambda x: [*(pm.Normal.dist(A[i] @ x, SCALES[i]) for i in range(3)), x[2]],
}


@cache
def seasonal_counts_loglik():
    """By plain Monte Carlo over whole paths, with a relative error below 0.004."""
    rng, count = np.random.default_rng(0), 400_000
    x, weights = rng.normal(START, START_SCALE, (count, 4)), np.ones(count)
    for y in COUNTS:
        x = rng.normal(x @ A.T, SCALES)
        weights *= 1 if np.isnan(y) else counts_density(y, x @ C, None)
    assert weights.std() / weights.mean() / count**0.5 < 0.004
    return np.log(weights.mean())


@pytest.mark.parametrize("spelling", SEASONAL)
def test_trend_plus_season_with_singular_noise(spelling):
    functions = {"initial": pm.Normal.dist(START, START_SCALE), "transition": SEASONAL[spelling]}
    linear = model_of(**functions, observation=lambda x: pm.Normal.dist(C @ x, 0.7), observed=Y)
    expected = oracles.kalman(Y, A, np.diag(SCALES**2), C, 0.49, START, START_SCALE**2 * np.eye(4)).loglik
    assert exact(linear) == pytest.approx(expected)
    oracles.assert_unbiased(estimates(linear, filter="adapted"), expected)
    np.testing.assert_allclose(estimates(linear, replicates=3, filter="twisted"), expected)

    counted = model_of(**functions, observation=lambda x: counts(C @ x), observed=COUNTS)
    ratios = np.exp(estimates(counted, filter="twisted") - seasonal_counts_loglik())
    assert abs(ratios.mean() - 1) < 4 * np.hypot(0.004, ratios.std() / len(ratios) ** 0.5) < 0.05
