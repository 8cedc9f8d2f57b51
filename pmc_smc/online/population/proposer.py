"""Proposals for the members of a cloud, fitted to the cloud.

Each half of the members proposes from a fit to the other half. A proposal fitted to the very points that it
moves would favour them, and narrow the cloud a little at every move.
"""

from dataclasses import dataclass

import numpy as np

from pmc_smc.mcmc.kernel.proposals import Mixture, effective_size, fit_mixture
from pmc_smc.online.population.cloud import Cloud
from pmc_smc.online.population.moments import moments


@dataclass(frozen=True)
class Guide:
    """Weighted points that say where to look. Nothing that is estimated depends on their being right."""

    positions: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, cloud: Cloud) -> Guide:
        return cls(cloud.members.position, cloud.weights.shares)


def fit(positions: np.ndarray, shares: np.ndarray) -> Mixture:
    positions, shares = positions[shares > 0], shares[shares > 0]
    mean, root = moments(positions, shares)
    return fit_mixture(positions, shares, effective_size(shares), Mixture.single(mean, root))


def draw_from(mixture: Mixture, count: int, rng: np.random.Generator) -> np.ndarray:
    weights, _, degrees, means, roots, _ = mixture.students
    chosen = rng.choice(len(weights), count, p=weights)
    points = rng.standard_normal((count, means.shape[1]))
    points *= np.sqrt(degrees[chosen] / rng.chisquare(degrees[chosen]))[:, None]
    for component, (mean, root) in enumerate(zip(means, roots, strict=True)):
        points[chosen == component] = mean + points[chosen == component] @ root.T
    return points


@dataclass(frozen=True)
class CloudProposer:
    mixtures: list[Mixture]  # For the first half of the members, and for the second.
    root: np.ndarray

    @classmethod
    def of(cls, guide: Guide) -> CloudProposer:
        positions, shares = guide.positions, guide.shares
        halves = list(zip(np.split(positions, 2), np.split(shares, 2), strict=True))[::-1]
        if any(half.sum() < 0.1 for _, half in halves):
            halves = [(positions, shares)] * 2
        return cls([fit(*half) for half in halves], moments(positions, shares)[1])

    def logpdf(self, positions: np.ndarray) -> np.ndarray:
        halves = zip(self.mixtures, np.split(positions, 2), strict=True)
        return np.concatenate([mixture.logpdf(half) for mixture, half in halves])

    def independent(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.concatenate([draw_from(mixture, count // 2, rng) for mixture in self.mixtures])

    def walk(self, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Steps of varied length, most of them shorter than would suit a Gaussian."""
        scales = 2.38 / np.sqrt(positions.shape[1]) * rng.lognormal(-0.3, 0.5, (len(positions), 1))
        return positions + scales * rng.standard_normal(positions.shape) @ self.root.T

    def mixed(
        self, positions: np.ndarray, walk_share: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which proposals are steps of the walk, and the proposals. The others are independent."""
        walks = rng.random(len(positions)) < walk_share
        return walks, np.where(walks[:, None], self.walk(positions, rng), self.independent(len(walks), rng))

    def jumps(self, steps: np.ndarray) -> np.ndarray:
        """The squared length of each step in standard deviations, for each dimension."""
        return np.square(np.linalg.solve(self.root, steps.T)).mean(axis=0)
