"""Refit a kernel's proposals after each round of warm-up.

Where one block moves everything against a fixed target, every proposal tells something: first a quadratic
is regressed on their log densities, then a mixture is fitted to them by importance weights. Where the
target shifts under a block, only the chain's own states are used.
"""

from dataclasses import replace

import numpy as np

from pmc_smc.kernels.chain_records import Move
from pmc_smc.sampling.blocks import ALL_SEEDS, Block, Kernel
from pmc_smc.sampling.chain import Chain, Samples
from pmc_smc.sampling.proposals import (
    Mixture,
    Proposal,
    effective_size,
    fit_mixture,
    fit_quadratic,
    n_coefficients,
)

_STEP_IN_SDS = 3.0  # The length of a search step that is accepted a third of the time.
_FEW, _MOST_REGRESSED, _MOST_REGRESSIONS, _MOST_RELOCATIONS = 6, 40, 7, 8
_GOOD_WEIGHTS, _EXPLORING = 0.15, 0.4
HOPELESS_NOISE = 4.0  # No proposal makes up for this variance, so longer runs would only delay the warning.
_SURPRISING = 0.012
_IN_SAMPLE_OPTIMISM = 1.9
_LONGEST_ROUND = 40_000
_TIMES_IN_LAST_ROUND = 25  # Autocorrelation times.


def autocorrelation_time(points: np.ndarray) -> float:
    """The longest integrated autocorrelation time among the columns, by Geyer's initial positive sequence."""
    n = len(points)
    centred = points - points.mean(axis=0)
    if not centred.size:
        return 1.0
    covariances = np.fft.irfft(np.abs(np.fft.rfft(centred, 2 * n, axis=0)) ** 2, axis=0)[: n - n % 2]
    if not np.all(covariances[0] > 0):
        return float(n)
    pairs = np.minimum.accumulate(np.maximum(covariances[::2] + covariances[1::2], 0), axis=0)
    return float(max(1.0, np.max(2 * pairs.sum(axis=0) / covariances[0] - 1)))


def _independent_time(log_ratios: np.ndarray, weights: np.ndarray) -> float:
    """An independent sampler's autocorrelation time, from the log of target over proposal at weighted points.

    A state with ratio r is left with probability a = E[min(1 / r, 1 / r')] over the target, and so
    counts (2 - a) / a times.
    """
    kept = weights > 1e-6 * weights.max()
    order = np.argsort(log_ratios[kept])
    inverses, shares = np.exp(-log_ratios[kept][order]), weights[kept][order]
    shares = shares / shares.sum()
    leaving = inverses * np.cumsum(shares) + np.cumsum((shares * inverses)[::-1])[::-1] - shares * inverses
    return float(shares @ (2 / np.minimum(leaving, 1) - 1))


def _nominal_scale(size: int) -> float:
    return 2.38 / np.sqrt(max(size, 1))


class Fitter:
    """Call `learn` with each round's states and trials, until `finished`."""

    def __init__(self, chain: Chain, kernel: Kernel, searched: Samples) -> None:
        self.chain, self.size = chain, max(len(block.coordinates) for block in kernel.blocks)
        self.fixed_target = (
            len(kernel.blocks) == 1 and not chain.target.context and self.size <= _MOST_REGRESSED
        )
        self.rounds: list[tuple[Samples, Samples, Mixture]] = []
        self.located = self.finished = False
        self.refinements, self.slowest = 0, 1.0
        self._searched, self._relocations = searched.points, 0
        self._surprise = 0.0  # The largest share of the importance weight that one point has, noise aside.
        self.sticky_points = searched.points[:0]  # Where the fit falls furthest short, worst first.
        proposals = []
        for block in kernel.blocks:
            root, mean = (
                block.proposal.root / _STEP_IN_SDS,
                searched.points[:, block.coordinates].mean(axis=0),
            )
            mixture = Mixture.single(mean, root) if len(mean) else None
            share = 0.0 if mixture is None else 0.7 if self.fixed_target else 0.2
            proposals.append(Proposal(root, _nominal_scale(len(mean)), mixture, share))
        self.kernel = kernel.with_proposals(proposals)

    def round_length(self) -> int:
        if not self.located:
            return 60 + (3 * n_coefficients(self.size) if self.fixed_target else 40 * self.size)
        stretch = 1.5 if self.fixed_target and self.refinements < 3 else 4  # Early on, a refit helps more.
        length = (150 + 50 * self.size) * (1.4 if self.fixed_target else 2) ** self.refinements
        return int(
            min(max(length, min(_TIMES_IN_LAST_ROUND * self.slowest, stretch * length)), _LONGEST_ROUND)
        )

    def struggles(self) -> bool:
        """Whether one block alone mixes worse than a random walk should, which noise may explain."""
        return len(self.kernel.blocks) == 1 and self.slowest > 10 * (1 + self.size)

    def go_on(self) -> None:
        """Ask for another round, because the last one ran on a much noisier filter."""
        self.finished, self.slowest = False, min(self.slowest, 4 * self.size)

    def recent_points(self) -> np.ndarray:
        return np.concatenate([states.points for states, _, _ in self.rounds[len(self.rounds) // 2 :]])

    def learn(self, states: Samples, trials: Samples, noise: float) -> None:
        """`noise` is the variance of the log-likelihood estimate."""
        kernel = self.kernel
        self.rounds.append((states, trials, kernel.blocks[0].proposal.mixture))  # type: ignore[arg-type]
        if self.fixed_target and self._relocations < _MOST_RELOCATIONS and self._has_escaped():
            return self._relocate(states.points[len(states.points) // 2 :], noise)
        self.slowest, was_located = autocorrelation_time(states.points), self.located
        mixtures = [self._from_trials(noise)] if self.fixed_target else [None] * len(kernel.blocks)
        if mixtures[0] is None:
            points = self.recent_points()
            self.kernel = kernel = replace(kernel, shear=self._shear(points))
            mixtures = [self._from_states(block, kernel.sheared(points)) for block in kernel.blocks]
            self.located = self.located or len(self.rounds) >= 3
        self.refinements += was_located
        long_enough = len(states.points) >= min(_TIMES_IN_LAST_ROUND * self.slowest, _LONGEST_ROUND)
        settled = long_enough and self._surprise < _SURPRISING
        self.finished = self.refinements >= 2 and (
            settled or noise > HOPELESS_NOISE or self.refinements >= (3 if noise > 0.5 else 5)
        )
        parts = zip(kernel.blocks, self.chain.blocks, mixtures, strict=True)
        self.kernel = kernel.with_proposals([self._proposal(*part, noise) for part in parts])

    def _has_escaped(self) -> bool:
        """Whether the random walk has led the chain to where the mixture hardly proposes."""
        states, trials, mixture = self.rounds[-1]
        proposed = mixture.logpdf(trials.points[trials.kinds == Move.INDEPENDENT])
        visited = mixture.logpdf(states.points[len(states.points) // 2 :])
        return len(proposed) > 0 and bool(np.median(visited) < np.quantile(proposed, 0.08))

    def _relocate(self, points: np.ndarray, noise: float) -> None:
        """Start again around `points`: old proposals cannot tell of a place they never reached."""
        worth = min(len(points) / autocorrelation_time(points), 3 * n_coefficients(self.size))
        mean, root = fit_mixture(points, np.ones(len(points)), 2 + worth, self.rounds[-1][2]).overall()
        self.rounds, self._searched, self._relocations = [], points, self._relocations + 1
        self.located, self.refinements, self.slowest = False, 0, 1.0
        proposal = self._proposal(
            self.kernel.blocks[0], self.chain.blocks[0], Mixture.single(mean, root), noise
        )
        self.kernel = self.kernel.with_proposals([proposal])

    def _from_trials(self, noise: float) -> Mixture | None:
        current, (points, weights, heights) = (
            self.rounds[-1][2],
            self._weighted(2 + self.refinements if self.located else 1),
        )
        worth = effective_size(weights) if weights.any() else 0.0
        self._surprise = weights.max() / weights.sum() / np.exp(np.sqrt(noise)) if worth else 1.0
        if self.located and worth > 4 * n_coefficients(self.size):
            fitted = fit_mixture(points, weights, worth, current, heights)
            shortfalls = heights - fitted.logpdf(points)
            self.sticky_points = points[np.argsort(np.where(weights > weights.mean(), -shortfalls, np.inf))]
            if self.kernel.blocks[0].seeds_refreshed == ALL_SEEDS:
                # The chain's own figure is noisy, and is for the fit that this one replaces.
                predicted = _IN_SAMPLE_OPTIMISM * _independent_time(shortfalls, weights)
                self.slowest = min(predicted, 3 * self.slowest)
            return fitted
        if self.located and worth and self.size <= _FEW:
            # A few points hold all the weight. Fit the best ones as equals, which leads the next round there.
            enough = 4 * n_coefficients(self.size)
            evened = np.minimum(weights, np.sort(weights[weights > 0])[-enough:][0])
            return fit_mixture(points, evened, min(enough, effective_size(evened)), current)
        states = self.recent_points()
        if self.located and len(states) / self.slowest > max(worth, 2 * n_coefficients(self.size)):
            return None
        trials = Samples.join([trials for _, trials, _ in self.rounds[-2:]])
        fitted = fit_quadratic(trials.points, trials.log_densities, current)
        good = worth > _GOOD_WEIGHTS * np.exp(-min(noise, 1)) * len(weights)
        self.located = (
            self.located or (good and len(self.rounds) > 1) or len(self.rounds) >= _MOST_REGRESSIONS
        )
        if not self.located or self.refinements:
            return fitted
        # A quadratic follows the peak. Where the chain has been tells of the rest.
        visited = np.concatenate([self._searched, *(states.points for states, _, _ in self.rounds)])
        spread = fit_mixture(visited, np.ones(len(visited)), 3 * n_coefficients(self.size), fitted)
        means, roots = (
            np.vstack([fitted.means, spread.means]),
            np.concatenate([fitted.roots, 1.3 * spread.roots]),
        )
        share = 1.5 / (1 + self.size)
        return Mixture(np.array([1 - share, share]), means, roots)

    def _weighted(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The last rounds' independent proposals, their weights against the mixture of all that made them,
        and the normalised log density of the target there."""
        kept = [
            (trials, trials.kinds == Move.INDEPENDENT, mixture) for _, trials, mixture in self.rounds[-count:]
        ]
        points = np.concatenate([trials.points[chosen] for trials, chosen, _ in kept])
        heights = np.concatenate([trials.log_densities[chosen] for trials, chosen, _ in kept])
        if not np.isfinite(heights).any():
            return points, np.zeros(len(points)), heights
        sources = [
            np.log(chosen.sum()) + mixture.logpdf(points) for _, chosen, mixture in kept if chosen.any()
        ]
        log_weights = heights - np.logaddexp.reduce(sources)
        weights = np.exp(log_weights - log_weights.max())
        weights = np.minimum(weights, weights.mean() * np.sqrt(len(weights)))
        return points, weights, heights - log_weights.max() - np.log(weights.sum())

    def _from_states(self, block: Block, points: np.ndarray) -> Mixture | None:
        if block.proposal.mixture is None:
            return None
        own = points[:: 1 + len(points) // 4_000, block.coordinates]
        # A series' own parameters get one component: a panel has too many of them to fit more.
        worth = len(own) / autocorrelation_time(own)
        worth = min(worth, 11 * n_coefficients(own.shape[1])) if len(self.kernel.blocks) > 4 else worth
        return fit_mixture(own, np.ones(len(own)), worth, block.proposal.mixture)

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
        return np.ascontiguousarray(shear)

    def _proposal(self, block: Block, counts: np.void, mixture: Mixture | None, noise: float) -> Proposal:
        if mixture is None:
            return block.proposal
        nominal, walks = _nominal_scale(len(block.coordinates)), counts["walks"]
        # Noise caps acceptance however short the step, so the goal falls with it and the step has a floor.
        goal = 0.3 * np.exp(-0.5 * min(noise, 4)) if len(block.units) else 0.3
        change = np.sqrt((counts["walk_accepted"] + 3 * goal) / (walks + 3) / goal)
        floor = 0.4 if noise > 1.5 or self.fixed_target else 0.01
        scale = float(np.clip(block.proposal.walk_scale * change, floor * nominal, 1.2 * nominal))
        walked = counts["walk_jumps"] / (walks + 1) + 1e-9
        leapt = counts["independent_jumps"] / (counts["independents"] + 1)
        share = float(np.clip(leapt**2 / (leapt**2 + walked**2), 0.05, 0.92))
        if self.fixed_target and not self.finished:
            mixture = replace(mixture, guard=_EXPLORING if self.refinements < 1 else 0.25)
            share = max(
                share, 0.5 if self.refinements < 2 else 0.2
            )  # They are what the next fit learns from.
        return Proposal(mixture.overall()[1], scale, mixture, share)
