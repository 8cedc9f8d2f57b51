"""Take in rows: advance every filter, reweigh, and renew the cloud when its ESS falls.

All randomness is keyed by the seed and the row's number, and every decision is taken at a row. So how the
rows were batched, and whether the run was saved between two of them, cannot change the result.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from pmc_smc.kernels.cloud_filter import Batch
from pmc_smc.sampling.filter_tuning import particles_for
from pmc_smc.sampling.smc2.cloud import Cloud, Weights, gain, resampled
from pmc_smc.sampling.smc2.history import Tracker
from pmc_smc.sampling.smc2.moves import Effort, Mover, earlier_posterior, prior
from pmc_smc.sampling.smc2.problem import Problem
from pmc_smc.sampling.smc2.proposer import jittered
from pmc_smc.sampling.smc2.stream import index_of
from pmc_smc.sampling.smc2.table import Table
from pmc_smc.sampling.smc2.workers import Workers

_LOW_ESS = 0.5
_FAIR_ACCEPTANCE, _LOW_ACCEPTANCE, _STUCK_ACCEPTANCE = 0.45, 0.25, 0.05
_HIGH_NOISE, _AIMED_NOISE = 1.0, 0.5  # Variances of the log-likelihood estimate.
_RESCUE_FACTOR = 8  # More particles, tried once when no filter explains a row.
_MOST_ROWS_AT_ONCE, _MOST_VALUES_AT_ONCE = 256, 2**20
EXACT_ROWS = 32  # Liu and West's kernel cannot spread a cloud that a vague prior has let collapse.


@dataclass(frozen=True)
class Settings:
    method: str
    max_particles: int
    seed: int


@dataclass(frozen=True)
class State:
    """All that a learner knows. An update makes a new one."""

    cloud: Cloud
    rows: Table
    history: Table


class Learning:
    def __init__(self, problem: Problem, settings: Settings, workers: Workers) -> None:
        self.problem, self.settings, self.workers = problem, settings, workers
        self._tracker = Tracker(problem.parameters.tracked)

    def generator(self, n_rows: int, purpose: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, n_rows, purpose])

    def _mover(self, rows: Table, n_rows: int) -> Mover:
        return Mover(self.problem, self.workers, rows, n_rows, self.generator(n_rows))

    def start(self, count: int, n_particles: int) -> State:
        """The posterior before any row: the prior, times the other terms."""
        mover = self._mover(Table(), 0)
        cloud = mover.start(count, n_particles)
        log_weights = cloud.log_weights + gain(cloud.members.log_posterior, cloud.members.log_prior)
        if log_weights.max() == -np.inf:
            raise ValueError(
                "Every draw of the prior is impossible before the first observation. "
                "Check `initial`, the Potentials and the other observed variables."
            )
        if not self.problem.size or Weights.of(log_weights).ess_share >= _LOW_ESS:
            return State(replace(cloud, log_weights=log_weights), Table(), Table())
        return State(mover.bridge(cloud, prior)[0], Table(), Table())  # type: ignore[index]

    def extend(self, state: State, rows: Table, advance: Callable[[int], None]) -> State:
        """The state after `rows`, which begin with those that it has seen."""
        cloud, history, calm = state.cloud, state.history, 0
        most = min(_MOST_ROWS_AT_ONCE, 1 + _MOST_VALUES_AT_ONCE // max(1, cloud.members.position.size))
        while (first := cloud.n_rows) < len(rows):
            # Several rows at once save calls, but those past a fall in the ESS are wasted.
            count = min(len(rows) - first, 1 + calm // 4, most)
            ahead, log_weights = self._advanced(cloud, rows, count)
            weights = Weights.of(log_weights)
            low = np.flatnonzero(weights.ess_share < _LOW_ESS)
            if len(low) and low[0]:
                ahead, log_weights = self._advanced(cloud, rows, int(low[0]))
                weights = Weights.of(log_weights)
            effort, calm = Effort(), 0 if len(low) else calm + count
            if len(low) and not low[0]:
                ahead = ahead if count == 1 else self._advanced(cloud, rows, 1)[0]
                ahead, effort = self._renewed(cloud, ahead, rows)
                weights = Weights.of(ahead.log_weights[None])
            cloud, history = ahead, history.extended(self._tracker.rows(ahead, weights, effort))
            advance(cloud.n_rows - first)
        return State(cloud, rows, history)

    def _advanced(self, cloud: Cloud, rows: Table, count: int) -> tuple[Cloud, np.ndarray]:
        """The cloud `count` rows on, and its log weights after each of them."""
        problem, members, stop = self.problem, cloud.members, cloud.n_rows + count
        window = problem.window(rows, cloud.n_rows, stop)
        steps = 1 + problem.spec.substeps * np.arange(cloud.n_rows, stop + 1)
        filters, logliks = self.workers.run(
            Batch(
                problem.engine,
                window,
                steps,
                cloud.n_particles,
                self.settings.seed,
                members.parameters,
                members.filters,
            )
        )
        logliks, log_weights = np.vstack([members.loglik, logliks.T]), [cloud.log_weights]
        for old, new in pairwise(logliks):
            log_weights.append(log_weights[-1] + gain(new, old))
        members = replace(members, filters=filters, loglik=logliks[-1], loglik_before=logliks[-2])
        return replace(cloud, members=members, log_weights=log_weights[-1], n_rows=stop), np.array(
            log_weights[1:]
        )

    def _renewed(self, before: Cloud, after: Cloud, rows: Table) -> tuple[Cloud, Effort]:
        """`after` is one row on from `before`, and its ESS is low."""
        mover, renewed = self._mover(rows, after.n_rows), None
        if self.problem.size and (self.settings.method == "smc2" or after.n_rows <= EXACT_ROWS):
            renewed = self._moved(mover, before, after)
        elif after.log_weights.max() > -np.inf:
            cloud = resampled(after, mover.rng)
            renewed = self._jittered(cloud, mover.rng) if self.problem.size else cloud, Effort()
        if renewed is None:
            raise ValueError(
                f"No particle can explain the observation at {self._describe(rows, after.n_rows)}. Check the "
                "value, send NaN in its place, or start again with more particles or a wider model."
            )
        return renewed

    def _moved(self, mover: Mover, before: Cloud, after: Cloud) -> tuple[Cloud, Effort] | None:
        """Move the cloud, with more state particles if their noise is what stops the moves."""
        most, count = 0 if self.problem.exact else self.settings.max_particles, after.n_particles
        renewed = mover.bridge(replace(after, log_weights=before.log_weights), earlier_posterior)
        if renewed is None and count < most:
            renewed = mover.restart(before, count := min(_RESCUE_FACTOR * count, most))
        enough = _FAIR_ACCEPTANCE
        while renewed and count < most and renewed[1].acceptance_rate < enough:
            if (noise := mover.noise(renewed[0])) < _HIGH_NOISE:
                break
            wanted = particles_for(noise, count, self.problem.method, _AIMED_NOISE)
            # A cloud that could not move may have collapsed, so the one before it is the safer guide.
            guide = before if renewed[1].acceptance_rate < 2 * _STUCK_ACCEPTANCE else renewed[0]
            renewed = mover.restart(guide, count := min(max(wanted, 2 * count), 4 * count, most))
            enough = _LOW_ACCEPTANCE  # Noise that one outlying row makes falls too slowly to chase.
        if renewed and renewed[1].acceptance_rate < _STUCK_ACCEPTANCE:
            cure = "Raise `max_particles`" if count >= most > 0 else "Raise `draws`"
            warnings.warn(
                f"SMC2 accepted under {_STUCK_ACCEPTANCE:.0%} of its moves, so its posterior may be wrong. "
                f"{cure}, or check the data for values that the model cannot explain.",
                RuntimeWarning,
                stacklevel=6,
            )
        return renewed

    def _jittered(self, cloud: Cloud, rng: np.random.Generator) -> Cloud:
        """New parameters under the same filters, which is where Liu and West's method is approximate."""
        positions = jittered(cloud.members.position, rng)
        log_prior, log_others, parameters = self.problem.inputs(positions)
        allowed = log_prior + log_others > -np.inf
        moved = replace(
            cloud.members,
            position=positions,
            log_prior=log_prior,
            log_others=log_others,
            parameters=parameters,
        )
        cloud.members.put(allowed, moved.take(allowed))
        return cloud

    def _describe(self, rows: Table, n_rows: int) -> str:
        return f"row {n_rows - 1} (t = {index_of(rows)[n_rows - 1]})"
