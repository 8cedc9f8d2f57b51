"""The state-space terms of a model, with their data and their inputs at a point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import extract_obs_data
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.rewriting.basic import local_view_op
from pytensor.xtensor.type import XTensorType, as_xtensor

from pmc_smc.filters.spec import Inputs, Spec
from pmc_smc.model.flat_function import FlatFunction
from pmc_smc.model.graphs import as_tensor, evaluate_once, shape_of
from pmc_smc.variables.ops import NO_SEED, SeedRV, StateSpaceRV
from pmc_smc.variables.past import carrying_lags, for_data

# These graphs are a few Ops, run far less often than compiling them would repay.
INTERPRETED = Mode(linker="py", optimizer="minimum_compile")


@dataclass(frozen=True, eq=False)
class Term:
    """One observed state-space variable of `model`."""

    model: pm.Model
    rv: Variable

    @property
    def name(self) -> str:
        return self.rv.name

    @property
    def declared(self) -> Spec:
        """As the model was built, whatever its data are now."""
        return self.rv.owner.op.spec

    @cached_property
    def spec(self) -> Spec:
        return for_data(self.declared, self.observed, self.arguments[1:])

    def drawing_lags(self) -> Term:
        """This term or, to predict with, one that also draws the missing lags that no observation follows."""
        presample, lags = self.spec.presample, self.spec.description.lags
        if presample and lags and presample.missing(self.observed, lags.components).any():
            return _DrawingLags(self.model, self.rv)
        return self

    def spec_with(self, **options: Any) -> Spec:
        """The spec, with those of the filter's options replaced that are not None."""
        given = {name: value for name, value in options.items() if value is not None}
        spec = replace(self.spec, options=replace(self.spec.options, **given))
        spec.require_suitable()
        return spec

    @property
    def seed(self) -> Variable | None:
        """The seed's random variable; None under the exact filter."""
        seed = self.rv.owner.inputs[1]
        return None if seed.type.shape == NO_SEED.type.shape else seed

    @property
    def arguments(self) -> list[Variable]:
        """The times, parameters and covariates, as expressions of the model's variables."""
        return self.rv.owner.inputs[3:]

    @cached_property
    def observed(self) -> np.ndarray:
        """The data, as (series, row, component)."""
        return self.declared.as_panel(extract_obs_data(self.model.rvs_to_values[self.rv]))

    @cached_property
    def parents(self) -> list[Variable]:
        """The random variables that the arguments depend on directly."""
        direct = set(ancestors(self.arguments, blockers=self.model.basic_RVs))
        return [rv for rv in self.model.basic_RVs if rv in direct]

    @cached_property
    def _evaluate(self) -> Any:
        stand_ins = [parent.type() for parent in self.parents]
        outputs = graph_replace(self.arguments, dict(zip(self.parents, stand_ins, strict=True)), strict=False)
        return pytensor.function(
            stand_ins, outputs, mode=INTERPRETED, on_unused_input="ignore", trust_input=True
        )

    def values_at(self, point: Mapping[str, Any]) -> list[np.ndarray]:
        """The arguments' values, where `point` maps free variables' names to their natural values."""
        values = []
        for parent in self.parents:
            if parent in self.model.observed_RVs:
                value = extract_obs_data(self.model.rvs_to_values[parent])
            elif parent.name in point:
                value = point[parent.name]
            else:
                raise KeyError(
                    f"`point` lacks {parent.name!r}. Give values for {[p.name for p in self.parents]}."
                )
            value = np.asarray(value, dtype=parent.dtype)
            if value.ndim != parent.ndim:
                raise ValueError(
                    f"`point` gives {parent.name!r} shape {value.shape}, but it has {parent.ndim} axes."
                )
            values.append(value)
        with np.errstate(all="ignore"):
            return self._evaluate(*values)

    def inputs_at(self, point: Mapping[str, Any]) -> Inputs:
        return self.spec.inputs(*self.observed.shape[:2], *self.values_at(point))


class _DrawingLags(Term):
    @cached_property
    def spec(self) -> Spec:
        return carrying_lags(super().spec)


class _Unobserved(Term):
    @cached_property
    def observed(self) -> np.ndarray:
        return self.declared.as_panel(np.full(shape_of(self.rv), np.nan))


def is_state_space(variable: Variable) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, StateSpaceRV)


def is_seed(variable: Variable) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, SeedRV)


def with_dims_of(old: Variable, new: Variable) -> Variable:
    """`new`, fit to take the place of `old` if that is a variable of `pymc.dims`."""
    return as_xtensor(new, old.dims) if isinstance(old.type, XTensorType) else new


def without_dims(
    inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> tuple[list[Variable], list[Variable]]:
    """A copy of a graph on plain tensors, even where it has variables of `pymc.dims`."""
    data = (root for root in graph_inputs(outputs, inputs) if isinstance(root.type, XTensorType))
    plain = {root: pt.constant(evaluate_once(root)) for root in data if root not in inputs}
    plain |= {variable: as_tensor(variable).type(variable.name) for variable in inputs}
    renamed = {old: with_dims_of(old, new) for old, new in plain.items()}
    outputs = graph_replace([*map(as_tensor, outputs)], renamed, strict=False)
    # A Deterministic is a view, which would keep its names.
    outputs = rewrite_graph(outputs, include=(), custom_rewrite=dfs_rewriter(local_view_op), clone=True)
    lowered = rewrite_graph(outputs, include=("lower_xtensor",))
    return [plain[variable] for variable in inputs], list(lowered)


def flat_function(
    values: Sequence[Variable], shapes: Sequence[tuple], outputs: Sequence[Variable], n_densities: int = 0
) -> FlatFunction:
    """A `FlatFunction` of a model's value variables."""
    inputs, outputs = without_dims(values, outputs)
    return FlatFunction(inputs, shapes, outputs, n_densities)


def find_terms(model: pm.Model | None, unobserved: bool = False) -> list[Term]:
    """The observed state-space variables of `model` or, if it has none and they serve, the `unobserved`."""
    model = pm.modelcontext(model)
    terms = [Term(model, rv) for rv in model.observed_RVs if is_state_space(rv)]
    if unobserved and not terms:
        terms = [_Unobserved(model, rv) for rv in model.free_RVs if is_state_space(rv)]
    if not terms:
        raise ValueError(
            "The model has no observed state-space variable. Add one, such as pmc_smc.StateSpace."
        )
    return terms
