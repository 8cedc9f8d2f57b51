"""The matrix exponential in lanes, by scaling and squaring: exp(A) = exp(A / 2^s)^(2^s).

The small matrix B goes through Taylor's series as exp(-c) exp(B + c I), with c large enough to leave no
negative entry on the diagonal. For the generator of a Markov chain no term is then negative, so nothing
cancels, and no probability comes out below zero.
"""

import math

import numpy as np

from pmc_smc.symbolic.expr import Expr, exp, finite_or, fold, total, where
from pmc_smc.symbolic.loops import carried, loop
from pmc_smc.symbolic.matrices import as_array, elementwise, identity, product

_LARGEST_NORM = 0.5  # With the 16 terms below, the series is then good to 1e-18.
_TERMS_IN_A_GROUP = _GROUPS = 4


def expm(*entries: Expr) -> list[Expr]:
    """Both the argument and the result are flat."""
    size = math.isqrt(len(entries))
    matrix = as_array(entries).reshape(size, size)
    shift = -fold("minimum", matrix.diagonal(), 0)
    matrix = matrix + shift * identity(size)
    norm = fold("maximum", (total(map(abs, row)) for row in matrix), 0)

    (scale,) = halved = carried("halving", 1)
    is_large = finite_or(norm, 0) * scale > _LARGEST_NORM
    (scale,) = loop(halved, [1], [where(is_large, 0.5 * scale, scale)], is_large)
    small = _series(matrix * scale) * exp(-shift * scale)

    covered, *held = values = carried("squaring", 1 + len(entries))
    power = as_array(held).reshape(size, size)
    squared = elementwise(where, covered < 1, product(power, power), power)
    return loop(values, [scale, *small.flat], [2 * covered, *squared.flat], covered < 0.5)[1:]


def _series(matrix: np.ndarray) -> np.ndarray:
    """Horner's scheme over groups of terms, which takes 6 products in place of 14."""
    powers = [identity(len(matrix))]
    for _ in range(_TERMS_IN_A_GROUP):
        powers.append(product(powers[-1], matrix))
    stride, result = powers.pop(), 0 * powers[0]
    for first in range(_TERMS_IN_A_GROUP * (_GROUPS - 1), -1, -_TERMS_IN_A_GROUP):
        result = product(result, stride) + sum(
            power * (1 / math.factorial(first + k)) for k, power in enumerate(powers)
        )
    return result
