"""Weighted draws from the corrected surrogate, and the mixture that is fitted to them.

This is adaptive multiple importance sampling (Cornuet, Marin, Mira and Robert 2012). A new correction only
changes the weights, so the draws are used again.
"""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from pmc_smc.mcmc.kernel.proposals import Mixture, Multimodal, effective_size, fit_mixture
from pmc_smc.mcmc.loop.chain_records import Move
from pmc_smc.mcmc.samples import Samples, WeightedTrials
from pmc_smc.mcmc.screening.climbing import Top
from pmc_smc.mcmc.screening.correction import Correction
from pmc_smc.mcmc.screening.proposal import draw
from pmc_smc.mcmc.screening.surface import MomentSurface
from pmc_smc.mcmc.settings.screening import Correcting, Pooling


class Pool:
    def __init__(self, surface: MomentSurface, tops: Sequence[Top], rng: np.random.Generator) -> None:
        self._surface, self._rng, self._size = surface, rng, len(tops[0].point)
        modes = [Mixture.single(top.point, top.root) for top in tops]
        self.mixture = Multimodal.of(modes, np.ones(len(tops)))
        self.correction = Correction.none(self._size)
        self._rounds = deque[tuple[np.ndarray, np.ndarray, Mixture]](maxlen=Pooling.kept_rounds)
        self.anchor: Callable[[np.ndarray], np.ndarray | float] = lambda _: 0.0  # A further log density.
        self.forget_runs()
        self._add_round()

    def forget_runs(self) -> None:
        self._judged, self._gaps = np.empty((0, self._size)), np.empty(0)

    @np.errstate(all="ignore")
    def correct(self, points: np.ndarray, log_densities: np.ndarray) -> float:
        """Learn from filter runs. Gives the variance that the last correction left: infinity if many fail."""
        heights = self._surface.heights(points)
        is_known, gaps = heights > -np.inf, log_densities - heights
        if np.isfinite(gaps).mean() < Correcting.least_finite:
            return np.inf
        points, gaps = points[is_known], gaps[is_known]
        errors = gaps - self.correction(points)
        errors -= np.median(errors)
        # A run that is far too low is only rejected.
        errors = np.maximum(errors, -Correcting.outlying * np.median(np.abs(errors)))
        self._judged, self._gaps = np.vstack([self._judged, points]), np.append(self._gaps, gaps)
        self.correction = Correction.fit(self._judged, self._gaps, *self.mixture.overall(), len(points))
        return float(errors.var())

    @np.errstate(all="ignore")
    def refine(self, ess: float) -> None:
        """Refit the mixture, with new rounds until the draws are worth `ess` independent ones."""
        for _ in range(Pooling.kept_rounds):
            if self._refit() > ess:
                return
            self._add_round()
        self._refit()

    def _add_round(self) -> None:
        points = draw(self.mixture, Pooling.draws + Pooling.draws_per_coordinate * self._size, self._rng)
        self._rounds.append((points, self._surface.heights(points), self.mixture))

    def _refit(self) -> float:
        """Gives the draws' ESS."""

        def corrected(points: np.ndarray, heights: np.ndarray) -> Samples:
            heights = heights + self.correction(points) + self.anchor(points)
            return Samples(
                np.column_stack([points, heights, heights, np.full(len(points), Move.INDEPENDENT)])
            )

        self.weighted = WeightedTrials.of([(corrected(*drawn), source) for *drawn, source in self._rounds])
        trials, log_weights = self.weighted.trials, self.weighted.log_weights
        owners, modes, masses = self.mixture.owners(trials.points), list(self.mixture.modes), []
        self._chances = np.zeros(len(trials))
        for index, mode in enumerate(modes):
            own = np.flatnonzero((owners == index) & (log_weights > -np.inf))
            masses.append(np.logaddexp.reduce(log_weights[own], initial=-np.inf))
            if len(own):
                weights = _tempered(log_weights[own], Pooling.least_ess_per_coordinate * (1 + self._size))
                points, heights = trials.points[own], trials.log_densities[own]
                modes[index] = fit_mixture(points, weights, effective_size(weights), mode, heights)
                self._chances[own] = weights / weights.sum()
        shares = np.fmax(np.exp(np.array(masses) - max(masses)), Pooling.least_share)
        self._chances *= shares[owners] ** Pooling.share_power
        self.mixture = Multimodal.of(modes, shares)
        return self.weighted.ess

    def points(self, count: int) -> np.ndarray:
        """Roughly from the corrected surrogate, with more from its small modes, which it may underrate."""
        keys = self._chances / self._rng.standard_exponential(len(self._chances))
        return self.weighted.trials.points[self._rng.permutation(np.argsort(-keys)[:count])]


def is_poor_fit(misfit: float, size: int) -> bool:
    """`misfit` is the variance of the corrected surrogate's error, less the filters' noise."""
    return misfit > Correcting.poor_fit + Correcting.poor_fit_per_coordinate * size


def _tempered(log_weights: np.ndarray, ess: float) -> np.ndarray:
    """Truncated weights, flattened until they are worth `ess` draws, lest a fit collapse on a few."""
    for power in Pooling.powers:
        weights = np.exp(power * (log_weights - log_weights.max()))
        if effective_size(weights := np.minimum(weights, weights.mean() * len(weights) ** 0.5)) > ess:
            break
    return weights
