import arviz as az
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pmc_smc as smc
from tests.analysis import references as ref

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def extended(linear_fit):
    model, trace = linear_fit
    trace = smc.sample_states(
        trace.isel(draw=slice(200)), model=model, posterior_predictive=True, random_seed=0
    )
    return smc.forecast(trace, 3, model=model, random_seed=0)


def axes_of(collection):
    return [axes for axes in collection.get_viz("figure").axes if axes.axison]


def test_plot_states_shows_the_smoothed_mean_and_interval(extended):
    (axes,) = axes_of(smc.plot_states(extended, ci_prob=0.8))
    states = extended.states["y_state"]
    assert axes.get_title() == "y_state: smoothed mean and 80% interval"
    np.testing.assert_allclose(axes.lines[0].get_ydata(), states.mean(["chain", "draw"]))
    top = axes.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(float(states.quantile(0.9, ["chain", "draw"]).max()))
    assert not axes_of(smc.plot_states(extended, visuals={"mean": False}))[0].lines


def test_plot_forecast_joins_the_data(extended):
    (axes,) = axes_of(smc.plot_forecast(extended, var_names="~y_state", history=4))
    future, past = axes.lines
    assert [*past.get_xdata(), *future.get_xdata()] == list(range(7, 14))
    np.testing.assert_array_equal(past.get_ydata(), ref.Y[-4:])


def test_plot_filter_and_filtered_states(linear_fit):
    filtered = smc.filter_states({"phi": ref.PHI}, model=linear_fit[0], random_seed=0)
    for axes, name in zip(axes_of(smc.plot_filter(filtered)), ["ess", "loglik"], strict=True):
        np.testing.assert_array_equal(axes.lines[0].get_ydata(), filtered[name])
    (axes,) = axes_of(smc.plot_states(filtered))
    assert "filtered" in axes.get_title()
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), filtered["filtered_mean"])


def test_plot_particles_shows_noise_falling():
    options = {"n_particles": [16, 1024], "filters": ["bootstrap", "adapted"], "random_seed": 0}
    collection = smc.plot_particles({"phi": ref.PHI}, model=ref.linear_model(noise="independent"), **options)
    noise = collection.data["loglik_sd"]
    assert (noise.sel(n_particles=16) > 4 * noise.sel(n_particles=1024)).all()
    assert [text.get_text() for text in collection.get_viz("figure").legends[0].texts] == [
        "bootstrap",
        "adapted",
    ]


def test_plot_comparison_overlays_fits_of_unequal_length(linear_fit, extended):
    collection = smc.plot_comparison(linear_fit[1], extended)
    (axes,) = axes_of(collection)
    assert len(axes.lines) == 4 and all(np.isfinite(line.get_xdata()).all() for line in axes.lines)
    assert [text.get_text() for text in collection.get_viz("figure").legends[0].texts] == [
        "particle",
        "exact",
    ]


def test_a_dated_panel_gets_a_panel_for_each_series():
    table = pd.DataFrame({"a": ref.Y, "b": -ref.Y}, pd.date_range("2024-01-01", periods=10))
    with pm.Model() as model:
        smc.LGSS("y", 0.8, 1.0, 1.0, observed=table, filter="exact")
    trace = ref.trace_of(20)
    trace["observed_data"] = pm.to_inference_data(prior={"unused": np.zeros(1)}, model=model).observed_data
    trace = smc.forecast(smc.sample_states(trace, model=model), 2, model=model)
    assert [axes.get_title().split(":")[0] for axes in axes_of(smc.plot_states(trace))] == [
        "y_state[a]",
        "y_state[b]",
    ]
    observations, _ = axes_of(smc.plot_forecast(trace, coords={"y_series": "b"}))
    np.testing.assert_array_equal(observations.lines[1].get_xydata()[:, 1], table["b"])
    np.testing.assert_array_equal(observations.lines[1].get_xdata(), table.index)
    assert len(axes_of(smc.plot_filter(trace, model=model))) == 2


@pytest.mark.parametrize("plot", ["trace", "rank", "autocorr", "ess", "ppc_dist"])
def test_arviz_plots_take_the_trace_untouched(extended, plot):
    assert getattr(az, f"plot_{plot}")(extended, backend="none").viz.children


def test_arviz_summarises_states_and_finds_nothing_for_loo(extended):
    assert len(az.summary(extended, group="states")) == 10
    assert "scatter" in az.plot_pair(extended, backend="none").viz
    with pytest.raises((TypeError, ValueError), match=r"log.likelihood"):
        az.loo(extended)
