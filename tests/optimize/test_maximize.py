"""`maximize` and `profile`, against SciPy on the oracles' likelihoods and against published maxima."""

import _thread
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytest
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_hess

import pmc_smc as smc
from pmc_smc.optimize.objective import Objective
from tests.building import INTERPRETED

ROWS = 60
QUIET = {"random_seed": 1, "progressbar": False}


@pytest.fixture(autouse=True)
def interpreted_and_strict():
    with pytensor.config.change_flags(mode=INTERPRETED), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


def covariance(phi, sigma, noise=0.5):
    """Of an autoregression from zero, seen through noise."""
    lags = np.subtract.outer(np.arange(ROWS), np.arange(ROWS))
    loading = sigma * np.tril(float(phi) ** np.abs(lags))
    return loading @ loading.T + noise**2 * np.eye(ROWS)


Y, OTHER = np.random.default_rng(1).multivariate_normal(np.zeros(ROWS), covariance(0.6, 1.0), 2)


def loglik(phi, sigma, y=Y):
    spread = covariance(phi, sigma)
    return -(np.linalg.slogdet(2 * np.pi * spread)[1] + y @ np.linalg.solve(spread, y)) / 2


def reference(function, start):
    """The point, the height and the standard errors of a maximum."""
    found = optimize.minimize(lambda x: -function(*x), start, tol=1e-7)
    hessian = approx_hess(found.x, lambda x: -function(*x))
    return found.x, -found.fun, np.sqrt(np.linalg.inv(hessian).diagonal())


def flat(values):
    return np.concatenate(list(values.values()), axis=None)


def assert_matches(result, point, height, errors):
    assert result.converged
    assert result.loglik_error < 0.02
    assert abs(result.loglik - height) < 4 * result.loglik_error + 1e-3
    assert np.all(np.abs(flat(result.point) - point) < 0.1 * errors)
    np.testing.assert_allclose(flat(result.standard_errors), errors, rtol=0.1)


def autoregression(**options):
    with pm.Model() as model:
        phi, sigma = pm.Uniform("phi", -1, 1), pm.HalfNormal("sigma", 0.5)
        pm.Deterministic("variance", sigma**2)
        smc.LGSS("y", phi, sigma, 0.5, observed=Y, **{"filter": "auto"} | options)
    return model


@pytest.mark.parametrize("options", [{}, {"filter": "exact"}, {"filter": "adapted"}], ids=str)
def test_linear_model(options):
    result = smc.maximize(model=autoregression(**options), starts=3, **QUIET)
    assert_matches(result, *reference(loglik, [0.5, 1.0]))
    assert (result.loglik_error > 1e-9) == (options.get("filter") == "adapted")
    assert list(result.starts) == ["loglik", "loglik_error", "phi", "sigma"]
    assert len(result.starts) == 3
    assert "sigma" in repr(result)


def test_without_an_approximation_and_with_a_fixed_count(monkeypatch):
    monkeypatch.setattr(Objective, "has_approximation", False)
    model = autoregression(filter="twisted", n_particles=16)
    result = smc.maximize(model=model, starts=[{"phi": -0.9, "sigma": 3.0}], **QUIET)
    assert_matches(result, *reference(loglik, [0.5, 1.0]))


def test_the_prior_counts_without_a_jacobian_and_stays_out_of_loglik():
    result = smc.maximize(model=autoregression(), prior=True, starts=1, **QUIET)
    point, _, errors = reference(lambda phi, sigma: loglik(phi, sigma) - 2 * sigma**2, [0.5, 1.0])
    assert_matches(result, point, loglik(*flat(result.point)), errors)


def test_a_panel_with_other_data():
    gauge = np.array([1.3, 0.8, 1.1])
    with pm.Model(coords={"site": ["north", "south"]}):
        phi, sigma = pm.Uniform("phi", -1, 1, dims="site"), pm.HalfNormal("sigma")
        smc.LGSS("y", phi, sigma, 0.5, observed=np.stack([Y, OTHER]), filter="auto")
        pm.Normal("gauge", sigma, 0.2, observed=gauge)
        pm.Normal("unrelated", observed=1.0)
        result = smc.maximize(starts=2, **QUIET)

    def total(north, south, sigma):
        others = stats.norm.logpdf(gauge, sigma, 0.2).sum() + stats.norm.logpdf(1.0)
        return loglik(north, sigma) + loglik(south, sigma, OTHER) + others

    assert_matches(result, *reference(total, [0.5, 0.5, 1.0]))
    assert list(result.covariance) == ["phi[north]", "phi[south]", "sigma"]


def test_a_start_for_a_variable_with_dims():
    with pm.Model(coords={"part": ["state"]}):
        sigma = pmd.HalfNormal("sigma", 1, dims="part")
        smc.LGSS("y", 0.6, sigma.values[0], 0.5, observed=Y, filter="auto")
        result = smc.maximize(starts={"sigma": [2.0]}, **QUIET)
    assert_matches(result, *reference(lambda sigma: loglik(0.6, sigma), [1.0]))


def test_a_profile_down_to_a_bound_that_is_another_parameter():
    with pm.Model():
        sigma = pm.HalfNormal("sigma")
        smc.LGSS("y", pm.Uniform("phi", 0, sigma), sigma, 0.5, observed=Y, filter="auto")
        result = smc.profile("phi", [0, 0.95], starts=1, **QUIET)
    expected = [
        -optimize.minimize_scalar(lambda s, phi=phi: -loglik(phi, s), bounds=(phi, 3)).fun
        for phi in (0, 0.95)
    ]
    np.testing.assert_allclose(result["loglik"], expected, atol=0.01)


def test_a_boundary_is_reported():
    jagged = np.resize([1.0, -1.0], ROWS)
    with pm.Model(), pytest.warns(RuntimeWarning, match="boundary of level"):
        smc.LocalLevel("y", pm.HalfNormal("level"), pm.HalfNormal("noise"), 0.0, observed=jagged)
        result = smc.maximize(starts=2, **QUIET)
    assert result.on_boundary == ["level"]
    assert result.point["level"] < 1e-4
    assert np.isnan(result.standard_errors["level"])
    assert result.standard_errors["noise"] == pytest.approx((2 * ROWS) ** -0.5, rel=0.01)


def test_a_curved_ridge_and_an_idle_parameter_are_reported():
    with pm.Model(), pytest.warns(RuntimeWarning, match="do not determine a, b, idle"):
        a, b, _ = pm.Normal("a", 1), pm.Normal("b", 1), pm.Normal("idle")
        smc.LGSS("y", a * b, pm.HalfNormal("sigma"), 0.5, observed=Y, filter="auto")
        result = smc.maximize(starts=2, **QUIET)
    _, height, errors = reference(loglik, [0.5, 1.0])
    assert result.loglik == pytest.approx(height, abs=1e-3)
    np.testing.assert_allclose(flat(result.standard_errors), [np.inf] * 3 + [errors[1]], rtol=0.02)


@pytest.mark.parametrize(("name", "options"), [("sigma", {}), ("variance", {})])
def test_profile_matches_the_exact_one(name, options):
    power, sigmas = 1 + (name == "variance"), np.array([1.6, 0.4, 1.0])
    result = smc.profile(name, sigmas**power, model=autoregression(**options), starts=1, **QUIET)

    def exact(sigma):
        return -optimize.minimize_scalar(lambda phi: -loglik(phi, sigma), bounds=(-1, 1)).fun

    assert np.all(abs(result["loglik"] - list(map(exact, sigmas))) < 4 * result["loglik_error"] + 1e-3)
    (_, best), height, _ = reference(loglik, [0.5, 1.0])
    ends = [optimize.brentq(lambda s: exact(s) - height + 1.920729, best, far) for far in (0.4, 1.6)]
    np.testing.assert_allclose(result["interval"] ** (1 / power), ends, atol=0.001)


def test_an_interval_that_the_values_leave_open_and_its_plot():
    with pytest.warns(RuntimeWarning, match="at its upper end"):
        result = smc.profile("phi", [-0.5, 0.5], model=autoregression(), starts=1, **QUIET)
    assert result["interval"].sel(ci_bound="upper") == 1
    plt.switch_backend("Agg")
    drawn = smc.plot_profile(result).get_viz("line", "loglik")
    np.testing.assert_array_equal(drawn.get_xydata(), np.column_stack([[-0.5, 0.5], result["loglik"]]))
    plt.close("all")


def test_ctrl_c_ends_the_search(monkeypatch, ctrl_c):
    height = Objective.height
    monkeypatch.setattr(Objective, "height", lambda *args: _thread.interrupt_main() or height(*args))
    with pytest.raises(KeyboardInterrupt):
        smc.maximize(model=autoregression())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: smc.maximize(starts=0), "not a count"),
        (lambda: smc.maximize(starts=[]), "holds no points"),
        (lambda: smc.maximize(starts={"rho": 0.5}), "not free variables"),
        (lambda: smc.maximize(starts={"phi": 2.0}), "not inside"),
        (lambda: smc.maximize(starts={"phi": [0.1, 0.2]}), "shape"),
        (lambda: smc.maximize(prior="flat"), "True or False"),
        (lambda: pm.Poisson("lag", 2) is None or smc.maximize(), "are discrete"),
        (lambda: pm.Poisson("n", 2, observed=-1) is None or smc.maximize(starts=1), "No start"),
        (lambda: smc.profile("rho", [0.5]), "not a parameter"),
        (lambda: smc.profile("phi", [0.5, np.nan]), "finite numbers"),
        (lambda: smc.profile("phi", [0.5], ci_prob=95), "not a probability"),
        (lambda: smc.profile("sigma", [-1, 1], starts=1), "cannot be -1"),
        (lambda: pm.Normal("b", shape=2) is None or smc.profile("b", [0.5]), r"such as 'b\[0\]'"),
        (lambda: pm.modelcontext(None).compile_fn(-pm.modelcontext(None).logp()), "pmc_smc.maximize"),
    ],
)
def test_bad_input_is_refused(call, message):
    with autoregression(filter="adapted"), pytest.raises(ValueError, match=message):
        call()
