"""Refit a kernel's proposals after each round of warm-up, from the chain's own states."""

from dataclasses import replace

import numpy as np

from pmc_smc.mcmc.adaptation.climbing import STEP_IN_SDS
from pmc_smc.mcmc.adaptation.mode_fitting import refit_modes
from pmc_smc.mcmc.chain import Chain
from pmc_smc.mcmc.kernel.blocks import Block, Kernel
from pmc_smc.mcmc.kernel.proposals import BlockProposal, Mixture, Multimodal, fit_mixture, n_coefficients
from pmc_smc.mcmc.mixing import autocorrelation_time
from pmc_smc.mcmc.samples import Samples
from pmc_smc.mcmc.settings.fitting import Adapting

HOPELESS_NOISE = 4.0  # No proposal makes up for this variance, so longer runs would only delay the warning.
LONGEST_ROUND = 40_000  # Sweeps. It bounds warm-up where nothing mixes.
MOST_INDEPENDENT = 0.94  # The rest of the moves walk, which frees a chain from a place that the fit lacks.
# Bounds on the walk's scale, over the one that suits a Gaussian. Under much noise no shorter step helps.
SHORTEST_NOISY_STEP, _SHORTEST_STEP, _LONGEST_STEP = 0.4, 0.01, 1.2


def refining_round(size: int) -> int:
    """The sweeps in the first round after the posterior is located."""
    return Adapting.refining_round + Adapting.refining_per_coordinate * size


def most_refinements(noise: float) -> int:
    """Rounds after the posterior is located. The more noise, the less a better fit gains."""
    return Adapting.most_refinements[0 if noise > HOPELESS_NOISE else 1 if noise > Adapting.some_noise else 2]


def _nominal_scale(size: int) -> float:
    """The random walk's best scale on a Gaussian."""
    return 2.38 / np.sqrt(max(size, 1))


def adapted(
    proposal: BlockProposal, counts: np.void, mixture: Mixture, noise: float, floor: float
) -> BlockProposal:
    """Proposals from `mixture`, with the walk's scale and share set by what the last round achieved."""
    nominal, walks = _nominal_scale(len(proposal.root)), counts["walks"]
    # Noise caps acceptance however short the step, so the goal falls with it and the step has a floor.
    goal = Adapting.walk_acceptance * np.exp(-min(noise, HOPELESS_NOISE) / 2)
    change = np.sqrt(
        (counts["walk_accepted"] + Adapting.prior_walks * goal) / (walks + Adapting.prior_walks) / goal
    )
    scale = float(np.clip(proposal.walk_scale * change, floor * nominal, _LONGEST_STEP * nominal))
    walked = counts["walk_jumps"] / (walks + 1) + 1e-9
    leapt = counts["independent_jumps"] / (counts["independents"] + 1)
    most = Adapting.most_jumps if isinstance(mixture, Multimodal) else MOST_INDEPENDENT
    share = float(np.clip(leapt**2 / (leapt**2 + walked**2), Adapting.least_independent, most))
    return BlockProposal(mixture.walk_root, scale, mixture, share)


class Fitter:
    """Run `kernel` for `round_length` sweeps and call `learn`, until `finished`."""

    def __init__(self, chain: Chain, kernel: Kernel, searched: Samples) -> None:
        self.chain, self.size = chain, max(len(block.coordinates) for block in kernel.blocks)
        self.rounds: list[Samples] = []
        self.located = self.finished = False
        self.is_lost = False  # The chain has gone where the fit does not reach.
        self.slowest = 1.0  # The autocorrelation time, in sweeps.
        self.sticky_points = searched.points[:0]  # Where the fit falls furthest short, worst first.
        proposals = []
        for block in kernel.blocks:
            if isinstance(modes := block.proposal.mixture, Multimodal):
                scale = _nominal_scale(len(block.coordinates))
                proposals.append(BlockProposal(modes.walk_root, scale, modes, Adapting.most_jumps))
                continue
            root, mean = block.proposal.root / STEP_IN_SDS, searched.points[:, block.coordinates].mean(axis=0)
            mixture = Mixture.single(mean, root) if len(mean) else None
            proposals.append(
                BlockProposal(
                    root, _nominal_scale(len(mean)), mixture, Adapting.first_independent * bool(mixture)
                )
            )
        self.kernel = kernel.with_proposals(proposals)

    def round_length(self) -> int:
        if len(self.rounds) < Adapting.locating_rounds:
            return Adapting.locating_round + Adapting.locating_per_coordinate * self.size
        length = refining_round(self.size) * 2 ** (len(self.rounds) - Adapting.locating_rounds)
        return int(
            min(
                np.clip(Adapting.times_in_last_round * self.slowest, length, Adapting.most_stretch * length),
                LONGEST_ROUND,
            )
        )

    def struggles(self) -> bool:
        """Whether one block alone mixes worse than a random walk should, which noise may explain."""
        return len(self.kernel.blocks) == 1 and self.slowest > Adapting.walk_time * (1 + self.size)

    def go_on(self) -> None:
        """Ask for another round, because the last one ran on a much noisier filter."""
        self.finished, self.slowest = False, min(self.slowest, Adapting.time_on_a_quieter_filter * self.size)

    def recent_points(self) -> np.ndarray:
        return np.concatenate([states.points for states in self.rounds[len(self.rounds) // 2 :]])

    def learn(self, states: Samples, trials: Samples, noise: float) -> None:
        """`noise` is the variance of the log-likelihood estimate."""
        self.rounds.append(states)
        self.slowest = autocorrelation_time(states.points)
        rise = np.median(states.logliks) - np.median(self.rounds[0].logliks)
        self.is_lost = bool(rise > Adapting.missed_mode + self.chain.target.size + noise)
        self._fit_states(noise)
        refinements = len(self.rounds) - Adapting.locating_rounds
        self.located = refinements >= 1
        settled = len(states.points) >= min(Adapting.times_in_last_round * self.slowest, LONGEST_ROUND)
        self.finished = refinements >= 2 and (settled or refinements >= most_refinements(noise))

    def _fit_states(self, noise: float) -> None:
        points = self.recent_points()
        kernel = replace(self.kernel, shear=self._shear(points))
        points = kernel.sheared(points)[:: 1 + len(points) // Adapting.most_fitted]
        pairs = zip(kernel.blocks, self.chain.blocks, strict=True)
        self.kernel = kernel.with_proposals([self._refitted(*pair, points, noise) for pair in pairs])

    def _refitted(self, block: Block, counts: np.void, points: np.ndarray, noise: float) -> BlockProposal:
        if block.proposal.mixture is None:
            return block.proposal
        own = points[:, block.coordinates]
        # A series' own parameters get few components: a panel has too many of them to fit more.
        ess = len(own) / autocorrelation_time(own)
        ess = (
            min(ess, Adapting.panel_ess * n_coefficients(own.shape[1]))
            if len(self.kernel.blocks) > Adapting.many_blocks
            else ess
        )
        if isinstance(block.proposal.mixture, Multimodal):
            # Importance sampling has fitted a fixed target better than these states could.
            is_fixed = len(self.kernel.blocks) == 1 and not self.chain.target.context
            mixture: Mixture = (
                block.proposal.mixture if is_fixed else refit_modes(block.proposal.mixture, own)
            )
        else:
            mixture = fit_mixture(own, np.ones(len(own)), ess, block.proposal.mixture)
        floor = SHORTEST_NOISY_STEP if noise > Adapting.much_noise else _SHORTEST_STEP
        return adapted(block.proposal, counts, mixture, noise * bool(block.units), floor)

    def _shear(self, points: np.ndarray) -> np.ndarray:
        kernel = self.kernel
        if not len(kernel.shared):
            return kernel.shear
        centred = points - points.mean(axis=0)
        shear = np.linalg.lstsq(centred[:, kernel.shared], centred)[0].T
        # Slopes that explain no more than chance would are shrunk away.
        explained = (centred[:, kernel.shared] @ shear.T).var(axis=0) / (centred.var(axis=0) + 1e-300)
        chance = len(kernel.shared) * autocorrelation_time(points[:, kernel.shared]) / len(points)
        shear *= np.clip(1 - min(chance, Adapting.most_shrinkage) / (explained + 1e-12), 0, 1)[:, None]
        shear[kernel.shared] = 0
        for block in kernel.blocks:
            if isinstance(block.proposal.mixture, Multimodal):  # Its modes were found without a shear.
                shear[block.coordinates] = 0
        return np.ascontiguousarray(shear)
