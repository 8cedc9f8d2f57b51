"""Run routines in turn, with a product of a constant matrix and a vector after each.

A design matrix has too many entries to write out as expressions. So a function is cut at each such product:
a routine leaves the vector in a workspace, and later routines find the product there. The whole is called
like one routine, with the workspace as its frame's `STATE` and the table of `STAGE` records as its `LOCAL`.
"""

from typing import Any

import numpy as np

from pmc_smc.machine.jit import helper
from pmc_smc.machine.memory import fields
from pmc_smc.machine.simd.intrinsics import call, floats, integers, offset, record_at
from pmc_smc.symbolic.expr import Source

ENTRY_COST = 0.12  # Nanoseconds.
# `matrix` is stored by columns. The product follows the vector, which starts at `first` in the workspace.
STAGE = np.dtype(fields("routine first n_rows n_columns") + fields("matrix", points_to=float))
_stage_at, _STAGE_BYTES = record_at(STAGE), STAGE.itemsize
_WORKSPACE, _STAGES = 2 * Source.STATE, 2 * Source.LOCAL


@helper
def multiply(matrix: int, x: Any, result: Any, n_rows: int, n_columns: int) -> None:
    """The matrix is stored by columns. Four at a time save three passes over the result."""
    in_fours = n_columns // 4 * 4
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
        vector = offset(floats(frame[_WORKSPACE]), stage.first)
        multiply(stage.matrix, vector, offset(vector, stage.n_columns), stage.n_rows, stage.n_columns)
