"""The times and labels of new rows, which must follow those that came before."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from pmc_smc.data.dates import DAY, as_dates
from pmc_smc.data.timeline import continue_index, read_timeline
from pmc_smc.online.problem import Problem
from pmc_smc.online.table import Rows, Table
from pmc_smc.variables.state_space import storable

_LABELS_CONSULTED = 30


def index_of(rows: Table, first: int = 0) -> pd.Index:
    """The labels of the rows from `first` on, or else their times."""
    if "labels" in rows:
        return pd.Index(rows["labels"][first:])
    times = rows["times"][first:] if len(rows) else np.zeros(0)
    return pd.Index(times.astype(int) if np.all(times % 1 == 0) else times.copy())


def plain_labels(labels: pd.Index) -> np.ndarray:
    """Labels as dates, durations, numbers or text."""
    dates = as_dates(labels)
    array = (labels if dates is None else storable(dates)).to_numpy()
    return array.astype(str) if array.dtype == object else array


def time_rows(problem: Problem, past: Table, count: int, times: Any, index: pd.Index | None) -> Rows:
    """The `times` of `count` new rows, and their `labels` if rows have any."""
    given = index if times is None else pd.Index(times if np.ndim(times) else [times])
    if given is not None and len(given) != count:
        raise ValueError(
            f"There are {count} new rows but `times` has {len(given)}. Give one for each new row."
        )
    if times is not None and not problem.spec.timed:
        raise ValueError("The model takes each row as one step. Leave out `times`, or build it with times=.")
    rows = {}
    if "labels" in past:
        recent = index_of(past, max(0, len(past) - _LABELS_CONSULTED))
        if index is None and given is not None and (as_dates(given) is None) == (as_dates(recent) is None):
            index = given
        rows["labels"] = _following(recent, index, count, problem.spec.timed)
    elif index is not None and not len(past):
        rows["labels"] = plain_labels(index)
    last = past["times"][-1] if len(past) else problem.times[0]
    if not problem.spec.timed:
        return rows | {"times": last + np.arange(1.0, count + 1)}
    if given is None:
        raise ValueError(
            "The model has irregular times. Give those of the new rows in `times`, or as their index."
        )
    clock = plain_labels(given)
    if clock.dtype.kind == "M" and "labels" in past and past["labels"].dtype.kind == "M":
        # From the first label, so that a time does not depend on the batch that brought it.
        clock = past["times"][0] + (clock - past["labels"][0]) / DAY.to_timedelta64()
    elif clock.dtype.kind == "m":
        clock = clock / DAY.to_timedelta64()
    if clock.dtype.kind not in "iuf" or not np.all(np.diff(clock, prepend=last) > 0) or np.isinf(clock[-1]):
        raise ValueError(
            f"The new times, from {given[0]} on, do not follow the last one, {last:g}. "
            "Give increasing times of the same kind as the model's."
        )
    return rows | {"times": clock.astype(float)}


def _following(recent: pd.Index, index: pd.Index | None, count: int, timed: bool) -> np.ndarray:
    """The labels of new rows, which must come after the `recent` ones."""
    labels = plain_labels(continue_index(recent, len(recent), count) if index is None else index)
    if recent.dtype.kind not in "iufmM":
        return labels.astype(str)
    joined = recent.append(pd.Index(labels))
    tail = joined[len(recent) - 1 :]
    if recent.is_monotonic_increasing and not (
        tail.dtype.kind in "iufmM" and tail.is_monotonic_increasing and tail.is_unique
    ):
        raise ValueError(
            f"The new rows, from {tail[1]} on, do not follow the last one, {tail[0]}. "
            "Send each row once, in order, with labels of the same kind."
        )
    if index is not None and not timed and not _is_even(joined) and _is_even(recent):
        warnings.warn(
            "The labels of the new rows leave a gap, but each row is taken as one step. "
            "Send a row of NaN for each step that was not observed.",
            stacklevel=6,
        )
    return labels


def _is_even(labels: pd.Index) -> bool:
    if len(set(np.diff(labels.to_numpy()).tolist())) <= 1:  # The usual case needs no calendar.
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            read_timeline(None, None, labels)
    except ValueError:
        return False
    return True
