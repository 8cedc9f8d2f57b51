"""The Kalman likelihood and its gradient for one state and one observed component.

These are the general recursions with every matrix in a register. The filtered variance is a
product, P R / F, so nothing cancels however diffuse the start.
"""

import math

from pmc_smc.exact.arrays.strided import Array, row
from pmc_smc.exact.kalman_forward import LOG_TWO_PI
from pmc_smc.machine.jit import helper, inlined


@inlined
def _at(matrix: Array, t: int) -> float:
    return matrix[row(matrix, t), 0, 0]


@helper
def run_scalar_filter(
    y: Array, A: Array, c: Array, Q: Array, C: Array, d: Array, R: Array, m0: Array, P0: Array, tape: Array
) -> float:
    """Return the log-likelihood, and fill the tape unless it is empty.

    Row t holds the filtered mean and variance of x_t, then four numbers about the next observation.
    """
    constant = len(A) == 1 and len(Q) == 1 and len(C) == 1 and len(R) == 1
    mean, variance = m0[0], P0[0, 0]
    total = gain = precision = kept = log_scale = 0.0
    steady = False
    for t in range(len(y)):
        slope, loading = _at(A, t), _at(C, t)
        mean_before, variance_before = mean, variance
        mean = slope * mean + c[row(c, t), 0]
        if math.isnan(y[t, 0]):
            variance = slope * slope * variance + _at(Q, t)
            innovation, gain, precision, kept, steady = 0.0, 0.0, 0.0, 1.0, False
        else:
            if not steady:
                predicted = slope * slope * variance + _at(Q, t)
                spread = loading * loading * predicted + _at(R, t)
                if not spread > 0:
                    return -math.inf
                precision, log_scale = 1 / spread, LOG_TWO_PI + math.log(spread)
                gain, kept = predicted * loading * precision, _at(R, t) * precision
                variance = predicted * kept
                steady = constant and abs(variance - variance_before) <= 1e-15 * variance
            innovation = y[t, 0] - d[row(d, t), 0] - loading * mean
            mean += gain * innovation
            total -= 0.5 * (log_scale + innovation * precision * innovation)
        if len(tape):
            tape[t, 0], tape[t, 1], tape[t, 2] = mean_before, variance_before, innovation
            tape[t, 3], tape[t, 4], tape[t, 5] = gain, precision, kept
    if len(tape):
        tape[len(y), 0], tape[len(y), 1] = mean, variance
    return total if math.isfinite(total) else -math.inf


@helper
def add_scalar_gradient(tape: Array, A: Array, C: Array, gradients: tuple[Array, ...]) -> None:
    """Add one series' gradients with respect to A, c, Q, C, d, R, m0 and P0."""
    for_A, for_c, for_Q, for_C, for_d, for_R, for_m0, for_P0 = gradients
    score = information = 0.0
    for t in range(len(tape) - 2, -1, -1):
        slope, loading = _at(A, t), _at(C, t)
        innovation, gain, precision, kept = tape[t, 2], tape[t, 3], tape[t, 4], tape[t, 5]
        mean, variance = tape[t + 1, 0], tape[t + 1, 1]
        pull = innovation * precision - gain * score
        for_d[row(for_d, t), 0] += pull
        for_R[row(for_R, t), 0, 0] += 0.5 * (pull * pull - precision - gain * gain * information)
        for_C[row(for_C, t), 0, 0] += pull * (mean + variance * score) + gain * (information * variance - 1)

        score = loading * innovation * precision + kept * score
        information = loading * loading * precision + kept * kept * information
        for_variance = score * score - information
        for_c[row(for_c, t), 0] += score
        for_Q[row(for_Q, t), 0, 0] += 0.5 * for_variance
        for_A[row(for_A, t), 0, 0] += score * tape[t, 0] + for_variance * slope * tape[t, 1]
        score *= slope
        information *= slope * slope
    for_m0[0] += score
    for_P0[0, 0] += 0.5 * (score * score - information)
