"""The methods that take constant time and memory for each row, against exact posteriors on a grid."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import pmc_smc as smc
from pmc_smc.machine.sampler import Sampler
from pmc_smc.online import table
from pmc_smc.online.approximate.approximation import Approximation
from pmc_smc.online.approximate.variational import Variational
from pmc_smc.online.problem import Problem, terms_of
from pmc_smc.symbolic.expr import Source
from tests.online.grids import Exact, ar1_model, ar1_series, learner, midpoints, scalar_kalman

METHODS = ["particle-learning", "variational"]


@pytest.mark.filterwarnings("error:.*lost the posterior")
@pytest.mark.parametrize(("method", "filter"), [("particle-learning", "adapted"), ("variational", "exact")])
def test_the_posterior_is_close_to_the_exact_one(method, filter):
    y = ar1_series(1000)
    (phi, width), (variance, height) = midpoints(0.5, 0.9, 40), midpoints(0.6, 1.4, 40)
    logliks = scalar_kalman(y, phi[:, None], np.sqrt(variance), 0.5)[0]
    log_prior = stats.norm.logpdf(phi[:, None]) + stats.invgamma(2).logpdf(variance) + np.log(width * height)
    exact = Exact(logliks + log_prior, {"phi": phi[:, None], "variance": variance})
    with pm.Model() as model:
        sd = pt.sqrt(pm.InverseGamma("variance", 2, 1))
        smc.LGSS("y", pm.Normal("phi"), sd, 0.5, observed=y, filter=filter)
    fitted = learner(model, method=method, draws=1024)
    draws = fitted.idata.posterior
    assert draws.attrs["approximate"]
    assert "approximate" in repr(fitted)
    assert fitted.history["sweeps"][512:].max() <= (method == "variational")
    assert abs(fitted.log_evidence - exact.log_evidence(1000)) < 4 * fitted.log_evidence_error
    for name, values in exact.values.items():
        mean, sd = exact.moments(values, 1000)
        assert abs(draws[name].mean() - mean) < 0.5 * sd
        assert abs(draws[name].std() / sd - 1) < 1 / 3
        assert len(np.unique(draws[name])) > draws[name].size / 2


@pytest.mark.filterwarnings("error:.*lost the posterior")
@pytest.mark.slow
def test_noisy_filters_do_not_carry_a_long_stream_away(monkeypatch):
    """With filters at the members themselves, the noise would build up to about one sd."""
    monkeypatch.setattr(Variational, "refitted_rows", 0)
    y, (phi, width) = ar1_series(20_000), midpoints(0.66, 0.74, 50)
    exact = Exact(scalar_kalman(y, phi, 1.0, 0.5)[0] + np.log(width / 2), {"phi": phi})
    with pm.Model() as model:
        smc.LGSS("y", pm.Uniform("phi", -1, 1), 1.0, 0.5, observed=y, filter="adapted", noise="independent")
    fitted = learner(model, method="variational", draws=256, max_particles=32)
    draws, (mean, sd) = fitted.idata.posterior["phi"], exact.moments(phi, len(y))
    assert abs(draws.mean() - mean) < 0.5 * sd
    assert abs(draws.std() / sd - 1) < 0.1


@pytest.mark.parametrize("method", METHODS)
def test_a_long_stream_forgets_rows_and_still_resumes(method, monkeypatch, tmp_path):
    monkeypatch.setattr(table, "KEPT_ROWS", 32)
    monkeypatch.setattr(Variational, "refitted_rows", 64)
    monkeypatch.setattr(Approximation, "exact_rows", 64)
    y = pd.Series(ar1_series(600), pd.date_range("2024", periods=600))
    whole = learner(ar1_model(y), method=method, draws=256)
    pieces = learner(ar1_model(y[:10]), method=method, draws=256).update(y[10:300])
    pieces.save(tmp_path / "learner.nc")
    pieces = smc.SMC2.load(tmp_path / "learner.nc", ar1_model(y[:200]), progressbar=False)
    for value in y[300:400]:
        pieces.update(value)
    tree = pieces.update(y[400:]).forecast(2)
    xr.testing.assert_identical(tree, whole.forecast(2))
    assert tree.history.sizes["y_time"] <= 3 * 32
    assert tree.history.indexes["y_time"][[0, -1]].equals(y.index[[0, -1]])
    assert np.array_equal(tree.observed_data["y"], y[tree.observed_data.indexes["y_time"]])
    assert tree.predictions.indexes["y_time"][0] == y.index[-1] + pd.Timedelta(days=1)


@pytest.mark.parametrize("method", METHODS)
def test_a_change_of_regime_is_noticed(method, monkeypatch):
    monkeypatch.setattr(Approximation, "exact_rows", 64)
    y = np.append(ar1_series(130), ar1_series(400, phi=-0.8))
    with pytest.warns(RuntimeWarning, match="may have lost the posterior"):
        learner(ar1_model(y), method=method, draws=256)


def test_two_modes_are_not_taken_for_a_gaussian():
    with pm.Model() as model:
        smc.LGSS("y", pm.Normal("root") ** 2, 1.0, 0.5, observed=ar1_series(1024), filter="exact")
    with pytest.warns(RuntimeWarning, match="far from Gaussian"):
        learner(model, method="variational", draws=256)


def _counts(a, b):
    return {
        "initial": pm.Normal.dist(a, b),
        "transition": lambda x: pm.Normal.dist(a * (1 - x), b),
        "observation": lambda x: pm.Poisson.dist(b * pt.exp(x + a)),
    }


def _volatility(a, b):
    return {
        "initial": 0.0,
        "transition": lambda x: pm.StudentT.dist(4, mu=x, sigma=0.1),
        "observation": lambda x: pm.Normal.dist(a, b * pt.exp(x / 2)),
    }


def _regimes(a, b):
    return {
        "initial": 0,
        "transition": lambda x: pm.Categorical.dist(pt.stack([[a, 1 - a], [1 - b, b]])[x]),
        "observation": lambda x: pm.Normal.dist(pt.stack([a, -b])[x], pt.stack([b, a])[x]),
    }


def _model(functions):
    with pm.Model() as model:
        smc.StateSpace("y", **functions(pm.Beta("a", 2, 2), pm.Beta("b", 2, 2)), observed=[0.0, 2.0])
    return model


@pytest.mark.parametrize("functions", [_counts, _volatility, _regimes])
def test_statistics_give_the_density_of_a_step_up_to_a_constant(functions):
    problem, rng = (
        Problem(terms_of(_model(functions)), needs_statistics=True),
        np.random.default_rng(0),
    )
    model, parameters = problem.spec.description, problem.inputs(rng.normal(size=(8, 2)))[2]
    program = problem.engine(problem.method).program
    data = problem.spec.data_table(np.full((1, 1, 1), 2.0), np.arange(2.0))[0, :, 1]
    leaves = {Source.PARAMETER: parameters[0, 0], Source.DATA: data, Source.WEIGHT: [0.0]}
    leaves[Source.STATE] = np.eye(program.n_states)[0]
    step = program.routines["move"].assignments
    moved = Sampler(step.values())(lambda source, column: leaves[source][column], (1,), rng)
    leaves |= {Source.PARAMETER: parameters[:, 0].T, Source.OTHER: moved[:1, 0]}
    density = model.log_transition + model.at(model.log_observation, moved[:1, 0]).item()
    (direct,) = Sampler([density])(lambda source, column: leaves[source][column], (8,), rng)
    gaps = direct - problem.statistics.loglik(parameters, moved[None, 2:].mT)
    assert np.ptp(direct) > 0.1
    assert np.ptp(gaps) < 1e-9


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("transition", lambda a, b: lambda x: pm.Normal.dist(pt.tanh(a * x), b)),
        ("observation", lambda a, b: lambda x: pm.StudentT.dist(4, mu=x, sigma=a)),
        ("observation", lambda a, b: lambda x: pm.Uniform.dist(x - a, x + a)),
        ("initial", lambda a, b: a),
    ],
)
def test_a_model_without_statistics_is_refused_by_name(part, change):
    model = _model(lambda a, b: _counts(a, b) | {part: change(a, b)})
    with pytest.raises(NotImplementedError, match=f"`{part}` has none for 'a'\\. Use"):
        learner(model, method="particle-learning")


def test_particle_learning_refuses_a_diffuse_start():
    with pytest.raises(NotImplementedError, match="samples every state"):
        learner(ar1_model(ar1_series(5), x0=pm.Flat.dist()), method="particle-learning")
