"""The covariates of a model that is being built, lined up with its data's rows and series."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable

from pmc_smc.data.clock.forcing import Forcing, Knots
from pmc_smc.data.clock.timeline import Timeline
from pmc_smc.data.dates import is_default
from pmc_smc.data.dims import Dims, data_in
from pmc_smc.data.layout import Field, one_row
from pmc_smc.data.matching import column_order, match_rows, row_order
from pmc_smc.data.observed import Labelled, as_pandas, read_array
from pmc_smc.model.graphs import RESERVED_ARGUMENTS, evaluate_once, shape_of


@dataclass(frozen=True)
class Covariate:
    value: Variable
    shape: tuple[int, ...]
    is_integer: bool
    time_axis: int | None = None  # Where its container says which it is.
    dims: Dims = field(default_factory=Dims)
    names_series: bool = False  # Its first other axis has the data's labels, and is now in their order.
    table: Labelled | None = None  # Its values, unless they are computed.
    knots: Knots | None = None  # For a `Forcing`, which has these in place of the data's rows.
    is_shared: bool = False  # Known to have no axis of series, even if one of its own is as long as that.


@dataclass(frozen=True)
class Shared:
    """A covariate's values, where all series are known to share them."""

    values: Any


def named_values(covariates: Any) -> dict[str, Any]:
    """The user's `covariates`: a dict, a frame, or one row of a frame."""
    given = {} if covariates is None else as_pandas(covariates)
    if isinstance(given, pd.Series) and all(isinstance(name, str) for name in given.index):
        given = one_row(given)
    if not isinstance(given, Mapping | pd.DataFrame):
        raise TypeError(
            "`covariates` must be a dict or a DataFrame, such as {'rain': values}, to name each one."
        )
    if isinstance(given, pd.DataFrame) and given.columns.has_duplicates:
        twice = given.columns[given.columns.duplicated()][0]
        raise ValueError(f"`covariates` has two columns called {twice!r}. Drop or rename one.")
    return dict(given.items())


def read_covariates(
    given: Any, rows: Timeline, columns: pd.Index | None, model: pm.Model | None
) -> dict[str, Covariate]:
    """`columns` are the labels of the data's series or components."""
    covariates = {}
    for name, value in named_values(given).items():
        if name in RESERVED_ARGUMENTS or not isinstance(name, str):
            raise ValueError(
                f"A covariate cannot be called {name!r}. Give it a name other than {RESERVED_ARGUMENTS}."
            )
        argument, is_shared = f"covariate {name!r}", isinstance(value, Shared)
        value = value.values if is_shared else value
        if isinstance(value, Forcing):
            covariates[name] = _of_forcing(value, name, rows, columns, model)
        elif isinstance(value, Variable):
            covariates[name] = _of_variable(value, argument, rows, columns, model)
        else:
            table = match_rows(read_array(value, argument, not rows.has_own_times), rows, argument)
            covariates[name] = _of_table(table, _holds_integers(as_pandas(value)), argument, columns)
        covariates[name] = replace(covariates[name], is_shared=is_shared)
    return covariates


def _of_table(table: Labelled, is_integer: bool, argument: str, columns: pd.Index | None) -> Covariate:
    if names_series := _shares_labels(table.columns, columns):
        table = Field((), (columns,)).matched(table.rows_first(), argument)
    values, labels = table.values, [table.columns, table.components]
    labels.insert(table.time_axis or 0, table.index)
    return Covariate(
        pt.constant(values),
        values.shape,
        is_integer,
        table.time_axis,
        Dims(tuple(labels)),
        names_series,
        table,
    )


def _of_forcing(
    forcing: Forcing, name: str, rows: Timeline, columns: pd.Index | None, model: pm.Model | None
) -> Covariate:
    argument = f"covariate {name!r}"
    if forcing.table is None:
        covariate = _of_variable(forcing.values, argument, Timeline(None, 0.0, forcing.times), columns, model)
    else:
        covariate = _of_table(forcing.table, _holds_integers(as_pandas(forcing.values)), argument, columns)
    is_integer = covariate.is_integer and forcing.method == "previous"
    return replace(covariate, is_integer=is_integer, time_axis=0, knots=Knots.of(forcing, name, rows))


def _of_variable(
    value: Variable, argument: str, rows: Timeline, columns: pd.Index | None, model: pm.Model | None
) -> Covariate:
    """`pm.set_data` may change its values and labels, so they are checked but not put in order."""
    for source in dict.fromkeys([value, *data_in([value], model)]):
        dims, subject = Dims.of(source, model), f"{source.name!r}, in {argument},"
        own = dims.along(dims.time_axis)
        is_over_time = own is not None and (source is value or len(own) in shape_of(value))
        orders = [row_order(own, replace(rows, is_indexed=False), subject)] if is_over_time else []
        orders += [
            column_order(labels, columns, subject)
            for labels in dims.labels
            if labels is not None and columns is not None and set(labels) == set(columns)
        ]
        if any(order is not None for order in orders):
            raise ValueError(
                f"{subject} has dims whose labels are not those of the data, in the data's order. "
                "Give it the same dims as the series."
            )
    dims, is_known = Dims.of(value, model), isinstance(value, Constant | SharedVariable)
    names_series = _shares_labels(dims.along(0 if dims.time_axis else 1), columns)
    table = read_array(evaluate_once(value), argument) if is_known else None
    return Covariate(value, shape_of(value), "int" in value.dtype, dims.time_axis, dims, names_series, table)


def _shares_labels(own: pd.Index | None, columns: pd.Index | None) -> bool:
    if own is None or columns is None or (is_default(own) and len(own) != len(columns)):
        return False
    return own.is_unique and bool(np.any(own.get_indexer(columns) >= 0))


def _holds_integers(value: Any) -> bool:
    if isinstance(value, pd.DataFrame):
        return all(dtype.kind in "iu" for dtype in value.dtypes)
    if isinstance(value, Mapping | list | tuple | range):
        return all(map(_holds_integers, value.values() if isinstance(value, Mapping) else value))
    dtype = getattr(as_pandas(value), "dtype", None)
    return isinstance(value, numbers.Integral) or getattr(dtype, "kind", "f") in "iu"
