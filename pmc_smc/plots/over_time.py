"""What the plots over time share: choosing variables, summarising draws, and a readable time axis."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import arviz_stats  # noqa: F401  (It registers the `azstats` accessor.)
import numpy as np
import pandas as pd
import xarray as xr
from arviz_base import rcParams

from pmc_smc.analysis.trace import SAMPLE_DIMS
from pmc_smc.data.dates import DAY, as_dates
from pmc_smc.plots.panels import Panels, band, line
from pmc_smc.variables.labels import TIME_DIM


@dataclass(frozen=True)
class Summary:
    centre: xr.Dataset
    interval: xr.Dataset  # With its two ends along `ci_bound`.
    words: str

    @classmethod
    def of_draws(cls, draws: xr.Dataset, ci_prob: float | None, ci_kind: str | None) -> Summary:
        probability, kind = ci_prob or rcParams["stats.ci_prob"], ci_kind or rcParams["stats.ci_kind"]
        if kind not in ("eti", "hdi"):
            raise ValueError(f'ci_kind={kind!r} is not known. Choose "eti" or "hdi".')
        interval = getattr(draws.astype(float).azstats, kind)(prob=probability, dim=SAMPLE_DIMS)
        return cls(draws.mean(SAMPLE_DIMS), interval, f"mean and {100 * probability:g}% interval")

    def draw(self, panels: Panels, color: str, prefix: str = "") -> None:
        draw = panels.draw_once if prefix else panels.draw  # A backdrop keeps its own colour.
        draw(f"{prefix}credible_interval", band, self.interval, color=color, alpha=0.25)
        draw(f"{prefix}mean", line, self.centre, color=color, width=1.2)


def select(
    data: xr.Dataset,
    var_names: str | Sequence[str] | None,
    filter_vars: str | None,
    coords: Mapping[str, Any] | None,
) -> xr.Dataset:
    """ArviZ's rules: `~` leaves a name out, and `filter_vars` is None, "like" or "regex"."""
    known = [str(name) for name in data.data_vars]

    def matching(pattern: str) -> list[str]:
        regex = {None: f"^{re.escape(pattern)}$", "like": re.escape(pattern), "regex": pattern}[filter_vars]
        if not (found := [name for name in known if re.search(regex, name)]):
            raise KeyError(f"No variable matches {pattern!r}. Choose from {known}.")
        return found

    patterns = [var_names] if isinstance(var_names, str) else var_names or ()
    wanted = [name for pattern in patterns if not pattern.startswith("~") for name in matching(pattern)]
    unwanted = [name for pattern in patterns if pattern.startswith("~") for name in matching(pattern[1:])]
    return on_plain_axis(data[[name for name in wanted or known if name not in unwanted]].sel(coords or {}))


def time_dims(data: xr.Dataset) -> set[str]:
    return {array.attrs[TIME_DIM] for array in data.values()}


def on_plain_axis(data: xr.Dataset) -> xr.Dataset:
    """Time labelled by numbers or dates, which every back end can draw."""
    return data.assign_coords({dim: _plain(data.indexes[dim]) for dim in time_dims(data)})


def _plain(index: pd.Index) -> np.ndarray:
    if index.dtype.kind in "iufm":
        return np.asarray(index / DAY if index.dtype.kind == "m" else index)
    dates = as_dates(index)
    return np.arange(1, len(index) + 1) if dates is None else dates.tz_localize(None).to_numpy()


def label_time(panels: Panels, data: xr.Dataset) -> None:
    """Dates speak for themselves. Numbers get the name of their dimension."""
    dated = {name: array[array.attrs[TIME_DIM]].dtype.kind == "M" for name, array in data.items()}
    panels.label("xlabel", lambda name, _: "" if dated[name] else _spoken(data[name].attrs[TIME_DIM]))
    if panels.collection.backend == "matplotlib":
        panels.each_target(_shorten_dates)


def _spoken(dim: str) -> str:
    return "time" if dim.endswith("_time") else dim


def _shorten_dates(axes: Any) -> None:
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    if isinstance(locator := axes.xaxis.get_major_locator(), AutoDateLocator):
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
