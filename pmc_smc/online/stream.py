"""The rows that a learner has taken in, and those that follow them.

Rows are kept with time first: `observed` as (row, series, component), `covariates` as (row, series or 1,
column), `times` as numbers, for each series if they have their own, and `labels` if the first rows had them.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pmc_smc.data.blanks import without_blanks
from pmc_smc.data.clock.panel import require_started
from pmc_smc.data.clock.sequel import carries_times
from pmc_smc.data.clock.timeline import Timeline
from pmc_smc.data.covariates import named_values
from pmc_smc.data.dates import has_labels
from pmc_smc.data.observed import Labelled, require_counts
from pmc_smc.online.problem import Problem
from pmc_smc.online.table import RowStore
from pmc_smc.online.timing import plain_labels, stored_times, time_columns, timeline_of
from pmc_smc.variables.new_rows import require_known


def model_rows(problem: Problem) -> RowStore:
    """The rows that the model itself observes."""
    if not problem.is_observed:
        return RowStore()
    observed, timeline = problem.term.observed.swapaxes(0, 1), problem.reader.timeline
    rows = {"observed": observed, "covariates": problem.covariates.own_table(len(observed), problem.n_series)}
    rows["times"] = stored_times(timeline)
    if timeline.index is not None and has_labels(timeline.index):
        rows["labels"] = plain_labels(timeline.index)
    return RowStore().extended(rows)


def new_rows(
    problem: Problem, past: RowStore, y_new: Any, covariates: Any = None, times: Any = None
) -> tuple[Problem, RowStore]:
    """The rows with the new ones, and the problem as it must be to take them."""
    spec, data = problem.spec, problem.reader.layout.observed.read(y_new, "`y_new`")
    observed, index = data.values.reshape(len(data.values), problem.n_series, -1), data.index
    if any(spec.description.counted):
        counts = np.where(spec.description.counted, observed, 0).reshape(data.values.shape)
        require_counts(replace(data, values=counts), "`y_new`")
    if spec.description.inseparable:
        replace(spec, index=index).require_valid(observed.swapaxes(0, 1))
    own = problem.reader.timeline
    if (
        own.times is not None
        and times is None
        and (own.has_own_times or not carries_times(timeline_of(problem, past), index))
    ):
        raise ValueError(
            "The model has irregular times. Give those of the new rows in `times`, or as their index."
        )
    return _extended(problem, past, observed, covariates, times, index, is_forecast=False)


def unobserved_rows(
    problem: Problem, past: RowStore, count: int, covariates: Any = None, times: Any = None
) -> tuple[Problem, RowStore]:
    """As `new_rows`, for `count` rows that are to be forecast."""
    unseen = np.full((count, problem.n_series, problem.spec.description.n_observed), np.nan)
    return _extended(problem, past, unseen, covariates, times, None, is_forecast=True)


def _extended(
    problem: Problem,
    past: RowStore,
    observed: np.ndarray,
    covariates: Any,
    times: Any,
    index: pd.Index | None,
    is_forecast: bool,
) -> tuple[Problem, RowStore]:
    reader, count = problem.reader, len(observed)
    if times is None and index is None and not (problem.spec.timed or "labels" in past):
        if (
            covariates is None and not problem.spec.description.covariates
        ):  # A plain stream, with nothing to read.
            steps = np.arange(len(past) + 1.0, len(past) + count + 1)
            return problem, past.extended(
                {"observed": observed, "covariates": np.empty((count, 1, 0)), "times": steps}
            )
        timeline = Timeline(None, len(past), None, length=count, first=len(past))  # Nothing to check.
    else:
        timeline = reader.following(timeline_of(problem, past), count, times, index)
    needed = ~np.isnan(observed) | is_forecast  # The components that are scored or drawn.
    moves: Any = True
    if problem.spec.timed:
        grid = timeline.grid(count)
        moves = np.diff(np.atleast_2d(grid)).T > 0
        if not (is_forecast or moves.all()):
            require_started(timeline, needed, "`y_new`")
            problem.spec.require_exposure(needed.swapaxes(0, 1), grid)
    require_known(given := named_values(covariates), [reader])
    new = reader.read_covariates(given, timeline)
    values = {
        name: without_blanks(Labelled(values, timeline.index), name, problem.spec.description, needed, moves)
        for name, values in problem.covariates.rows(new).items()
    }
    columns = {"observed": observed, "covariates": problem.covariates.table(values, count, problem.n_series)}
    problem = problem.forced_by(new, None if is_forecast else past)
    for knots in problem.spec.layout.knots.values():
        knots.require_cover(timeline.grid(count))
    rows = past.extended(columns | time_columns(past, timeline))
    return problem.suited_to(rows, len(past)), rows
