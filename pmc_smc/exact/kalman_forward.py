"""The Kalman filter's pass forwards in time, for one series.

    x_0 ~ N(m0, P0),   x_t = A_t x_{t-1} + c_t + N(0, Q_t),   y_t = C_t x_t + d_t + N(0, R_t)

Covariances do not depend on the values of y. With constant matrices they reach a fixed point, and
from there only the means move, until the pattern of missing components changes.
"""

import math
from typing import NamedTuple

import numpy as np

from pmc_smc.exact.arrays.short_rows import dot
from pmc_smc.exact.arrays.strided import Array, row
from pmc_smc.exact.kalman_step import (
    Sparse,
    add_symmetric,
    compress,
    condition,
    has_settled,
    load,
    merge_diffuse,
    sandwich,
    split_diffuse,
    step_operations,
    transform,
    variance_floor,
    variance_of,
    write_total,
    write_variances,
)
from pmc_smc.machine.interrupts import poll, poll_interval, poll_now
from pmc_smc.machine.jit import helper, kernel

LOG_TWO_PI = math.log(2 * math.pi)
# What a run records. All but the first keep the means and gains; only COVARIANCES takes n^2 numbers a step.
NOTHING, COVARIANCES, GAINS, VARIANCES = range(4)


class Tape(NamedTuple):
    """What the filter leaves for a pass backwards. Row t is time t, and row 0 is x_0.

    Covariances, gains and precisions are written only where they changed: read them at `source[t]`.
    """

    source: Array
    predicted_mean: Array
    predicted_cov: Array
    filtered_mean: Array
    filtered_cov: Array
    gain: Array
    precision: Array  # Of each component's innovation, given the later components; 0 if missing.
    innovation: Array
    loglik: Array
    rank: Array  # Where this is not 0, the next two hold the parts that sum to `filtered_cov`.
    finite_cov: Array
    diffuse: Array
    predicted_variance: Array  # These are written at every step.
    filtered_variance: Array
    forecast_mean: Array  # Of y_t.
    forecast_variance: Array


@kernel
def empty_sparse(n: int) -> Sparse:
    # Unsigned indices spare each look-up the test for a negative one.
    return np.zeros(n + 1, np.uint32), np.zeros(n * n, np.uint32), np.zeros(n * n)


@helper
def _copy(vector: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = vector[i]


@helper
def update_mean(
    y: Array, loadings: Array, gain: Array, precision: Array, mean: Array, innovation: Array
) -> float:
    """Move the mean by each observed component, last first; return the sum of squared z-scores."""
    squares = 0.0
    for i in range(len(y) - 1, -1, -1):
        if precision[i] != 0:
            size = len(mean) - len(y) + i + 1
            surprise = y[i] - dot(loadings[i], mean, size)
            for j in range(size - 1):
                mean[j] += gain[i, j] * surprise
            innovation[i] = surprise
            squares += surprise * precision[i] * surprise
    return squares


@kernel
def run_filter(
    y: Array, A: Array, c: Array, Q: Array, C: Array, d: Array, R: Array, m0: Array, P0: Array, record: int
) -> tuple[float, int, Tape]:
    """Return the log-likelihood, the number of steps that succeeded and, if recorded, the tape."""
    (steps, p), n = y.shape, len(m0)
    rows, keeps_covs = steps + 1 if record else 1, record == COVARIANCES
    covs, variances = rows if keeps_covs else 1, rows if record == VARIANCES else 0
    tape = Tape(
        np.zeros(rows, np.int64),
        np.zeros((rows, n)),
        np.empty((covs, n, n)),
        np.zeros((rows, n)),
        np.empty((covs, n, n)),
        np.empty((rows, p, n + p)),
        np.zeros((rows, p)),
        np.zeros((rows, p)),
        np.zeros(rows),
        np.zeros(rows, np.int64),
        np.empty((covs, n, n)),
        np.empty((covs, n, n)),
        np.zeros((variances, n)),
        np.zeros((variances, n)),
        np.zeros((variances, p)),
        np.zeros((variances, p)),
    )
    mean, cov, diffuse = np.zeros(n + p), np.zeros((n + p, n + p)), np.zeros((n, n + p))
    sparse, loadings = empty_sparse(n), np.zeros((p, n + p))
    scratch, half, previous = np.zeros(n), np.zeros((n, n)), np.zeros((n, n))
    floor, residual = np.zeros(p), np.zeros(p)

    for i in range(n):
        mean[i] = tape.filtered_mean[0, i] = m0[i]
    add_symmetric(P0, cov, np.int64(0))
    rank = split_diffuse(P0, cov, diffuse)
    write_total(cov, diffuse, rank, tape.filtered_cov[0])

    constant = len(A) == 1 and len(Q) == 1 and len(C) == 1 and len(R) == 1
    steady = comparable = False
    total = log_scale = 0.0
    source, every = 0, poll_interval(step_operations(n, p))
    for t in range(steps):
        poll(t, every)
        now = t + 1 if record else 0
        if t == 0 or len(A) > 1:
            compress(A[t], sparse)
        if t == 0 or len(C) > 1:
            load(C[t], loadings)
        for i in range(p):
            residual[i] = y[t, i] - d[row(d, t), i]
            if math.isnan(y[t, i]) != (tape.precision[source, i] == 0):
                steady = comparable = False

        if not steady:
            source = now
            sandwich(sparse, cov, half)
            add_symmetric(Q[row(Q, t)], cov, np.int64(0))
            add_symmetric(R[row(R, t)], cov, n)
            if rank:
                for k in range(rank):
                    transform(sparse, diffuse[k], scratch)
                rank = merge_diffuse(cov, diffuse, rank)
            steady = comparable and has_settled(cov, previous)
            comparable = constant and rank == 0
            if comparable:
                write_total(cov, diffuse, rank, previous)
            if keeps_covs:
                write_total(cov, diffuse, rank, tape.predicted_cov[now])
            if variances:
                write_variances(cov, diffuse, rank, tape.predicted_variance[now])
                for i in range(p):
                    tape.forecast_variance[now, i] = variance_of(cov, diffuse, rank, loadings[i])
            for i in range(p):
                floor[i] = variance_floor(cov, diffuse, rank, loadings[i])
            log_scale = 0.0
            # Last component first, so that the noise entries still in play are the leading ones.
            for i in range(p - 1, -1, -1):
                tape.precision[now, i] = 0.0
                if not math.isnan(y[t, i]):
                    variance, rank = condition(cov, diffuse, rank, loadings[i], n + i + 1, tape.gain[now, i])
                    if not variance > floor[i]:
                        return -math.inf, t, tape
                    tape.precision[now, i] = 1 / variance
                    log_scale += LOG_TWO_PI + math.log(variance)
            if variances:
                write_variances(cov, diffuse, rank, tape.filtered_variance[now])
            if keeps_covs:
                write_total(cov, diffuse, rank, tape.filtered_cov[now])
            if keeps_covs and rank:
                tape.rank[now] = rank
                write_total(cov, diffuse, np.int64(0), tape.finite_cov[now])
                for k in range(rank):
                    _copy(diffuse[k], tape.diffuse[now, k])

        transform(sparse, mean, scratch)
        for i in range(n):
            mean[i] += c[row(c, t), i]
            tape.predicted_mean[now, i] = mean[i]
        if variances:
            _copy(tape.predicted_variance[source], tape.predicted_variance[now])
            _copy(tape.filtered_variance[source], tape.filtered_variance[now])
            _copy(tape.forecast_variance[source], tape.forecast_variance[now])
            for i in range(p):
                tape.forecast_mean[now, i] = dot(loadings[i], mean, n) + d[row(d, t), i]
        squares = update_mean(
            residual, loadings, tape.gain[source], tape.precision[source], mean, tape.innovation[now]
        )
        increment = -0.5 * (log_scale + squares)
        if not math.isfinite(increment):
            return -math.inf, t, tape
        total += increment
        if record:
            _copy(mean, tape.filtered_mean[now])
            tape.source[now], tape.loglik[now] = source, increment
    if record:
        poll_now()
    return total, steps, tape
