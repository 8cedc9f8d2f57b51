"""Each kind of model, streamed in, against the same rows given at once or an exact filter."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from tests import building, oracles
from tests.building import model_of, random_walk
from tests.online.grids import Exact, ar1_model, ar1_series, exact_ar1, learner, midpoints, scalar_kalman

Y = ar1_series(30)
RNG = np.random.default_rng(4)
X, PAIRS, TIMES = RNG.normal(size=30), RNG.normal(size=(30, 2)), RNG.uniform(0.2, 2, 30).cumsum()


def test_vector_states_and_observations_after_a_diffuse_start():
    y = np.where(np.arange(60).reshape(30, 2) % 7 == 0, np.nan, PAIRS)
    A, Q, C, R = [[0.8, 0.3], [-0.5, 0.9]], [[1, 0.2], [0.2, 2]], [[1, 0], [0.5, 1]], [[1, 0.3], [0.3, 0.5]]
    system = *map(np.array, (A, Q, C, R)), np.ones(2), 1e7 * np.eye(2)
    frame = pd.DataFrame(y, columns=["a", "b"])
    fitted = learner(model_of(smc.LinearGaussian, *system, observed=frame[:5]))
    fitted.update(y[5]).update(frame.iloc[6][::-1]).update(frame.iloc[7].to_dict())
    fitted.update(frame[8:20][["b", "a"]]).update(y[20:])
    exact = oracles.kalman(y, *system)
    # The oracle's likelihood loses seven digits to the diffuse start, and the batch filter's does not.
    at_once = building.exact(model_of(smc.LinearGaussian, *system, observed=y))
    assert fitted.log_evidence == pytest.approx(at_once, abs=1e-6)
    np.testing.assert_allclose(fitted.filtered_state["filtered_mean"], exact.mean[-1])
    np.testing.assert_allclose(fitted.filtered_state["filtered_sd"] ** 2, exact.variance[-1].diagonal())
    with pytest.raises(ValueError, match=r"lacks \['b'\]"):
        fitted.update({"a": 1.0})


def test_hidden_markov():
    P, rates, y = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([1.0, 6.0]), RNG.poisson(3, 30)
    observation = lambda k: pm.Poisson.dist(pt.constant(rates)[k])  # noqa: E731
    fitted = learner(model_of(smc.HiddenMarkov, P, observation, [1.0, 0.0], observed=y[:3])).update(y[3:])
    exact = oracles.quadrature(
        y, np.arange(2), 0, lambda new, old: P[old, new], lambda y, k, _: stats.poisson.pmf(y, rates[k])
    )
    assert fitted.log_evidence == pytest.approx(exact.loglik)
    assert fitted.filtered_state["filtered_mean"] == pytest.approx(exact.mean[-1])
    assert fitted.idata.states["y_state"].dtype.kind == "i"
    with pytest.raises(ValueError, match="must hold counts"):
        fitted.update(2.5)


@pytest.mark.parametrize("filter", ["auto", "exact"])
def test_named_states_substeps_times_and_covariates(filter):
    def transition(x, dt, push):
        level = pm.Normal.dist(x["level"] + dt * push, pt.sqrt(dt))
        return {"level": level, "clock": x["clock"] + dt}

    model = model_of(
        initial={"level": 0.0, "clock": 0.0},
        transition=transition,
        observation=lambda x: pm.Normal.dist(x["level"], 1.0),
        **{"observed": Y[:4], "times": TIMES[:4], "t0": 0, "covariates": {"push": X[:4]}},
        **{"substeps": 3, "filter": filter},
    )
    fitted = learner(model).update(Y[4], {"push": X[4]}, times=TIMES[4])
    fitted.update(pd.Series(Y[5:], TIMES[5:]), covariates={"push": X[5:]})
    gaps = np.diff(TIMES, prepend=0)[:, None]
    exact = oracles.kalman(Y, 1.0, gaps[..., None], 1.0, 1.0, 0.0, 0.0, c=gaps * X[:, None])
    assert abs(fitted.log_evidence - exact.loglik) < 4 * fitted.log_evidence_error + 1e-8 < 0.4
    future = fitted.forecast(covariates={"push": [50.0]}, times=[TIMES[-1] + 2]).predictions["y_state"]
    expected = [exact.mean[-1, 0] + 100, TIMES[-1] + 2]
    np.testing.assert_allclose(future.mean(("chain", "draw", "y_time")), expected, atol=4 * np.sqrt(3 / 1000))
    for arguments, message in [
        ({"times": 100.0}, "covariate 'push' are missing"),
        ({"covariates": {"push": 1.0}}, "irregular times"),
        ({"covariates": {"push": 1.0}, "times": 3.0}, "do not follow"),
        ({"covariates": {"push": [1.0, 2.0]}, "times": 100.0}, "1 new rows but covariate 'push' has 2"),
        ({"covariates": {"pull": 1.0}, "times": 100.0}, "no covariate 'pull'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted.update(0.0, **arguments)


def regression(covariate):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 1)
        arguments = random_walk(observation=lambda x, eta: pm.Normal.dist(x + eta, 1.0))
        smc.StateSpace("y", **arguments, covariates={"eta": covariate(beta)}, observed=Y[:5])
    return model


def test_covariates_that_are_expressions_of_model_variables(tmp_path):
    model = regression(lambda beta: X[:5] * beta)
    learner(model).update(Y[5], {"eta": X[5:6] * model["beta"]}).save(tmp_path / "learner.nc")
    fitted = smc.SMC2.load(tmp_path / "learner.nc", model).update(Y[6:], {"eta": X[6:] * model["beta"]})
    betas, width = midpoints(-4, 4, 400)
    logliks = scalar_kalman(Y[:, None] - X[:, None] * betas, 1.0, 1.0, 1.0)[0]
    Exact(logliks + stats.norm.logpdf(betas) + np.log(width), {"beta": betas}).check(fitted, [5, 30])

    by_name = learner(regression(lambda beta: pm.Data("x", X[:5]) * beta)).update(Y[5:], {"x": X[5:]})
    assert by_name.log_evidence == fitted.log_evidence
    for wrong in (X[:1], pt.exp(X[:1] * model["beta"])):
        with pytest.raises(ValueError, match="Give the same expression"):
            fitted.update(0.0, {"eta": wrong})
    with pytest.raises(NotImplementedError, match="cannot extend covariate 'eta'"):
        learner(regression(lambda beta: (X[:5] * beta)[::-1]))


def test_a_panel():
    panel = np.stack([ar1_series(30, seed=seed) for seed in range(3)])
    panel[1, 20:] = np.nan
    fitted = learner(ar1_model(panel[:, :8])).update(panel[:, 8]).update(panel[:, 9:20])
    fitted.update(pd.DataFrame(panel[:, 20:].T))
    exact = exact_ar1(panel[0])
    exact.log_joint += sum(scalar_kalman(y, exact.values["phi"], 1.0, 0.5)[0] for y in panel[1:])
    exact.check(fitted, [8, 30])
    assert fitted.forecast().predictions["y"].shape == (4, 128, 3, 1)


def test_a_start_with_no_data_or_missing_data():
    fitted = learner(ar1_model(None, steps=5))
    assert (fitted.n_observations, fitted.log_evidence) == (0, 0)
    assert stats.kstest(fitted.idata.posterior["phi"].values.ravel(), stats.uniform(-1, 2).cdf).pvalue > 1e-4
    assert fitted.update(Y).log_evidence == learner(ar1_model(Y)).log_evidence
    exact_ar1(np.append([np.nan] * 3, Y)).check(learner(ar1_model([np.nan] * 3)).update(Y), [33])


@pytest.mark.parametrize("nested", [False, True])
def test_the_first_cloud_is_drawn_from_the_prior(nested):
    with ar1_model(None, steps=1) as model:
        top = pm.Gamma("top", 3, 1)
        pm.Uniform("pair", [0, 1], 2 + top if nested else 2)
    draws = learner(model).idata.posterior.to_dataset().stack(sample=("chain", "draw"))
    first, second = draws["pair"].values
    upper = 2 + nested * draws["top"].values
    for uniform in (stats.gamma(3).cdf(draws["top"]), first / upper, (second - 1) / (upper - 1)):
        assert stats.kstest(uniform, "uniform").pvalue > 1e-4
    assert abs(np.corrcoef(first / upper, (second - 1) / (upper - 1))[0, 1]) < 4 / np.sqrt(512)


@pytest.mark.parametrize(
    ("addition", "error", "message"),
    [
        (lambda: pm.Bernoulli("switch", 0.5), NotImplementedError, "'switch' is discrete"),
        (lambda: pm.Flat("level"), ValueError, "'level' has an improper one"),
        (lambda: pm.Potential("never", pt.constant(-np.inf)), ValueError, "Every draw of the prior"),
    ],
)
def test_models_that_are_refused(addition, error, message):
    with ar1_model(Y) as model:
        addition()
    with pytest.raises(error, match=message):
        learner(model, draws=64)
