"""The twist from the forward pass: a backward information filter, and the smoothed path under it.

The forward pass leaves a linear model of d, the state's distance from its filtered centre,

    d_t = F d_{t-1} + L e - jump_t,

and a Gaussian site for each sensor. So the density of the rows from t on is psi = exp(-d' A d / 2 + b' d).
Integrating out a shock with loading l takes (A l)(A l)' / (1 + l' A l) from A. When all are out, the shocks
have the mean L' (b - A F d_{t-1}) and the covariance I - L' A L under psi. No matrix is inverted.
"""

import math
from typing import Any

from pmc_smc.machine.jit import helper, inlined
from pmc_smc.machine.moments.algebra import (
    add_multiple,
    add_outer,
    along,
    cell,
    clear,
    sandwich,
    times_row,
    vector,
)
from pmc_smc.machine.moments.conserving import hold_total, ignore_total
from pmc_smc.machine.simd.intrinsics import floats, integers, offset


@inlined
def _add_sites(solver: Any, slope: Any, step: int) -> None:
    """Take psi of the later rows about the filtered centre to psi of all about the predicted one."""
    matrix, width, stride, at = floats(solver.matrix), solver.width, solver.stride, integers(solver.aims_at)
    for i in range(solver.n_states):
        add_multiple(slope, cell(solver, solver.jump + i, step)[0], offset(matrix, i * width), width)
    aims, first = cell(solver, solver.aims, step), 0
    for one in range(solver.n_aims):
        sensor, i = at[2 * one], at[2 * one + 1]
        first = first if at[2 * first] == sensor else one
        site, aim = cell(solver, solver.site + 2 * sensor, step), aims[one * stride]
        slope[i] += site[stride] * aim
        for other in range(first, one + 1):
            j, both = at[2 * other + 1], site[0] * aim * aims[other * stride]
            matrix[i * width + j] += both
            matrix[j * width + i] += both * (i != j)


@inlined
def _integrate_shocks(solver: Any, slope: Any, step: int) -> None:
    matrix, at, values = (
        floats(solver.matrix),
        integers(solver.loading_at),
        cell(solver, solver.loading, step),
    )
    pulled, stop = vector(solver, 1), 0
    for shock in range(solver.n_shocks):
        first = stop
        stop = times_row(solver, pulled, matrix, values, at, shock, first, solver.n_loading)
        share = -1 / (1 + max(along(solver, pulled, values, at, first, stop), 0.0))
        add_multiple(slope, share * along(solver, slope, values, at, first, stop), pulled, solver.width)
        add_outer(solver, share, pulled)


@inlined
def _store_covariance(solver: Any, step: int) -> None:
    at, values = integers(solver.loading_at), cell(solver, solver.loading, step)
    pulled, stop, size = vector(solver, 1), 0, solver.n_narrowed
    for shock in range(size):
        stop = times_row(solver, pulled, floats(solver.matrix), values, at, shock, stop, solver.n_loading)
        row = cell(solver, solver.covariance + shock * size, step)
        for other in range(shock + 1):
            row[other * solver.stride] = 1.0 if other == shock else 0.0
        for entry in range(stop):
            row[at[2 * entry] * solver.stride] -= values[entry * solver.stride] * pulled[at[2 * entry + 1]]


@inlined
def _store_tilts(solver: Any, slope: Any, step: int) -> None:
    at, values = integers(solver.loading_at), cell(solver, solver.loading, step)
    pulled, stop, n = vector(solver, 1), 0, solver.n_states
    for shock in range(solver.n_shocks):
        first = stop
        stop = times_row(solver, pulled, floats(solver.turned), values, at, shock, first, solver.n_loading)
        cell(solver, solver.shift + shock, step)[0] = along(solver, slope, values, at, first, stop)
        for i in range(n):
            cell(solver, solver.feedback + shock * n + i, step)[0] = -pulled[i]


@inlined
def _carry(solver: Any, out: Any, values: Any, step: int, side: int) -> None:
    """out = F values, or F' values on `side` 1."""
    at, dynamics = integers(solver.dynamics_at), cell(solver, solver.dynamics, step)
    clear(out, solver.width)
    for entry in range(solver.n_dynamics):
        out[at[2 * entry + side]] += dynamics[entry * solver.stride] * values[at[2 * entry + 1 - side]]


@helper
def fit_twist(solver: Any, n_steps: int) -> None:
    matrix, n, width, slope, carried = (
        floats(solver.matrix),
        solver.n_states,
        solver.width,
        vector(solver, 0),
        vector(solver, 2),
    )
    clear(matrix, n * width)
    clear(slope, width)
    for step in range(n_steps - 1, -1, -1):
        if cell(solver, solver.is_seen, step)[0]:
            ignore_total(solver, slope, step)
            _add_sites(solver, slope, step)
        _integrate_shocks(solver, slope, step)
        _store_covariance(solver, step)
        sandwich(solver, step, True)
        _store_tilts(solver, slope, step)
        _carry(solver, carried, slope, step, 1)
        column = solver.curvature
        for i in range(n):
            cell(solver, solver.slope + i, step)[0] = slope[i] = carried[i]
            for j in range(i + 1):  # Unstable dynamics would amplify what rounding makes asymmetric.
                cell(solver, column + j, step)[0] = matrix[j * width + i] = matrix[i * width + j]
            column += i + 1


@helper
def centre_twist(solver: Any, n_steps: int) -> None:
    """Follow the smoothed path, and restate the twist about it."""
    n, stride, at = solver.n_states, solver.stride, integers(solver.loading_at)
    gap, moved = vector(solver, 0), vector(solver, 1)
    clear(gap, solver.width)
    for step in range(n_steps):
        slopes, curvature = cell(solver, solver.slope, step), cell(solver, solver.curvature, step)
        for i in range(n):
            pull = 0.0
            for j in range(i):
                pull += curvature[j * stride] * gap[j]
                slopes[j * stride] -= curvature[j * stride] * gap[i]
            slopes[i * stride] -= pull + curvature[i * stride] * gap[i]
            curvature = offset(curvature, (i + 1) * stride)
        shifts, loading = cell(solver, solver.shift, step), cell(solver, solver.loading, step)
        for shock in range(solver.n_shocks):
            feedback, pull = cell(solver, solver.feedback + shock * n, step), 0.0
            for i in range(n):
                pull += feedback[i * stride] * gap[i]
            shifts[shock * stride] += pull
        _carry(solver, moved, gap, step, 0)
        for entry in range(solver.n_loading):
            moved[at[2 * entry + 1]] += loading[entry * stride] * shifts[at[2 * entry] * stride]
        is_seen = cell(solver, solver.is_seen, step)[0]
        for i in range(n):
            gap[i] = moved[i] - (cell(solver, solver.jump + i, step)[0] if is_seen else 0.0)
        if is_seen:
            hold_total(solver, gap, step)
        for i in range(n):
            cell(solver, solver.reference + i, step)[0] = gap[i]


@helper
def drop_if_lost(solver: Any, n_steps: int) -> None:
    """Leave no twist at all if the passes overflowed, as they may far from the posterior."""
    total = 0.0
    for i in range(solver.n_states):  # Each recursion carries a NaN to its last step.
        total += cell(solver, solver.reference + i, n_steps - 1)[0] + cell(solver, solver.slope + i, 0)[0]
    if not abs(total) < math.inf:
        for column in range(solver.reference, solver.is_seen):
            for step in range(n_steps):
                cell(solver, column, step)[0] = 0.0
