"""Arithmetic on the rows of small matrices.

LLVM vectorises a loop only past about sixteen entries, and tests for aliasing first. A state has
fewer, so the loop that dominates the Kalman filter is written four entries at a time.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pmc_smc.exact.arrays.strided import Array
from pmc_smc.machine.jit import inlined

_LANES = 4


@intrinsic
def _add_lanes(typing_context: Any, out: Any, weight: Any, vector: Any, start: Any) -> Any:
    if out.layout != "C" or vector.layout != "C":
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lanes = ir.VectorType(ir.DoubleType(), _LANES)

        def address(position: int) -> Any:
            array = context.make_array(signature.args[position])(context, builder, arguments[position])
            return builder.bitcast(builder.gep(array.data, [arguments[3]]), lanes.as_pointer())

        weights = ir.Constant(lanes, None)
        for lane in range(_LANES):
            weights = builder.insert_element(weights, arguments[1], ir.IntType(32)(lane))
        target, source = address(0), address(2)
        product = builder.fmul(weights, builder.load(source, align=8, typ=lanes), flags=["contract"])
        total = builder.fadd(builder.load(target, align=8, typ=lanes), product, flags=["contract"])
        builder.store(total, target, align=8)

    return types.void(out, types.float64, vector, types.intp), generate


@inlined
def add_scaled(out: Array, weight: float, vector: Array, size: int) -> None:
    """out[:size] += weight * vector[:size], for contiguous arrays."""
    whole = size & -_LANES
    for block in range(size // _LANES):
        _add_lanes(out, weight, vector, block * _LANES)
    for j in range(size & (_LANES - 1)):
        out[types.uintp(whole + j)] += weight * vector[types.uintp(whole + j)]


@inlined
def dot(left: Array, right: Array, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += left[i] * right[i]
    return total


@inlined
def clear(matrix: Array) -> None:
    """Zero a contiguous matrix in one sweep, not a row at a time."""
    entries = matrix.flat
    for i in range(matrix.size):
        entries[i] = 0.0


@inlined
def copy(source: Any, target: Any, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@inlined
def add_exponential(top: float, scaled: float, term: float) -> tuple[float, float]:
    """Add exp(`term`) to a running sum that is held as `scaled` exp(`top`), so that it cannot overflow."""
    if term > top:
        return term, scaled * math.exp(top - term) + 1
    return top, scaled + math.exp(term - top) if term > -math.inf else scaled
