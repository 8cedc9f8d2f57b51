"""The dimensions and coordinates of results: the model's own where it has them, and plain ones otherwise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmc_smc.data.dates import as_dates, storable
from pmc_smc.model.description import StateLayout
from pmc_smc.variables.state_space import axis_roles
from pmc_smc.variables.terms import Term

TIME_DIM = "time_dim"  # The attribute that names a result's time dimension.

type Axes = dict[str, Any]  # Each dimension's labels, in order.


@dataclass(frozen=True)
class Labels:
    """Arrays come as (..., series, row, flat), where `flat` holds the state or the observation."""

    series: Axes  # Empty for a single series.
    time: str
    index: pd.Index
    state: Axes
    observation: Axes
    zone: Any = None  # netCDF holds no time zone, so dates are on its clock and an attribute names it.

    @classmethod
    def of(cls, term: Term, among_several: bool = False) -> Labels:
        model, spec, (n_series, n_rows, _) = term.model, term.spec, term.observed.shape
        roles = axis_roles(spec)
        given = model.named_vars_to_dims.get(term.name) or [None] * len(roles)
        prefix = f"{term.name}_" * among_several
        dims = [dim or prefix + role for dim, role in zip(given, roles, strict=True)]
        lengths = [n_series] * spec.is_panel + [n_rows, *spec.row_shape]
        known = {
            dim: pd.Index(model.coords[dim])
            for dim, length in zip(given, lengths, strict=True)
            if len(model.coords.get(dim) or ()) == length
        }
        axes = [(dim, known.get(dim, np.arange(length))) for dim, length in zip(dims, lengths, strict=True)]
        time = dims[spec.is_panel]
        index = known.get(time, pd.RangeIndex(1, n_rows + 1))
        # The data's own index also knows its frequency and time zone.
        own = spec.index
        if (
            own is not None
            and len(own) == n_rows
            and (time not in known or storable(own).equals(storable(index)))
        ):
            index = own
        state = _state_axes(f"{term.name}_state_dim", spec.description.layout)
        zone = getattr(as_dates(index), "tz", None)
        return cls(dict(axes[: spec.is_panel]), time, index, state, dict(axes[spec.is_panel + 1 :]), zone)

    def at(self, index: pd.Index) -> Labels:
        return replace(self, index=index)

    def array(
        self, values: np.ndarray, last: Axes | None = None, first: Mapping[str, Any] | None = None
    ) -> xr.DataArray:
        """`values` along the axes `first`, the series if there are several, time, and `last`."""
        axes = {**(first or {}), **self.series, self.time: storable(self.index), **(last or {})}
        zone = {} if self.zone is None else {"time_zone": str(self.zone)}
        coords = {dim: (dim, np.asarray(at), zone if dim == self.time else {}) for dim, at in axes.items()}
        shape = [len(labels) for labels in axes.values()]
        n_last = math.prod(map(len, (last or {}).values()))
        if values.size > math.prod(shape):  # Hidden states are left out.
            values = values.reshape(math.prod(shape) // n_last, -1)[:, :n_last].copy()
        return xr.DataArray(values.reshape(shape), coords, tuple(axes), attrs={TIME_DIM: self.time})


def labelled_quantities(
    term: Term, labels: Labels, values: np.ndarray, first: Mapping[str, Any] | None = None
) -> dict[str, xr.DataArray]:
    """Each quantity of `derived=` under its name in a trace, from `values` as (..., series, row, flat)."""
    layout, arrays = term.spec.description.quantity_layout, {}
    if not layout.names:
        return {}
    for key, part, is_integer in zip(layout.names, layout.split(values), layout.integer, strict=True):
        name, shape = f"{term.name}_{key}", part.shape[values.ndim - 1 :]
        axes = _state_axes(f"{name}_dim", StateLayout(None, (shape,), ()))
        is_whole = is_integer and np.isfinite(part).all()
        arrays[name] = labels.array(part.astype(int) if is_whole else part, axes, first)
    return arrays


def as_one_dataset(results: Mapping[str, xr.Dataset]) -> xr.Dataset:
    """The results for each variable, whose names are prefixed if there are several."""
    if len(results) == 1:
        return next(iter(results.values()))
    return xr.Dataset(
        {f"{name}_{key}": array for name, each in results.items() for key, array in each.items()}
    )


def _state_axes(dim: str, layout: StateLayout) -> Axes:
    """None for a scalar, the array's own for a vector, and one axis of names for a dict."""
    if layout.names is None:
        return {f"{dim}{axis or ''}": np.arange(length) for axis, length in enumerate(layout.shapes[0])}
    entries = zip(layout.names, layout.shapes, strict=True)
    return {dim: [f"{name}{list(at) or ''}" for name, shape in entries for at in np.ndindex(shape)]}
