"""Propose the end of a short chain on the corrected moment filter (Liu 2001, surrogate transitions).

Each of its steps is reversible for the surrogate density s, so the proposal ratio is s(start) / s(end). The
particle estimate then decides, and the posterior is exact however poor s is. Where s is good, each filter
run judges a nearly independent draw.
"""

import math
from dataclasses import dataclass

import numpy as np

from pmc_smc.mcmc.kernel.proposals import Mixture
from pmc_smc.mcmc.screening.correction import Correction, corrected
from pmc_smc.mcmc.screening.surface import MomentSurface
from pmc_smc.mcmc.settings.screening import Screening
from pmc_smc.mcmc.target import Target


@dataclass(frozen=True)
class Screen:
    mixture: Mixture
    correction: Correction | None
    steps: int  # On the surrogate, in a proposal.


def draw(mixture: Mixture, count: int, rng: np.random.Generator) -> np.ndarray:
    """From a mixture that has no reparameterisation."""
    weights, _, degrees, means, roots, _ = mixture.students
    picks = rng.choice(len(weights), count, p=weights)
    stretches = np.sqrt(degrees[picks] / rng.chisquare(degrees[picks]))
    return (
        means[picks] + np.matvec(roots[picks], rng.standard_normal(means[picks].shape)) * stretches[:, None]
    )


class Screener:
    """Makes the proposals of a `Screen`, for a block that holds every coordinate."""

    def __init__(self, screen: Screen, target: Target) -> None:
        self._screen, self._surface = screen, MomentSurface(target)
        self._walk = screen.mixture.walk_root * (Screening.walk_scale / math.sqrt(target.size))
        self.cost = screen.steps * self._surface.cost()  # Rough nanoseconds for a proposal.

    def _heights(self, points: np.ndarray) -> list[float]:
        return np.asarray(corrected(points, self._surface.table(points), self._screen.correction)).tolist()

    @np.errstate(all="ignore")
    def propose(self, position: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """A position, and the log of the proposal ratio."""
        mixture, steps = self._screen.mixture, self._screen.steps
        walks = rng.standard_normal((steps, len(position))) @ self._walk.T
        if rng.random() < Screening.blind_share:
            return position + Screening.blind_scale * walks[0], 0.0
        is_walk = rng.random(steps) < Screening.walk_share
        draws = draw(mixture, int(np.sum(~is_walk)), rng)
        first, *heights = self._heights(np.vstack([position, draws]))  # At once, so that threads share them.
        point, height, drawn = position, first, zip(draws, heights, mixture.logpdf(draws), strict=True)
        for walk, walks_now in zip(walks, is_walk, strict=True):
            if walks_now:
                (reached,), log_ratio = self._heights((tried := point + walk)[None]), 0.0
            else:
                tried, reached, log_source = next(drawn)
                log_ratio = mixture.logpdf(point[None])[0] - log_source
            if reached - height + log_ratio > -rng.standard_exponential():
                point, height = tried, reached
        return point, first - height if first > -math.inf else -math.inf
