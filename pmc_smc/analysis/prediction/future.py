"""A state-space term carried onwards from one of its rows, under a scenario if there is one."""

import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp

from pmc_smc.analysis.prediction.stretch import Stretch
from pmc_smc.analysis.trace import has_group, posterior_of
from pmc_smc.data.blanks import require_complete
from pmc_smc.data.clock.forcing import Forcing, Knots
from pmc_smc.data.clock.timeline import Timeline
from pmc_smc.data.covariates import named_values
from pmc_smc.data.dims import Dims, data_in
from pmc_smc.data.layout import Field
from pmc_smc.data.observed import Labelled
from pmc_smc.filters.spec import Spec
from pmc_smc.model.graphs import evaluate_once, shape_of
from pmc_smc.variables.new_rows import NewCovariates, RowReader, replaced, require_known
from pmc_smc.variables.past import for_data
from pmc_smc.variables.terms import Term


@dataclass(frozen=True, eq=False)
class Future(Term):
    """A term over a stretch of rows, in which nothing is observed."""

    stretch: Stretch
    values: list[Variable]  # The parameters, then the covariates.
    knots: Mapping[str, Knots]

    @cached_property
    def spec(self) -> Spec:
        spec, past, first = self.declared, self.stretch.reader.term, self.stretch.first
        if not first:
            spec = replace(spec, presample=self.at_the_start.presample)
        elif presample := past.spec.presample:
            spec = replace(spec, presample=presample.after(past.observed[:, :first]))
        layout = replace(spec.layout, knots=spec.layout.knots | dict(self.knots))
        return replace(spec, timed=True, layout=layout).suited_to(self.stretch.grid)

    @cached_property
    def at_the_start(self) -> Spec:
        """Its `initial` also gives the lags of a presample that is a model variable."""
        return for_data(self.declared, self.observed, self.values, insist=False)

    @property
    def seed(self) -> None:
        return None

    @property
    def arguments(self) -> list[Variable]:
        return [pt.constant(self.stretch.grid), *self.values]

    @cached_property
    def observed(self) -> np.ndarray:
        n_series, _, size = self.stretch.reader.term.observed.shape
        return np.full((n_series, self.stretch.steps, size), np.nan)


def futures(stretches: Sequence[Stretch], covariates: Any, do: Any) -> list[Future]:
    """Each term over its stretch, from the arguments of `forecast` or `simulate`."""
    readers, given = [stretch.reader for stretch in stretches], named_values(covariates)
    require_known(given, readers)
    if not isinstance(do := {} if do is None else do, Mapping):
        raise TypeError("`do` must name what it sets. Give a dict, such as {'rate': 0.0}.")
    do = {getattr(key, "name", key): value for key, value in do.items()}
    # Numbers for what runs over time are simply its rows.
    known = set().union(*(reader.names for reader in readers))
    rows = {name: value for name, value in do.items() if name in known and not isinstance(value, Variable)}
    terms = [reader.term for reader in readers]
    changes = dict(_change(name, do[name], terms) for name in do if name not in rows)
    return [_future(stretch, given, rows, changes) for stretch in stretches]


def _future(
    stretch: Stretch, given: Mapping[str, Any], set_rows: Mapping[str, Any], changes: Mapping[Variable, Any]
) -> Future:
    reader, term, model = stretch.reader, stretch.reader.term, stretch.reader.model
    given = {name: value for name, value in given.items() if name in reader.names}
    for name in reader.names & set_rows.keys():
        given[name] = _on_every_row(set_rows[name], name, stretch)
        for covariate, sources in reader.sources.items():
            if covariate != name and reader.data.get(name) in sources:
                given.pop(covariate, None)
    forcings = {name: given.pop(name) for name in list(given) if isinstance(given[name], Forcing)}
    forced = reader.read_given(forcings, stretch.timeline)

    parts = []
    if stretch.n_own:
        own, given = _split(given, set_rows.keys(), stretch)
        whole = _evaluated(own, reader.covariates, reader, changes)
        parts.append({name: rows[_along(reader, name, stretch.own)] for name, rows in whole.items()})
    if stretch.new:
        new = reader.read_covariates(given, stretch.new)
        _require_complete(new, reader, stretch.new)
        parts.append(_evaluated(new, {}, reader, changes))
    covariates, knots = _forcings(forced, stretch, changes)
    for name in reader.covariates:
        covariates[name] = pt.concatenate([part[name] for part in parts], _row_axis(reader, name))

    parameters = replaced(term.arguments[1 : 1 + len(term.spec.description.parameters)], changes, model)
    inputs = [*parameters, *(covariates[name] for name in term.spec.description.covariates)]
    future = Future(term.model, term.rv, stretch, inputs, knots)
    for each in future.spec.layout.knots.values():
        each.require_cover(stretch.grid)
    return future


def _on_every_row(value: Any, name: str, stretch: Stretch) -> Any:
    """One number in `do` stands for all the rows, or for all the times of a `Forcing`."""
    if not isinstance(value, numbers.Real):
        return value
    known = _field(stretch.reader, name)
    for knots in stretch.reader.layout.knots.values():
        if knots.name == name and name not in stretch.reader.data:
            return Forcing(knots.labels, np.full((len(knots.labels), *known.shape), value))
    return np.full(known.batch_shape(stretch.steps), value)


def _field(reader: RowReader, name: str) -> Field:
    return reader.fields[reader.data[name]] if name in reader.data else reader.layout.covariates[name]


def _along(reader: RowReader, name: str, rows: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * _row_axis(reader, name), rows)


def _row_axis(reader: RowReader, name: str) -> int:
    return int(reader.term.spec.description.covariates[name].per_series)


def _split(
    given: Mapping[str, Any], are_whole: Collection[str], stretch: Stretch
) -> tuple[NewCovariates, dict[str, Any]]:
    """All the model's own rows of what is given for the whole stretch, and what is given for new rows."""
    reader, own, later = stretch.reader, NewCovariates(), dict(given)
    for name, value in given.items():
        try:
            read = reader.read_given({name: value}, stretch.timeline)
        except ValueError:
            if name in are_whole or not stretch.new:
                raise
            continue  # It has only the rows after the data, and is judged as such.
        _require_complete(read, reader, stretch.timeline)
        for data, values in read.data.items():
            axis = reader.fields[data].time_axis or 0
            rows, values = (
                np.moveaxis(evaluate_once(data), axis, 0).astype(float),
                np.moveaxis(values, axis, 0),
            )
            rows[stretch.own] = values[: stretch.n_own]
            own.data[data], later[name] = (np.moveaxis(x, 0, axis) for x in (rows, values[stretch.n_own :]))
        for key, rows in _as_expressions(read, reader).items():
            at, head = (_along(reader, key, span) for span in (stretch.own, np.s_[: stretch.n_own]))
            own.expressions[key] = reader.covariates[key].astype("float64")[at].set(rows[head])
            rest, known = rows[_along(reader, key, np.s_[stretch.n_own :])], reader.layout.covariates[key]
            later[name] = rest.swapaxes(_row_axis(reader, key), known.time_axis or 0)
    return own, later


def _require_complete(new: NewCovariates, reader: RowReader, rows: Timeline) -> None:
    for name, values in new.values.items():
        require_complete(Labelled(values, rows.index), name)
    for data, values in new.data.items():
        require_complete(Labelled(values, rows.index, time_axis=reader.fields[data].time_axis), data.name)


def _as_expressions(new: NewCovariates, reader: RowReader) -> dict[str, Variable]:
    return new.expressions | {
        name: pt.constant(values.swapaxes(0, _row_axis(reader, name))) for name, values in new.values.items()
    }


def _evaluated(
    new: NewCovariates, others: Mapping[str, Variable], reader: RowReader, changes: Mapping[Variable, Any]
) -> dict[str, Variable]:
    """The `new` covariates and any `others`, under the `changes` and on the new data."""
    expressions = dict(others) | _as_expressions(new, reader)
    data = {data: _typed_like(values, data) for data, values in new.data.items()}
    changed = replaced(list(expressions.values()), changes, reader.model)
    return dict(zip(expressions, replaced(changed, data, reader.model), strict=True))


def _forcings(
    new: NewCovariates, stretch: Stretch, changes: Mapping[Variable, Any]
) -> tuple[dict[str, Variable], dict[str, Knots]]:
    """The values and the new knots. Over the data's rows, a new `Forcing` may take over from the old."""
    reader, knots = stretch.reader, dict(new.knots)
    for key in new.knots if stretch.n_own else ():
        knots[key], count = new.knots[key].after(reader.layout.knots[key])
        earlier = reader.forced[key][_along(reader, key, np.s_[:count])]
        new.expressions[key] = pt.concatenate([earlier, new.expressions[key]], _row_axis(reader, key))
    return _evaluated(new, reader.forced, reader, changes), knots


def _typed_like(values: np.ndarray, variable: Variable) -> np.ndarray:
    """Whole numbers may serve as indices. A fraction is never cut down to one."""
    return values.astype(variable.dtype) if np.array_equal(values.astype(variable.dtype), values) else values


def _change(name: str, value: Any, terms: Sequence[Term]) -> tuple[Variable, Any]:
    """The variable that `do` names, and what takes its place."""
    model, argument = terms[0].model.root, f"do[{name!r}]"
    read = set(ancestors([value for term in terms for value in term.arguments[1:]], blockers=model.basic_RVs))
    if (variable := model.named_vars.get(name)) not in read:
        raise ValueError(
            f"`do` names {name!r}, which no state-space variable reads. "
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
