"""A belief is what one particle knows of the state.

A filter holds p(x_t | y_1..y_t) as sum_i w_i b_i(x_t). Usually each b_i is a point. If the model is linear
Gaussian or finite, the state can be integrated out: b is a Gaussian or a table of probabilities, one particle
is enough, and the likelihood has no noise. In between, some states are sampled and the others integrated
out: see `partial.py`. A filter's row in `catalogue.py` says which belief it holds.

Below, `states` is (member, series, number, particle) and `log_weights` (member, series, particle).
"""

from enum import IntEnum

import numpy as np
from scipy.special import softmax

from pmc_smc.machine.particles.particle_filter import LoopSettings


class Integrates(IntEnum):
    """How many of the states a filter integrates out."""

    NONE = 0
    SOME = 1
    ALL = 2


class Belief:
    """A point. Subclasses integrate the state out."""

    is_noisy = True  # Whether anything is sampled, so that a run has a seed and a count to tune.
    loop_settings: LoopSettings | None = None  # In place of the filter's and the user's.
    has_states = True  # Whether its particles describe the states, and not only the likelihood.
    n_sampled: int | None = None  # How many of a particle's numbers are drawn, if not all.

    def points(self, particles: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A state from each particle, whose numbers lie along the last axis."""
        return particles

    def completed(
        self,
        paths: np.ndarray,
        data: np.ndarray,
        parameters: np.ndarray,
        covariates: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """States after x_0, as (series, step, state), given particles' `paths` as (series, number, step)."""
        return paths.mT[:, 1:]

    def atoms(self, states: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Values as (member, series, state, atom), and their probabilities as (member, series, atom)."""
        shares = softmax(log_weights, axis=-1)
        return np.where(shares[:, :, None] > 0, states, 0.0), shares

    def moments(self, states: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each filter's mean and variance, as (member, series, state)."""
        values, chances = self.atoms(states, log_weights)
        means = np.einsum("msia,msa->msi", values, chances)
        return means, np.einsum("msia,msa->msi", np.square(values - means[..., None]), chances)

    def draw(
        self, states: np.ndarray, log_weights: np.ndarray, owners: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """One state from each member that `owners` lists, as (draw, series, state)."""
        values, chances = self.atoms(states, log_weights)
        # Each filter's cumulative chances follow the last one's, so that one search serves them all.
        n_members, n_series, n_atoms = chances.shape
        numbers, cumulative = np.arange(n_members * n_series).reshape(-1, n_series), chances.cumsum(axis=2)
        cumulative = 2 * numbers[..., None] + cumulative / cumulative[..., -1:]
        points = 2 * numbers[owners] + 1 - rng.random((len(owners), n_series))
        picks = cumulative.ravel().searchsorted(points) % n_atoms
        return values[owners[:, None], np.arange(n_series), :, picks]


POINT = Belief()
