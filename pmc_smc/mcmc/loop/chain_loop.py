"""The Metropolis-Hastings loop on parameters and filter seeds together.

The target is prior(theta) x estimate(theta, seeds), whose marginal in theta is the exact posterior.
The estimate at the current state is held, never computed again, and a filter runs only if the proposal
is inside the prior's support and changes that filter's parameters or seed.

While it climbs, in warm-up alone, the loop is no valid kernel: it renews the held estimate so that it
cannot stick on a lucky one, flattens the likelihood by its noise, and adapts a step for each axis.
"""

import math
from typing import Any

from pmc_smc.machine.jit import helper, inlined
from pmc_smc.machine.particles.job import CHOICE_BITS, SEED_SCALE, coarsen, job_at
from pmc_smc.machine.simd.intrinsics import call, floats, integers, offset
from pmc_smc.mcmc.loop.chain_records import (
    BLOCK_BYTES,
    SAMPLE_TAIL,
    UNIT_BYTES,
    Move,
    Phase,
    Task,
    block_at,
    chain_at,
    unit_at,
)
from pmc_smc.mcmc.loop.delayed_acceptance import propose_by_surrogate, sample_surrogate
from pmc_smc.mcmc.loop.mixture import next_word, uniform
from pmc_smc.mcmc.loop.proposing import choose_move, propose, propose_given
from pmc_smc.symbolic.expr import Source

_PARAMETER, _COVARIATE = 2 * Source.PARAMETER, 2 * Source.COVARIATE
_GROW, _SHRINK = 2.0, 0.7  # They balance when a third of the moves are accepted.
_NOISE_GAIN = 0.25  # The weight of the newest gap between two estimates in their running mean.
_LARGEST_NOISE_STEP = 100.0  # So that one hopeless run does not flatten the likelihood for long.
_coarsen = inlined(coarsen)


@inlined
def _differs(left: Any, right: Any, first: int, count: int) -> bool:
    differs = False
    for i in range(first, first + count):
        differs |= left[i] != right[i]
    return differs


@helper
def _load(unit: Any, output: Any) -> None:
    """Give a unit's filter its parameters and covariates, and the seeds that the chain holds."""
    job, frame = job_at(unit.job), integers(unit.job)
    for i in range(unit.n_parameters):
        integers(frame[_PARAMETER])[i] = _coarsen(output[unit.parameters + i])
    for column in range(unit.n_covariates):
        table = offset(integers(frame[_COVARIATE]), column * frame[_COVARIATE + 1])
        values, step = offset(output, unit.covariates + column), 1
        table[0] = _coarsen(values[0])
        for row in range((job.n_steps - 1) // unit.substeps):
            for _ in range(unit.substeps):
                table[step] = _coarsen(values[row * unit.n_covariates])
                step += 1
    for i in range(unit.n_seeds):
        floats(job.seeds)[i] = floats(unit.seeds)[i]


@helper
def _stage(chain: Any, block: Any) -> None:
    """Mark and load the filters that the proposal affects."""
    held, output = integers(chain.output), integers(chain.proposed_output)
    possible = abs(floats(chain.proposed_output)[0]) < math.inf and chain.task != Task.SURVEY_PRIOR
    possible &= chain.log_proposal_ratio != -math.inf
    for index in range(chain.n_units):
        unit = unit_at(chain.units + index * UNIT_BYTES)
        job = job_at(unit.job)
        refreshed = block.seeds_refreshed if 0 <= index - block.first_unit < block.n_units else 0
        n_values = unit.n_covariates * (job.n_steps - 1) // unit.substeps if unit.n_covariates else 0
        unit.pending = possible and (
            refreshed > 0
            or _differs(held, output, unit.parameters, unit.n_parameters)
            or _differs(held, output, unit.covariates, n_values)
        )
        if unit.pending:
            _load(unit, output)
            n_slots = max(1, unit.n_seeds - 1)  # The last of several seeds drives no stretch of time.
            first = int(uniform(chain) * n_slots)
            for i in range(min(refreshed, n_slots)):
                random_bits = next_word(chain) & (2**53 - 2**CHOICE_BITS)
                floats(job.seeds)[(first + i) % n_slots] = (random_bits | unit.choice) / SEED_SCALE


@helper
def _filter(chain: Any) -> None:
    for index in range(chain.n_units):
        unit = unit_at(chain.units + index * UNIT_BYTES)
        if unit.pending:
            call(chain.advance, unit.job, 0, job_at(unit.job).last_step + 1)


@helper
def _accept(chain: Any) -> None:
    for i in range(chain.size):
        floats(chain.position)[i] = floats(chain.proposal)[i]
    for i in range(chain.n_outputs):
        floats(chain.output)[i] = floats(chain.proposed_output)[i]
    chain.loglik = 0.0
    for index in range(chain.n_units):
        unit = unit_at(chain.units + index * UNIT_BYTES)
        if unit.pending:
            unit.loglik = job_at(unit.job).loglik
            for i in range(unit.n_seeds):
                floats(unit.seeds)[i] = floats(job_at(unit.job).seeds)[i]
        chain.loglik += unit.loglik


@helper
def _climb(block: Any, move: int, gain: float, log_prior_ratio: float, threshold: float) -> bool:
    """Decide on a climbing move, and adapt the step and the measure of noise."""
    if move == Move.REESTIMATE:
        block.next_axis = 0
        largest = _LARGEST_NOISE_STEP * (1 + block.noise)
        block.noise += _NOISE_GAIN * (min(abs(gain), largest) - block.noise) if gain > -math.inf else 0.0
        return gain > -math.inf
    accepted = threshold < gain / max(1.0, block.noise) + log_prior_ratio
    floats(block.axis_scales)[block.next_axis] *= _GROW if accepted else _SHRINK
    block.next_axis += 1
    if block.next_axis == block.size and not block.seeds_refreshed:
        block.next_axis = 0
    return accepted


@helper
def _record(chain: Any, table: int, row: int, point: int, log_prior: float, loglik: float) -> None:
    size = chain.size
    entry = offset(floats(table), row * (size + SAMPLE_TAIL))
    for i in range(size):
        entry[i] = floats(point)[i]
    entry[size], entry[size + 1], entry[size + 2] = log_prior + loglik, loglik, chain.move


@helper
def _decide(chain: Any, block: Any) -> None:
    gain, log_prior = 0.0, floats(chain.proposed_output)[0]
    log_prior = log_prior if log_prior < math.inf and chain.log_proposal_ratio != -math.inf else -math.inf
    for index in range(chain.n_units):
        unit = unit_at(chain.units + index * UNIT_BYTES)
        if unit.pending:
            gain += job_at(unit.job).loglik - unit.loglik
            chain.filter_runs += 1
    if chain.trials:
        _record(chain, chain.trials, chain.n_trials, chain.proposal, log_prior, chain.loglik + gain)
        chain.n_trials += 1

    threshold, log_prior_ratio = math.log(uniform(chain)), log_prior - floats(chain.output)[0]
    if chain.task == Task.CLIMB:
        accepted = _climb(block, chain.move, gain, log_prior_ratio, threshold)
    elif chain.move == Move.GIVEN:
        accepted = chain.task == Task.JUMP and gain + log_prior > -math.inf
    else:
        accepted = threshold < gain + log_prior_ratio + chain.log_proposal_ratio
        if chain.move == Move.WALK:
            block.walks += 1
            block.walk_accepted += accepted
            block.walk_jumps += chain.jump if accepted else 0.0
        else:
            block.independents += 1
            block.independent_accepted += accepted
            block.independent_jumps += chain.jump if accepted else 0.0
    if accepted:
        _accept(chain)
    block.rejections = 0 if accepted else block.rejections + 1
    chain.longest_rejection = max(chain.longest_rejection, block.rejections)
    chain.moves += 1
    chain.accepted += accepted

    chain.slot = (chain.slot + 1) % chain.n_slots
    if chain.slot == 0 and chain.states:
        _record(chain, chain.states, chain.n_states, chain.position, floats(chain.output)[0], chain.loglik)
        chain.n_states += 1


def iterate(address: int, phases: int, count: int) -> None:
    """Run the given phases of `count` moves, each on the next block of the schedule."""
    chain = chain_at(address)
    for done in range(count):
        block = block_at(chain.blocks + integers(chain.schedule)[chain.slot] * BLOCK_BYTES)
        if phases & Phase.SAMPLE_SURROGATE.value:
            log_q, correction = sample_surrogate(chain, block)
            _record(chain, chain.trials, done, chain.proposal, log_q, correction)
        if phases & Phase.PROPOSE.value:
            choose_move(chain, block)
            if block.surrogate and chain.move == Move.INDEPENDENT:
                propose_by_surrogate(chain, block)
            elif chain.move == Move.GIVEN:
                propose_given(chain, block)
            else:
                propose(chain, block)
        if phases & Phase.EVALUATE.value:
            call(chain.evaluate, chain.frame, 0, 1)
        if phases & Phase.STAGE.value:
            _stage(chain, block)
        if phases & Phase.FILTER.value:
            _filter(chain)
        if phases & Phase.DECIDE.value:
            _decide(chain, block)
