"""The labels of rows: which of them are times, and how to speak of one.

Text is read as dates by pandas, in ISO 8601 only. Other text and integers that stand for dates are refused:
"01/02/2024" could be in January or February, and 20240101 does not come one after 20231231.
"""

import calendar
import re
from collections.abc import Hashable

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

DAY = pd.Timedelta(days=1)
_TIME_NAMES = {"t", "time", "timestamp", "datetime", "date", "period", "step", "yr"}
_TIME_NAMES |= {"year", "quarter", "month", "week", "day", "hour", "minute"}
_MONTH = f"(?:{'|'.join(calendar.month_name[1:] + calendar.month_abbr[1:])})"
# A year, two numbers, a number alone, or a month's name beside a number.
_LIKE_A_DATE = rf"(?:1[6-9]|2[01])\d\d|\d\D+\d|^\s*\d+\s*$|\b{_MONTH}\W*\d|\d\W*{_MONTH}\b"
_FIRST_YEAR, _LAST_YEAR = 1850, 2100  # Wider, and counts of seconds since 1970 would pass for dates.
_PARTS_OF_A_YEAR = {1: 4, 2: 53, 3: 366}  # By their number of digits: quarters, weeks or months, and days.
_PACKED_FORMATS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


def as_dates(index: pd.Index) -> pd.DatetimeIndex | None:
    """The index as timestamps if it holds dates of any kind, or text in ISO 8601."""
    if isinstance(index, pd.DatetimeIndex):
        return index
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if isinstance(index, pd.MultiIndex) or index.dtype.kind in "biufm":
        return None
    labels = index.astype(object)
    kind = infer_dtype(labels.dropna())
    if kind == "period":
        return pd.PeriodIndex(labels).to_timestamp()
    is_number = kind == "string" and labels.dropna().str.fullmatch(r"\s*\d{4}(\.\d*)?\s*").any()
    if is_number or kind not in ("string", "date", "datetime", "datetime64"):
        return None
    try:
        return pd.DatetimeIndex(pd.to_datetime(labels, format="ISO8601"))
    except ValueError:
        return None


def refuse_unread_dates(index: pd.Index, subject: str) -> None:
    """For labels that `as_dates` did not read. If they stand for dates, their order and gaps are unknown."""
    labels = index.dropna()
    if index.dtype.kind in "iuf":
        if _packs_dates(labels.to_numpy(float)):
            form = _PACKED_FORMATS.get(len(str(int(labels[0]))), "...")
            raise ValueError(
                f"{subject} has numbers such as {labels[0]:.0f}, which look like dates. Convert them with "
                f'pd.to_datetime(labels.astype(int).astype(str), format="{form}"), in their own format. '
                "If they are plain numbers, subtract the first from them all."
            )
    elif index.dtype.kind != "M" and infer_dtype(labels.astype(object)) in ("string", "datetime"):
        text = labels.astype(str)
        dated = text.str.contains(_LIKE_A_DATE, case=False)
        if dated.mean() < 0.5:
            return
        unread = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True).isna()
        if not unread.any() and text.str.contains(r":\d\d(?:\.\d+)?\s?[-+Z]").any():
            raise ValueError(
                f"{subject} has times such as {text[0]!r}, whose UTC offset changes. Give them their zone "
                'with pd.to_datetime(labels, utc=True).tz_convert("Region/City").'
            )
        raise ValueError(
            f"{subject} has the text {text[int(unread.argmax())]!r}, which is not a date in ISO 8601. "
            'Convert the labels with pd.to_datetime(labels, format="...") in their own format, or with '
            "pd.to_numeric. If they hold more than a time, see that the file was read with its own "
            "separator, and drop any row that is not an observation."
        )


def _packs_dates(values: np.ndarray) -> bool:
    """Whether these are a year followed by the digits of a month, a week or a day, as 20231201 is."""
    if not values.size or not 10 * _FIRST_YEAR < values[0] < 1e14 or not np.array_equal(values, values // 1):
        return False
    n_digits = len(str(int(values[0])))
    years, rest = np.divmod(values, 10 ** (n_digits - 4))
    if years.min() < _FIRST_YEAR or years.max() > _LAST_YEAR:
        return False
    if most := _PARTS_OF_A_YEAR.get(n_digits - 4):  # Within one year they count evenly, as numbers do.
        return bool(np.ptp(years) and rest.min() >= 1 and rest.max() <= most)
    text, form = values.astype(int).astype(str), _PACKED_FORMATS.get(n_digits)
    return form is not None and not pd.to_datetime(text, format=form, errors="coerce").hasnans


def in_zone(dates: pd.DatetimeIndex, zone: object) -> pd.DatetimeIndex:
    """Dates in a time zone. Those without one are on its clock, which goes back once in the autumn."""
    if dates.tz is not None:
        return dates.tz_convert(zone)
    latest = np.maximum.accumulate(dates.asi8)
    is_first_time = np.append(True, latest[1:] > latest[:-1])
    return dates.tz_localize(zone, ambiguous=is_first_time, nonexistent="shift_forward")


def on_steady_clock(dates: pd.DatetimeIndex) -> pd.DatetimeIndex:
    """Dates without a zone: local for daily data, where a day is a day, and otherwise UTC."""
    if dates.tz is None:
        return dates
    local = dates.tz_localize(None)
    keeps_time_of_day = (local - local.normalize()).nunique() == 1 and dates.nunique() == local.nunique()
    return local if keeps_time_of_day else dates.tz_convert(None)


def storable(index: pd.Index) -> pd.Index:
    """Labels in a form that netCDF can hold: numbers, text, or timestamps on the local clock."""
    if isinstance(index, pd.DatetimeIndex):
        return index.tz_localize(None)
    if index.dtype.kind in "biufm" or infer_dtype(index.astype(object)) in ("string", "integer", "floating"):
        return index
    dates = as_dates(index)
    return pd.Index([str(label) for label in index], name=index.name) if dates is None else storable(dates)


def comparable(index: pd.Index) -> pd.Index:
    """The index in a form in which one date is equal to itself, however it was written."""
    dates = as_dates(index)
    return index if dates is None else dates


def kind_of_time(index: pd.Index) -> str:
    dates = as_dates(index)
    if dates is not None:
        return "dates" if dates.tz is None else "dates with a time zone"
    return {"i": "numbers", "u": "numbers", "f": "numbers", "m": "durations"}.get(index.dtype.kind, "text")


def is_temporal(index: pd.Index) -> bool:
    """Whether the labels are dates or durations."""
    return index.dtype.kind == "m" or as_dates(index) is not None


def tells_time(index: pd.Index) -> bool:
    """Whether the labels are times by their type or their name, and no mere tags of the rows."""
    return is_temporal(index) or (index.dtype.kind in "iuf" and names_time(index.name))


def names_time(name: Hashable) -> bool:
    """Whether this name for an index or a dimension says that it is time."""
    return str(name).strip().lower().removesuffix("s") in _TIME_NAMES


def mentions_time(name: Hashable) -> bool:
    """As `names_time`, for any word of a name such as "fiscal_year"."""
    return any(map(names_time, re.split(r"[\W_]+", str(name))))


def is_default(index: pd.Index) -> bool:
    """Whether this is the 0, 1, 2, ... that pandas gives to rows without labels."""
    return isinstance(index, pd.RangeIndex) and index.start == 0 and index.step == 1


def has_labels(index: pd.Index | None) -> bool:
    return index is not None and (not is_default(index) or names_time(index.name))


def is_increasing(index: pd.Index) -> bool:
    return index.is_monotonic_increasing and index.is_unique and not index.hasnans


def describe_row(position: int, index: pd.Index | None) -> str:
    """A row for an error message, by position and by label: 'row 3 (2020-01-04)'."""
    if index is None or is_default(index):
        return f"row {position}"
    return f"row {position} ({spoken(index[position])})"


def spoken(label: Hashable) -> str:
    return str(label).removesuffix(" 00:00:00")
