"""The forward recursion of a hidden Markov model, its gradient, and exact draws of the path.

    predicted_t = filtered_{t-1} P_t,     filtered_t = predicted_t * emission_t / p(y_t | past)

Normalising at each step keeps the likeliest state in range, but a state can fall below 1e-308 and
matter later if P gives no other way into it. So a predicted probability is held as
`scaled * exp(offset)`: the offset is 0 until the probability is tiny, and then it is the logarithm.

The gradient for log_emission is the smoothed probability. Gradients treat a state that cannot be
reached as staying so: they are zero for the zeros of P and p0 that shut it off.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pmc_smc.exact.arrays.short_rows import add_exponential
from pmc_smc.exact.arrays.strided import Array, broadcasts, for_any_layout, row
from pmc_smc.machine.interrupts import poll, poll_interval, poll_now
from pmc_smc.machine.jit import helper, inlined, kernel

FORWARD_NDIMS = (3, 4, 2)
_TINY = 1e-100


class _Tape(NamedTuple):
    """Row t is time t, and row 0 is x_0. If nothing is recorded, two rows take turns."""

    scaled: Array
    offset: Array
    filtered: Array
    exponent: Array  # filtered = scaled * exp(exponent) / mass, even where `filtered` has underflowed.
    mass: Array
    peak: Array  # p(y_t | past) = mass * exp(peak)


@inlined
def _log_filtered(tape: _Tape, t: int, state: int) -> float:
    return math.log(tape.scaled[t, state] / tape.mass[t]) + tape.exponent[t, state]


@helper
def _log_predicted(tape: _Tape, before: int, P: Array, state: int) -> float:
    peak, total = -math.inf, 0.0
    for i in range(len(P)):
        if P[i, state] > 0:
            term = _log_filtered(tape, before, i) + math.log(P[i, state])
            peak, total = add_exponential(peak, total, term)
    return peak + math.log(total)


@inlined
def _origin_ratio(tape: _Tape, t: int, P: Array, i: int, j: int) -> float:
    """filtered_t[i] / predicted_{t+1}[j]. Times P[i, j], it is the chance that j was reached from i."""
    offset = tape.offset[t + 1, j]
    if offset == 0:
        return tape.filtered[t, i] / tape.scaled[t + 1, j]
    if P[i, j] == 0 or offset == -math.inf:
        return 0.0
    return math.exp(min(_log_filtered(tape, t, i) - offset, 700.0))


@helper
def _are_weights(array: Array) -> bool:
    valid = True
    for value in array.flat:
        valid &= 0 <= value < math.inf
    return valid


@helper
def _rescue(tape: _Tape, before: int, now: int, P: Array) -> None:
    """Move to the log scale the predictions that are near underflow."""
    for j in range(len(P)):
        if not tape.scaled[now, j] > _TINY:
            tape.scaled[now, j], tape.offset[now, j] = 1.0, _log_predicted(tape, before, P, j)
            tape.exponent[now, j] += tape.offset[now, j]


@kernel
def _run_filter(log_emission: Array, P: Array, p0: Array, record: bool) -> tuple[float, int, _Tape]:
    """Return the log-likelihood, the number of steps that succeeded and, if recorded, the tape."""
    steps, states = log_emission.shape
    rows = steps + 1 if record else 2
    shape = (rows, states)
    tape = _Tape(
        np.zeros(shape), np.zeros(shape), np.zeros(shape), np.zeros(shape), np.ones(rows), np.zeros(rows)
    )
    scaled, offset, filtered, exponent, masses, peaks = tape
    if not (_are_weights(P) and _are_weights(p0)):
        return -math.inf, 0, tape
    for j in range(states):
        scaled[0, j] = filtered[0, j] = p0[j]
    total, unlogged, every = 0.0, 1.0, poll_interval(states * states)
    for t in range(steps):
        poll(t, every)
        # Unsigned, so that indexing needs no test for negatives.
        before, now = np.uint64(t if record else t & 1), np.uint64(t + 1 if record else (t + 1) & 1)
        move, peak, faint = np.uint64(row(P, t)), -math.inf, False
        for j in range(states):
            predicted = 0.0
            for i in range(states):
                predicted += filtered[before, i] * P[move, i, j]
            scaled[now, j], offset[now, j], exponent[now, j] = predicted, 0.0, log_emission[t, j]
            faint |= not predicted > _TINY
        if faint:
            _rescue(tape, before, now, P[move])
        best = 0
        for j in range(states):
            best = j if exponent[now, j] > peak else best
            peak = max(peak, exponent[now, j])
        mass = filtered[now, best] = scaled[now, best]
        for other in range(states - 1):  # The peak's exponential is 1.
            j = other + (other >= best)
            filtered[now, j] = scaled[now, j] * math.exp(exponent[now, j] - peak)
            mass += filtered[now, j]
        if not math.isfinite(mass + peak):
            return -math.inf, t, tape
        masses[now], peaks[now] = mass, peak
        for j in range(states):
            filtered[now, j] /= mass
            exponent[now, j] -= peak
        # A mass is above `_TINY`, so several can share one logarithm.
        total, unlogged = total + peak, unlogged * mass
        if not _TINY < unlogged < 1 / _TINY:
            total, unlogged = total + math.log(unlogged), 1.0
    if record:
        poll_now()
    return total + math.log(unlogged), steps, tape


@helper
def _add_gradient(tape: _Tape, P: Array, smoothed: Array, for_P: Array, for_p0: Array) -> None:
    """Write the smoothed probabilities, which are the gradient for log_emission, and the other two."""
    steps, states = smoothed.shape
    for j in range(states):
        smoothed[steps - 1, j] = tape.filtered[steps, j]
    every = poll_interval(states * states)
    for t in range(steps - 1, -1, -1):
        poll(t, every)
        move, for_move = P[row(P, t)], for_P[row(P, t)]
        for i in range(states):
            origin = 0.0
            for j in range(states):
                slope = _origin_ratio(tape, t, move, i, j) * smoothed[t, j]
                for_move[i, j] += slope
                origin += slope * move[i, j]
            if t > 0:
                smoothed[t - 1, i] = origin
            elif tape.filtered[0, i] > 0:
                for_p0[i] = origin / tape.filtered[0, i]
            else:
                for j in range(states):
                    if tape.offset[1, j] == 0:
                        for_p0[i] += move[i, j] * smoothed[0, j] / tape.scaled[1, j]


@kernel
def _panel(log_emission: Array, P: Array, p0: Array, with_gradient: bool) -> tuple[Array, tuple]:
    series, steps, states = log_emission.shape
    if not (broadcasts(len(P), series) and broadcasts(len(p0), series)):
        raise ValueError("P and p0 each need one entry for every series, or one for all.")
    if not broadcasts(P.shape[1], steps):
        raise ValueError("P needs one entry for every time step, or one for all.")
    if P.shape[2] != states or P.shape[3] != states or p0.shape[1] != states:
        raise ValueError("log_emission, P and p0 must agree on the number of states.")
    loglik, rows = np.zeros(series), series if with_gradient else 0
    for_emission, for_p0 = np.zeros((rows, steps, states)), np.zeros((rows, states))
    for_P = np.zeros((rows, P.shape[1], states, states))
    every = poll_interval(steps * states * states)
    for s in range(series):
        poll(s, every)
        loglik[s], _, tape = _run_filter(log_emission[s], P[row(P, s)], p0[row(p0, s)], with_gradient)
        if with_gradient and steps > 0 and loglik[s] > -math.inf:
            _add_gradient(tape, P[row(P, s)], for_emission[s], for_P[s], for_p0[s])
    poll_now()
    return loglik, (for_emission, for_P, for_p0)


def forward_kernel() -> Any:
    """The compiled kernel for a panel, to be called with (log_emission, P, p0, with_gradient).

    It returns the log-likelihoods and the three gradients, which have a row a series, or no rows.
    """
    return for_any_layout(_panel, FORWARD_NDIMS)


@dataclass(frozen=True)
class ForwardResult:
    """Row t - 1 describes x_t. From an impossible step on, probabilities are NaN and `loglik` -inf."""

    predicted: Array  # (T, K), given y_1..y_{t-1}
    filtered: Array  # (T, K), given y_1..y_t
    loglik: Array  # (T,), log p(y_t | y_1..y_{t-1})


def _record(log_emission: Array, P: Array, p0: Array) -> tuple[int, _Tape]:
    log_emission, P, p0 = (np.asarray(array, dtype=float) for array in (log_emission, P, p0))
    steps, states = log_emission.shape
    if P.shape not in ((1, states, states), (steps, states, states)) or p0.shape != (states,):
        raise ValueError(
            f"P has shape {P.shape} and p0 {p0.shape}. "
            f"Give them shapes (1 or {steps}, {states}, {states}) and ({states},)."
        )
    return for_any_layout(_run_filter, (2, 3, 1))(log_emission, P, p0, True)[1:]


def forward_filter(log_emission: Array, P: Array, p0: Array) -> ForwardResult:
    """Filter one series: `log_emission` is (T, K), `P` is (1 or T, K, K) and `p0` is (K,)."""
    done, tape = _record(log_emission, P, p0)
    predicted, filtered = (tape.scaled * np.exp(tape.offset))[1:], tape.filtered[1:]
    loglik = (tape.peak + np.log(tape.mass))[1:]
    predicted[done:], filtered[done:], loglik[done:] = np.nan, np.nan, -np.inf
    return ForwardResult(predicted, filtered, loglik)


@kernel
def _draw_backwards(tape: _Tape, P: Array, uniforms: Array) -> Array:
    steps = len(uniforms)
    path = np.zeros(steps, np.int64)
    for t in range(steps, 0, -1):
        left = uniforms[t - 1]
        for i in range(P.shape[1]):
            if t == steps:
                chance = tape.filtered[t, i]
            else:
                chance = _origin_ratio(tape, t, P[row(P, t)], i, path[t]) * P[row(P, t), i, path[t]]
            if chance > 0:  # If rounding leaves some mass over, the last possible state takes it.
                path[t - 1] = i
                left -= chance
                if left < 0:
                    break
    poll_now()
    return path


def forward_sample_path(log_emission: Array, P: Array, p0: Array, rng: np.random.Generator) -> Array:
    """Draw x_1..x_T given all the data, as T integers. The arrays are those of `forward_filter`."""
    done, tape = _record(log_emission, P, p0)
    if done < len(log_emission):
        raise ValueError(f"The likelihood is zero at time step {done + 1}, so there is no path to draw.")
    return _draw_backwards(tape, np.array(P, dtype=float, order="C"), rng.random(done))
