"""How a model's rows were laid out and labelled, so that later rows can be read the same way."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from pmc_smc.data.clock.forcing import Knots
from pmc_smc.data.clock.sequel import continue_index
from pmc_smc.data.clock.timeline import Timeline
from pmc_smc.data.dates import is_temporal, tells_time
from pmc_smc.data.matching import column_order, match_rows
from pmc_smc.data.observed import Labelled, as_pandas, read_array


@dataclass(frozen=True, eq=False)
class Field:
    """The observations, a covariate or a `pm.Data`, by what one row of it is like."""

    shape: tuple[int, ...]  # With the series first, if it has a value for each.
    labels: tuple[pd.Index | None, ...] = ()  # Of the first axes of `shape`.
    by_series: bool = False
    index: pd.Index | None = field(default=None, kw_only=True)  # Of the rows that the model has.
    aligned: bool = field(default=True, kw_only=True)  # See `read_array`.
    time_axis: int | None = 0  # Where an array without labels has its rows. None if the model saw none.

    @property
    def series(self) -> pd.Index | None:
        return self.labels[0] if self.by_series and self.labels else None

    def matched(self, table: Labelled, argument: str) -> Labelled:
        """A table that has its rows first, with its other axes in the order of `labels`."""
        values, own = table.values, [table.columns, table.components]
        for axis, wanted in enumerate(self.labels[: len(own)]):
            if (order := column_order(own[axis], wanted, argument)) is not None:
                values, own[axis] = values.take(order, axis + 1), wanted
        return Labelled(values, table.index, own[0], 0, own[1])

    def read(self, data: Any, argument: str, rows: Timeline | None = None) -> Labelled:
        """One row or a batch, as (row, *shape). If the `rows` are known, it is matched to them."""
        is_one = not self.shape and (rows is None or rows.length == 1)
        if is_one and isinstance(data, float | int | np.integer) and math.isfinite(data):
            # A stream's usual case, where the checks would cost a good share of the filters' time.
            return Labelled(np.array([float(data)]), time_axis=0)
        table = read_array(self._as_batch(as_pandas(data), rows), argument, self.aligned)
        given = table.values.shape
        if table.time_axis is None:
            values = self._rows_first(table.values, None if rows is None else rows.length, argument)
            table = Labelled(values, time_axis=0)
        table = table.rows_first()
        is_shared = self.by_series and rows is not None and table.values.ndim == len(self.shape)
        if is_shared:
            values = np.repeat(table.values[:, None], self.shape[0], axis=1)
            table = Labelled(values, table.index, None, 0, table.columns)
        table = self.matched(
            table if rows is None else match_rows(table, self._keyed(rows), argument), argument
        )
        count, row = len(table.values), table.values.shape[1:]
        if row != self.shape and {row, self.shape} != {(), (1,)}:
            raise ValueError(
                f"{argument} has shape {given}, but one row has shape {self.shape}. "
                "Give one row, or a batch that is laid out like the model's own data."
            )
        if rows is not None and count != rows.length:
            raise ValueError(
                f"There are {rows.length} new rows but {argument} has {count}. "
                f"Give only those, in shape {self.batch_shape(rows.length)}."
            )
        return replace(table, values=table.values.reshape(count, *self.shape))

    def _keyed(self, rows: Timeline) -> Timeline:
        """Where the data have no labels, a covariate's new rows must still follow its own."""
        is_next = self.index is not None and rows.first == len(self.index) and tells_time(self.index)
        if not is_next or rows.is_indexed or rows.times is not None or not rows.is_checked:
            return rows
        return replace(rows, clock=continue_index(self.index, rows.length), is_inferred=True)

    def batch_shape(self, count: int) -> tuple[int, ...]:
        axis = self.time_axis or 0
        return (*self.shape[:axis], count, *self.shape[axis:])

    def _as_batch(self, data: Any, rows: Timeline | None) -> Any:
        """One labelled row, or one number, as a batch of one."""
        if isinstance(data, Mapping):
            return pd.DataFrame([data]) if all(np.ndim(value) == 0 for value in data.values()) else data
        if isinstance(data, pd.Series):
            may_be_one = len(self.shape) == 1 and self.shape != (1,) and (rows is None or rows.length == 1)
            return one_row(data) if may_be_one and len(data) > 1 and not is_temporal(data.index) else data
        if pd.api.types.is_list_like(data) and getattr(data, "ndim", 1):
            return data
        return np.full(self.batch_shape(1), np.nan) if pd.isna(data) else [np.asarray(data)[()]]

    def _rows_first(self, values: np.ndarray, count: int | None, argument: str) -> np.ndarray:
        """An array without labels. Its shape tells where the rows are, or else the model's own data do."""
        if values.shape == self.shape and count in (None, 1):
            return values[None]
        axes = dict.fromkeys([self.time_axis or 0, *range(1 + self.by_series)])
        readings = [np.moveaxis(values, axis, 0) for axis in axes if axis < values.ndim]
        fitting = [reading for reading in readings if reading.shape[1:] == self.shape]
        if self.time_axis is None and len(fitting) > 1 and not np.array_equal(fitting[0], fitting[1], True):
            raise ValueError(
                f"{argument} has shape {values.shape}, and it is unclear which axis is time. "
                "Give a DataFrame with a row a time."
            )
        return fitting[0] if fitting else values


def one_row(row: pd.Series) -> pd.DataFrame:
    """What `frame.iloc[i]` gives, as a frame again. Its name is the row's label, unless it is a title."""
    return row.rename(None if isinstance(row.name, str) else row.name).to_frame().T


@dataclass(frozen=True, eq=False)
class Layout:
    timeline: Timeline
    observed: Field
    covariates: dict[str, Field]
    knots: dict[str, Knots] = field(default_factory=dict)  # For the covariates that read a `Forcing`.
