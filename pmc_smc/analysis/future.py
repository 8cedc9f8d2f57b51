"""A state-space term carried past its data, under a scenario if there is one."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp

from pmc_smc.analysis.trace import has_group, posterior_of
from pmc_smc.data.blanks import require_complete
from pmc_smc.data.clock.forcing import Knots
from pmc_smc.data.clock.timeline import Timeline
from pmc_smc.data.covariates import named_values
from pmc_smc.data.dims import Dims, data_in
from pmc_smc.data.layout import Field
from pmc_smc.data.observed import Labelled
from pmc_smc.filters.spec import Spec
from pmc_smc.model.graphs import evaluate_once, shape_of
from pmc_smc.variables.new_rows import RowReader, replaced, require_known
from pmc_smc.variables.terms import Term


@dataclass(frozen=True, eq=False)
class Future(Term):
    """`times` starts with that of the last observation. Nothing is observed."""

    index: pd.Index
    times: np.ndarray
    values: list[Variable]  # The parameters, then the covariates.
    knots: Mapping[str, Knots]

    @cached_property
    def spec(self) -> Spec:
        past, fitted = self.declared, Term(self.model, self.rv)
        if presample := fitted.spec.presample:
            past = replace(past, presample=presample.after(fitted.observed))
        layout = replace(past.layout, knots=past.layout.knots | dict(self.knots))
        return replace(past, timed=True, layout=layout).suited_to(self.times)

    @property
    def seed(self) -> None:
        return None

    @property
    def arguments(self) -> list[Variable]:
        return [pt.constant(self.times), *self.values]

    @cached_property
    def observed(self) -> np.ndarray:
        n_series, _, size = Term(self.model, self.rv).observed.shape
        return np.full((n_series, len(self.index), size), np.nan)


def futures(terms: Sequence[Term], steps: int, covariates: Any, times: Any, do: Any) -> list[Future]:
    """Each term over its next `steps` rows, from the arguments of `forecast`."""
    readers, given = [RowReader(term) for term in terms], named_values(covariates)
    require_known(given, readers)
    if not isinstance(do := {} if do is None else do, Mapping):
        raise TypeError("`do` must name what it sets. Give a dict, such as {'rate': 0.0}.")
    do = {getattr(key, "name", key): value for key, value in do.items()}
    # Numbers for what runs over time are simply its future rows.
    known = set().union(*(reader.names for reader in readers))
    rows = {name: value for name, value in do.items() if name in known and not isinstance(value, Variable)}
    changes = dict(_change(name, do[name], terms) for name in do if name not in rows)
    return [_future(reader, steps, given, rows, times, changes) for reader in readers]


def _future(
    reader: RowReader,
    steps: int,
    given: Mapping[str, Any],
    set_rows: Mapping[str, Any],
    times: Any,
    changes: Mapping[Variable, Any],
) -> Future:
    term, model, rows = reader.term, reader.model, reader.following(reader.timeline, steps, times)
    given = dict(given)
    for name in reader.names & set_rows.keys():
        known = reader.fields[reader.data[name]] if name in reader.data else reader.layout.covariates[name]
        is_number = isinstance(set_rows[name], numbers.Real)
        given[name] = np.full(known.batch_shape(steps), set_rows[name]) if is_number else set_rows[name]
        for covariate, sources in reader.sources.items():
            if covariate != name and reader.data.get(name) in sources:
                given.pop(covariate, None)
    new = reader.read_covariates(given, rows)
    for name, values in new.values.items():
        require_complete(Labelled(values, rows.index), name)
        new.expressions[name] = pt.constant(values.swapaxes(0, int(reader.layout.covariates[name].by_series)))
    for data, values in new.data.items():
        require_complete(Labelled(values, rows.index, time_axis=reader.fields[data].time_axis), data.name)

    parameters = term.arguments[1 : 1 + len(term.spec.description.parameters)]
    expressions = reader.forced | new.expressions
    covariates = replaced([expressions[name] for name in term.spec.description.covariates], changes, model)
    data = {data: _typed_like(values, data) for data, values in new.data.items()}
    inputs = [*replaced(parameters, changes, model), *replaced(covariates, data, model)]
    future = Future(
        term.model, term.rv, _labels(rows, reader, times is not None), rows.grid(steps), inputs, new.knots
    )
    for knots in future.spec.layout.knots.values():
        knots.require_cover(future.times)
    return future


def _labels(rows: Timeline, reader: RowReader, are_given: bool) -> pd.Index:
    index = rows.clock if are_given and rows.clock is not None else rows.index
    return pd.RangeIndex(rows.length) + (reader.n_rows + 1) if index is None else index


def _typed_like(values: np.ndarray, variable: Variable) -> np.ndarray:
    """Whole numbers may serve as indices. A fraction is never cut down to one."""
    return values.astype(variable.dtype) if np.array_equal(values.astype(variable.dtype), values) else values


def _change(name: str, value: Any, terms: Sequence[Term]) -> tuple[Variable, Any]:
    """The variable that `do` names, and what takes its place."""
    model, argument = terms[0].model.root, f"do[{name!r}]"
    read = set(ancestors([value for term in terms for value in term.arguments[1:]], blockers=model.basic_RVs))
    if (variable := model.named_vars.get(name)) not in read:
        raise ValueError(
            f"`do` names {name!r}, which the forecast does not read. "
            f"Choose from {[key for key, each in model.named_vars.items() if each in read]}."
        )
    shape = shape_of(variable)
    if not isinstance(value, Variable):
        if np.ndim(value) == 0 and not isinstance(value, Mapping):
            value = np.full(shape, value)
        one = Timeline(None, 0.0, None, length=1)
        values = Field(shape, Dims.of(variable, model).labels).read(value, argument, one).values[0]
        if np.isnan(values).any():
            raise ValueError(f"{argument} holds NaN. Give numbers.")
        return variable, _typed_like(values, variable)
    draws = (v for v in ancestors([value], blockers=model.basic_RVs) if v.owner and v not in model.basic_RVs)
    if any(isinstance(draw.owner.op, RNGConsumerOp) for draw in draws):
        raise ValueError(f"{argument} holds a draw. Give numbers, or an expression of the model's variables.")
    if shape_of(value) not in (shape, ()):
        raise ValueError(f"{argument} has shape {shape_of(value)}. Give one value, or shape {shape}.")
    return variable, value if value.ndim == variable.ndim else pt.broadcast_to(value, variable.shape)


def require_fitted_past(trace: Any, terms: Sequence[Term]) -> None:
    """The last state is found by filtering the past, so a scenario in the model would rewrite that too."""
    model, posterior = terms[0].model.root, posterior_of(trace)
    fitted = trace["constant_data"] if has_group(trace, "constant_data") else {}
    for term in terms:
        for data in data_in(term.arguments, model):
            if data.name in posterior or (data.name in fitted and not _extends(data, fitted, term)):
                raise ValueError(
                    f"{data.name!r} has changed since the fit, and it is unclear whether the past should "
                    f"change with it. Set it back, and give its future value in do={{{data.name!r}: ...}} "
                    "or its future rows in `covariates`. To change the past too, fit again."
                )


def _extends(data: Variable, fitted: Mapping[str, Any], term: Term) -> bool:
    """Whether it holds what was fitted, and at most the rows that were observed since."""
    now, then = np.asarray(evaluate_once(data)), fitted[data.name].values
    if now.size == then.size:
        return np.array_equal(now.ravel(), then.ravel(), equal_nan=True)
    n_rows = term.observed.shape[1]
    if now.ndim != then.ndim or any(
        a != b and a != n_rows for a, b in zip(now.shape, then.shape, strict=True)
    ):
        return False
    shared = tuple(map(slice, np.minimum(now.shape, then.shape)))
    return np.array_equal(now[shared], then[shared], equal_nan=True)
