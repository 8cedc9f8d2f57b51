"""Refit a kernel's proposals after each round of warm-up, from the chain's own states."""

from dataclasses import replace

import numpy as np

from pmc_smc.mcmc.adaptation.climbing import STEP_IN_SDS
from pmc_smc.mcmc.adaptation.mode_fitting import refit_modes
from pmc_smc.mcmc.blocks import Block, Kernel
from pmc_smc.mcmc.chain import Chain
from pmc_smc.mcmc.mixing import autocorrelation_time
from pmc_smc.mcmc.proposals import Mixture, Multimodal, Proposal, fit_mixture, n_coefficients
from pmc_smc.mcmc.samples import Samples

HOPELESS_NOISE = 4.0  # No proposal makes up for this variance, so longer runs would only delay the warning.
LONGEST_ROUND = 40_000
MOST_INDEPENDENT = 0.94  # The rest of the moves walk, which frees a chain from a place that the fit lacks.
_TIMES_IN_LAST_ROUND = 25  # Autocorrelation times.


def _nominal_scale(size: int) -> float:
    return 2.38 / np.sqrt(max(size, 1))


def adapted(proposal: Proposal, counts: np.void, mixture: Mixture, noise: float, floor: float) -> Proposal:
    """Proposals from `mixture`, with the walk's scale and share set by what the last round achieved."""
    nominal, walks = _nominal_scale(len(proposal.root)), counts["walks"]
    # Noise caps acceptance however short the step, so the goal falls with it and the step has a floor.
    goal = 0.3 * np.exp(-0.5 * min(noise, 4))
    change = np.sqrt((counts["walk_accepted"] + 3 * goal) / (walks + 3) / goal)
    scale = float(np.clip(proposal.walk_scale * change, floor * nominal, 1.2 * nominal))
    walked = counts["walk_jumps"] / (walks + 1) + 1e-9
    leapt = counts["independent_jumps"] / (counts["independents"] + 1)
    share = float(np.clip(leapt**2 / (leapt**2 + walked**2), 0.05, MOST_INDEPENDENT))
    return Proposal(mixture.walk_root, scale, mixture, share)


class Fitter:
    """Run `kernel` for `round_length` sweeps and call `learn`, until `finished`."""

    def __init__(self, chain: Chain, kernel: Kernel, searched: Samples) -> None:
        self.chain, self.size = chain, max(len(block.coordinates) for block in kernel.blocks)
        self.rounds: list[Samples] = []
        self.located = self.finished = False
        self.slowest = 1.0  # The autocorrelation time, in sweeps.
        self.sticky_points = searched.points[:0]  # Where the fit falls furthest short, worst first.
        proposals = []
        for block in kernel.blocks:
            if isinstance(modes := block.proposal.mixture, Multimodal):
                scale = _nominal_scale(len(block.coordinates))
                proposals.append(Proposal(modes.walk_root, scale, modes, MOST_INDEPENDENT))
                continue
            root, mean = block.proposal.root / STEP_IN_SDS, searched.points[:, block.coordinates].mean(axis=0)
            mixture = Mixture.single(mean, root) if len(mean) else None
            proposals.append(Proposal(root, _nominal_scale(len(mean)), mixture, 0.2 * bool(mixture)))
        self.kernel = kernel.with_proposals(proposals)

    def round_length(self) -> int:
        if len(self.rounds) < 3:
            return 60 + 40 * self.size
        length = (150 + 50 * self.size) * 2 ** (len(self.rounds) - 3)
        return int(min(np.clip(_TIMES_IN_LAST_ROUND * self.slowest, length, 4 * length), LONGEST_ROUND))

    def struggles(self) -> bool:
        """Whether one block alone mixes worse than a random walk should, which noise may explain."""
        return len(self.kernel.blocks) == 1 and self.slowest > 10 * (1 + self.size)

    def go_on(self) -> None:
        """Ask for another round, because the last one ran on a much noisier filter."""
        self.finished, self.slowest = False, min(self.slowest, 4 * self.size)

    def recent_points(self) -> np.ndarray:
        return np.concatenate([states.points for states in self.rounds[len(self.rounds) // 2 :]])

    def learn(self, states: Samples, trials: Samples, noise: float) -> None:
        """`noise` is the variance of the log-likelihood estimate."""
        self.rounds.append(states)
        self.slowest = autocorrelation_time(states.points)
        self._fit_states(noise)
        refinements = len(self.rounds) - 3
        self.located = refinements >= 1
        settled = len(states.points) >= min(_TIMES_IN_LAST_ROUND * self.slowest, LONGEST_ROUND)
        self.finished = refinements >= 2 and (
            settled or noise > HOPELESS_NOISE or refinements >= (3 if noise > 0.5 else 5)
        )

    def _fit_states(self, noise: float) -> None:
        points = self.recent_points()
        kernel = replace(self.kernel, shear=self._shear(points))
        points = kernel.sheared(points)[:: 1 + len(points) // 4_000]
        pairs = zip(kernel.blocks, self.chain.blocks, strict=True)
        self.kernel = kernel.with_proposals([self._refitted(*pair, points, noise) for pair in pairs])

    def _refitted(self, block: Block, counts: np.void, points: np.ndarray, noise: float) -> Proposal:
        if block.proposal.mixture is None:
            return block.proposal
        own = points[:, block.coordinates]
        # A series' own parameters get one component: a panel has too many of them to fit more.
        worth = len(own) / autocorrelation_time(own)
        worth = min(worth, 11 * n_coefficients(own.shape[1])) if len(self.kernel.blocks) > 4 else worth
        if isinstance(block.proposal.mixture, Multimodal):
            mixture: Mixture = refit_modes(block.proposal.mixture, own)
        else:
            mixture = fit_mixture(own, np.ones(len(own)), worth, block.proposal.mixture)
        return adapted(
            block.proposal, counts, mixture, noise * bool(block.units), 0.4 if noise > 1.5 else 0.01
        )

    def _shear(self, points: np.ndarray) -> np.ndarray:
        kernel = self.kernel
        if not len(kernel.shared):
            return kernel.shear
        centred = points - points.mean(axis=0)
        shear = np.linalg.lstsq(centred[:, kernel.shared], centred)[0].T
        # Slopes that explain no more than chance would are shrunk away.
        explained = (centred[:, kernel.shared] @ shear.T).var(axis=0) / (centred.var(axis=0) + 1e-300)
        chance = len(kernel.shared) * autocorrelation_time(points[:, kernel.shared]) / len(points)
        shear *= np.clip(1 - min(chance, 0.2) / (explained + 1e-12), 0, 1)[:, None]
        shear[kernel.shared] = 0
        for block in kernel.blocks:
            if isinstance(block.proposal.mixture, Multimodal):  # Its modes were found without a shear.
                shear[block.coordinates] = 0
        return np.ascontiguousarray(shear)
