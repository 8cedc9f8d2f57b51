"""Particle learning (Storvik 2002; Carvalho, Johannes, Lopes and Polson 2010).

Each particle carries the sufficient statistics S of its path, so the parameters can be drawn again from

    p(theta | S), in proportion to p(theta) exp(sum_k f_k(theta) S_k),

with no old row. The papers do that at every row. Here a member keeps its parameters until the rows have grown
by a share, and its filter averages over the states, so fewer lineages are lost to resampling. To draw them
again it keeps one particle. Metropolis steps on the density above make the draw, so the prior need not be
conjugate.

The statistics of old rows are never drawn again. Their variety dwindles, which is why this is approximate.
"""

from dataclasses import replace

import numpy as np

from pmc_smc.mcmc.kernel.quadratic import Quadratic
from pmc_smc.online.approximate.approximation import Approximation
from pmc_smc.online.population.cloud import Cloud, Members, resampled
from pmc_smc.online.population.moments import moments

_STEPS_PER_DIMENSION = 10  # A tuned random walk on a Gaussian forgets its start in about three.
_GROWTH_BETWEEN_DRAWS = 1.2  # Keeping one particle adds as much noise as hundreds of rows do.


class ParticleLearning(Approximation):
    title = "Particle learning"
    needs_statistics = True

    def renewed(self, cloud: Cloud, rng: np.random.Generator) -> Cloud:
        cloud = resampled(cloud, rng)
        if cloud.n_rows < _GROWTH_BETWEEN_DRAWS * cloud.started_at:
            return cloud
        return replace(self._on_one_path(cloud, rng), started_at=cloud.n_rows)

    def reported(self, cloud: Cloud, rng: np.random.Generator) -> Cloud:
        return self._on_one_path(resampled(cloud, rng), rng)

    def _on_one_path(self, cloud: Cloud, rng: np.random.Generator) -> Cloud:
        """Each member keeps one of its particles, and draws its parameters from that one's statistics."""
        parts = self.problem.parts(cloud.members.filters)
        picks = (parts.log_weights + rng.gumbel(size=parts.log_weights.shape)).argmax(axis=-1)
        parts.states[:] = np.take_along_axis(parts.states, picks[..., None, None], axis=-1)
        parts.log_weights[:], parts.settled_loglik[:] = 0.0, parts.loglik
        return replace(cloud, members=self._drawn_again(cloud.members, rng))

    def _drawn_again(self, members: Members, rng: np.random.Generator) -> Members:
        problem, positions = self.problem, members.position
        sums, (count, size) = problem.sums(members.filters), positions.shape

        def log_density(positions: np.ndarray, sums: np.ndarray) -> np.ndarray:
            assert problem.statistics is not None
            log_prior, log_others, parameters = problem.inputs(positions)
            return log_prior + log_others + problem.statistics.loglik(parameters, sums)

        # Given a path the parameters are known better than the cloud shows, so steps follow the curvature.
        mean, root = moments(positions, np.ones(count))
        white = np.linalg.solve(root, (positions - mean).T).T
        fit = Quadratic.through(white, log_density(positions, sums.mean(axis=0, keepdims=True)))
        precisions, axes = np.linalg.eigh(fit.curvature)
        steps = 2.38 / np.sqrt(size) * root @ (axes / np.sqrt(np.maximum(precisions, 1)))

        heights = log_density(positions, sums)
        for _ in range(_STEPS_PER_DIMENSION * size):
            proposed = positions + rng.standard_normal((count, size)) @ steps.T
            reached = log_density(proposed, sums)
            accepted = reached > heights - rng.standard_exponential(count)
            positions, heights = (
                np.where(accepted[:, None], proposed, positions),
                np.where(accepted, reached, heights),
            )
        return members.at(positions, *problem.inputs(positions))
