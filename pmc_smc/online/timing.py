"""A learner's times and labels, as the columns of its table. Dates are kept on the local clock."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pmc_smc.data.clock.timeline import Timeline
from pmc_smc.data.dates import as_dates, comparable, in_zone, storable
from pmc_smc.online.problem import Problem
from pmc_smc.online.table import Rows, RowStore

_LABELS_CONSULTED = 30  # Enough to tell a calendar, and few enough that an update takes constant time.


def index_of(rows: RowStore, first: int = 0) -> pd.Index:
    """The labels of the rows from `first` on, or else their times."""
    if "labels" in rows:
        return pd.Index(rows.between("labels", first))
    times = rows.between("times", first) if len(rows) else np.zeros(0)
    if times.ndim > 1:
        return pd.Index(rows.numbers[len(rows.numbers) - len(times) :] + 1)
    return pd.Index(times.astype(int) if np.all(times % 1 == 0) else times.copy())


def plain_labels(labels: pd.Index) -> np.ndarray:
    """Labels as dates, durations, numbers or text."""
    array = storable(comparable(labels)).to_numpy()
    return array.astype(str) if array.dtype == object else array


def timeline_of(problem: Problem, past: RowStore) -> Timeline:
    """The latest of the `past` rows. They may have come from a checkpoint, and not from the model."""
    own, first = problem.reader.timeline, max(0, len(past) - _LABELS_CONSULTED)
    before = problem.grid[:, :1] if own.has_own_times else problem.times[:1]
    times = None if own.times is None else past["times"].T if len(past) else before
    if "labels" not in past:
        return replace(own, times=times, index=None, clock=None, is_indexed=False, length=len(past))
    index, origin = _like_own(past.between("labels", first), own), own.origin
    is_clock = own.labels_are_times or not problem.is_observed
    if is_clock and origin and isinstance(index, pd.DatetimeIndex):
        origin = _like_own(past["labels"][:1], own), past["times"][0]
    return replace(
        own,
        times=times,
        index=index,
        clock=index if is_clock else None,
        origin=origin,
        is_indexed=own.is_indexed or (times is None and not problem.is_observed),
        length=len(past),
    )


def _like_own(labels: np.ndarray, own: Timeline) -> pd.Index:
    """Stored labels, with the name and the time zone of the model's."""
    if own.index is None:
        return pd.Index(labels)
    index, dates = pd.Index(labels, name=own.index.name), as_dates(own.index)
    return (
        index if dates is None or dates.tz is None or labels.dtype.kind != "M" else in_zone(index, dates.tz)
    )


def stored_times(rows: Timeline) -> np.ndarray:
    return rows.grid(rows.length)[:, 1:].T if rows.has_own_times else rows.row_times(rows.length)


def time_columns(past: RowStore, rows: Timeline) -> Rows:
    """The `times` of new rows, and their `labels` if rows have any."""
    steps = len(past) + np.arange(1, rows.length + 1)
    columns = {"times": stored_times(rows)}
    if "labels" in past or (not len(past) and rows.index is not None and not rows.is_inferred):
        labels = steps if rows.index is None else plain_labels(rows.index)
        is_text = "labels" in past and past["labels"].dtype.kind in "UO"
        last = past["labels"][-1:] if "labels" in past else labels
        if not is_text and (labels.dtype.kind in "iuf") != (last.dtype.kind in "iuf"):
            raise ValueError(
                f"The new rows' labels, from {labels[0]} on, do not follow the last one, {last[-1]}. "
                "Give labels of the same kind, or none."
            )
        columns["labels"] = labels.astype(str) if is_text else labels
    return columns


def on_local_clock(problem: Problem, rows: RowStore) -> RowStore:
    """Release 0.1.0 stored labels in UTC if the model's own ran through an hour that the clocks repeat."""
    index = problem.reader.timeline.index
    dates = None if index is None or "labels" not in rows else as_dates(index)
    if dates is None or dates.tz is None or rows["labels"][0] != dates[0].tz_convert(None):
        return rows
    if dates.tz_localize(None).is_unique or rows["labels"][0] == dates[0].tz_localize(None):
        return rows
    labels = plain_labels(pd.DatetimeIndex(rows["labels"], tz="UTC").tz_convert(dates.tz))
    return replace(rows, buffers={**rows.buffers, "labels": labels})
