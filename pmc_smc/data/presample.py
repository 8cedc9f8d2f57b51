"""The rows before the first, and the table of lags that they and the observations make."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pmc_smc.data.clock.timeline import Timeline
from pmc_smc.data.dates import comparable, has_labels, is_increasing, kind_of_time, tells_time
from pmc_smc.data.layout import Field
from pmc_smc.data.observed import Labelled, locate, read_array
from pmc_smc.model.graphs import as_tensor, holds_variables, shape_of

_ARGUMENT = "`presample`"


@dataclass(frozen=True, eq=False)
class Presample:
    """`rows` are (series or 1, lag, component), oldest first.

    In a panel, a series' first `waiting` rows lie before its own start, and are no part of its past.
    """

    rows: Any
    waiting: np.ndarray

    def lags(self, observed: Any, xp: Any = np) -> Any:
        """`y_past` at each row and the next, as (series, row + 1, lag, component).

        `observed` is (series, row, component), and `xp` is NumPy or `pytensor.tensor`.
        """
        (n_series, n_rows, size), n_lags = observed.shape, self.rows.shape[1]
        past = xp.concatenate([xp.broadcast_to(self.rows, (n_series, n_lags, size)), observed], axis=1)
        waiting = self.waiting[:, None, None]
        back = xp.maximum(xp.arange(n_rows + 1)[:, None] - waiting, 0) - 1 - xp.arange(n_lags)
        return past[xp.arange(n_series)[:, None, None], n_lags + back + waiting * (back >= 0)]

    def after(self, observed: np.ndarray) -> Presample:
        """That of the rows which follow `observed`, at a cost that does not grow with their number."""
        skipped = max(0, observed.shape[1] - self.rows.shape[1])
        latest = replace(self, waiting=np.maximum(self.waiting - skipped, 0)).lags(observed[:, skipped:])
        rows = np.nan_to_num(latest[:, -1, ::-1], nan=1.0)
        return Presample(rows, np.maximum(self.waiting - observed.shape[1], 0))

    def columns(self, observed: Any, substeps: int, xp: Any = np) -> Any:
        """The `DATA` columns of `Lags`, as (series, step, column). A missing lag holds a harmless value."""
        n_series, n_rows, _ = observed.shape
        lags = self.lags(xp.where(xp.isnan(observed), 1.0, observed), xp)[:, :-1]
        lags = xp.repeat(lags.reshape((n_series, n_rows, -1)), substeps, axis=1)
        steps = xp.arange(n_rows * substeps)
        ends_row = (steps % substeps >= substeps - 1) & (steps // substeps >= self.waiting[:, None])
        return xp.concatenate([xp.zeros_like(lags[..., :1]) + ends_row[..., None], lags], axis=2)

    def missing(self, observed: Any, read: np.ndarray, xp: Any = np) -> Any:
        """Which rows, as (series, row), lack one of the components that are `read` as lags."""
        has_begun = xp.arange(observed.shape[1]) >= self.waiting[:, None]
        return (xp.isnan(observed) & read).any(axis=2) & has_begun

    def bears_on_the_data(self, observed: Any, read: np.ndarray, xp: Any = np) -> Any:
        """Which of those have an observation after them, and so must be integrated over."""
        later = (~xp.isnan(observed)).any(axis=2)[:, ::-1]
        return self.missing(observed, read, xp) & (xp.cumsum(later, axis=1) > later)[:, ::-1]


@dataclass(frozen=True, eq=False)
class GivenPresample:
    """`presample` as the user gave it. `table` has its labels, and its values unless it is an expression."""

    table: Labelled
    expression: Variable | None

    @classmethod
    def read(cls, given: Any) -> GivenPresample:
        if holds_variables(given):
            expression = as_tensor(given)
            expression = expression if expression.ndim else expression[None]
            return cls(Labelled(np.zeros(shape_of(expression))), expression)
        is_one = np.isscalar(given) or getattr(given, "ndim", None) == 0
        table = read_array(np.ravel(given) if is_one else given, _ARGUMENT, aligned=False)
        if (lacking := ~np.isfinite(table.values)).any():
            raise ValueError(
                f"{_ARGUMENT} is missing or infinite at {locate(table, lacking)}. Give every series as many "
                "numbers as there are lags, or a model variable for those that are not known."
            )
        return cls(table, None)

    @property
    def is_whole(self) -> bool:
        if self.expression is not None:
            return "float" not in self.expression.dtype
        return bool(np.all(self.table.values % 1 == 0))

    def axes(self, n_series: int | None, turned: bool, row: tuple | None) -> tuple[int, bool]:
        """Its time axis, and whether another is for the series. A bare array is laid out like the data.

        `row` is the shape of one observation, if the data tell it.
        """
        shape, time_axis = self.table.values.shape, self.table.time_axis
        time_axis = int(bool(n_series) != turned) if time_axis is None else time_axis
        if len(shape) == 1:
            return 0, False
        if not n_series:
            return time_axis, False
        is_own = shape[1 - time_axis] == n_series if row is None else len(shape) > 1 + len(row)
        return (time_axis, True) if is_own else (self.table.time_axis or 0, False)

    def shape(self, time_axis: int, per_series: bool) -> tuple[int, ...]:
        """Of `y_past`."""
        n_lags, *others = np.moveaxis(self.table.values, time_axis, 0).shape
        return (n_lags, *others[per_series:])

    def misfit(self, time_axis: int, per_series: bool, n_series: int | None, row: tuple | None) -> str | None:
        """Why it does not suit data with so many series and such rows, if it does not."""
        given, own = self.table.values.shape, self.shape(time_axis, per_series)[1:]
        if given == (n_series,) != (1,) and self.table.time_axis is None:
            return (
                f"{_ARGUMENT} has {n_series} values, which could be one for each series or lags for all. "
                f"Give it shape ({n_series}, lags)."
            )
        has_each = not per_series or given[1 - time_axis] == n_series or has_labels(self.table.columns)
        if has_each and (row is None or own == row or {own, row} == {(), (1,)}):
            return None
        wanted = ", ".join(map(str, [*[n_series] * bool(n_series), "lags", *(row or ())])) + "," * (
            not n_series and not row
        )
        return (
            f"{_ARGUMENT} has shape {given}, which does not fit the observations. Give the rows before the "
            f"first, oldest first, in shape ({wanted}), or as a DataFrame with a row a time."
        )

    def placed(self, time_axis: int, per_series: bool, observed: Field, rows: Timeline) -> Variable:
        """As (lag, component), after the series if it has its own, in the order of the data's labels."""
        n_series, row = (
            (observed.shape[0], observed.shape[1:]) if observed.by_series else (None, observed.shape)
        )
        if problem := self.misfit(time_axis, per_series, n_series, row):
            raise ValueError(problem)
        table = replace(self.table, time_axis=time_axis).rows_first()
        _require_earlier(table, rows)
        shape = (len(table.values), *observed.shape[:per_series], math.prod(row))
        if self.expression is not None:
            values = pt.specify_shape(pt.moveaxis(self.expression, time_axis, 0), table.values.shape)
            return values.astype("float64").reshape(shape).swapaxes(0, int(per_series))
        is_shared = observed.by_series and not per_series
        table = replace(observed, labels=observed.labels[is_shared:]).matched(table, _ARGUMENT)
        return pt.constant(table.values.reshape(shape).swapaxes(0, int(per_series)))


def _require_earlier(table: Labelled, rows: Timeline) -> None:
    if table.index is None or rows.keys is None or not tells_time(table.index):
        return
    own, later = comparable(table.index), comparable(rows.keys)
    if not is_increasing(own):
        raise ValueError(f"{_ARGUMENT} is not in order of time. Give it oldest first, as .sort_index() does.")
    if kind_of_time(own) == kind_of_time(later) and not np.ndim(rows.start) and own[-1] >= later[0]:
        raise ValueError(
            f"{_ARGUMENT} ends at {table.index[-1]}, but `observed` begins at {rows.keys[0]}. Give it only "
            "earlier rows, as in presample=y[:k], observed=y[k:]."
        )
