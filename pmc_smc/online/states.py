"""The current state, as the filters of a cloud hold it: particles, a Gaussian or a table of probabilities."""

import numpy as np

from pmc_smc.online.population.cloud import Cloud
from pmc_smc.online.problem import Problem


def state_moments(problem: Problem, cloud: Cloud) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation, as (series, state), over the whole posterior."""
    shares = cloud.weights.shares
    filters, shares = cloud.members.filters[shares > 0], shares[shares > 0]
    means, variances = problem.spec.belief.moments(*problem.beliefs(filters))
    mean = np.average(means, axis=0, weights=shares)
    return mean, np.sqrt(
        np.average(np.maximum(variances, 0) + np.square(means - mean), axis=0, weights=shares)
    )


def draw_states(problem: Problem, cloud: Cloud, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One draw from each of the `chosen` members, as (draw, series, state)."""
    members, owners = np.unique(chosen, return_inverse=True)
    return problem.spec.belief.draw(*problem.beliefs(cloud.members.filters[members]), owners, rng)
