"""What is kept of the posterior after each row."""

import numpy as np

from pmc_smc.sampling.smc2.cloud import Cloud, Weights
from pmc_smc.sampling.smc2.moves import Effort
from pmc_smc.sampling.smc2.parameters import Function

QUANTILES = np.array([0.005, 0.025, 0.055, 0.25, 0.5, 0.75, 0.945, 0.975, 0.995])
STATISTICS = ("log_evidence", "log_evidence_error", "ess", "n_particles", "sweeps", "acceptance_rate")
SUMMARIES = ("mean", "sd", "quantiles")


def evidence_error(cloud: Cloud, weights: Weights) -> np.ndarray:
    return np.sqrt(cloud.banked_variance + weights.group_variance)


class Tracker:
    """Between moves only the weights change, so the members' values are sorted once."""

    def __init__(self, tracked: Function) -> None:
        self._tracked = tracked
        self._held: tuple = (None, None, None)

    def rows(self, cloud: Cloud, weights: Weights, effort: Effort) -> dict[str, np.ndarray]:
        """A row for each row of `weights`. Summaries have the tracked variables' columns last."""
        if self._held[0] is not cloud.members.position:
            values = np.ascontiguousarray(self._tracked(cloud.members.position).T)
            values[~np.isfinite(values)] = 0.0  # From members that have no weight.
            order = np.argsort(values, axis=1)
            self._held = cloud.members.position, order, np.take_along_axis(values, order, axis=1)
        _, orders, columns = self._held
        shares = weights.shares.take(orders, axis=1)  # (row, column, member)
        mean = (shares * columns).sum(axis=2)
        sd = np.sqrt((shares * np.square(columns - mean[..., None])).sum(axis=2))
        count, cumulative = len(shares), shares.cumsum(axis=2)
        quantiles = np.empty((count, len(QUANTILES), len(columns)))
        for row, column in np.ndindex(mean.shape):
            quantiles[row, :, column] = columns[column, cumulative[row, column].searchsorted(QUANTILES)]
        ess = weights.ess_share * len(cloud.log_weights)
        constants = (
            np.full(count, value) for value in (cloud.n_particles, effort.sweeps, effort.acceptance_rate)
        )
        arrays = (weights.log_mean, evidence_error(cloud, weights), ess, *constants, mean, sd, quantiles)
        return dict(zip((*STATISTICS, *SUMMARIES), arrays, strict=True))
