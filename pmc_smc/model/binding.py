"""Tie a model's placeholders to leaves, and lower its graphs for one series.

Functions that are written for all series of a panel at once are lowered with real leaves for the
middle series, and a marker for the others. The marker must not reach that series' result.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pymc as pm
from pymc.pytensorf import find_rng_nodes
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RNGConsumerOp

from pmc_smc.model.description import RandomMap
from pmc_smc.model.lowering.degenerate import with_limits
from pmc_smc.model.lowering.draws import NoiseSupply
from pmc_smc.model.lowering.lower import Lowering
from pmc_smc.symbolic.expr import Expr, Source, every, leaf, walk
from pmc_smc.symbolic.matrices import as_array, substituted

NO_DENSITY = (NotImplementedError, RuntimeError, ValueError, AssertionError, KeyError, TypeError)
_ANOTHER_SERIES = leaf(Source.OTHER, -1)


@dataclass(frozen=True)
class Binding:
    n_broadcast: int  # How many series the graphs hold at once; zero if they are written for one.
    own: dict[Variable, np.ndarray] = field(default_factory=dict)  # Each placeholder's value in one series.

    def given(self, values: dict[Variable, Any]) -> Binding:
        return replace(self, own=self.own | values)

    def lower(self, outputs: list[Variable], noise: NoiseSupply | None = None) -> list[np.ndarray]:
        bound = {variable: self._spread(variable, values) for variable, values in self.own.items()}
        results = list(map(Lowering(bound, noise), outputs))
        if self.n_broadcast:
            results = [result[self.n_broadcast // 2, ...] if result.ndim else result for result in results]
            results = [_with_own_checks(result) for result in results]
            if _foreign(entry for result in results for entry in result.flat):
                raise ValueError(
                    "it mixes the series of a panel, which must be independent. Make them one vector state, "
                    "with data as (time, component), or write it for one series and index parameters by "
                    "`series`"
                )
        return results

    def random_map(self, outputs: list[Variable], shapes: tuple[tuple[int, ...], ...] = ()) -> RandomMap:
        """`shapes` are those of the states, if the outputs are moves."""
        noise = NoiseSupply()
        results = self.lower(outputs, noise)
        for result, shape in zip(results, shapes, strict=False):
            if result.shape != shape:
                raise ValueError(
                    f"it turns a state of shape {shape} into one of shape {result.shape}. Give `initial` "
                    "that shape or, if the extra entries are values over time, pass them in `covariates`"
                )
        return RandomMap.of(np.concatenate([result.ravel() for result in results]), noise)

    def log_density(self, distribution: Variable, value: np.ndarray) -> np.ndarray:
        """`pm.logp` of one series' `value`, flat."""
        is_point_mass = distribution.owner and isinstance(distribution.owner.op, RNGConsumerOp)
        if not (find_rng_nodes([distribution]) or is_point_mass):
            raise ValueError(
                "it returns a value, not a distribution. Return one such as pm.Normal.dist(x, 1.0), "
                "or pm.Normal.dist(x, 0) for no noise"
            )
        placeholder = distribution.type()
        try:
            density = pm.logp(with_limits([distribution])[0], placeholder, warn_rvs=False)
        except NO_DENSITY as error:
            raise ValueError(f"pm.logp finds no density for it ({error}). Return one distribution") from None
        return self.given({placeholder: value}).lower([density])[0].ravel()

    def _spread(self, variable: Variable, values: np.ndarray) -> np.ndarray:
        if not (self.n_broadcast and variable.ndim > values.ndim):
            return values
        everyone = np.full((self.n_broadcast, *values.shape), _ANOTHER_SERIES, dtype=object)
        everyone[self.n_broadcast // 2, ...] = as_array(values)
        return everyone


def _foreign(roots: Iterable[Expr]) -> set[Expr]:
    """The nodes that depend on another series."""
    found: set[Expr] = set()
    for node in walk(roots):
        if node is _ANOTHER_SERIES or not found.isdisjoint(node.args):
            found.add(node)
    return found


def _with_own_checks(result: np.ndarray) -> np.ndarray:
    """PyMC checks the parameters of all series together. Each series keeps only its own part of that."""
    foreign, replacements = _foreign(result.flat), {}
    for node in foreign:
        is_check = (
            node.op == "where" and node.args[2].op == "constant" and not np.isfinite(node.args[2].value)
        )
        if is_check and node.args[0].op == "logical_and":
            parts = walk(node.args[:1], lambda part: part.args if part.op == "logical_and" else ())
            replacements[node.args[0]] = every(p for p in parts if p.op != "logical_and" and p not in foreign)
    return substituted(result, replacements)
