"""`plot_forecast`: the future, after the end of the data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pmc_smc.analysis.trace import group_of, has_group
from pmc_smc.plots.over_time import Summary, label_time, on_plain_axis, select, time_dims
from pmc_smc.plots.panels import Panels, line
from pmc_smc.variables.labels import TIME_DIM


def plot_forecast(
    dt: xr.DataTree,
    *,
    var_names: str | Sequence[str] | None = None,
    filter_vars: str | None = None,
    coords: Mapping[str, Any] | None = None,
    history: int | None = None,
    ci_prob: float | None = None,
    ci_kind: str | None = None,
    **kwargs: Any,
) -> PlotCollection:
    """The result of `forecast`, after the last `history` rows of the data and of any smoothed states.

    The default `history` is four times the forecast's length, and at least 50. Other keywords, such as
    `backend`, `plot_collection` and `labeller`, are as in ArviZ. The `visuals` are "mean",
    "credible_interval", "observed", "smoothed_mean", "smoothed_credible_interval", "title" and "xlabel".
    """
    predictions = group_of(dt, "predictions", "Call forecast first.")
    future = select(predictions, var_names, filter_vars, coords)
    summary, times = Summary.of_draws(future, ci_prob, ci_kind), time_dims(future)
    panels = Panels(summary.centre, times, **kwargs)
    summary.draw(panels, "C0")

    def recent(group: str) -> xr.Dataset:
        known = group_of(dt, group) if has_group(dt, group) else xr.Dataset()
        names = [name for name in future if name in known]
        past = on_plain_axis(xr.Dataset({name: _before(known[name], predictions[name]) for name in names}))
        rows = {
            dim: max(50, 4 * future.sizes[dim]) if history is None else history for dim in time_dims(past)
        }
        others = {
            dim: labels for dim, labels in (coords or {}).items() if dim in past.dims and dim not in times
        }
        return past.tail(rows).sel(others)

    observed, smoothed = recent("observed_data"), recent("states")
    before = dict.fromkeys(observed, "data, then ") | dict.fromkeys(smoothed, "smoothed, then ")
    panels.draw("observed", line, observed, color="B1", width=1)
    if smoothed:
        Summary.of_draws(smoothed, ci_prob, ci_kind).draw(panels, "B2", "smoothed_")
    panels.label("title", lambda name, label: f"{label}: {before.get(name, '')}forecast {summary.words}")
    label_time(panels, future)
    return panels.collection


def _before(past: xr.DataArray, future: xr.DataArray) -> xr.DataArray:
    """The past on the forecast's dimensions. PyMC numbers unlabelled data from 0, under names of its own."""
    dims, time = future.dims[future.ndim - past.ndim :], future.attrs[TIME_DIM]
    coords = {dim: past[dim] if dim in past.dims else future[dim] for dim in dims}
    if time not in past.dims:
        coords[time] = future[time].values[0] - np.arange(past.shape[dims.index(time)], 0, -1)
    return xr.DataArray(past.values, coords, dims, attrs=future.attrs)
