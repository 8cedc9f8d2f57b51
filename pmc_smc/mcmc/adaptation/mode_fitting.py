"""Fit a proposal to each of several modes, and weigh the modes, by adaptive importance sampling.

Each round proposes from all the modes alike. A trial belongs to the mode that is most likely to propose it,
and refits that mode alone. The sum of a mode's importance weights estimates its mass.
"""

import numpy as np

from pmc_smc.mcmc.adaptation.climbing import Climb
from pmc_smc.mcmc.adaptation.mode import Mode
from pmc_smc.mcmc.adaptation.search import Found
from pmc_smc.mcmc.adaptation.stages import Runner, run_through
from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.kernel.proposals import (
    BlockProposal,
    Mixture,
    Multimodal,
    effective_size,
    fit_mixture,
    gaussian_from_heights,
    n_coefficients,
)
from pmc_smc.mcmc.kernel.reparameterisation import Reparameterisation
from pmc_smc.mcmc.mixing import autocorrelation_time
from pmc_smc.mcmc.samples import Samples, WeightedTrials
from pmc_smc.mcmc.settings.fitting import Weighing


def fit_modes(runner: Runner, kernel: Kernel, found: Found) -> tuple[Kernel, Climb]:
    """Give a mixture to each block that has several modes. Also gives the climb to the largest mode."""
    proposals, climbed = [block.proposal for block in kernel.blocks], found.climb
    for explorer in found.explorers:
        if len(explorer.modes) > 1:
            alone = kernel.alone(kernel.blocks[explorer.index])
            mixture, largest = _weigh(Runner(runner.chain, runner.rng), alone, explorer.modes)
            proposals[explorer.index] = BlockProposal(largest.steps, mixture=mixture)
            if not mixture:
                explorer.jump(largest.peak)
            climbed = largest.climb if len(proposals) == 1 else climbed
    return kernel.with_proposals(proposals), climbed


def _weigh(runner: Runner, kernel: Kernel, modes: list[Mode]) -> tuple[Multimodal | None, Mode]:
    """The mixture, unless just one mode proves to have mass, and the largest mode."""
    coordinates, depth = modes[0].coordinates, Weighing.negligible + Weighing.noise_margin * modes[0].noise
    reparam = Reparameterisation(runner.chain.target.reparam.rates[coordinates])
    reparam = reparam.usable_at(np.vstack([mode.points for mode in modes]))
    fits = [Mixture.single(*reparam.enter(mode.centre, mode.root), reparam) for mode in modes]
    rounds = list[tuple[Samples, Mixture]]()
    length: float = Weighing.trials + Weighing.trials_per_coefficient * n_coefficients(len(coordinates))
    for done in range(Weighing.most_rounds):
        mixture, is_late = (
            Multimodal.of(fits, np.ones(len(fits)), Weighing.exploring),
            done >= Weighing.first_rounds,
        )
        length *= Weighing.round_growth if is_late else 1
        kernel = kernel.with_proposals([BlockProposal(mixture.walk_root, 1.0, mixture, 1.0)])
        _, trials = run_through(runner.run(kernel, int(length * len(fits))))
        rounds = [*rounds[-2:], (trials.of(coordinates), mixture)]
        weighted = WeightedTrials.of(rounds)
        if not weighted.ess:
            return None, modes[0]
        owners, log_weights = mixture.owners(weighted.trials.points), weighted.log_weights
        owned = [owners == index for index in range(len(fits))]
        log_masses = np.array([np.logaddexp.reduce(log_weights[own]) for own in owned])
        fits = [
            _refitted(fit, Samples(weighted.trials.table[own]), log_weights[own])
            for fit, own in zip(fits, owned, strict=True)
        ]
        kept = np.flatnonzero(log_masses >= log_masses.max() - (depth if is_late else np.inf))
        fits, modes, log_masses = [fits[i] for i in kept], [modes[i] for i in kept], log_masses[kept]
        if len(modes) == 1:
            return None, modes[0]
        # Each mode is judged apart, since their shares of the proposals are not those of their masses.
        evenness = min(
            _ess(log_weights[owned[i]]) / owned[i].sum()
            for i in kept[log_masses >= log_masses.max() - Weighing.minor]
        )
        is_cheap = len(trials) * runner.chain.sweep_cost() < Weighing.cheap_round
        even = Weighing.even_if_cheap if is_cheap else Weighing.even
        if done + 1 >= Weighing.fewest_rounds and (
            evenness > even * np.exp(-(modes[0].noise ** 2)) or len(trials) > Weighing.most_trials
        ):
            break
    shares = np.exp(Weighing.share_power * np.fmax(log_masses - log_masses.max(), -depth))
    return Multimodal.of(fits, shares), modes[np.argmax(shares)]


def _ess(log_weights: np.ndarray) -> float:
    return effective_size(np.exp(log_weights - log_weights.max()))


def _refitted(fit: Mixture, trials: Samples, log_weights: np.ndarray) -> Mixture:
    assert fit.reparam
    if not np.isfinite(log_weights).any():
        return fit
    weights = np.exp(log_weights - log_weights.max())
    weights = np.minimum(weights, weights.mean() * np.sqrt(len(weights)))  # Truncated importance sampling.
    if (ess := effective_size(weights)) < Weighing.enough * n_coefficients(trials.points.shape[1]):
        return gaussian_from_heights(trials.points, trials.log_densities, fit, fit.reparam)
    return fit_mixture(trials.points, weights, ess, fit, trials.log_densities, fit.reparam)


def refit_modes(mixture: Multimodal, states: np.ndarray) -> Multimodal:
    """From a chain's states, which also follow the other blocks. A mode that has few keeps its fit."""
    owners, fits = mixture.owners(states), list(mixture.modes)
    for index, fit in enumerate(fits):
        own, enough = (
            states[owners == index],
            Weighing.states_per_coefficient * n_coefficients(states.shape[1]),
        )
        if len(own) > enough and (ess := len(own) / autocorrelation_time(own)) > enough:
            fits[index] = fit_mixture(own, np.ones(len(own)), ess, fit, reparam=fit.reparam)
    visited = (np.bincount(owners, minlength=len(fits)) / len(states)) ** Weighing.share_power
    return Multimodal.of(fits, mixture.shares + visited / visited.sum())
