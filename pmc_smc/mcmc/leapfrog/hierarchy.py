"""Find the variables whose prior has a scale that is itself unknown."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pmc_smc.variables.terms import flat_function

# Their last two parameters are the location and the scale of the unconstrained value.
_FAMILIES = {"normal", "lognormal", "laplace", "logistic", "cauchy", "t", "studentt"}


class Child(NamedTuple):
    """A value variable, with its prior's location and scale as expressions of other value variables."""

    value: Variable
    location: Variable
    scale: Variable


def find_children(model: pm.Model, moved: Sequence[Variable]) -> list[Child]:
    """Those on the lowest level, on which no other child's prior depends."""
    children = []
    for value in moved:
        node = model.values_to_rvs[value].owner
        if isinstance(node.op, RandomVariable) and node.op.name in _FAMILIES:
            location, scale = node.op.dist_params(node)[-2:]
        elif isinstance(node.op, ZeroSumNormalRV):  # Its unconstrained entries are independent normals.
            location, scale = pt.zeros(()), node.op.dist_params(node)[0]
        else:
            continue
        if not set(ancestors([scale])).isdisjoint(model.free_RVs):
            children.append(Child(value, *model.replace_rvs_by_values([location, scale])))
    parents = set(ancestors([part for child in children for part in (child.location, child.scale)]))
    return [child for child in children if child.value not in parents]


class Hierarchy:
    """The children's `coordinates` in a flat vector of `variables`, of which the first `n_moved` move.

    `priors` maps that vector to all their locations and then all their scales, and `pullback` is its own.
    """

    def __init__(
        self,
        children: Sequence[Child],
        variables: Sequence[Variable],
        shapes: Mapping[str, tuple],
        n_moved: int,
    ) -> None:
        own = {child.value for child in children}
        sizes = [np.prod(shapes[variable.name], dtype=int) for variable in variables]
        self.coordinates = np.flatnonzero(np.repeat([variable in own for variable in variables], sizes))
        if children:
            outputs = [
                pt.broadcast_to(child[part], shapes[child.value.name])
                for part in (1, 2)
                for child in children
            ]
            self.priors = flat_function(variables, [shapes[variable.name] for variable in variables], outputs)
            self.pullback = self.priors.pullback(n_moved)
