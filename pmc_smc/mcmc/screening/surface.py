"""The posterior with the moment filter in place of each particle filter."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pmc_smc.filters.estimator import Estimator
from pmc_smc.machine.particles.crew import crew_size
from pmc_smc.mcmc.settings.screening import Screening
from pmc_smc.mcmc.target import Target


class MomentSurface:
    """For a target that `is_worth_screening`."""

    def __init__(self, target: Target) -> None:
        self._function, self._likelihoods = target.function, target.likelihoods
        self._estimators = [[own.estimator for own in target.likelihoods]]  # A set for each thread.

    def terms(self, point: np.ndarray) -> np.ndarray:
        """The target's density without the filters, and then each row's log-likelihood. Any may be NaN."""
        return self.table(point[None])[0]

    def table(self, points: np.ndarray) -> np.ndarray:
        """The terms, a line for each point. The threads that the chain has been lent share them."""
        waiting, lines = iter([(i, self._function(point).copy()) for i, point in enumerate(points)]), {}

        def work(estimators: list[Estimator]) -> None:
            for index, output in waiting:
                pairs = zip(estimators, self._likelihoods, strict=True)
                rows = (estimator.moment_logliks(own.inputs(output)) for estimator, own in pairs)
                lines[index] = np.concatenate([output[:1], *rows], axis=None)

        threads = min(crew_size(), len(points))
        while len(self._estimators) < threads:
            self._estimators.append(
                [each.of_series(np.arange(each.n_series)) for each in self._estimators[0]]
            )
        with ThreadPoolExecutor(max(threads, 1)) as pool:
            others = pool.map(work, self._estimators[1:threads])
            try:
                work(self._estimators[0])
            finally:
                deque(waiting, maxlen=0)  # Lest Ctrl-C wait for the rest.
            list(others)
        return np.array([lines[index] for index in range(len(points))])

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
