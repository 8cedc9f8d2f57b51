"""Liu and West's method: the parameters travel with the state, and are jittered instead of moved.

The jitter keeps the cloud's mean and covariance, so it is sound only while the posterior is near Gaussian
and stays within the cloud. Under a vague prior that takes some rows, so the first ones get exact moves.
"""

import numpy as np

from pmc_smc.online.approximate.approximation import Approximation
from pmc_smc.online.population.cloud import Cloud, resampled
from pmc_smc.online.population.moments import moments


class LiuWest(Approximation):
    title = "Liu and West's method"
    exact_rows, forgets = 128, False
    farthest_drift = 3.0  # Its cloud follows a travelling posterior worst of all.

    def renewed(self, cloud: Cloud, rng: np.random.Generator) -> Cloud:
        """Resample, shrink the cloud towards its mean, and add the noise that restores its covariance."""
        cloud = resampled(cloud, rng)
        members, (count, size) = cloud.members, cloud.members.position.shape
        mean, root = moments(members.position, np.ones(count))
        bandwidth = (4 / (count * (size + 2))) ** (1 / (size + 4))  # Silverman's rule.
        noise = rng.standard_normal((count, size)) @ root.T
        positions = mean + np.sqrt(1 - bandwidth**2) * (members.position - mean) + bandwidth * noise
        moved = members.at(positions, *self.problem.inputs(positions))
        allowed = moved.log_prior + moved.log_others > -np.inf
        members.put(allowed, moved.take(allowed))
        return cloud
