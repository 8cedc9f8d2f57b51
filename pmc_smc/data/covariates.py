"""Covariates: read as the data are, then laid out along the data's series and times."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable

from pmc_smc.data.dates import is_default
from pmc_smc.data.observed import Labelled, read_array, read_covariate, require_aligned
from pmc_smc.model.graphs import RESERVED_ARGUMENTS, evaluate_once, shape_of


@dataclass(frozen=True)
class Covariate:
    value: Variable
    shape: tuple[int, ...]
    is_integer: bool
    time_axis: int | None = None  # Where its container says which it is.
    names_series: bool = False  # Its other axis has the data's labels, and is now in their order.


def read_covariates(given: Any, data: Labelled | None, series_name: str) -> dict[str, Covariate]:
    if not isinstance(given, Mapping | pd.DataFrame):
        raise TypeError(
            "`covariates` must be a dict or a DataFrame, such as {'rain': values}, to name each one."
        )
    return {name: _read(name, value, data, series_name) for name, value in given.items()}


def _read(name: str, value: Any, data: Labelled | None, series_name: str) -> Covariate:
    if name in RESERVED_ARGUMENTS or not isinstance(name, str):
        raise ValueError(
            f"A covariate cannot be called {name!r}. Give it a name other than {RESERVED_ARGUMENTS}."
        )
    if isinstance(value, Variable):
        if isinstance(value, Constant | SharedVariable):
            read_covariate(evaluate_once(value), name, None)
        return Covariate(value, shape_of(value), "int" in value.dtype)
    labelled = read_array(value, f"covariate {name!r}")
    order = _order_of_series(labelled, data, name) if data else None
    if order is not None:
        values = labelled.values.take(order, axis=int(labelled.time_axis == 0))
        labelled = replace(labelled, values=values, columns=pd.Index(labelled.columns)[order])
    if data:
        labelled = _filled_past_the_end(labelled, data)
    require_aligned(labelled, name, data and data.index, series_name)
    values = labelled.values
    return Covariate(
        pt.constant(values), values.shape, _holds_integers(value), labelled.time_axis, order is not None
    )


def _order_of_series(covariate: Labelled, data: Labelled, name: str) -> np.ndarray | None:
    """Where each of the data's columns lies among the covariate's, if they share labels."""
    own, wanted = covariate.columns, data.columns
    if own is None or wanted is None or not own.is_unique or (is_default(own) and len(own) != len(wanted)):
        return None
    order = own.get_indexer(wanted)
    if (order < 0).all():
        return None
    if (order < 0).any():
        raise ValueError(
            f"covariate {name!r} lacks {list(wanted[order < 0])}, which `observed` has. "
            "Add them, or pass .to_numpy() to match by position."
        )
    return order


def _filled_past_the_end(covariate: Labelled, data: Labelled) -> Labelled:
    """Past the end of a short series in a panel, its covariates are never used and may be missing."""
    values, missing = covariate.values, np.isnan(data.values)
    if missing.ndim < 2 or not np.isnan(values).any():
        return covariate
    time_axis = 1 if data.time_axis is None else data.time_axis
    unseen = missing.reshape(*missing.shape[:2], -1).all(axis=2)
    ended = np.flip(np.logical_and.accumulate(np.flip(unseen, time_axis), time_axis), time_axis)
    ended = ended if covariate.time_axis in (None, time_axis) else ended.T
    if values.shape[:2] != ended.shape or np.isnan(values).all():
        return covariate
    unused = np.isnan(values) & np.expand_dims(ended, tuple(range(2, values.ndim)))
    return replace(covariate, values=np.where(unused, np.nanmax(values), values))


def _holds_integers(value: Any) -> bool:
    if isinstance(value, pd.DataFrame):
        return all(dtype.kind in "iu" for dtype in value.dtypes)
    if isinstance(value, Mapping | list | tuple | range):
        return all(map(_holds_integers, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, numbers.Integral) or getattr(getattr(value, "dtype", None), "kind", "f") in "iu"
