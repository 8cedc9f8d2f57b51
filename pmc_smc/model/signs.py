"""Which states are positive, from the form of the move."""

from collections.abc import Sequence

import numpy as np

from pmc_smc.model.description import Description
from pmc_smc.symbolic.calculus import COUNTS, depends_on
from pmc_smc.symbolic.expr import NOISE, Expr, Source, walk
from pmc_smc.symbolic.matrices import substituted


def positive_states(model: Description) -> np.ndarray:
    """Those that are counts, whose noise vanishes with the states, or that the move cannot make negative.

    Parameters are taken to be positive. A mistake costs only variance.
    """
    values = model.transition.values
    at_zero = substituted(values, dict.fromkeys(model.states, 0))
    is_scaled = [
        depends_on([a], NOISE) and not depends_on([b], NOISE) for a, b in zip(values, at_zero, strict=True)
    ]
    given, found = model.layout.is_whole | is_scaled, np.ones(len(values), bool)
    while True:
        signs = dict(zip(model.states, found, strict=True))
        for node in walk(values):
            signs.setdefault(node, _is_positive(node, [signs[arg] for arg in node.args]))
        before, found = found, given | [signs[value] for value in values]
        if np.array_equal(before, found):
            return found


def _is_positive(node: Expr, args: Sequence[bool]) -> bool:
    if node.op == "constant":
        return not node.value < 0
    if node.sources.isdisjoint({Source.STATE, Source.NORMAL}) or node.op in COUNTS:
        return Source.UNIFORM not in node.sources or node.op in COUNTS
    if node.op in ("where", "rarely"):
        return args[2] if node.op == "rarely" else args[1] and args[2]
    if node.op in ("add", "multiply", "divide", "minimum"):
        return all(args)
    if node.op in ("maximum", "power"):
        return args[0] or (args[1] and node.op == "maximum")
    return node.op in ("absolute", "exp", "expit", "sqrt", "draw_gamma")
