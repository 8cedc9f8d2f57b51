"""Quantities that `derived=` computes from the states."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import pmc_smc as smc
from tests.analysis import references as ref
from tests.building import exact, model_of, random_walk

RAIN, SCALES = np.linspace(0, 2, 12), np.array([1.0, 2.0, 3.0, 4.0])


def derived_model(**options):
    with pm.Model() as model:
        scale = pm.HalfNormal("scale")

        def derived(x, wet, t):
            return {"size": scale * pt.exp(x) + wet, "pair": pt.stack([x, t]), "is_high": x > 0}

        covariates = {"wet": scale * pm.Data("rain", RAIN[:10])}
        smc.StateSpace(
            "y", **random_walk(), derived=derived, covariates=covariates, observed=ref.Y, **options
        )
    return model


def assert_derived(group, scale, rows):
    x = group["y_state"]
    assert_allclose(group["y_size"], (np.exp(x) + RAIN[rows]) * scale, rtol=1e-9)
    assert_allclose(group["y_pair"].sel(y_pair_dim=0), x)
    assert (group["y_pair"].sel(y_pair_dim=1) == rows + 1).all()
    assert group["y_is_high"].dtype == np.int64 and (group["y_is_high"] == (x > 0)).all()


def test_states_forecasts_and_plots_hold_each_quantity():
    model, trace = derived_model(substeps=2), ref.trace_of(4, scale=SCALES)
    trace = smc.sample_states(trace, model=model, random_seed=1)
    assert_derived(trace.states, trace.posterior["scale"], np.arange(10))
    trace = smc.forecast(trace, 2, covariates={"rain": RAIN[10:]}, model=model, random_seed=1)
    assert_derived(trace.predictions, trace.posterior["scale"], np.arange(10, 12))
    assert_derived(smc.most_likely_states({"scale": 2.0}, model=model), 2.0, np.arange(10))
    for plot in (smc.plot_states, smc.plot_forecast):
        assert {"y_size", "y_pair"} <= set(plot(trace, backend="none").data)


def test_an_online_learner_reports_them():
    learner = smc.SMC2(derived_model(filter="exact"), draws=64, random_seed=1)
    result = learner.forecast(2, covariates={"rain": RAIN[10:]})
    assert_derived(result.states, result.posterior["scale"], np.array([9]))
    assert_derived(result.predictions, result.posterior["scale"], np.arange(10, 12))


def test_each_series_of_a_panel_has_its_own():
    with pm.Model() as model:
        phi = pm.Uniform("phi", shape=2)
        smc.LGSS("y", phi, 1.0, 1.0, derived=lambda x: {"next": phi * x}, observed=[ref.Y, -ref.Y])
    states = smc.sample_states(ref.trace_of(3, phi=[0.2, 0.7]), model=model).states
    assert_allclose(states["y_next"], states["y_state"] * [[0.2], [0.7]], rtol=1e-9)


def test_a_model_held_as_matrices_has_them():
    def build(**options):
        with pm.Model() as model:
            weight, eye = pm.Normal("weight"), np.eye(60)
            derived = options and {"derived": lambda x: {"sum": weight * x.sum()}}
            smc.LinearGaussian("y", 0.5 * eye, eye, eye[:1], 1, 0, eye, observed=ref.Y, **derived)
        return model

    assert exact(build(derived=True), weight=3.0) == exact(build())
    states = smc.most_likely_states({"weight": 3.0}, model=build(derived=True))
    assert_allclose(states["y_sum"], 3 * states["y_state"].sum("y_state_dim"))


@pytest.mark.parametrize(
    ("derived", "message"),
    [
        (lambda x: x, "must name its quantities"),
        (lambda x: {"state": x}, "has the key 'state'"),
        (lambda x, snow: {"a": x}, "takes an argument 'snow'"),
        (lambda x, rain: {"a": rain}, "covariate 'rain' is missing"),
    ],
)
def test_refusals(derived, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model_of(**random_walk(), derived=derived, covariates={"rain": [1.0, np.nan]}, observed=[0.0, 1.0])
