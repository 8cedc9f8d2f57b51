"""The one reader of rows that come after a model's own: for `forecast`, `SMC2.update` and `SMC2.forecast`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle

from pmc_smc.data.clock.forcing import Forcing, Knots
from pmc_smc.data.clock.sequel import following
from pmc_smc.data.clock.timeline import Timeline
from pmc_smc.data.dims import Dims, data_in
from pmc_smc.data.layout import Field
from pmc_smc.model.graphs import evaluate_once, shape_of
from pmc_smc.variables.labels import Labels
from pmc_smc.variables.terms import Term, with_dims_of


@dataclass(frozen=True)
class NewCovariates:
    """Each covariate is among the `values` or the `expressions`, which may read the `data`."""

    values: dict[str, np.ndarray] = field(default_factory=dict)  # With their rows first.
    expressions: dict[str, Variable] = field(default_factory=dict)
    data: dict[Variable, np.ndarray] = field(default_factory=dict)  # Laid out as each `pm.Data` is.
    knots: dict[str, Knots] = field(default_factory=dict)  # Of the expressions that are a new `Forcing`.


class RowReader:
    def __init__(self, term: Term) -> None:
        self.term, self.model, self.n_rows = term, term.model.root, term.observed.shape[1]
        self.layout, names = term.spec.layout, term.spec.description.covariates
        self.covariates = dict(zip(names, term.arguments[len(term.arguments) - len(names) :], strict=True))
        # A `Forcing` has no rows, and serves later times as it is.
        self.forced = {key: self.covariates.pop(key) for key in self.layout.knots}
        self.sources = {
            name: [data for data in data_in([value], self.model) if self.n_rows in shape_of(data)]
            for name, value in self.covariates.items()
        }
        self.data = {data.name: data for sources in self.sources.values() for data in sources}
        self.fields = {data: self._field_of(data) for data in self.data.values()}
        self._row_wise: set[str] = set()

    @property
    def names(self) -> set[str]:
        """What the user's `covariates` may name."""
        return self.layout.covariates.keys() | self.data.keys()

    @cached_property
    def timeline(self) -> Timeline:
        """The model's own rows as they are now, which `pm.set_data` may have changed."""
        built, index = self.layout.timeline, Labels.of(self.term).index
        now = replace(built, length=self.n_rows)
        if built.times is not None and not isinstance(self.term.arguments[0], Constant):
            grid = evaluate_once(self.term.arguments[0])
            if not np.array_equal(grid, built.grid(self.n_rows)):
                times = grid[..., 1:] if built.has_own_times else np.atleast_2d(grid)[:, 1:].min(axis=0)
                now = replace(now, times=times, start=grid[..., 0], clock=None, origin=None)
        if index is built.index or built.has_own_times:
            return now
        if len(self.model.coords.get(Labels.of(self.term).time) or ()) != self.n_rows:
            return replace(now, index=None, is_indexed=False)
        is_clock = built.labels_are_times and now.clock is not None and len(now.clock) == len(index)
        return replace(now, index=index, clock=index if is_clock else now.clock)

    def following(self, past: Timeline, count: int, times: Any, index: pd.Index | None = None) -> Timeline:
        return following(past, count, times, index, self.layout.observed.series)

    def _field_of(self, data: Variable) -> Field:
        for name, value in self.covariates.items():
            if _is_reshaped(value, data):
                return self.layout.covariates[name]
        dims, shape = Dims.of(data, self.model), shape_of(data)
        is_named = dims.time_axis is not None and shape[dims.time_axis] == self.n_rows
        axis = dims.time_axis or 0 if is_named else shape.index(self.n_rows)
        return Field(
            shape[:axis] + shape[axis + 1 :], dims.besides(axis), time_axis=axis, index=dims.along(axis)
        )

    def read_given(self, given: Mapping[str, Any], rows: Timeline) -> NewCovariates:
        """Those covariates and `pm.Data` of the `rows` that are given."""
        new = NewCovariates()
        for name in filter(self.names.__contains__, given):
            value, argument = given[name], f"covariate {name!r}"
            keys = [key for key, knots in self.layout.knots.items() if knots.name == name]
            if keys and name in self.data:  # It is also the name of other covariates' data.
                keys = keys if isinstance(value, Forcing) else []
            if bool(keys) != isinstance(value, Forcing):
                wanted = "a Forcing. Give a new one, or none" if keys else "no Forcing. Give its new rows"
                raise TypeError(f"In the model, {argument} is {wanted}.")
            if keys:
                knots, values = Knots.of(value, name, rows), self._forced_values(value, name)
                new.knots.update(
                    {key: replace(knots, at_rows=self.layout.knots[key].at_rows) for key in keys}
                )
                new.expressions.update(dict.fromkeys(keys, values))
            elif isinstance(value, Variable) and name in self.covariates:
                new.expressions[name] = self._with_rows(value, name, rows.length)
            elif name in self.data:
                self._require_one_meaning(name)
                known = self.fields[self.data[name]]
                table = known.read(
                    evaluate_once(value) if isinstance(value, Variable) else value, argument, rows
                )
                new.data[self.data[name]] = np.moveaxis(table.values, 0, known.time_axis or 0)
            else:
                new.values[name] = self.layout.covariates[name].read(value, argument, rows).values
        return new

    def read_covariates(self, given: Mapping[str, Any], rows: Timeline) -> NewCovariates:
        """The covariates of the `rows`: each as it is given, or through the `pm.Data` that it comes from."""
        new = self.read_given(given, rows)
        for name, sources in self.sources.items():
            if name in new.values or name in new.expressions:
                continue
            if not sources or not new.data.keys() >= set(sources):
                others = sorted({data.name for data in sources} - {name})
                raise ValueError(
                    f"The new rows of covariate {name!r} are missing. Give its next {rows.length} in "
                    f"covariates={{{name!r}: ...}}" + f", or those of its data {others}" * bool(others) + "."
                )
            self._require_row_wise(name)
            new.expressions[name] = self.covariates[name]
        return new

    def _forced_values(self, forcing: Forcing, name: str) -> Variable:
        known, values, argument = self.layout.covariates[name], forcing.values, f"covariate {name!r}"
        if forcing.table is not None:
            values = pt.constant(known.matched(forcing.table, argument).values)
        if (shape := shape_of(values)[1:]) != known.shape:
            raise ValueError(f"The values of {argument} have shape {shape} at each time. Give {known.shape}.")
        return values.swapaxes(0, 1) if known.by_series else values

    def _with_rows(self, expression: Variable, name: str, count: int) -> Variable:
        known, found = self.layout.covariates[name], shape_of(expression)
        expected = (*known.shape[: known.by_series], count, *known.shape[known.by_series :])
        if found == expected and not (known.by_series and known.time_axis == 0 and count == found[0]):
            return expression
        if len(found) > 1 and (found[1], found[0], *found[2:]) == expected:
            return expression.swapaxes(0, 1)
        raise ValueError(
            f"covariate {name!r} has shape {found}. Give only its new rows, in shape {expected}."
        )

    def _require_one_meaning(self, name: str) -> None:
        """Numbers can only be the data of a covariate that holds parameters, but could be any other."""
        value = self.covariates.get(name)
        if (
            value is not None
            and not _is_reshaped(value, self.data[name])
            and not _random_in(value, self.model)
        ):
            raise ValueError(
                f"{name!r} names both a covariate and the pm.Data that it is computed from, so its new rows "
                "could be either. Rename one of them."
            )

    def _require_row_wise(self, name: str) -> None:
        """A running sum, a lag or a mean over time would start afresh on the new rows."""
        value, first = self.covariates[name], self.n_rows // 2
        if name in self._row_wise or _is_reshaped(value, self.sources[name][0]):
            return
        rng = np.random.default_rng(0)
        point = {rv: rng.random(shape_of(rv)).astype(rv.dtype) for rv in _random_in(value, self.model)}
        later = {
            data: np.delete(evaluate_once(data), np.s_[:first], self.fields[data].time_axis)
            for data in self.sources[name]
        }
        axis = int(self.layout.covariates[name].by_series)
        try:
            with np.errstate(all="ignore"):
                whole, part = (
                    evaluate_once(*replaced([value], point | rows, self.model)) for rows in ({}, later)
                )
            np.testing.assert_allclose(part, np.delete(whole, np.s_[:first], axis), rtol=1e-9, atol=1e-12)
        except AssertionError, ValueError, IndexError:
            raise ValueError(
                f"A row of covariate {name!r} is not computed from the same row of its data alone. "
                f"Give the covariate's own new rows, in covariates={{{name!r}: ...}}."
            ) from None
        self._row_wise.add(name)


def _is_reshaped(value: Variable, data: Variable) -> bool:
    """Whether `value` is the data itself, but for the order of its axes."""
    while value.owner and isinstance(value.owner.op, DimShuffle):
        value = value.owner.inputs[0]
    return value is data


def _random_in(expression: Variable, model: pm.Model) -> list[Variable]:
    used = set(ancestors([expression], blockers=model.basic_RVs))
    return [rv for rv in model.basic_RVs if rv in used]


def replaced(outputs: Sequence[Variable], changes: Mapping[Variable, Any], model: pm.Model) -> list[Variable]:
    """`outputs` with all the `changes` made at once, which may alter shapes. Priors are left alone."""
    new = {
        old: with_dims_of(old, value if isinstance(value, Variable) else pt.constant(value))
        for old, value in changes.items()
    }
    for node in toposort(outputs, blockers=[*new, *model.basic_RVs]):
        if any(source in new for source in node.inputs):
            clone = node.clone_with_new_inputs([new.get(v, v) for v in node.inputs], strict=False)
            new |= {
                old: made for old, made in zip(node.outputs, clone.outputs, strict=True) if old not in new
            }
    return [new.get(output, output) for output in outputs]


def require_known(given: Mapping[str, Any], readers: Sequence[RowReader]) -> None:
    known = set().union(*(reader.names for reader in readers))
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"The model has no covariate {unknown[0]!r}. Give only those that it has: {sorted(known)}."
        )
