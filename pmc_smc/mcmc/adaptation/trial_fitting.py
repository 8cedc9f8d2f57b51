"""Refit the proposals of one block that moves everything, against a fixed target.

Then every proposal tells the height of the density, not only where the chain went. A quadratic is regressed
on those heights until the posterior is located, and then a mixture is fitted by importance weights. Last
comes a surrogate, for delayed acceptance of the mixture's proposals.
"""

from dataclasses import replace

import numpy as np

from pmc_smc.mcmc.adaptation.fitting import (
    LONGEST_ROUND,
    MOST_INDEPENDENT,
    SHORTEST_NOISY_STEP,
    Fitter,
    adapted,
    most_refinements,
    refining_round,
)
from pmc_smc.mcmc.adaptation.surrogate_fitting import Fit, fit_delayed_acceptance
from pmc_smc.mcmc.chain import Chain
from pmc_smc.mcmc.kernel.blocks import ALL_SEEDS, Kernel
from pmc_smc.mcmc.kernel.proposals import (
    BlockProposal,
    Mixture,
    fit_mixture,
    gaussian_from_heights,
    n_coefficients,
)
from pmc_smc.mcmc.mixing import autocorrelation_time
from pmc_smc.mcmc.samples import Samples, WeightedTrials
from pmc_smc.mcmc.settings.fitting import Refining

MOST_REGRESSED = 40  # Coordinates. A quadratic in more has nearly a thousand coefficients.


class TrialFitter(Fitter):
    def __init__(
        self, chain: Chain, kernel: Kernel, searched: Samples, tried: Samples, rng: np.random.Generator
    ) -> None:
        super().__init__(chain, kernel, searched)
        self.rng = rng
        self._reparam, first = chain.target.reparam.usable_at(searched.points), self.kernel.blocks[0].proposal
        assert first.mixture is not None
        mixture = gaussian_from_heights(tried.points, tried.log_densities, first.mixture, self._reparam)
        self.kernel = self.kernel.with_proposals(
            [
                BlockProposal(
                    mixture.overall()[1],
                    first.walk_scale,
                    replace(mixture, guard=Refining.exploring),
                    Refining.early_share,
                )
            ]
        )
        self._trials: list[tuple[Samples, Mixture]] = []
        self._refinements, self._is_near = 0, False

    def round_length(self) -> int:
        if not self._is_near:
            return Refining.locating_round + Refining.trials_per_coefficient * n_coefficients(self.size)
        length = refining_round(self.size) * Refining.round_growth**self._refinements
        longest = min(
            (Refining.early_stretch if self._refinements < Refining.short_rounds else Refining.late_stretch)
            * length,
            LONGEST_ROUND,
        )
        return int(min(max(length, Refining.times_in_round * self.slowest), longest))

    def go_on(self) -> None:
        super().go_on()
        self.kernel = self.kernel.with_block(surrogate=None)

    def learn(self, states: Samples, trials: Samples, noise: float) -> None:
        current = self.kernel.blocks[0].proposal.mixture
        assert current is not None
        self._counts = self.chain.blocks[0]  # Sampling the surrogate would reset them.
        self.rounds.append(states)
        self._trials.append((trials, current))
        self.is_lost = (self._is_near or noise > Refining.noisy) and self._has_escaped()
        self.slowest, self.located = autocorrelation_time(states.points), self._is_near
        weighted = WeightedTrials.of(self._trials[-(2 + self._refinements if self.located else 1) :])
        self._refinements += self.located
        self.finished = self._refinements >= most_refinements(noise)
        if not self.located:
            self._propose(self._locating(weighted, current, noise), noise)
        elif weighted.ess > Refining.ess_per_coefficient * n_coefficients(self.size):
            self._refine(weighted, current, noise)
        else:
            self._propose(self._despite_poor_weights(weighted, current), noise)

    def _propose(self, mixture: Mixture, noise: float) -> None:
        if not self.finished:
            mixture = replace(
                mixture,
                guard=Refining.refining if self._refinements else Refining.exploring,
                guards_axes=True,
            )
        proposal = adapted(
            self.kernel.blocks[0].proposal, self._counts, mixture, noise, floor=SHORTEST_NOISY_STEP
        )
        if self.finished:  # The last round's jumps were those of a poorer fit.
            least = MOST_INDEPENDENT * (self.slowest < Refining.walk_time + self.size)
        else:
            least = Refining.early_share if self._refinements < Refining.early_rounds else Refining.late_share
        proposal = replace(proposal, independent_share=max(proposal.independent_share, least))
        self.kernel = self.kernel.with_proposals([proposal])

    def _has_escaped(self) -> bool:
        """Whether the random walk has led the chain to where the mixture hardly proposes."""
        (trials, mixture), states = self._trials[-1], self.rounds[-1].points
        proposed, visited = (
            mixture.logpdf(trials.independent().points),
            mixture.logpdf(states[len(states) // 2 :]),
        )
        return len(proposed) > 0 and bool(np.median(visited) < np.quantile(proposed, Refining.escaped))

    def _quadratic(self, current: Mixture) -> Mixture:
        trials = Samples.join([trials for trials, _ in self._trials[-2:]])
        return gaussian_from_heights(trials.points, trials.log_densities, current, self._reparam)

    def _locating(self, weighted: WeightedTrials, current: Mixture, noise: float) -> Mixture:
        good = weighted.ess > Refining.good_weights * np.exp(-min(noise, 1)) * len(weighted.weights)
        self._is_near = (good and len(self.rounds) > 1) or len(self.rounds) >= Refining.most_regressions
        return self._quadratic(current)

    def _despite_poor_weights(self, weighted: WeightedTrials, current: Mixture) -> Mixture:
        enough = Refining.ess_per_coefficient * n_coefficients(self.size)
        states = self.recent_points()
        if (ess := len(states) / self.slowest) > max(weighted.ess, enough / 2):
            return fit_mixture(states, np.ones(len(states)), ess, current, reparam=self._reparam)
        return self._quadratic(current)

    def _refine(self, weighted: WeightedTrials, current: Mixture, noise: float) -> None:
        trials, weights, likely = weighted.trials, weighted.weights, weighted.weights > 0
        self._reparam = self.chain.target.reparam.best_for(trials.points[likely], weights[likely])
        mixture = fit_mixture(
            trials.points, weights, weighted.ess, current, trials.log_densities, self._reparam
        )
        log_mixture = mixture.logpdf(trials.points)
        shortfalls = np.where(weights > weights.mean(), trials.log_densities - log_mixture, -np.inf)
        self.sticky_points = trials.points[np.argsort(-shortfalls)]

        fit = Fit(mixture, Refining.optimism * weighted.time(log_mixture), self.chain.run_costs.sum())
        delayed = fit_delayed_acceptance(self.chain, self.kernel, weighted, mixture, self.rng) or fit
        if delayed.is_checked and delayed.time * delayed.cost < fit.time * fit.cost:
            fit = delayed
        # The chain's own figure is noisy, and is for the fit that this one replaces.
        if self.kernel.blocks[0].seeds_refreshed == ALL_SEEDS:
            self.slowest = min(fit.time, Refining.most_slowing * self.slowest)
        else:  # The prediction knows nothing of seeds that are held, which cut the noise but mix slowly.
            self.slowest = min(self.slowest, max(fit.time, self.slowest / 2))
        is_even = weights.max() / weights.sum() < Refining.surprising * np.exp(np.sqrt(noise))
        is_long = len(self.rounds[-1]) >= Refining.times_in_last_round * self.slowest
        self.finished |= delayed.is_checked and is_even and is_long
        if self.finished:
            self._propose(fit.mixture, noise)
            self.kernel = self.kernel.with_block(surrogate=fit.surrogate)
        else:  # The next round tests what the surrogate claims.
            self._propose(delayed.mixture, noise)
