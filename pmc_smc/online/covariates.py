"""Covariates that are expressions of model variables, such as `X @ beta`, taken apart for a stream.

Only the data in such an expression can arrive row by row, or be saved. So those become the covariates, the
variables become parameters, and the formula for one row moves into the description.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from pmc_smc.model.description import Description, RandomMap, leaves
from pmc_smc.model.graphs import evaluate_once, shape_of
from pmc_smc.model.lower import Lowering, Unsupported
from pmc_smc.model.parameters import Input
from pmc_smc.symbolic.expr import Expr, Source, evaluate, leaf
from pmc_smc.symbolic.matrices import substituted
from pmc_smc.variables.new_rows import NewCovariates, replaced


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
            return Lowering({**known, **self.bound, **over_time})(expression)
        except Unsupported, ValueError, IndexError, AssertionError:
            return None

    def data(self, expression: Variable) -> dict[str, np.ndarray]:
        arrays = _arrays_in(expression, self.model)
        return {name: value_of(arrays[position]) for position, name in self.sources.items()}


class Covariates:
    """`description` reads only data as covariates, whose rows so far are `values`.

    Its parameters are those that it had, then `variables`.
    """

    def __init__(self, description: Description, given: list[Variable], model: pm.Model, n_rows: int) -> None:
        self.model, self.variables = model, list[Variable]()
        self.values: dict[str, np.ndarray] = {}
        self.inputs: dict[str, Input] = {}
        self._given = dict(zip(description.covariates, given, strict=True))
        self._formulas: dict[str, Formula] = {}
        self._parameters, self._bound = list(description.parameters), dict[Variable, np.ndarray]()
        replacements: dict[Expr, Expr] = {}
        for name, old in description.covariates.items():
            if set(ancestors([self._given[name]])).isdisjoint(model.free_RVs):
                new = self._add(name, value_of(self._given[name]), old.shape, old.per_series)
            else:
                new = self._take_apart(name, old, n_rows)
            replacements |= zip(leaves(Source.COVARIATE, old.size, old.column), new.flat, strict=True)
        if self._formulas:
            layout = {"parameters": tuple(self._parameters), "covariates": self.inputs}
            description = replace(_rewritten(description, replacements), **layout)  # type: ignore[arg-type]
        self.description = description

    def _add(self, name: str, values: np.ndarray, shape: tuple[int, ...], per_series: bool) -> np.ndarray:
        if name not in self.inputs:
            self.inputs[name] = Input(shape, per_series, sum(known.size for known in self.inputs.values()))
            self.values[name] = values
        return leaves(Source.COVARIATE, shape, self.inputs[name].column)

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


def _rewritten(old: Description, replacements: dict[Expr, Expr]) -> Description:
    def rewrite(part: Any) -> Any:
        if isinstance(part, RandomMap):
            return part.given(replacements)
        return None if part is None else substituted(part, replacements).item()

    def draw_observation(read: Callable[[Source, int], Any], *arguments: Any) -> np.ndarray:
        def read_old(source: Source, column: int) -> Any:
            return evaluate([replacements.get(leaf(source, column), leaf(source, column))], read)[0]

        return old.draw_observation(read_old, *arguments)

    names = (
        "initial",
        "transition",
        "log_observation",
        "observation",
        "proposal",
        "log_proposal",
        "lookahead",
    )
    return replace(
        old,
        draw_observation=draw_observation,
        derive_log_transition=lambda: rewrite(old.log_transition),
        **{name: rewrite(getattr(old, name)) for name in names},
    )
