"""Find the variables whose prior has a scale that is itself unknown."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.type import TensorType

from pmc_smc.variables.terms import flat_function


def _spread(shape: Variable) -> Variable:
    """Roughly the variance of the log of a gamma variable."""
    return (1 + 1 / shape) / shape


# From a family's parameters to the location and the scale of its unconstrained value. They may be rough.
_FAMILIES: dict[str, Callable[..., tuple]] = {
    **dict.fromkeys(
        ("normal", "lognormal", "laplace", "logistic", "cauchy", "t", "studentt"), lambda *given: given[-2:]
    ),
    "ZeroSumNormal": lambda sigma, *_: (pt.zeros(()), sigma),  # Its unconstrained entries are independent.
    "multivariate_normal": lambda mean, cov: (mean, pt.sqrt(pt.diagonal(cov, axis1=-2, axis2=-1))),
    "gamma": lambda shape, scale: (pt.log(shape * scale), pt.sqrt(_spread(shape))),
    "invgamma": lambda shape, scale: (pt.log(scale / shape), pt.sqrt(_spread(shape))),
    "beta": lambda a, b: (pt.log(a / b), pt.sqrt(_spread(a) + _spread(b))),
}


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
        family = _FAMILIES.get(getattr(node.op, "name", ""))
        # Parameters with named dims broadcast by name, so their entries would not line up with the child's.
        if not family or not all(isinstance(each.type, TensorType) for each in node.op.dist_params(node)):
            continue
        location, scale = family(*node.op.dist_params(node))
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
