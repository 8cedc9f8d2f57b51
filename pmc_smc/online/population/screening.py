"""Draw a cloud afresh in one sweep, by running filters only where a cheap surrogate says it is worth it.

With many parameters most proposals are rejected, each at the cost of a whole filter. So many candidates are
drawn from a mixture g, and weighed by the exact prior times a surrogate of the likelihood. Each is kept with
a chance a that follows this weight, and a kept one gets the weight posterior / (g a). That is exact whatever
the surrogate (rejection control: Liu, Chen and Wong 1998).
"""

from dataclasses import replace

import numpy as np

from pmc_smc.online.population.cloud import Cloud, Weights, systematic
from pmc_smc.online.population.moves import Effort, Moved, Mover
from pmc_smc.online.population.proposer import Guide, draw_from, fit
from pmc_smc.online.population.surrogate import surrogate_of

_LEAST_ESS = 0.3
_CANDIDATES = (4, 8, 16)  # For each member. The fewest that cover the posterior are used.

# Candidates cannot show what they have missed, such as a funnel's neck, but the old members can. One counts
# as missed if a candidate in its place would take this share of all the weight.
_LARGEST_SHARE, _MOST_MISSED = 0.005, 0.004
_LEAST_WITNESSES = 0.05  # The ESS that the old members need for that.
_BLIND_SHARE = 0.05  # Of the members are kept whatever the surrogate says, which bounds the weights.


def screened(mover: Mover, guide: Guide, cloud: Cloud, n_particles: int) -> Moved | None:
    """A new cloud and evidence, or None if moves would do better. `guide` weighs the members of `cloud`."""
    problem, count, rng = mover.problem, mover.n_members, mover.rng
    if not (surrogate := surrogate_of(cloud.members, guide.shares)):
        return None
    mixture, weights = fit(guide.positions, guide.shares), cloud.weights
    if weights.ess_share < _LEAST_WITNESSES:
        return None
    log_ratios = cloud.members.log_posterior - weights.log_mean - mixture.logpdf(cloud.members.position)
    for multiple in _CANDIDATES:
        if weights.shares[log_ratios > np.log(_LARGEST_SHARE * multiple * count)].sum() < _MOST_MISSED:
            break
    else:
        return None
    candidates = draw_from(mixture, multiple * count, rng)
    log_prior, log_others, parameters = problem.inputs(candidates)
    # In pieces that fit the processor's cache.
    log_proposal = np.concatenate([mixture.logpdf(part) for part in np.split(candidates, 8 * multiple)])
    guessed = log_prior + log_others + surrogate(candidates, parameters) - log_proposal
    if not (guesses := Weights.of(np.where(guessed < np.inf, guessed, -np.inf))).ess_share:
        return None
    chances = _chances((1 - _BLIND_SHARE) * guesses.shares + _BLIND_SHARE / len(candidates), count)
    kept = systematic(chances, count, rng)
    members = mover.evaluate(candidates[kept], n_particles)
    log_weights = members.log_posterior - log_proposal[kept] - np.log(multiple * chances[kept])
    fresh = Cloud(members, log_weights, n_particles, cloud.n_rows)
    if (ess := fresh.weights.ess_share) < _LEAST_ESS:
        return None
    # Every group has as many members, so the spread between groups misses the luck in the candidates.
    variance = (1 / guesses.ess_share - 1) / len(candidates)
    return replace(fresh, banked_variance=variance, drawn_ess=ess), Effort(sweeps=1)


def _chances(shares: np.ndarray, count: int) -> np.ndarray:
    """In proportion to `shares` but at most 1, and adding up to `count`."""
    ordered = np.sort(shares)[::-1]
    scales = (count - np.arange(count)) / np.cumsum(ordered[::-1])[::-1][:count]
    return np.minimum(shares * scales[np.argmax(scales * ordered[:count] <= 1)], 1)
