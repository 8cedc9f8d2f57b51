"""The times and labels of rows that come after those a model has, in an update or a forecast."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pmc_smc.data.clock.panel import by_series, has_own_times, own_labels, padded
from pmc_smc.data.clock.spacing import following_dates
from pmc_smc.data.clock.timeline import (
    Timeline,
    from_start,
    read_labels,
    require_even_rows,
    require_increasing,
    usual_gap,
)
from pmc_smc.data.dates import (
    DAY,
    as_dates,
    comparable,
    has_labels,
    in_zone,
    is_increasing,
    kind_of_time,
    refuse_unread_dates,
    spoken,
    tells_time,
)


def following(
    past: Timeline,
    count: int,
    times: Any = None,
    index: pd.Index | None = None,
    series: pd.Index | None = None,
) -> Timeline:
    """The `count` rows after the `past.length` so far, of whose labels `past` need hold only the latest.

    `times` is the user's argument, `index` labels their new data, and `series` a panel's series. With neither
    `times` nor `index`, the past is continued.
    """
    if past.has_own_times:
        return _following_each(past, count, times, series)
    given = None if times is None else read_labels(times if np.ndim(times) else [times])
    if given is not None and len(given) != count:
        raise ValueError(f"There are {count} new rows but `times` has {len(given)}. Give one for each.")
    index = index if has_labels(index) else None
    if past.times is None:
        if given is not None and index is not None and not comparable(given).equals(comparable(index)):
            raise ValueError("`times` differs from the index of the new rows. Leave one of them out.")
        return _labelled(past, count, given if index is None else index)

    if given is None and carries_times(past, index):
        given = index
    clock = (
        continue_index(past.clock, count) if given is None else _like(given, past.origin and past.origin[0])
    )
    if clock is None:
        clock = pd.Index(later := _continued(past.times, count))
    else:
        later = _as_times(past, clock, past.times)
    rows = _labelled(past, count, clock if past.labels_are_times else index)
    start, is_inferred = np.maximum(past.times[-1], past.start), given is None and index is None
    return replace(rows, times=later, start=start, clock=clock, is_inferred=is_inferred)


def _following_each(past: Timeline, count: int, times: Any, series: pd.Index | None) -> Timeline:
    """Where each series has its own times. One that has fewer new ones stands still after its last."""
    assert past.times is not None
    grid = from_start(past.start, past.times)
    if times is None:
        later = [_continued(own[1:], count) for own in grid]
    else:
        is_one_each = count == 1 and (isinstance(times, Mapping) or np.size(times) == len(grid) > 1)
        if is_one_each:
            times = [np.ravel([time]) for time in by_series(times, series, "`times`")]
        shared = None if has_own_times(times) else read_labels(times if np.ndim(times) else [times])
        labels = own_labels(times, series) if shared is None else [shared] * len(grid)
        if len(labels) != len(grid) or max(map(len, labels)) != count:
            raise ValueError(
                f"There are {count} new rows of {len(grid)} series. Give `times` for each series, with NaN "
                "where it has no row."
            )
        later = [
            np.zeros(0) if each.isna().all() else _as_times(past, each, own)
            for each, own in zip(labels, grid, strict=True)
        ]
    return replace(past, times=padded(later, count), start=grid[:, -1], length=count, first=past.length)


def _continued(times: np.ndarray, count: int) -> np.ndarray:
    return times[-1] + usual_gap(times) * np.arange(1, count + 1)


def carries_times(past: Timeline, index: pd.Index | None) -> bool:
    """Whether the index of new data gives their times, and not just labels or row numbers."""
    if index is None or not has_labels(index):
        return False
    is_numbering = isinstance(index, pd.RangeIndex) and not tells_time(index)
    return past.labels_are_times or not (past.is_indexed or is_numbering)


def continue_index(index: pd.Index | None, steps: int) -> pd.Index | None:
    """Labels for the next `steps` rows, if these have a sequel."""
    if index is None:
        return None
    index = index.unique() if index.has_duplicates and index.is_monotonic_increasing else index
    dates = as_dates(index)
    if isinstance(index, pd.RangeIndex):
        first = index[-1] + index.step
        later = pd.RangeIndex(first, first + steps * index.step, index.step)
    elif isinstance(index, pd.PeriodIndex) and len(index) == 1:
        later = pd.period_range(index[-1] + 1, periods=steps)
    elif dates is not None and is_increasing(dates):
        later = following_dates(dates, steps)
        if isinstance(index, pd.PeriodIndex):
            later = later.to_period(index.freq)
    elif index.dtype.kind in "iufm" and is_increasing(index):
        labels = index.to_numpy()
        gap = DAY.to_timedelta64() if index.dtype.kind == "m" and len(index) == 1 else usual_gap(labels)
        later = pd.Index(labels[-1] + gap * np.arange(1, steps + 1))
    else:
        return None
    return later.rename(index.name)


def _labelled(past: Timeline, count: int, labels: pd.Index | None) -> Timeline:
    """The new rows as steps, under these labels or under the sequel of the past ones."""
    rows = replace(
        past,
        times=None,
        start=np.maximum(past.length, past.start),
        clock=None,
        length=count,
        first=past.length,
    )
    if labels is None:
        labels = continue_index(past.index, count)
        return replace(
            rows, index=labels, is_indexed=past.is_indexed and labels is not None, is_inferred=True
        )
    labels, are_steps = _like(labels, past.index), past.times is None and past.is_checked
    if has_labels(past.index) and (past.is_indexed or kind_of_time(labels) == kind_of_time(past.index)):
        _require_sequel(comparable(past.index), labels, are_steps, ties=past.times is not None)
    elif are_steps:
        require_even_rows(labels, "The index of the new rows")
    return replace(rows, index=labels, is_indexed=past.is_indexed or past.times is None)


def _like(labels: pd.Index, earlier: pd.Index | None) -> pd.Index:
    """Dates in the zone of the earlier ones."""
    dates, known = as_dates(labels), None if earlier is None else as_dates(earlier)
    if dates is None or known is None or known.tz is None:
        return labels if dates is None else dates
    if dates.tz is None:
        return in_zone(known[-1:].tz_localize(None).append(dates), known.tz)[1:]
    return in_zone(dates, known.tz)


def _require_sequel(earlier: pd.Index, labels: pd.Index, are_steps: bool, ties: bool) -> None:
    earlier, labels = (earlier.unique(), labels.unique()) if ties else (earlier, labels)
    if kind_of_time(earlier) == "text" or not is_increasing(earlier):
        return
    if isinstance(earlier, pd.DatetimeIndex) and isinstance(labels, pd.DatetimeIndex):
        earlier = in_zone(earlier, labels.tz)
    if kind_of_time(labels) == "text":
        refuse_unread_dates(labels, "The index of the new rows")
    if kind_of_time(labels) != kind_of_time(earlier) or not is_increasing(
        labels if ties and labels[0] == earlier[-1] else earlier[-1:].append(labels)
    ):
        raise ValueError(
            f"The new rows' times, from {spoken(labels[0])} on, do not follow the last one, "
            f"{spoken(earlier[-1])}. Give each row once, oldest first, with labels of the same kind."
        )
    joined = earlier.append(labels).rename(earlier.name)
    if are_steps and np.ptp(np.diff(getattr(joined, "asi8", joined))):  # The usual case needs no calendar.
        require_even_rows(joined, "With the new rows, the index", len(earlier))


def _as_times(past: Timeline, clock: pd.Index, earlier: np.ndarray) -> np.ndarray:
    """A row at the time of the last was sent twice, unless it is the first or rows have had replicates."""
    times = past.on_clock(clock, "the new times")
    require_increasing(pd.Index(np.where(np.isfinite(times), times, np.nan)), clock, "times", ties=True)
    may_tie = times[0] == earlier[-1] and (not past.length or _has_replicates(earlier[past.has_own_times :]))
    if times[0] <= earlier[-1] and not may_tie:
        raise ValueError(
            f"The new times, from {spoken(clock[0])} on, do not follow the last one, {earlier[-1]:g}. "
            "Give each row once, oldest first, and the replicates of one time together."
        )
    return times


def _has_replicates(times: np.ndarray) -> bool:
    return len(np.unique(times)) < len(times)
