"""`forecast(do=)` changes the future and leaves the past as it was fitted."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pmc_smc as smc
from tests import oracles
from tests.analysis.references import assert_mean, trace_of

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
        ({"typical": 1.0}, "'typical', which the forecast does not read"),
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
