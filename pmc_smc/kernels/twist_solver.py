"""Find the most likely state path, around which the twisted filter's tables are built.

This is Newton's method with a line search, in the form that control theory calls iLQR. The algebra
is in the model's own routines. The result depends on the parameters and data alone, never on an
earlier run, and any result gives an unbiased filter: stopping early costs only variance.
"""

import math
from typing import Any

from pmc_smc.kernels.jit import helper
from pmc_smc.kernels.job import job_at
from pmc_smc.kernels.simd.expr import Source
from pmc_smc.kernels.simd.intrinsics import call, floats, integers, offset

MERIT_COLUMN, GAIN_COLUMN, STRAIN_COLUMN = 0, 1, 2
_TWIST, _STEP_LENGTH = 2 * Source.TWIST, 2 * Source.OTHER
_MAX_PASSES = 60
_PASSES_TO_CATCH_UP = 4
# A guess takes the noise to be this much larger. One that trusts chaotic dynamics loses the data.
_LOOSENESSES = (3.0, 12.0, 50.0)
_SHORTEST_STEP = 1e-9
_ENOUGH = 0.5  # The log density that a further Newton step would gain.


@helper
def _column_sum(frame: Any, column: int, count: int) -> float:
    values = offset(floats(frame[_TWIST]), column * frame[_TWIST + 1])
    even = odd = 0.0
    for i in range(1, count, 2):
        even += values[i - 1]
        odd += values[i]
    return even + odd + (values[count - 1] if count % 2 else 0.0)


@helper
def _climb(address: int, looseness: float, rival: float) -> float:
    """Go from a guess to the nearest peak, and give its height. Gives up if that will be below `rival`."""
    job, frame = job_at(address), integers(address)
    count, step_length = job.n_steps, floats(frame[_STEP_LENGTH])
    step_length[0] = looseness
    call(job.guess, address, 0, count)
    best, length = 0.0, 1.0
    for attempt in range(_MAX_PASSES if job.expand else 0):  # The linearised filter keeps its guess.
        call(job.expand, address, 0, count)
        merit = _column_sum(frame, MERIT_COLUMN, count)
        if attempt == 0 or merit > best:
            best, length = merit, min(1.0, 4 * length)
            call(job.backward, address, 0, count)
            gain = _column_sum(frame, GAIN_COLUMN, count)
            if not gain > _ENOUGH or best + 1.5 * gain < rival:
                break
        else:
            length *= 0.3
            if length < _SHORTEST_STEP:
                break
        if attempt >= _PASSES_TO_CATCH_UP and best < rival:
            break
        step_length[0] = length
        call(job.forward, address, 0, count)
    return best


def solve_twist(address: int, _: int, __: int) -> None:
    """A path with a large shock or residual may be on a lesser peak, so then looser guesses are tried."""
    job, frame = job_at(address), integers(address)
    best, chosen, tried = _climb(address, _LOOSENESSES[0], -math.inf), 0, 0
    is_strained = _column_sum(frame, STRAIN_COLUMN, job.n_steps) > 0
    while is_strained and tried + 1 < len(_LOOSENESSES):
        tried += 1
        merit = _climb(address, _LOOSENESSES[tried], best)
        if merit > best + _ENOUGH:
            best, chosen, is_strained = merit, tried, _column_sum(frame, STRAIN_COLUMN, job.n_steps) > 0
    if chosen != tried:
        best = _climb(address, _LOOSENESSES[chosen], -math.inf)
    call(job.finish, address, 0, job.n_steps)
