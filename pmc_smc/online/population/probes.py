"""Run a cloud's filters farther out than its members lie, and read the members' likelihoods off a regression.

As the rows grow the posterior narrows, so each row tells its members less apart, while the filters' noise
stays the same. The noise then builds up to many posterior sds. A stretch of rows has a smooth log-likelihood
far beyond the posterior, though, and probes that lie k times as far out measure its slope k times as well.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pmc_smc.mcmc.kernel.quadratic import quadratic_terms
from pmc_smc.online.population.moments import moments

# The probes' spread is the posterior's, times this power of how much that has narrowed. Cubic terms are
# fitted, and at this power the bias from those of fifth order stays the same in posterior sds.
_WIDENING = 0.75
_LARGE_RESIDUAL = 2.0  # Beyond this a filter has failed, and its error is far from normal.


@dataclass(frozen=True)
class Probes:
    """One for each member. They lie no farther out than a posterior whose covariance had `first_root`."""

    first_root: np.ndarray
    parameters: np.ndarray  # Of their filters.
    least_widening: float
    terms: np.ndarray  # Of the regression, as (probe, term).
    solver: np.ndarray  # From the probes' heights to the coefficients.
    at_members: np.ndarray  # The terms there.

    @classmethod
    def of(
        cls, positions: np.ndarray, first_root: np.ndarray, inputs: Callable[[np.ndarray], tuple]
    ) -> Probes:
        mean, root = moments(positions, np.ones(len(positions)))
        white = np.linalg.solve(root, (positions - mean).T).T
        axes, narrowing, _ = np.linalg.svd(np.linalg.solve(root, first_root))
        widening = np.maximum(narrowing, 1) ** _WIDENING
        parameters = inputs(mean + (white @ axes * widening) @ (root @ axes).T)[2]
        terms, at_members = _terms(white @ axes), _terms(white @ axes / widening)
        solver = np.linalg.solve(terms.T @ terms, terms.T)
        return cls(first_root, parameters, widening.min(), terms, solver, at_members)

    def narrowed(self, logliks: np.ndarray) -> np.ndarray:
        """The members' from the probes', both as (member, row). A row's do not depend on the other rows."""
        rows = np.ascontiguousarray(logliks.T)
        is_live = rows > -np.inf
        n_live = is_live.sum(axis=1, keepdims=True)
        level = np.where(is_live, rows, 0).sum(axis=1, keepdims=True) / np.maximum(n_live, 1)
        fitted = np.matvec(self.at_members, np.matvec(self.solver, np.where(is_live, rows - level, 0)))
        return np.ascontiguousarray(np.where(n_live, level + fitted, -np.inf).T)

    def correction(self, loglik: np.ndarray) -> tuple[np.ndarray, float]:
        """What `narrowed` lacks, and the variance of the mean of their sum.

        The log of an unbiased estimate is too low by half its variance, and that varies with the parameters.
        """
        is_live = loglik > -np.inf
        terms, heights = self.terms[is_live], loglik[is_live]
        if (freedom := 1 - terms.shape[1] / len(terms)) <= 0:
            return np.zeros(len(loglik)), np.inf
        solver = self.solver if is_live.all() else np.linalg.pinv(terms)
        squares = (heights - terms @ (solver @ heights)) ** 2 / freedom
        heights = heights + squares / (1 + np.sqrt(1 + squares / _LARGE_RESIDUAL**2))
        corrected = self.at_members @ (solver @ heights)
        variance = (self.at_members.mean(axis=0) @ solver) ** 2 @ squares
        return corrected - self.narrowed(loglik[:, None])[:, 0], variance


def _terms(white: np.ndarray) -> np.ndarray:
    """A quadratic's, and those of third and fourth order that would be taken for its slope and its level."""
    squares = np.vecdot(white, white)[:, None]
    return np.hstack([quadratic_terms(white).T, white * squares, squares**2])
