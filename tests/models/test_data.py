"""Data as people hold it gives one likelihood and keeps its labels."""

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pmc_smc as smc
from tests import oracles
from tests.analysis.references import trace_of
from tests.building import INTERPRETED, data_logp, estimates, exact, model_of, random_walk

WHOLE = np.array([3, 1, 4, 1, 5, 9, 2])
Y = np.where(np.arange(7) == 2, np.nan, WHOLE)
DAYS = pd.date_range("2020-01-01", periods=7)
FORMS = {
    "list with None": [3, 1, None, 1, 5, 9, 2],
    "tuple": tuple(Y),
    "float32": Y.astype("float32"),
    "column": Y[:, None],
    "strided": np.repeat(Y, 2)[::2],
    "read-only": np.broadcast_to(Y, 7),
    "masked integers": np.ma.array(WHOLE, mask=np.isnan(Y)),
    "nullable Series": pd.Series(Y, DAYS).astype("Int64"),
    "one-column frame": pd.DataFrame({"cases": Y}, DAYS).astype("Float64"),
    "periods": pd.Series(Y, pd.period_range("2020-01", periods=7, freq="M")),
    "time zone": pd.Series(Y, DAYS.tz_localize("Europe/Paris")),
    "xarray": xr.DataArray(Y, {"when": DAYS}),
    "polars series": pl.Series([3, 1, None, 1, 5, 9, 2]),
    "polars frame": pl.DataFrame({"date": list(DAYS.date), "cases": Y}),
    "tensor": pt.constant(Y),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_container_gives_one_answer(form):
    model, plain = (model_of(smc.LGSS, 0.5, 2, 1, observed=y) for y in (FORMS[form], Y))
    assert data_logp(smc.exact_model(model)) == pytest.approx(oracles.lgss(Y, 0.5, 2, 1).loglik)
    np.testing.assert_array_equal(estimates(model, replicates=2), estimates(plain, replicates=2))


@pytest.mark.parametrize("dims", [None, "day"])
@pytest.mark.parametrize(
    "form", ["nullable Series", "one-column frame", "time zone", "xarray", "polars frame"]
)
def test_dates_reach_the_draws(form, dims):
    with pm.Model():
        smc.LGSS("y", pm.Uniform("phi"), 2, 1, observed=FORMS[form], dims=dims)
        idata = pm.sample_prior_predictive(2, compile_kwargs={"mode": INTERPRETED})
    for series in (idata.prior_predictive["y"], idata.observed_data["y"]):
        assert (series[series.dims[-1]].values == DAYS).all()


def test_changing_the_array_afterwards_does_not_change_the_model():
    y, push = Y.copy(), np.zeros(7)
    model = model_of(
        **random_walk(transition=lambda x, u: pm.Normal.dist(x + u)), covariates={"u": push}, observed=y
    )
    y[:], push[:] = 0, 1
    assert exact(model) == pytest.approx(oracles.lgss(Y, 1, 1, 1).loglik)


def test_dates_with_a_hole_can_be_fitted_by_time_or_by_row():
    holed = pd.Series(Y, DAYS).dropna()
    walk = random_walk(transition=lambda x, dt: pm.Normal.dist(x, pt.sqrt(dt)))
    assert exact(model_of(**walk, observed=holed, times="index")) == pytest.approx(
        oracles.lgss(Y, 1, 1, 1).loglik
    )
    assert exact(model_of(**walk, observed=holed, times="rows")) == pytest.approx(
        oracles.lgss(holed, 1, 1, 1).loglik
    )


@pytest.mark.parametrize("scale", [1e-8, 1e8])
@pytest.mark.parametrize("name", ["exact", "bootstrap", "adapted", "twisted", "auxiliary"])
def test_scaling_the_series_only_shifts_the_log_likelihood(name, scale):
    def run(scale):
        model = model_of(
            smc.LocalLevel, 2 * scale, 3 * scale, pm.Normal.dist(0, 5 * scale), observed=scale * Y
        )
        return estimates(model, replicates=3, filter=name) + 6 * np.log(scale)

    np.testing.assert_allclose(run(scale), run(1.0), atol=1e-6)


def test_a_structured_array_is_a_table():
    table = np.rec.fromarrays([Y], names="cases")
    assert exact(model_of(smc.LGSS, 0.5, 2, 1, observed=table)) == pytest.approx(
        oracles.lgss(Y, 0.5, 2, 1).loglik
    )


def test_the_coords_of_a_time_dim_are_checked_like_an_index():
    holed, walk = (
        pd.Series(Y, DAYS).dropna(),
        random_walk(transition=lambda x, dt: pm.Normal.dist(x, dt**0.5)),
    )
    with pm.Model(coords={"obs": holed.index}) as model:
        data = pm.Data("data", holed.to_numpy(), dims="obs")
        with pytest.raises(ValueError, match=r"jumps from row 1 \(2020-01-02\)"):
            smc.StateSpace("y", **walk, observed=data, dims="obs")
        with pytest.raises(
            ValueError, match=r"row 2 \(2020-01-03\) where dim 'obs' has row 2 \(2020-01-04\)"
        ):
            smc.StateSpace("y", **walk, observed=pd.Series(WHOLE, DAYS)[:6], dims="obs")
        smc.StateSpace("y", **walk, observed=data, dims="obs", times="index")
    assert exact(model) == pytest.approx(oracles.lgss(Y, 1, 1, 1).loglik)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observed": pd.Series(Y), "covariates": {"u": pd.Series(WHOLE)[::-1]}}, r"'u' has row 0 \(6\)"),
        (
            {"observed": Y, "times": DAYS, "covariates": {"u": pd.Series(WHOLE, DAYS.shift(1))}},
            "'u' has no row for 2020-01-01",
        ),
        ({"observed": pd.DataFrame({"year": np.arange(1950, 1957), "y": Y})}, "column 'year'.*set_index"),
        ({"observed": pl.DataFrame({"Month": [9, 10, 11, 12, 1, 2, 3], "y": Y})}, "column 'Month'"),
        ({"observed": pd.DataFrame({"Jahr": np.arange(1950, 1964), "y": np.tile(Y, 2)})}, "column 'Jahr'"),
        (
            {
                "observed": pd.Series(
                    1.0, pd.MultiIndex.from_product([[2020, 2021], [1, 2]], names=["year", "month"])
                )
            },
            "both times",
        ),
    ],
)
def test_rows_that_would_be_misread_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        model_of(**random_walk(), **arguments)


@pytest.mark.parametrize("index", [DAYS.strftime("%F"), pd.Index(DAYS.date)])
def test_dates_held_as_text_or_objects_are_forecast_and_saved(index, tmp_path):
    clock = random_walk(transition=lambda x, dt: x + dt)
    model = model_of(**clock, observed=pd.Series(Y, index).dropna(), times="index")
    trace = smc.forecast(smc.sample_states(trace_of(2), model=model), 2, model=model)
    ahead = trace.predictions["y_state"].isel(chain=0, draw=0).to_series()
    assert ahead.to_dict() == {pd.Timestamp("2020-01-08"): 8, pd.Timestamp("2020-01-09"): 9}
    trace.to_netcdf(tmp_path / "trace.nc")


@pytest.mark.parametrize("labels", [pd.interval_range(0, 2), pd.MultiIndex.from_tuples([("a", 1), ("a", 2)])])
def test_labels_that_netcdf_cannot_hold_become_text(labels, tmp_path):
    model = model_of(**random_walk(), observed=pd.DataFrame(np.ones((7, 2)), columns=labels))
    states = smc.sample_states(trace_of(2), model=model).states
    assert states["y_series"].values.tolist() == [str(label) for label in labels]
    states.to_dataset().to_netcdf(tmp_path / "states.nc")
