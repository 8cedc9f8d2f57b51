"""Paths with no seed to replay, on models that have no exact smoother."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from pmc_smc.filters import conditional
from pmc_smc.filters.choice import Choice, Method
from pmc_smc.variables.terms import find_terms
from tests.analysis import references as ref
from tests.analysis import test_special_filters as special
from tests.analysis.references import PHI, assert_moments, trace_of
from tests.building import model_of

GRID = np.linspace(-6, 6, 601)


def linear(name):
    exact = ref.linear_reference()
    return ref.linear_model(name), exact.smoothed_state[0], exact.smoothed_state_cov[0, 0]


def on_grid(model, exact):
    return model, *exact.moments("smoothed")


def smoothed(move, likelihoods, substeps=1, grid=GRID):
    """From the middle of the grid, where `move(new, old)` is the transition's density."""
    moves = move(grid, grid[:, None])
    moves = np.linalg.matrix_power(moves / moves.sum(axis=1, keepdims=True), substeps)
    return ref.forward_backward(grid, moves[len(grid) // 2], moves, likelihoods).moments("smoothed")


def substeps():
    y = np.array([0, 7, 1, 5])
    model = model_of(
        initial=0.0,
        transition=lambda x: pm.Laplace.dist(0.9 * x, 0.3),
        observation=lambda x: pm.Poisson.dist(pt.exp(x)),
        observed=y,
        substeps=3,
    )
    likelihoods = stats.poisson.pmf(y[:, None], np.exp(GRID))
    return model, *smoothed(lambda new, old: stats.laplace.pdf(new, 0.9 * old, 0.3), likelihoods, 3)


def correlated():
    system = {"A": [[0.6, 0.3], [-0.4, 0.8]], "Q": [[0.5, 0.3], [0.3, 0.4]], "C": [[1.0, 0.5]], "R": [[0.3]]}
    system |= {"m0": np.array([1.0, 0.0]), "P0": np.eye(2)}
    exact = ref.kalman(ref.Y[:5], **system)
    model = model_of(smc.LinearGaussian, **system, observed=ref.Y[:5])
    return model, exact.smoothed_state, ref.variances(exact.smoothed_state_cov).T


CASES = {name: lambda name=name: linear(name) for name in ("bootstrap", "adapted", "guided", "auxiliary")}
CASES |= {
    "twisted": lambda: on_grid(ref.count_model(), ref.count_reference()),
    "hedged": lambda: on_grid(ref.count_model(), ref.count_reference()),
    "surviving": lambda: on_grid(*special.tilted()),
    "twisted with two states": correlated,
    "defensive": lambda: on_grid(*special.defensive()),
    "linearised": lambda: on_grid(*special.linearised()),
    "conditioned": lambda: on_grid(*special.conditioned()),
    "tilted": lambda: on_grid(*special.tilted()),
    "bootstrap over sub-steps": substeps,
}


@pytest.mark.parametrize("case", CASES)
def test_sweeps_remove_the_bias_of_three_particles(case, monkeypatch):
    model, mean, variance = CASES[case]()
    (term,), rng = find_terms(model), np.random.default_rng(1)
    inputs, every = term.inputs_at({"phi": PHI}), term.spec.substeps
    paths = conditional.ConditionalPaths(
        term.spec, term.observed, inputs.times, [Choice(Method(case.split()[0]), 3)]
    )

    def check(sweeps):
        monkeypatch.setattr(conditional, "_SWEEPS", sweeps)
        draws = [next(paths.draw(inputs, rng))[every - 1 :: every].T.copy() for _ in range(600)]
        assert_moments(np.array(draws), mean, variance)

    check(40)
    if case.startswith("bootstrap"):
        with pytest.raises(AssertionError):
            check(0)


def paths_of(model, count):
    sampled = smc.sample_states(trace_of(count), model=model, random_seed=1, progressbar=False)
    return sampled.states["y_state"].values[0]


def test_sharp_observations_need_none_of_the_users_filter():
    y, grid = np.array([0.3, -1.6, -1.1, 1.9, 1.2]), np.linspace(-2.5, 2.5, 1001)
    model = model_of(
        initial=0.0,
        transition=lambda x: pm.Laplace.dist(0.8 * x, 0.3),
        observation=lambda x: pm.Normal.dist(x, 0.02),
        observed=y,
        filter="bootstrap",
        n_particles=4,
    )
    likelihoods = stats.norm.pdf(y[:, None], grid, 0.02)
    exact = smoothed(lambda new, old: stats.laplace.pdf(new, 0.8 * old, 0.3), likelihoods, grid=grid)
    assert_moments(paths_of(model, 500), *exact)


def test_a_censored_run():
    y = np.array([0.2, -0.4, 0.9, *[1.5] * 25, 1.1, 0.3])
    model = model_of(
        initial=0.0,
        transition=lambda x: pm.Normal.dist(0.8 * x, 0.5),
        observation=lambda x: pm.Censored.dist(pm.Normal.dist(x, 0.3), upper=1.5),
        observed=y,
    )
    likelihoods = np.where(
        y[:, None] == 1.5, stats.norm.sf(1.5, GRID, 0.3), stats.norm.pdf(y[:, None], GRID, 0.3)
    )
    exact = smoothed(lambda new, old: stats.norm.pdf(new, 0.8 * old, 0.5), likelihoods)
    assert_moments(paths_of(model, 600), *exact)


def test_a_new_covariate_that_the_data_contradict_gives_right_paths():
    y, counts = np.array([4, 3, 9, 15, 17, 16, 9, 5, 4, 11, 16, 15]), np.arange(100)
    with pm.Model() as model:
        smc.StateSpace(
            "y",
            initial=5,
            transition=lambda n, inflow: pm.Poisson.dist(0.5 * n + inflow),
            observation=lambda n: pm.StudentT.dist(12, mu=n, sigma=1.0),
            covariates={"inflow": pm.Data("inflow", 0.5 * y)},
            observed=y,
        )
    trace, _ = ref.weighted_seeds(model, {}, 200)
    pm.set_data({"inflow": np.full(12, 2.0)}, model=model)
    moves = stats.poisson.pmf(counts, 0.5 * counts[:, None] + 2)
    exact = ref.forward_backward(counts, moves[5], moves, stats.t.pdf(y[:, None], 12, counts))
    paths = smc.sample_states(trace, model=model, random_seed=1, progressbar=False).states["y_state"]
    assert_moments(paths.values[0], *exact.moments("smoothed"))


def test_a_long_series_takes_no_more_particles_than_a_short_one_and_is_right():
    def build(y):
        return model_of(
            initial=0.0,
            transition=lambda x: pm.Laplace.dist(0.7 * x, 0.4),
            observation=lambda x: pm.Normal.dist(x, 1.0),
            observed=y,
        )

    def particles(y):
        (term,) = find_terms(build(y))
        points, rng = [term.inputs_at({})], np.random.default_rng(1)
        return conditional.choose_for_paths(term.spec, term.observed, points, rng)[0].n_particles

    y = np.tile(2 * np.sin(np.arange(25.0)), 40)
    assert particles(y) < 4 * particles(y[:50])  # The whole estimate's noise grows twenty-fold.
    likelihoods = stats.norm.pdf(y[:, None], GRID)
    mean, variance = smoothed(lambda new, old: stats.laplace.pdf(new, 0.7 * old, 0.4), likelihoods)
    errors = ((paths_of(build(y), 30) - mean) / np.sqrt(variance)).reshape(-1, 25)
    assert_moments(errors, 0, 1)


def test_each_series_and_draw_has_its_own_parameters():
    with pm.Model() as model:
        phi = pm.Uniform("phi", -1, 1, shape=2)
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x, series, push: pm.Laplace.dist(phi[series] * x + push, 0.4),
            observation=lambda x: pm.Normal.dist(x, 1.0),
            covariates={"push": np.full((2, 10), [[0.2], [-0.3]])},
            observed=(y := np.array([ref.Y, ref.Y[::-1]])),
        )
    # Enough draws for a mean of skewed squares to be normal.
    phis = np.tile([[0.8, -0.5], [-0.7, 0.3]], (1_000, 1))
    paths = (
        smc.sample_states(trace_of(2_000, phi=phis), model=model, random_seed=1).states["y_state"].values[0]
    )
    for draw, series in np.ndindex(2, 2):
        slope, push = phis[draw, series], (0.2, -0.3)[series]
        likelihoods = np.nan_to_num(stats.norm.pdf(y[series, :, None], GRID), nan=1)
        exact = smoothed(
            lambda new, old, a=slope, b=push: stats.laplace.pdf(new, a * old + b, 0.4), likelihoods
        )
        assert_moments(paths[draw::2, series], *exact)


def test_data_that_no_path_explains_are_named():
    model = model_of(
        initial=3,
        transition=lambda n: pm.Binomial.dist(n, 0.6),
        observation=lambda n: pm.Binomial.dist(n, 0.5),
        observed=[1, 7, 0],
    )
    with pytest.raises(ValueError, match="row 1"):
        paths_of(model, 5)
