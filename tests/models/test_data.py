"""Data as people hold it gives one likelihood and keeps its labels."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pmc_smc as smc
from tests import oracles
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
    "tensor": pt.constant(Y),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_container_gives_one_answer(form):
    model, plain = (model_of(smc.LGSS, 0.5, 2, 1, observed=y) for y in (FORMS[form], Y))
    assert data_logp(smc.exact_model(model)) == pytest.approx(oracles.lgss(Y, 0.5, 2, 1).loglik)
    np.testing.assert_array_equal(estimates(model, replicates=2), estimates(plain, replicates=2))


@pytest.mark.parametrize("dims", [None, "day"])
@pytest.mark.parametrize("form", ["nullable Series", "one-column frame", "time zone", "xarray"])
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
