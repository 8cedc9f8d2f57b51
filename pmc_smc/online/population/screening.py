"""Draw a cloud afresh in one sweep, by running filters only where a cheap surrogate says it is worth it.

With many parameters most proposals are rejected, each at the cost of a whole filter. So many candidates are
drawn from a mixture g, and weighed by the exact prior times a surrogate of the likelihood. Each is kept with
a chance a that follows this weight, and a kept one gets the weight posterior / (g a). That is exact whatever
the surrogate (rejection control: Liu, Chen and Wong 1998).
"""

from dataclasses import replace

import numpy as np

from pmc_smc.mcmc.kernel.proposals import n_coefficients
from pmc_smc.online.population.cloud import Cloud, Weights, systematic
from pmc_smc.online.population.moves import Effort, Moved, Mover
from pmc_smc.online.population.proposer import Guide, draw_from, fit
from pmc_smc.online.population.surrogate import surrogate_of

_LEAST_ESS = 0.3
_CANDIDATES = (4, 8, 16)  # For each member, in each try. A try that fails still improves the mixture.
_ENOUGH_CANDIDATES = 0.6  # Their ESS, for each member.
_BLIND_SHARE = 0.05  # Of the members are kept whatever the surrogate says, which bounds the weights.


def screened(mover: Mover, guide: Guide, cloud: Cloud, n_particles: int) -> Moved | None:
    """A new cloud and evidence, or None if moves would do better. `guide` weighs the members of `cloud`."""
    problem, count, rng = mover.problem, mover.n_members, mover.rng
    if not (surrogate := surrogate_of(cloud.members, guide.shares)):
        return None
    for multiple in _CANDIDATES:
        mixture = fit(guide.positions, guide.shares)
        candidates = draw_from(mixture, multiple * count, rng)
        log_prior, log_others, parameters = problem.inputs(candidates)
        log_proposal = np.concatenate([mixture.logpdf(part) for part in np.split(candidates, 8 * multiple)])
        guessed = log_prior + log_others + surrogate(candidates, parameters) - log_proposal
        guesses = Weights.of(np.where(guessed < np.inf, guessed, -np.inf))
        if guesses.ess_share * multiple >= _ENOUGH_CANDIDATES:
            break
        places, copies = np.unique(systematic(guesses.shares, count, rng), return_counts=True)
        if len(places) < n_coefficients(problem.size):
            return None
        guide = Guide(candidates[places], copies / count)
    else:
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
