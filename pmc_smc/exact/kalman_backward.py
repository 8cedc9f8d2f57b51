"""The Kalman filter in reverse: the log-likelihood's gradient.

If a Gaussian N(m, P) stands for the state at some point in the filter, the log-likelihood of the
data still to come has gradient r with respect to m, and (r r' - N) / 2 with respect to P. The
score r and the information N obey the smoother's backward recursions. For one scalar observation
z'x with gain k, innovation v and variance F, and L = I - k z':

    r <- z v / F + L' r        N <- z z' / F + L' N L

The observation noise is part of the state, so its blocks of r and N are the gradients for d and R.
Like P, N does not depend on the values of y, and stops being updated at its fixed point.
"""

import numpy as np

from pmc_smc.exact.arrays.short_rows import add_scaled, clear, dot
from pmc_smc.exact.arrays.strided import Array, row
from pmc_smc.exact.kalman_forward import Tape, empty_sparse
from pmc_smc.exact.kalman_step import (
    compress,
    has_settled,
    load,
    sandwich,
    step_operations,
    transform,
    write_total,
)
from pmc_smc.machine.interrupts import poll, poll_interval
from pmc_smc.machine.jit import helper, inlined, kernel


@helper
def unwind_score(innovation: Array, loadings: Array, gain: Array, precision: Array, score: Array) -> None:
    """Carry r from after an observation to before it."""
    n = len(score) - len(precision)
    for i in range(len(precision)):
        if precision[i] != 0:
            pull = innovation[i] * precision[i] - dot(gain[i], score, n + i)
            for j in range(n + i + 1):
                score[j] += loadings[i, j] * pull


@helper
def _unwind_information(
    loadings: Array, gain: Array, precision: Array, information: Array, scratch: Array
) -> None:
    """Carry N from after an observation to before it, as N + z w' + w z'."""
    n = len(information) - len(precision)
    for i in range(len(precision)):
        if precision[i] != 0:
            size = n + i + 1
            for j in range(size):
                scratch[j] = 0.0
            for j in range(size - 1):
                add_scaled(scratch, -gain[i, j], information[j], size)
            curvature = precision[i] - dot(scratch, gain[i], size - 1)
            for j in range(size):
                scratch[j] += 0.5 * curvature * loadings[i, j]
            for j in range(size):
                if loadings[i, j] != 0:
                    add_scaled(information[j], loadings[i, j], scratch, size)
                    for k in range(size):
                        information[k, j] += loadings[i, j] * scratch[k]


@helper
def _cross(left: Array, first_row: int, cov: Array, out: Array) -> None:
    """Write a block of `left`, times `cov`."""
    clear(out)
    # Rows take turns, so that no sum waits for its own last term.
    for k in range(len(cov)):
        for i in range(len(out)):
            add_scaled(out[i], left[first_row + i, k], cov[k], len(cov))


@helper
def smooth(mean: Array, cov: Array, score: Array, out: Array) -> None:
    """The state's mean given all the data: m + P r."""
    for j in range(len(out)):
        out[j] = mean[j]
    for i in range(len(out)):
        add_scaled(out, score[i], cov[i], len(out))


@inlined
def _add_outer(out: Array, weight: float, left: Array, right: Array) -> None:
    for i in range(out.shape[0]):
        add_scaled(out[i], weight * left[i], right, out.shape[1])


@inlined
def _add_noise_score(score: Array, offset: Array, cov: Array) -> None:
    """Add r and r r' / 2."""
    add_scaled(offset, 1.0, score, len(offset))
    _add_outer(cov, 0.5, score, score)


@helper
def _add_block(out: Array, weight: float, matrix: Array, corner: int) -> None:
    for i in range(out.shape[0]):
        add_scaled(out[i], weight, matrix[corner + i][corner:], out.shape[1])


@kernel
def add_gradient(tape: Tape, A: Array, C: Array, gradients: tuple[Array, ...]) -> None:
    """Add one series' gradients with respect to A, c, Q, C, d, R, m0 and P0.

    Those for A and C cost n^3 a step, and are left out if the tape has no covariances.
    """
    has_covs = len(tape.filtered_cov) > 1
    for_A, for_c, for_Q, for_C, for_d, for_R, for_m0, for_P0 = gradients
    p, n = C.shape[1:]
    steps, zero = len(tape.source) - 1, np.int64(0)
    score, information, held = np.zeros(n + p), np.zeros((n + p, n + p)), np.zeros((n + p, n + p))
    transposed, loadings = empty_sparse(n), np.zeros((p, n + p))
    scratch, half = np.zeros(n + p), np.zeros((n, n))
    state = tape.filtered_mean[steps].copy()  # The smoothed mean of the step in hand.
    correction_A, correction_C = np.zeros((n, n)), np.zeros((p, n))

    steady, repeats, every = False, 0, poll_interval(step_operations(n, p))
    for t in range(steps - 1, -1, -1):
        poll(t, every)
        source, before = tape.source[t + 1], tape.source[t]
        if t == steps - 1 or len(A) > 1:
            compress(A[row(A, t)].T, transposed)
        if t == steps - 1 or len(C) > 1:
            load(C[row(C, t)], loadings)
        gain, precision = tape.gain[source], tape.precision[source]

        if not repeats:
            _unwind_information(loadings, gain, precision, information, scratch)
            repeated = t < steps - 1 and before == tape.source[t + 2]
            steady = repeated and has_settled(information, held)
            write_total(information, information, zero, held)
            sandwich(transposed, information, half)
            if has_covs:
                _cross(held, n, tape.predicted_cov[source], correction_C)
                _cross(half, zero, tape.filtered_cov[before], correction_A)

        unwind_score(tape.innovation[t + 1], loadings, gain, precision, score)
        _add_noise_score(score[n:], for_d[row(for_d, t)], for_R[row(for_R, t)])
        _add_noise_score(score, for_c[row(for_c, t)], for_Q[row(for_Q, t)])
        if has_covs:
            _add_outer(for_C[row(for_C, t)], 1.0, score[n:], state)
        for i in range(n):
            scratch[i] = score[i]
        transform(transposed, score, state)
        if has_covs:
            smooth(tape.filtered_mean[t], tape.filtered_cov[before], score, state)
            _add_outer(for_A[row(for_A, t)], 1.0, scratch, state)

        # The terms in N are added once for all the steps that share them.
        repeats += 1
        if t == 0 or not (steady and tape.source[t - 1] == before):
            _add_block(for_R[row(for_R, t)], -0.5 * repeats, held, n)
            _add_block(for_Q[row(for_Q, t)], -0.5 * repeats, held, zero)
            if has_covs:
                _add_block(for_C[row(for_C, t)], -1.0 * repeats, correction_C, zero)
                _add_block(for_A[row(for_A, t)], -1.0 * repeats, correction_A, zero)
            repeats = 0
    _add_noise_score(score, for_m0, for_P0)
    _add_block(for_P0, -0.5, information, zero)
