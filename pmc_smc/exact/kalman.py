"""The exact log-likelihood of a panel of linear Gaussian series, and each series' gradient.

Every argument leads with an axis for the series and, except m0 and P0, one for time. Either may
have length 1. A series whose parameters are not finite, or whose innovation covariance is not
positive definite, has log-likelihood -inf and gradient zero. So has one whose Q, R or P0 is a matrix
that is not positive semi-definite.

The kernel returns the log-likelihoods, then the gradients with respect to A, c, Q, C, d, R, m0
and P0 with one row a series. Without `with_gradient` those have no rows, and memory is O(1) in time.
If it is `GAINS`, those for A and C are left at zero, which is far cheaper with many states.
"""

import functools
import math
from typing import Any

import numpy as np

from pmc_smc.exact.arrays.semidefinite import are_semidefinite
from pmc_smc.exact.arrays.strided import Array, all_finite, broadcasts, for_any_layout, row
from pmc_smc.exact.kalman_backward import add_gradient
from pmc_smc.exact.kalman_forward import run_filter
from pmc_smc.exact.kalman_scalar import add_scalar_gradient, run_scalar_filter
from pmc_smc.exact.kalman_step import step_operations
from pmc_smc.machine.interrupts import poll, poll_interval, poll_now
from pmc_smc.machine.jit import helper, kernel

KALMAN_NDIMS = (3, 4, 3, 4, 4, 3, 4, 2, 3)


@helper
def check_shapes(
    y: Array, A: Array, c: Array, Q: Array, C: Array, d: Array, R: Array, m0: Array, P0: Array
) -> None:
    (series, steps, p), n = y.shape, m0.shape[1]
    for length in (len(A), len(c), len(Q), len(C), len(d), len(R), len(m0), len(P0)):
        if not broadcasts(length, series):
            raise ValueError("Each system matrix needs one entry for every series, or one for all.")
    for length in (A.shape[1], c.shape[1], Q.shape[1], C.shape[1], d.shape[1], R.shape[1]):
        if not broadcasts(length, steps):
            raise ValueError("Each system matrix needs one entry for every time step, or one for all.")
    for length in A.shape[2:] + c.shape[2:] + Q.shape[2:] + C.shape[3:] + P0.shape[1:]:
        if length != n:
            raise ValueError("A, c, Q, C, m0 and P0 must agree on the number of states.")
    for length in (C.shape[2], d.shape[2], R.shape[2], R.shape[3]):
        if length != p:
            raise ValueError("y, C, d and R must agree on the number of observed components.")


@helper
def _finite(A: Array, c: Array, Q: Array, C: Array, d: Array, R: Array, m0: Array, P0: Array) -> bool:
    matrices = all_finite(A) and all_finite(Q) and all_finite(C) and all_finite(R)
    return matrices and all_finite(c) and all_finite(d) and all_finite(m0) and all_finite(P0)


@kernel
def _are_covariances(Q: Array, R: Array, P0: Array) -> bool:
    return are_semidefinite(Q) and are_semidefinite(R) and are_semidefinite(P0[None])


@kernel
def is_valid(A: Array, c: Array, Q: Array, C: Array, d: Array, R: Array, m0: Array, P0: Array) -> bool:
    return _finite(A, c, Q, C, d, R, m0, P0) and _are_covariances(Q, R, P0)


@helper
def observed_length(y: Array) -> int:
    """The series' length without the missing rows that pad its end."""
    for t in range(len(y), 0, -1):
        for i in range(y.shape[1]):
            if not math.isnan(y[t - 1, i]):
                return t
    return 0


@kernel
def _zero_gradients(series: int, A: Array, c: Array, Q: Array, C: Array, d: Array, R: Array) -> tuple:
    p, n = C.shape[2:]
    return (
        np.zeros((series, A.shape[1], n, n)),
        np.zeros((series, c.shape[1], n)),
        np.zeros((series, Q.shape[1], n, n)),
        np.zeros((series, C.shape[1], p, n)),
        np.zeros((series, d.shape[1], p)),
        np.zeros((series, R.shape[1], p, p)),
        np.zeros((series, n)),
        np.zeros((series, n, n)),
    )


@kernel
def series_of(arrays: tuple, s: int) -> tuple:
    A, c, Q, C, d, R, m0, P0 = arrays
    moves = A[row(A, s)], c[row(c, s)], Q[row(Q, s)]
    return moves + (C[row(C, s)], d[row(d, s)], R[row(R, s)], m0[row(m0, s)], P0[row(P0, s)])  # noqa: RUF005


@functools.cache
def kalman_kernel(scalar: bool) -> Any:
    """The compiled kernel, to be called with (y, A, c, Q, C, d, R, m0, P0, with_gradient).

    Numba drops the branch that `scalar` rules out, so a scalar model never compiles the general filter.
    """

    def panel(
        y: Array,
        A: Array,
        c: Array,
        Q: Array,
        C: Array,
        d: Array,
        R: Array,
        m0: Array,
        P0: Array,
        with_gradient: int,
    ) -> tuple[Array, tuple]:
        check_shapes(y, A, c, Q, C, d, R, m0, P0)
        loglik = np.zeros(len(y))
        gradients = _zero_gradients(len(y) if with_gradient else 0, A, c, Q, C, d, R)
        every = poll_interval(y.shape[1] * step_operations(m0.shape[1], y.shape[2]))
        for s in range(len(y)):
            poll(s, every)
            system, steps = series_of((A, c, Q, C, d, R, m0, P0), s), observed_length(y[s])
            loglik[s] = -math.inf
            if not _finite(*system):
                continue
            if scalar:
                record = np.empty((steps + 1 if with_gradient else 0, 6))
                loglik[s] = run_scalar_filter(y[s, :steps], *system, record)
                if with_gradient and loglik[s] > -math.inf:
                    add_scalar_gradient(record, system[0], system[3], series_of(gradients, s))
            elif _are_covariances(system[2], system[5], system[7]):
                loglik[s], _, tape = run_filter(y[s, :steps], *system, with_gradient)
                if with_gradient and loglik[s] > -math.inf:
                    add_gradient(tape, system[0], system[3], series_of(gradients, s))
        poll_now()
        return loglik, gradients

    # The name tells the two apart in the cache and in the table of symbols.
    panel.__name__ = panel.__qualname__ = "scalar_panel" if scalar else "general_panel"
    return for_any_layout(kernel(panel), KALMAN_NDIMS)
