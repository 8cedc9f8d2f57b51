"""`simulate`, and scenarios, which change the future and leave the past as it was fitted."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pmc_smc as smc
from tests import oracles
from tests.analysis.references import assert_mean, assert_moments, kalman, trace_of

Y, N_DRAWS = np.arange(1.0, 21), 400


def drifting():
    with pm.Model(coords={"lever": ["schools", "shops"]}) as model:
        drift, open_ = pm.Normal("drift", pm.Normal("typical")), pm.Data("open", [1, 1], dims="lever")
        speed = pm.Deterministic("speed", drift * (open_ @ [0.75, 0.25]))
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x, wind: pm.Normal.dist(x + speed + wind, 0.1),
            observation=lambda x: pm.Normal.dist(x, 3),
            covariates={"wind": pm.Data("gust", np.zeros(20)) * drift},
            observed=pm.Data("data", Y),
            filter="exact",
        )
    trace = trace_of(N_DRAWS, drift=1.0)
    constants = {"open": ("lever", [1, 1]), "gust": ("row", np.zeros(20))}
    trace["constant_data"] = xr.DataTree(xr.Dataset(constants))
    return model, trace


def ahead(model, trace, gust=0.0, **options):
    result = smc.forecast(trace, 2, covariates={"gust": [gust] * 2}, model=model, random_seed=1, **options)
    return result.predictions["y_state"].values[0]


def test_a_scenario_acts_after_the_last_row_on_the_same_noise():
    model, trace = drifting()
    baseline = ahead(model, trace)
    last = oracles.kalman(Y, 1, 0.01, 1, 9, 0, 0, c=np.ones((20, 1))).mean[-1, 0]
    assert_mean(ahead(model, trace, do={"open": 0}), [last, last])
    for do, gust, speed in [
        ({"open": 0}, 0, 0),
        ({"open": 0.5}, 0, 0.5),
        ({"open": pd.Series({"shops": 1, "schools": 0})}, 0, 0.25),
        ({"drift": 3 * model["drift"]}, 1, 6),
        ({"speed": -1.0}, 0, -1),
        ({"gust": 2.0}, 0, 3),
        ({"gust": model["gust"] / 2}, 4, 3),
    ]:
        change = np.broadcast_to((speed - 1) * np.array([1, 2]), baseline.shape)
        np.testing.assert_allclose(ahead(model, trace, gust, do=do) - baseline, change, atol=1e-6)


@pytest.mark.parametrize(
    ("do", "message"),
    [
        ({"typical": 1.0}, "'typical', which no state-space variable reads"),
        ({"dirft": 1.0}, "'dirft'.*Choose from.*'drift'"),
        ({"open": [1, 2, 3]}, r"do\['open'\] has shape \(3,\)"),
        ({"drift": np.nan}, "NaN"),
        ({"drift": pm.Normal.dist()}, "holds a draw"),
    ],
)
def test_a_scenario_that_cannot_act_is_refused(do, message):
    with pytest.raises(ValueError, match=message):
        ahead(*drifting(), do=do)


def test_data_that_changed_since_the_fit_are_refused():
    model, trace = drifting()
    with pytest.raises(ValueError, match="'drift' has changed since the fit"):
        ahead(pm.do(model, {"drift": 0.0}), trace)
    pm.set_data({"open": [0, 0]}, model=model)
    with pytest.raises(ValueError, match=r"'open' has changed since the fit.*do=\{'open'"):
        ahead(model, trace)


def test_rows_observed_since_the_fit_are_no_change():
    model, trace = drifting()
    pm.set_data({"data": np.arange(1.0, 26), "gust": np.zeros(25)}, model=model)
    assert_mean(ahead(model, trace), [26, 27])


DAYS = pd.date_range("2024-03-01", periods=12)
RAIN, GAUGE = pd.Series(np.arange(12.0) % 3, DAYS), pd.Series(np.sin(np.arange(12.0)), DAYS)


def rainy(observed=GAUGE, **options):
    with pm.Model() as model:
        phi, rain = pm.Uniform("phi", 0.2, 0.8), pm.Data("mm", RAIN.to_numpy())
        smc.StateSpace(
            "y",
            initial=pm.Normal.dist(1, 0.5),
            transition=lambda x, rain: pm.Normal.dist(phi * x + rain, 0.7),
            observation=lambda x: pm.Normal.dist(x + phi, 0.9),
            derived=lambda x: {"double": 2 * x},
            covariates={"rain": rain},
            observed=observed,
            **options,
        )
    return model


def carried_on(mean, variance, phis, rains):
    """The state's exact moments at each later row."""
    moments = [(mean, variance)]
    for phi, rain in np.broadcast(phis, rains):
        moments.append((phi * moments[-1][0] + rain, phi**2 * moments[-1][1] + 0.49))
    return np.transpose(moments[1:])


def smoothed():
    exact = kalman(GAUGE.to_numpy() - 0.5, 0.5, 0.49, 1, 0.81, 1, 0.25, c=RAIN.to_numpy()[:, None])
    return exact.smoothed_state[0], exact.smoothed_state_cov[0, 0]


@pytest.mark.parametrize(
    ("options", "row", "phis", "rains"),
    [
        ({"start": "2024-03-05", "do": {"phi": 0.9}}, 4, 0.9, [2, 0, 1, 2]),
        ({"start": DAYS[4], "do": {"mm": [5, 0, 0, 0]}}, 4, 0.5, [5, 0, 0, 0]),
        ({"start": DAYS[9], "covariates": {"mm": [7, 8]}}, 9, 0.5, [1, 2, 7, 8]),
        ({"start": DAYS[9], "do": {"rain": [4, 3, 2, 1]}}, 9, 0.5, [4, 3, 2, 1]),
        (
            {"start": DAYS[9], "do": {"mm": pd.Series(range(20), pd.date_range(DAYS[0], periods=20))}},
            9,
            0.5,
            range(10, 14),
        ),
        (
            {"start": "2024-03-14", "do": {"phi": 0, "mm": 3}, "covariates": {"mm": [1] * 4}},
            11,
            [0.5, 0.5, 0, 0],
            [1, 1, 3, 3],
        ),
    ],
)
def test_a_scenario_from_any_row_is_the_exact_one(options, row, phis, rains):
    result = smc.forecast({"phi": 0.5}, 4, draws=2000, model=rainy(), random_seed=1, **options).predictions
    mean, variance = carried_on(*(moment[row] for moment in smoothed()), phis, list(rains))
    assert result.indexes["y_time"].equals(pd.date_range(DAYS[row], periods=5)[1:])
    assert_moments(result["y_state"][0].values, mean, variance)
    assert_moments((result["y"] - result["y_state"])[0].values, np.broadcast_to(phis, 4), 0.81)


def test_a_delayed_scenario_shares_the_rows_before_it():
    options = {"covariates": {"mm": np.ones(4)}, "draws": 9, "model": rainy(), "random_seed": 1}
    plain = smc.forecast({"phi": 0.5}, 4, **options).predictions["y"][0]
    pulse = smc.forecast({"phi": 0.5}, 4, start="2024-03-13", do={"mm": [9, 2, 1, 1]}, **options)
    np.testing.assert_allclose(pulse.predictions["y"][0] - plain, [[0, 1, 0.5, 0.25]] * 9, atol=1e-6)


def test_paths_at_a_point_and_at_some_of_a_trace():
    result = smc.sample_states({"phi": 0.5}, draws=500, model=rainy(), random_seed=1)
    assert_moments(result.states["y_state"][0].values, *smoothed())
    fewer = smc.sample_states(trace_of(8, phi=np.arange(8) / 10), draws=4, model=rainy())
    assert fewer.posterior["phi"].values.tolist() == [[0.1, 0.3, 0.5, 0.7]]
    assert fewer.states["y_state"].shape == (1, 4, 12)


@pytest.mark.parametrize("observed", [GAUGE, None])
def test_a_simulation_ignores_the_data(observed):
    result = smc.simulate({"phi": 0.5}, do={"mm": 2 * RAIN.to_numpy()}, model=rainy(observed), random_seed=1)
    mean, variance = carried_on(1, 0.25, 0.5, 2 * RAIN)
    assert_moments(result.predictions["y"][0].values, mean + 0.5, variance + 0.81)
    assert_moments(result.predictions["y_double"][0].values, 2 * mean, 4 * variance)


def test_a_simulation_from_the_prior_has_its_parameters():
    model = rainy()
    for source in (None, pm.sample_prior_predictive(500, var_names=["phi"], model=model, random_seed=1)):
        result = smc.simulate(source, model=model, random_seed=1)
        phi, states = result.posterior["phi"][0].values, result.predictions["y_state"][0].values
        assert_moments(phi, 0.5, 0.03)
        assert_moments(states[:, 5] - phi * states[:, 4], 2, 0.49)


@pytest.mark.parametrize("gap", [1.0, np.nan])
def test_lags_follow_the_scenario(gap):
    with pm.Model():
        a = pm.Normal("a")
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(0, 0.6),
            observation=lambda x, y_past: pm.Normal.dist(x + a * y_past[0] + 0.5 * y_past[1], 0.8),
            presample=[2.0, 4.0],
            observed=[gap, 3.0, 6.0, 0.0, 0.0],
        )
        redone = smc.forecast({"a": 0.2}, 2, start=3, do={"a": 1.0}, draws=300, random_seed=1)
        assert_moments(redone.predictions["y"][0].values, [7.5, 10.5], [1, 2])
        assert_mean(smc.simulate({"a": 1.0}, random_seed=1).predictions["y"][0, :, :3].values, [5, 7, 9.5])


def test_counts_share_their_noise_across_scenarios():
    with pm.Model():
        p = pm.Beta("p", 1, 1)
        smc.StateSpace(
            "y",
            initial=0,
            transition=lambda x: pm.Binomial.dist(60, p),
            observation=lambda x: pm.NegativeBinomial.dist(mu=x + 1, alpha=5),
            steps=3,
        )
        low, high = (smc.simulate({"p": 0.45}, do={"p": p}, random_seed=1).predictions for p in (0.45, 0.55))
    assert all((high[name] >= low[name]).all() for name in ("y", "y_state"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": 3}, "start=3 is not the label.*2024-03-01"),
        ({"start": "2024-03-14"}, "before the forecast's last"),
        ({"start": DAYS[3], "times": DAYS[:2]}, "`times` is for rows after the data"),
        ({"start": DAYS[3], "do": {"mm": [1, 2, 3]}}, "has 3"),
        ({"start": DAYS[10]}, "Give its next 1"),
        ({"draws": 0}, "draws"),
    ],
)
def test_rows_that_cannot_be_forecast_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        smc.forecast({"phi": 0.5}, 2, model=rainy(), **options)


def test_a_simulation_that_cannot_run_is_refused_at_once():
    model = rainy()
    with pytest.raises(MemoryError, match="paths of 12 rows"):
        smc.simulate(draws=10**12, model=model)
    with pytest.raises(ValueError, match="NaN in 'phi'"):
        smc.simulate({"phi": np.nan}, model=model)
    with pytest.raises(ValueError, match="changes the data 'mm'"):
        smc.simulate({"phi": 0.5, "mm": 0.0}, model=model)


def test_scenarios_are_plotted_together_over_the_data():
    options = {"draws": 20, "start": DAYS[4], "model": rainy(), "random_seed": 1}
    results = {f"{mm} mm": smc.forecast({"phi": 0.5}, 3, do={"mm": mm}, **options) for mm in (0, 5)}
    drawn = smc.plot_forecast(results, history=2, backend="matplotlib").viz
    for name, result in results.items():
        line = drawn["mean"]["y"].sel(scenario=name).item()
        np.testing.assert_allclose(line.get_ydata(), result.predictions["y"].mean(["chain", "draw"]))
    np.testing.assert_allclose(drawn["observed"]["y"].item().get_ydata(), GAUGE[3:8])
    plt.close("all")


def test_one_long_series_has_its_stationary_law_and_shares_its_noise():
    with pm.Model():
        level = pm.Normal("level")
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(0.5 * x + level, 1),
            observation=lambda x: pm.Normal.dist(x, 0.5),
            substeps=2,
            steps=2000,
        )
        low, high = (smc.simulate({"level": x}, draws=1, random_seed=1).predictions for x in (0, 1))
    states = low["y_state"].values.ravel()
    assert_moments(states[1:] - 0.25 * states[:-1], 0, 1.25)
    assert_moments(low["y"].values.ravel() - states, 0, 0.25)
    np.testing.assert_allclose((high - low)["y"][0, 0, 20:], 2, atol=1e-6)


def test_forecasts_at_a_point_share_a_filter_and_start_from_the_filtered_state():
    y, grid = np.array([[1, 0, 3, 6], [4, 2, 0, np.nan]]), np.linspace(-6, 6, 601)
    moves = stats.norm.pdf(grid[:, None], 0.8 * grid, 0.5)
    with pm.Model():
        functions = {
            "transition": lambda x: pm.Normal.dist(0.8 * x, 0.5),
            "observation": lambda x: pm.Poisson.dist(pm.math.exp(x)),
        }
        smc.StateSpace("y", initial=0.0, **functions, observed=y)
        states = smc.forecast({}, 1, draws=4000, random_seed=1).predictions["y_state"].values[0, :, :, 0]
    for series, drawn in zip(y, states.T, strict=True):
        masses = stats.norm.pdf(grid, 0, 0.5)
        for count in series:
            masses = moves @ (masses * (1 if np.isnan(count) else stats.poisson.pmf(count, np.exp(grid))))
        for power in (1, 2):
            error = np.std(drawn**power) / np.sqrt(len(drawn))
            assert abs(np.mean(drawn**power) - np.average(grid**power, weights=masses)) < 4 * error
