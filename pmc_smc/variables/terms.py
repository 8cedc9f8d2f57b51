"""The state-space terms of a model, with their data and their inputs at a point."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pymc.pytensorf import extract_obs_data
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pmc_smc.filters.spec import Inputs, Spec
from pmc_smc.variables.ops import NO_SEED, StateSpaceRV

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
    def spec(self) -> Spec:
        return self.rv.owner.op.spec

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
        return self.spec.as_panel(extract_obs_data(self.model.rvs_to_values[self.rv]))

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


def is_state_space(variable: Variable) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, StateSpaceRV)


def find_terms(model: pm.Model | None) -> list[Term]:
    """The observed state-space variables of `model`, or of the model in context."""
    model = pm.modelcontext(model)
    terms = [Term(model, rv) for rv in model.observed_RVs if is_state_space(rv)]
    if not terms:
        raise ValueError(
            "The model has no observed state-space variable. Add one, such as pmc_smc.StateSpace."
        )
    return terms
