"""What a climb tells of one mode of a block: its peak, and roughly its shape and its mass."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pmc_smc.mcmc.adaptation.climbing import STEP_IN_SDS, Climb
from pmc_smc.mcmc.settings.search import Exploring


@dataclass(frozen=True, eq=False)
class Mode:
    climb: Climb
    coordinates: np.ndarray
    steps: np.ndarray  # The climb's last steps in these coordinates, one a column.
    peak: np.ndarray
    height: float
    noise: float  # The sd of the log-likelihood estimate at the peak.
    shrinkage: np.ndarray | float = 1.0  # Of the columns of `root`, if the climb hopped to another mode.

    @cached_property
    def points(self) -> np.ndarray:
        return self.climb.states.points[:, self.coordinates]

    @cached_property
    def root(self) -> np.ndarray:
        """A square root of the covariance, from the climb's steps and from its states."""
        centred = (self.points - self.points.mean(axis=0)) / np.sqrt(len(self.points))
        scale = self.shrinkage / np.sqrt(2)
        return np.linalg.qr(np.vstack([self.steps.T / STEP_IN_SDS, centred]), mode="r").T * scale

    @cached_property
    def centre(self) -> np.ndarray:
        """The mean of the climb's states, less any that lie in another mode."""
        return self.points[self.distances(self.points) < Exploring.own_radius].mean(axis=0)

    @cached_property
    def sds(self) -> np.ndarray:
        return np.linalg.norm(self.root, axis=1)

    @cached_property
    def log_mass(self) -> float:
        """By Laplace's approximation, up to a constant."""
        return self.height + float(np.log(np.abs(self.root.diagonal())).sum())

    @cached_property
    def _whitening(self) -> np.ndarray:
        return np.linalg.inv(self.root).T

    def distances(self, points: np.ndarray) -> np.ndarray:
        """From the peak, as a share of the radius that holds most of a Gaussian."""
        return np.linalg.norm((points - self.peak) @ self._whitening, axis=-1) / (1 + np.sqrt(len(self.peak)))

    def separation(self, other: Mode) -> float:
        """The squared distance between the peaks, in units of both modes' variances."""
        return float(np.sum((self.peak - other.peak) ** 2 / (self.sds**2 + other.sds**2)))
