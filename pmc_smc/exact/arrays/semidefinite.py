"""Whether covariance matrices are positive semi-definite, up to rounding."""

import numpy as np

from pmc_smc.exact.arrays.strided import Array
from pmc_smc.machine.jit import kernel

_ROUNDING = 1e-10


@kernel
def are_semidefinite(matrices: Array) -> bool:
    """With their diagonals raised by a rounding error, elimination must meet no negative pivot."""
    count, n, _ = matrices.shape
    work = np.empty((n, n))
    for index in range(count):
        for i in range(n):
            for j in range(i + 1):
                work[i, j] = 0.5 * (matrices[index, i, j] + matrices[index, j, i])
            work[i, i] *= 1 + _ROUNDING
        for j in range(n):
            if work[j, j] < 0:
                return False
            for i in range(j + 1, n):
                if work[i, j] != 0:
                    if work[j, j] == 0:
                        return False
                    factor = work[i, j] / work[j, j]
                    for k in range(j + 1, i + 1):
                        work[i, k] -= factor * work[k, j]
    return True
