"""The rows that a forecast or a simulation covers: first some of the model's own, and then new ones."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmc_smc.data.clock.timeline import Timeline
from pmc_smc.data.dates import as_dates, comparable, in_zone, spoken, storable
from pmc_smc.variables.labels import Labels
from pmc_smc.variables.new_rows import RowReader


class Stretch:
    """`steps` rows after the `first` so many. `times` is the user's argument, for those after the data."""

    def __init__(self, reader: RowReader, first: int, steps: int, times: Any = None) -> None:
        self.reader, self.first, self.steps = reader, first, steps
        self.n_own = min(steps, reader.n_rows - first)
        self.own, self.n_new = slice(first, first + self.n_own), steps - self.n_own
        if times is not None and not self.n_new:
            raise ValueError("`times` is for rows after the data, and the forecast has none. Leave it out.")
        self.new = reader.following(reader.timeline, self.n_new, times) if self.n_new else None
        self._has_times = times is not None

    @classmethod
    def after(cls, start: Any, reader: RowReader, steps: int, times: Any) -> tuple[Stretch, int]:
        """The rows of a forecast from the label `start`, and how many of them a scenario leaves alone."""
        if start is None:
            return cls(reader, reader.n_rows, steps, times), 0
        own = Labels.of(reader.term).index
        if count := _rows_through(start, own):
            return cls(reader, count, steps, times), 0
        ahead = cls(reader, reader.n_rows, steps, times)
        if 0 < (count := _rows_through(start, ahead.index)) < steps:
            return ahead, count
        raise ValueError(
            f"start={start!r} is not the label of a row before the forecast's last. The data run from "
            f"{spoken(own[0])} to {spoken(own[-1])}, and the forecast to {spoken(ahead.index[-1])}. "
            "Give one of those labels, or use `simulate` to begin before the first row."
        )

    @cached_property
    def grid(self) -> np.ndarray:
        """The time of the state that the paths begin from, and then of each row."""
        own = self.reader.timeline.grid(self.reader.n_rows)[..., self.first : self.own.stop + 1]
        if self.new is None:
            return own
        new = self.new.grid(self.n_new)
        return np.concatenate([own[..., :-1], new], axis=-1) if self.n_own else new

    @cached_property
    def index(self) -> pd.Index:
        """The labels of the results."""
        own = Labels.of(self.reader.term).index[self.own]
        if (rows := self.new) is None:
            return own
        new = rows.clock if self._has_times and rows.clock is not None else rows.index
        new = pd.RangeIndex(rows.length) + (self.reader.n_rows + 1) if new is None else new
        return _joined(own, new) if self.n_own else new

    @cached_property
    def timeline(self) -> Timeline:
        """What a value for every row is matched to."""
        if self.new and not self.n_own:
            return self.new
        past, labels = self.reader.timeline, dict[str, Any]()
        for name in ("index", "clock"):
            own, new = getattr(past, name), self.new and getattr(self.new, name)
            is_lost = own is None or (self.new and new is None)
            labels[name] = None if is_lost else _joined(own[self.own], new) if self.new else own[self.own]
        times = None if past.times is None else self.grid[..., 1:]
        return replace(past, times=times, length=self.steps, first=self.first, **labels)

    @property
    def absent(self) -> np.ndarray:
        """Which of the model's own rows, as (series or 1, row), lie outside their series in a panel."""
        past = self.reader.timeline
        times = np.atleast_2d(past.row_times(self.reader.n_rows))[:, self.own]
        return ~(times >= np.reshape(past.start, (-1, 1)))


def _joined(own: pd.Index, new: pd.Index) -> pd.Index:
    if own.dtype == new.dtype:
        return own.append(new)
    return storable(comparable(own)).append(storable(comparable(new)))


def _rows_through(label: Any, index: pd.Index) -> int:
    """How many rows there are up to the last that has this label, or zero if none has."""
    label = label.values[()] if isinstance(label, xr.DataArray) else label
    if np.ndim(label) or isinstance(label, bool):
        raise TypeError(f"start={label!r} is not one row's label. Give a number, a date or a name.")
    wanted, dates = pd.Index([label]), as_dates(index)
    if dates is not None and (date := as_dates(wanted)) is not None:
        is_aware = date.tz is not None and dates.tz is not None
        index, wanted = (dates, in_zone(date, dates.tz)) if is_aware else (storable(dates), storable(date))
    return int(np.flatnonzero(index.astype(object) == wanted[0]).max(initial=-1)) + 1
