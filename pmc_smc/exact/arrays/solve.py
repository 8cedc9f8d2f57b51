"""A small linear system, by Gaussian elimination with partial pivoting."""

from typing import Any

import numpy as np

from pmc_smc.exact.arrays.strided import Array, for_any_layout
from pmc_smc.machine.jit import kernel


def solve_kernel() -> Any:
    """The compiled kernel, to be called with (matrix, right, transposed). A singular one gives NaN or inf."""
    return for_any_layout(_solve, (2, 1))


@kernel
def _solve(matrix: Array, right: Array, transposed: bool) -> Array:
    n = len(right)
    rows, solution = np.empty((n, n + 1)), np.empty(n)
    for i in range(n):
        for j in range(n):
            rows[i, j] = matrix[j, i] if transposed else matrix[i, j]
        rows[i, n] = right[i]
    for j in range(n):
        pivot = j
        for i in range(j + 1, n):
            pivot = i if abs(rows[i, j]) > abs(rows[pivot, j]) else pivot
        for k in range(j, n + 1):
            rows[j, k], rows[pivot, k] = rows[pivot, k], rows[j, k]
        for i in range(j + 1, n):
            factor = rows[i, j] / rows[j, j]
            for k in range(j, n + 1):
                rows[i, k] -= factor * rows[j, k]
    for i in range(n - 1, -1, -1):
        left = rows[i, n]
        for j in range(i + 1, n):
            left -= rows[i, j] * solution[j]
        solution[i] = left / rows[i, i]
    return solution
