"""A model's free variables as the columns of a matrix, on their unconstrained scale, with a row a draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, toposort

from pmc_smc.model.flat_function import FlatFunction
from pmc_smc.model.graphs import shape_of
from pmc_smc.online.population.cloud_loop import map_rows
from pmc_smc.variables.misuse import USED_TWICE, Estimate
from pmc_smc.variables.terms import INTERPRETED, Term, flat_function


@dataclass(frozen=True)
class Columns:
    """Named arrays, flattened side by side along the last axis of a matrix."""

    shapes: dict[str, tuple[int, ...]]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def split(self, matrix: np.ndarray) -> dict[str, np.ndarray]:
        parts, end = {}, 0
        for name, shape in self.shapes.items():
            parts[name] = matrix[..., end : (end := end + math.prod(shape))].reshape(
                matrix.shape[:-1] + shape
            )
        return parts

    def join(self, parts: Sequence[np.ndarray], leading: tuple[int, ...]) -> np.ndarray:
        pairs = zip(parts, self.shapes.values(), strict=True)
        flat = [np.reshape(part, (*leading, math.prod(shape))) for part, shape in pairs]
        return np.concatenate([np.empty((*leading, 0)), *flat], axis=-1)


class Parameters:
    """The free variables, other than the state-space `terms` and their seeds."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self.model, self._series = terms[0].model, {rv for term in terms for rv in (term.rv, term.seed)}
        self.free = [rv for rv in self.model.free_RVs if rv not in self._series]
        for rv in self.free:
            if "float" not in rv.dtype:
                raise NotImplementedError(
                    f"SMC2 learns continuous variables only, and {rv.name!r} is discrete. "
                    "Run it once for each value and compare their evidence, or use pm.sample()."
                )
            if getattr(rv.owner.op, "name", None) in ("flat", "half_flat"):
                raise ValueError(
                    f"SMC2 starts from draws of the prior, and {rv.name!r} has an improper one. "
                    "Give it a proper prior."
                )
        self._values = [self.model.rvs_to_values[rv] for rv in self.free]
        shapes = [draws.shape[1:] for draws in self._unconstrained_draws(2, np.random.default_rng(0))]
        self.columns = Columns({value.name: shape for value, shape in zip(self._values, shapes, strict=True)})

    def _unconstrained_draws(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        if not self.free:
            return []
        model, batches = self.model, self._batches(count)
        values = [
            transform.forward(value, *rv.owner.inputs)
            if (transform := model.rvs_to_transforms[rv])
            else value
            for rv, value in zip(self.free, batches or self.free, strict=True)
        ]
        data = {
            rv: rv.type.filter_variable(model.rvs_to_values[rv].astype(rv.dtype))
            for rv in model.observed_RVs
            if rv not in self._series
        }
        values = graph_replace(values, data, strict=False)
        with np.errstate(all="ignore"):
            return pm.draw(values, draws=1 if batches else count, random_seed=rng, mode=INTERPRETED)

    def _batches(self, count: int) -> list[Variable] | None:
        """Each free variable as `count` draws at once, if none depends on another and all can be resized."""
        parents = ancestors([parent for rv in self.free for parent in rv.owner.inputs])
        if not set(parents).isdisjoint(self.model.basic_RVs):
            return None
        try:
            return [change_dist_size(rv, (count,), expand=True) for rv in self.free]
        except NotImplementedError:
            return None

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """From the prior. A draw that a transform rules out, as ordering can, is not finite."""
        return self.columns.join(self._unconstrained_draws(count, rng), (count,))

    def log_densities(self) -> list[Variable]:
        """Of the prior, and of all terms but the prior and the series."""
        others = [*(rv for rv in self.model.observed_RVs if rv not in self._series), *self.model.potentials]
        densities = [self.model.logp(terms) if terms else pt.zeros(()) for terms in (self.free, others)]
        if any(isinstance(node.op, Estimate) for node in toposort(densities)):
            raise ValueError(USED_TWICE)
        return densities

    @cached_property
    def reported(self) -> Function:
        """The variables of the posterior, on their natural scale."""
        return self.function(self._reported)

    @cached_property
    def tracked(self) -> Function:
        """Those whose history is kept: the free variables, and deterministics that are one number."""
        return self.function([v for v in self._reported if v in self.free or not v.ndim])

    @property
    def _reported(self) -> list[Variable]:
        unknown = self._series.intersection(self.model.free_RVs)
        parents = {v: set(ancestors([v], blockers=self.model.basic_RVs)) for v in self.model.deterministics}
        return self.free + [variable for variable, used in parents.items() if unknown.isdisjoint(used)]

    def function(self, expressions: Sequence[Variable]) -> Function:
        columns = Columns(
            {variable.name or str(i): shape_of(variable) for i, variable in enumerate(expressions)}
        )
        return Function(self.compile(expressions), columns)

    def compile(self, expressions: Sequence[Variable], n_densities: int = 0) -> FlatFunction:
        # A spare output, so that there is always one.
        outputs = self.model.replace_rvs_by_values([*expressions, pt.zeros(())])
        return flat_function(self._values, list(self.columns.shapes.values()), outputs, n_densities)


@dataclass(frozen=True)
class Function:
    flat: FlatFunction
    columns: Columns

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        return on_rows(self.flat, positions)


def on_rows(function: FlatFunction, positions: np.ndarray) -> np.ndarray:
    """The outputs of a function from `Parameters.compile`, for each row."""
    positions = np.ascontiguousarray(positions)
    if function.routine is None:
        return np.array([function(position)[:-1] for position in positions])
    results = np.empty((len(positions), len(function.routine.assignments)))
    map_rows(function.address, function.frame(positions, results), positions, results)
    return results[:, :-1]
