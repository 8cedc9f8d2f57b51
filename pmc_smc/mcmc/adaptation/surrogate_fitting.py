"""Prepare delayed acceptance: fit a surrogate to warm-up's trials, and refit the mixture to the surrogate.

The surrogate is free to evaluate, so importance sampling from it shows the tails that the trials missed.
The result says how fast the chain should then mix, and whether trials back all of the surrogate's mass.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.mcmc.chain import Chain
from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.kernel.proposals import Mixture, effective_size, fit_mixture, n_coefficients
from pmc_smc.mcmc.kernel.records import surrogate_tries
from pmc_smc.mcmc.kernel.surrogate import Surrogate, fit_surrogate
from pmc_smc.mcmc.samples import WeightedTrials
from pmc_smc.mcmc.settings.fitting import Delaying


@dataclass(frozen=True)
class Fit:
    mixture: Mixture
    time: float  # The autocorrelation time that it should give.
    cost: float  # Of a move, in nanoseconds.
    surrogate: Surrogate | None = None
    is_checked: bool = True  # Whether trials have been made wherever the surrogate has its mass.


def _is_within_reach(mixture: Mixture, points: np.ndarray) -> np.ndarray:
    """Far out the polynomial may claim anything, and one such point would decide the whole fit."""
    assert mixture.reparam
    mean, root = mixture.overall(mixture.reparam)
    white = np.linalg.solve(root, (mixture.reparam(points)[0] - mean).T)
    return np.linalg.norm(white, axis=0) < np.sqrt(len(mean)) + Delaying.farthest


def fit_delayed_acceptance(
    chain: Chain, kernel: Kernel, weighted: WeightedTrials, mixture: Mixture, rng: np.random.Generator
) -> Fit | None:
    """`kernel` made the last of the trials, and `mixture` is fitted to them all."""
    trials, prior, tried = weighted.trials, chain.target.prior, kernel.blocks[0].proposal.mixture
    assert mixture.reparam and tried
    size, transformed = chain.target.size, mixture.reparam(trials.points)[0]
    values = trials.logliks if prior else trials.log_densities
    if not (regression := fit_surrogate(transformed, trials.log_densities, values, weighted.weights)):
        return None
    surrogate, unseen = regression

    # The surrogate sees further into the tails than the trials do, so the mixture is fitted again to it.
    guarded = replace(mixture, guard=Delaying.guard, guards_axes=size <= Delaying.most_guarded_axes)
    wide = replace(guarded, roots=Delaying.wider * mixture.roots, guard=Delaying.wide_guard)
    loose = replace(
        surrogate.lowered(weighted.level(mixture.logpdf(trials.points))),
        lowest=Delaying.loosest[0],
        highest=Delaying.loosest[1],
    )
    wide_kernel = kernel.with_block(
        proposal=replace(kernel.blocks[0].proposal, mixture=wide), surrogate=loose
    )
    points, heights, log_weights = chain.sample_surrogate(
        wide_kernel, Delaying.draws + Delaying.draws_per_coefficient * n_coefficients(size), rng
    )
    weights = np.exp(log_weights) * _is_within_reach(mixture, points)
    weights /= weights.sum()
    refitted = fit_mixture(points, weights, effective_size(weights), mixture, heights, mixture.reparam)
    mixture = replace(refitted, guard=guarded.guard, guards_axes=guarded.guards_axes)
    excess = heights - tried.logpdf(points)
    is_checked = weights[excess > weights @ excess + Delaying.hardly_tried].sum() < Delaying.unexplored

    log_mixture = mixture.logpdf(trials.points)
    level, run_cost = weighted.level(log_mixture), chain.run_costs.sum()
    corrections = np.clip(unseen - level - log_mixture, surrogate.lowest, surrogate.highest)
    time = (
        Delaying.optimism + Delaying.optimism_per_coordinate * min(size, Delaying.most_coordinates)
    ) * weighted.time(log_mixture + corrections)
    cost = run_cost + surrogate_tries(mixture, surrogate, prior, run_cost)[1]
    return Fit(mixture, time, cost, surrogate.lowered(level), is_checked)
