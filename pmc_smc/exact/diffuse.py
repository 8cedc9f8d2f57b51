"""The exact diffuse start, by the augmented Kalman filter (de Jong 1991).

An infinite variance in P0 gives that entry of x_0 a flat prior. Call those entries b. The ordinary filter
runs with b = 0, and its innovations at any other b are v + V b, where V comes from the same gains. So b is
the coefficient of a regression. If QR turns the scaled [V, v] into a triangle R, a vector z and a residual,

    b | y ~ N(-R^-1 z, (R'R)^-1),   log p(y) = -(sum log 2 pi F + residual^2 - q log 2 pi) / 2 - log det R.

The likelihood is that of the other observations given those that the start uses up, so log |det G| is added:
see `diffuse_span.py`. No covariance ever holds a large number, however slowly the data tell b's parts apart.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pmc_smc.exact.arrays.short_rows import add_scaled, dot
from pmc_smc.exact.arrays.strided import Array, for_any_layout
from pmc_smc.exact.diffuse_span import Span, find_span
from pmc_smc.exact.kalman import KALMAN_NDIMS, check_shapes, is_valid, observed_length, series_of
from pmc_smc.exact.kalman_forward import (
    GAINS,
    LOG_TWO_PI,
    VARIANCES,
    Tape,
    empty_sparse,
    run_filter,
    update_mean,
)
from pmc_smc.exact.kalman_step import compress, load, transform
from pmc_smc.machine.interrupts import poll, poll_interval, poll_now
from pmc_smc.machine.jit import helper, kernel

_FORGOTTEN = 1e-100  # A response that has decayed this far is dropped, before it turns subnormal and slow.


class DiffuseStart(NamedTuple):
    """Given all the data, the filter is the ordinary one from x_0 ~ N(mean + root' z, cov), z ~ N(0, I)."""

    mean: Array
    root: Array
    cov: Array
    span: Span


@helper
def _rotate_in(triangle: Array, line: Array) -> None:
    """Add a line to a least-squares problem, by Givens rotations. The last entry gathers the residual."""
    for k in range(len(line)):
        if line[k] != 0:
            length = math.hypot(triangle[k, k], line[k])
            cos, sin = triangle[k, k] / length, line[k] / length
            for j in range(k, len(line)):
                triangle[k, j], line[j] = (
                    cos * triangle[k, j] + sin * line[j],
                    cos * line[j] - sin * triangle[k, j],
                )


@helper
def _add_effect(triangle: Array, known: int, slopes: Array, mean: Array, variance: Array) -> None:
    """Add to some moments the effect `slopes`' b of b's first `known` entries. Leaves R'^-1 `slopes`."""
    for k in range(known):
        for earlier in range(k):
            add_scaled(slopes[k], -triangle[earlier, k], slopes[earlier], len(mean))
        for j in range(len(mean)):
            slopes[k, j] /= triangle[k, k]
            mean[j] -= slopes[k, j] * triangle[k, -1]
            variance[j] += slopes[k, j] ** 2


@helper
def _log_evidence(triangle: Array, known: int, span: Span) -> float:
    total = 0.0
    for k in range(len(triangle)):
        if k < known:
            total += 0.5 * LOG_TWO_PI + span.log_pivots[k] - math.log(triangle[k, k])
        else:
            total -= 0.5 * triangle[k, -1] ** 2
    return total


@kernel
def _regress(tape: Tape, A: Array, C: Array, span: Span, record: bool) -> tuple[float, Array]:
    """The log-likelihood and [R, z]. If `record`, the tape's moments become those of the diffuse start."""
    steps, (p, n), q = len(span.used), C.shape[1:], len(span.entries)
    responses, triangle, lines = np.zeros((q, n + p)), np.zeros((q + 1, q + 1)), np.zeros((q + 1, p))
    sparse, loadings, scratch, no_data = empty_sparse(n), np.zeros((p, n + p)), np.zeros(n), np.zeros(p)
    for k in range(q):
        responses[k, span.entries[k]] = 1.0
    line, known, log_scale = np.zeros(q + 1), np.int64(0), 0.0
    so_far, every = np.zeros(steps + 1), poll_interval(q * (n + q) * p)
    for t in range(steps):
        poll(t, every)
        source, now = tape.source[t + 1], t + 1
        if t == 0 or len(A) > 1:
            compress(A[t], sparse)
        if t == 0 or len(C) > 1:
            load(C[t], loadings)
        for k in range(q):
            transform(sparse, responses[k], scratch)
            for j in range(n):
                responses[k, j] *= abs(responses[k, j]) > _FORGOTTEN
        if record:
            for k in range(q):
                for i in range(p):
                    lines[k, i] = dot(loadings[i], responses[k], n)
            _add_effect(triangle, known, lines, tape.forecast_mean[now], tape.forecast_variance[now])
            _add_effect(
                triangle, known, responses.copy(), tape.predicted_mean[now], tape.predicted_variance[now]
            )
        for k in range(q):
            update_mean(no_data, loadings, tape.gain[source], tape.precision[source], responses[k], lines[k])
        for i in range(p):
            precision = tape.precision[source, i]
            if precision != 0:
                for k in range(q + 1):
                    line[k] = math.sqrt(precision) * (lines[k, i] if k < q else tape.innovation[now, i])
                _rotate_in(triangle, line)
                log_scale += LOG_TWO_PI - math.log(precision)
            if span.used[t, i] == 0:
                known += 1
        if record:
            _add_effect(
                triangle, known, responses.copy(), tape.filtered_mean[now], tape.filtered_variance[now]
            )
            so_far[now] = _log_evidence(triangle, known, span) - 0.5 * log_scale
            tape.loglik[now] = so_far[now] - so_far[t]
    return _log_evidence(triangle, q, span) - 0.5 * log_scale, triangle


@kernel
def run_diffuse_filter(
    y: Array, A: Array, c: Array, Q: Array, C: Array, d: Array, R: Array, m0: Array, P0: Array, record: int
) -> tuple[float, int, Tape, DiffuseStart]:
    """As `run_filter`, with the marginal moments if they are recorded, and what the data say of x_0."""
    n, cov = len(m0), P0.copy()
    flat, noise = np.zeros(n, np.int64), 0.0
    for noises in (Q, R):
        for t in range(len(noises)):
            for i in range(noises.shape[1]):
                noise = max(noise, noises[t, i, i])
    count = 0
    for j in range(n):
        if cov[j, j] == math.inf:
            # Flat plus anything is flat. This keeps F above zero where only b makes an observation random.
            cov[j, j], flat[count], count = noise, j, count + 1
    span, proper = find_span(y, A, C, flat[:count], record > 0), cov if count else P0
    loglik, done, tape = run_filter(y, A, c, Q, C, d, R, m0, proper, np.int64(VARIANCES if record else GAINS))
    mean, root = m0.copy(), np.zeros((len(span.entries), n))
    if is_valid(A, c, Q, C, d, R, m0, proper):
        early = Span(span.used[:done], *span[1:])
        total, triangle = _regress(tape, A, C, early, record > 0)
        if done == len(y):
            for k, entry in enumerate(span.entries):
                root[k, entry] = 1.0
            _add_effect(triangle, len(root), root, mean, np.zeros(n))
            loglik = total if math.isfinite(total) else -math.inf
    else:
        loglik, done = -math.inf, 0
    poll_now()
    return loglik, done, tape, DiffuseStart(mean, root, cov, span)


@helper
def _add_square(root: Array, out: Array) -> None:
    for k in range(len(root)):
        for j in range(len(out)):
            if root[k, j] != 0:
                add_scaled(out[j], root[k, j], root[k], len(out))


@kernel
def _panel(
    y: Array,
    A: Array,
    c: Array,
    Q: Array,
    C: Array,
    d: Array,
    R: Array,
    m0: Array,
    P0: Array,
    with_start: int,
) -> tuple[Array, tuple]:
    check_shapes(y, A, c, Q, C, d, R, m0, P0)
    loglik, n, rows = np.zeros(len(y)), m0.shape[1], len(y) if with_start else 0
    mean, used = np.zeros((rows, n)), np.full((rows, *y.shape[1:]), math.nan)
    narrow, wide, undone = np.zeros((rows, n, n)), np.zeros((rows, n, n)), np.zeros((rows, n, n))
    for s in range(len(y)):
        steps = observed_length(y[s])
        loglik[s], _, _, start = run_diffuse_filter(
            y[s, :steps], *series_of((A, c, Q, C, d, R, m0, P0), s), np.int64(0)
        )
        if with_start:
            for j in range(n):
                mean[s, j] = start.mean[j] if loglik[s] > -math.inf else math.nan
                add_scaled(narrow[s, j], 1.0, start.cov[j], n)
                add_scaled(wide[s, j], 1.0, start.cov[j], n)
            _add_square(start.root, wide[s])
            _add_square(start.span.inverse, undone[s])
            for t in range(steps if loglik[s] > -math.inf else 0):
                for i in range(y.shape[2]):
                    used[s, t, i] = start.span.used[t, i]
    return loglik, (mean, narrow, wide, used, undone)


def diffuse_kernel() -> Any:
    """The compiled kernel for a panel, to be called as `kalman_kernel`'s is.

    In place of gradients it gives, for each series, what the ordinary filter needs to compute them: the
    mean of x_0, its covariance without and with that of b | y, `Span.used`, and (G'G)^-1.
    """
    return for_any_layout(_panel, KALMAN_NDIMS)
