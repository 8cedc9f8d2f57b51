"""Dense symmetric matrices, with rows padded to whole lanes, against sparse ones in the table."""

from typing import Any

from pmc_smc.machine.jit import inlined
from pmc_smc.machine.simd.emit import WIDTH
from pmc_smc.machine.simd.intrinsics import blockwise, floats, integers, offset
from pmc_smc.symbolic.expr import ZERO

_add_multiple = blockwise(lambda y, a, x: (y + a * x,))
_zeros = blockwise(lambda _: (ZERO,))


@inlined
def cell(solver: Any, column: int, step: int) -> Any:
    """Points to a column at a step. The next column lies `solver.stride` further on."""
    return offset(floats(solver.table), column * solver.stride + step)


@inlined
def vector(solver: Any, index: int) -> Any:
    return offset(floats(solver.vectors), index * solver.width)


@inlined
def clear(values: Any, count: int) -> None:
    for i in range(0, count, WIDTH):
        _zeros(offset(values, i), 0.0)


@inlined
def add_multiple(row: Any, factor: float, other: Any, width: int) -> None:
    for i in range(0, width, WIDTH):
        _add_multiple(offset(row, i), offset(row, i), factor, offset(other, i))


@inlined
def add_outer(solver: Any, factor: float, values: Any) -> None:
    """matrix += factor values values'."""
    for i in range(solver.n_states):
        add_multiple(
            offset(floats(solver.matrix), i * solver.width), factor * values[i], values, solver.width
        )


@inlined
def _premultiply(solver: Any, out: Any, right: Any, step: int, side: int) -> None:
    width, stride, at = solver.width, solver.stride, integers(solver.dynamics_at)
    values = cell(solver, solver.dynamics, step)
    clear(out, solver.n_states * width)
    for entry in range(solver.n_dynamics):
        row, other = at[2 * entry + side], at[2 * entry + 1 - side]
        add_multiple(offset(out, row * width), values[entry * stride], offset(right, other * width), width)


@inlined
def sandwich(solver: Any, step: int, is_transposed: bool) -> None:
    """matrix = F matrix F', for F the step's dynamics or their transpose. `turned` is left as matrix F'."""
    matrix, half, turned = floats(solver.matrix), floats(solver.half), floats(solver.turned)
    n, width = solver.n_states, solver.width
    _premultiply(solver, half, matrix, step, int(is_transposed))
    for i in range(n):
        for j in range(n):
            turned[i * width + j] = half[j * width + i]
    _premultiply(solver, matrix, turned, step, int(is_transposed))


@inlined
def times_row(
    solver: Any, out: Any, matrix: Any, values: Any, at: Any, row: int, first: int, stop: int
) -> int:
    """out = l' matrix, for l the sparse `row` whose entries start at `first`. Gives where they end."""
    clear(out, solver.width)
    entry = first
    while entry < stop and at[2 * entry] == row:
        other = offset(matrix, at[2 * entry + 1] * solver.width)
        add_multiple(out, values[entry * solver.stride], other, solver.width)
        entry += 1
    return entry


@inlined
def along(solver: Any, dense: Any, values: Any, at: Any, first: int, stop: int) -> float:
    """l' dense, for l the sparse row that has these entries."""
    total = 0.0
    for entry in range(first, stop):
        total += values[entry * solver.stride] * dense[at[2 * entry + 1]]
    return total
