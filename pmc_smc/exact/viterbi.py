"""The most likely path of a hidden Markov model, by the Viterbi algorithm.

It is the forward recursion with a maximum in place of the sum over the state before:

    best_t(j) = max_i [best_{t-1}(i) + log P_t(i, j)] + log p(y_t | j)

Each maximum remembers its i, and the path is read backwards from the best last state.
"""

import math

import numpy as np

from pmc_smc.exact.arrays.strided import Array, row
from pmc_smc.machine.interrupts import poll, poll_interval, poll_now
from pmc_smc.machine.jit import kernel


@kernel
def _decode(log_emission: Array, log_moves: Array, log_first: Array, n_observed: int) -> tuple[Array, float]:
    steps, states = log_emission.shape
    path, origin = np.zeros(steps, np.int64), np.zeros((n_observed, states), np.int64)
    best, every = np.full((n_observed, states), -math.inf), poll_interval(states * states)
    for t in range(n_observed):
        poll(t, every)
        for j in range(states):
            for i in range(states):
                reached = best[t - 1, i] + log_moves[row(log_moves, t), i, j] if t else log_first[j]
                if reached + log_emission[t, j] > best[t, j]:
                    best[t, j], origin[t, j] = reached + log_emission[t, j], i
    last = n_observed - 1
    path[last] = best[last].argmax()
    for t in range(last, 0, -1):
        path[t - 1] = origin[t, path[t]]
    for t in range(n_observed, steps):
        path[t] = log_moves[row(log_moves, t), path[t - 1]].argmax()
    poll_now()
    return path, best[last, path[last]]


def viterbi_path(log_emission: Array, P: Array, p0: Array, substeps: int, n_observed: int) -> Array | None:
    """The state at each row, or None if every path is impossible. The arrays are those of `forward_filter`.

    x_0 and the sub-steps between rows are summed over. So are the rows after the first `n_observed`, which
    would otherwise let the padding of a short series move its path. They take the likeliest move each time.
    """
    moves = P[::substeps]
    for substep in range(1, substeps):
        moves = moves @ P[substep % len(P) :: substeps]
    with np.errstate(divide="ignore", invalid="ignore"):
        arrays = log_emission[substeps - 1 :: substeps].copy(), np.log(moves).copy(), np.log(p0 @ moves[0])
    path, log_density = _decode(*arrays, n_observed)
    return path if math.isfinite(log_density) else None
