"""Linear models with a diffuse start, or with too many states to compile."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import linalg, stats

import pmc_smc as smc
from tests.analysis import references as ref
from tests.building import INTERPRETED, data_logp, draw, exact, model_of, random_walk

NILE = sm.datasets.nile.load_pandas().data["volume"].to_numpy()
NILE_SCALES = np.sqrt([1469.1, 15099])


def states_of(model, count, **point):
    sampled = smc.sample_states(ref.trace_of(count, **point), model=model, random_seed=1, progressbar=False)
    return sampled.states["y_state"].values[0]


def test_the_nile_has_durbin_and_koopmans_likelihood():
    gaps = np.where(np.isin(np.arange(100) // 20, [1, 3]), np.nan, NILE)
    for y, expected in ((NILE, -632.545625), (gaps, -380.587063)):
        level = model_of(smc.LocalLevel, *NILE_SCALES, pm.Flat.dist(), observed=y)
        matrices = model_of(smc.LinearGaussian, 1, 1469.1, 1, 15099, 0, np.inf, observed=y)
        unit_root = model_of(smc.LGSS, 1.0, *NILE_SCALES, pm.Flat.dist(), observed=y)
        assert_allclose(
            [exact(level), data_logp(level), exact(matrices), exact(unit_root)], expected, atol=1e-6
        )


def test_the_first_row_may_observe_the_diffuse_start_itself():
    model = model_of(
        smc.LinearGaussian, 0.5, 2.0, 1, 0, 0, np.inf, observed=[3.0, 1.0, 2.0], times=[0, 1, 2], t0=0
    )
    assert exact(model) == pytest.approx(stats.norm.logpdf([1.0, 2.0], [1.5, 0.5], 2**0.5).sum())


def test_each_series_of_a_panel_uses_up_its_own_first_value():
    y, scales = np.array([NILE[:6], [np.nan, np.nan, *NILE[6:10]]]), np.array([30.0, 50.0])
    panel = model_of(smc.LocalLevel, scales, 100.0, pm.Flat.dist(), observed=y)
    expected = 0
    for row, scale in zip(y, scales, strict=True):
        differences = np.diff(np.eye(np.isfinite(row).sum()), axis=0)
        cov = scale**2 * np.eye(len(differences)) + 100.0**2 * differences @ differences.T
        expected += stats.multivariate_normal(cov=cov).logpdf(np.diff(row[np.isfinite(row)]))
    assert exact(panel) == pytest.approx(expected)


def by_regression(y, A, Q, C, R, P0, flat):
    """log p(the rest | the first values that determine x_0[flat]), from the joint Gaussian of everything."""
    n, steps = len(A), len(y)
    powers = [np.linalg.matrix_power(A, k) for k in range(steps + 1)]
    blocks = [[C @ powers[t - s] * (s <= t) for s in range(steps + 1)] for t in range(1, steps + 1)]
    seen = np.isfinite(y.ravel())
    design, values = np.block(blocks)[seen], y.ravel()[seen]
    cov = (
        design @ linalg.block_diag(P0, *[Q] * steps) @ design.T
        + np.kron(np.eye(steps), R)[np.ix_(seen, seen)]
    )
    G = design[:, :n][:, flat]
    used = np.diff([0, *(np.linalg.matrix_rank(G[: k + 1]) for k in range(len(G)))]) > 0
    contrasts = np.eye(len(G))[~used] - G[~used] @ np.linalg.pinv(G[used]) @ np.eye(len(G))[used]
    return stats.multivariate_normal(cov=contrasts @ cov @ contrasts.T).logpdf(contrasts @ values)


def test_a_partly_diffuse_start_and_its_gradient_in_every_matrix():
    y = np.random.default_rng(0).normal(size=(9, 2))
    y[0, 0] = y[1] = y[4, 1] = np.nan

    def system(v, array, infinity):
        A = array([[v[0], 0.0, 1.0], [0.0, v[1], 0.0], [0.0, 0.0, v[2]]])
        Q = array([[v[3], 0.1, 0.0], [0.1, 0.5, 0.0], [0.0, 0.0, 0.0]])
        C, R = array([[1.0, 1.0, 0.0], [v[4], 0.5, 0.0]]), array([[v[5], 0.2], [0.2, 0.6]])
        return A, Q, C, R, array([[infinity, 0.0, 0.0], [0.0, v[6], 0.0], [0.0, 0.0, infinity]])

    def expected(v):
        return by_regression(y, *system(v, np.array, 0.0), flat=[0, 2])

    with pm.Model() as model:
        *matrices, P0 = system(pm.Normal("v", shape=7), pt.stacklists, np.inf)
        smc.LinearGaussian("y", *matrices, 0.0, P0, observed=y)
    v = np.array([0.9, 0.5, 1.1, 0.3, -0.7, 0.4, 0.8])
    value, gradient = model.compile_fn(
        [model.datalogp, pt.grad(model.datalogp, model.value_vars[0])], mode=INTERPRETED
    )({"v": v})
    assert_allclose([value, exact(model, v=v)], expected(v))
    assert_allclose(
        gradient, [(expected(v + h) - expected(v - h)) / 2e-5 for h in 1e-5 * np.eye(7)], rtol=1e-6
    )


def structural(period, steps, variances, **options):
    """A level and a dummy season, and statsmodels' own."""
    rng = np.random.default_rng(0)
    y = 50 + rng.normal(size=steps).cumsum() + np.resize(rng.normal(size=period), steps)
    y[[2, steps - 4]] = np.nan
    peer = sm.tsa.UnobservedComponents(y, "llevel", seasonal=period, loglikelihood_burn=0, **options)
    peer.update(variances)
    return (
        y,
        peer,
        (peer["transition"], np.diag([*variances[1:], *[0] * (period - 2)]), peer["design"], variances[0]),
    )


@pytest.mark.parametrize("variances", [[1.0, 0.3, 0.1], [0.0, 0.3, 0.0]])
def test_diffuse_states_and_forecasts_match_statsmodels(variances):
    y, peer, system = structural(4, 16, variances, use_exact_diffuse=True)
    model, fit = model_of(smc.LinearGaussian, *system, 0, np.inf, observed=y), peer.smooth(variances)
    filtered, known = smc.filter_states({}, model=model), fit.nobs_diffuse
    is_used = fit.filter_results.forecasts_error_diffuse_cov[0, 0] > 1e-9
    assert_allclose(filtered["loglik"], np.where(is_used, 0, fit.llf_obs), atol=1e-9)
    assert_allclose(filtered["filtered_mean"][known - 1 :], fit.filtered_state.T[known - 1 :], atol=1e-9)
    assert_allclose(
        filtered["predicted_sd"][known:] ** 2, ref.variances(fit.predicted_state_cov)[known:-1], atol=1e-9
    )
    assert_allclose(filtered["forecast_sd"][known:] ** 2, fit.forecasts_error_cov[0, 0, known:])
    assert filtered["filtered_mean"][0].isnull().all() and filtered["forecast_mean"][4].notnull()
    assert_allclose(smc.most_likely_states({}, model=model)["y_state"], fit.smoothed_state.T, atol=1e-9)
    ref.assert_moments(states_of(model, 500), fit.smoothed_state.T, ref.variances(fit.smoothed_state_cov))
    future = smc.forecast(ref.trace_of(500), 3, model=model, random_seed=1).predictions["y"].values[0]
    ref.assert_moments(future, fit.get_forecast(3).predicted_mean, fit.get_forecast(3).var_pred_mean)


def test_harmonics_that_the_first_rows_hardly_tell_apart():
    angles, rng = 2 * np.pi * np.arange(1, 4) / 365, np.random.default_rng(0)
    A = linalg.block_diag(1, *[[[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]] for a in angles])
    C, y = np.array([[1.0, 1, 0, 1, 0, 1, 0]]), 1e6 + rng.normal(size=400)
    with pm.Model() as model:
        smc.LinearGaussian("y", A, np.zeros((7, 7)), C, pm.HalfNormal("r"), 0, np.inf, observed=y)
    design = np.vstack([C @ np.linalg.matrix_power(A, t) for t in range(400)])
    squares = np.linalg.lstsq(design, y - 1e6)[1].item()
    assert exact(model, r=2.0) - exact(model, r=1.0) == pytest.approx(
        squares / 4 - 393 / 2 * np.log(2), abs=1e-4
    )


def test_online_learning_has_the_same_evidence_and_states(tmp_path):
    y = np.random.default_rng(0).normal(size=(9, 2))
    y[0, 0] = y[1] = y[4, 1] = np.nan
    A, C = [[0.9, 0, 1], [0, 0.5, 0], [0, 0, 1.1]], [[1, 1, 0], [-0.7, 0.5, 0]]
    system = A, np.diag([0.3, 0.5, 0]), C, [[0.4, 0.2], [0.2, 0.6]], 0, np.diag([np.inf, 0.8, np.inf])
    first = model_of(smc.LinearGaussian, *system, observed=y[:2])
    learner = smc.SMC2(first, random_seed=1)
    assert learner.filtered_state["filtered_mean"].isnull().values.tolist() == [True, False, True]
    with pytest.raises(ValueError, match="do not determine the diffuse start"):
        learner.forecast()
    learner.save(tmp_path / "learner.nc")
    learner = smc.SMC2.load(tmp_path / "learner.nc", first)
    learner.update(y[2:])
    expected = smc.filter_states({}, model=model_of(smc.LinearGaussian, *system, observed=y))
    assert learner.log_evidence == pytest.approx(expected["loglik"].sum())
    for name in ("filtered_mean", "filtered_sd"):
        assert_allclose(learner.filtered_state[name], expected[name][-1])


@pytest.mark.parametrize("variances", [[1.0, 0.3, 0.1], [0.0, 0.3, 0.0]])
def test_online_learning_uses_up_the_same_rows_of_a_season(variances):
    y, _, system = structural(4, 16, variances)
    model = model_of(smc.LinearGaussian, *system, 0, np.inf, observed=y)
    assert smc.SMC2(model, random_seed=1).log_evidence == pytest.approx(exact(model))


def test_what_a_diffuse_start_cannot_do_is_refused():
    walk = random_walk(initial=pm.Flat.dist(), observed=NILE[:5])
    for change, message in (
        ({"filter": "bootstrap"}, "cannot take a diffuse start"),
        ({"observation": lambda x: pm.Poisson.dist(pt.exp(x))}, "Only a linear Gaussian model"),
        ({"initial": pm.Normal.dist(pm.Flat.dist())}, "whole start of one state"),
    ):
        with pytest.raises(ValueError, match=message):
            model_of(**walk | change)
    with pytest.raises(ValueError, match="no distribution to draw from"):
        draw(model_of(**walk)["y"])
    twins = model_of(smc.LinearGaussian, np.eye(2), np.eye(2), [[1, 1]], 1, 0, np.inf, observed=NILE[:5])
    assert exact(twins) == pytest.approx(
        exact(model_of(smc.LocalLevel, 2**0.5, 1, pm.Flat.dist(), observed=NILE[:5]))
    )
    with pytest.raises(ValueError, match="do not determine every state"):
        states_of(twins, 2)


def test_five_hundred_states():
    y, peer, (A, Q, C, _) = structural(500, 12, [1.0, 0.3, 0.1])
    peer.ssm.initialize_known(np.zeros(500), A @ A.T + Q)
    with pm.Model() as model:
        v = pm.Normal("v", shape=3)
        smc.LinearGaussian("y", A, pt.diag(pt.zeros(500)[:2].set(v[1:])), C, v[0], 0, np.eye(500), observed=y)
    assert exact(model, v=[1.0, 0.3, 0.1]) == pytest.approx(peer.loglike([1.0, 0.3, 0.1]))
    with pytest.raises(ValueError, match="of this size"):
        smc.estimate_loglik({"v": np.ones(3)}, model=model, filter="bootstrap")


@pytest.mark.parametrize("growth", [1.0, 3.0])
def test_a_model_held_as_matrices_equals_one_that_is_compiled(growth, monkeypatch):
    y, _, (A, _, C, _) = structural(4, 40, [1.0, 0.3, 0.1])
    A[0, 0], d, v = growth, np.linspace(0, 3, 42), np.array([1.0, 0.3, 0.1])

    def build(P0):
        with pm.Model() as model:
            v = pm.Normal("v", shape=3)
            Q = pt.diag(pt.zeros(4)[:2].set(v[1:]))
            smc.LinearGaussian("y", A, Q, C, v[0], 1.0, P0, c=0.2, d=d[:40], observed=[y, y[::-1]])
        return model

    def results(model):
        trace, options = ref.trace_of(2, v=v), {"model": model, "random_seed": 1}
        gradient = model.compile_fn(pt.grad(model.datalogp, model.value_vars[0]), mode=INTERPRETED)({"v": v})
        filtered = smc.filter_states({"v": v}, model=model)
        return gradient, filtered["forecast_sd"], smc.sample_states(trace, **options).states["y_state"]

    starts = np.eye(4), np.diag([np.inf, np.inf, 1, 1])
    expected = [results(build(P0)) for P0 in starts]
    monkeypatch.setattr("pmc_smc.variables.named.linear._MOST_WRITTEN_OUT", 2)
    monkeypatch.setattr("pmc_smc.exact.kalman_states._MOST_RECORDED", 0)
    for P0, wanted in zip(starts, expected, strict=True):
        for found, value in zip(results(build(P0)), wanted, strict=True):
            assert_allclose(found, value, rtol=1e-6, atol=1e-6)


def test_a_model_held_as_matrices_is_simulated_and_forecast(monkeypatch):
    monkeypatch.setattr("pmc_smc.variables.named.linear._MOST_WRITTEN_OUT", 1)
    system = {"A": [[0.6, 0.3], [-0.4, 0.8]], "Q": [[0.5, 0.3], [0.3, 0.4]], "C": [[1.0, 0.5]], "R": [[0.3]]}
    system, c = system | {"m0": np.array([1.0, 0.0]), "P0": np.eye(2)}, np.arange(24.0).reshape(12, 2) % 5
    prior = ref.kalman(np.full(3, np.nan), **system, c=c[:3])
    drawn = draw(smc.LinearGaussian.dist(**system, c=c[:3]), 500)
    ref.assert_moments(drawn, prior.forecasts[0], prior.forecasts_error_cov[0, 0])
    model, fit = (
        model_of(smc.LinearGaussian, **system, c=c[:10], observed=ref.Y),
        ref.kalman(ref.Y, **system, c=c, ahead=2),
    )
    future = smc.forecast(
        ref.trace_of(500), 2, covariates={"c": c[10:]}, model=model, random_seed=1
    ).predictions
    ref.assert_moments(future["y"].values[0], fit.forecasts[0, 10:], fit.forecasts_error_cov[0, 0, 10:])
