"""Rewrite a random move draw by draw, for filters that study a simpler move than the one they run."""

from collections.abc import Callable

import numpy as np

from pmc_smc.symbolic.expr import ONE, Expr, apply, walk
from pmc_smc.symbolic.matrices import as_array


def rebuilt(values: np.ndarray, change: Callable[..., Expr | None]) -> np.ndarray:
    """`values` with each node replaced by `change(node, *its new arguments)`, where that gives one."""
    new: dict[Expr, Expr] = {}
    for node in walk(values):
        args = [new[arg] for arg in node.args]
        changed = change(node, *args)
        unchanged = apply(node.op, *args) if args and changed is None else node
        new[node] = unchanged if changed is None else changed
    return as_array([new[value] for value in values])


def relaxed(node: Expr, *args: Expr) -> Expr | None:
    """A change that drops rounding, a sampler's retries, and checks that a fractional count would fail."""
    if node.op == "where" and args[2].op == "constant" and np.isnan(args[2].value):
        return args[1]
    return args[0] if node.op == "trunc" else args[1] if node.op == "rarely" else None


def count_moments(node: Expr, *args: Expr) -> tuple[Expr, Expr]:
    """The mean of a Poisson or Binomial draw, and its variance as a share of that."""
    return (args[1], ONE) if node.op == "draw_poisson" else (args[1] * args[2], 1 - args[2])
