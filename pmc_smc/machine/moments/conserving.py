"""Keep the total of a closed population, which an update on the log scale would let drift.

Shares p of the total make its deviation p' d. Where the states' variances cancel in it, the largest states
take up what an update adds to the total, and d becomes (I - c p') d, with p' c = 1. The twist then ignores
the total too. The later data depend on it steeply, and every particle's log states would seem to change it.
"""

from typing import Any

from pmc_smc.machine.jit import helper, inlined
from pmc_smc.machine.moments.algebra import add_multiple, cell, clear, vector
from pmc_smc.machine.simd.intrinsics import floats, offset

# The total's variance over the sum of the states', about which it ceases to count as fixed. The change is
# gradual, so that the likelihood stays smooth.
_CANCELLED = 0.01
_SHARES, _RELIEF, _PULLED = 2, 3, 4  # Vectors of the workspace.


@inlined
def _dot(solver: Any, left: Any, right: Any) -> float:
    total = 0.0
    for i in range(solver.n_states):
        total += left[i] * right[i]
    return total


@inlined
def _pulled(solver: Any, values: Any) -> Any:
    """matrix values."""
    out, width = vector(solver, _PULLED), solver.width
    clear(out, width)
    for i in range(solver.n_states):
        add_multiple(out, values[i], offset(floats(solver.matrix), i * width), width)
    return out


@helper
def _project(solver: Any, left: Any, right: Any) -> None:
    """matrix = M matrix M', for M = I - left right'."""
    pulled, width = _pulled(solver, right), solver.width
    add_multiple(pulled, -0.5 * _dot(solver, pulled, right), left, width)
    for i in range(solver.n_states):
        row = offset(floats(solver.matrix), i * width)
        add_multiple(row, -left[i], pulled, width)
        add_multiple(row, -pulled[i], left, width)


@inlined
def _find_shares(solver: Any, step: int) -> float:
    """Gives the total."""
    shares, total = vector(solver, _SHARES), 1e-300
    for i in range(solver.n_states):
        shares[i] = floats(solver.members)[i] * cell(solver, solver.mean + i, step)[0]
        total += shares[i]
    for i in range(solver.n_states):
        shares[i] /= total
    return total


@helper
def measure_total(solver: Any, step: int) -> tuple[float, float]:
    """The total before an update, and how far it is fixed, from 0 to 1."""
    total, shares, apart = _find_shares(solver, step), vector(solver, _SHARES), 0.0
    for i in range(solver.n_states):
        apart += _CANCELLED * shares[i] ** 2 * floats(solver.matrix)[i * solver.width + i]
    together = _dot(solver, shares, _pulled(solver, shares))
    return total, 1 / (1 + (together / apart) ** 4) if apart > 0 else 0.0


@helper
def restore_total(solver: Any, step: int, total: float, fixity: float) -> None:
    shares, relief, cubes = vector(solver, _SHARES), vector(solver, _RELIEF), 1e-300
    change = total / _find_shares(solver, step)
    for i in range(solver.n_states):
        cubes += shares[i] ** 3
    for i in range(solver.n_states):
        cell(solver, solver.relief + i, step)[0] = relief[i] = fixity * shares[i] ** 2 / cubes
        cell(solver, solver.mean + i, step)[0] *= max(1 + relief[i] * (change - 1), 0.5)
    _find_shares(solver, step)
    _project(solver, relief, shares)


@inlined
def _recall(solver: Any, step: int) -> tuple[Any, Any]:
    _find_shares(solver, step)
    for i in range(solver.n_states):
        vector(solver, _RELIEF)[i] = cell(solver, solver.relief + i, step)[0]
    return vector(solver, _SHARES), vector(solver, _RELIEF)


@helper
def ignore_total(solver: Any, slope: Any, step: int) -> None:
    """Make psi a function of the projected deviation."""
    shares, relief = _recall(solver, step)
    add_multiple(slope, -_dot(solver, relief, slope), shares, solver.width)
    _project(solver, shares, relief)


@helper
def hold_total(solver: Any, deviation: Any, step: int) -> None:
    shares, relief = _recall(solver, step)
    add_multiple(deviation, -_dot(solver, shares, deviation), relief, solver.width)
