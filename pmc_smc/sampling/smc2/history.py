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
        count, size = len(weights.shares), len(columns)
        mean, sd, quantiles = (
            np.empty((count, size)),
            np.empty((count, size)),
            np.empty((count, len(QUANTILES), size)),
        )
        for column, (order, values) in enumerate(zip(orders, columns, strict=True)):
            shares = weights.shares.take(order, axis=1)
            mean[:, column] = (shares * values).sum(axis=1)
            sd[:, column] = np.sqrt((shares * np.square(values - mean[:, column, None])).sum(axis=1))
            for row, cumulative in enumerate(np.cumsum(shares, axis=1)):
                quantiles[row, :, column] = values[cumulative.searchsorted(QUANTILES)]
        ess = weights.ess_share * len(cloud.log_weights)
        constants = (
            np.full(count, value) for value in (cloud.n_particles, effort.sweeps, effort.acceptance_rate)
        )
        arrays = (weights.log_mean, evidence_error(cloud, weights), ess, *constants, mean, sd, quantiles)
        return dict(zip((*STATISTICS, *SUMMARIES), arrays, strict=True))
