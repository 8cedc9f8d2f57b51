"""`plot_filter`: where in time a filter struggles."""

from collections.abc import Mapping, Sequence
from typing import Any

import pymc as pm
import xarray as xr
from arviz_plots import PlotCollection

from pmc_smc.analysis.filtering import filter_states
from pmc_smc.plots.over_time import label_time, select, time_dims
from pmc_smc.plots.panels import Panels, line

_WORDS = {"ess": "effective number of particles", "loglik": "log-likelihood increment"}


def plot_filter(
    dt: xr.Dataset | xr.DataTree | Mapping[str, Any],
    *,
    var_names: str | Sequence[str] | None = None,
    filter_vars: str | None = None,
    coords: Mapping[str, Any] | None = None,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    **kwargs: Any,
) -> PlotCollection:
    """The particles' ESS and the log-likelihood increments over time, from the result of `filter_states`.

    Given a trace or a point, it filters first. Other keywords, such as `backend`, `plot_collection` and
    `labeller`, are as in ArviZ. The `visuals` are "line", "title" and "xlabel".
    """
    if not (isinstance(dt, xr.Dataset) and any(str(name).endswith("filtered_mean") for name in dt)):
        dt = filter_states(
            dt, draws=20, quantiles=(), model=model, random_seed=random_seed, progressbar=progressbar
        )
    shown = [name for name in map(str, dt) if _kind(name) in _WORDS and dt[name].notnull().any()]
    data = select(dt[sorted(shown, key=_kind)], var_names, filter_vars, coords)
    panels = Panels(data, time_dims(data), **kwargs)
    panels.draw("line", line, data, color="C0", width=1)
    panels.label("title", lambda name, label: f"{label}: {_WORDS[_kind(name)]}")
    label_time(panels, data)
    return panels.collection


def _kind(name: str) -> str:
    return name.rpartition("_")[2]
