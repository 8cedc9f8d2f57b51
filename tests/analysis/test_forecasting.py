import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pmc_smc as smc
from tests.analysis import references as ref
from tests.analysis.references import PHI, assert_mean, assert_moments, trace_of, weighted_seeds


def predictions_of(trace, model, steps, **options):
    return (
        smc.forecast(trace, steps, model=model, random_seed=1, **options)
        .predictions.to_dataset()
        .isel(chain=0)
    )


def assert_matches_kalman(predictions, exact, weights=None):
    future = slice(-predictions["y"].shape[1], None)
    state = exact.smoothed_state[0, future], exact.smoothed_state_cov[0, 0, future]
    assert_moments(predictions["y_state"].values, *state, weights)
    observation = exact.forecasts[0, future], exact.forecasts_error_cov[0, 0, future]
    assert_moments(predictions["y"].values, *observation, weights)


@pytest.mark.parametrize("filter", ["exact", "bootstrap", "adapted", "guided", "auxiliary", "twisted"])
def test_forecast_matches_statsmodels(filter):
    model = ref.linear_model(filter, ref.Y[:7])
    trace, weights = (
        (trace_of(1000, phi=PHI), None) if filter == "exact" else weighted_seeds(model, {"phi": PHI})
    )
    predictions = predictions_of(trace, model, 5)
    assert predictions["time"].values.tolist() == [8, 9, 10, 11, 12]
    assert_matches_kalman(predictions, ref.linear_reference(y=ref.Y[:7], ahead=5), weights)


def test_counts_match_quadrature():
    model = ref.count_model()
    trace, weights = weighted_seeds(model, {"phi": PHI})
    predictions, (mean, variance) = (
        predictions_of(trace, model, 3),
        ref.count_reference(3).moments("smoothed"),
    )
    assert predictions["y"].dtype == np.int64
    assert_moments(predictions["y"].values, mean[-3:], (mean + variance)[-3:], weights)


def test_hidden_markov_forecast_matches_hmmlearn():
    last = ref.markov_smoothed(ref.COUNTS)[-1]
    chances = np.array([[1 - last, last] @ np.linalg.matrix_power(ref.MOVES, step) for step in (1, 2, 3)])
    predictions = predictions_of(trace_of(1500), ref.markov_model(), 3)
    assert_mean(predictions["y_state"].values, chances[:, 1])
    assert_mean(predictions["y"].values, chances @ ref.RATES)


@pytest.fixture(scope="module")
def regression():
    design = np.random.default_rng(0).normal(size=(13, 2))
    with pm.Model() as model:
        beta = pm.Normal("beta", shape=2)
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x, push, t: pm.Normal.dist(PHI * x + push + 0.1 * t, 0.3),
            observation=lambda x: pm.Normal.dist(x, 0.5),
            covariates={"push": pm.Data("X", design[:10]) @ beta},
            observed=ref.Y,
            filter="exact",
        )
    return model, design


def test_future_covariates_are_used_with_each_draws_coefficients(regression):
    model, design = regression
    betas = np.tile([[2.0, -1.0], [-3.0, 0.5]], (400, 1))
    trace = trace_of(800, beta=betas)
    from_data = predictions_of(trace, model, 3, covariates={"X": design[10:]})
    for draw in (0, 1):
        drift = (design @ betas[draw] + 0.1 * np.arange(1, 14))[:, None]
        exact = ref.kalman(ref.Y, PHI, 0.09, 1, 0.25, 0.0, 0, c=drift, ahead=3)
        assert_matches_kalman(from_data.isel(draw=slice(draw, None, 2)), exact)
    as_expression = predictions_of(trace, model, 3, covariates={"push": design[10:] @ model["beta"]})
    np.testing.assert_allclose(as_expression["y"], from_data["y"])
    as_values = predictions_of(trace, model, 3, covariates=pd.DataFrame({"push": design[10:] @ betas[0]}))
    np.testing.assert_allclose(as_values["y"][::2], from_data["y"][::2])
    assert model["X"].get_value().shape == (10, 2)


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        (None, r"rows of covariate 'push'.*\['X'\]"),
        ({"X": np.zeros((2, 2))}, r"shape \(3, 2\)"),
        ({"push": np.zeros(13)}, r"shape \(3,\)"),
        ({"push": [0, np.nan, 0]}, "missing at row 1"),
        ({"pull": np.zeros(3)}, "no covariate 'pull'"),
    ],
)
def test_wrong_future_covariates_are_refused(regression, covariates, message):
    with pytest.raises(ValueError, match=message):
        smc.forecast(trace_of(4, beta=[1.0, 1.0]), 3, covariates=covariates, model=regression[0])


def clock_model(observed, **options):
    """The state is the time that has passed, weighted by any covariate."""
    with pm.Model() as model:
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x, dt, **given: pm.Normal.dist(x + dt * given.get("rate", 1), 1e-9),
            observation=lambda x: pm.Normal.dist(x, 1.0),
            observed=observed,
            substeps=2,
            filter="exact",
            **options,
        )
    return model


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.bdate_range("2024-01-03", periods=3), pd.to_datetime(["2024-01-08", "2024-01-09"])),
        (pd.period_range("2023-10", periods=3, freq="M"), pd.to_datetime(["2024-01-01", "2024-02-01"])),
        (pd.Index([1990, 1995, 2000]), [2005, 2010]),
    ],
)
def test_labels_continue_the_index(index, expected):
    predictions = predictions_of(trace_of(2), clock_model(pd.Series([1.0, 2, 3], index)), 2)
    assert list(predictions.indexes["y_time"]) == list(expected)
    np.testing.assert_allclose(predictions["y_state"][0], [4, 5])


def test_irregular_times_continue_or_are_given():
    dates = pd.to_datetime(["2024-01-02", "2024-01-04", "2024-01-06", "2024-01-11"])
    model = clock_model(pd.Series([1.0, 3, 5, 10], dates), times="index", t0="2024-01-01")
    np.testing.assert_allclose(predictions_of(trace_of(2), model, 2)["y_state"][0], [12, 14])
    given = predictions_of(trace_of(2), model, 2, times=["2024-01-12", "2024-01-31"])
    np.testing.assert_allclose(given["y_state"].sel(y_time="2024-01-31"), 30)
    with pytest.raises(ValueError, match="times"):
        predictions_of(trace_of(2), model, 1, times=["2024-01-05"])
    numbered = clock_model([1.0, 2, 4], times=[1, 2, 4])
    np.testing.assert_allclose(
        predictions_of(trace_of(2), numbered, 2, times=[4.5, 9])["y_state"][0], [4.5, 9]
    )


def test_a_panel_takes_future_rows_for_each_series():
    observed, rates = (pd.DataFrame({"a": np.ones(4) * a, "b": np.ones(4) * b}) for a, b in ((0, 0), (1, 2)))
    future = pd.DataFrame({"a": [10, 20], "b": [100, 200]})
    model = clock_model(observed, covariates={"rate": rates})
    states = predictions_of(trace_of(2), model, 2, covariates={"rate": future})["y_state"]
    np.testing.assert_allclose(states.sel(y_series=["a", "b"])[0], [[14, 34], [108, 308]])
