"""Covariates that are expressions of model variables, such as `X @ beta`, taken apart for a stream.

Only the data in such an expression can arrive row by row, or be saved. So those become the covariates, the
variables become parameters, and the formula for one row moves into the description.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from pmc_smc.model.description import Description, leaves
from pmc_smc.model.graphs import evaluate_once, shape_of
from pmc_smc.model.lowering.lower import Lowering, Unsupported
from pmc_smc.model.parameters import Input
from pmc_smc.symbolic.expr import Expr, Source, at_least
from pmc_smc.symbolic.matrices import as_array, product
from pmc_smc.variables.new_rows import NewCovariates, replaced
from pmc_smc.variables.terms import without_dims

_MOST_FORCED_PARAMETERS = 500  # Each is a term in the compiled step.


def value_of(data: Variable) -> np.ndarray:
    if isinstance(data, SharedVariable):
        return data.get_value()
    return np.asarray(data.data) if isinstance(data, Constant) else evaluate_once(data)


def _arrays_in(expression: Variable, model: pm.Model) -> list[Variable]:
    roots = (v for v in ancestors([expression], blockers=model.basic_RVs) if v.owner is None)
    return [root for root in roots if getattr(root, "ndim", 0)]


@dataclass(frozen=True)
class Formula:
    """One row of a covariate. `sources` names the arrays in its graph, by position, that run over time."""

    model: pm.Model
    sources: Mapping[int, str]
    bound: Mapping[Variable, np.ndarray]  # The leaves of model variables.

    def lowered(self, expression: Variable, rows: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """`expression`, with `rows` in place of its data."""
        arrays = _arrays_in(expression, self.model)
        known = {array: value_of(array) for array in self.model.data_vars}
        try:
            over_time = {arrays[position]: rows[name] for position, name in self.sources.items()}
            given = {**known, **self.bound, **over_time}
            inputs, (plain,) = without_dims(list(given), [expression])
            return Lowering(dict(zip(inputs, given.values(), strict=True)))(plain)
        except Unsupported, ValueError, IndexError, AssertionError:
            return None

    def data(self, expression: Variable) -> dict[str, np.ndarray]:
        arrays = _arrays_in(expression, self.model)
        return {name: value_of(arrays[position]) for position, name in self.sources.items()}


class Covariates:
    """`description` reads only data as covariates, whose rows so far are `values`.

    Its parameters are those that it had, then `variables`.
    """

    def __init__(
        self,
        description: Description,
        given: list[Variable],
        model: pm.Model,
        n_rows: int,
        forced: Collection[str],
    ) -> None:
        self.model, self.variables = model, list[Variable]()
        self.values: dict[str, np.ndarray] = {}
        self.forced: dict[str, np.ndarray] = {}  # The values of each `Forcing`, which has no rows.
        self.inputs: dict[str, Input] = {}
        self._given = dict(zip(description.covariates, given, strict=True))
        self._weighed: set[str] = set()
        self._formulas: dict[str, Formula] = {}
        self._parameters, self._bound = list(description.parameters), dict[Variable, np.ndarray]()
        replacements: dict[Expr, Expr] = {}
        for name, old in description.covariates.items():
            if set(ancestors([self._given[name]])).isdisjoint(model.free_RVs):
                new = self._add(name, value_of(self._given[name]), old.shape, old.per_series)
            else:
                new = self._weigh(name, old) if name in forced else self._take_apart(name, old, n_rows)
            if name in forced:
                self.forced[name], _ = self.values.pop(name), self._given.pop(name)
            replacements |= zip(leaves(Source.COVARIATE, old.size, old.column), new.flat, strict=True)
        if self._formulas or self._weighed:
            layout = {"parameters": tuple(self._parameters), "covariates": self.inputs}
            description = replace(description.given(replacements), **layout)  # type: ignore[arg-type]
        self.description = description

    def _add(self, name: str, values: np.ndarray, shape: tuple[int, ...], per_series: bool) -> np.ndarray:
        if name not in self.inputs:
            self.inputs[name] = Input(shape, per_series, sum(known.size for known in self.inputs.values()))
            self.values[name] = values
        return leaves(Source.COVARIATE, shape, self.inputs[name].column)

    def _weigh(self, name: str, covariate: Input) -> np.ndarray:
        """A `Forcing`'s values become parameters, and the covariate is the place among their times."""
        shape = shape_of(self._given[name])[covariate.per_series :]
        if math.prod(shape) > _MOST_FORCED_PARAMETERS:
            raise NotImplementedError(
                f"SMC2 takes a Forcing of model variables with at most {_MOST_FORCED_PARAMETERS} values. "
                "Give it fewer times, or only the data, and bring in the variables inside the functions."
            )
        parameter = Input(shape, covariate.per_series, sum(known.size for known in self._parameters))
        self._parameters.append(parameter)
        self.variables.append(self._given[name])
        self._weighed.add(name)
        place = self._add(name, np.arange(float(shape[0])), (), per_series=False).item()
        weights = as_array([at_least(1 - abs(place - knot), 0) for knot in range(shape[0])])
        values = leaves(Source.PARAMETER, parameter.size, parameter.column).reshape(shape[0], -1)
        return product(weights, values)

    def table(self, values: Mapping[str, np.ndarray], count: int, n_series: int) -> np.ndarray:
        """Rows of `inputs` side by side, as (row, series or 1, column). Those of a `Forcing` hold ones."""
        n_series = n_series if any(known.per_series for known in self.inputs.values()) else 1
        table = np.ones((count, n_series, sum(known.size for known in self.inputs.values())))
        for name, rows in values.items():
            known = self.inputs[name]
            table[..., known.column : known.column + known.size] = np.reshape(rows, (count, -1, known.size))
        return table

    def split(self, table: np.ndarray) -> dict[str, np.ndarray]:
        """The reverse of `table`, with each covariate laid out as the distribution takes it."""
        values = {}
        for name, known in self.inputs.items():
            columns = table[..., known.column : known.column + known.size].swapaxes(0, 1)
            values[name] = columns.reshape(*columns.shape[:2], *known.shape)[
                np.s_[:] if known.per_series else 0
            ]
        return values

    def own_table(self, count: int, n_series: int) -> np.ndarray:
        """Of the model's own rows."""
        values = {name: v.swapaxes(0, int(self.inputs[name].per_series)) for name, v in self.values.items()}
        return self.table(values, count, n_series)

    def new_forcings(self, new: NewCovariates) -> dict[str, np.ndarray]:
        for name, knots in new.knots.items():
            if name in self._weighed or not set(ancestors([new.expressions[name]])).isdisjoint(
                self.model.free_RVs
            ):
                raise NotImplementedError(
                    f"SMC2 cannot swap Forcing {knots.name!r}, as it holds model variables. Build the model "
                    "with one that covers the later times too."
                )
        return {name: value_of(new.expressions[name]) for name in new.knots}

    def _take_apart(self, name: str, covariate: Input, n_rows: int) -> np.ndarray:
        expression, sources = self._given[name], dict[int, str]()
        used = set(ancestors([expression], blockers=self.model.basic_RVs))
        for variable in (rv for rv in self.model.free_RVs if rv in used and rv not in self._bound):
            parameter = Input(shape_of(variable), False, sum(known.size for known in self._parameters))
            self._bound[variable] = leaves(Source.PARAMETER, parameter.shape, parameter.column)
            self._parameters.append(parameter)
            self.variables.append(variable)
        for position, array in enumerate(_arrays_in(expression, self.model)):
            if len(values := value_of(array)) == n_rows:
                sources[position] = array.name or f"{name}_data{len(sources)}"
                self._add(sources[position], values, values.shape[1:], per_series=False)
        self._formulas[name] = formula = Formula(self.model, sources, self._bound)

        # The formula holds for every row if two rows together give what each gives alone.
        first, second = self._row(formula, 0), self._row(formula, 1)
        both = formula.lowered(expression, {key: np.concatenate([first[key], second[key]]) for key in first})
        alone = [formula.lowered(expression, row) for row in (first, second)]
        if (
            covariate.per_series
            or any(row is None or row.shape != (1, *covariate.shape) for row in alone)
            or not np.array_equal(both, np.concatenate(alone))  # type: ignore[arg-type]
        ):
            raise NotImplementedError(
                f"SMC2 cannot extend covariate {name!r} to new rows. Compute each of its rows from model "
                "variables and the same row of some data, as in X @ beta, or pass the data as the covariate."
            )
        return alone[0]  # type: ignore[return-value]

    def _row(self, formula: Formula, lag: int) -> dict[str, np.ndarray]:
        inputs = {name: self.inputs[name] for name in formula.sources.values()}
        return {name: leaves(Source.COVARIATE, (1, *i.shape), i.column, lag) for name, i in inputs.items()}

    def rows(self, new: NewCovariates) -> dict[str, np.ndarray]:
        """The new rows of each of `inputs`, with time first."""
        rows: dict[str, np.ndarray] = {}
        for name, own in self._given.items():
            expression = new.expressions.get(name)
            if name in self._formulas and expression is own and new.data:
                rows |= {data.name: values for data, values in new.data.items() if data.name in self.inputs}
            elif name in self._formulas:
                rows |= self._data_in(name, expression)
            elif expression is None:
                rows[name] = new.values[name]
            elif set(ancestors([expression])).isdisjoint(self.model.free_RVs):
                known = new.data.get(expression)
                values = value_of(*replaced([expression], new.data, self.model)) if known is None else known
                rows[name] = np.asarray(values, float).swapaxes(0, int(self.inputs[name].per_series))
            else:
                raise ValueError(
                    f"Covariate {name!r} holds no model variables. Give its new rows as numbers."
                )
        return rows

    def _data_in(self, name: str, expression: Any) -> dict[str, np.ndarray]:
        formula, row = self._formulas[name], self._row(self._formulas[name], 0)
        if isinstance(expression, Variable) and np.array_equal(
            formula.lowered(expression, row),  # type: ignore[arg-type]
            formula.lowered(self._given[name], row),  # type: ignore[arg-type]
        ):
            return formula.data(expression)
        raise ValueError(
            f"Covariate {name!r} is an expression of model variables. Give the same expression on the new "
            "rows, or the new rows of the pm.Data that it is computed from."
        )
