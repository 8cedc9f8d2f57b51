"""Run expressions as machine code, a point a lane."""

import numpy as np

from pmc_smc.machine.simd.emit import padded
from pmc_smc.machine.simd.routine import FRAME_LENGTH, Loop, Routine, compile_routines, run_routine
from pmc_smc.symbolic.expr import Source, leaf


def in_lanes(outputs, *columns):
    """A row for each output, where `columns` hold the values of the `STATE` leaves."""
    count = len(columns[0])
    width = padded(count)
    inputs, results = np.ones((len(columns), width)), np.empty((len(outputs), width))
    inputs[:, :count] = columns
    frame = np.zeros((FRAME_LENGTH // 2, 2), dtype=np.int64)
    frame[Source.STATE], frame[Source.OTHER] = (inputs.ctypes.data, width), (results.ctypes.data, width)
    routine = Routine(Loop.PARTICLES, {leaf(Source.OTHER, i): output for i, output in enumerate(outputs)})
    run_routine(compile_routines({"move": routine})["move"], frame.ctypes.data, 0, width)
    return results[:, :count]
