"""The rows that a learner has taken in, and those that follow them.

Rows are kept with time first: `observed` as (row, series, component), `covariates` as (row, series or 1,
column), `times` as numbers, and `labels` if the first rows had them.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pmc_smc.data.blanks import without_blanks
from pmc_smc.data.covariates import named_values
from pmc_smc.data.dates import has_labels
from pmc_smc.data.observed import Labelled, require_counts
from pmc_smc.data.sequel import carries_times, following
from pmc_smc.online.problem import Problem
from pmc_smc.online.table import Rows, Table
from pmc_smc.online.timing import plain_labels, time_columns, timeline_of
from pmc_smc.variables.new_rows import require_known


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
    timeline, rows["times"] = problem.reader.timeline, problem.times[1:]
    if timeline.index is not None and has_labels(timeline.index):
        rows["labels"] = plain_labels(timeline.index)
    return Table().extended(rows)


def new_rows(problem: Problem, past: Table, y_new: Any, covariates: Any, times: Any) -> Rows:
    spec, field, index = problem.spec, problem.reader.layout.observed, None
    is_number = isinstance(y_new, float | int | np.integer) and not field.shape and math.isfinite(y_new)
    if is_number and (not any(spec.description.counted) or (y_new >= 0 and y_new % 1 == 0)):
        # A stream's usual case, where the checks would cost a good share of the filters' time.
        observed = np.full((1, 1, 1), float(y_new))
    else:
        data = field.read(y_new, "`y_new`")
        observed, index = data.values.reshape(len(data.values), problem.n_series, -1), data.index
        counts = np.where(spec.description.counted, observed, 0).reshape(data.values.shape)
        require_counts(replace(data, values=counts), "`y_new`")
        replace(spec, index=index).require_valid(observed.swapaxes(0, 1))
    if spec.timed and times is None and not carries_times(timeline_of(problem, past), index):
        raise ValueError(
            "The model has irregular times. Give those of the new rows in `times`, or as their index."
        )
    return _rows(problem, past, ~np.isnan(observed), covariates, times, index) | {"observed": observed}


def unobserved_rows(problem: Problem, past: Table, count: int, covariates: Any, times: Any) -> Rows:
    """The next `count` rows, to be forecast."""
    shape = (count, problem.n_series, problem.spec.description.n_observed)
    return _rows(problem, past, np.ones(shape, bool), covariates, times) | {
        "observed": np.full(shape, np.nan)
    }


def _rows(
    problem: Problem,
    past: Table,
    seen: np.ndarray,
    covariates: Any,
    times: Any,
    index: pd.Index | None = None,
) -> Rows:
    """All but the observations. `seen` tells the components that are scored or drawn."""
    rows, given = following(timeline_of(problem, past), len(seen), times, index), named_values(covariates)
    require_known(given, [problem.reader])
    values = {
        name: without_blanks(Labelled(values, rows.index), name, problem.spec.description, seen)
        for name, values in problem.covariates.rows(problem.reader.read_covariates(given, rows)).items()
    }
    return {"covariates": _side_by_side(problem, values, len(seen))} | time_columns(past, rows)


def _side_by_side(problem: Problem, values: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    inputs = problem.covariates.inputs
    n_series = problem.n_series if any(known.per_series for known in inputs.values()) else 1
    table = np.empty((count, n_series, sum(known.size for known in inputs.values())))
    for name, known in inputs.items():
        table[..., known.column : known.column + known.size] = np.reshape(
            values[name], (count, -1, known.size)
        )
    return table
