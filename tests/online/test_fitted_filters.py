"""Fitted filters take over the reruns where the ordinary filter is noisy, if that is safe."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from scipy import stats

import pmc_smc as smc
from tests import oracles
from tests.online.grids import Exact, ar1_series, learner, midpoints, scalar_kalman

SURVIVORS = [172, 161, 128, 117, 106, 81, 74, 68, 51, 49, 38, 37]


def is_fitted(online):
    return online._state.cloud.n_fitted > 0


def exact_by_quadrature(y, name, values, log_prior, grid, start, move, observe):
    """`move(new, old, value)` is the transition's density."""
    runs = [
        oracles.quadrature(y, grid, start, lambda new, old, v=value: move(new, old, v), observe)
        for value in values
    ]
    return Exact(np.transpose([run.increments.cumsum() for run in runs]) + log_prior, {name: values})


def survival_model(y):
    with pm.Model() as model:
        rate = pm.Uniform("rate", 0.05, 0.3)
        smc.StateSpace(
            "y",
            initial=200,
            transition=lambda x, dt: pm.Binomial.dist(x, pt.exp(-rate * dt)),
            observation=lambda x: pm.Normal.dist(x, 2.0),
            substeps=3,
            observed=y,
        )
    return model


def test_binomial_moves_with_substeps():
    y, model = SURVIVORS, survival_model(SURVIVORS)
    rates, width = midpoints(0.05, 0.3, 50)
    survive = lambda new, old, rate: stats.binom.pmf(new, old, np.exp(-rate))  # noqa: E731
    observe = lambda y, x, _: stats.norm.pdf(y, x, 2.0)  # noqa: E731
    online = learner(model, n_particles=4)
    assert is_fitted(online)
    exact = exact_by_quadrature(y, "rate", rates, np.log(width / 0.25), np.arange(201), 200, survive, observe)
    exact.check(online, [4, 8, 12])


def test_heavy_tailed_moves_under_large_counts():
    y = np.random.default_rng(1).poisson(np.exp(6 + 0.4 * ar1_series(20)))
    with pm.Model() as model:
        phi = pm.Uniform("phi", -1, 1)
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.StudentT.dist(4, mu=phi * x, sigma=0.4),
            observation=lambda x: pm.Poisson.dist(pt.exp(6 + x)),
            observed=y,
        )
    (phis, width), grid = midpoints(-1, 1, 40), np.linspace(-3, 3, 401)
    move = lambda new, old, phi: stats.t.pdf(new, 4, phi * old, 0.4)  # noqa: E731
    observe = lambda y, x, _: stats.poisson.pmf(y, np.exp(6 + x))  # noqa: E731
    online = learner(model, n_particles=4)
    assert is_fitted(online)
    exact_by_quadrature(y, "phi", phis, np.log(width / 2), grid, 0.0, move, observe).check(online, [10, 20])


def test_batches_threads_and_checkpoints_do_not_change_a_bit(tmp_path):
    y = [*SURVIVORS, 20, 10, 5]  # The deaths speed up, so the cloud must be renewed after the checkpoint.
    model = survival_model(y[:1])
    pieces = learner(model, n_particles=4).update(y[1:6])
    assert is_fitted(pieces)
    pieces.save(tmp_path / "learner.nc")
    pieces = smc.SMC2.load(tmp_path / "learner.nc", model, cores=1)
    for value in y[6:]:
        pieces.update(value)
    assert pieces.history["sweeps"][6:].any()
    xr.testing.assert_identical(pieces.idata, learner(survival_model(y), n_particles=4, cores=3).idata)


def test_a_panel_of_log_normal_states_with_a_covariate_and_gaps():
    push = np.cos(np.arange(30))
    y = np.stack([ar1_series(30, seed=seed) for seed in range(2)])
    y[0, 10:13] = y[1, 25:] = np.nan
    with pm.Model() as model:
        phi = pm.Uniform("phi", -1, 1)
        smc.StateSpace(
            "y",
            initial=1.0,
            transition=lambda x: pm.LogNormal.dist(phi * pt.log(x), 1.0),
            observation=lambda x, push: pm.Normal.dist(pt.log(x) + push, 0.5),
            covariates={"push": push},
            observed=y + push,
        )
    online, (phis, width) = learner(model, n_particles=4), midpoints(-1, 1, 400)
    assert is_fitted(online)
    logliks = sum(scalar_kalman(series, phis, 1.0, 0.5)[0] for series in y)
    Exact(logliks + np.log(width / 2), {"phi": phis}).check(online, [10, 20, 30])


def test_states_with_two_modes_keep_the_ordinary_filter():
    """The sign of the state is never seen. A twisted filter would quietly follow one of the two."""
    y = (3 + 0.2 * ar1_series(20)) ** 2
    with pm.Model() as model:
        phi = pm.Uniform("phi", 0.9, 1.1)
        smc.StateSpace(
            "y",
            initial=pm.Normal.dist(0.5, 3),
            transition=lambda x: pm.Normal.dist(phi * x, 0.3),
            observation=lambda x: pm.Normal.dist(x**2, 1.0),
            observed=y,
        )
    (phis, width), grid, start = midpoints(0.9, 1.1, 25), np.linspace(-6, 6, 300), stats.norm(0.5, 3).pdf
    move = lambda new, old, phi: stats.norm.pdf(new, phi * old, 0.3)  # noqa: E731
    observe = lambda y, x, _: stats.norm.pdf(y, x**2)  # noqa: E731
    online = learner(model, n_particles=4)
    assert not is_fitted(online)
    exact_by_quadrature(y, "phi", phis, np.log(width / 0.2), grid, start, move, observe).check(
        online, [10, 20]
    )
