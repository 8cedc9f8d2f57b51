"""A state-space term carried past its data: the times, labels and covariates of the rows to forecast."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pmc_smc.data.dates import as_dates
from pmc_smc.data.observed import read_covariate
from pmc_smc.data.timeline import continue_index, read_timeline
from pmc_smc.filters.spec import Spec
from pmc_smc.model.parameters import Input
from pmc_smc.variables.terms import Term


@dataclass(frozen=True, eq=False)
class Future(Term):
    """`times` starts with that of the last observation. Nothing is observed."""

    times: np.ndarray
    covariates: list[Variable]

    @cached_property
    def spec(self) -> Spec:
        return replace(super().spec, timed=True)

    @property
    def seed(self) -> None:
        return None

    @property
    def arguments(self) -> list[Variable]:
        parameters = super().arguments[1 : 1 + len(self.spec.description.parameters)]
        return [pt.constant(self.times), *parameters, *self.covariates]

    @cached_property
    def observed(self) -> np.ndarray:
        n_series, _, size = Term(self.model, self.rv).observed.shape
        return np.full((n_series, len(self.times) - 1, size), np.nan)


def future_times(term: Term, index: pd.Index, steps: int, times: Any) -> tuple[np.ndarray, pd.Index]:
    """The last observed time and the `steps` after it, and the labels of those."""
    n_rows = len(index)
    if not isinstance(index, pd.PeriodIndex) and (dates := as_dates(index)) is not None:
        index = dates
    labels = continue_index(index, n_rows, steps) if times is None else pd.Index(times)
    if len(labels) != steps:
        raise ValueError(f"steps={steps} but `times` has {len(labels)} values. Give one time for each step.")
    if not term.spec.timed:
        return n_rows + np.arange(steps + 1.0), labels
    past = term.arguments[0].eval(mode="FAST_COMPILE")[1:]
    if _counts_as(index, past):
        clock = _clock(index.append(_of_kind(labels, index)))[n_rows - 1 :]
        return past[-1] + clock - clock[0], _of_kind(labels, index)
    following = continue_index(pd.Index(past), n_rows, steps) if times is None else labels
    return _clock(pd.Index(past).append(following))[n_rows - 1 :], labels


def _clock(labels: pd.Index) -> np.ndarray:
    times = read_timeline(labels, None, None).times
    assert times is not None
    return times


def _counts_as(index: pd.Index, times: np.ndarray) -> bool:
    """Whether the model's times were read from these labels."""
    try:
        return bool(np.allclose(np.diff(_clock(index)), np.diff(times), rtol=1e-9, atol=0))
    except TypeError, ValueError:
        return False


def _of_kind(labels: pd.Index, index: pd.Index) -> pd.Index:
    return pd.DatetimeIndex(labels, tz=index.tz) if isinstance(index, pd.DatetimeIndex) else labels


def _past_covariates(term: Term) -> dict[str, Variable]:
    names = term.spec.description.covariates
    return dict(zip(names, term.arguments[len(term.arguments) - len(names) :], strict=True))


def covariate_sources(term: Term) -> dict[str, dict[str, Variable]]:
    """For each covariate, the `pm.Data` that it is computed from."""
    data = set(term.model.data_vars)
    return {
        name: {v.name: v for v in ancestors([value], blockers=term.model.basic_RVs) if v in data}
        for name, value in _past_covariates(term).items()
    }


def future_covariates(term: Term, given: Mapping[str, Any], steps: int) -> list[Variable]:
    """Each covariate's future rows: as given, or computed from the future rows of its `pm.Data`."""
    columns, (n_series, n_rows, _) = term.spec.description.covariates, term.observed.shape
    past, covariates = _past_covariates(term), []
    for name, sources in covariate_sources(term).items():
        over_time = {key for key, data in sources.items() if n_rows in np.shape(data.get_value())}
        if over_time and over_time <= set(given):
            new = {
                data: _like(data, given[key], key, n_rows, steps)
                for key, data in sources.items()
                if key in given
            }
            covariates.append(new[past[name]] if past[name] in new else graph_replace(past[name], new))
        elif name in given:
            covariates.append(_shaped(given[name], name, columns[name], n_series, steps))
        else:
            by_data = f", or those of its data {sorted(over_time)}" * bool(over_time - {name})
            raise ValueError(
                f"The forecast of {term.name} needs the future of covariate {name!r}. "
                f"Give its next {steps} rows in covariates={{{name!r}: ...}}{by_data}."
            )
    return covariates


def _like(data: Variable, value: Any, name: str, n_rows: int, steps: int) -> Variable:
    values, past = read_covariate(value, name, None).values, np.shape(data.get_value())
    allowed = [
        (*past[:axis], steps, *past[axis + 1 :]) for axis, length in enumerate(past) if length == n_rows
    ]
    if values.shape not in (allowed or [past]):
        raise _wrong_shape(name, values.shape, (allowed or [past])[0])
    return pt.constant(values.astype(data.dtype))


def _shaped(value: Any, name: str, column: Input, n_series: int, steps: int) -> Variable:
    """Rows for all series, or for each. An expression of model variables is taken as it is."""
    if isinstance(value, Variable):
        return value
    read, shared = read_covariate(value, name, None), (steps, *column.shape)
    expected = (n_series,) * column.per_series + shared
    is_turned = read.time_axis == 0 or read.values.shape != expected
    values = read.values
    if column.per_series and is_turned and values.shape == (steps, n_series, *column.shape):
        values = values.swapaxes(0, 1)
    if values.shape not in (expected, shared):
        raise _wrong_shape(name, values.shape, expected)
    return pt.constant(np.broadcast_to(values, expected).copy())


def _wrong_shape(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"Covariate {name!r} has shape {found}. Give only its future rows, in shape {expected}."
    )
