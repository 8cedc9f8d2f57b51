"""Run routines in turn, with a product of a constant matrix and a vector after each.

A design matrix has too many entries to write out as expressions. So a function is cut at each such product:
a routine leaves the vector in a workspace, and later routines find the product there. The whole is called
like one routine, with the workspace as its frame's `STATE` and the table of `STAGE` records as its `LOCAL`.
"""

import numpy as np

from pmc_smc.machine.jit import helper
from pmc_smc.machine.memory import fields
from pmc_smc.machine.simd.intrinsics import call, floats, integers, offset, record_at
from pmc_smc.symbolic.expr import Source

# `matrix` is stored by columns. The product follows the vector, which starts at `first` in the workspace.
STAGE = np.dtype(fields("routine first n_rows n_columns") + fields("matrix", points_to=float))
_stage_at, _STAGE_BYTES = record_at(STAGE), STAGE.itemsize
_WORKSPACE, _STAGES = 2 * Source.STATE, 2 * Source.LOCAL


@helper
def _multiply(matrix: int, vector: int, n_rows: int, n_columns: int) -> None:
    """Four columns at a time, which saves three passes over the result."""
    x, result, in_fours = floats(vector), offset(floats(vector), n_columns), n_columns // 4 * 4
    for i in range(n_rows):
        result[i] = 0.0
    for j in range(0, in_fours, 4):
        m, a, b, c, d = offset(floats(matrix), j * n_rows), x[j], x[j + 1], x[j + 2], x[j + 3]
        for i in range(n_rows):
            result[i] += a * m[i] + b * m[n_rows + i] + c * m[2 * n_rows + i] + d * m[3 * n_rows + i]
    for j in range(in_fours, n_columns):
        m, a = offset(floats(matrix), j * n_rows), x[j]
        for i in range(n_rows):
            result[i] += a * m[i]


def run_stages(address: int, _: int, __: int) -> None:
    frame = integers(address)
    for index in range(frame[_STAGES + 1]):
        stage = _stage_at(frame[_STAGES] + index * _STAGE_BYTES)
        call(stage.routine, address, 0, 1)
        _multiply(stage.matrix, frame[_WORKSPACE] + 8 * stage.first, stage.n_rows, stage.n_columns)
