"""Liu and West's method: the parameters travel with the state, and are jittered instead of moved.

The jitter keeps the cloud's mean and covariance, so it is sound only while the posterior is near Gaussian
and stays within the cloud. Under a vague prior that takes some rows, so the first ones get exact moves.
"""

import warnings
from dataclasses import replace

import numpy as np

from pmc_smc.online.population.cloud import Cloud
from pmc_smc.online.population.proposer import moments
from pmc_smc.online.problem import Problem
from pmc_smc.online.table import RowStore

EXACT_ROWS = 128
_FARTHEST_DRIFT = 3  # In posterior sds. Data that follow the model move the mean by about one, ever.


def jittered(problem: Problem, cloud: Cloud, rng: np.random.Generator) -> Cloud:
    """Shrink a resampled cloud towards its mean, and add the noise that restores its covariance."""
    members, (count, size) = cloud.members, cloud.members.position.shape
    mean, root = moments(members.position, np.ones(count))
    bandwidth = (4 / (count * (size + 2))) ** (1 / (size + 4))  # Silverman's rule.
    noise = rng.standard_normal((count, size)) @ root.T
    positions = mean + np.sqrt(1 - bandwidth**2) * (members.position - mean) + bandwidth * noise
    log_prior, log_others, parameters = problem.inputs(positions)
    allowed = log_prior + log_others > -np.inf
    moved = replace(
        members, position=positions, log_prior=log_prior, log_others=log_others, parameters=parameters
    )
    members.put(allowed, moved.take(allowed))
    return cloud


def warn_if_drifted(history: RowStore) -> None:
    (mean, sd), latest = history["summaries"][EXACT_ROWS - 1, :2], history["summaries"][-1, 0]
    if np.any(np.abs(latest - mean) > _FARTHEST_DRIFT * sd + 1e-9 * np.abs(mean)):
        warnings.warn(
            f"The posterior has moved far from where it was after {EXACT_ROWS} rows, which Liu and West's "
            'method follows badly. Its evidence and intervals may be wrong: use method="smc2".',
            RuntimeWarning,
            stacklevel=6,
        )
