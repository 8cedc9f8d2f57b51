import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import pmc_smc as smc
from pmc_smc.filters.beliefs import forward_pass
from tests.analysis import references as ref
from tests.analysis.references import PHI, assert_mean, trace_of

POINT = {"phi": PHI}


def kalman_summary(exact):
    moments = {
        "predicted": (exact.predicted_state[:, :-1], exact.predicted_state_cov[..., :-1]),
        "filtered": (exact.filtered_state, exact.filtered_state_cov),
        "forecast": (exact.forecasts, exact.forecasts_error_cov),
    }
    summary = {"loglik": exact.llf_obs}
    for name, (mean, cov) in moments.items():
        summary[f"{name}_mean"], summary[f"{name}_sd"] = mean.T, np.sqrt(ref.variances(cov))
        levels = np.reshape([0.055, 0.5, 0.945], (3, 1, 1))
        summary[f"{name}_quantile"] = stats.norm.ppf(levels, mean.T, summary[f"{name}_sd"])
    return summary


def assert_runs_match(source, model, expected, count=30, **options):
    """Within the standard error of the mean of independent runs."""
    runs = [smc.filter_states(source, model=model, random_seed=seed, **options) for seed in range(count)]
    for name, exact in expected.items():
        assert_mean(np.array([run[name].values for run in runs]), exact)


def test_exact_filter_matches_statsmodels():
    result = smc.filter_states(POINT, model=ref.linear_model("exact"))
    assert result["filtered_mean"].dims == ("time",)
    assert result["time"].values.tolist() == list(range(1, 11))
    for name, exact in kalman_summary(ref.linear_reference()).items():
        np.testing.assert_allclose(result[name].values.ravel(), exact.ravel(), atol=1e-9)


@pytest.mark.parametrize("filter", ["bootstrap", "adapted", "guided", "auxiliary", "twisted"])
def test_particle_filters_match_statsmodels(filter):
    model = ref.linear_model(filter)
    assert_runs_match(POINT, model, kalman_summary(ref.linear_reference()), noise="independent")


def test_counts_match_quadrature_when_the_run_comes_in_pieces(monkeypatch):
    monkeypatch.setattr(forward_pass, "_VALUES_AT_ONCE", 3 * 4000)
    exact, expected = ref.count_reference(), {}
    for name in ("predicted", "filtered"):
        expected[f"{name}_mean"], variance = exact.moments(name)
        expected[f"{name}_sd"] = np.sqrt(variance)
    expected["forecast_sd"] = np.sqrt(sum(exact.moments("predicted")))
    assert_runs_match(POINT, ref.count_model(), expected)


def test_hidden_markov_probabilities_match_hmmlearn():
    filtered = np.array([ref.markov_smoothed(ref.COUNTS[:t])[-1] for t in range(1, 9)])
    predicted = np.vstack([ref.START, np.column_stack([1 - filtered, filtered])[:-1]]) @ ref.MOVES
    model = ref.markov_model()
    result = smc.filter_states({}, model=model)
    np.testing.assert_allclose(result["filtered_probability"].sel(y_value=1), filtered)
    np.testing.assert_allclose(result["predicted_probability"], predicted)
    expected = {"forecast_mean": predicted @ ref.RATES, "predicted_probability": predicted}
    assert_runs_match({}, model, expected)
    assert_runs_match({}, model, expected, filter="bootstrap", noise="independent")


@pytest.mark.parametrize("filter", ["exact", "bootstrap"])
def test_substeps_irregular_times_and_a_covariate(filter):
    rows, flow = np.array([1, 2, 4, 5, 8]), np.array([0.5, -1.0, 0.2, 1.0, 0.3])
    y = pd.Series([0.3, -0.9, 0.1, 1.2, 2.5], pd.Timestamp("2024-03-01") + pd.to_timedelta(rows, "D"))
    with pm.Model() as model:
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x, dt, flow: pm.Normal.dist(x + flow * dt, 0.6 * dt**0.5),
            observation=lambda x: pm.Normal.dist(x, 0.8),
            covariates={"flow": flow},
            times="index",
            t0="2024-03-01",
            substeps=3,
            observed=y,
        )
    daily = np.full(8, np.nan)
    daily[rows - 1] = y
    drift = np.repeat(flow, np.diff(rows, prepend=0))[:, None]
    summary = kalman_summary(ref.kalman(daily, 1, 0.36, 1, 0.64, 0.0, 0, c=drift))
    expected = {name: np.take(value, rows - 1, axis=value.ndim // 3) for name, value in summary.items()}
    assert_runs_match({}, model, expected, filter=filter, noise="independent")
    assert smc.filter_states({}, model=model).indexes["y_time"].equals(y.index)


def test_mixing_over_the_posterior():
    parts = [kalman_summary(ref.linear_reference(phi)) for phi in (0.9, -0.9)]
    means, sds = (np.array([part[f"predicted_{name}"][:, 0] for part in parts]) for name in ("mean", "sd"))
    trace = trace_of(40, phi=np.tile([0.9, -0.9], 20))
    result = smc.filter_states(trace, model=ref.linear_model("exact"), quantiles=[0.1, 0.7], random_seed=0)
    np.testing.assert_allclose(result["predicted_mean"], means.mean(axis=0), atol=1e-9)
    np.testing.assert_allclose(result["predicted_sd"] ** 2, means.var(axis=0) + (sds**2).mean(axis=0))
    # Each draw adds 100 stratified points, so it misplaces less than 1 / 100 of its mass.
    reached = stats.norm.cdf(result["predicted_quantile"].values[:, None], means, sds).mean(axis=1)
    np.testing.assert_allclose(reached, np.broadcast_to([[0.1], [0.7]], reached.shape), atol=0.01)


def test_ess_and_resampling_times():
    options = {"n_particles": 200, "ess_threshold": 0.5, "noise": "independent", "random_seed": 0}
    result = smc.filter_states(POINT, model=ref.linear_model("bootstrap"), **options)
    assert 0 < result["resampled"].sum() < 9
    np.testing.assert_array_equal(result["resampled"][1:], result["ess"][:-1] < 100)


def test_scores_match_kalman_increments():
    phis = np.linspace(0.2, 0.9, 40)
    increments = np.array([ref.linear_reference(phi).llf_obs for phi in phis])
    log_score, optimism = special.logsumexp(increments, axis=0, b=1 / 40), increments.var(axis=0, ddof=1)
    trace, model = trace_of(40, phi=phis), ref.linear_model("bootstrap")
    exact = smc.predictive_scores(trace, model=model, filter="exact")
    np.testing.assert_allclose(exact["log_score"], log_score, atol=1e-9)
    np.testing.assert_allclose(exact["optimism"], optimism, atol=1e-9)
    assert exact["total"] == pytest.approx((log_score - optimism).sum())
    runs = [smc.predictive_scores(trace, model=model, random_seed=seed) for seed in range(20)]
    assert_mean(np.array([run["log_score"] for run in runs]), log_score)
    assert_mean(np.array([run["optimism"] for run in runs]), optimism)


def test_bad_requests():
    model = ref.linear_model()
    with pytest.raises(ValueError, match="between 0 and 1"):
        smc.filter_states(POINT, model=model, quantiles=[5, 95])
    with pytest.raises(KeyError, match="lacks 'phi'"):
        smc.filter_states({}, model=model)
    with pytest.raises(TypeError, match="trace or a dict"):
        smc.filter_states([0.8], model=model)
