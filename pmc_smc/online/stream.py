"""Read new rows as people send them: one at a time or in a batch, bare or labelled.

Rows are kept with time first: `observed` as (row, series, component), `covariates` as (row, series or 1,
column), `times` as numbers, and `labels` if the first rows had them.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pmc_smc.data.dates import is_default
from pmc_smc.data.observed import Labelled, read_array, read_covariate, require_counts
from pmc_smc.online.problem import Problem
from pmc_smc.online.table import Rows, Table
from pmc_smc.online.timing import plain_labels, time_rows


def model_rows(problem: Problem) -> Table:
    """The rows that the model itself observes."""
    if not problem.is_observed:
        return Table()
    observed, inputs = problem.term.observed.swapaxes(0, 1), problem.covariates.inputs
    values = {
        name: v.swapaxes(0, 1) if inputs[name].per_series else v
        for name, v in problem.covariates.values.items()
    }
    rows = {"observed": observed, "covariates": _side_by_side(problem, values, len(observed))}
    labels, rows["times"] = problem.labels.index, problem.times[1:]
    if not (is_default(labels) or labels.equals(pd.RangeIndex(1, len(labels) + 1))):
        rows["labels"] = plain_labels(labels)
    return Table().extended(rows)


def new_rows(problem: Problem, past: Table, y_new: Any, covariates: Any, times: Any) -> Rows:
    spec, labels = problem.spec, problem.labels
    cell = (problem.n_series,) * spec.is_panel + spec.row_shape
    is_number = isinstance(y_new, float | int | np.integer) and not cell and math.isfinite(y_new)
    if is_number and (not any(spec.description.counted) or (y_new >= 0 and y_new % 1 == 0)):
        # A stream's usual case, where the checks would cost a good share of the filters' time.
        observed = np.full((1, 1, 1), float(y_new))
        return unobserved_rows(problem, past, 1, covariates, times) | {"observed": observed}
    data = read_array(_as_batch(y_new, cell), "`y_new`")
    columns = next(iter((labels.series | labels.observation).values()), None)
    observed = _time_first(data, cell, spec.is_panel, columns, "`y_new`")
    observed = observed.reshape(len(observed), problem.n_series, -1)
    counts = np.where(spec.description.counted, observed, 0)
    require_counts(Labelled(counts.squeeze((1, 2)) if not cell else counts, data.index), "`y_new`")
    replace(spec, index=data.index).require_valid(observed.swapaxes(0, 1))
    index = None if data.index is None or is_default(data.index) else data.index
    return unobserved_rows(problem, past, len(observed), covariates, times, index) | {"observed": observed}


def unobserved_rows(
    problem: Problem, past: Table, count: int, covariates: Any, times: Any, index: pd.Index | None = None
) -> Rows:
    """The next `count` rows, with nothing observed."""
    if covariates is not None and not isinstance(covariates, Mapping | pd.DataFrame | pd.Series):
        raise TypeError("`covariates` must name its values. Give a dict or a DataFrame of the new rows.")
    values, series = {}, next(iter(problem.labels.series.values()), None)
    given = {} if covariates is None else dict(covariates.items())
    for name, value in problem.covariates.resolve(given).items():
        known, argument = problem.covariates.inputs[name], f"covariate {name!r}"
        cell = (problem.n_series,) * known.per_series + known.shape
        read = read_covariate(_as_batch(value, cell), name, index, "`y_new`")
        values[name] = _time_first(
            read, cell, known.per_series, series if known.per_series else None, argument
        )
        if len(values[name]) != count:
            raise ValueError(
                f"There are {count} new rows but {argument} has {len(values[name])}. Give one for each."
            )
    observed = np.full((count, problem.n_series, problem.spec.description.n_observed), np.nan)
    rows = {"observed": observed, "covariates": _side_by_side(problem, values, count)}
    return rows | time_rows(problem, past, count, times, index)


def _as_batch(data: Any, cell: tuple[int, ...]) -> Any:
    """One row as a batch of one. A row has the shape `cell`."""
    if isinstance(data, Mapping):
        return pd.DataFrame([data]) if all(np.ndim(value) == 0 for value in data.values()) else data
    if isinstance(data, pd.Series) and len(cell) == 1 and cell != (1,):
        return data.to_frame().T
    if not pd.api.types.is_list_like(data) or getattr(data, "ndim", 1) == 0:
        return (
            [np.asarray(data)[()]] if cell in ((), (1,)) or not pd.isna(data) else np.full((1, *cell), np.nan)
        )
    return data


def _time_first(
    data: Labelled, cell: tuple[int, ...], by_series: bool, columns: Any, argument: str
) -> np.ndarray:
    values = data.values
    if values.shape == cell and data.time_axis is None:
        return values[None]
    in_panel_order = by_series and values.ndim > 1 and data.time_axis is None and len(values) == cell[0]
    if data.time_axis == 1 or in_panel_order:
        values = values.swapaxes(0, 1)
    if isinstance(columns, pd.Index) and data.columns is not None and not is_default(data.columns):
        if absent := [name for name in columns if name not in data.columns]:
            raise ValueError(
                f"{argument} lacks {absent}. Give every column, with NaN where it was not observed."
            )
        values = values[:, data.columns.get_indexer(columns)]
    if values.shape[1:] != cell and {values.shape[1:], cell} != {(), (1,)}:
        raise ValueError(
            f"{argument} has shape {data.values.shape}, but one row has shape {cell}. "
            "Give one row, or a batch that is laid out like the model's own data."
        )
    return values


def _side_by_side(problem: Problem, values: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    inputs = problem.covariates.inputs
    n_series = problem.n_series if any(known.per_series for known in inputs.values()) else 1
    table = np.empty((count, n_series, sum(known.size for known in inputs.values())))
    for name, known in inputs.items():
        table[..., known.column : known.column + known.size] = np.reshape(
            values[name], (count, -1, known.size)
        )
    return table
