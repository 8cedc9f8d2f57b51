"""Data as people hold it, read into one form.

Lists, arrays, pandas, polars and xarray objects all become a float64 array with NaN for missing values,
beside the labels that they came with. Several series become a panel of shape (series, time).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from pmc_smc.data.cells import as_floats
from pmc_smc.data.dates import (
    comparable,
    describe_row,
    has_labels,
    is_temporal,
    kind_of_time,
    mentions_time,
    names_time,
    tells_time,
)

_FEWEST_COUNTED_ROWS = 10  # So many whole numbers in even steps are no observations.


@dataclass(frozen=True, eq=False)
class Labelled:
    """Values, with the labels of the time axis (`index`) and of the next two (`columns`, `components`).

    `time_axis` is the axis that the container itself says is time, and None for a bare array.
    """

    values: np.ndarray
    index: pd.Index | None = None
    columns: pd.Index | None = None
    time_axis: int | None = None
    components: pd.Index | None = None

    def rows_first(self) -> Labelled:
        return replace(self, values=np.moveaxis(self.values, self.time_axis or 0, 0), time_axis=0)


def as_pandas(data: Any) -> Any:
    """Polars objects and record arrays as pandas ones. A frame's one column of dates labels its rows."""
    if type(data).__module__.startswith("polars.") and hasattr(data, "to_numpy"):
        is_frame = hasattr(data, "columns")
        data = pd.DataFrame(data.to_dict(as_series=False)) if is_frame else pd.Series(data.to_list())
    elif isinstance(data, np.ndarray) and data.dtype.names:
        data = pd.DataFrame(data)
    if isinstance(data, pd.DataFrame) and data.shape[1] > 1:
        # A separator at the end of each line leaves a column with no name and no values.
        is_unnamed = [name == "" or str(name).startswith("Unnamed: ") for name in data.columns]
        data = data.loc[:, ~(data.isna().all().to_numpy() & is_unnamed)] if any(is_unnamed) else data
        others = (name for name, dtype in data.dtypes.items() if dtype.kind not in "biuf")
        if data.index.dtype.kind == "i" and data.columns.is_unique:
            dated = [name for name in others if is_temporal(pd.Index(data[name]))]
            data = data.set_index(dated[0]) if len(dated) == 1 < data.shape[1] else data
    if isinstance(data, pd.Series | pd.DataFrame) and data.index.nlevels == 1 and data.index.hasnans:
        data = data[data.index.notna() | pd.DataFrame(data).notna().any(axis=1).to_numpy()]  # Blank lines.
    return data


def read_array(data: Any, argument: str, aligned: bool = True) -> Labelled:
    """A copy of `data` as floats, with its labels. Errors call it `argument`.

    Several labelled series are `aligned` on the union of their times, or else each begins at the first row.
    """
    if hasattr(data, "data_vars"):
        raise TypeError(f"{argument} is a whole Dataset. Select one of its variables, {list(data)}.")
    data = as_pandas(data)
    if isinstance(data, pd.DataFrame) and len(data) and not len(data.columns):
        raise ValueError(
            f"{argument} has {len(data)} rows but no columns, and its first label is {data.index[0]!r}. "
            "If it came from a file, read that with its own separator, as in sep=';'."
        )
    if isinstance(data, pd.Series | pd.DataFrame) and data.index.nlevels > 1:
        data = split_series(data, argument)
    if isinstance(data, Mapping):
        return _read_panel(list(data.values()), pd.Index(list(data), tupleize_cols=False), argument, aligned)
    if _is_list_of_series(data):
        return _read_panel(list(data), None, argument, aligned)
    raw = _unwrap(data)
    if raw.values.ndim == 0:
        raise TypeError(
            f"{argument} is a single {type(data).__name__}, not a series. "
            "Give a list, an array, or a pandas, polars or xarray object with one row per time."
        )
    if raw.values.size == 0:
        raise ValueError(f"{argument} is empty. Give at least one row, with NaN if it was not observed.")
    return replace(raw, values=as_floats(raw.values, argument, partial(locate, raw)))


def require_counts(labelled: Labelled, argument: str) -> None:
    """Refuse fractional and negative values. Missing ones pass."""
    values = labelled.values
    wrong = (values < 0) | (values > np.floor(values))
    if not wrong.any():
        return
    value = values[wrong][0]
    cure = (
        "If that marks a missing value, replace it with NaN."
        if value < 0
        else "Give whole numbers rather than rates, or observe a continuous distribution."
    )
    raise ValueError(f"{argument} must hold counts, but is {value} at {locate(labelled, wrong)}. {cure}")


def refuse_clock_columns(table: Labelled, argument: str) -> None:
    """A column of years or of row numbers would be fitted as one more series. `table` has its rows first."""
    values = table.values
    if table.columns is None or values.ndim != 2 or min(values.shape) < 2:
        return
    gaps = np.diff(values, axis=0)
    is_sorted = ((gaps >= 0).all(axis=0) | (gaps <= 0).all(axis=0)) & gaps.any(axis=0)
    # Numbers that nearly always step by one count rows, or months that wrap round.
    counts = (np.mean(gaps == 1, axis=0) > 0.5) | (np.mean(gaps == -1, axis=0) > 0.5)
    is_even = is_sorted & (gaps == gaps[0]).all(axis=0) & (values % 1 == 0).all(axis=0)
    is_plainly_even = is_even & (len(values) >= _FEWEST_COUNTED_ROWS and not is_even.all())
    for column, name in enumerate(table.columns):
        by_name = (names_time(name) and is_sorted[column]) or (mentions_time(name) and counts[column])
        if by_name or is_plainly_even[column]:
            raise ValueError(
                f"{argument} has a column {name!r} that counts time, and would be fitted as data. Make it "
                f"the index with .set_index({name!r}), or leave it out. If it is data, pass .to_numpy()."
            )


def _unwrap(data: Any) -> Labelled:
    """A container's labels and its cells, which are not yet checked or copied."""
    if isinstance(data, pd.Series):
        return Labelled(data.to_numpy(), data.index, None, 0)
    if isinstance(data, pd.DataFrame):
        # pandas would cast the NaN in a column of integer categories to an integer.
        is_plain = all(isinstance(dtype, np.dtype) for dtype in data.dtypes)
        return Labelled((data if is_plain else data.astype(object)).to_numpy(), data.index, data.columns, 0)
    if hasattr(data, "dims") and hasattr(data, "indexes"):
        return _unwrap_data_array(data)
    if hasattr(data, "to_numpy"):
        return Labelled(np.asanyarray(data.to_numpy()))
    # As objects, so that one word in a list does not turn its numbers into text.
    return Labelled(np.array(data, dtype=object) if isinstance(data, Sequence) else np.asanyarray(data))


def _unwrap_data_array(data: Any) -> Labelled:
    indexes = [data.indexes.get(dim) for dim in data.dims]
    called_time = [axis for axis, dim in enumerate(data.dims) if str(dim).lower() == "time"]
    dated = [axis for axis, index in enumerate(indexes) if index is not None and is_temporal(index)]
    called_a_period = [axis for axis, dim in enumerate(data.dims) if names_time(dim)]
    axis = next(iter(called_time + dated + called_a_period), 0 if data.ndim == 1 else None)
    if axis is None:
        return Labelled(data.to_numpy())
    index = indexes.pop(axis)
    columns, components, *_ = *indexes, None, None
    return Labelled(data.to_numpy(), index, columns, axis, components)


def _is_list_of_series(data: Any) -> bool:
    is_object_array = isinstance(data, np.ndarray) and data.dtype == object and data.ndim == 1
    if not (isinstance(data, list | tuple) or is_object_array) or len(data) == 0:
        return False
    if not all(pd.api.types.is_list_like(member) and getattr(member, "ndim", 1) for member in data):
        return False
    is_plain_table = all(isinstance(row, list | tuple) and len(row) == len(data[0]) for row in data)
    return is_object_array or not is_plain_table


def split_series(data: pd.Series | pd.DataFrame, argument: str) -> dict[Any, Any]:
    """Long data by series. The levels are (series, time), unless only the first holds dates."""
    if data.index.nlevels != 2:
        raise ValueError(
            f"{argument} has an index of {data.index.nlevels} levels. Give two, (series, time), or one."
        )
    if all(map(names_time, data.index.names)):
        raise ValueError(
            f"{argument} is indexed by {list(data.index.names)}, which are both times. Join them into one "
            "with pd.to_datetime or, if the first tells separate series apart, rename it."
        )
    level = int(is_temporal(data.index.levels[0]) and not is_temporal(data.index.levels[1]))
    if (unnamed := data.index.get_level_values(level).isna()).any():
        row = describe_row(int(unnamed.argmax()), data.index)
        raise ValueError(f"{argument} names no series at {row}. Fill in the name or drop the row.")
    groups = data.groupby(level=level, sort=False, observed=True)
    return {key: group.droplevel(level) for key, group in groups}


def _read_panel(series: list[Any], keys: pd.Index | None, argument: str, aligned: bool) -> Labelled:
    if not series:
        raise ValueError(f"{argument} is empty. Give at least one series.")
    names = [f"{argument}[{key!r}]" for key in (range(len(series)) if keys is None else keys)]
    members = [read_array(data, name) for data, name in zip(series, names, strict=True)]
    blocks = [np.moveaxis(member.values, member.time_axis or 0, 0) for member in members]
    for member, block, name in zip(members, blocks, names, strict=True):
        labelled = member.columns is not None and members[0].columns is not None
        reordered = labelled and not pd.Index(member.columns).equals(members[0].columns)
        if reordered or block.shape[1:] != blocks[0].shape[1:]:
            raise ValueError(f"{name} and {names[0]} have different columns. Give every series the same.")
    lengths = [len(block) for block in blocks]
    if keys is None and len(set(lengths)) == 1 and all(member.time_axis is None for member in members):
        return Labelled(np.stack(blocks))  # These may as well be the rows of a table.

    index, rows = None, [np.arange(length) for length in lengths]
    if aligned and any(has_labels(member.index) for member in members):
        index, rows = _align([member.index for member in members], names)
    for member, name in zip(members, names, strict=True):
        is_timed = not aligned and member.index is not None and tells_time(member.index)
        if is_timed and not comparable(member.index).is_monotonic_increasing:
            raise ValueError(f"{name} is not in order. Sort its rows from oldest to newest.")
    values = np.full(
        (len(blocks), max(lengths) if index is None else len(index), *blocks[0].shape[1:]), np.nan
    )
    for padded, block, where in zip(values, blocks, rows, strict=True):
        padded[where] = block
    return Labelled(values, index, keys, 1, members[0].columns)


def _align(indexes: list[pd.Index], names: list[str]) -> tuple[pd.Index, list[np.ndarray]]:
    """The union of the indexes, and where the rows of each lie in it. Replicates get a row each."""
    for index, name in zip(indexes, names, strict=True):
        if index is None:
            raise ValueError(f"{name} has no index but other series do. Label all of them, or none.")
    if all(index.equals(indexes[0]) for index in indexes):
        return indexes[0], [np.arange(len(indexes[0]))] * len(indexes)
    if len({index.dtype for index in indexes}) > 1 or indexes[0].dtype == object:
        indexes = [comparable(index) for index in indexes]
    kinds = [kind_of_time(index) for index in indexes]
    for index, kind, name in zip(indexes, kinds, names, strict=True):
        if kind != kinds[0]:
            raise ValueError(
                f"{name} is indexed by {kind} but {names[0]} by {kinds[0]}. Give every series one kind."
            )
        if kind == "text" and not index.isin(max(indexes, key=len)).all():
            raise ValueError(
                f"{name} has labels that other series lack, and text does not tell their order. "
                "Convert the indexes with pd.to_datetime or pd.to_numeric."
            )
    union = (
        max(indexes, key=len)
        if kinds[0] == "text"
        else reduce(lambda a, b: a.union(b), [index.unique() for index in indexes]).sort_values()
    ).unique()
    places = [union.get_indexer(index) for index in indexes]
    counts = np.max([np.bincount(each, minlength=len(union)) for each in places], axis=0)
    firsts = np.cumsum(counts) - counts
    rows = [firsts[each] + pd.Series(each).groupby(each).cumcount().to_numpy() for each in places]
    return union if counts.max() == 1 else union.repeat(counts), rows


def locate(labelled: Labelled, mask: np.ndarray) -> str:
    """The place of the first True, in words."""
    position = [int(i) for i in np.unravel_index(mask.argmax(), mask.shape)]
    row = describe_row(position.pop(labelled.time_axis or 0), labelled.index)
    if not position:
        return row
    label = position[0] if labelled.columns is None else labelled.columns.tolist()[position[0]]
    return f"{row}, {'series' if labelled.time_axis else 'column'} {label!r}"
