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
from pmc_smc.mcmc.screening.correction import Correction, corrected
from pmc_smc.mcmc.screening.proposal import draw
from pmc_smc.mcmc.screening.surface import MomentSurface, total
from pmc_smc.mcmc.settings.screening import Correcting, Pooling


class Pool:
    def __init__(self, surface: MomentSurface, tops: Sequence[Top], rng: np.random.Generator) -> None:
        self._surface, self._rng, self._size = surface, rng, len(tops[0].point)
        modes = [Mixture.single(top.point, top.root) for top in tops]
        self.mixture = Multimodal.of(modes, np.ones(len(tops)))
        self.correction: Correction | None = None
        self._rounds = deque[tuple[np.ndarray, np.ndarray, Mixture]](maxlen=Pooling.kept_rounds)
        self.anchor: Callable[[np.ndarray], np.ndarray | float] = lambda _: 0.0  # A further log density.
        self.forget_runs()
        self._add_round()

    def forget_runs(self) -> None:
        self._runs: list[tuple[np.ndarray, ...]] = []  # Each round's points, terms and gaps.

    @np.errstate(all="ignore")
    def correct(self, points: np.ndarray, log_densities: np.ndarray) -> float:
        """Learn from filter runs. Gives the variance that the last correction left: infinity if many fail."""
        terms = self._surface.table(points)
        is_known, gaps = total(terms) > -np.inf, log_densities - total(terms)
        if np.isfinite(gaps).mean() < Correcting.least_finite:
            return np.inf
        self._runs.append((points[is_known], terms[is_known], gaps[is_known]))
        errors = (log_densities - corrected(points, terms, self.correction))[is_known]
        errors -= np.median(errors)
        # A run that is far too low is only rejected.
        errors = np.maximum(errors, -Correcting.outlying * np.median(np.abs(errors)))
        points, terms, gaps = map(np.concatenate, zip(*self._runs, strict=True))
        self.correction = Correction.fit(points, terms, gaps, self.mixture.overall(), len(errors))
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
        self._rounds.append((points, self._surface.table(points), self.mixture))

    def _refit(self) -> float:
        """Gives the draws' ESS."""

        def trials_of(points: np.ndarray, terms: np.ndarray) -> Samples:
            heights = corrected(points, terms, self.correction) + self.anchor(points)
            return Samples(
                np.column_stack([points, heights, heights, np.full(len(points), Move.INDEPENDENT)])
            )

        self.weighted = WeightedTrials.of([(trials_of(*drawn), source) for *drawn, source in self._rounds])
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

    def step_time(self, longest: float) -> float:
        """The autocorrelation time of independent proposals from the mixture, with no stay over `longest`."""
        weighted = self.weighted
        log_ratios = weighted.trials.log_densities - self.mixture.logpdf(weighted.trials.points)
        log_mass = np.logaddexp.reduce(weighted.log_weights)  # The source's density counts all the draws.
        stays = np.exp(np.fmin(log_ratios - log_mass, np.log(longest)))
        return 2 * max(1.0, float(np.average(stays, weights=weighted.weights))) - 1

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
