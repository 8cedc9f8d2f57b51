"""`plot_residuals`: whether the one-step forecasts' errors are independent and standard normal."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_plots import PlotCollection
from scipy import special

from pmc_smc.analysis.filtering import filter_states
from pmc_smc.analysis.scores import lagged_products
from pmc_smc.filters.choice import require_count
from pmc_smc.plots.over_time import label_time, select
from pmc_smc.plots.panels import Panels, band, dots, line
from pmc_smc.variables.labels import TIME_DIM

_LEVELS = (0.025, 0.5, 0.975)  # Of a band's lower limit, its centre and its upper limit.
_MOST_QUANTILES = 1_000  # More cannot be told apart.

type _View = tuple[xr.DataArray, xr.DataArray]
"""What is shown, and along `ci_bound` its quantiles under a right model."""


def plot_residuals(
    dt: xr.Dataset | xr.DataTree | Mapping[str, Any],
    *,
    var_names: str | Sequence[str] | None = None,
    filter_vars: str | None = None,
    coords: Mapping[str, Any] | None = None,
    max_lag: int = 20,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    **kwargs: Any,
) -> PlotCollection:
    """The residuals of `filter_states` over time, against the normal's quantiles, and their autocorrelation.

    Given a trace or a point, it filters first. Under a right model each dot has a 95% chance to lie in its
    band. The series of a panel are pooled, and each component has its own three panels. Other keywords, such
    as `backend`, are as in ArviZ. The `visuals` are "dots", "reference", "band", "title" and "xlabel".
    """
    require_count(max_lag, "max_lag")
    if not (isinstance(dt, xr.Dataset) and any(str(name).endswith("residual") for name in dt)):
        dt = filter_states(dt, quantiles=(), model=model, random_seed=random_seed, progressbar=progressbar)
    names = [name for name in map(str, dt) if name.endswith("residual")]
    views: dict[str, _View] = {}
    for name, residuals in select(dt[names], var_names, filter_vars, coords).items():
        if residuals.isnull().all():
            raise ValueError(f"{name!r} is missing throughout. Choose rows that were observed.")
        views |= _views(str(name), residuals, max_lag)
    values, limits = (xr.Dataset({name: view[i] for name, view in views.items()}) for i in (0, 1))

    kwargs.setdefault("col_wrap", max(array.size // array.shape[-1] for array in values.values()))
    panels = Panels(values, {str(array.dims[-1]) for array in values.values()}, **kwargs)
    panels.draw("band", band, limits.isel(ci_bound=[0, 2]), color="B2", alpha=0.2)
    panels.draw("reference", line, limits.isel(ci_bound=1), color="B2", width=1)
    panels.draw("dots", dots, values, color="C0", size=12)
    panels.label("title", lambda _, label: label)
    label_time(panels, values)
    return panels.collection


def _views(name: str, residuals: xr.DataArray, max_lag: int) -> dict[str, _View]:
    time = residuals.attrs[TIME_DIM]
    others = {dim: residuals[dim].values for dim in residuals.dims[residuals.dims.index(time) + 1 :]}
    table = residuals.transpose(*others, ...).values  # As (component, series, row).
    table = table.reshape(int(np.prod([*map(len, others.values())])), -1, residuals.sizes[time])
    seen, prefix = np.isfinite(table), name.removesuffix("residual")
    normal = special.ndtri(_LEVELS)[:, None, None]

    def view(dim: str, at: np.ndarray, values: np.ndarray, limits: np.ndarray) -> _View:
        axes = others | {dim: at}
        shape = [len(labels) for labels in axes.values()]
        shown = xr.DataArray(values.reshape(shape), axes, list(axes), attrs={TIME_DIM: dim})
        limits = np.broadcast_to(limits, (3, *values.shape)).reshape(3, *shape)
        return shown, xr.DataArray(limits, axes, ["ci_bound", *axes])

    times = np.repeat(residuals[time].values, table.shape[1])
    counts = np.maximum(seen.sum(axis=(1, 2)), 1)[:, None]
    # The i-th of n uniforms is Beta(i, n + 1 - i). Components with fewer values repeat some.
    n_levels = min(counts.max(), _MOST_QUANTILES)
    levels = (np.arange(n_levels) + 0.5) / n_levels
    ranks = np.ceil(levels * counts).astype(int)
    ordered = np.sort(np.where(seen, table, np.nan).reshape(len(table), -1))
    spread = special.betaincinv(ranks, counts + 1 - ranks, special.ndtr(normal))

    lags = np.arange(1, max(2, min(max_lag + 1, table.shape[2])))
    means = np.sum(table, axis=(1, 2), where=seen, keepdims=True) / counts[..., None]
    centred = np.where(seen, table - means, 0)
    products, pairs = (np.array([lagged_products(each) for each in x]) for x in (centred, seen))
    with np.errstate(all="ignore"):
        correlations, error = products[:, lags] / products[:, :1], np.sqrt(pairs[:, lags].clip(0)) / counts
    return {
        name: view(time, times, table.mT.reshape(len(table), -1), normal),
        f"{name}, in order": view(
            f"{prefix}normal quantile",
            special.ndtri(levels),
            np.take_along_axis(ordered, ranks - 1, axis=1),
            special.ndtri(spread),
        ),
        f"{prefix}autocorrelation": view(f"{prefix}lag", lags, correlations, normal * error),
    }
