"""Streaming variational Bayes: a Gaussian q on the unconstrained parameters, carried forward.

A few members are placed so that their mean and covariance are exactly those of q, and their filters take in
the rows. When the ESS falls, a quadratic is fitted to what those rows added to their log-likelihoods:

    log q_new(theta) = log q(theta) + quadratic(theta) + constant.

The least-squares coefficients estimate the gradient and the Hessian averaged over q, so this is one
natural-gradient step on the variational bound (Salimans and Knowles 2013). It needs no derivatives, and works
on any filter. New members are then placed, each with the filter of the nearest old one.

A quadratic that was fitted while q was wide is poor where q ends up. So for the first few thousand rows the
filters are now and then run from the start, and the step is taken on the whole log posterior.

Particle filters run farther out than the members lie, or their noise would build up: see `probes.py`.
"""

import math
from dataclasses import replace

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

from pmc_smc.machine.limits import require_memory
from pmc_smc.mcmc.kernel.proposals import n_coefficients
from pmc_smc.mcmc.kernel.quadratic import Quadratic
from pmc_smc.online.approximate.approximation import Approximation
from pmc_smc.online.population.cloud import Cloud, resampled
from pmc_smc.online.population.cloud_weights import GROUPS
from pmc_smc.online.population.moments import moments
from pmc_smc.online.population.moves import Mover
from pmc_smc.online.population.probes import Probes
from pmc_smc.online.table import KEPT_ROWS

_DRAWS_PER_MEMBER, _MEMBERS_PER_COEFFICIENT = 32, 4  # Enough to fit a quadratic, and to summarise it.
_MORE_MEMBERS, _MORE_PARTICLES = (
    3,
    4,
)  # If the filters are noisy: to average that, and to keep it near normal.

# For the divergence of q from the posterior, in nats. Two modes that lie six sds apart have 0.46.
_CLOSE_ENOUGH, _ALLOWED_PER_DIMENSION = 0.3, 0.03
_FROM_NOISE = 0.3  # Its measure gains half the variance of the log-likelihood, which SMC2 keeps below 0.6.
_MOST_EXACT_ROWS = 1_024

_GROWTH_BETWEEN_REFITS = 1.25  # Together they cost five runs. At 1.7, a volatility model's sds were 40% off.
_FARTHEST_STEP = 4.0  # In the old sds. The members reach about three.
_LEAST_PRECISION = 0.25  # As a share of the old one. New rows seldom take any away.


class Variational(Approximation):
    title = "The variational method"
    refitted_rows = 2 * KEPT_ROWS  # So many are always kept.

    def take_over(self, cloud: Cloud, rng: np.random.Generator) -> Cloud | None:
        problem, weights = self.problem, cloud.weights
        mean, root = moments(cloud.members.position, weights.shares)
        live = weights.shares > 0
        entropy = problem.size / 2 * math.log(2 * math.pi * math.e) + np.log(root.diagonal()).sum()
        divergence = weights.shares[live] @ cloud.members.log_posterior[live] - weights.log_mean + entropy
        divergence -= _FROM_NOISE * problem.spec.belief.is_noisy
        if divergence > _CLOSE_ENOUGH + _ALLOWED_PER_DIMENSION * problem.size:
            if cloud.n_rows < _MOST_EXACT_ROWS:
                return None
            self.warn("it is far from Gaussian. Give the model parameters that the data identify, or use")
        terms = n_coefficients(problem.size)
        count = max(self.draws / _DRAWS_PER_MEMBER, _MEMBERS_PER_COEFFICIENT * terms)
        count *= _MORE_MEMBERS if problem.spec.belief.is_noisy else 1
        require_memory(int(24 * count * terms), f"A Gaussian fitted to {problem.size} parameters")
        cloud = replace(cloud, banked_variance=cloud.evidence_error**2)
        cloud = self._placed(cloud, mean, root, GROUPS * math.ceil(count / GROUPS), weights.log_mean, rng)
        return self._probed(problem.with_copies(cloud, _MORE_PARTICLES), None)

    def renewed(self, cloud: Cloud, rng: np.random.Generator) -> Cloud:
        return self._probed(self._stepped(cloud, rng), cloud.probes)

    def next_stop(self, cloud: Cloud) -> int | None:
        stops = [self._next_refit(cloud)]
        if cloud.probes:  # SMC2 left the filters quiet over so many rows.
            stops.append((cloud.n_rows // cloud.exact_rows + 1) * cloud.exact_rows)
        return min(filter(None, stops), default=None)

    def _next_refit(self, cloud: Cloud) -> int | None:
        due = math.ceil(_GROWTH_BETWEEN_REFITS * max(cloud.started_at, cloud.exact_rows))
        return due if due <= self.refitted_rows else None

    def at_stop(self, cloud: Cloud, mover: Mover) -> tuple[Cloud, int]:
        if cloud.n_rows != self._next_refit(cloud):
            return self.renewed(cloud, mover.rng), 0
        refitted = replace(self._stepped(cloud, mover.rng), started_at=cloud.n_rows)
        members = mover.evaluate(positions := refitted.members.position, cloud.n_particles)
        mean, root = moments(positions, np.ones(len(positions)))
        log_q = stats.multivariate_normal.logpdf(positions, mean, stats.Covariance.from_cholesky(root))
        if np.isfinite(log_weights := members.log_posterior - log_q).any():
            refitted = replace(refitted, members=members, log_weights=log_weights, banked_variance=0.0)
            refitted = self._stepped(refitted, mover.rng)
        return self._probed(refitted, cloud.probes), 1

    def reported(self, cloud: Cloud, rng: np.random.Generator) -> Cloud:
        mean, root, log_evidence, *_ = _updated(cloud)
        cloud = self._placed(cloud, mean, root, self.draws, log_evidence, rng)
        return cloud if np.isfinite(cloud.log_weights).all() else resampled(cloud, rng)

    def _stepped(self, cloud: Cloud, rng: np.random.Generator) -> Cloud:
        """New members, placed on the updated Gaussian."""
        mean, root, log_evidence, variance, is_sound = _updated(cloud)
        if not is_sound:
            self.warn("the latest rows changed it too much at once. Check them for errors, or use")
        cloud = replace(cloud, banked_variance=cloud.banked_variance + variance)
        return self._placed(cloud, mean, root, len(cloud.log_weights), log_evidence, rng)

    def _probed(self, cloud: Cloud, earlier: Probes | None) -> Cloud:
        """The new cloud with probes if its filters are noisy. Their log-likelihoods then count from here."""
        if not self.problem.spec.belief.is_noisy:
            return cloud
        positions, parts = cloud.members.position, self.problem.parts(cloud.members.filters)
        parts.settled_loglik[:] -= parts.loglik
        parts.loglik[:] = cloud.members.loglik[:] = 0.0
        first_root = earlier.first_root if earlier else moments(positions, np.ones(len(positions)))[1]
        return replace(cloud, probes=Probes.of(positions, first_root, self.problem.inputs))

    def _placed(
        self,
        cloud: Cloud,
        mean: np.ndarray,
        root: np.ndarray,
        count: int,
        log_evidence: float,
        rng: np.random.Generator,
    ) -> Cloud:
        """`count` members in opposite pairs, with just that mean and covariance."""
        half = rng.standard_normal((count // 2, len(mean)))
        half = np.linalg.solve(np.linalg.cholesky(half.T @ half / len(half)), half.T).T
        white, old = (
            np.concatenate([half, -half]),
            np.flatnonzero(cloud.log_weights + cloud.members.loglik > -np.inf),
        )
        nearest = cdist(white, np.linalg.solve(root, (cloud.members.position[old] - mean).T).T).argmin(axis=1)
        positions = mean + white @ root.T
        members = cloud.members.take(old[nearest]).at(positions, *self.problem.inputs(positions))
        log_weights = np.where(members.log_posterior > -np.inf, log_evidence, -np.inf)
        return replace(cloud, members=members, log_weights=log_weights, drawn_ess=1.0, probes=None)


def _updated(cloud: Cloud) -> tuple[np.ndarray, np.ndarray, float, float, bool]:
    """The new mean and root; the log evidence and its added variance; whether they can be trusted."""
    positions = cloud.members.position
    correction, variance = cloud.probes.correction(cloud.members.loglik) if cloud.probes else (0.0, 0.0)
    mean, root = moments(positions, np.ones(len(positions)))
    fit = Quadratic.through(np.linalg.solve(root, (positions - mean).T).T, cloud.log_weights + correction)
    precisions, axes = np.linalg.eigh(np.eye(len(mean)) + fit.curvature)
    is_sound = precisions.min() > _LEAST_PRECISION and fit.misfit < np.inf
    shrinkage = axes / np.sqrt(np.maximum(precisions, _LEAST_PRECISION))
    step = shrinkage @ (pull := fit.slope @ shrinkage)
    is_sound = is_sound and np.linalg.norm(step) < _FARTHEST_STEP
    # The misfit is mostly the filters' noise, by half of which the log of an unbiased estimate is too low.
    log_evidence = fit.height + (pull @ pull + fit.misfit) / 2 + np.linalg.slogdet(shrinkage)[1]
    log_evidence = log_evidence if is_sound else cloud.weights.log_mean
    return (
        mean + root @ step,
        root @ shrinkage,
        log_evidence,
        variance + fit.misfit / len(positions),
        is_sound,
    )
