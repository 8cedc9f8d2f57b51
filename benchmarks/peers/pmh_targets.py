"""What the PMH peers are given for free: a scale to walk on, a start, a covariance and a particle count.

The moments come from pilot runs. The particle counts put the variance of the log-likelihood estimate
between 0.5 and 2 at the start, except on influenza, where it is 3 to 4 and falls only slowly with more.
Functions take `xp`, NumPy or its JAX twin, to serve every peer.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Target:
    log_prior: Callable
    """Up to a constant, on the walk's scale, with the Jacobian."""
    start: tuple[float, ...]
    sd: tuple[float, ...]
    correlations: tuple[float, ...]
    """The upper triangle, by rows."""
    n_particles: int
    natural: Callable = lambda xp, *position: position
    guided_particles: int | None = None
    """For peers that can use the optimal proposal, where the model has one."""

    @property
    def proposal_cov(self) -> np.ndarray:
        size = len(self.start)
        upper = np.zeros((size, size))
        upper[np.triu_indices(size, 1)] = self.correlations
        # The optimal scale under a noisy likelihood (Sherlock, Thiery, Roberts and Rosenthal).
        return 2.56**2 / size * (np.eye(size) + upper + upper.T) * np.outer(self.sd, self.sd)


def _half_normal(xp, value, scale):
    return xp.where(value > 0, -0.5 * (value / scale) ** 2, -xp.inf)


def _beta_of_logit(xp, logit, a, b):
    return -a * xp.logaddexp(0, -logit) - b * xp.logaddexp(0, logit)


def _lgss_prior(xp, phi, sigma_v, sigma_e):
    return xp.where(abs(phi) < 1, _half_normal(xp, sigma_v, 2) + _half_normal(xp, sigma_e, 2), -xp.inf)


def _volatility_prior(xp, mu, arctanh_phi, log_sigma):
    sigma_term = _half_normal(xp, xp.exp(log_sigma), 1) + log_sigma
    return -0.5 * (mu / 2) ** 2 + _beta_of_logit(xp, 2 * arctanh_phi, 20, 1.5) + sigma_term


def _ricker_prior(xp, log_r, sigma, log_phi):
    return -0.5 * (log_r - 4) ** 2 + _half_normal(xp, sigma, 1) - 0.5 * (log_phi - 2) ** 2


def _counts_prior(xp, mu, phi, sigma):
    return xp.where(abs(phi) < 1, -0.5 * (mu / 2) ** 2 + _half_normal(xp, sigma, 1), -xp.inf)


def _influenza_prior(xp, log_beta, log_mu_i, logit_rho):
    return -0.5 * (log_beta - 1) ** 2 - 0.5 * log_mu_i**2 + _beta_of_logit(xp, logit_rho, 2, 2)


TARGETS = {
    "w1": Target(
        _lgss_prior,
        (0.66, 0.867, 0.25),
        (0.062, 0.08, 0.15),
        (-0.54, 0.55, -0.78),
        n_particles=2000,
        guided_particles=16,
    ),
    "w2": Target(
        _volatility_prior,
        (-1.696, 0.75, -0.81),
        (0.085, 0.3, 0.35),
        (0.38, -0.49, -0.87),
        n_particles=100,
        natural=lambda xp, mu, phi, sigma: (mu, xp.tanh(phi), xp.exp(sigma)),
    ),
    "w3": Target(
        _ricker_prior, (3.75, 0.379, 2.324), (0.1, 0.068, 0.03), (-0.03, -0.77, 0.01), n_particles=1500
    ),
    "student": Target(
        _lgss_prior, (0.784, 0.57, 0.9), (0.073, 0.108, 0.097), (-0.67, 0.48, -0.67), n_particles=300
    ),
    "laplace": Target(
        _counts_prior, (3.11, 0.894, 0.234), (0.19, 0.034, 0.024), (0.04, -0.06, -0.22), n_particles=800
    ),
    "influenza": Target(
        _influenza_prior,
        (1.21, 0.41, 2.0),
        (0.094, 0.18, 0.69),
        (0.49, -0.21, 0.5),
        n_particles=1000,
        natural=lambda xp, beta, mu_i, rho: (xp.exp(beta), xp.exp(mu_i), 1 / (1 + xp.exp(-rho))),
    ),
}


def iterations_within(seconds: float, filter_seconds: float) -> int:
    return max(10, round(seconds / filter_seconds))


def chain_result(workload: str, positions, n_particles: int, filter_name: str) -> dict:
    """One chain, of shape (iteration, parameter) on the walk's scale, as the start of a result."""
    columns = TARGETS[workload].natural(np, *np.asarray(positions).T)
    return {
        "draws": {
            name: [column] for name, column in zip(WORKLOADS[workload].parameters, columns, strict=True)
        },
        "setting": f"{len(positions):,} iterations, {filter_name} filter, N = {n_particles:,}",
    }
