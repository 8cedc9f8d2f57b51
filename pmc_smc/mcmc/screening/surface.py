"""The posterior with the moment filter in place of each particle filter."""

import numpy as np

from pmc_smc.mcmc.settings.screening import Screening
from pmc_smc.mcmc.target import Target


class MomentSurface:
    """For a target that `is_worth_screening`."""

    def __init__(self, target: Target) -> None:
        self._function, self._likelihoods = target.function, target.likelihoods

    def terms(self, point: np.ndarray) -> np.ndarray:
        """The target's density without the filters, and then each row's log-likelihood. Any may be NaN."""
        output = self._function(point)
        rows = (own.estimator.moment_logliks(own.inputs(output)) for own in self._likelihoods)
        return np.concatenate([output[:1], *rows], axis=None)

    def table(self, points: np.ndarray) -> np.ndarray:
        """The terms, a line for each point."""
        return np.array([self.terms(point) for point in points])

    def cost(self, n_particles: int = 0) -> float:
        """Rough nanoseconds for a height or, given particles, for an estimate by the tilted filters."""
        costs = (own.estimator.moment_cost(own.fixed, n_particles) for own in self._likelihoods)
        return Screening.python_cost + sum(costs)


@np.errstate(all="ignore")
def total(terms: np.ndarray) -> np.ndarray:
    """Over the last axis. It is -inf where it is not a finite number."""
    height = terms.sum(axis=-1)
    return np.where(height < np.inf, height, -np.inf)


def is_worth_screening(target: Target) -> bool:
    """Whether the moment filter suits the model, and the particle filters' runs are costly."""
    if target.context or target.is_large_panel or not 0 < target.size <= Screening.most_coordinates:
        return False
    has_moments = all(likelihood.estimator.has_moments for likelihood in target.likelihoods)
    return bool(has_moments and target.likelihoods) and (
        MomentSurface(target).cost(Screening.usual_particles) > Screening.costly_run
    )
