"""When each row was observed.

Without `times=`, each row is one step after the last. That is silently wrong for dates with holes
in them, so a dated index is checked against its calendar. With `times=`, the rows may be spaced in
any way; dates and durations are counted in days. Rows that come later are held to the same rules.
"""

import datetime
import numbers
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pmc_smc.data.clock.spacing import find_holidays, find_spacing
from pmc_smc.data.dates import (
    DAY,
    as_dates,
    comparable,
    describe_row,
    has_labels,
    in_zone,
    is_increasing,
    on_steady_clock,
    refuse_unread_dates,
    tells_time,
)
from pmc_smc.data.observed import as_pandas

_PACKAGE = str(Path(__file__).parents[2])
_INDEX = "The data's index"
_LARGEST_ROW_NUMBER = 1_000  # Integers that fall to below this may be the row numbers of a reversed frame.


@dataclass(frozen=True, eq=False)
class Timeline:
    """The rows' `times` (None for 1..T), the time `start` before them, and the `index` that labels output.

    In a panel, `start` may have one entry for each series, and `times` one row.
    """

    times: np.ndarray | None
    start: Any
    index: pd.Index | None
    clock: pd.Index | None = None  # What `times` were read from. It may be the `index` itself.
    origin: tuple[pd.DatetimeIndex, float] | None = None  # One date and its time, if the clock holds dates.
    is_indexed: bool = False  # The data came with the `index`, so any labelled covariate must have it too.
    is_checked: bool = True  # Not so under times="rows".
    is_inferred: bool = False  # The labels were continued from earlier ones.
    length: int = 0  # Of rows that follow others. A model's own are counted by its data.
    first: int = 0  # How many rows came before.

    @property
    def labels_are_times(self) -> bool:
        return self.clock is not None and self.clock is self.index

    @property
    def keys(self) -> pd.Index | None:
        """The labels by which covariates are matched to the rows."""
        return self.index if self.is_indexed or self.clock is None else self.clock

    @property
    def has_own_times(self) -> bool:
        return self.times is not None and self.times.ndim == 2

    def row_times(self, n_rows: int) -> np.ndarray:
        return self.first + np.arange(1.0, n_rows + 1) if self.times is None else self.times

    def grid(self, n_rows: int) -> np.ndarray:
        """The time of x_0, then of each row. It stands still where a series has not begun or has ended."""
        return from_start(self.start, self.row_times(n_rows))

    def on_clock(self, labels: pd.Index, subject: str) -> np.ndarray:
        """Other times, as numbers on the scale of these."""
        dates = as_dates(labels)
        if dates is None:
            refuse_unread_dates(labels, subject)
        if (dates is None) != (self.origin is None):
            own, other = ("dates", "numbers") if dates is None else ("numbers", "dates")
            cure = 'Give the same kind, or build the model with times="index" to count in days.'
            raise TypeError(f"The model's times are {own}, but {subject} are {other}. {cure}")
        if dates is None or self.origin is None:
            return as_numbers(labels, subject)
        first, time = self.origin
        dates = dates if first.tz is None else in_zone(dates, first.tz)
        steady = on_steady_clock(in_zone(first, dates.tz).append(dates))
        return time + np.array((steady[1:] - steady[0]) / DAY)

    def require_numbered_rows(self, t0: Any) -> None:
        """Without `times`, `t0` counts in rows, which labels could make it seem not to."""
        if self.is_indexed and not np.array_equal(self.index, np.arange(len(self.keys)) + 1):  # type: ignore[arg-type]
            raise ValueError(f"t0={t0!r} has no meaning when labelled rows are steps. Give times= as well.")


def from_start(start: Any, times: np.ndarray) -> np.ndarray:
    grid = np.empty((*np.broadcast_shapes(np.shape(start), times.shape[:-1]), 1 + times.shape[-1]))
    grid[..., 0], grid[..., 1:] = start, times
    return np.fmax.accumulate(grid, axis=-1)


def read_timeline(times: Any, t0: Any, index: pd.Index | None) -> Timeline:
    """The timeline for the user's `times=` and `t0=`, and the index of the data if it has one."""
    word = times if isinstance(times, str) else None
    if word not in (None, "rows", "index"):
        raise ValueError(f'times={word!r} is not understood. Give one time per row, "rows" or "index".')
    steps = Timeline(None, 0.0, index, is_indexed=has_labels(index), is_checked=word != "rows")
    if times is None or word == "rows":
        if times is None and index is not None:
            require_even_rows(index)
        if t0 is None or t0 == 0:
            return steps
        steps.require_numbered_rows(t0)
        return replace(steps, start=_read_times(pd.Index([1]), t0, "times")[1])
    clock = read_labels(times) if word is None else index
    if clock is None:
        raise ValueError(
            'times="index" needs labelled data, but these have no index. '
            "Give a pandas or xarray object, or the times themselves."
        )
    if index is not None and len(clock) != len(index):
        raise ValueError(
            f"The data have {len(index)} rows but times has {len(clock)}. Give one time per row."
        )
    if index is not None and clock is not index and tells_time(index):
        require_increasing(comparable(index), index, _INDEX, ties=True)
    numbers, start = _read_times(clock, t0, "times" if word is None else _INDEX)
    origin = None if (dates := as_dates(clock)) is None else (dates[:1], float(numbers[0]))
    index = clock if index is None else index
    clock = index if index.equals(clock) else clock
    return replace(steps, times=numbers, start=start, index=index, clock=clock, origin=origin)


def read_labels(times: Any) -> pd.Index:
    times = as_pandas(times)
    shape = np.asarray(times, dtype=object).shape
    if len(shape) != 1 or shape == (0,):
        raise ValueError(f"times has shape {shape}. Give a flat sequence with one time per row.")
    labels = pd.Series(times if isinstance(times, pd.Series | pd.Index | list) else np.asanyarray(times))
    return pd.Index(labels.infer_objects(), copy=True, tupleize_cols=False)


def usual_gap(times: np.ndarray) -> Any:
    """The median gap, or the lower of the middle two, so that it is one that occurs. One for a lone time."""
    gaps = np.sort(np.diff(np.unique(times)))
    return gaps[(gaps.size - 1) // 2] if gaps.size else 1


def _read_times(labels: pd.Index, t0: Any, subject: str) -> tuple[np.ndarray, float]:
    """Times in order as numbers, and the time of x_0 on the same scale."""
    dates = as_dates(labels)
    if dates is not None:
        require_increasing(dates, labels, subject, ties=True)
        times, start = _days_since(dates, t0), 0.0
    else:
        times = as_numbers(labels, subject)
        require_increasing(pd.Index(np.where(np.isfinite(times), times, np.nan)), labels, subject, ties=True)
        start = float(times[0] - usual_gap(times)) if t0 is None else _read_start(t0, labels)
    if not -np.inf < start <= times[0]:
        raise ValueError(
            f"t0={t0} is not a time at or before the first row, {describe_row(0, labels)}. "
            "The state starts at t0, so give an earlier one or leave it out."
        )
    return times, start


def as_numbers(labels: pd.Index, subject: str) -> np.ndarray:
    refuse_unread_dates(labels, subject)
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
        return days + usual_gap(days)
    start = as_dates(pd.Index([t0]))
    if start is None:
        raise TypeError(f"The times are dates but t0={t0!r} is not. Give a date, such as '2020-01-31'.")
    if start.tz is not None and dates.tz is None:
        raise TypeError(f"t0={t0} has a time zone but the times have none. Give t0 without one.")
    lead = on_steady_clock(in_zone(start, dates.tz).append(dates[:1]))
    return days + (lead[1] - lead[0]) / DAY


def require_increasing(times: pd.Index, labels: pd.Index, subject: str, ties: bool = False) -> None:
    if is_increasing(times.unique() if ties and times.is_monotonic_increasing else times):
        return
    if times.hasnans:
        row = describe_row(int(times.isna().argmax()), labels)
        raise ValueError(f"{subject} has a missing or infinite time at {row}. Give its time or drop the row.")
    before = int(np.argmax(times[1:] < times[:-1] if ties else times[1:] <= times[:-1]))
    earlier, later = describe_row(before, labels), describe_row(before + 1, labels)
    if times[before] == times[before + 1]:
        raise ValueError(
            f"{subject} repeats a time: {later} is the same as {earlier}. "
            'Drop the repeats, give several series as a panel, or pass times="index" if they are replicates.'
        )
    raise ValueError(
        f"{subject} is not in order: {later} is earlier than {earlier}. "
        "Sort the rows from oldest to newest, as .sort_index() does."
    )


def require_even_rows(index: pd.Index, subject: str = _INDEX, first: int = 1) -> None:
    """Refuse an index which says that its rows are not consecutive steps, from row `first` on."""
    dates = as_dates(index)
    if dates is not None:
        require_increasing(dates, index, subject)
        spacing = find_spacing(dates)
        holidays = find_holidays(spacing)
        _require_no_holes(np.where(holidays, 1, spacing.gaps), index, subject, first)
        if holidays[first - 1 :].any():
            warnings.warn(
                "The dates look like trading days, with the first holiday after "
                f"{describe_row(first - 1 + int(holidays[first - 1 :].argmax()), index)}. "
                'Rows are taken as consecutive steps. Pass times="rows" to silence this.',
                UserWarning,
                skip_file_prefixes=(_PACKAGE,),
            )
        return
    refuse_unread_dates(index, subject)
    if not tells_time(index) and _runs_backwards(index):
        raise ValueError(
            f"{subject} is not in order: it falls from {index[0]} to {index[-1]}. If the rows are newest "
            'first, use .sort_index(). If the labels count backwards, as ages do, pass times="rows".'
        )
    if tells_time(index):
        times = as_numbers(index, subject)
        require_increasing(pd.Index(times), index, subject)
        gaps = np.diff(times) / usual_gap(times)
        # Decimal years such as 1990.083, 1990.167 are even, though they were printed rounded.
        _require_no_holes(np.round(gaps, 1 if index.dtype.kind == "f" else 6), index, subject, first)
    elif index.dtype.kind in "iu" and len(index) > 2 and is_increasing(index):
        # Other integers may be mere labels, unless they look like a count with rows dropped.
        gaps = np.diff(index.to_numpy())
        if not np.any(gaps % gaps.min()):
            _require_no_holes(gaps / gaps.min(), index, subject, first)


def _runs_backwards(index: pd.Index) -> bool:
    """Whether these are numbers that fall, and not the row numbers that `frame[::-1]` leaves."""
    if index.dtype.kind not in "iuf" or len(index) < 2 or not is_increasing(index[::-1]):
        return False
    return index.dtype.kind == "f" or index.name is not None or index[-1] > _LARGEST_ROW_NUMBER


def _require_no_holes(gaps: np.ndarray, index: pd.Index, subject: str, first: int) -> None:
    if np.all(gaps[first - 1 :] == 1):
        return
    gaps[: first - 1] = 1
    # Where rows are only roughly even, a missing row is more telling than the first slight wobble.
    before = int(np.argmax(gaps > 1.5 if gaps.max() > 1.5 else gaps != 1))
    unit = "days" if index.dtype.kind not in "iuf" else "the labels' own unit"
    raise ValueError(
        f"{subject} is not evenly spaced: it jumps from {describe_row(before, index)} to "
        f"{describe_row(before + 1, index)}. Reindex the data so that the gaps are rows of NaN. Or build the "
        f'model with times="index" and use dt, which is in {unit}, or with times="rows" if each row '
        "is one step."
    )
