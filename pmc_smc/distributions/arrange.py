"""Work out which axis of the data is time, and whether another holds series or components.

PyMC's order is (series, time, component), with the first and last optional. A table whose rows are
times and whose columns are series is turned to fit.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt

from pmc_smc.compiler.graphs import Functions, Graphs, shape_of, trace
from pmc_smc.compiler.parameters import Input

_FEWEST_STEPS_TAKEN_ON_TRUST = 6


@dataclass(frozen=True)
class Covariate:
    value: Any
    shape: tuple[int, ...]
    time_axis: int | None
    is_integer: bool


@dataclass(frozen=True)
class Arrangement:
    graphs: Graphs
    covariates: dict[str, Input]
    n_series: int | None  # None for a single series.
    broadcast: bool = False  # The functions are written for all series at once.
    turned: bool = False  # The data came as (time, series).


class _Misfit(ValueError):
    pass


@dataclass(frozen=True)
class Arranger:
    name: str
    functions: Functions
    covariates: Mapping[str, Covariate]
    timed: bool

    def without_data(self, n_rows: int, n_series: int | None) -> Arrangement:
        if n_series:
            return self._panel((n_series, n_rows))
        graphs, covariates = self._trace(n_rows, None)
        if grown := _grown_shape(graphs):
            return self._panel((grown[0], n_rows))
        return Arrangement(graphs, covariates, None)

    def for_data(self, shape: tuple[int, ...], time_axis: int | None, named_axes: bool) -> Arrangement:
        if len(shape) not in (1, 2, 3):
            raise ValueError(
                f"`observed` has shape {shape}. Give (time,), (time, component) or (series, time)."
            )
        if len(shape) == 1 or time_axis == 0:
            return self._time_first(shape, may_turn=True)
        if len(shape) == 3 or time_axis == 1:
            return self._panel(shape)
        fits, misfits = [], []
        for attempt in (lambda: self._time_first(shape, may_turn=False), lambda: self._panel(shape)):
            try:
                fits.append(attempt())
            except _Misfit as misfit:
                misfits.append(misfit)
        if not fits:
            raise ValueError(
                f"{misfits[0]} As a panel of {shape[0]} series it does not fit either: {misfits[1]}"
            )
        chosen = fits[0]
        square = len(fits) == 2 and shape[0] == shape[1] > 1
        tall = (
            chosen.n_series
            and not chosen.broadcast
            and shape[1] < min(shape[0], _FEWEST_STEPS_TAKEN_ON_TRUST)
        )
        if square or (tall and not named_axes):
            raise ValueError(
                f"`observed` has shape {shape}, and it is unclear which axis is time. For a panel, give "
                'dims=("series", "time") or a DataFrame with a column a series; for one series, give one column.'
            )
        return chosen

    def _time_first(self, shape: tuple[int, ...], may_turn: bool) -> Arrangement:
        graphs, covariates = self._trace(shape[0], None)
        row, expected = shape[1:], graphs.observation_shape
        grown = _grown_shape(graphs)
        if not grown and (row == expected or {row, expected} == {(), (1,)}):
            return Arrangement(graphs, covariates, None)
        if may_turn and row and (grown or expected == row[1:]):
            return self._panel((shape[1], shape[0], *shape[2:]), turned=True)
        if grown and not row:
            return Arrangement(graphs, covariates, None)  # The compiler names the function at fault.
        raise _Misfit(
            f"`observed` has shape {shape}, but `observation` gives shape {expected} at each time. "
            f"Give data of shape {(shape[0], *expected)}."
        )

    def _panel(self, shape: tuple[int, ...], turned: bool = False) -> Arrangement:
        n_series, n_rows, *row = shape
        graphs, covariates = self._trace(n_rows, n_series, turned)
        shapes = {shape_of(variable) for variable in (*graphs.initial, *graphs.transition)}
        all_at_once = graphs.observation_shape == (n_series,) or _grown_shape(graphs) == (n_series,)
        broadcast = not row and all_at_once and shapes <= {(), (n_series,)}
        if not broadcast and graphs.observation_shape != tuple(row):
            raise _Misfit(
                f"`observation` gives shape {graphs.observation_shape} at each time, not {tuple(row)}."
            )
        return Arrangement(graphs, covariates, n_series, broadcast, turned)

    def _trace(
        self, n_rows: int, n_series: int | None, turned: bool = False
    ) -> tuple[Graphs, dict[str, Input]]:
        inputs: dict[str, Input] = {}
        arguments = {
            "t": pt.dscalar() if self.timed else pt.lscalar(),
            "dt": pt.dscalar(),
            "series": pt.lscalar(),
        }
        for name, covariate in self.covariates.items():
            shape = covariate.shape
            by_series = (n_rows, n_series) if turned and covariate.time_axis != 1 else (n_series, n_rows)
            per_series = shape[:2] == by_series and (turned or covariate.time_axis != 0)
            if not per_series and shape[:1] != (n_rows,):
                raise _Misfit(
                    f"{self.name} has {n_rows} rows but covariate {name!r} has {shape[0] if shape else 'none'}. "
                    "Give one row per observation."
                )
            inputs[name] = Input(
                shape[1 + per_series :], per_series, sum(known.size for known in inputs.values())
            )
            arguments[name] = pt.tensor(
                dtype="int64" if covariate.is_integer else "float64", shape=inputs[name].shape
            )
        return trace(self.functions, arguments), inputs


def _grown_shape(graphs: Graphs) -> tuple[int, ...]:
    """The shape that a move gives to a scalar state, if it does: a sign of parameters by series."""
    moved = (shape_of(new) for old, new in zip(graphs.states, graphs.transition, strict=True) if not old.ndim)
    return next(filter(None, moved), ())
