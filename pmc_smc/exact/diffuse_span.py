"""Which observations a diffuse start uses up.

The flat entries of x_0 span directions in which the state is unknown. Each move carries them on by A. An
observed component that sees one of them fixes it and says nothing else: it is used up. This is Gaussian
elimination on G, the matrix from the flat entries to those components, and the noise plays no part in it.
"""

import math
from typing import NamedTuple

import numpy as np

from pmc_smc.exact.arrays.strided import Array, row
from pmc_smc.exact.kalman_forward import empty_sparse
from pmc_smc.exact.kalman_step import Sparse, compress
from pmc_smc.machine.interrupts import poll, poll_interval
from pmc_smc.machine.jit import helper, inlined, kernel

CANCELLED = 1e-10  # A sum this far below its terms is rounding, whatever their units.


class Span(NamedTuple):
    used: Array  # (T, p): 0 where a component is used up, and NaN elsewhere.
    entries: Array  # The entry of x_0 that each of those fixes, in their order.
    log_pivots: Array  # Likewise. They sum to log |det G|.
    inverse: Array  # A row for each column of G's inverse, laid out as x_0 is.
    is_determined: bool  # Whether all the data leave no direction of x_1 unknown.
    # (T, n) or (T, p), if recorded: NaN where the data so far leave a value unknown, and 0 elsewhere.
    predicted: Array
    filtered: Array
    forecast: Array


@inlined
def _unless_rounding(total: float, size: float) -> float:
    return total if abs(total) > CANCELLED * size else 0.0


@helper
def _seen(loading: Array, direction: Array) -> float:
    total = size = 0.0
    for j in range(len(loading)):
        total, size = total + loading[j] * direction[j], size + abs(loading[j] * direction[j])
    return _unless_rounding(total, size)


@helper
def _carry(sparse: Sparse, direction: Array, scratch: Array) -> None:
    starts, columns, values = sparse
    for i in range(len(scratch)):
        total = size = 0.0
        for k in range(starts[i], starts[i + 1]):
            term = values[k] * direction[columns[k]]
            total, size = total + term, size + abs(term)
        scratch[i] = _unless_rounding(total, size)
    for i in range(len(scratch)):
        direction[i] = scratch[i]


@helper
def _eliminate(directions: Array, seen: Array, pivot: int) -> None:
    """Leave the observation seeing the `pivot` direction alone, with a slope of 1."""
    for j in range(directions.shape[1]):
        directions[pivot, j] /= seen[pivot]
    for k in range(len(directions)):
        if k != pivot and seen[k] != 0:
            for j in range(directions.shape[1]):
                old = directions[k, j]
                directions[k, j] = _unless_rounding(old - seen[k] * directions[pivot, j], abs(old))


@helper
def _mark(directions: Array, is_open: Array, out: Array) -> None:
    for k in range(len(directions)):
        for j in range(len(out) if is_open[k] else 0):
            if directions[k, j] != 0:
                out[j] = math.nan


@kernel
def find_span(y: Array, A: Array, C: Array, flat: Array, record: bool) -> Span:
    """`flat` lists the diffuse entries of x_0."""
    (steps, p), n, q = y.shape, C.shape[2], len(flat)
    rows = steps if record else 0
    predicted, filtered, forecast = np.zeros((rows, n)), np.zeros((rows, n)), np.zeros((rows, p))
    used, entries, log_pivots = np.full((steps, p), math.nan), np.zeros(q, np.int64), np.zeros(q)
    # Each direction as it is now, then as it was at time 0.
    directions, is_open, seen = np.zeros((q, 2 * n)), np.ones(q, np.bool_), np.zeros(q)
    for k in range(q):
        directions[k, flat[k]] = directions[k, n + flat[k]] = 1.0
    sparse, scratch, count, every = empty_sparse(n), np.zeros(n), 0, poll_interval(q * n)
    for t in range(steps):
        if count == q:
            break
        poll(t, every)
        if t == 0 or len(A) > 1:
            compress(A[t], sparse)
        for k in range(q):
            _carry(sparse, directions[k], scratch)
        if record:
            _mark(directions, is_open, predicted[t])
            for i in range(p):
                for k in range(q):
                    if is_open[k] and _seen(C[row(C, t), i], directions[k]) != 0:
                        forecast[t, i] = math.nan
        for i in range(p):
            pivot, largest = -1, 0.0
            for k in range(0 if math.isnan(y[t, i]) else q):
                seen[k] = _seen(C[row(C, t), i], directions[k])
                if is_open[k] and abs(seen[k]) > largest:
                    pivot, largest = k, abs(seen[k])
            if pivot >= 0:
                _eliminate(directions, seen, pivot)
                used[t, i], entries[count], log_pivots[count] = 0.0, flat[pivot], math.log(largest)
                is_open[pivot], count = False, count + 1
        if record:
            _mark(directions, is_open, filtered[t])
    inverse, is_determined = np.zeros((q, n)), True
    for k in range(q):
        for j in range(n):
            if is_open[k]:
                is_determined &= _seen(A[0, j], directions[k, n:]) == 0
            else:
                inverse[k, j] = directions[k, n + j]
    return Span(
        used, entries[:count], log_pivots[:count], inverse, is_determined, predicted, filtered, forecast
    )
