"""Small matrices of expressions, as NumPy object arrays. Zeros fold away, so sparsity costs nothing."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pmc_smc.symbolic.expr import (
    ONE,
    ZERO,
    Expr,
    Value,
    as_expr,
    equal,
    every,
    log,
    sqrt,
    substitute,
    total,
    where,
)

_ROUNDING = 1e-12


def as_array(values: Any) -> np.ndarray:
    """Numbers, expressions or nested sequences of them, as an object array of expressions."""
    return elementwise(as_expr, np.array(values, dtype=object))


def elementwise(function: Any, *arrays: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype=object)


def substituted(array: Any, replacements: Mapping[Expr, Value]) -> np.ndarray:
    array = as_array(array)
    return as_array(substitute(array.flat, replacements)).reshape(array.shape)


def identity(n: int) -> np.ndarray:
    return as_array(np.eye(n))


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right` for vectors and matrices, in time proportional to the products that are not zero."""
    rows, columns = np.atleast_2d(as_array(left)), np.atleast_2d(as_array(right).T)
    result = as_array(np.zeros((len(rows), len(columns))))
    row_terms, column_terms = (
        [{k: x for k, x in enumerate(line) if x is not ZERO} for line in m] for m in (rows, columns)
    )
    for (i, row), (j, column) in itertools.product(enumerate(row_terms), enumerate(column_terms)):
        result[i, j] = total(row[k] * column[k] for k in sorted(row.keys() & column.keys()))
    return result.reshape(left.shape[:-1] + right.shape[1:])


def dot(left: Iterable[Expr], right: Iterable[Expr]) -> Expr:
    return total(a * b for a, b in zip(left, right, strict=True) if a is not ZERO and b is not ZERO)


def symmetric(matrix: np.ndarray) -> np.ndarray:
    """The lower triangle mirrored, so that each entry is computed once."""
    return np.where(np.tri(len(matrix), dtype=bool), matrix, matrix.T)


def factorise(matrix: np.ndarray, semidefinite: bool = False) -> tuple[np.ndarray, np.ndarray, Expr]:
    """`(L, d, sound)` with matrix = L diag(d) L', for unit lower-triangular L.

    With `semidefinite`, a pivot that is not positive becomes zero, and `sound` says whether that
    only removed rounding error.
    """
    n = len(matrix)
    lower, pivots, checks = identity(n), as_array(np.zeros(n)), []
    for j in range(n):
        scaled = lower[j, :j] * pivots[:j]
        column = [matrix[i, j] - dot(lower[i, :j], scaled) for i in range(j, n)]
        pivots[j], alive = column[0], ONE
        if semidefinite:
            slack = _ROUNDING * matrix[j, j]
            alive = column[0] > (0 if column[0] is matrix[j, j] else slack)
            pivots[j] = where(alive, column[0], 0)
            checks.append(column[0] >= -100 * slack)
            checks += [
                alive | (entry * entry <= 100 * slack * matrix[i, i])
                for i, entry in enumerate(column[1:], j + 1)
                if entry is not ZERO
            ]
        lower[j + 1 :, j] = [where(alive, entry / column[0], 0) for entry in column[1:]]
    return lower, pivots, every(checks)


def cholesky(matrix: np.ndarray, semidefinite: bool = False) -> np.ndarray:
    lower, pivots, _ = factorise(matrix, semidefinite)
    return lower * elementwise(sqrt, pivots)


def solve_triangular(triangle: np.ndarray, right: np.ndarray, lower: bool = True) -> np.ndarray:
    if not lower:
        return solve_triangular(triangle[::-1, ::-1], right[::-1])[::-1]
    solution = as_array(right)
    for i in range(len(triangle)):
        for index in np.ndindex(right.shape[1:]):
            known = dot(triangle[i, :i], solution[(slice(i), *index)])
            solution[(i, *index)] = (solution[(i, *index)] - known) / triangle[i, i]
    return solution


def solve(matrix: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, Expr]:
    """`matrix^-1 right` and the determinant, by elimination that selects the largest pivot at run time."""
    n, determinant = len(matrix), ONE
    rows = np.column_stack([matrix, right])
    for j in range(n):
        for i in range(j + 1, n):
            if rows[i, j] is not ZERO:
                swap = abs(rows[i, j]) > abs(rows[j, j])
                rows[[j, i]] = elementwise(where, swap, rows[[i, j]], rows[[j, i]])
                determinant = determinant * where(swap, -1, 1)
        determinant = determinant * rows[j, j]
        factors = elementwise(
            lambda entry, pivot: where(equal(pivot, 0), 0, entry / pivot), rows[j + 1 :, j], rows[j, j]
        )
        rows[j + 1 :, j + 1 :] -= np.outer(factors, rows[j, j + 1 :])
    return solve_triangular(rows[:, :n], rows[:, n:], lower=False).reshape(right.shape), determinant


def inverse(matrix: np.ndarray) -> np.ndarray:
    """The inverse of a positive definite matrix."""
    lower, pivots, _ = factorise(matrix)
    unmixed = solve_triangular(lower, identity(len(matrix)))
    return symmetric(product(unmixed.T * (1 / pivots), unmixed))


def left_inverse(matrix: np.ndarray) -> np.ndarray:
    """Least squares, with just enough of a ridge for columns that are zero or dependent."""
    gram = symmetric(product(matrix.T, matrix))
    ridge = identity(len(gram)) * (_ROUNDING * gram.diagonal() + 1e-300)
    return product(inverse(gram + ridge), matrix.T)


def inverse_root(precision: np.ndarray) -> tuple[np.ndarray, Expr]:
    """S with S S' the inverse of `precision`, and log det S."""
    lower, pivots, _ = factorise(precision)
    root = solve_triangular(lower, identity(len(precision))).T * (1 / elementwise(sqrt, pivots))
    return root, -0.5 * total(map(log, pivots))


def without_missing(covariance: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Unseen components made independent with unit variance: with zero residuals, they drop out."""
    both = elementwise(lambda a, b: a & b, seen[:, None], seen)
    return elementwise(where, both, covariance, identity(len(seen)))


def normal_logpdf(residual: np.ndarray, covariance: np.ndarray, seen: np.ndarray) -> Expr:
    """The Gaussian log density of the seen components."""
    lower, pivots, _ = factorise(without_missing(covariance, seen))
    white = solve_triangular(lower, elementwise(where, seen, residual, 0))
    terms = zip(white, pivots, seen, strict=True)
    return total(where(s, -0.5 * log(2 * np.pi * d) - (0.5 / d) * (w * w), 0) for w, d, s in terms)
