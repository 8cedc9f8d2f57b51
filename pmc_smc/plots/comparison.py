"""`plot_comparison`: one posterior over another."""

from typing import Any

import xarray as xr
from arviz_plots import PlotCollection, plot_dist

from pmc_smc.analysis.diagnosis.comparison import shared_parameters
from pmc_smc.plots.panels import add_legend, figure_options


def plot_comparison(
    a: xr.DataTree, b: xr.DataTree, *, labels: tuple[str, str] = ("particle", "exact"), **kwargs: Any
) -> PlotCollection:
    """The marginal posteriors of two fits, overlaid, with a panel for each parameter that they share.

    `labels` name the two in the legend. Other keywords, such as `var_names`, `coords` and `backend`, are
    those of `arviz_plots.plot_dist`.
    """
    # Fits of unequal length are padded with NaN.
    posteriors = xr.align(*shared_parameters([a, b], None), join="outer")
    padding = {"skipna": True}
    kwargs["stats"] = {"credible_interval": padding, "point_estimate": padding} | kwargs.get("stats", {})
    fits = {
        label: xr.DataTree.from_dict({"posterior": posterior})
        for label, posterior in zip(labels, posteriors, strict=True)
    }
    kwargs["aes"] = {"linestyle": ["model"]} | kwargs.get("aes", {})
    kwargs["visuals"] = {"point_estimate_text": False} | kwargs.get("visuals", {})
    kwargs["figure_kwargs"] = figure_options(kwargs.get("backend"), kwargs.get("figure_kwargs"))
    collection = plot_dist(fits, **kwargs)
    add_legend(collection, "model")
    return collection
