"""From `times`, `t0`, `substeps` and `max_dt` to a model's clock."""

import numbers
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pmc_smc.data.clock.panel import padded, read_panel_timeline, require_started
from pmc_smc.data.clock.steps import count_moves
from pmc_smc.data.clock.timeline import Timeline
from pmc_smc.data.dates import has_labels, is_temporal
from pmc_smc.data.observed import Labelled
from pmc_smc.data.shape_inference import DataShape
from pmc_smc.filters.spec import Spec
from pmc_smc.variables.request import Request


def read_times(request: Request, times: Any, data: Labelled | None, series: Any) -> Timeline:
    """By the data's own labels, or else the model's coords, unless `times` gives the rows' times itself."""
    index, coords = None if data is None else data.index, request.axes.along(request.axes.time_axis)
    if has_labels(index) or not isinstance(times, str | None) or coords is None:
        return read_panel_timeline(times, request.t0, index, series)
    timeline = read_panel_timeline(times, request.t0, coords, series)
    if request.axes.of_variable and times != "index":  # They match covariates, but do not label results.
        return replace(timeline, index=None, clock=coords, is_indexed=False)
    return replace(timeline, is_indexed=is_temporal(coords))


def require_fitting_times(name: str, timeline: Timeline, data_shape: DataShape, n_rows: int) -> Timeline:
    """The timeline, with as many rows as the data. Only a series' own times may end sooner."""
    if np.ndim(timeline.start) and len(timeline.start) != data_shape.n_series:
        raise ValueError(
            f"{name} has {data_shape.n_series or 'no panel of'} series, but `times` or `t0` is given for "
            f"{len(timeline.start)}. Give one for each series of a panel, with the series first."
        )
    found = n_rows if timeline.times is None else timeline.times.shape[-1]
    if timeline.times is not None and timeline.has_own_times and found < n_rows:
        return replace(timeline, times=padded(list(timeline.times), n_rows))
    if found != n_rows:
        raise ValueError(f"{name} has {n_rows} rows but `times` has {found}. Give the same number.")
    return timeline


def count_substeps(request: Request, grid: np.ndarray, timed: bool) -> tuple[int, float | None]:
    """The steps to a row, and the `max_dt` that later rows must keep to, if their gaps may differ."""
    if (max_dt := request.max_dt) is None:
        return request.substeps, None
    if request.substeps != 1:
        raise ValueError("`substeps` and `max_dt` both set the sub-steps. Give one of them.")
    if isinstance(max_dt, bool) or not isinstance(max_dt, numbers.Real) or not 0 < float(max_dt) < np.inf:
        raise ValueError(
            f"max_dt={max_dt!r} is not a length of time. Give a positive number, in days for dates."
        )
    most = count_moves(np.diff(grid), 1, float(max_dt)).max()
    return max(1, int(most)), float(max_dt) if timed else None


def times_input(request: Request, timeline: Timeline, n_rows: Any) -> Variable:
    """`Timeline.grid`, in a form that follows `pm.set_data`."""
    times, start = request.times, pt.constant(np.asarray(timeline.start, float))
    if timeline.times is None:
        times = pt.arange(1, n_rows + 1)
    elif not isinstance(times, Variable):
        return pt.constant(timeline.grid(timeline.times.shape[-1]))
    elif request.t0 is None:  # It stays a `usual_gap` before the first row.
        gaps = pt.sort(times[..., 1:] - times[..., :-1], axis=-1)
        middle = (gaps.shape[-1] + (gaps <= 0).sum(axis=-1, keepdims=True) - 1) // 2
        gap = (gaps * pt.eq(pt.arange(gaps.shape[-1]), middle)).sum(axis=-1)
        start = times[..., 0] - pt.where(gap > 0, gap, 1)
    start = start[..., None]
    # Only a start of its own holds a series back. Times that fall below a shared one are refused later.
    times = pt.maximum(times, start) if start.ndim > times.ndim else times
    return pt.concatenate([start, times], axis=-1).astype("float64")


def require_sound_clock(spec: Spec, grid: np.ndarray, observed: Labelled | None) -> None:
    """`observed` has its rows first."""
    for knots in spec.layout.knots.values():
        knots.require_cover(grid)
    if observed:
        seen = ~np.isnan(spec.as_panel(observed.values.swapaxes(0, int(spec.is_panel))))
        require_started(spec.layout.timeline, seen.swapaxes(0, 1), "`observed`")
        spec.require_exposure(seen, grid)
    gaps = np.diff(grid[..., 1:])
    gaps, reads_time = gaps[gaps > 0], spec.description.uses_time or spec.layout.knots or spec.max_dt
    if spec.layout.timeline.times is not None and not reads_time and not np.allclose(gaps, gaps[:1], atol=0):
        warnings.warn(
            "`times` are uneven, but the functions use neither `dt` nor `t`, so each row is one step. "
            "Use `dt` in the transition, or give the gaps as rows of NaN.",
            skip_file_prefixes=(str(Path(__file__).parent),),
        )
