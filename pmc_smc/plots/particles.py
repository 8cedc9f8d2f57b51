"""`plot_particles`: what more particles buy, and what they cost."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_base import rcParams
from arviz_plots import PlotCollection
from arviz_plots.visuals import hline

from pmc_smc.analysis.diagnosis.noise import noise_and_cost
from pmc_smc.analysis.draws import Draws, select_terms
from pmc_smc.plots.panels import Panels, add_legend, dots, line

_TITLES = {"loglik_sd": "Sd of the log-likelihood estimate", "milliseconds": "CPU milliseconds for a run"}


def plot_particles(
    dt: xr.DataTree | Mapping[str, Any],
    *,
    n_particles: Sequence[int] = (16, 32, 64, 128, 256, 512, 1024),
    filters: Sequence[str] | None = None,
    replicates: int = 50,
    var_names: str | Sequence[str] | None = None,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    **kwargs: Any,
) -> PlotCollection:
    """The noise of the log-likelihood estimate and its cost against the particle count, on log scales.

    It is measured at a point, or at a trace's middle draw, for the `filters` named or for those that tuning
    considers. The numbers are the result's `.data`. A line marks the usual aim, an sd of 1. Other keywords,
    such as `backend`, are as in ArviZ. The `visuals` are "line", "points", "aim", "title" and "xlabel".
    """
    term, *others = select_terms(model, var_names)
    if others:
        raise ValueError("The model has several state-space variables. Name one of them in `var_names`.")
    names = [filters] if isinstance(filters, str) else filters
    counts = np.atleast_1d(n_particles).tolist()
    data = noise_and_cost(term, Draws(dt, 1), names, counts, replicates, random_seed, progressbar)
    options: dict[str, Any] = {"aes": {"color": ["filter"]}, "col_wrap": 2} | kwargs
    if (options.get("backend") or rcParams["plot.backend"]) == "bokeh":  # It fixes its scales at the start.
        options.setdefault("figure_kwargs", {"subplot_kws": {"x_axis_type": "log", "y_axis_type": "log"}})
    panels = Panels(data, ["n_particles"], **options)
    panels.draw("line", line, data)
    panels.draw("points", dots, data)
    panels.draw_once("aim", hline, xr.Dataset({"loglik_sd": 1.0}), color="B3", linestyle="C1")
    if panels.collection.backend != "bokeh":
        panels.each_target(
            lambda target: (panels.backend.xscale(target, "log"), panels.backend.yscale(target, "log"))
        )
    panels.each_target(
        lambda target: panels.backend.xticks(counts, [f"{count:,}" for count in counts], target)
    )
    panels.label("title", lambda name, _: _TITLES[name])
    panels.label("xlabel", lambda *_: "particles")
    if "color" in panels.collection.aes_set:
        add_legend(panels.collection, "filter")
    return panels.collection
