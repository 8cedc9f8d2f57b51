"""Draw a cloud afresh in one sweep, by running filters only where a cheap surrogate says it is worth it.

With many parameters most proposals are rejected, each at the cost of a whole filter. So many candidates are
drawn from a mixture g, and weighed by the exact prior times a surrogate of the likelihood. Each is kept with
a chance a that follows this weight, and a kept one gets the weight posterior / (g a). That is exact whatever
the surrogate (rejection control: Liu, Chen and Wong 1998).

The surrogate is a regression on the old members' log-likelihoods. In a panel each series has its own, in the
few inputs that it depends on, so a hierarchy's funnel is left to the prior.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.mcmc.kernel.proposals import n_coefficients
from pmc_smc.online.population.cloud import Cloud, Members, Weights, systematic
from pmc_smc.online.population.moves import Effort, Moved, Mover
from pmc_smc.online.population.proposer import Guide, draw_from, fit
from pmc_smc.online.population.quadratic import Quadratic

_FEWEST_PARAMETERS = 5  # With fewer, most proposals are accepted and a move takes about three sweeps.
_MEMBERS_PER_COEFFICIENT = 5
_LARGEST_MISFIT, _LEAST_ESS = 0.7, 0.4  # A misfit of variance v leaves an ESS of about exp(-v).
_CANDIDATES = (6, 12, 24)  # For each member, in each try. A try that fails still improves the mixture.
_ENOUGH_CANDIDATES = 0.6  # Their ESS, for each member.
_BLIND_SHARE = 0.05  # Of the members are kept whatever the surrogate says, which bounds the weights.


@dataclass(frozen=True)
class _Regression:
    """Quadratic in the standardised inputs and, given enough members, their squares. Level far out."""

    columns: np.ndarray
    inputs: np.ndarray  # Those that it was fitted to.

    def features(self, inputs: np.ndarray) -> np.ndarray:
        known = self.inputs[:, self.columns]
        low, high = known.min(axis=0), known.max(axis=0)
        known, values = known.T.copy(), inputs[:, self.columns].clip(low, high).T.copy()
        known[low > 0], values[low > 0] = np.log(known[low > 0]), np.log(values[low > 0])
        white = (values.T - known.mean(axis=1)) / known.std(axis=1)
        has_room = len(self.inputs) >= _MEMBERS_PER_COEFFICIENT * n_coefficients(2 * len(known))
        return np.hstack([white, white**2]) if has_room else white


class Surrogate:
    def __init__(self, members: Members) -> None:
        members = members.take(np.isfinite(members.log_posterior))
        varies = np.ptp(members.parameters, axis=0) > 0
        self._by_series = len(varies) > 1 and varies.sum(axis=1).max() < members.position.shape[1]
        logliks = members.filters[..., -1].T if self._by_series else members.loglik[None]
        self._parts = []
        for inputs, heights in zip(self._inputs(members.position, members.parameters), logliks, strict=True):
            regression = _Regression(np.flatnonzero(np.ptp(inputs, axis=0)), inputs)
            self._parts.append((regression, Quadratic.through(regression.features(inputs), heights)))
        self.misfit = sum(quadratic.misfit for _, quadratic in self._parts)

    def _inputs(self, positions: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        return parameters.swapaxes(0, 1) if self._by_series else positions[None]

    def __call__(self, positions: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        pairs = zip(self._parts, self._inputs(positions, parameters), strict=True)
        return np.sum(
            [quadratic(regression.features(inputs)) for (regression, quadratic), inputs in pairs], axis=0
        )


def screened(mover: Mover, guide: Guide, cloud: Cloud) -> Moved | None:
    """A new cloud and a new estimate of the evidence, or None if moves would do better."""
    problem, count, rng = mover.problem, mover.n_members, mover.rng
    if problem.size < _FEWEST_PARAMETERS or not np.isfinite(cloud.members.log_posterior).any():
        return None
    if not (surrogate := Surrogate(cloud.members)).misfit < _LARGEST_MISFIT:
        return None
    for multiple in _CANDIDATES:
        mixture = fit(guide.positions, guide.shares)
        candidates = draw_from(mixture, multiple * count, rng)
        log_prior, log_others, parameters = problem.inputs(candidates)
        log_proposal = mixture.logpdf(candidates)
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
    members = mover.evaluate(candidates[kept], cloud.n_particles)
    log_weights = members.log_posterior - log_proposal[kept] - np.log(multiple * chances[kept])
    fresh = Cloud(members, log_weights, cloud.n_particles, cloud.n_rows)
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
