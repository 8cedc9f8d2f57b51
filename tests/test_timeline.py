import datetime

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from pandas.tseries.holiday import USFederalHolidayCalendar

from pmc_smc.data.clock.sequel import continue_index
from pmc_smc.data.clock.timeline import read_timeline

pytestmark = pytest.mark.filterwarnings("error")


def from_file(start, periods, freq, tz=None):
    """Regular dates that do not know their frequency."""
    return pd.DatetimeIndex(pd.date_range(start, periods=periods, freq=freq, tz=tz), freq=None, name="when")


DAYS = from_file("2020-01-01", 30, "D")
WEEKDAYS = from_file("2021-01-04", 260, "B")
TRADING = WEEKDAYS.difference(USFederalHolidayCalendar().holidays("2021", "2022"))
CALENDARS = {
    **{
        freq: from_file("2019-01-01", 30, freq)
        for freq in ["D", "3D", "B", "W", "2W", "MS", "ME", "BME", "QS", "QE", "YS", "YE", "h", "15min"]
    },
    **{f"day {d}": from_file(f"2019-01-{d}", 30, pd.DateOffset(months=1, day=d)) for d in (15, 30)},
    **{f"{freq} in spring": from_file("2021-03-10", 30, freq, "Europe/Paris") for freq in ["D", "B", "W"]},
    "daily into spring": from_file("2021-03-01", 30, "D", "Europe/Paris"),
    "hourly in autumn": from_file("2021-10-30 12:00", 30, "h", "Europe/Paris"),
    **{
        f"{freq} periods": pd.period_range("2019", periods=30, freq=freq)
        for freq in ["D", "W", "M", "Q", "Y"]
    },
    "years": pd.Index(list(range(1900, 2050, 5)), name="year"),
    "durations": pd.to_timedelta(np.arange(30), unit="h"),
}


@pytest.mark.parametrize("index", CALENDARS.values(), ids=CALENDARS)
class TestCalendars:
    def test_regular_rows_are_steps(self, index):
        timeline = read_timeline(None, None, index)
        assert timeline.times is None and timeline.start == 0 and timeline.index is index

    def test_a_hole_is_named(self, index):
        holed = index.delete(range(11, 21))
        with pytest.raises(ValueError, match=r'row 10 \(.*row 11 \(.*NaN.*times="index".*dt.*times="rows"'):
            read_timeline(None, None, holed)
        assert read_timeline("rows", None, holed).times is None

    def test_forecasts_continue_them(self, index):
        following = continue_index(index[:24], 6)
        assert list(following) == list(index[24:])
        assert following.name == index.name
        assert getattr(following, "tz", None) == getattr(index, "tz", None)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(DAYS.date),
        DAYS.strftime("%F"),
        pd.CategoricalIndex(DAYS.strftime("%F")),
        CALENDARS["MS"].strftime("%Y-%m"),
        pd.RangeIndex(30),
        *(DAYS.strftime(form) for form in ("%Y%m%d", "%Y/%m/%d", "%F %H:%M")),
        pd.Index(np.round(1990 + np.arange(30) / 12, 3), name="Year"),
    ],
)
def test_one_missing_row_is_seen_however_dates_are_held(index):
    read_timeline(None, None, index)
    with pytest.raises(ValueError, match="jumps from row 6"):
        read_timeline(None, None, index.delete(7))


@pytest.mark.parametrize(
    "labels",
    [["b", "a", "a"], ["market 1", "market 3"], [3, 1, 2], [101, 205, 317], [0.1, 0.2, 0.7], DAYS[:1]],
)
def test_other_labels_are_only_labels(labels):
    assert read_timeline(None, None, pd.Index(labels)).times is None


@pytest.mark.parametrize(
    "labels, message",
    [
        *[
            (DAYS.strftime(form)[::-1], "not a date in ISO 8601")
            for form in ("%d/%m/%Y", "%d%b%Y", "%b-%y", "%G-W%V", "%Y", "%d.%m.")
        ],
        ([*DAYS.strftime("%F"), "Total"], "the text 'Total'"),
        (CALENDARS["D in spring"].astype(str), "UTC offset changes"),
        (DAYS.strftime("%Y%m%d").astype(int), 'such as 20200101.*format="%Y%m%d"'),
        (CALENDARS["MS"].strftime("%Y%m").astype(float), 'such as 201901.*format="%Y%m"'),
        ([202351, 202352, 202401], "look like dates"),
    ],
)
def test_labels_that_stand_for_dates_are_not_left_unchecked(labels, message):
    for times in (None, "index"):
        with pytest.raises(ValueError, match=message) as caught:
            read_timeline(times, None, pd.Index(labels))
        assert "pd.to_datetime" in str(caught.value) and "times=" not in str(caught.value)
    assert read_timeline("rows", None, pd.Index(labels)).times is None


@pytest.mark.parametrize(
    "years, message",
    [
        ([2003, 2002, 2001], "not in order"),
        ([2001, 2002, 2002], "repeats"),
        ([2000, 2002, 2004, 2007], "from row 2"),
    ],
)
def test_numbers_in_an_index_that_is_named_as_time_are_times(years, message):
    with pytest.raises(ValueError, match=message):
        read_timeline(None, None, pd.Index(years, name="year"))


@pytest.mark.parametrize("labels", [DAYS.as_unit("s").asi8, np.arange(1990, 2000), np.arange(5) / 2])
def test_falling_numbers_are_times_unless_they_are_the_row_numbers_of_a_reversed_frame(labels):
    with pytest.raises(ValueError, match="not in order"):
        read_timeline(None, None, pd.Index(labels[::-1]))
    read_timeline(None, None, pd.Series(labels)[::-1].index)


@pytest.mark.parametrize("shift", [-50, 0.5, 11, 99, 2e6, 1.7e9])
@pytest.mark.parametrize("times", [[1.0, 2, 4], [1.0], [1.0, 2, 3, 14, 15]])
def test_shifting_all_times_shifts_the_start_with_them(times, shift):
    assert read_timeline(np.add(times, shift), None, None).start == shift


def test_trading_days_warn_once_at_the_users_line():
    with pytest.warns(UserWarning, match=r'2021-01-15.*consecutive steps.*times="rows"') as caught:
        assert read_timeline(None, None, TRADING).times is None
    assert [warning.filename for warning in caught] == [__file__]
    read_timeline("rows", None, TRADING)
    assert list(continue_index(TRADING[:9], 2).day) == [15, 18]
    assert list(continue_index(TRADING[:14], 2).day) == [25, 26]


def test_a_long_closure_is_a_hole_and_the_holidays_before_it_are_not():
    with pytest.raises(ValueError, match="jumps from row 99 "):
        read_timeline(None, None, TRADING.delete(range(100, 120)))


def test_three_days_a_week_are_not_trading_days():
    with pytest.raises(ValueError, match="not evenly spaced"):
        read_timeline(None, None, WEEKDAYS[WEEKDAYS.day_of_week.isin([0, 1, 3])])


@pytest.mark.parametrize(
    "index, message",
    [
        (DAYS[::-1], r"row 1 \(2020-01-29\) is earlier.*sort_index"),
        (DAYS[[0, 2, 1]].strftime("%F"), r"row 2 \(2020-01-02\) is earlier"),
        (DAYS[::-1].strftime("%Y%m%d"), r"row 1 \(20200129\) is earlier"),
        (DAYS.insert(4, pd.NaT), "missing.*row 4"),
    ],
)
def test_disordered_dates(index, message):
    for times, labels in [(None, index), ("index", index), (index, None)]:
        with pytest.raises(ValueError, match=message):
            read_timeline(times, None, labels)


@pytest.mark.parametrize(
    "times, t0, expected, start",
    [
        ([1, 2, 4], None, [1, 2, 4], 0),
        (range(0, 6, 2), None, [0, 2, 4], -2),
        ([0], None, [0], -1),
        (xr.DataArray([1.0, 2.0]), -3, [1, 2], -3),
        (pd.Series([1, 2], dtype="Int64"), 0.5, [1, 2], 0.5),
        (DAYS[[0, 2, 4, 9]], None, [2, 4, 6, 11], 0),
        (list(DAYS[[0, 2]].date), "2019-12-31 12:00", [0.5, 2.5], 0),
        (["2020-01-01", "2020-01-05"], datetime.date(2019, 12, 30), [2, 6], 0),
        (CALENDARS["D in spring"], "2021-03-09", np.arange(1, 31), 0),
        (CALENDARS["M periods"][:2], pd.Period("2018-12"), [31, 62], 0),
        ([datetime.timedelta(hours=12), datetime.timedelta(days=2)], None, [0.5, 2], -1),
        (pd.to_timedelta([1, 2], unit="D"), pd.Timedelta(hours=6), [1, 2], 0.25),
    ],
)
def test_times_and_their_start(times, t0, expected, start):
    timeline = read_timeline(times, t0, None)
    assert_array_equal(timeline.times, np.array(expected, dtype=float), strict=True)
    assert timeline.start == start
    assert_array_equal(read_timeline("index", t0, timeline.index).times, expected)


def test_the_datas_index_labels_output_before_the_times_do():
    assert read_timeline(np.arange(30), None, DAYS).index is DAYS
    assert read_timeline(DAYS, None, None).index.equals(DAYS)


@pytest.mark.parametrize(
    "times, t0, index, message",
    [
        ([1, 3, 2], None, None, r"row 2 \(2\) is earlier than row 1 \(3\)"),
        (None, None, DAYS[[0, 1, 1]], r"repeats a time: row 2 \(2020-01-02\).*replicates"),
        ([1, None], None, None, "missing.*row 1"),
        (np.ma.masked_equal([1, 9], 9), None, None, "missing.*row 1"),
        ([1, np.inf], None, None, "infinite.*row 1"),
        ([1, 2], 1.5, None, r"t0=1.5 is not a time at or before.*row 0 \(1\)"),
        ([1, 2], np.nan, None, "not a time at or before"),
        (DAYS, "2020-01-02", None, "not a time at or before"),
        (DAYS, 0, None, "Give a date"),
        ([1, 2], "2020-01-01", None, "Give a number"),
        (["01/02/2020", "01/03/2020"], None, None, "text '01/02/2020'.*to_datetime"),
        ([[1, 2]], None, None, "flat sequence"),
        ([[1], [1, 2]], None, None, "must hold numbers.*row 0"),
        ([1, 2], None, DAYS, "30 rows but times has 2"),
        ("day", None, DAYS, "not understood"),
        ("index", None, None, "no index"),
        (None, 5, DAYS, "Give times="),
    ],
)
def test_errors(times, t0, index, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_timeline(times, t0, index)


@pytest.mark.parametrize(
    "index, expected",
    [
        (pd.RangeIndex(3), [3, 4]),
        (pd.Index([0.5, 1, 1.5]), [2, 2.5]),
        (pd.Index([2000, 2001, 2003]), [2004, 2005]),
        (pd.Index(["2020-07-15", "2020-08-15", "2020-09-15"]), pd.to_datetime(["2020-10-15", "2020-11-15"])),
        (pd.date_range("2021-01-06", periods=3, freq="B"), pd.to_datetime(["2021-01-11", "2021-01-12"])),
    ],
)
def test_short_indexes_continue(index, expected):
    assert list(continue_index(index, 2)) == list(expected)


def test_forecast_dates_keep_the_frequency_and_survive_a_skipped_hour():
    index = pd.date_range("2021-03-24 02:30", periods=3, tz="Europe/Paris")
    assert continue_index(index, 1).freq == index.freq
    assert list(continue_index(index, 3).strftime("%d %H:%M")) == ["27 02:30", "28 03:00", "29 02:30"]
