"""`plot_states`: the hidden path."""

from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr
from arviz_plots import PlotCollection

from pmc_smc.analysis.trace import group_of
from pmc_smc.plots.over_time import Summary, label_time, select, time_dims
from pmc_smc.plots.panels import Panels


def plot_states(
    dt: xr.DataTree | xr.Dataset,
    *,
    var_names: str | Sequence[str] | None = None,
    filter_vars: str | None = None,
    coords: Mapping[str, Any] | None = None,
    ci_prob: float | None = None,
    ci_kind: str | None = None,
    **kwargs: Any,
) -> PlotCollection:
    """The smoothed states from `sample_states`, or the filtered states from `filter_states`, over time.

    A filtered band spans the outermost quantiles that were computed. Other keywords, such as `backend`,
    `plot_collection` and `labeller`, are as in ArviZ. The `visuals` are "mean", "credible_interval",
    "title" and "xlabel".
    """
    if isinstance(dt, xr.Dataset) and "chain" not in dt.dims:
        means = dt[[name for name in map(str, dt.data_vars) if name.endswith("filtered_mean")]]
        data = select(means, var_names, filter_vars, coords)
        summary = _filtered(dt, data, coords)
    else:
        states = dt if isinstance(dt, xr.Dataset) else group_of(dt, "states", "Call sample_states first.")
        data = select(states, var_names, filter_vars, coords)
        summary = Summary.of_draws(data, ci_prob, ci_kind)
    kind = "smoothed" if "chain" in data.dims else "filtered"
    panels = Panels(summary.centre, time_dims(data), **kwargs)
    summary.draw(panels, "C0")
    panels.label(
        "title", lambda _, label: f"{label.replace('filtered_mean', 'state')}: {kind} {summary.words}"
    )
    label_time(panels, data)
    return panels.collection


def _filtered(filtered: xr.Dataset, means: xr.Dataset, coords: Mapping[str, Any] | None) -> Summary:
    names = {f"{name.removesuffix('mean')}quantile": name for name in map(str, means.data_vars)}
    levels = filtered["quantile"].values
    outermost = filtered[list(names)].sel(quantile=[levels.min(), levels.max()])
    interval = select(outermost, None, None, coords).rename(names | {"quantile": "ci_bound"})
    return Summary(means, interval, f"mean and {100 * (levels.max() - levels.min()):g}% interval")
