"""The calendar that dates keep.

Month ends, business days and midnights across a change of the clocks are evenly spaced to the people
who hold the data, though not in seconds. A `Spacing` is the calendar step that the rows follow, with
the number of such steps between each row and the next.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pmc_smc.data.dates import DAY, on_steady_clock

# Exchanges close for up to seven weekdays at the lunar new year.
_LONGEST_HOLIDAY = 7
_LARGEST_HOLIDAY_SHARE = 0.25


@dataclass(frozen=True)
class Spacing:
    """The usual `step` between rows, and each gap as a multiple of it."""

    step: pd.offsets.BaseOffset
    gaps: np.ndarray


def find_spacing(dates: pd.DatetimeIndex) -> Spacing:
    """The calendar that best explains these increasing dates."""
    even = np.ones(len(dates) - 1)
    if dates.freq is not None or len(dates) == 1:
        return Spacing(dates.freq or pd.offsets.Day(), even)
    local = dates.tz_localize(None)
    # Months come first, as July, August and September also start 31 days apart.
    if monthly := _monthly_spacing(local):
        return monthly
    if (frequency := pd.DatetimeIndex(dates, freq="infer", copy=True).freq) is not None:
        return Spacing(frequency, even)
    if weekdays := _weekday_spacing(local):
        return weekdays
    gaps = on_steady_clock(dates).diff()[1:]
    usual = pd.Series(gaps).mode()[0]
    step = (
        pd.offsets.Day(usual.days) if usual == usual.days * DAY else pd.tseries.frequencies.to_offset(usual)
    )
    return Spacing(step, np.asarray(gaps / usual))


def _monthly_spacing(local: pd.DatetimeIndex) -> Spacing | None:
    months = np.diff(12 * local.year + local.month)
    day = 31 if local.is_month_end.all() else int(local.day.max())
    if months.min() < 1 or not np.array_equal(local.day, np.minimum(day, local.days_in_month)):
        return None
    usual = int(pd.Series(months).mode()[0])
    anchored = {1: pd.offsets.MonthBegin(usual), 31: pd.offsets.MonthEnd(usual)}
    return Spacing(anchored.get(day, pd.DateOffset(months=usual, day=day)), months / usual)


def _weekday_spacing(local: pd.DatetimeIndex) -> Spacing | None:
    days = local.to_numpy().astype("datetime64[D]")
    gaps = np.busday_count(days[:-1], days[1:])
    skips_a_weekend = np.any(gaps < np.diff(days).astype(int))
    if np.is_busday(days).all() and skips_a_weekend and gaps.min() == 1 and np.median(gaps) < 2:
        return Spacing(pd.offsets.BusinessDay(), gaps)
    return None


def find_holidays(spacing: Spacing) -> np.ndarray:
    """Which gaps are the short and occasional closures of trading data."""
    short = (spacing.gaps > 1) & (spacing.gaps <= 1 + _LONGEST_HOLIDAY)
    occasional = short.sum() <= max(2, _LARGEST_HOLIDAY_SHARE * short.size)
    return short & occasional & isinstance(spacing.step, pd.offsets.BusinessDay)


def following_dates(dates: pd.DatetimeIndex, steps: int) -> pd.DatetimeIndex:
    """The next `steps` dates on the calendar that these increasing dates keep."""
    step = find_spacing(dates).step
    is_elapsed_time = isinstance(step, pd.offsets.Tick) and not isinstance(step, pd.offsets.Day)
    if dates.tz is None or is_elapsed_time:
        return pd.date_range(dates[-1] + step, periods=steps, freq=step)
    local = pd.date_range(dates[-1].tz_localize(None) + step, periods=steps, freq=step)
    zoned = local.tz_localize(dates.tz, ambiguous=np.ones(steps, bool), nonexistent="shift_forward")
    # A skipped hour moves its date off the calendar, and pandas rejects a frequency across a repeated one.
    meets_clock_change = local.tz_localize(dates.tz, ambiguous="NaT", nonexistent="NaT").hasnans
    return zoned if meets_clock_change else pd.date_range(zoned[0], periods=steps, freq=step)
