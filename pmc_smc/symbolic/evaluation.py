"""Expressions' values by NumPy, for work that is too small or too rare to compile."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import scipy.linalg

from pmc_smc.symbolic.expr import BOOLEAN, Expr, Source, numpy_function, walk


def can_evaluate(roots: Iterable[Expr]) -> bool:
    """False if they hold a loop or a draw."""
    return not any(node.op == "loop" or node.op.startswith("draw_") for node in walk(roots))


def evaluate(roots: Iterable[Expr], read: Callable[[Source, int], Any]) -> list[Any]:
    """The values of `roots` by NumPy, where `read(source, column)` gives a leaf's."""
    roots, values = list(roots), dict[Expr, Any]()
    with np.errstate(all="ignore"):
        for node in walk(roots):
            if node.op == "leaf":
                values[node] = read(*node.value[:2])
            elif node.op == "constant":
                values[node] = np.float64(node.value)
            elif node.op == "expm":
                flat = np.stack(np.broadcast_arrays(*(values[arg] for arg in node.args)), axis=-1)
                square = flat.reshape(*flat.shape[:-1], -1, math.isqrt(len(node.args)))
                values[node] = scipy.linalg.expm(square).reshape(flat.shape)
            elif node.op == "part":
                values[node] = values[node.args[0]][..., int(node.args[1].value)]
            else:
                result = numpy_function(node.op)(*(values[arg] for arg in node.args))
                values[node] = result.astype("float64") if node.op in BOOLEAN else result
    return [values[root] for root in roots]
