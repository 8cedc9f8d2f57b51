"""`plot_profile`: a profile likelihood with its interval."""

from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from arviz_plots.visuals import hline, vline

from pmc_smc.optimize.edges import BY_CHANCE
from pmc_smc.plots.panels import Panels, band, dots, line


def plot_profile(dt: xr.Dataset, **kwargs: Any) -> PlotCollection:
    """The result of `profile`, in a band of two Monte Carlo errors, with its threshold and interval.

    Other keywords, such as `backend`, are as in ArviZ. The `visuals` are "line", "points", "error",
    "threshold", "interval", "xlabel" and "ylabel".
    """
    if not (isinstance(dt, xr.Dataset) and {"loglik", "loglik_error", "threshold", "interval"} <= set(dt)):
        raise TypeError("plot_profile draws a profile likelihood. Give it the result of pmc_smc.profile.")
    (name,) = map(str, dt["loglik"].dims)
    dt = dt.sortby(name)
    heights = dt["loglik"].to_dataset()
    panels = Panels(heights, [name], **kwargs)
    errors = xr.DataArray([-BY_CHANCE, BY_CHANCE], dims="ci_bound") * dt["loglik_error"]
    panels.draw("error", band, heights + errors, color="C0", alpha=0.3)
    panels.draw("line", line, heights, color="C0")
    panels.draw("points", dots, heights, color="C0")
    panels.draw_once("threshold", hline, xr.Dataset({"loglik": dt["threshold"]}), color="B3", linestyle="C1")
    for end in dt["interval"].values[np.isfinite(dt["interval"].values)]:
        panels.draw_once("interval", vline, xr.Dataset({"loglik": end}), color="B3", linestyle="C1")
    panels.label("xlabel", lambda *_: name)
    panels.label("ylabel", lambda *_: "profile log-likelihood")
    return panels.collection
