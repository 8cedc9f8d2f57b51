"""The one particle filter loop. Filters differ only in the routines that it calls.

`move` propagates the particles and adds to their log weights, which always target the filtering
distribution. `look`, if there is one, gives a log look-ahead h that steers resampling only:

    resample in proportion to w exp(h);  the estimate gains mean(w exp(h));  a child carries exp(-h).

When resampling is skipped the weights are carried on, so the estimate of the likelihood is unbiased
for any h and any rule for when to resample. Step 0 draws x_0.
"""

import math
from typing import Any

from pmc_smc.machine.jit import helper, inlined
from pmc_smc.machine.particles.crew import has_help, share_moves
from pmc_smc.machine.particles.job import N_STREAMS, STREAM_SCALE, Noise, job_at
from pmc_smc.machine.particles.noise import GOLDEN, NOISE_BATCH, derive, fill_noise, hashed
from pmc_smc.machine.particles.pinning import after_move, before_move, keep_lineage
from pmc_smc.machine.particles.resampling import lane_sum, resample, sort_roughly
from pmc_smc.machine.particles.twist_solver import UNEVEN_COLUMN
from pmc_smc.machine.program import Steering
from pmc_smc.machine.simd.emit import WIDTH
from pmc_smc.machine.simd.intrinsics import address_of, blockwise, call, floats, integers, offset
from pmc_smc.machine.simd.maths import exp_of_negative
from pmc_smc.machine.simd.routine import NEXT_STEP
from pmc_smc.symbolic.expr import Expr, Source, apply, where

_STATE, _NORMAL, _UNIFORM, _WEIGHT, _LOOK = (
    2 * source for source in (Source.STATE, Source.NORMAL, Source.UNIFORM, Source.WEIGHT, Source.OTHER)
)

MOST_STRATA = 64
_TWIST = 2 * Source.TWIST

_larger = blockwise(lambda top, x: (where(x > top, x, top),))
_softplus = blockwise(lambda x, centre: (-apply("log_expit", centre - x),))
_sum = blockwise(lambda a, b: (a + b,))


@blockwise
def _exponentiate(total: Expr, squares: Expr, log_weight: Expr, top: Expr) -> tuple[Expr, Expr, Expr]:
    weight = exp_of_negative(log_weight - top)
    return weight, total + weight, squares + weight * weight


@inlined
def _maximum(values: Any, width: int, lanes: Any) -> float:
    for lane in range(WIDTH):
        lanes[lane] = -math.inf
    for i in range(0, width, WIDTH):
        _larger(lanes, lanes, offset(values, i))
    low = max(max(lanes[0], lanes[1]), max(lanes[2], lanes[3]))
    return max(low, max(max(lanes[4], lanes[5]), max(lanes[6], lanes[7])))


@helper
def weigh(job: Any, log_weights: Any) -> tuple[float, float, float]:
    """Fill `job.weights`, scaled so that the largest is 1. Gives the log of the scale, their sum and ESS."""
    weights, totals = floats(job.weights), floats(job.scratch)
    squares = offset(totals, WIDTH)
    top = _maximum(log_weights, job.width, totals)
    for lane in range(2 * WIDTH):
        totals[lane] = 0.0
    for i in range(0, job.width, WIDTH):
        _exponentiate(offset(weights, i), totals, squares, totals, squares, offset(log_weights, i), top)
    total = lane_sum(totals)
    return top, total, total * total / lane_sum(squares) if total > 0 else 0.0


@helper
def _raise_strata(job: Any, log_weights: Any, look: Any) -> None:
    """Turn each particle's stratum into the log factor that lifts the stratum's weight to its floor.

    The floor is the weight of the heaviest later stratum, divided by the number of strata less one.
    """
    tops, scaled = offset(floats(job.scratch), 2 * WIDTH), floats(job.weights)
    sums, n = offset(tops, MOST_STRATA), job.n_particles
    for stratum in range(MOST_STRATA):
        tops[stratum], sums[stratum] = -math.inf, 0.0
    for i in range(n):
        look[i] = max(look[i], 0.0)
        tops[int(look[i])] = max(tops[int(look[i])], log_weights[i])
    n_strata = 0
    for stratum in range(MOST_STRATA):
        n_strata += tops[stratum] > -math.inf
    if n_strata > 1:
        for i in range(job.width):
            is_alive = i < n and log_weights[i] > -math.inf
            scaled[i] = log_weights[i] - tops[int(look[i])] if is_alive else -math.inf
        weigh(job, scaled)
        for i in range(n):
            sums[int(look[i])] += scaled[i]
        floor = -math.inf
        for stratum in range(MOST_STRATA - 1, -1, -1):
            if sums[stratum] > 0:
                weight = tops[stratum] + math.log(sums[stratum])
                sums[stratum], floor = max(floor - weight, 0.0), max(floor, weight - math.log(n_strata - 1))
    for i in range(job.width):
        look[i] = sums[int(look[i])] if i < n else 0.0


@helper
def _mix_with_flat(job: Any, log_weights: Any, look: Any) -> None:
    """Turn the look-ahead h into log(1 + exp(h) / mean exp(h)), where the mean is under the weights."""
    steered = floats(job.weights)
    for i in range(0, job.width, WIDTH):
        _sum(offset(steered, i), offset(log_weights, i), offset(look, i))
    top, total, _ = weigh(job, steered)
    flat_top, flat_total, _ = weigh(job, log_weights)
    log_mean = top - flat_top + math.log(total / flat_total) if total > 0 else math.inf
    for i in range(0, job.width, WIDTH):
        _softplus(offset(look, i), offset(look, i), log_mean)


@helper
def _look_ahead(job: Any, frame: Any, step: int) -> Any:
    """The log weights for resampling before `step`."""
    log_weights, look, steered = floats(frame[_WEIGHT]), floats(frame[_LOOK]), floats(job.weights)
    call(job.look, address_of(frame), step, job.width)
    if job.steering == Steering.DEFENSIVE:
        _mix_with_flat(job, log_weights, look)
    elif job.steering == Steering.STRATA:
        _raise_strata(job, log_weights, look)
    elif job.look_range < math.inf:
        # A guessed look-ahead must not rule a particle out, or its weight would be unbounded.
        top = _maximum(look, job.width, floats(job.scratch))
        for i in range(job.width):
            look[i] = max(look[i] - top, -job.look_range) if top > -math.inf else 0.0
    for i in range(0, job.width, WIDTH):
        _sum(offset(steered, i), offset(log_weights, i), offset(look, i))
    return steered


@helper
def _select(job: Any, frame: Any, total: float, key: int) -> None:
    """Replace the particles by their resampled offspring."""
    n, width = job.n_particles, job.width
    states, offspring = floats(frame[_STATE]), floats(job.spare_states)
    weights, ancestors, scratch = floats(job.weights), integers(job.ancestors), floats(job.scratch)
    if job.noise == Noise.LATTICE:
        order = integers(job.order)
        sort_roughly(order, states, weights, n, total, ancestors, scratch)
        for i in range(n):
            offspring[i] = weights[order[i]]
        resample(ancestors, offspring, n, total, job.scheme, scratch, key)
        for i in range(n):
            ancestors[i] = order[ancestors[i]]
    else:
        resample(ancestors, weights, n, total, job.scheme, scratch, key)
    if job.reference:
        keep_lineage(job, key)
    for i in range(n, width):
        ancestors[i] = ancestors[0]
    for row in range(0, job.n_states * width, width):
        for i in range(width):
            offspring[row + i] = states[row + ancestors[i]]
    frame[_STATE], job.spare_states = job.spare_states, frame[_STATE]
    log_weights, look = floats(frame[_WEIGHT]), floats(frame[_LOOK])
    if job.look:
        for i in range(n):
            log_weights[i] = -look[ancestors[i]]
    else:
        for i in range(n):
            log_weights[i] = 0.0


@helper
def _estimate(job: Any, frame: Any) -> float:
    """Update `job.loglik` to include the weights carried now, and give their ESS."""
    top, total, ess = weigh(job, floats(frame[_WEIGHT]))
    job.loglik = job.settled_loglik + top + math.log(total / job.n_particles) if total > 0 else -math.inf
    return ess


@helper
def _record(job: Any, frame: Any, step: int, resampled: bool) -> None:
    slot, width = step - job.history_origin, job.width
    if job.summary:
        summary = offset(floats(job.summary), 3 * slot)  # Log-likelihood, ESS, resampled.
        summary[1] = _estimate(job, frame)
        summary[0], summary[2] = job.loglik, 1.0 if resampled else 0.0
    if job.history:
        size = job.n_states * width
        history = offset(floats(job.history), slot * (size + 2 * width))
        states, log_weights, ancestors = (
            floats(frame[_STATE]),
            floats(frame[_WEIGHT]),
            integers(job.ancestors),
        )
        for i in range(size):
            history[i] = states[i]
        for i in range(width):
            history[size + i] = log_weights[i]
            history[size + width + i] = ancestors[i] if resampled else i


@helper
def _supply_noise(job: Any, frame: Any, step: int, stop: int, is_shared: bool) -> tuple[int, int]:
    """Make noise for the steps from `step` on. Gives the key of their seed, and where the noise runs out.

    Threads that share the moves make their own noise.
    """
    n_blocks, block, key = job.n_seeds - 1, 0, hashed(integers(job.seeds)[0])
    if n_blocks:
        # Each stretch of time has a stream, named by its seed less the last one. See `Chain.shift_seeds`.
        block, seeds = step * n_blocks // job.n_steps, floats(job.seeds)
        stream = int(seeds[block] * STREAM_SCALE) - int(seeds[n_blocks] * STREAM_SCALE)
        key = hashed(stream % N_STREAMS + GOLDEN)
    frame[_NORMAL], frame[_UNIFORM] = job.normal_buffer, job.uniform_buffer
    if step == 0:
        fill_noise(job, job.start_normals, job.start_uniforms, 0, 1, derive(key, 1))
        return key, 1
    batch = max(1, NOISE_BATCH // max(1, job.width * (job.normals + job.uniforms)))
    steps = stop - step if is_shared else min(stop - step, batch)
    if n_blocks:
        steps = min(steps, -(-(block + 1) * job.n_steps // n_blocks) - step)
    if not is_shared:
        fill_noise(job, job.normals, job.uniforms, step, steps, derive(key, 2))
    return key, step + steps


@inlined
def _next_check(job: Any, frame: Any, step: int) -> int:
    """The first step from `step` on that resampling may precede."""
    regular = step + (1 - step) % job.check_every if step else 1
    if job.widen:
        is_uneven = offset(floats(frame[_TWIST]), UNEVEN_COLUMN * frame[_TWIST + 1])
        for sooner in range(max(step, 1), min(regular, job.n_steps)):
            if is_uneven[sooner - 1]:
                return sooner
    return regular


def advance(address: int, first: int, stop: int) -> None:
    """Run steps `first` to `stop` - 1 of a job. A run in pieces equals a run in one, bit for bit."""
    job, frame = job_at(address), integers(address)
    n, home = job.n_particles, frame[_STATE]
    log_weights = floats(frame[_WEIGHT])
    if first == 0:
        job.settled_loglik, job.failed_step = 0.0, -1
        call(job.setup, address, 0, 1)
        if job.solve_twist and not job.reference:  # The run that gave the reference has solved it.
            call(job.solve_twist, address, 0, 0)
        for i in range(job.width):
            log_weights[i] = 0.0 if i < n else -math.inf
    check = _next_check(job, frame, first)
    key, supplied, step, is_shared = 0, first, first, has_help(job) and not job.gains
    while step < stop and job.failed_step < 0:
        if step == supplied:
            key, supplied = _supply_noise(job, frame, step, stop, is_shared)
        resampled = False
        if step == check:
            check = _next_check(job, frame, step + 1)
            top, total, ess = weigh(job, _look_ahead(job, frame, step) if job.look else log_weights)
            if not total > 0:
                job.failed_step = step if job.look and _estimate(job, frame) > 0 else step - 1
                break
            resampled = ess < job.ess_threshold * n or job.ess_threshold >= 1
            if resampled:
                job.settled_loglik += top + math.log(total / n)
                _select(job, frame, total, derive(key, -step))
        is_recorded = job.summary or job.history
        steps = 1 if is_recorded else min(check, supplied) - step
        if job.gains:
            before_move(job, log_weights, step)
        if is_shared and step:
            share_moves(job, address, step, steps, derive(key, 2))
        else:
            call(job.move if step else job.start, address, step, job.width + (steps - 1) * NEXT_STEP)
        frame[_NORMAL] += 8 * steps * job.normals * job.width
        frame[_UNIFORM] += 8 * steps * job.uniforms * job.width
        if job.gains:
            after_move(job, floats(frame[_STATE]), log_weights, step)
        if is_recorded:
            _record(job, frame, step, resampled)
        step += steps
    if job.failed_step >= 0:
        job.loglik = -math.inf
    elif _estimate(job, frame) == 0:
        job.failed_step = stop - 1
    if frame[_STATE] != home:
        for i in range(job.n_states * job.width):
            floats(home)[i] = floats(frame[_STATE])[i]
        frame[_STATE], job.spare_states = home, frame[_STATE]
