"""The forward pass: an assumed-density filter (Maybeck 1982), on the log scale for positive states.

It carries the state's mean m, and the covariance P of z = log(x + offset), or of x for a state of any sign.
A move takes m through the model with its noise at the mean, and P to F P F' + L L'.

A sensor, one observed part, sees z along its aim a. With t = a' z standardised, and k = P a / sqrt(a' P a),

    x(t) + offset = (m + offset) exp(k t - k^2 / 2).

Gauss-Hermite quadrature of g(y | x(t)) N(t; 0, 1) gives the likelihood of y and the mean and variance of t,
and so the new P. It needs no derivative of g, which may be flat on one side or have a floor. The new m is
a linear regression on exp(a' z), which keeps the sums that the model's flows conserve.
"""

import math
from typing import Any

import numpy as np

from pmc_smc.machine.jit import helper, inlined
from pmc_smc.machine.moments.algebra import add_outer, along, cell, clear, sandwich, times_row, vector
from pmc_smc.machine.moments.conserving import measure_total, restore_total
from pmc_smc.machine.simd.emit import WIDTH
from pmc_smc.machine.simd.intrinsics import blockwise, call, floats, integers, offset
from pmc_smc.machine.simd.maths import exp_of_negative

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(WIDTH)
_LOG_WEIGHTS = np.log(_WEIGHTS / _WEIGHTS.sum()) + _NODES**2 / 2
_MOST_PASSES = 10  # Of quadrature. They can narrow it 20,000-fold, or move it by hundreds of sds.
_NEAR, _ALIKE = 0.5, 1.3  # In sds, and a ratio of sds. Nodes so well placed err by less than 0.001.
_LARGEST_CHANGE = 3.0  # Of the nodes' spread in a pass: they cannot resolve a narrower peak.
_AT_THE_EDGE = 3.5  # In sds, between the last two nodes. The peak may lie beyond.
_IMPOSSIBLE = -200.0  # For a sensor that no node explains. It is finite, so that a climb can compare points.
_WIDEST = 2.0  # The variance of a log. Past it a lognormal's mean lies in a tail that the state lacks.
_LARGEST_FALL = 0.05  # What one update must leave of a mean, since zero would be absorbing.

_relative = blockwise(lambda value, top: (exp_of_negative(value - top),))


@helper
def _integrate(solver: Any, address: int, sensor: int, step: int) -> tuple[float, float, float]:
    """The log of the integral over t, and the mean and variance of t."""
    nodes, centre, sd = floats(solver.nodes), 0.0, 1.0
    values, log_total, mean, variance = offset(nodes, WIDTH), _IMPOSSIBLE, 0.0, 1.0
    for _ in range(_MOST_PASSES):
        for i in range(WIDTH):
            nodes[i] = centre + sd * _NODES[i]
        call(integers(solver.sensors)[sensor], address, step, WIDTH)
        top = -math.inf
        for i in range(WIDTH):
            values[i] += _LOG_WEIGHTS[i] - 0.5 * nodes[i] * nodes[i]
            top = values[i] if values[i] > top else top
        if not abs(top) < math.inf:
            sd *= _LARGEST_CHANGE
            continue
        _relative(values, values, top)
        total = first = second = 0.0
        for i in range(WIDTH):
            total, first = total + values[i], first + values[i] * _NODES[i]
            second += values[i] * _NODES[i] * _NODES[i]
        move = first / total
        ratio = max(math.sqrt(max(second / total - move * move, 0.0)), 1 / _LARGEST_CHANGE)
        log_total, mean, variance = top + math.log(total * sd), centre + sd * move, (sd * ratio) ** 2
        if abs(move) < _NEAR and 1 / _ALIKE < ratio < _ALIKE:
            break
        centre, sd = mean, sd * (ratio if abs(move) < _AT_THE_EDGE else _ALIKE)
    return log_total, mean, min(variance, _ALIKE**2)


@helper
def _observe(solver: Any, address: int, step: int) -> float:
    n, stride, at, offsets = solver.n_states, solver.stride, integers(solver.aims_at), floats(solver.offsets)
    aims, means, lines = (
        cell(solver, solver.aims, step),
        cell(solver, solver.mean, step),
        cell(solver, solver.line, step),
    )
    sites, jumps, line, jump = (
        cell(solver, solver.site, step),
        cell(solver, solver.jump, step),
        vector(solver, 0),
        vector(solver, 1),
    )
    call(solver.aim, address, step, 1)
    clear(jump, solver.width)
    loglik, stop, (total, fixity) = 0.0, 0, measure_total(solver, step)
    for sensor in range(solver.n_sensors):
        first = stop
        stop = times_row(solver, line, floats(solver.matrix), aims, at, sensor, first, solver.n_aims)
        spread = along(solver, line, aims, at, first, stop)
        scale = 1 / math.sqrt(spread) if spread > 0 else 0.0
        for i in range(n):
            line[i] *= scale
            lines[i * stride] = line[i]
        log_total, mean, variance = _integrate(solver, address, sensor, step)
        loglik += log_total
        # The Gaussian in a' z that would have had this effect, about the predicted centre.
        kept = min(variance, 1.0)
        sites[2 * sensor * stride] = precision = (1 / kept - 1) * scale * scale
        sites[(2 * sensor + 1) * stride] = mean / kept * scale + precision * along(
            solver, jump, aims, at, first, stop
        )
        add_outer(solver, variance - 1, line)
        log_sd = 0.0  # That of a' z, as far as it is a log.
        for entry in range(first, stop):
            log_sd += abs(aims[entry * stride]) * spread * scale if offsets[at[2 * entry + 1]] > 0 else 0.0
        growth = math.expm1(log_sd * (mean + 0.5 * log_sd * (variance - 1))) / log_sd if log_sd else mean
        for i in range(n):
            jump[i] += line[i] * mean
            old = means[i * stride]
            if offsets[i] > 0:
                means[i * stride] = max(old + (old + offsets[i]) * line[i] * growth, _LARGEST_FALL * old)
            else:
                means[i * stride] = old + line[i] * mean
    for i in range(n):
        jumps[i * stride] = jump[i]
    restore_total(solver, step, total, fixity)
    return loglik


@inlined
def _add_noise(solver: Any, step: int) -> None:
    matrix, at, values = (
        floats(solver.matrix),
        integers(solver.loading_at),
        cell(solver, solver.loading, step),
    )
    first = 0
    for one in range(solver.n_loading):
        first = first if at[2 * first] == at[2 * one] else one
        i, value = at[2 * one + 1], values[one * solver.stride]
        matrix[i * solver.width + i] += value * value
        for other in range(first, one):
            j, both = at[2 * other + 1], value * values[other * solver.stride]
            matrix[i * solver.width + j] += both
            matrix[j * solver.width + i] += both


@inlined
def _limit_spread(solver: Any) -> None:
    matrix, width = floats(solver.matrix), solver.width
    for i in range(solver.n_states):
        if matrix[i * width + i] > _WIDEST and floats(solver.offsets)[i] > 0:
            factor = math.sqrt(_WIDEST / matrix[i * width + i])
            for j in range(solver.n_states):
                matrix[i * width + j] *= factor
                matrix[j * width + i] *= factor


@helper
def filter_moments(solver: Any, address: int, n_steps: int) -> None:
    matrix = floats(solver.matrix)
    clear(matrix, solver.n_states * solver.width)
    for step in range(n_steps):
        call(solver.predict if step else solver.begin, address, step, 1)
        sandwich(solver, step, False)
        _add_noise(solver, step)
        _limit_spread(solver)
        is_seen = cell(solver, solver.is_seen, step)[0]
        cell(solver, solver.loglik, step)[0] = _observe(solver, address, step) if is_seen else 0.0
        for i in range(solver.n_states):
            cell(solver, solver.variance + i, step)[0] = matrix[i * solver.width + i]
        at = integers(solver.pairs_at)
        for pair in range(solver.n_pairs):
            cell(solver, solver.pairs + pair, step)[0] = matrix[
                at[2 * pair] * solver.width + at[2 * pair + 1]
            ]
