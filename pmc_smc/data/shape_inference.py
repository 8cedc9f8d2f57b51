"""Work out which axis of the data is time, and whether another holds series or components.

PyMC's order is (series, time, component), with the first and last optional. A table whose rows are
times and whose columns are series is turned to fit. Each reading is tried by calling the functions.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pmc_smc.data.covariates import Covariate
from pmc_smc.data.presample import GivenPresample
from pmc_smc.model.graphs import AT_ROWS, PAST, Functions, Graphs, shape_of, trace
from pmc_smc.model.parameters import Input

_FEWEST_STEPS_TAKEN_ON_TRUST = 6


@dataclass(frozen=True)
class Placed:
    """A covariate as (time, *shape), or as (series, time, *shape)."""

    value: Variable
    shape: tuple[int, ...]
    per_series: bool
    turned: bool = False  # It came with its first two axes the other way round.


@dataclass(frozen=True)
class DataShape:
    graphs: Graphs
    covariates: dict[str, Placed]
    n_series: int | None  # None for a single series.
    broadcast: bool = False  # The functions are written for all series at once.
    turned: bool = False  # The data came with their first two axes the other way round.
    presample_axes: tuple[int, bool] = (0, False)  # Its time axis, and whether another holds the series.

    def with_forcings_split(self) -> DataShape:
        """A `Forcing` is one covariate for `observation` and one for the other functions, if read."""
        graphs, covariates = self.graphs, dict(self.covariates)
        outputs = (graphs.initial, graphs.transition, graphs.observation, graphs.proposal, graphs.lookahead)
        used = set(ancestors(chain(*outputs)))
        for name, placed in self.covariates.items():
            if graphs.arguments.get(name + AT_ROWS) in used:
                covariates[name + AT_ROWS] = placed
                if graphs.arguments[name] not in used:
                    del covariates[name]
        return replace(self, covariates=covariates)

    @property
    def covariate_columns(self) -> dict[str, Input]:
        columns: dict[str, Input] = {}
        for name, placed in self.covariates.items():
            columns[name] = Input(
                placed.shape, placed.per_series, sum(known.size for known in columns.values())
            )
        return columns


class _Misfit(ValueError):
    pass


@dataclass(frozen=True)
class ShapeInference:
    name: str
    functions: Functions
    covariates: Mapping[str, Covariate]
    timed: bool
    scalar: bool  # The state and the observation are scalars, so any vector is one value a series.
    presample: GivenPresample | None = None

    def without_data(self, n_rows: int, n_series: int | None) -> DataShape:
        if not n_series:
            covariates = self._place(n_rows)
            graphs = self._trace(covariates, axes := self._presample_axes(None, False, None))
            by_series = _grown_shape(graphs) or (graphs.observation_shape if self.scalar else ())
            if not by_series:
                return DataShape(graphs, covariates, None, presample_axes=axes)
            n_series = by_series[0]
        return self._panel((n_series, n_rows), any_row=True)

    def for_data(self, shape: tuple[int, ...], time_axis: int | None, named_axes: bool) -> DataShape:
        if len(shape) not in (1, 2, 3):
            raise ValueError(
                f"`observed` has shape {shape}. Give (time,), (time, component) or (series, time)."
            )
        if len(shape) == 1:
            return self._single(shape)
        single, panel = partial(self._single, shape), partial(self._panel, shape)
        swapped = (shape[1], shape[0], *shape[2:])
        if time_axis == 0:
            return _fits([single, partial(self._panel, swapped, turned=True)], most=1)[0]
        if time_axis == 1:
            return _fits([panel, partial(self._single, swapped, turned=True)], most=1)[0]
        if len(shape) == 3:
            return _fits([panel, single], most=1)[0]
        is_square = shape[0] == shape[1] > 1
        chosen, *others = _fits([single, panel], most=2 if is_square else 1)
        pooled = chosen.n_series and not chosen.broadcast
        if others or (pooled and not named_axes and shape[1] < min(shape[0], _FEWEST_STEPS_TAKEN_ON_TRUST)):
            raise ValueError(
                f"`observed` has shape {shape}, and it is unclear which axis is time. Name the axes, as in "
                'dims=("series", "time") or ("time", "component"), or give a DataFrame with a row a time.'
            )
        return chosen

    def _single(self, shape: tuple[int, ...], turned: bool = False) -> DataShape:
        covariates = self._place(shape[0])
        row, axes = shape[1:], self._presample_axes(None, turned, shape[1:])
        graphs = self._trace(covariates, axes)
        # With flat data a state that grows is a mistake, and the compiler names the function at fault.
        fits = not row if _grown_shape(graphs) else _same_row(row, graphs.observation_shape)
        if not fits or (self.scalar and row not in ((), (1,))):
            raise _Misfit(
                f"`observed` has shape {shape}, but `observation` gives shape {graphs.observation_shape} "
                f"at each time. Give data of shape {(shape[0], *graphs.observation_shape)}."
            )
        return DataShape(graphs, covariates, None, turned=turned, presample_axes=axes)

    def _panel(self, shape: tuple[int, ...], turned: bool = False, any_row: bool = False) -> DataShape:
        (n_series, n_rows), row = shape[:2], shape[2:]
        covariates = self._place(n_rows, n_series, turned)
        axes = self._presample_axes(n_series, turned, None if any_row else row)
        graphs = self._trace(covariates, axes)
        shapes = {shape_of(variable) for variable in (*graphs.initial, *graphs.transition)}
        all_at_once = (n_series,) in (graphs.observation_shape, _grown_shape(graphs))
        one_each = len(graphs.observation) == 1 and graphs.observation_shape in ((), (n_series,))
        broadcast = not row and all_at_once and one_each and shapes <= {(), (n_series,)}
        if broadcast:
            covariates = {name: _by_series(placed, n_series) for name, placed in covariates.items()}
        elif not (any_row or _same_row(row, graphs.observation_shape)):
            raise _Misfit(
                f"For a panel of {n_series} series, `observation` must give shape {row} at each time, "
                f"not {graphs.observation_shape}."
            )
        return DataShape(graphs, covariates, n_series, broadcast, turned, axes)

    def _place(self, n_rows: int, n_series: int | None = None, turned: bool = False) -> dict[str, Placed]:
        placed = {}
        for name, covariate in self.covariates.items():
            value, shape, time_axis = covariate.value, covariate.shape, covariate.time_axis
            if covariate.knots:
                shape = (n_rows, *shape[1:])
            like_the_data = time_axis != 1 and (turned or covariate.names_series)
            leading = None if covariate.is_shared else shape[:2]
            if like_the_data and leading == (n_rows, n_series):
                placed[name] = Placed(value.swapaxes(0, 1), shape[2:], True, turned=True)
            elif time_axis != 0 and leading == (n_series, n_rows):
                placed[name] = Placed(value, shape[2:], True)
            elif time_axis == 1 and shape[1] == n_rows:
                placed[name] = Placed(value.swapaxes(0, 1), (shape[0], *shape[2:]), False, turned=True)
            elif time_axis != 1 and shape[:1] == (n_rows,):
                placed[name] = Placed(value, shape[1:], False)
            else:
                raise _Misfit(
                    f"{self.name} has {n_rows} rows but covariate {name!r} has "
                    f"{shape[time_axis or 0] if shape else 'none'}. Give one row per observation."
                )
        return placed

    def _presample_axes(self, n_series: int | None, turned: bool, row: tuple | None) -> tuple[int, bool]:
        if self.presample is None:
            return 0, False
        axes = self.presample.axes(n_series, turned, row)
        if problem := self.presample.misfit(*axes, n_series, row):
            raise _Misfit(problem)
        return axes

    def _trace(self, covariates: Mapping[str, Placed], presample_axes: tuple[int, bool]) -> Graphs:
        arguments = {
            "t": pt.dscalar() if self.timed else pt.lscalar(),
            "dt": pt.dscalar(),
            "series": pt.lscalar(),
        }
        if "time" not in covariates:
            arguments |= {"time": pt.dscalar(), f"time{AT_ROWS}": pt.dscalar()}
        for name, placed in covariates.items():
            dtype = "int64" if self.covariates[name].is_integer else "float64"
            arguments[name] = pt.tensor(dtype=dtype, shape=placed.shape)
            if self.covariates[name].knots:
                arguments[name + AT_ROWS] = arguments[name].type()
        if self.presample is None:
            return trace(self.functions, arguments)
        if PAST in covariates:
            raise ValueError("A covariate is named 'y_past', as the lags are. Give it another name.")
        # Lags are integers, and can serve as indices, if all that they could hold is one.
        for dtype in ("int64", "float64")[not self.presample.is_whole :]:
            past = pt.tensor(dtype=dtype, shape=self.presample.shape(*presample_axes))
            graphs = trace(self.functions, arguments | {PAST: past})
            if all("float" not in part.dtype for part in graphs.observation):
                break
        return graphs


def _fits(readings: list[Callable[[], DataShape]], most: int) -> list[DataShape]:
    """The first `most` readings that fit. Under a wrong one the user's functions may raise anything."""
    fits, errors = list[DataShape](), list[Exception]()
    for reading in readings:
        if len(fits) == most:
            break
        try:
            fits.append(reading())
        except Exception as error:
            errors.append(error)
    if fits:
        return fits
    raised = [error for error in errors if not isinstance(error, _Misfit)]
    raise raised[0] if raised else ValueError(" ".join(dict.fromkeys(map(str, errors))))


def _same_row(given: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    return given == expected or {given, expected} == {(), (1,)}


def _by_series(placed: Placed, n_series: int) -> Placed:
    """In functions written for all series at once, a covariate that is as wide as the panel is by series."""
    if placed.per_series or placed.shape[:1] != (n_series,):
        return placed
    return Placed(placed.value.swapaxes(0, 1), placed.shape[1:], True, not placed.turned)


def _grown_shape(graphs: Graphs) -> tuple[int, ...]:
    """The shape that a move gives to a scalar state, if it does: a sign of parameters by series."""
    moved = (shape_of(new) for old, new in zip(graphs.states, graphs.transition, strict=True) if not old.ndim)
    return next(filter(None, moved), ())
