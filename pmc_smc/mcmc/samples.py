"""What warm-up records of a chain."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pmc_smc.mcmc.kernel.proposals import Mixture, effective_size
from pmc_smc.mcmc.loop.chain_records import SAMPLE_TAIL, Move
from pmc_smc.mcmc.mixing import independent_time


@dataclass(frozen=True)
class Samples:
    """States or proposals, a row each."""

    table: np.ndarray

    @classmethod
    def join(cls, parts: Sequence[Samples]) -> Samples:
        return cls(np.concatenate([part.table for part in parts]))

    def __len__(self) -> int:
        return len(self.table)

    @property
    def points(self) -> np.ndarray:
        return self.table[:, :-SAMPLE_TAIL]

    @property
    def log_densities(self) -> np.ndarray:
        return self.table[:, -3]

    @property
    def logliks(self) -> np.ndarray:
        return self.table[:, -2]

    def of(self, coordinates: np.ndarray) -> Samples:
        """The same, with only these coordinates of each point."""
        return Samples(np.hstack([self.points[:, coordinates], self.table[:, -SAMPLE_TAIL:]]))

    def independent(self) -> Samples:
        """The proposals that came from the mixture."""
        return Samples(self.table[self.table[:, -1] == Move.INDEPENDENT])


@dataclass(frozen=True)
class WeightedTrials:
    """Independent proposals, the log density of all the mixtures that made them, and their weights."""

    trials: Samples
    log_source: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, rounds: Sequence[tuple[Samples, Mixture]]) -> WeightedTrials:
        drawn = [(trials.independent(), mixture) for trials, mixture in rounds]
        trials = Samples.join([own for own, _ in drawn])
        if not np.isfinite(trials.log_densities).any():
            return cls(trials, *np.zeros((2, len(trials))))
        sources = [np.log(len(own)) + mixture.logpdf(trials.points) for own, mixture in drawn if len(own)]
        log_source = np.logaddexp.reduce(sources)
        log_weights = trials.log_densities - log_source
        weights = np.exp(log_weights - log_weights.max())
        return cls(trials, log_source, np.minimum(weights, weights.mean() * np.sqrt(len(weights))))

    @property
    def log_weights(self) -> np.ndarray:
        """Not truncated, as `weights` are."""
        return np.fmax(self.trials.log_densities - self.log_source, -np.inf)

    @property
    def ess(self) -> float:
        """In independent draws."""
        return effective_size(self.weights) if self.weights.any() else 0.0

    def time(self, log_proposal: np.ndarray) -> float:
        """The autocorrelation time that an independent proposal with these log densities would give."""
        log_target = np.log(self.weights + 1e-300) + self.log_source
        return independent_time(log_target, log_proposal, self.log_source)

    def level(self, log_proposal: np.ndarray) -> float:
        """How far the log density lies above the proposal's, on average over the posterior."""
        likely = self.weights > 0
        return np.average((self.trials.log_densities - log_proposal)[likely], weights=self.weights[likely])
