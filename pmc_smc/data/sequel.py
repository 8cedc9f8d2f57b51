"""The times and labels of rows that come after those a model has, in an update or a forecast."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pmc_smc.data.dates import (
    DAY,
    as_dates,
    comparable,
    has_labels,
    in_zone,
    is_increasing,
    kind_of_time,
    on_steady_clock,
    refuse_unread_dates,
    spoken,
    tells_time,
)
from pmc_smc.data.spacing import following_dates
from pmc_smc.data.timeline import (
    Timeline,
    as_numbers,
    read_labels,
    require_even_rows,
    require_increasing,
    usual_gap,
)


def following(past: Timeline, count: int, times: Any = None, index: pd.Index | None = None) -> Timeline:
    """The `count` rows after the `past.length` so far, of which `past` need hold only the latest.

    `times` is the user's argument, and `index` labels their new data. With neither, the past is continued.
    """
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
        clock = pd.Index(later := past.times[-1] + usual_gap(past.times) * np.arange(1, count + 1))
    else:
        later = _as_times(past, clock)
    rows = _labelled(past, count, clock if past.labels_are_times else index)
    is_inferred = given is None and index is None
    return replace(rows, times=later, start=float(past.times[-1]), clock=clock, is_inferred=is_inferred)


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
    rows = replace(past, times=None, start=float(past.length), clock=None, length=count)
    if labels is None:
        labels = continue_index(past.index, count)
        return replace(
            rows, index=labels, is_indexed=past.is_indexed and labels is not None, is_inferred=True
        )
    labels, are_steps = _like(labels, past.index), past.times is None and past.is_checked
    if has_labels(past.index) and (past.is_indexed or kind_of_time(labels) == kind_of_time(past.index)):
        _require_sequel(comparable(past.index), labels, are_steps)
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


def _require_sequel(earlier: pd.Index, labels: pd.Index, are_steps: bool) -> None:
    if kind_of_time(earlier) == "text" or not is_increasing(earlier):
        return
    if isinstance(earlier, pd.DatetimeIndex) and isinstance(labels, pd.DatetimeIndex):
        earlier = in_zone(earlier, labels.tz)
    if kind_of_time(labels) == "text":
        refuse_unread_dates(labels, "The index of the new rows")
    if kind_of_time(labels) != kind_of_time(earlier) or not is_increasing(earlier[-1:].append(labels)):
        raise ValueError(
            f"The new rows' times, from {spoken(labels[0])} on, do not follow the last one, "
            f"{spoken(earlier[-1])}. Give each row once, oldest first, with labels of the same kind."
        )
    joined = earlier.append(labels).rename(earlier.name)
    if are_steps and np.ptp(np.diff(getattr(joined, "asi8", joined))):  # The usual case needs no calendar.
        require_even_rows(joined, "With the new rows, the index", len(earlier))


def _as_times(past: Timeline, clock: pd.Index) -> np.ndarray:
    """Counted from one origin, so that a time does not depend on the batch that brought it."""
    assert past.times is not None
    dates = as_dates(clock)
    if (dates is None) != (past.origin is None):
        if dates is None:
            refuse_unread_dates(clock, "times")
        kinds = ("dates", "numbers") if dates is None else ("numbers", "dates")
        raise TypeError(
            "The model's times are {}, but the new ones are {}. Give the same kind.".format(*kinds)
        )
    if dates is None or past.origin is None:
        times = as_numbers(clock, "times")
    else:
        first, time = past.origin
        steady = on_steady_clock(in_zone(first, dates.tz).append(dates))
        times = time + np.array((steady[1:] - steady[0]) / DAY)
    require_increasing(pd.Index(np.where(np.isfinite(times), times, np.nan)), clock, "times")
    if times[0] <= past.times[-1]:
        raise ValueError(
            f"The new times, from {spoken(clock[0])} on, do not follow the last one, {past.times[-1]:g}. "
            "Give increasing times of the same kind as the model's."
        )
    return times
