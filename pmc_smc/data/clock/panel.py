"""Panels whose series each have their own start, or their own times.

With its own times, a series' row k is its k-th observation, and NaN pads the times of a short one.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pmc_smc.data.clock.timeline import Timeline, read_labels, read_timeline
from pmc_smc.data.dates import as_dates, has_labels
from pmc_smc.data.matching import column_order
from pmc_smc.data.observed import as_pandas, split_series


def has_own_times(times: Any) -> bool:
    """Whether `times` holds a sequence for each series."""
    if isinstance(times, Mapping) or getattr(getattr(times, "index", None), "nlevels", 1) == 2:
        return True
    if isinstance(times, list | tuple):
        return bool(times) and all(map(pd.api.types.is_list_like, times))
    return len(getattr(times, "shape", ())) == 2


def by_series(given: Any, series: pd.Index | None, argument: str) -> list[Any]:
    """One entry for each series, in the order of their labels if it has labels too."""
    if isinstance(given, pd.Series) and given.index.nlevels == 2:
        given = split_series(given, argument)
    if hasattr(given, "columns"):
        given = {name: as_pandas(given[name]) for name in given.columns}
    if not isinstance(given, Mapping | pd.Series):
        return list(given)
    labels, entries = zip(*given.items(), strict=True)
    own = given.index if isinstance(given, pd.Series) else pd.Index(labels, tupleize_cols=False)
    order = column_order(own, series, argument)
    return list(entries) if order is None else [entries[position] for position in order]


def own_labels(times: Any, series: pd.Index | None) -> list[pd.Index]:
    """Each series' times, up to its last."""
    labels = map(read_labels, by_series(times, series, "`times`"))
    return [each[: len(each) - int(each.notna()[::-1].argmax())] for each in labels]


def padded(times: list[np.ndarray], length: int) -> np.ndarray:
    return np.stack([np.append(each, np.full(length - len(each), np.nan)) for each in times])


def read_panel_timeline(times: Any, t0: Any, index: pd.Index | None, series: pd.Index | None) -> Timeline:
    """As `read_timeline`, where `times`, `t0` or both may be given for each of the `series`."""
    is_plural = pd.api.types.is_list_like(t0) and getattr(t0, "ndim", 1)
    starts = by_series(t0, series, "`t0`") if is_plural else None
    if has_own_times(times):
        return _with_own_times(own_labels(times, series), t0, starts)
    if starts is None:
        return read_timeline(times, t0, index)
    if pd.isna(pd.Index(starts)).any():
        raise ValueError("`t0` is missing for some series. Give each its start.")
    shared = read_timeline(times, None, index)
    if shared.times is None:
        shared.require_numbered_rows(t0)
    if shared.origin is not None:  # Dates are counted from the earliest start, as from a shared one.
        earliest = min(starts, key=lambda start: shared.on_clock(pd.Index([start]), "`t0`")[0])
        is_first = shared.on_clock(pd.Index([earliest]), "`t0`")[0] <= shared.origin[1]
        shared = read_timeline(times, earliest, index) if is_first else shared
    return replace(shared, start=shared.on_clock(read_labels(starts), "`t0`"))


def _with_own_times(labels: list[pd.Index], t0: Any, starts: list[Any] | None) -> Timeline:
    starts = [t0] * len(labels) if starts is None else starts
    if len(starts) != len(labels):
        raise ValueError(f"`times` has {len(labels)} series but `t0` has {len(starts)}. Give one for each.")
    lines = []
    for number, (each, start) in enumerate(zip(labels, starts, strict=True)):
        try:
            lines.append(read_timeline(each, start, None))
        except (TypeError, ValueError) as error:
            error.add_note(f"This is in series {number}.")
            raise
    if len({as_dates(each) is None for each in labels}) > 1:
        raise TypeError("`times` holds dates for some series and numbers for others. Give one kind.")
    # Each series counted its dates from its own start. They all move to the clock of the earliest.
    shifts = np.array([0.0 if line.origin is None else _start_on(lines[0], line) for line in lines])
    earliest, shifts = lines[int(shifts.argmin())], shifts - shifts.min()
    times = [line.times + shift for line, shift in zip(lines, shifts, strict=True)]
    start = np.array([line.start for line in lines]) + shifts
    return Timeline(padded(times, max(map(len, times))), start, None, origin=earliest.origin)


def _start_on(clock: Timeline, line: Timeline) -> float:
    assert line.origin is not None
    first, time = line.origin
    return float(clock.on_clock(first, "`times`")[0] - time)


def require_started(rows: Timeline, seen: np.ndarray, argument: str) -> None:
    """`seen` is (row, series, component). Nothing is observed before a series starts, or without a time."""
    times = np.atleast_2d(rows.row_times(len(seen)))
    absent = ~(times >= np.reshape(rows.start, (-1, 1))) & seen.any(axis=2).T
    if absent.any():
        series, row = np.argwhere(absent)[0]
        label = f" ({rows.index[row]})" if rows.index is not None and has_labels(rows.index) else ""
        problem = "has no time" if np.isnan(times[series % len(times), row]) else "is before its t0"
        raise ValueError(
            f"{argument} has a value at row {row}{label} of series {series}, which {problem}. "
            "Make `times` and `t0` cover each series' data."
        )
