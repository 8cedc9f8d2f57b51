"""When each row was observed.

Without `times=`, each row is one step after the last. That is silently wrong for dates with holes
in them, so a dated index is checked against its calendar. With `times=`, the rows may be spaced in
any way; dates and durations are counted in days.
"""

import datetime
import numbers
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pmc_smc.data.dates import (
    DAY,
    as_dates,
    describe_row,
    names_time,
    on_steady_clock,
    refuse_unread_dates,
)
from pmc_smc.data.spacing import find_holidays, find_spacing, following_dates

_PACKAGE = str(Path(__file__).parents[1])
_INDEX = "The data's index"


@dataclass(frozen=True, eq=False)
class Timeline:
    """The rows' `times` (None for 1..T), the time `start` of x_0, and the `index` that labels output."""

    times: np.ndarray | None
    start: float
    index: pd.Index | None


def read_timeline(times: Any, t0: Any, index: pd.Index | None) -> Timeline:
    """The timeline for the user's `times=` and `t0=`, and the index of the data if it has one."""
    word = times if isinstance(times, str) else None
    if word not in (None, "rows", "index"):
        raise ValueError(f'times={word!r} is not understood. Give one time per row, "rows" or "index".')
    if times is None or word == "rows":
        if t0 is not None and t0 != 0:
            raise ValueError(f"t0={t0!r} has no meaning when rows are steps 1, 2, ... Give times= as well.")
        if times is None and index is not None:
            _require_even_rows(index)
        return Timeline(None, 0.0, index)
    if word is None:
        labels = _read_labels(times, index)
        return Timeline(*_read_times(labels, t0, "times"), labels if index is None else index)
    if index is None:
        raise ValueError(
            'times="index" needs labelled data, but these have no index. '
            "Give a pandas or xarray object, or the times themselves."
        )
    return Timeline(*_read_times(index, t0, _INDEX), index)


def continue_index(index: pd.Index | None, length: int, steps: int) -> pd.Index:
    """Labels for the `steps` rows after the first `length`; row numbers if the labels have no sequel."""
    row_numbers = pd.RangeIndex(length + 1, length + 1 + steps)
    if index is None:
        return row_numbers
    dates = as_dates(index)
    if isinstance(index, pd.RangeIndex):
        first = index[-1] + index.step
        following = pd.RangeIndex(first, first + steps * index.step, index.step)
    elif isinstance(index, pd.PeriodIndex) and length == 1:
        following = pd.period_range(index[-1] + 1, periods=steps)
    elif dates is not None and _is_increasing(dates):
        following = following_dates(dates, steps)
        if isinstance(index, pd.PeriodIndex):
            following = following.to_period(index.freq)
    elif index.dtype.kind in "iufm" and _is_increasing(index):
        gaps = np.sort(np.diff(index.to_numpy()))
        unit = DAY.to_timedelta64() if index.dtype.kind == "m" else 1
        gap = gaps[(gaps.size - 1) // 2] if gaps.size else unit
        following = pd.Index(index.to_numpy()[-1] + gap * np.arange(1, steps + 1))
    else:
        following = row_numbers
    return following.rename(index.name)


def _read_labels(times: Any, index: pd.Index | None) -> pd.Index:
    shape = np.asarray(times, dtype=object).shape
    if len(shape) != 1 or shape == (0,):
        raise ValueError(f"times has shape {shape}. Give a flat sequence with one time per row.")
    if index is not None and len(times) != len(index):
        raise ValueError(
            f"The data have {len(index)} rows but times has {len(times)}. Give one time per row."
        )
    labels = pd.Series(times if isinstance(times, pd.Series | pd.Index | list) else np.asanyarray(times))
    return pd.Index(labels.infer_objects(), copy=True, tupleize_cols=False)


def _read_times(labels: pd.Index, t0: Any, subject: str) -> tuple[np.ndarray, float]:
    """Increasing times as numbers, and the time of x_0 on the same scale."""
    dates = as_dates(labels)
    if dates is not None:
        _require_increasing(dates, labels, subject)
        times, start = _days_since(dates, t0), 0.0
    else:
        times = _as_numbers(labels, subject)
        _require_increasing(pd.Index(np.where(np.isfinite(times), times, np.nan)), labels, subject)
        start = _default_start(times) if t0 is None else _read_start(t0, labels)
    if not -np.inf < start < times[0]:
        raise ValueError(
            f"t0={t0} is not a time before the first observation, {describe_row(0, labels)}. "
            "The state starts unobserved at t0, so give an earlier one or leave it out."
        )
    return times, start


def _as_numbers(labels: pd.Index, subject: str) -> np.ndarray:
    if labels.dtype.kind == "m":
        return np.array(pd.to_timedelta(labels.to_numpy()) / DAY)
    if labels.dtype.kind not in "iuf":
        for row, label in enumerate(labels):
            if not isinstance(label, numbers.Number) and pd.isna(label) is not True:
                raise TypeError(
                    f"{subject} must hold numbers, dates or durations, but row {row} is {label!r}. "
                    "Convert it with pd.to_numeric, or pd.to_datetime and the dates' format."
                )
    return labels.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)


def _default_start(times: np.ndarray) -> float:
    """Zero for times that seem to count from it, such as 1, 2, 4; one usual gap earlier for years."""
    gaps = np.diff(times)
    if times[0] > 0 and (gaps.size == 0 or times[0] <= 10 * gaps.max()):
        return 0.0
    return float(times[0] - _median_gap(times))


def _median_gap(times: np.ndarray) -> float:
    return float(np.median(np.diff(times))) if times.size > 1 else 1.0


def _read_start(t0: Any, labels: pd.Index) -> float:
    if isinstance(t0, datetime.timedelta | np.timedelta64):
        if labels.dtype.kind == "m":
            return pd.Timedelta(t0) / DAY
    elif isinstance(t0, numbers.Number):
        return float(t0)  # type: ignore[arg-type]
    raise TypeError(f"t0={t0!r} is not of the same kind as the times. Give a number.")


def _days_since(dates: pd.DatetimeIndex, t0: Any) -> np.ndarray:
    clock = on_steady_clock(dates)
    days = np.array((clock - clock[0]) / DAY)
    if t0 is None:
        return days + _median_gap(days)
    start = as_dates(pd.Index([t0]))
    if start is None:
        raise TypeError(f"The times are dates but t0={t0!r} is not. Give a date, such as '2020-01-31'.")
    if start.tz is not None and dates.tz is None:
        raise TypeError(f"t0={t0} has a time zone but the times have none. Give t0 without one.")
    start = start.tz_localize(dates.tz) if start.tz is None else start.tz_convert(dates.tz)
    lead = on_steady_clock(start.append(dates[:1]))
    return days + (lead[1] - lead[0]) / DAY


def _is_increasing(index: pd.Index) -> bool:
    return index.is_monotonic_increasing and index.is_unique and not index.hasnans


def _require_increasing(times: pd.Index, labels: pd.Index, subject: str) -> None:
    if _is_increasing(times):
        return
    if times.hasnans:
        row = describe_row(int(times.isna().argmax()), labels)
        raise ValueError(f"{subject} has a missing or infinite time at {row}. Give its time or drop the row.")
    before = int(np.argmax(times[1:] <= times[:-1]))
    earlier, later = describe_row(before, labels), describe_row(before + 1, labels)
    if times[before] == times[before + 1]:
        raise ValueError(
            f"{subject} repeats a time: {later} is the same as {earlier}. "
            "Merge or drop the repeats, or give several series as a panel."
        )
    raise ValueError(
        f"{subject} is not in order: {later} is earlier than {earlier}. "
        "Sort the rows from oldest to newest, as .sort_index() does."
    )


def _require_even_rows(index: pd.Index) -> None:
    """Refuse an index which says that its rows are not consecutive steps."""
    dates = as_dates(index)
    if dates is not None:
        _require_increasing(dates, index, _INDEX)
        spacing = find_spacing(dates)
        holidays = find_holidays(spacing)
        _require_no_holes(np.where(holidays, 1, spacing.gaps), index)
        if holidays.any():
            warnings.warn(
                "The dates look like trading days, with the first holiday after "
                f"{describe_row(int(holidays.argmax()), index)}. Rows are taken as consecutive steps. "
                'Pass times="rows" to silence this.',
                UserWarning,
                skip_file_prefixes=(_PACKAGE,),
            )
    elif index.dtype.kind not in "iufm":
        refuse_unread_dates(index, _INDEX)
    elif index.dtype.kind == "m" or names_time(index.name):
        times = _as_numbers(index, _INDEX)
        _require_increasing(pd.Index(times), index, _INDEX)
        gaps = np.diff(times) / _median_gap(times)
        # Decimal years such as 1990.083, 1990.167 are even, though they were printed rounded.
        _require_no_holes(np.round(gaps, 1 if index.dtype.kind == "f" else 6), index)
    elif index.dtype.kind != "f" and len(index) > 2 and _is_increasing(index):
        # Other integers may be mere labels, unless they look like a count with rows dropped.
        gaps = np.diff(index.to_numpy())
        if not np.any(gaps % gaps.min()):
            _require_no_holes(gaps / gaps.min(), index)


def _require_no_holes(gaps: np.ndarray, index: pd.Index) -> None:
    if np.all(gaps == 1):
        return
    # Where rows are only roughly even, a missing row is more telling than the first slight wobble.
    before = int(np.argmax(gaps > 1.5 if gaps.max() > 1.5 else gaps != 1))
    raise ValueError(
        f"{_INDEX} is not evenly spaced: it jumps from {describe_row(before, index)} to "
        f"{describe_row(before + 1, index)}. Reindex the data so that the gaps are rows of NaN, "
        'or pass times="index" and use dt in the transition, '
        'or pass times="rows" to take each row as one step.'
    )
