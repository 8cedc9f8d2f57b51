"""The states of one linear Gaussian series: filtered moments, and exact draws of the whole path.

A path is drawn by mean correction (Durbin and Koopman's simulation smoother): simulate the model,
and add that simulation's smoothing error to the real data's smoothed mean. No covariance is
inverted, so Q may be singular. Only the simulation's error about its own filtered mean is carried,
which stays small even where the states explode.
"""

from dataclasses import dataclass

import numpy as np

from pmc_smc.exact.arrays.strided import Array, for_any_layout, row
from pmc_smc.exact.diffuse import run_diffuse_filter
from pmc_smc.exact.kalman_backward import smooth, unwind_score
from pmc_smc.exact.kalman_forward import (
    COVARIANCES,
    GAINS,
    VARIANCES,
    Tape,
    empty_sparse,
    run_filter,
    update_mean,
)
from pmc_smc.exact.kalman_step import compress, load, transform
from pmc_smc.machine.interrupts import poll_now
from pmc_smc.machine.jit import kernel
from pmc_smc.machine.limits import require_memory

# Past so many entries of covariances, a path is rebuilt from its start and its noise, which needs none.
_MOST_RECORDED = 2**22
_SAME_END = 1e-7  # How far rounding may then move the path's end, as a share of each state's size.
_SERIES_NDIMS = (2, 3, 2, 3, 3, 2, 3, 1, 2)


@dataclass(frozen=True)
class KalmanResult:
    """Row t - 1 describes time t. From an impossible step on, moments are NaN and `loglik` is -inf.

    They are NaN too while a diffuse start leaves them unknown.
    """

    predicted: tuple[Array, Array]  # Means and variances of x_t, each (T, n), given y_1..y_{t-1}
    filtered: tuple[Array, Array]  # Given y_1..y_t
    forecast: tuple[Array, Array]  # Of y_t, each (T, p), given y_1..y_{t-1}
    loglik: Array  # (T,), log p(y_t | y_1..y_{t-1})


def _checked(*arrays: Array) -> list[Array]:
    y, *system = (np.asarray(array, dtype=float) for array in arrays)
    if y.ndim != 2:
        raise ValueError(f"y has shape {y.shape}. Give it a row a time step and a column a component.")
    (steps, p), n = y.shape, system[-2].size
    shapes = {"A": (n, n), "c": (n,), "Q": (n, n), "C": (p, n), "d": (p,), "R": (p, p)}
    allowed = {name: [(1, *shape), (steps, *shape)] for name, shape in shapes.items()}
    allowed |= {"m0": [(n,)], "P0": [(n, n)]}
    for (name, options), array in zip(allowed.items(), system, strict=True):
        if array.shape not in options:
            raise ValueError(f"{name} has shape {array.shape}. Give it {' or '.join(map(str, options))}.")
    return [y, *system]


def _record(record: int, y: Array, *system: Array) -> tuple[int, Tape]:
    _, done, tape = for_any_layout(run_filter, _SERIES_NDIMS)(y, *system, record)
    return done if all(np.isfinite(array).all() for array in system) else 0, tape


def kalman_filter(
    y: Array, A: Array, c: Array, Q: Array, C: Array, d: Array, R: Array, m0: Array, P0: Array
) -> KalmanResult:
    """Filter one series. `y` is (T, p); all but m0 and P0 lead with a time axis of length 1 or T."""
    arrays, unknown = _checked(y, A, c, Q, C, d, R, m0, P0), (0.0, 0.0, 0.0)
    if np.isposinf(P0).any():
        _, done, tape, start = for_any_layout(run_diffuse_filter, _SERIES_NDIMS)(*arrays, True)
        unknown = start.span.predicted, start.span.filtered, start.span.forecast
    else:
        done, tape = _record(VARIANCES, *arrays)
    means = tape.predicted_mean, tape.filtered_mean, tape.forecast_mean
    variances = tape.predicted_variance, tape.filtered_variance, tape.forecast_variance
    for moment in (*means, *variances):
        moment[1 + done :] = np.nan
    tape.loglik[1 + done :] = -np.inf
    predicted, filtered, forecast = (
        (mean[1:] + nan, variance[1:] + nan)
        for mean, variance, nan in zip(means, variances, unknown, strict=True)
    )
    return KalmanResult(predicted, filtered, forecast, tape.loglik[1:])


def draw_noise(cov: Array, count: int | tuple[int, ...], rng: np.random.Generator | None) -> Array:
    """Draw from N(0, cov[t]), which may be singular, and whose entries may differ widely in scale."""
    shape = (*np.atleast_1d(count), cov.shape[-1])
    if rng is None:
        return np.zeros(shape)
    noise, sd = rng.standard_normal(shape), np.sqrt(np.maximum(np.diagonal(cov, axis1=-2, axis2=-1), 0))
    if np.count_nonzero(cov) > np.count_nonzero(sd):
        # Few states of a large model move, and only their block is factorised.
        moving = np.flatnonzero(sd.reshape(-1, shape[-1]).any(axis=0))
        block, unit = cov[..., moving[:, None], moving], np.where(sd > 0, sd, 1)[..., moving]
        values, vectors = np.linalg.eigh((block + block.mT) / (2 * unit[..., None] * unit[..., None, :]))
        roots = np.sqrt(np.where(values > 1e-14, values, 0))
        # The symmetric root moves smoothly with the covariance, as scenarios that share their noise need.
        noise[..., moving] = np.matvec(vectors, roots * np.vecmat(noise[..., moving], vectors))
    return sd * noise


@kernel
def _correct_simulation(
    tape: Tape, A: Array, C: Array, start: Array, moves: Array, noise: Array
) -> tuple[Array, Array]:
    """Return the path without its diffuse part, and at each time the score for the predicted state.

    If the tape has no covariances, the path lacks the smoothed mean.
    """
    (steps, n), p = moves.shape, noise.shape[1]
    path, scores, innovation = np.zeros((steps, n)), np.zeros((steps, n)), np.zeros((steps, p))
    sparse, loadings, scratch = empty_sparse(n), np.zeros((p, n + p)), np.zeros(n)
    error, score, correction = np.zeros(n + p), np.zeros(n + p), np.zeros(n)

    # The simulation's filtered mean less its state obeys the filter's recursion, with noise for data.
    for i in range(n):
        error[i] = -start[i]
    for t in range(steps):
        source = tape.source[t + 1]
        if t == 0 or len(A) > 1:
            compress(A[t], sparse)
        load(C[row(C, t)], loadings)
        transform(sparse, error, scratch)
        for i in range(n):
            error[i] -= moves[t, i]
        update_mean(noise[t], loadings, tape.gain[source], tape.precision[source], error, innovation[t])
        for i in range(n):
            path[t, i] = -error[i]
        for i in range(p):
            innovation[t, i] = tape.innovation[t + 1, i] - innovation[t, i]

    for t in range(steps - 1, -1, -1):
        source = tape.source[t + 1]
        if t == steps - 1 or len(A) > 1:
            compress(A[row(A, t)].T, sparse)
        load(C[row(C, t)], loadings)
        if len(tape.filtered_cov) > 1:
            cov = tape.finite_cov[source] if tape.rank[source] else tape.filtered_cov[source]
            smooth(tape.filtered_mean[t + 1], cov, score, correction)
        unwind_score(innovation[t], loadings, tape.gain[source], tape.precision[source], score)
        for i in range(n):
            path[t, i] += correction[i]
            scores[t, i] = score[i]
        transform(sparse, score, scratch)
    poll_now()
    return path, scores


def _add_diffuse_part(path: Array, tape: Tape, A: Array, scores: Array, drift: Array) -> None:
    """Add B'B r at the times when the state is still diffuse.

    A vast B magnifies the rounding in r, so what it can of x_{t+1} = A x_t + drift is then restored.
    In exact arithmetic that gap is zero.
    """
    for t in np.flatnonzero(tape.rank[1:-1])[::-1]:
        move, root = A[min(t + 1, len(A) - 1)], tape.diffuse[t + 1, : tape.rank[t + 1]].T
        moved = move @ root
        path[t] += root @ (scores[t + 1] @ moved)
        gap = path[t + 1] - move @ path[t] - drift[t + 1]
        left, sizes, right = np.linalg.svd(moved, full_matrices=False)
        kept = sizes > 1e-8 * np.abs(move).max() * np.abs(root).max()
        path[t] += root @ (gap @ left[:, kept] / sizes[kept] @ right[kept])


def kalman_sample_path(
    y: Array,
    A: Array,
    c: Array,
    Q: Array,
    C: Array,
    d: Array,
    R: Array,
    m0: Array,
    P0: Array,
    rng: np.random.Generator | None,
) -> Array:
    """Draw x_1..x_T given all the data, as (T, n); with no `rng`, their mean. See `kalman_filter`."""
    y, A, c, Q, C, d, R, m0, P0 = _checked(y, A, c, Q, C, d, R, m0, P0)
    if np.isposinf(P0).any():
        m0, P0 = _draw_flat_entries(rng, y, A, c, Q, C, d, R, m0, P0)
    start = draw_noise(P0[None], 1, rng)[0]
    moves, noise = draw_noise(Q, len(y), rng), draw_noise(R, len(y), rng)
    for record in (GAINS, COVARIANCES)[len(y) * P0.size <= _MOST_RECORDED :]:
        if record == COVARIANCES:
            require_memory(16 * len(y) * P0.size, f"Smoothing {len(P0):,} states over {len(y):,} steps")
        steps, tape = _record(record, y, A, c, Q, C, d, R, m0, P0)
        if steps < len(y):
            raise ValueError(f"The likelihood is zero at time step {steps + 1}, so there is no path to draw.")
        path, scores = _correct_simulation(tape, A.copy(), C.copy(), start, moves, noise)
        drift = c + moves + np.matvec(Q, scores)
        if record == COVARIANCES:
            _add_diffuse_part(path, tape, A, scores, drift)
            break
        end, state = path[-1] + tape.filtered_mean[-1], m0 + start + P0 @ (scores[0] @ A[0])
        for t in range(steps):
            path[t] = state = A[min(t, len(A) - 1)] @ state + drift[t]
        if np.all(np.abs(state - end) <= _SAME_END * np.abs(path).max(axis=0)):  # Not so if A is explosive.
            break
    return path


def _draw_flat_entries(rng: np.random.Generator | None, *arrays: Array) -> tuple[Array, Array]:
    """The proper start that is left once the diffuse entries of x_0 are drawn from their posterior."""
    _, done, _, start = for_any_layout(run_diffuse_filter, _SERIES_NDIMS)(*arrays, False)
    if done == len(arrays[0]) and not start.span.is_determined:
        raise ValueError(
            "The data do not determine every state with a diffuse start, so no path can be drawn. "
            "Give a finite variance to the states that are redundant or never observed."
        )
    noise = draw_noise(np.eye(len(start.root))[None], 1, rng)[0]
    return start.mean + noise @ start.root, start.cov
