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

from pmc_smc.exact.short_rows import dot
from pmc_smc.machine.jit import helper, inlined
from pmc_smc.machine.simd.intrinsics import call, floats, integers, offset
from pmc_smc.mcmc.loop.chain_records import screen_at
from pmc_smc.mcmc.loop.proposing import draw_independent, log_mixture, squared_jump, uniform

LARGEST_EXPONENT = 40.0


@inlined
def _copy(target: Any, source: Any, size: int) -> None:
    for i in range(size):
        target[i] = source[i]


@helper
def _correction(screen: Any, point: Any, size: int, log_q: float) -> float:
    """log s - log q. `point` is the proposal in the chart; the prior's routine reads it as it is."""
    centre, rates, shift = floats(screen.centre), floats(screen.rates), floats(screen.shift)
    terms = floats(screen.terms)
    warped, white = offset(terms, screen.n_terms), offset(terms, 1)
    for i in range(size):
        warped[i] = math.expm1(min(rates[i] * (point[i] - centre[i]), LARGEST_EXPONENT)) / rates[i] - shift[i]
    for i in range(size):
        white[i] = dot(offset(floats(screen.whitening), i * size), warped, size)
    beyond = max(1.0, dot(white, white, size) / screen.radius**2)
    if beyond > 1:
        for i in range(size):
            white[i] /= math.sqrt(beyond)
    for i in range(1 + size, screen.n_terms):
        terms[i] = terms[integers(screen.parents)[i]] * white[integers(screen.factors)[i]]
    coefficients = floats(screen.coefficients)
    excess = coefficients[0] + beyond * dot(offset(coefficients, 1), white, screen.n_terms - 1) - log_q
    if screen.prior:
        call(screen.prior, screen.prior_frame, 0, 1)
        excess += floats(screen.log_prior)[0]
    return min(excess, screen.highest) if excess > screen.lowest else screen.lowest


@helper
def weigh_proposal(chain: Any, block: Any, step: int) -> tuple[float, float]:
    """log q and log s - log q at the chain's proposal, which is a new draw from q unless `step` is 0."""
    proposal, charted = floats(chain.proposal), offset(floats(chain.scratch), chain.size)
    if step:
        draw_independent(chain, block, proposal, charted)
    log_q = log_mixture(block, proposal, charted)
    return log_q, _correction(screen_at(block.screen), charted, chain.size, log_q)


@helper
def propose_screened(chain: Any, block: Any) -> None:
    """As `propose`, for a block that holds every coordinate."""
    position, proposal, current = floats(chain.position), floats(chain.proposal), floats(chain.scratch)
    held, first, last = -math.inf, 0.0, 0.0
    _copy(proposal, position, chain.size)
    for step in range(1 + screen_at(block.screen).steps):
        log_q, correction = weigh_proposal(chain, block, step)
        if correction >= held or uniform(chain) < math.exp(correction - held):
            held, last = correction, log_q + correction
            _copy(current, proposal, chain.size)
        first = first if step else last
    _copy(proposal, current, chain.size)
    chain.log_proposal_ratio, chain.jump = first - last, squared_jump(block, proposal, position)
