"""PyTensor's operations on whole arrays, as functions of arrays of expressions."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from pytensor.tensor import special
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.products import Expm
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.sort import SortOp

from pmc_smc.model.lowering.scalar_ops import Unsupported, log_add_exp
from pmc_smc.symbolic import matrices
from pmc_smc.symbolic.expr import Expr, apply, as_expr, equal, exp, finite_or, fold, log, total, where
from pmc_smc.symbolic.loops import parts
from pmc_smc.symbolic.matrices import as_array, elementwise

MAX_ENTRIES = 10_000


def require_small(size: int) -> None:
    if size > MAX_ENTRIES:
        raise Unsupported(f"an array of {size:,} entries (the limit is {MAX_ENTRIES:,})")


def over_batch(function: Callable, arrays: list[np.ndarray], core: Any, batch: tuple = ()) -> np.ndarray:
    """Apply `function` to the last `core` axes of each array, broadcasting the others."""
    splits = [array.ndim - n for array, n in zip(arrays, core, strict=True)]
    batch = np.broadcast_shapes(batch, *(a.shape[:s] for a, s in zip(arrays, splits, strict=True)))
    require_small(int(np.prod(batch)))
    spread = [np.broadcast_to(a, batch + a.shape[s:]) for a, s in zip(arrays, splits, strict=True)]
    results = as_array([function(*(array[index] for array in spread)) for index in np.ndindex(batch)])
    return results.reshape(batch + results.shape[1:])


def along(array: np.ndarray, axis: Any, function: Callable, keeps_shape: bool = False) -> np.ndarray:
    """Apply `function` to the entries along `axis` (one, several or None for all), as flat rows."""
    axes = tuple(range(array.ndim)) if axis is None else tuple(np.atleast_1d(axis).astype(int))
    last = tuple(range(-len(axes), 0))
    moved = np.moveaxis(array, axes, last)
    kept = moved.shape[: array.ndim - len(axes)]
    result = over_batch(function, [moved.reshape(*kept, -1)], [1])
    return np.moveaxis(result.reshape(moved.shape), last, axes) if keeps_shape else result


def _largest(row: np.ndarray) -> Expr:
    return fold("maximum", row, -np.inf)


def softmax(logs: np.ndarray) -> np.ndarray:
    shifted = elementwise(exp, logs - _largest(logs))
    return shifted / total(shifted)


def _log_sum_exp(row: np.ndarray) -> Expr:
    if len(row) == 2:
        return log_add_exp(*row)
    top = finite_or(_largest(row), 0)
    return top + log(total(map(exp, row - top)))


def _argmax(row: np.ndarray) -> Expr:
    top = _largest(row)
    return reduce(lambda later, i: where(equal(row[i], top), i, later), reversed(range(len(row))), as_expr(0))


def _sort(row: np.ndarray) -> np.ndarray:
    """Odd-even transposition, whose comparisons do not depend on the values."""
    row = row.copy()
    for sweep in range(len(row)):
        for i in range(sweep % 2, len(row) - 1, 2):
            row[i : i + 2] = [apply(op, *row[i : i + 2]) for op in ("minimum", "maximum")]
    return row


def _solve_triangular(op: Any, triangle: np.ndarray, right: np.ndarray) -> np.ndarray:
    if op.unit_diagonal:
        triangle = np.where(np.eye(len(triangle), dtype=bool), matrices.identity(len(triangle)), triangle)
    return matrices.solve_triangular(triangle, right, op.lower)


def _solve(op: Solve, matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """As in SciPy, what the matrix is assumed to be decides which of its entries are read."""
    if op.assume_a in ("sym", "her", "pos"):
        matrix = matrices.symmetric(matrix if op.lower else matrix.T)
    elif op.assume_a == "tridiagonal":
        matrix = as_array(np.triu(np.tril(matrix, 1), -1))
    return matrices.solve(matrix, right)[0]


def _solve_by_factor(op: Any, factor: np.ndarray, right: np.ndarray) -> np.ndarray:
    lower = factor if op.lower else factor.T
    return matrices.solve_triangular(lower.T, matrices.solve_triangular(lower, right), lower=False)


def _exponentiate(op: Expm, matrix: np.ndarray) -> np.ndarray:
    if len(matrix) ** 3 > MAX_ENTRIES:
        raise Unsupported(
            f"the exponential of a matrix of {len(matrix)} rows (the limit is {int(np.cbrt(MAX_ENTRIES))})"
        )
    return as_array(parts(Expr("expm", tuple(matrix.flat)), matrix.size)).reshape(matrix.shape)


def _multiply(op: Dot, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """PyTensor cannot check lengths that come from `dims`, and a sparse product would drop the excess."""
    if left.shape[-1] != len(right):
        raise ValueError(
            f"it takes the matrix product of shapes {left.shape} and {right.shape}, which do not fit"
        )
    return matrices.product(left, right)


def _cumulate(op: Any, x: np.ndarray) -> np.ndarray:
    return (np.cumsum if op.mode == "add" else np.cumprod)(x, axis=op.axis)


WHOLE_ARRAY: dict[type, Callable[..., np.ndarray]] = {
    Dot: _multiply,
    Cholesky: lambda op, a: matrices.cholesky(a) if op.lower else matrices.cholesky(a.T).T,
    SolveTriangular: _solve_triangular,
    CholeskySolve: _solve_by_factor,
    Solve: _solve,
    MatrixInverse: lambda op, a: matrices.solve(a, matrices.identity(len(a)))[0],
    Det: lambda op, a: as_array(matrices.solve(a, a[:, :0])[1]),
    Expm: _exponentiate,
    CumOp: _cumulate,
    SortOp: lambda op, x: along(x, op.axis, _sort, True),
    Argmax: lambda op, x: along(x, op.axis, _argmax),
    special.LogAddExp: lambda op, *terms: reduce(lambda a, b: elementwise(log_add_exp, a, b), terms),
    special.LogSumExp: lambda op, x: along(x, op.axis, _log_sum_exp),
    special.Softmax: lambda op, x: along(x, op.axis, softmax, True),
    special.LogSoftmax: lambda op, x: along(x, op.axis, lambda row: row - _log_sum_exp(row), True),
}
