"""Find the most likely state path, around which the twisted filter's tables are built.

This is Newton's method with a line search, in the form that control theory calls iLQR. The algebra
is in the model's own routines. The result depends on the parameters and data alone, never on an
earlier run, and any result gives an unbiased filter: stopping early costs only variance.
"""

from typing import Any

from pmc_smc.machine.jit import helper
from pmc_smc.machine.particles.job import job_at
from pmc_smc.machine.simd.intrinsics import call, floats, integers, offset
from pmc_smc.symbolic.expr import Source

MERIT_COLUMN, GAIN_COLUMN = 0, 1
UNEVEN_COLUMN = 2  # Not zero at a step that leaves the weights uneven, so that resampling should follow it.
_TWIST, _STEP_LENGTH = 2 * Source.TWIST, 2 * Source.OTHER
_MAX_PASSES = 60
_SHORTEST_STEP = 1e-9
_ENOUGH, _ENOUGH_A_STEP = 0.5, 5e-4  # The log density that a further Newton step would gain.
_MAX_WIDENINGS = 6
_WIDE_ENOUGH = 0.2  # The share of their precision that the states would still lose, summed over the steps.


@helper
def column_sum(frame: Any, column: int, count: int) -> float:
    values = offset(floats(frame[_TWIST]), column * frame[_TWIST + 1])
    even = odd = 0.0
    for i in range(1, count, 2):
        even += values[i - 1]
        odd += values[i]
    return even + odd + (values[count - 1] if count % 2 else 0.0)


@helper
def take_step(job: Any, address: int, length: float) -> None:
    floats(integers(address)[_STEP_LENGTH])[0] = length
    call(job.forward, address, 0, job.n_steps)


@helper
def find_path(job: Any, address: int, enough: float) -> tuple[int, bool]:
    """Improve the guess. Gives the passes made, and whether a further step would gain less than `enough`."""
    frame, count = integers(address), job.n_steps
    best, length = 0.0, 1.0
    for attempt in range(_MAX_PASSES):
        call(job.expand, address, 0, count)
        merit = column_sum(frame, MERIT_COLUMN, count)
        if attempt == 0 or merit > best:
            best, length = merit, min(1.0, 4 * length)
            call(job.backward, address, 0, count)
            if not column_sum(frame, GAIN_COLUMN, count) > enough:
                return attempt + 1, True
        else:
            length *= 0.3
            if length < _SHORTEST_STEP:
                return attempt + 1, False
        take_step(job, address, length)
    return _MAX_PASSES, False


def solve_twist(address: int, _: int, __: int) -> None:
    job, frame = job_at(address), integers(address)
    count = job.n_steps
    call(job.guess, address, 0, count)
    if job.expand:  # The linearised filter keeps its guess.
        find_path(job, address, _ENOUGH + _ENOUGH_A_STEP * count)
    for _pass in range(_MAX_WIDENINGS if job.widen else 0):
        call(job.spread, address, 0, count)
        call(job.widen, address, 0, count)
        if not column_sum(frame, GAIN_COLUMN, count) > _WIDE_ENOUGH:
            break
        call(job.backward, address, 0, count)
    call(job.finish, address, 0, count)
