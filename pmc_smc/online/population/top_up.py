"""Renew a cloud of many parameters by putting new draws in the place of its lightest members.

With many parameters most moves are rejected, and one that is accepted discards a member that was still of
use. Here the members and the new draws from a proposal q form one importance sample. With p the normalised
posterior, E the members' ESS and n the number of draws, the share

    a = E p / (E p + n q)

of the posterior at each point is left to the members, and 1 - a to the draws (the balance heuristic: Veach
and Guibas 1995). Any a is exact. This one bounds the draws' weights, and leaves the members all of a region
that q misses. The sample is then cut back to size without duplicates (Fearnhead and Clifford 2003).

Where a surrogate of the likelihood fits, the draws are picked by it from more candidates, in the same way.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import log_expit

from pmc_smc.online.population.cloud import Cloud, Members, Weights, systematic
from pmc_smc.online.population.cloud_weights import GROUPS
from pmc_smc.online.population.proposer import draw_from, fit
from pmc_smc.online.population.surrogate import FEWEST_PARAMETERS, surrogate_of
from pmc_smc.online.problem import Problem

# As shares of the members. The ESS that is aimed at, and the least that will do, are about what moves truly
# leave once their duplicates are counted. Below the third, a proposal cannot be fitted.
_AIMED_ESS, _FAIR_ESS, _LEAST_ESS = 0.5, 0.25, 0.02
_LEAST_GAIN = 0.02  # From a batch. Less means that the heaviest members lie where the proposal does not go.
# Members in a region that the proposal misses, such as a funnel's neck, are never replaced, so only moves can
# spread them over it. That is where the posterior is so many times the proposal, and it may hold this share.
_MISSED_RATIO, _MOST_MISSED = 100, 0.02
BATCHES_PER_SWEEP = 2
_CANDIDATES = 6  # For each draw. More cost as much as the filters that they save.
_BLIND_SHARE = 0.05  # Of the draws are picked whatever the surrogate says.


def topped_up(
    problem: Problem,
    cloud: Cloud,
    guide: np.ndarray,
    evaluate: Callable[[np.ndarray, int], Members],
    rng: np.random.Generator,
) -> tuple[Cloud, list[float]] | None:
    """The cloud, and for each batch the share that a move would have accepted. None if moves are needed.

    Proposals are fitted to the members with the weights `guide`, each half's to the other half.
    """
    weights, count = cloud.weights, len(guide)
    halves = np.arange(count) < count // 2, np.arange(count) >= count // 2
    if problem.size < FEWEST_PARAMETERS or weights.ess_share < _LEAST_ESS:
        return None
    if not all(guide[half].any() for half in halves):
        return None
    members = cloud.members.take(np.arange(count))
    proposals = [_Proposal(problem, members, np.where(~half, guide, 0), weights.log_mean) for half in halves]
    log_q = [
        each.log_densities(members.position[half])[1] for each, half in zip(proposals, halves, strict=True)
    ]
    log_ratios, rates = members.log_posterior - np.concatenate(log_q), list[float]()
    if weights.shares[log_ratios > weights.log_mean + math.log(_MISSED_RATIO)].sum() > _MOST_MISSED:
        return None
    cloud, size, gained = replace(cloud, members=members), count // GROUPS, math.inf
    while not rates or (weights.ess_share < _AIMED_ESS and gained > _LEAST_GAIN):
        drawn = [each.draw(size // BATCHES_PER_SWEEP, rng) for each in proposals]
        positions, log_drawn, log_fixed = map(np.concatenate, zip(*drawn, strict=True))
        new, multiple = evaluate(positions, cloud.n_particles), count / len(positions)
        new_ratios, held = new.log_posterior - log_fixed, systematic(weights.shares, len(positions), rng)
        rates.append(np.exp(np.minimum(new_ratios - log_ratios[held], 0)).mean())
        log_odds = math.log(weights.ess_share * multiple) - weights.log_mean
        left = cloud.log_weights + log_expit(log_ratios + log_odds)
        taken = new.log_posterior - log_drawn + math.log(multiple) + log_expit(-new_ratios - log_odds)

        # Each group keeps to its own draws, so the spread between groups still measures the error.
        pool = np.hstack([left.reshape(GROUPS, -1), taken.reshape(GROUPS, -1)])
        is_kept, chances = _thinned(np.exp(pool - pool.max()), size, rng)
        pool -= np.log(chances)
        goes, comes = ~is_kept[:, :size].ravel(), is_kept[:, size:].ravel()
        log_weights = pool[:, :size].flatten()
        log_weights[goes], log_ratios[goes] = pool[:, size:].ravel()[comes], new_ratios[comes]
        members.put(goes, new.take(comes))
        variance = cloud.banked_variance * math.exp(2 * (Weights.of(left).log_mean - weights.log_mean))
        cloud = replace(cloud, log_weights=log_weights, banked_variance=variance)
        gained = cloud.weights.ess_share - weights.ess_share
        weights = cloud.weights
    return (replace(cloud, drawn_ess=weights.ess_share), rates) if weights.ess_share >= _FAIR_ESS else None


class _Proposal:
    """For half of the groups: a mixture, whose draws a surrogate picks from if there is one."""

    def __init__(self, problem: Problem, members: Members, shares: np.ndarray, log_evidence: float) -> None:
        self._problem, self._log_evidence = problem, log_evidence
        self._mixture = fit(members.position, shares)
        self._surrogate = surrogate_of(members, shares)

    def log_densities(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the mixture and, roughly, of the draws that are picked from it."""
        log_mixture = self._mixture.logpdf(positions)
        if not self._surrogate:
            return log_mixture, log_mixture
        log_prior, log_others, parameters = self._problem.inputs(positions)
        guessed = log_prior + log_others + self._surrogate(positions, parameters) - self._log_evidence
        favour = np.logaddexp(
            np.where(guessed < np.inf, guessed, -np.inf) - log_mixture, math.log(_BLIND_SHARE)
        )
        return log_mixture, log_mixture + np.minimum(favour, math.log(_CANDIDATES))

    def draw(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`size` for each group, the log density that weighs them exactly, and the rough one."""
        multiple = _CANDIDATES if self._surrogate else 1
        candidates = draw_from(self._mixture, GROUPS // 2 * multiple * size, rng)
        log_mixture, log_picked = self.log_densities(candidates)
        favours = np.exp(log_picked - log_mixture).reshape(GROUPS // 2, -1)
        is_kept, chances = map(np.ravel, _thinned(favours, size, rng))
        return candidates[is_kept], (log_mixture + np.log(multiple * chances))[is_kept], log_picked[is_kept]


def _thinned(weights: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Which `count` of each row are kept, and their chances: in proportion to `weights`, but at most 1."""
    weights = weights + 1e-200  # Those without weight fill any places that are left.
    ordered, rows = np.sort(weights)[:, ::-1], np.arange(len(weights))[:, None]
    scales = (count - np.arange(count)) / np.cumsum(ordered[:, ::-1], axis=1)[:, ::-1][:, :count]
    scale = scales[rows, np.argmax(scales * ordered[:, :count] <= 1 + 1e-12, axis=1, keepdims=True)]
    chances, is_kept = np.minimum(weights * scale, 1), np.zeros(weights.shape, bool)
    hits = np.diff(np.floor(np.cumsum(chances, axis=1) + rng.random(rows.shape)), prepend=0)
    is_kept[rows, np.argsort(hits == 0, stable=True)[:, :count]] = True
    return is_kept, chances
