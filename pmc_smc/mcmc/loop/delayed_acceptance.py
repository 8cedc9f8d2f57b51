"""Delayed acceptance: a cheap chain on a surrogate s of the posterior makes the proposal.

Any number of steps of a kernel that is reversible for s has the proposal ratio s(old) / s(new). So the
filter runs once, at the end of those steps, and the posterior is exact however poor s is. The steps are
independent proposals from a block's mixture q, and

    log s - log q = clip(log prior + polynomial(u) - log q),    u = whitening (warp(theta) - shift).

Outside a ball in u, the polynomial is continued as a quadratic along each ray.
The clip keeps s within a fixed factor of q, heavy tails included, wherever the polynomial goes wrong.
"""

import math
from typing import Any

from pmc_smc.exact.arrays.short_rows import dot
from pmc_smc.machine.jit import helper, inlined
from pmc_smc.machine.simd.intrinsics import call, floats, integers, offset
from pmc_smc.mcmc.loop.chain_records import surrogate_at
from pmc_smc.mcmc.loop.proposing import draw_independent, log_mixture, squared_jump, uniform

LARGEST_EXPONENT = 40.0


@inlined
def _copy(target: Any, source: Any, size: int) -> None:
    for i in range(size):
        target[i] = source[i]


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
def weigh_proposal(chain: Any, block: Any, step: int) -> tuple[float, float]:
    """log q and log s - log q at the chain's proposal, which is a new draw from q unless `step` is 0."""
    proposal, transformed = floats(chain.proposal), offset(floats(chain.scratch), chain.size)
    if step:
        draw_independent(chain, block, proposal, transformed)
    log_q = log_mixture(block, proposal, transformed)
    return log_q, _correction(surrogate_at(block.surrogate), transformed, chain.size, log_q)


@helper
def propose_by_surrogate(chain: Any, block: Any) -> None:
    """As `propose`, for a block that holds every coordinate."""
    position, proposal, current = floats(chain.position), floats(chain.proposal), floats(chain.scratch)
    held, first, last = -math.inf, 0.0, 0.0
    _copy(proposal, position, chain.size)
    for step in range(1 + surrogate_at(block.surrogate).steps):
        log_q, correction = weigh_proposal(chain, block, step)
        if correction >= held or uniform(chain) < math.exp(correction - held):
            held, last = correction, log_q + correction
            _copy(current, proposal, chain.size)
        first = first if step else last
    _copy(proposal, current, chain.size)
    chain.log_proposal_ratio, chain.jump = first - last, squared_jump(block, proposal, position)
