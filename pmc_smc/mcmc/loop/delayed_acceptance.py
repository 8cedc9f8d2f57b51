"""Delayed acceptance: a cheap surrogate s of the posterior picks the proposal that the filter then judges.

Several overrelaxed draws from a block's mixture q are tried, and one is picked in proportion to w = s / q.
As many are drawn from the pick, with the current point standing for one of them. This is multiple-try
Metropolis (Liu, Liang and Wong 2000), and the posterior is exact however poor s is:

    proposal ratio = s(old) / s(new) x (sum of w over the tries) / (sum of w over the draws from the pick),
    log s - log q = clip(log prior + polynomial(u) - log q),    u = whitening (warp(theta) - shift).

Outside a ball in u, the polynomial is continued as a quadratic along each ray.
The clip keeps s within a fixed factor of q, heavy tails included, wherever the polynomial goes wrong.
"""

import math
from typing import Any

from pmc_smc.exact.arrays.short_rows import copy, dot
from pmc_smc.machine.jit import helper
from pmc_smc.machine.simd.intrinsics import call, floats, integers, offset
from pmc_smc.mcmc.loop.chain_records import surrogate_at
from pmc_smc.mcmc.loop.mixture import (
    OUT_OF_RANGE,
    draw_independent,
    draw_opposite,
    draw_origin,
    log_mixture,
    squared_jump,
    uniform,
)

LARGEST_EXPONENT = 40.0


@helper
def _correction(surrogate: Any, point: Any, size: int, log_q: float) -> float:
    """log s - log q. `point` is the reparameterised proposal; the prior's routine reads it as it is."""
    centre, rates, shift = floats(surrogate.centre), floats(surrogate.rates), floats(surrogate.shift)
    terms = floats(surrogate.terms)
    warped, white = offset(terms, surrogate.n_terms), offset(terms, 1)
    for i in range(size):
        warped[i] = math.expm1(min(rates[i] * (point[i] - centre[i]), LARGEST_EXPONENT)) / rates[i] - shift[i]
    for i in range(size):
        white[i] = dot(offset(floats(surrogate.whitening), i * size), warped, size)
    beyond = max(1.0, dot(white, white, size) / surrogate.radius**2)
    if beyond > 1:
        for i in range(size):
            white[i] /= math.sqrt(beyond)
    for i in range(1 + size, surrogate.n_terms):
        terms[i] = terms[integers(surrogate.parents)[i]] * white[integers(surrogate.factors)[i]]
    coefficients = floats(surrogate.coefficients)
    excess = coefficients[0] + beyond * dot(offset(coefficients, 1), white, surrogate.n_terms - 1) - log_q
    if surrogate.prior:
        call(surrogate.prior, surrogate.prior_frame, 0, 1)
        excess += floats(surrogate.log_prior)[0]
    return min(excess, surrogate.highest) if excess > surrogate.lowest else surrogate.lowest


@helper
def _weigh_proposal(chain: Any, block: Any) -> tuple[float, float]:
    """log q and log s - log q at the chain's proposal."""
    transformed = floats(chain.scratch)
    log_q = log_mixture(block, floats(chain.proposal), transformed)
    return log_q, _correction(surrogate_at(block.surrogate), transformed, chain.size, log_q)


@helper
def sample_surrogate(chain: Any, block: Any) -> tuple[float, float]:
    """Make an independent proposal. Gives its log q and log s - log q."""
    draw_independent(chain, block, floats(chain.proposal), floats(chain.scratch))
    return _weigh_proposal(chain, block)


@helper
def propose_by_surrogate(chain: Any, block: Any) -> None:
    """As `propose`, for a block that holds every coordinate."""
    size, position, proposal = chain.size, floats(chain.position), floats(chain.proposal)
    picked = offset(floats(chain.scratch), size)
    origin, picked_normal, z = offset(picked, size), offset(picked, 2 * size), offset(picked, 3 * size)
    tries = surrogate_at(block.surrogate).tries

    copy(position, proposal, size)
    log_q, correction = _weigh_proposal(chain, block)
    log_old, backwards = log_q + correction, math.exp(correction)
    component = draw_origin(chain, block, position, origin, z)
    forwards, log_new, picked_component = 0.0, 0.0, OUT_OF_RANGE
    for _ in range(tries):
        tried = draw_opposite(chain, block, component, origin, proposal, z)
        if tried != OUT_OF_RANGE:
            log_q, correction = _weigh_proposal(chain, block)
            forwards += math.exp(correction)
            if uniform(chain) * forwards <= math.exp(correction):
                log_new, picked_component = log_q + correction, tried
                copy(proposal, picked, size)
                copy(z, picked_normal, size)
    if picked_component == OUT_OF_RANGE:
        chain.log_proposal_ratio = -math.inf
        return
    for _ in range(tries - 1):
        if draw_opposite(chain, block, picked_component, picked_normal, proposal, z) != OUT_OF_RANGE:
            backwards += math.exp(_weigh_proposal(chain, block)[1])
    copy(picked, proposal, size)
    chain.log_proposal_ratio = log_old - log_new + math.log(forwards / backwards)
    chain.jump = squared_jump(block, proposal, position)
