"""The forward recursion of one count, as a move for the filter loop. It has no noise.

The count moves to offset(x) + sum_j c_j k_j, where each k_j is an independent draw whose masses follow

    P(k) / P(k - 1) = scale / k - odds,

as Poisson and Binomial masses do. So a step is a few convolutions, and needs no matrix. Lane i holds the
probability of the value i, and only the span that has mass is worked on. A run in which mass reaches the last
lane, or goes below zero, gives zero: the likelihood is then exact or plainly lost, and tuning adds lanes.
"""

import math
from typing import Any

from pmc_smc.machine.jit import helper
from pmc_smc.machine.particles.job import job_at
from pmc_smc.machine.simd.intrinsics import call, floats, integers, offset
from pmc_smc.machine.simd.routine import NEXT_STEP
from pmc_smc.symbolic.expr import Source

_STATE, _WEIGHT, _EMISSION = (2 * source for source in (Source.STATE, Source.WEIGHT, Source.OTHER))

# The rows of the particles. Each of four buffers spans the values from -width to 2 width.
VALUE_ROW, _TABLE_ROW, _BUFFER_ROW, OFFSET_ROW, FIRST_DRAW_ROW = 0, 1, 2, 14, 15
DRAW_ROWS = ("coefficient", "zero_mass", "scale", "odds", "largest", "is_shared")
_N_ROWS = len(DRAW_ROWS)

_NEGLIGIBLE = 1e-20  # A mass that matters only after an observation that is nine sds out.
_OVERFLOW = 1e-7  # The share of the last lane at which the table is too short.


@helper
def _add_draw(source: Any, low: int, high: int, target: Any, draw: Any, width: int) -> tuple[int, int]:
    """Add to `target` the masses of `source` moved by a draw, and give their span. It is empty on failure."""
    step, mass, scale, odds = int(draw[0]), draw[width], draw[2 * width], draw[3 * width]
    if not mass > 0:
        return 0, -1
    heaviest, first, last, k = 0.0, 2 * width, -width, 0
    for i in range(low, high + 1):
        heaviest = max(heaviest, source[i])
    while True:
        shift, ratio = k * step, scale / (k + 1) - odds
        if mass * heaviest > _NEGLIGIBLE:
            if low + shift < -width or high + shift >= 2 * width:
                return 0, -1
            first, last, moved = min(first, low + shift), max(last, high + shift), offset(target, shift)
            for i in range(low, high + 1):
                moved[i] += mass * source[i]
        elif ratio < 1:
            break
        if k >= draw[4 * width] or step == 0:
            break
        mass, k = mass * ratio, k + 1
    return (first, last) if first <= last else (low, low)


@helper
def _clear(values: Any, low: int, high: int) -> None:
    for i in range(low, high + 1):
        values[i] = 0.0


@helper
def _predict(job: Any, rows: Any, top: int) -> tuple[Any, int, int]:
    """A buffer with the masses after the move, and their span, which is empty if they do not fit."""
    width, table = job.width, offset(rows, _TABLE_ROW * job.width)
    buffers, draws = offset(rows, (_BUFFER_ROW + 1) * width), offset(rows, FIRST_DRAW_ROW * width)
    moved, spare = buffers, offset(buffers, 3 * width)
    own, own_spare = offset(buffers, 6 * width), offset(buffers, 9 * width)
    n_draws, n_own, first, last = (job.n_states - FIRST_DRAW_ROW) // _N_ROWS, 0, 2 * width, -width
    while n_own < n_draws and not draws[(n_own * _N_ROWS + 5) * width]:
        n_own += 1
    for i in range(top + 1):
        start = rows[OFFSET_ROW * width + i]
        if table[i] > _NEGLIGIBLE and start == start:  # An invalid move has no weight.
            if not -width <= start < 2 * width:
                return moved, 0, -1
            low = high = int(start)
            own[low] = table[i]
            for j in range(n_own):
                draw = offset(draws, j * _N_ROWS * width + i)
                new_low, new_high = _add_draw(own, low, high, own_spare, draw, width)
                if new_low > new_high:
                    return moved, 0, -1
                _clear(own, low, high)
                own, own_spare, low, high = own_spare, own, new_low, new_high
            for value in range(low, high + 1):
                moved[value] += own[value]
                own[value] = 0.0
            first, last = min(first, low), max(last, high)
    for j in range(n_own, n_draws):  # These are the same from every value, so one convolution serves all.
        if first <= last:
            low, high = _add_draw(moved, first, last, spare, offset(draws, j * _N_ROWS * width), width)
            _clear(moved, first, last)
            moved, spare, first, last = spare, moved, low, high
    return moved, first, last


@helper
def _step(job: Any, address: int, step: int) -> float:
    """Update the table, and give the log density of the step's observation."""
    frame, n = integers(address), job.n_particles
    rows, emission = floats(frame[_STATE]), floats(frame[_EMISSION])
    table, top = offset(rows, _TABLE_ROW * job.width), n - 1
    while top and not table[top] > _NEGLIGIBLE:
        top -= 1
    call(job.draws, address, step, top + 1)
    moved, low, high = _predict(job, rows, top)
    if low > high:
        return -math.inf
    _clear(table, 0, n - 1)
    for value in range(low, high + 1):
        if value < 0 and moved[value] > _NEGLIGIBLE:
            return -math.inf
        table[min(max(value, 0), n - 1)] += moved[value]
        moved[value] = 0.0
    top, peak, total = min(max(high, 0), n - 1), -math.inf, 0.0
    call(job.emission, address, step, top + 1)
    for i in range(top + 1):
        if table[i] > 0 and peak < emission[i] < math.inf:
            peak = emission[i]
    for i in range(top + 1):
        table[i] = table[i] * math.exp(emission[i] - peak) if -math.inf < emission[i] <= peak else 0.0
        total += table[i]
    if not total > 0 or table[n - 1] > _OVERFLOW * total:
        return -math.inf
    for i in range(top + 1):
        table[i] *= 1 / total
    return peak + math.log(total)


def move_table(address: int, first: int, count: int) -> None:
    """Take the steps that the loop asks of a routine. Step 0 starts from the value 0."""
    job, frame = job_at(address), integers(address)
    rows, log_weights, gained = floats(frame[_STATE]), floats(frame[_WEIGHT]), 0.0
    if first == 0:
        _clear(rows, 0, OFFSET_ROW * job.width - 1)
        for i in range(job.width):
            rows[i] = i
        rows[_TABLE_ROW * job.width] = 1.0
    for step in range(first, first + 1 + count // NEXT_STEP):
        if log_weights[0] + gained > -math.inf:
            gained += _step(job, address, step)
    for i in range(job.n_particles):
        log_weights[i] += gained
