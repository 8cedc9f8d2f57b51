"""The labels of rows: which of them are dates, and how to speak of one.

Text is read as dates only where it has one reading. "01/02/2024" alone could be in January or February.
"""

import calendar
import re
import warnings
from collections.abc import Hashable

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from pandas.tseries.api import guess_datetime_format

_ISO_DATE = r"\d{4}-\d{2}(-\d{2}([T ]\d{2}.*)?)?"
_MONTH = f"({'|'.join(calendar.month_name[1:] + calendar.month_abbr[1:])})"
_LIKE_A_DATE = re.compile(
    rf"""
      \d+[-/.]\d+[-/.]\d+                   # 31/1/24
    | \d{{4}}([-/]\d|\W?[QMW]\d)            # 2024/01, 2024Q1
    | (\d/|Q\d\W?)\d{{4}}                   # 1/2024, Q1 2024
    | \b{_MONTH}\W+\d | \d\W?{_MONTH}\b     # Jan-24, 31 January
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Forms for which pandas guesses no format.
_MONTH_AND_YEAR, _QUARTER = re.compile(rf"{_MONTH}\W\d{{4}}", re.IGNORECASE), r"\d{4}-?Q[1-4]"
DAY = pd.Timedelta(days=1)
_TIME_NAMES = ("t", "time", "date", "year", "quarter", "month", "week", "day", "hour", "step")


def as_dates(index: pd.Index) -> pd.DatetimeIndex | None:
    """The index as timestamps if it holds dates of any kind, or text that has one reading as dates."""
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
    if kind == "string" and labels.dropna().str.fullmatch(_QUARTER).all():
        return pd.PeriodIndex(labels, freq="Q").to_timestamp()
    if kind not in ("string", "date", "datetime", "datetime64"):
        return None
    if kind == "string" and not labels.dropna().str.fullmatch(_ISO_DATE).all():
        whole = [dates for dates in _readings(labels).values() if np.array_equal(dates.isna(), labels.isna())]
        return whole[0] if whole and whole[0].equals(whole[-1]) else None
    try:
        return pd.DatetimeIndex(pd.to_datetime(labels, format="ISO8601"))
    except ValueError:
        return _with_mixed_offsets(labels)


def _readings(labels: pd.Index) -> dict[str, pd.DatetimeIndex]:
    """Text as dates, in each format that the first label could have. A label that does not fit is NaT."""
    text = labels.str.strip()
    first = text.dropna()[0]
    if not _LIKE_A_DATE.search(first):
        return {}
    if _MONTH_AND_YEAR.fullmatch(first):
        return {"mixed": pd.to_datetime(text, format="mixed", errors="coerce")}
    with warnings.catch_warnings(action="ignore"):  # pandas warns when the day cannot be where it was told.
        day_may_lead = (False,) if first[:4].isdigit() else (True, False)
        forms = [guess_datetime_format(first, dayfirst) for dayfirst in day_may_lead]
    return {
        form: pd.to_datetime(text, format=form, errors="coerce", utc="%z" in form) for form in forms if form
    }


def refuse_unread_dates(index: pd.Index, subject: str) -> None:
    """For an index that `as_dates` could not read: labels that look like dates cannot go unchecked."""
    labels = index.astype(object)
    if infer_dtype(labels.dropna()) != "string" or not any(map(_LIKE_A_DATE.search, labels.dropna()[:3])):
        return
    first = labels.dropna()[0]
    unread = {form: dates.isna() & labels.notna() for form, dates in _readings(labels).items()}
    best = min(unread, key=lambda form: unread[form].sum(), default=None)
    if best is None:
        problem = f"has text such as {first!r}, in a date format that cannot be inferred"
    elif unread[best].any():
        row = describe_row(int(unread[best].argmax()), index)
        problem = f"has dates such as {first!r}, but {row} is not one"
    else:
        problem = f"has dates such as {first!r}, which fit both {' and '.join(map(repr, unread))}"
    raise ValueError(
        f"{subject} {problem}. Convert the labels with pd.to_datetime and their format, "
        'or pass times="rows" to take each row as one step.'
    )


def _with_mixed_offsets(labels: pd.Index) -> pd.DatetimeIndex | None:
    """Local times as a file holds them: the zone is lost, and the UTC offset changes with the season."""
    try:
        local = pd.DatetimeIndex([pd.Timestamp(label).tz_localize(None) for label in labels])
        return local if _keeps_time_of_day(local) else pd.to_datetime(labels, format="ISO8601", utc=True)
    except ValueError:
        return None


def _keeps_time_of_day(local: pd.DatetimeIndex) -> bool:
    return (local - local.normalize()).nunique() == 1 and local.is_unique


def on_steady_clock(dates: pd.DatetimeIndex) -> pd.DatetimeIndex:
    """Dates without a zone: local for daily data, where a day is a day, and otherwise UTC."""
    if dates.tz is None:
        return dates
    local = dates.tz_localize(None)
    return local if _keeps_time_of_day(local) else dates.tz_convert(None)


def describe_row(position: int, index: pd.Index | None) -> str:
    """A row for an error message, by position and by label: 'row 3 (2020-01-04)'."""
    if index is None or is_default(index):
        return f"row {position}"
    return f"row {position} ({str(index[position]).removesuffix(' 00:00:00')})"


def is_default(index: pd.Index) -> bool:
    """Whether this is the 0, 1, 2, ... that pandas gives to rows without labels."""
    return isinstance(index, pd.RangeIndex) and index.start == 0 and index.step == 1


def names_time(name: Hashable) -> bool:
    """Whether this name for an index or a dimension says that it is time."""
    return str(name).strip().lower().removesuffix("s") in _TIME_NAMES
