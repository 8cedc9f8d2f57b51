"""What is kept of the posterior after each row."""

import numpy as np

from pmc_smc.online.parameters import Function
from pmc_smc.online.population.cloud import Cloud
from pmc_smc.online.population.cloud_weights import follow_rows
from pmc_smc.online.population.moves import Effort
from pmc_smc.online.table import Rows, RowStore

QUANTILES = np.array([0.005, 0.025, 0.055, 0.25, 0.5, 0.75, 0.945, 0.975, 0.995])
STATISTICS = ("log_evidence", "log_evidence_error", "ess", "n_particles", "sweeps", "acceptance_rate")
SUMMARIES = ("mean", "sd", "quantiles")


class Tracker:
    """Between moves only the weights change, so the members' values are sorted once."""

    def __init__(self, tracked: Function) -> None:
        self._tracked = tracked
        self._held: tuple = (None, None, None)

    def _sorted(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._held[0] is not positions:
            values = np.ascontiguousarray(self._tracked(positions).T)
            values[~np.isfinite(values)] = 0.0  # From members that have no weight.
            order = np.argsort(values, axis=1)
            self._held = positions, order.astype(np.uint32), np.take_along_axis(values, order, axis=1)
        return self._held[1:]

    def follow(self, cloud: Cloud, logliks: np.ndarray, least_ess: float) -> tuple[np.ndarray, Rows]:
        """Reweigh by `logliks`, as (member, row), and stop after a row that takes the ESS below `least_ess`.

        Gives the log weights, and the history of the rows before that one.
        """
        orders, columns = self._sorted(cloud.members.position)
        log_weights, count = cloud.log_weights.copy(), logliks.shape[1]
        figures = np.empty((count, len(STATISTICS)))
        figures[:, 3:] = cloud.n_particles, 0, np.nan
        summaries = np.empty((count, 2 + len(QUANTILES), len(columns)))
        before = cloud.members.loglik
        if cloud.probes:
            before, logliks = cloud.probes.narrowed(before[:, None])[:, 0], cloud.probes.narrowed(logliks)
        known = before, logliks, least_ess, cloud.banked_variance, orders, columns, QUANTILES
        kept = follow_rows(log_weights, *known, figures, summaries)
        return log_weights, {"figures": figures[:kept], "summaries": summaries[:kept]}

    def renewal(self, cloud: Cloud, effort: Effort) -> Rows:
        """The history of the row at which `cloud` was renewed."""
        _, row = self.follow(cloud, cloud.members.loglik.reshape(-1, 1), 0.0)
        row["figures"][:, 4:] = effort.sweeps, effort.acceptance_rate
        return row


def by_name(history: RowStore) -> Rows:
    """Summaries have the tracked variables' columns last."""
    if not len(history):
        return {}
    figures, summaries = history["figures"], history["summaries"]
    arrays = *figures.T, summaries[:, 0], summaries[:, 1], summaries[:, 2:]
    named = dict(zip((*STATISTICS, *SUMMARIES), arrays, strict=True))
    return named | {name: named[name].astype(int) for name in ("n_particles", "sweeps")}


def from_names(named: Rows) -> Rows:
    summaries = np.hstack([named["mean"][:, None], named["sd"][:, None], named["quantiles"]])
    figures = np.column_stack([named[name] for name in STATISTICS])
    return {"figures": figures, "summaries": summaries}
