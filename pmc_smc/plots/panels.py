"""What the plots share: panels on an ArviZ `PlotCollection`, and lines and bands for any back end."""

from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import rcParams
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection
from arviz_plots.plot_collection import backend_from_object, process_facet_dims

_PANEL_DOTS, _MARGIN_DOTS, _WIDTH_DOTS = 210, 60, 900
_MOST_IN_A_COLUMN = 6


def figure_options(backend: str | None, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Matplotlib needs telling to make room for labels and legends."""
    is_matplotlib = (backend or rcParams["plot.backend"]) == "matplotlib"
    return ({"layout": "constrained"} if is_matplotlib else {}) | dict(given or {})


def add_legend(collection: PlotCollection, dim: str) -> None:
    if "legend" not in collection.viz.children:
        collection.add_legend(dim, title="")


class Panels:
    """A panel for each variable of `data` and each label of its dimensions, except those `within` a panel.

    The keywords are those of ArviZ's own plots; any others go to `PlotCollection.wrap`.
    """

    def __init__(
        self,
        data: xr.Dataset,
        within: Collection[str],
        *,
        plot_collection: PlotCollection | None = None,
        backend: str | None = None,
        labeller: Any = None,
        visuals: Mapping[str, Any] | None = None,
        aes_by_visuals: Mapping[str, Sequence[str]] | None = None,
        **pc_kwargs: Any,
    ) -> None:
        self._labeller, self._visuals = labeller or BaseLabeller(), visuals or {}
        self._data, self._aes_by_visuals = data, aes_by_visuals or {}
        self.collection = plot_collection or _wrap(
            data, within, backend or rcParams["plot.backend"], pc_kwargs
        )
        self.backend = import_module(f"arviz_plots.backend.{self.collection.backend}")

    def draw(self, visual: str, function: Callable[..., Any], data: xr.Dataset, **style: Any) -> None:
        """`style` yields to mapped aesthetics, and both to the user's `visuals`, where False hides it."""
        given = self._visuals.get(visual, {})
        if given is False or not data:
            return
        mapped = self.collection.aes_set.intersection(self._aes_by_visuals.get(visual, ["color"]))
        style = {key: value for key, value in style.items() if key not in mapped} | (
            {} if given is True else given
        )
        self.collection.map(function, visual, data=data, ignore_aes=self.collection.aes_set - mapped, **style)

    def draw_once(self, visual: str, function: Callable[..., Any], data: xr.Dataset, **style: Any) -> None:
        """One for each panel, whatever aesthetics are mapped."""
        self._aes_by_visuals = {visual: (), **self._aes_by_visuals}
        self.draw(visual, function, data, **style)

    def label(self, visual: str, text: Callable[[str, str], str]) -> None:
        """Write each panel's "title", "xlabel" or "ylabel", from its variable and ArviZ's label for it."""

        def write(_: xr.DataArray, target: Any, var_name: str, sel: dict, isel: dict, **style: Any) -> Any:
            words = text(var_name, self._labeller.make_label_flat(var_name, sel, isel))
            return getattr(self.backend, visual)(words, target, **style)

        self.draw_once(visual, write, xr.zeros_like(self._data), subset_info=True)

    def each_target(self, function: Callable[[Any], Any]) -> None:
        self.collection.map(
            lambda _, target: function(target),
            data=xr.zeros_like(self._data),
            ignore_aes="all",
            store_artist=False,
        )


def _wrap(data: xr.Dataset, within: Collection[str], backend: str, options: dict[str, Any]) -> PlotCollection:
    mapped = {dim for dims in options.get("aes", {}).values() for dim in dims or ()}
    options.setdefault("cols", ["__variable__", *(dim for dim in data.dims if dim not in {*within, *mapped})])
    count = process_facet_dims(data, options["cols"])[0]
    columns = options.setdefault(
        "col_wrap", 1 + (count > _MOST_IN_A_COLUMN) + (count > 2 * _MOST_IN_A_COLUMN)
    )
    figure = figure_options(backend, options.pop("figure_kwargs", None))
    if "figsize" not in figure:
        height = _MARGIN_DOTS + _PANEL_DOTS * max(-(-count // columns), 1.25)
        figure |= {"figsize": (_WIDTH_DOTS * columns**0.5, height), "figsize_units": "dots"}
    if backend == "bokeh" and any(data[dim].dtype.kind == "M" for dim in within):
        figure["subplot_kws"] = {"x_axis_type": "datetime"} | figure.get("subplot_kws", {})
    return PlotCollection.wrap(data, backend=backend, figure_kwargs=figure, **options)


def line(values: xr.DataArray, target: Any, **style: Any) -> Any:
    return backend_from_object(target).line(*_points(values), target, **style)


def dots(values: xr.DataArray, target: Any, **style: Any) -> Any:
    return backend_from_object(target).scatter(*_points(values), target, **style)


def band(values: xr.DataArray, target: Any, **style: Any) -> Any:
    (x, lower), (_, upper) = (_points(values.isel(ci_bound=bound)) for bound in (0, 1))
    return backend_from_object(target).fill_between_y(x, lower, upper, target, **style)


def _points(values: xr.DataArray) -> tuple[np.ndarray, np.ndarray]:
    (along,) = values.dims
    return values[along].values, np.where(np.isfinite(values), values, np.nan)
