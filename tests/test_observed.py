from decimal import Decimal
from io import StringIO

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from pmc_smc.data.clock.timeline import read_timeline
from pmc_smc.data.matching import match_rows
from pmc_smc.data.observed import read_array, require_counts

NAN = np.nan
DAYS = pd.date_range("2020-01-01", periods=3, name="day")


def dated(values, index=DAYS, **options):
    return pd.Series(values, index=index, **options)


def matched(data, index):
    return match_rows(read_array(data, "rain"), read_timeline(None, None, index), "rain").values


@pytest.mark.parametrize(
    "data",
    [
        [1, None, 3],
        (1, NAN, 3.0),
        [True, pd.NA, np.int8(3)],
        [1, np.ma.masked, 3],
        [Decimal(1), Decimal("NaN"), Decimal(3)],
        np.array([1, NAN, 3]),
        np.array([1, NAN, 3], dtype="float32"),
        np.array([1, None, 3], dtype=object),
        np.array([3, 0, NAN, 0, 1])[::-2],
        np.broadcast_to([1, NAN, 3], 3),
        np.ma.masked_equal([1, -999, 3], -999),
        np.ma.masked_invalid([1, np.inf, 3]),
        pd.array([1, None, 3], dtype="Int64"),
        *[pd.Series([1, None, 3], dtype=dtype) for dtype in ["float64", "Int64", "Float32", "category"]],
        xr.DataArray([1, NAN, 3]),
        pl.Series([1, None, 3]),
    ],
)
def test_every_container_gives_one_fresh_array(data):
    values = read_array(data, "y").values
    assert_array_equal(values, np.array([1, NAN, 3]), strict=True)
    assert type(values) is np.ndarray
    assert values.flags.c_contiguous and values.flags.writeable and values.flags.owndata
    assert values is not data


def test_a_missing_category_in_a_table_stays_missing():
    frame = pd.DataFrame({"a": pd.Categorical([1, None]), "b": [3, 4]})
    assert_array_equal(read_array(frame, "y").values, [[1, 3], [NAN, 4]])


def test_arrow_columns():
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame({"a": [1, None], "b": [None, True], "c": [0.5, 1.5]})
    values = read_array(frame.convert_dtypes(dtype_backend="pyarrow"), "y").values
    assert_array_equal(values, [[1, NAN, 0.5], [NAN, 1, 1.5]])


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_bare_arrays_keep_their_shape_and_claim_no_time_axis():
    rows = [[1, 2], [3, 4]]
    for data in [rows, np.matrix(rows), np.asfortranarray(rows), [np.array(row) for row in rows]]:
        read = read_array(data, "y")
        assert_array_equal(read.values, rows)
        assert type(read.values) is np.ndarray and read.values.flags.c_contiguous
        assert (read.index, read.columns, read.time_axis) == (None, None, None)
    assert read_array([[1], [2]], "y").values.shape == (2, 1)
    assert_array_equal(read_array(range(3), "y").values, [0, 1, 2])
    assert_array_equal(
        read_array([np.ma.masked_equal(row, 2) for row in rows], "y").values, [[1, NAN], [3, 4]]
    )


def test_tables_keep_their_labels():
    frame = pd.DataFrame({"a": pd.array([1, None, 3]), "b": [True, False, True]}, index=DAYS)
    read = read_array(frame, "y")
    assert_array_equal(read.values, [[1, 1], [NAN, 0], [3, 1]])
    assert read.index.equals(DAYS) and list(read.columns) == ["a", "b"] and read.time_axis == 0


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("days", [list(DAYS.date), list(DAYS.strftime("%F"))])
def test_a_column_of_dates_labels_the_rows(frame, days):
    read = read_array(frame({"a": [1, None, 3], "day": days, "b": [True, False, None]}), "y")
    assert_array_equal(read.values, [[1, 1], [NAN, 0], [3, NAN]])
    assert list(read.index) == days and list(read.columns) == ["a", "b"]


def test_blank_lines_and_a_separator_at_the_end_of_each_line_are_no_data():
    text = "day,level,\n2020-01-01,1,\n,,\n2020-01-02,,\n2020-01-03,3,\n,,\n"
    for frame in (pd.read_csv(StringIO(text), index_col=0), pl.read_csv(StringIO(text))):
        assert_array_equal(read_array(frame, "y").values, [[1], [NAN], [3]])


def test_a_data_array_says_which_axis_is_time():
    values = np.arange(6).reshape(2, 3)
    read = read_array(xr.DataArray(values, coords={"site": ["a", "b"], "day": DAYS}), "y")
    assert_array_equal(read.values, values)
    assert read.index.equals(DAYS) and list(read.columns) == ["a", "b"] and read.time_axis == 1
    assert read_array(xr.DataArray(values, dims=["site", "time"]), "y").time_axis == 1
    assert read_array(xr.DataArray(values, dims=["a", "b"]), "y").time_axis is None


@pytest.mark.parametrize("kind", [list, np.array, pd.Series])
def test_ragged_series_are_padded(kind):
    series = [kind([1, 2]), kind([3, 4, 5])]
    for data in [series, np.array(series, dtype=object), dict(zip("ab", series, strict=True))]:
        read = read_array(data, "y")
        assert_array_equal(read.values, [[1, 2, NAN], [3, 4, 5]])
        assert read.time_axis == 1 and read.index is None
    assert list(read.columns) == ["a", "b"]


@pytest.mark.parametrize("index", [DAYS, DAYS.to_period(), DAYS.strftime("%F"), pd.RangeIndex(3)])
def test_labelled_series_are_aligned(index):
    panel = {"b": dated([1, 2], index[1:]), "a": dated([3, 4], index[:2])}
    for data in [panel, list(panel.values()), pd.concat(panel)]:
        read = read_array(data, "y")
        assert_array_equal(read.values, [[NAN, 1, 2], [3, 4, NAN]])
        assert read.index.equals(index) and read.time_axis == 1
    assert list(read.columns) == ["b", "a"]


def test_long_data_may_put_dates_first_or_have_several_columns():
    wide = pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]}, index=DAYS)
    assert_array_equal(read_array(wide.stack(), "y").values, wide.T)
    values = read_array(pd.concat({"north": wide, "south": wide[1:]}), "y").values
    assert_array_equal(values, [wide.to_numpy(), [[NAN, NAN], [2, 5], [3, 6]]])


@pytest.mark.parametrize(
    "data, message",
    [
        (dated([1, -np.inf, 3]), r"is -inf at row 1 \(2020-01-02\)\. .*NaN"),
        (dated(["1", "2,5", "3"]), r"'2,5' at row 1 \(2020-01-02\)\. .*number format"),
        ([1, 2, "-"], r"'-' at row 2\. .*NaN where one is missing"),
        ([None, "level", "1", "2"], r"'level' at row 1\. .*header, under a title.*skiprows"),
        (pd.DataFrame(index=["2020;1", "2021;2"]), "2 rows but no columns.*'2020;1'.*separator"),
        (np.array(["1", "2"]), r"'1' at row 0\. .*to_numeric"),
        (np.array([1, 2j]), "complex number 2j at row 1"),
        (pd.DataFrame({"n": [1, 2, 3], "from": DAYS, "to": DAYS}), "row 0, column 'from'.*set_index"),
        (pd.DataFrame({"n": [1], "day": ["01/02/2020"]}), "row 0, column 'day'.*set_index"),
        (DAYS.to_numpy().astype("datetime64[ns]"), "dates.*set_index"),
        ([1, [2, 3]], "list at row 1"),
        *[(single, "not a series") for single in [3.0, None, "data.csv", np.array(1), {1, 2}]],
        *[(empty, "is empty") for empty in [[], {}, pd.DataFrame(), np.empty((0, 2))]],
        (xr.Dataset({"a": ("time", [1])}), "Select one"),
        ({"a": [1], "b": [1, np.inf]}, r"\['b'\] is inf at row 1"),
        ({"a": dated([1, 2, 3]), "b": [1]}, r"\['b'\] has no index"),
        ({"a": dated([1, 2, 3]), "b": pd.Series([1])}, "by numbers but .* by dates"),
        ({"a": dated([1], ["t9"]), "b": dated([1], ["t10"])}, "order"),
        ([pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [1], "a": [2]})], "different columns"),
        (dated([1, 2], pd.MultiIndex.from_tuples([("a", 1), (None, 2)])), "no series at row 1"),
    ],
)
def test_errors_name_the_argument_the_row_and_the_cure(data, message):
    with pytest.raises((TypeError, ValueError), match=f"^cases.*{message}"):
        read_array(data, "cases")


def test_counts():
    require_counts(read_array([0, None, 1e15], "y"), "y")
    with pytest.raises(ValueError, match=r"2\.5 at row 1 \(2020-01-02\)\. Give whole"):
        require_counts(read_array(dated([1, 2.5, 3]), "y"), "y")
    with pytest.raises(ValueError, match=r"-99\.0 at row 2, series 'b'\. .*NaN"):
        require_counts(read_array({"a": [1], "b": [1, 2, -99]}, "y"), "y")


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (None, DAYS),
        (DAYS, None),
        (DAYS, pd.RangeIndex(3)),
        (DAYS.strftime("%F"), DAYS),
        (DAYS.date, DAYS.as_unit("s")),
        (DAYS.tz_localize("UTC"), DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo")),
    ],
)
def test_covariates_whose_labels_do_not_disagree(ours, theirs):
    assert_array_equal(matched(dated([1, 2, 3], ours), theirs), [1, 2, 3])


@pytest.mark.parametrize(
    "labels", [DAYS, DAYS.strftime("%F"), pd.Index([7, 8, 9]), pd.Index([0.1, 0.2, 0.1 + 0.2], name="t")]
)
def test_rows_are_picked_by_label(labels):
    own = np.round(labels, 3) if labels.dtype == float else labels
    assert_array_equal(matched(dated([1, 2, 3], own)[::-1], labels[1:]), [2, 3])


@pytest.mark.parametrize(
    "data, index, message",
    [
        (dated([1, 2, 3], [1, 2, 3]), DAYS, "no row for 2020-01-01: it has numbers from 1 to 3"),
        (dated([1, 2], DAYS[:2]), DAYS, "no row for 2020-01-03"),
        (dated([1, 2, 3], DAYS[[0, 1, 1]]), DAYS[:2], "repeats a label at row 2"),
        (dated([1, 2, 3])[::-1], None, "not in order"),
    ],
)
def test_rows_that_cannot_be_matched(data, index, message):
    with pytest.raises(ValueError, match=f"^rain.*{message}"):
        matched(data, index)
