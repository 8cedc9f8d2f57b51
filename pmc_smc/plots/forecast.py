"""`plot_forecast`: the future, after the data, under one scenario or several."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection

from pmc_smc.analysis.prediction.onwards import ROWS_BEFORE
from pmc_smc.analysis.trace import group_of, has_group
from pmc_smc.plots.over_time import Summary, label_time, on_plain_axis, select, time_dims
from pmc_smc.plots.panels import Panels, add_legend, line
from pmc_smc.variables.labels import TIME_DIM

_SCENARIO = "scenario"


def plot_forecast(
    dt: xr.DataTree | Mapping[str, xr.DataTree],
    *,
    var_names: str | Sequence[str] | None = None,
    filter_vars: str | None = None,
    coords: Mapping[str, Any] | None = None,
    history: int | None = None,
    ci_prob: float | None = None,
    ci_kind: str | None = None,
    **kwargs: Any,
) -> PlotCollection:
    """The result of `forecast` or `simulate`, with the data and smoothed states from `history` rows before.

    Given a dict of results, it shows those scenarios together, each in its own colour. The default `history`
    is four times the forecast's length, and at least 50. Other keywords, such as `backend`, `plot_collection`
    and `labeller`, are as in ArviZ; `cols=["__variable__", "scenario"]` gives each scenario its own panel.
    The `visuals` are "mean", "credible_interval", "observed", "smoothed_mean", "smoothed_credible_interval",
    "title" and "xlabel".
    """
    is_one = isinstance(dt, xr.DataTree | xr.Dataset) or not isinstance(dt, Mapping)
    results: Mapping[str, Any] = {"": dt} if is_one else dt
    if not results:
        raise ValueError('There is no scenario to show. Give {"name": forecast(...), ...}.')
    groups = [group_of(result, "predictions", "Call forecast first.") for result in results.values()]
    futures = [select(group, var_names, filter_vars, coords) for group in groups]
    summaries, times = (
        [Summary.of_draws(future, ci_prob, ci_kind) for future in futures],
        time_dims(futures[0]),
    )
    summary = summaries[0] if is_one else _together(summaries, list(results))
    if not is_one:
        kwargs["aes"] = {"color": [_SCENARIO]} | kwargs.get("aes", {})
    panels = Panels(summary.centre, times, **kwargs)
    summary.draw(panels, "C0")
    trace = next(iter(results.values()))

    def recent(group: str) -> xr.Dataset:
        known = group_of(trace, group) if has_group(trace, group) else xr.Dataset()
        names = [name for name in futures[0] if name in known]
        past = xr.Dataset(
            {name: _around(known[name], [each[name] for each in groups], history) for name in names}
        )
        others = {
            dim: labels for dim, labels in (coords or {}).items() if dim in past.dims and dim not in times
        }
        past = on_plain_axis(past).sel(others)
        return (
            past.expand_dims({_SCENARIO: list(map(str, results))})
            if _SCENARIO in kwargs.get("cols", ())
            else past
        )

    observed, smoothed = recent("observed_data"), recent("states")
    before = dict.fromkeys(observed, "data, then ") | dict.fromkeys(smoothed, "smoothed, then ")
    panels.draw_once("observed", line, observed, color="B1", width=1)
    if smoothed:
        Summary.of_draws(smoothed, ci_prob, ci_kind).draw(panels, "B2", "smoothed_")
    is_simulation = not any(array.attrs.get(ROWS_BEFORE, 1) for array in groups[0].values())
    words = {name: "simulated" if is_simulation else f"{before.get(name, '')}forecast" for name in futures[0]}
    panels.label("title", lambda name, label: f"{label}: {words[name]} {summary.words}")
    label_time(panels, futures[0])
    if not is_one:
        add_legend(panels.collection, _SCENARIO)
    return panels.collection


def _together(summaries: Sequence[Summary], names: Sequence[str]) -> Summary:
    """Along a new dimension. A scenario is NaN at the rows that only others have."""
    if len({frozenset(summary.centre.data_vars) for summary in summaries}) > 1:
        raise ValueError("The scenarios hold different variables. Name those that all have, in `var_names`.")
    scenarios = pd.Index([str(name) for name in names], name=_SCENARIO, dtype=object)
    centre, interval = (
        xr.concat([getattr(summary, part) for summary in summaries], scenarios, join="outer")
        for part in ("centre", "interval")
    )
    return Summary(centre, interval, summaries[0].words)


def _around(past: xr.DataArray, futures: Sequence[xr.DataArray], history: int | None) -> xr.DataArray:
    """The data's rows from `history` before the forecasts to their end, on the forecasts' dimensions."""
    future = futures[0]
    dims, time = future.dims[future.ndim - past.ndim :], future.attrs[TIME_DIM]
    n_rows = past.shape[dims.index(time)]
    firsts = [each.attrs.get(ROWS_BEFORE, n_rows) for each in futures]
    coords = {dim: past[dim] if dim in past.dims else future[dim] for dim in dims}
    if time not in past.dims:  # PyMC numbers unlabelled data from 0, under names of its own.
        coords[time] = future[time].values[0] + (np.arange(n_rows) - firsts[0])
    history = max(50, 4 * future.sizes[time]) if history is None else history
    end = max(first + each.sizes[time] for first, each in zip(firsts, futures, strict=True))
    rows = slice(max(0, min(*firsts, n_rows) - history), end)
    return xr.DataArray(past.values, coords, dims, attrs=future.attrs).isel({time: rows})
