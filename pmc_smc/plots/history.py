"""`plot_history`: the posterior after each observation."""

from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr
from arviz_base import rcParams
from arviz_plots import PlotCollection
from scipy.special import ndtri

from pmc_smc.analysis.trace import has_group
from pmc_smc.online.learner import SMC2
from pmc_smc.plots.over_time import Summary, label_time, select, time_dims
from pmc_smc.plots.panels import Panels


def plot_history(
    dt: SMC2 | xr.DataTree,
    *,
    var_names: str | Sequence[str] | None = None,
    filter_vars: str | None = None,
    coords: Mapping[str, Any] | None = None,
    ci_prob: float | None = None,
    **kwargs: Any,
) -> PlotCollection:
    """Each parameter's mean and equal-tailed interval through time, from an `SMC2` or its `idata`.

    Other keywords, such as `backend`, `plot_collection` and `labeller`, are as in ArviZ. The `visuals` are
    "mean", "credible_interval", "title" and "xlabel".
    """
    history: Any = dt.history if isinstance(dt, SMC2) else dt["history"] if has_group(dt, "history") else dt
    if not has_group(history, "quantiles"):
        raise ValueError(
            "There is no history to plot. Give an SMC2 that has taken in some rows, or its idata."
        )
    if not history["mean"].data_vars:
        raise ValueError("The model has no free variables, so their history is empty. Use plot_filter.")
    mean, quantiles = (
        select(history[name].to_dataset(), var_names, filter_vars, coords) for name in ("mean", "quantiles")
    )
    probability = ci_prob or rcParams["stats.ci_prob"]
    # The axis of levels follows time. It has another name if the model has taken "quantile".
    levels = next(iter(history["quantiles"].data_vars.values())).dims[1]
    interval = _interval(quantiles, levels, probability)
    summary = Summary(mean, interval, f"mean and {100 * probability:g}% interval")
    panels = Panels(mean, time_dims(mean), **kwargs)
    summary.draw(panels, "C0")
    panels.label("title", lambda _, label: f"{label}: {summary.words}")
    label_time(panels, mean)
    return panels.collection


def _interval(quantiles: xr.Dataset, dim: str, probability: float) -> xr.Dataset:
    """Between the stored levels, on the scale where a Gaussian's quantiles are a straight line."""
    levels = quantiles[dim].values
    if not 0 < probability <= (widest := round(levels[-1] - levels[0], 6)):
        raise ValueError(f"ci_prob={probability} is outside what the history holds. Give 0 to {widest}.")
    scores = ndtri(levels)
    ends = ndtri([(1 - probability) / 2, (1 + probability) / 2]).clip(scores[0], scores[-1])
    return quantiles.assign_coords({dim: scores}).interp({dim: ends}).rename({dim: "ci_bound"})
