"""Take in rows: advance every filter, reweigh, and renew the cloud when its ESS falls.

All randomness is keyed by the seed and the row's number, and every decision is taken at a row. So how the
rows were batched, and whether the run was saved between two of them, cannot change the result.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pmc_smc.filters.choice import Choice
from pmc_smc.filters.simulation.strays import POINTS_CHECKED, may_stray, require_no_strays
from pmc_smc.filters.spec import Inputs
from pmc_smc.machine.particles.particle_filter import NANOSECONDS_PER_CALL
from pmc_smc.online.approximate.methods import METHODS
from pmc_smc.online.history import STATISTICS, Tracker
from pmc_smc.online.population.cloud import Cloud, Members, Weights, gain, systematic
from pmc_smc.online.population.cloud_filter import FilterBatch
from pmc_smc.online.population.filter_choice import CloudFilterChooser
from pmc_smc.online.population.moves import Effort, Moved, Mover, prior
from pmc_smc.online.population.proposer import Guide
from pmc_smc.online.population.renewal import refilter, renew
from pmc_smc.online.problem import Problem
from pmc_smc.online.table import Rows, RowStore
from pmc_smc.online.timing import index_of
from pmc_smc.online.workers import Workers

_LOW_ESS = 0.5
_SURPRISING_LOSS = 16.0  # Of log evidence in a row. A filter that has lost the state soon loses more.
_UNCHECKED_ROWS = 15  # A stream begins at the prior, whose far parameters may stray until data rule them out.
_STOPPING = 4  # A purpose of random numbers, apart from those of `reports.py`.
_MOST_ROWS_AT_ONCE, _MOST_VALUES_AT_ONCE = 256, 2**20


@dataclass(frozen=True)
class Settings:
    method: str
    max_particles: int
    seed: int
    draws: int


@dataclass(frozen=True)
class LearnerState:
    """All that a learner knows. An update makes a new one."""

    cloud: Cloud
    rows: RowStore
    history: RowStore


class Learning:
    def __init__(self, problem: Problem, settings: Settings, workers: Workers) -> None:
        self.problem, self.settings, self.workers = problem, settings, workers
        self._tracker, kind = Tracker(problem.parameters.tracked), METHODS[settings.method]
        self._approximation = kind(problem, settings.draws) if kind and problem.size else None

    def of(self, problem: Problem) -> Learning:
        return self if problem is self.problem else Learning(problem, self.settings, self.workers)

    def _forgets(self, cloud: Cloud) -> bool:
        return bool(cloud.exact_rows and self._approximation and self._approximation.forgets)

    def reported(self, cloud: Cloud, rng: np.random.Generator) -> Cloud:
        """The cloud that draws are taken from."""
        return self._approximation.reported(cloud, rng) if self._approximation and cloud.exact_rows else cloud

    def generator(self, n_rows: int, purpose: int = 0) -> np.random.Generator:
        n_rows += sum(len(other.rows) for other in self.problem.others)
        return np.random.default_rng([self.settings.seed, n_rows, purpose])

    def _mover(self, rows: RowStore, n_rows: int, n_members: int) -> Mover:
        rng = self.generator(n_rows)
        return Mover(self.problem, self.workers, rows, n_rows, rng, self.problem.method, n_members)

    def start(self, count: int, n_particles: int) -> LearnerState:
        """The posterior before any row: the prior, times the other terms."""
        mover = self._mover(RowStore(), 0, count)
        cloud = mover.start(n_particles)
        log_weights = cloud.log_weights + gain(cloud.members.log_posterior, cloud.members.log_prior)
        if log_weights.max() == -np.inf:
            raise ValueError(
                "Every draw of the prior is impossible before the first observation. "
                "Check `initial`, the Potentials and the other observed variables."
            )
        if not self.problem.size or Weights.of(log_weights).ess_share >= _LOW_ESS:
            return LearnerState(replace(cloud, log_weights=log_weights), RowStore(), RowStore())
        return LearnerState(mover.bridge(cloud, prior)[0], RowStore(), RowStore())  # type: ignore[index]

    def extend(self, state: LearnerState, rows: RowStore, advance: Callable[[int], None]) -> LearnerState:
        """The state after `rows`, which begin with those that it has seen."""
        cloud, history, calm = state.cloud, state.history, 0
        while (first := cloud.n_rows) < len(rows):
            # Several rows at once save calls, but those past a fall in the ESS are wasted.
            count = min(len(rows) - first, 1 + calm // 4, self._most_rows(cloud)) if calm else 1
            due = self._next_stop(cloud)
            count = min(count, due - first) if due else count
            ahead, record = self._advanced(cloud, rows, count)
            kept = self._before_a_surprise(cloud, history, record["figures"][:, 0])
            calm = calm + count if kept == count else 0
            if max(kept, 1) < count:
                ahead, record = self._advanced(cloud, rows, max(kept, 1))
            if not kept:
                ahead, effort = self._renewed(LearnerState(cloud, rows, history), ahead)
                record = self._tracker.renewal(ahead, effort)
            cloud, history = ahead, history.extended(record)
            if cloud.n_rows == due:
                cloud, sweeps = self._at_stop(LearnerState(cloud, rows, history))
                history["figures"][-1, STATISTICS.index("sweeps")] += sweeps
            history = history.thinned() if self._forgets(cloud) else history
            advance(cloud.n_rows - first)
        # The check runs over all the rows, so it waits until they have grown. A report makes it too.
        before, now = state.cloud.n_rows, len(rows)
        if now - before > max(1, now // 8) or now.bit_length() > max(before, _UNCHECKED_ROWS).bit_length():
            self.require_valid_draws(cloud, rows, now)
        return LearnerState(cloud, rows.thinned() if self._forgets(cloud) else rows, history)

    def _next_stop(self, cloud: Cloud) -> int | None:
        """The rows at which an approximate method is next asked to take over, or has work to do."""
        if not self._approximation:
            return None
        if cloud.exact_rows:
            return self._approximation.next_stop(cloud)
        return max(self._approximation.exact_rows, 2 ** cloud.n_rows.bit_length())

    def _at_stop(self, state: LearnerState) -> tuple[Cloud, int]:
        assert self._approximation is not None
        cloud, rows, rng = state.cloud, state.rows, self.generator(state.cloud.n_rows, _STOPPING)
        if cloud.exact_rows:
            self._approximation.watch(cloud, state.history)
            mover = self._mover(rows, cloud.n_rows, len(cloud.log_weights))
            return self._approximation.at_stop(cloud, replace(mover, rng=rng))
        self.require_valid_draws(cloud, rows, cloud.n_rows)
        carried = self._approximation.take_over(cloud, rng)
        return replace(carried, exact_rows=cloud.n_rows) if carried else cloud, 0

    def require_valid_draws(self, cloud: Cloud, rows: RowStore, n_rows: int) -> None:
        """Raise if invalid draws in the first `n_rows` rows touch the posterior that the cloud holds."""
        problem = self.problem
        if n_rows and not self._forgets(cloud) and may_stray(problem.spec):
            data, covariates = problem.tables(rows, 0, n_rows)
            chosen = systematic(cloud.weights.shares, POINTS_CHECKED, self.generator(n_rows))
            times = problem.clock(rows, 0, n_rows)
            points = [
                Inputs(parameters, covariates, times) for parameters in cloud.members.parameters[chosen]
            ]
            require_no_strays(replace(problem.spec, index=index_of(rows)), data, points)

    def _before_a_surprise(self, cloud: Cloud, history: RowStore, log_evidences: np.ndarray) -> int:
        """How many of the rows that follow `cloud` come before the first surprise.

        That is a row whose log predictive density passes a new power of two, so there are few in any series.
        """
        if not self.problem.spec.belief.is_noisy or self._forgets(cloud):
            return len(log_evidences)
        earlier = history["figures"][:, 0] if len(history) else np.array([cloud.weights.log_mean])
        losses = np.concatenate([earlier[-1:], log_evidences])[:-1] - log_evidences
        if losses.max(initial=0) <= _SURPRISING_LOSS:
            return len(losses)
        worst = -np.diff(earlier, prepend=0.0).min()
        powers = np.frexp(np.maximum.accumulate(np.append(max(worst, _SURPRISING_LOSS / 2), losses)))[1]
        return int(np.append(np.diff(powers) > 0, True).argmax())

    def _most_rows(self, cloud: Cloud) -> int:
        """In one call: few enough to take little memory, and for each member to be done soon after Ctrl-C."""
        problem = self.problem
        n_steps = problem.n_series * problem.spec.substeps
        in_time = NANOSECONDS_PER_CALL / n_steps / problem.engine(problem.method).step_cost(cloud.n_particles)
        return 1 + min(_MOST_ROWS_AT_ONCE, _MOST_VALUES_AT_ONCE // len(cloud.log_weights), int(in_time))

    def _advanced(self, cloud: Cloud, rows: RowStore, count: int) -> tuple[Cloud, Rows]:
        """The cloud `count` rows on, and their history. That stops short where the ESS falls."""
        problem, members, first, stop = self.problem, cloud.members, cloud.n_rows, cloud.n_rows + count
        engine, window = problem.engine(problem.method), problem.window(problem.method, rows, first, stop)
        substeps, key = problem.spec.substeps, self.settings.seed ^ problem.number
        steps = np.arange(1 + substeps * first, 2 + substeps * stop, substeps)
        parameters = (cloud.probes or members).parameters
        batch = FilterBatch(engine, window, steps, cloud.n_particles, key, parameters, members.filters)
        filters, logliks = self.workers.run(batch)
        log_weights, record = self._tracker.follow(cloud, logliks, _LOW_ESS * cloud.drawn_ess)
        before = logliks[:, -2].copy() if count > 1 else members.loglik
        # `replace` would take a tenth of the time of an update by one row.
        members = Members(
            **vars(members) | {"filters": filters, "loglik": logliks[:, -1].copy(), "loglik_before": before}
        )
        changes: dict[str, Any] = {"members": members, "log_weights": log_weights, "n_rows": stop}
        return Cloud(**vars(cloud) | changes), record

    def _renewed(self, state: LearnerState, after: Cloud) -> Moved:
        """`after` is one row on from the state's cloud, and its ESS is low or that row is a surprise."""
        before, rows = state.cloud, state.rows
        mover, renewed = self._mover(rows, after.n_rows, len(after.log_weights)), None
        log_evidence, most = np.array([after.weights.log_mean]), self.settings.max_particles
        is_possible = after.log_weights.max() > -np.inf
        is_surprise = is_possible and not self._before_a_surprise(before, state.history, log_evidence)
        if self.problem.size and not before.exact_rows:
            renewed = renew(mover, before, after, most, is_surprise)
        elif is_possible and self._approximation:
            if is_surprise:
                CloudFilterChooser(mover, Guide.of(after), most).require_reach(
                    Choice(mover.method, after.n_particles)
                )
            renewed = self._approximation.renewed(after, mover.rng), Effort()
            self._approximation.watch(renewed[0], state.history)
        elif is_possible:
            renewed = refilter(mover, before, after, most, is_surprise)
        if renewed is None:
            self.require_valid_draws(before, rows, after.n_rows)
            raise ValueError(
                f"No particle can explain the observation at row {before.n_rows} "
                f"(t = {index_of(rows, before.n_rows)[0]}). Check the value, send NaN in its place, "
                "or start again with more particles or a wider model."
            )
        return renewed
