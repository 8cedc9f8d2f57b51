"""`Forcing`: a covariate on a clock of its own."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable

from pmc_smc.data.clock.steps import Steps
from pmc_smc.data.clock.timeline import Timeline, read_labels, require_increasing
from pmc_smc.data.dates import comparable, refuse_unread_dates, spoken
from pmc_smc.data.matching import match_rows
from pmc_smc.data.observed import Labelled, locate, read_array
from pmc_smc.model.graphs import shape_of

_METHODS = ("linear", "previous")
_ROUNDING = 1e-7  # Of the shortest gap. A time that is so near a knot is at it.
_LAST_DIGITS = 1e-14  # Of the largest time, likewise.


class Forcing:
    """A covariate on its own clock, to give in `covariates`.

    `transition` reads it at the start of each sub-step, `observation` at the row's time, and `initial` at
    `t0`. It never extrapolates, so it must cover the rows, and any forecast.

    Parameters
    ----------
    times
        Increasing numbers or dates, of the same kind as the model's.
    values
        An array, a table or an expression of model variables, with time as its first axis.
    method
        "linear" interpolates. "previous" holds each value until the next time.
    """

    def __init__(self, times: Any, values: Any, method: str = "linear") -> None:
        if method not in _METHODS:
            raise ValueError(f"method={method!r} is not known. Choose one of {list(_METHODS)}.")
        if isinstance(times, Variable):
            raise TypeError("A Forcing's `times` are fixed. Give numbers or dates; only `values` may vary.")
        self.times = read_labels(times)
        refuse_unread_dates(comparable(self.times), "The Forcing's `times`")
        require_increasing(comparable(self.times), self.times, "The Forcing's `times`", ties=True)
        if self.times.has_duplicates:
            twice = spoken(self.times[self.times.duplicated()][0])
            raise ValueError(f'The Forcing repeats the time {twice}. For a jump, use method="previous".')
        self.values, self.method = values, method
        self.table: Labelled | None = None  # The values, unless they are an expression.
        if not isinstance(values, Variable):
            own = Timeline(None, 0.0, self.times)
            self.table = table = match_rows(read_array(values, "Forcing"), own, "Forcing").rows_first()
            if (blank := np.isnan(table.values)).any():
                raise ValueError(f"Forcing is missing at {locate(table, blank)}. Leave that time out.")
        shape = shape_of(values) if self.table is None else self.table.values.shape
        if shape[:1] != (len(self.times),) or len(self.times) < 2:
            raise ValueError(
                f"Forcing has {len(self.times)} times and values of shape {shape}. "
                "Give two times or more, and values with time as their first axis."
            )


@dataclass(frozen=True, eq=False)
class Knots:
    """Where the values of the Forcing `name` lie on a model's clock, and when a covariate reads them."""

    name: str
    times: np.ndarray
    labels: pd.Index
    is_linear: bool
    at_rows: bool = False  # At the row's time, for `observation`, and not at the start of the step.

    @classmethod
    def of(cls, forcing: Forcing, name: str, rows: Timeline) -> Knots:
        times = rows.on_clock(forcing.times, f"the times of Forcing {name!r}")
        return cls(name, times, forcing.times, forcing.method == "linear")

    def after(self, earlier: Knots) -> tuple[Knots, int]:
        """These, behind those of the `earlier` knots that come before them, and how many those are."""
        count = int(np.searchsorted(earlier.times, self.times[0] - self._slack))
        times, labels = (
            np.append(earlier.times[:count], self.times),
            earlier.labels[:count].append(self.labels),
        )
        return replace(self, times=times, labels=labels), count

    @property
    def _slack(self) -> float:
        return _ROUNDING * np.diff(self.times).min() + _LAST_DIGITS * np.abs(self.times).max()

    def covers(self, times: Any) -> Any:
        """Whether it spans these times of x_0 and the rows, which may be an array or a tensor."""
        first, last = times[..., int(self.at_rows)].min(), times[..., -1].max()
        return (self.times[0] - self._slack <= first) & (last <= self.times[-1] + self._slack)

    def require_cover(self, times: np.ndarray) -> None:
        if not self.covers(times):
            early = self.times[0] - times[..., int(self.at_rows)].min()
            late = times[..., -1].max() - self.times[-1]
            raise ValueError(
                f"Forcing {self.name!r} runs from {spoken(self.labels[0])} to {spoken(self.labels[-1])}, but "
                f"is read up to {max(early, late):g} time units {'before' if early > late else 'after'} "
                "that, and never extrapolates. Give one that covers all times from t0 to the last row."
            )

    def read(self, values: Any, steps: Steps, xp: Any = np) -> Any:
        """`values` as (series or 1, knot, column), on the steps: (series or 1, step, column)."""
        times, knots = (
            steps.row_time if self.at_rows else steps.start,
            self.times if xp is np else xp.constant(self.times),
        )
        last = len(self.times) - 1 - self.is_linear
        before = xp.clip(xp.searchsorted(knots, (times + self._slack).ravel()) - 1, 0, last).reshape(
            times.shape
        )
        series = xp.arange(values.shape[0])[:, None]
        low = values[series, before]
        if not self.is_linear:
            return low
        share = xp.clip((times - knots[before]) / (knots[before + 1] - knots[before]), 0, 1)
        return low + share[:, :, None] * (values[series, before + 1] - low)
