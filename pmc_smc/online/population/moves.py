"""Bring a cloud to the posterior by tempering, resampling and particle Metropolis-Hastings.

Write the posterior as base x gain. The cloud passes through base x gain^power, by the largest steps in power
that keep its ESS up. A member is a parameter value together with its filter, so this is exact for any
number of state particles. Three bases serve:

    the prior                       at the start, to take in the other terms of the model
    the posterior one row earlier   for a new observation, which usually needs one step
    a mixture fitted to the cloud   to start afresh with other filters
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pmc_smc.filters.choice import Method
from pmc_smc.machine.limits import require_memory
from pmc_smc.online.population.cloud import Cloud, Members, Weights, gain, resampled
from pmc_smc.online.population.cloud_filter import FilterBatch, Window
from pmc_smc.online.population.proposer import CloudProposer, Guide, draw_from, fit
from pmc_smc.online.population.surrogate import CloudSurrogate, surrogate_of
from pmc_smc.online.population.top_up import BATCHES_PER_SWEEP, topped_up
from pmc_smc.online.problem import Problem
from pmc_smc.online.table import RowStore
from pmc_smc.online.workers import Workers

type Base = Callable[[Members], np.ndarray]
type Moved = tuple[Cloud, Effort]

_LAST_STEP_ESS, _TEMPERED_ESS = 0.3, 0.4
_MOST_STAGES = 200
_ENOUGH_JUMPS = 2.5  # An independent draw from the posterior jumps by 2.
_GOOD_SAMPLE = 0.6  # New draws with this ESS are cheaper to replace later than to move now.
_GUIDES_PER_DIMENSION = 25
_TRUSTED_ACCEPTANCE = 0.25  # Of independent proposals.
_CHEAP_STEPS = 16  # On the surrogate, before each sweep. About as many as a funnel would need of sweeps.


@dataclass(frozen=True)
class Effort:
    sweeps: int = 0
    acceptance_rate: float = np.nan  # Of the last move, if there was one.
    sample: Guide | None = None  # Its independent proposals, if they gave the evidence.


def prior(members: Members) -> np.ndarray:
    return members.log_prior


def earlier_posterior(members: Members) -> np.ndarray:
    return members.log_prior + members.log_others + members.loglik_before


@dataclass(frozen=True)
class Mover:
    """Works on the posterior given the first `n_rows` of `rows`, with filters of one `method`."""

    problem: Problem
    workers: Workers
    rows: RowStore
    n_rows: int
    rng: np.random.Generator
    method: Method
    n_members: int

    @cached_property
    def _windows(self) -> dict[int, Window]:
        """By the variable's number."""
        own = {self.problem.number: self.problem.window(self.method, self.rows, 0, self.n_rows)}
        return own | {p.number: p.window(p.method, rows, 0, len(rows)) for p, rows, _ in self.problem.others}

    def _run(
        self, problem: Problem, method: Method, n_rows: int, parameters: np.ndarray, n_particles: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Filters from the start, and their log-likelihoods before and after the last row."""
        engine, window = problem.engine(method), self._windows[problem.number]
        n_bytes = 8 * len(parameters) * problem.n_series * engine.row_length(n_particles)
        require_memory(4 * n_bytes, f"A cloud of {len(parameters):,} filters with {n_particles:,} particles")
        pauses = 1 + problem.spec.substeps * np.array([max(n_rows - 1, 0), n_rows])
        key = int(self.rng.integers(2**63))
        return self.workers.run(
            FilterBatch(engine, window, np.append(0, pauses), n_particles, key, parameters, None)
        )

    def evaluate(self, positions: np.ndarray, n_particles: int) -> Members:
        """Members at `positions`, each with new filters."""
        inputs = self.problem.inputs(positions)
        filters, logliks = self._run(self.problem, self.method, self.n_rows, inputs[2], n_particles)
        others = [
            self._run(problem, problem.method, len(rows), problem.inputs(positions)[2], count)[0]
            for problem, rows, count in self.problem.others
        ]
        before, after = logliks.T.copy()
        return replace(Members.of(positions, inputs, filters, others), loglik=after, loglik_before=before)

    def start(self, n_particles: int) -> Cloud:
        """Draws of the prior."""
        positions = self.problem.parameters.draw(self.n_members, self.rng)
        allowed = np.isfinite(positions).all(axis=1)
        members = self.evaluate(np.where(allowed[:, None], positions, 0.0), n_particles)
        return Cloud(members, np.where(allowed, 0.0, -np.inf), n_particles, self.n_rows)

    def restart(self, guide: Guide, n_particles: int) -> Moved | None:
        """A new cloud, and with it a new estimate of the evidence."""
        mixture = fit(guide.positions, guide.shares)
        members = self.evaluate(draw_from(mixture, self.n_members, self.rng), n_particles)
        cloud = Cloud(members, np.zeros(self.n_members), n_particles, self.n_rows)
        weighted = replace(cloud, log_weights=members.log_posterior - mixture.logpdf(members.position))
        if weighted.weights.ess_share >= _GOOD_SAMPLE:
            return weighted, Effort(sweeps=1)
        guide = _guide(members.position, cloud.log_weights, weighted.log_weights)
        return self.top_up(weighted, guide, sweeps=1) or self.bridge(
            cloud, lambda members: mixture.logpdf(members.position), sweeps=1
        )

    def top_up(self, cloud: Cloud, guide: Guide, sweeps: int = 0) -> Moved | None:
        """From a cloud that is weighted for the posterior, and a guide with its members. See `top_up.py`."""
        if not (result := topped_up(self.problem, cloud, guide.shares, self.evaluate, self.rng)):
            return None
        cloud, rates = result
        return cloud, Effort(sweeps + math.ceil(len(rates) / BATCHES_PER_SWEEP), float(np.mean(rates)))

    def bridge(self, cloud: Cloud, base: Base, sweeps: int = 0) -> Moved | None:
        """From a cloud that is weighted for `base`. None if the posterior rules out every member."""
        remaining, effort = 1.0, Effort(sweeps)
        for stage in range(_MOST_STAGES):
            gains = gain(cloud.members.log_posterior, base(cloud.members))
            if np.all(cloud.log_weights + gains == -np.inf):
                return None
            step = _next_step(cloud.log_weights, gains, remaining) if stage < _MOST_STAGES - 1 else remaining
            remaining -= step
            cloud = replace(cloud, log_weights=cloud.log_weights + step * gains)
            cloud, latest = self._move(cloud, base, remaining)
            effort = replace(latest, sweeps=effort.sweeps + latest.sweeps)
            if remaining == 0:
                break
        return cloud, effort

    def _move(self, cloud: Cloud, base: Base, remaining: float) -> Moved:
        """Resample, then sweep until the members have moved about as far as new draws would."""

        def log_target(members: Members) -> np.ndarray:
            if remaining == 0:
                return members.log_posterior
            log_base = base(members)
            return log_base + max(1 - remaining, 1e-300) * gain(members.log_posterior, log_base)

        proposer, rng, count = CloudProposer.of(Guide.of(cloud)), self.rng, len(cloud.log_weights)
        weighted, cloud, surrogate = cloud, resampled(cloud, rng), None
        members, walk_share, jumps = cloud.members, 0.1, 0.0
        rates, leaps = list[float](), list[tuple[np.ndarray, ...]]()
        while jumps < _ENOUGH_JUMPS and len(rates) < 6 + 3 * self.problem.size:
            if len(rates) == 1 and remaining == 0 and rates[0] < _TRUSTED_ACCEPTANCE:
                surrogate = surrogate_of(weighted.members, weighted.weights.shares)
            if surrogate:
                walks = np.ones(count, bool)
                positions, forth, back = self._explored(members.position, proposer, surrogate, walk_share)
            else:
                walks, positions = proposer.mixed(members.position, walk_share, rng)
                forth, back = (
                    np.where(walks, 0, proposer.logpdf(each)) for each in (positions, members.position)
                )
            proposed = self.evaluate(positions, cloud.n_particles)
            log_weights, held = log_target(proposed) - forth, log_target(members) - back
            accepted = log_weights > held - rng.standard_exponential(count)
            # One long jump out of a tail does not excuse the others.
            jumped = np.minimum(proposer.jumps(positions - members.position), 10) * accepted
            members.put(accepted, proposed.take(accepted))
            walked, leapt = (jumped[kind].sum() / (kind.sum() + 1) + 1e-9 for kind in (walks, ~walks))
            walk_share = (
                walk_share if surrogate else float(np.clip(walked**2 / (walked**2 + leapt**2), 0.05, 0.9))
            )
            jumps += jumped.mean()
            rates.append(accepted.mean())
            leaps.append((accepted[~walks], positions[~walks], log_weights[~walks]))
        effort = Effort(len(rates), float(np.mean(rates)))
        accepted, positions, log_weights = map(np.concatenate, zip(*leaps, strict=True))
        if remaining > 0 or len(accepted) < count or accepted.mean() < _TRUSTED_ACCEPTANCE:
            return cloud, effort
        sample = _guide(positions, np.zeros(len(positions)), log_weights)
        return _with_new_evidence(cloud, log_weights), replace(effort, sample=sample)

    def _explored(
        self, positions: np.ndarray, proposer: CloudProposer, surrogate: CloudSurrogate, walk_share: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ends of short chains on the surrogate posterior, and its log density there and at the starts.

        The chains are reversible, so a move to the end is accepted by the ratio of posterior to surrogate.
        """

        def log_density(positions: np.ndarray) -> np.ndarray:
            log_prior, log_others, parameters = self.problem.inputs(positions)
            return log_prior + log_others + surrogate(positions, parameters)

        heights = starts = log_density(positions)
        back = proposer.logpdf(positions)
        for _ in range(_CHEAP_STEPS):
            walks, proposed = proposer.mixed(positions, walk_share, self.rng)
            reached, forth = log_density(proposed), proposer.logpdf(proposed)
            bar = heights + np.where(walks, 0, forth - back) - self.rng.standard_exponential(len(walks))
            accepted = reached > bar
            positions = np.where(accepted[:, None], proposed, positions)
            heights, back = np.where(accepted, reached, heights), np.where(accepted, forth, back)
        return positions, heights, starts


def guide_between(before: Cloud, after: Cloud) -> Guide:
    return _guide(before.members.position, before.log_weights, after.log_weights)


def _guide(positions: np.ndarray, before: np.ndarray, after: np.ndarray) -> Guide:
    """With log weights as near to `after` as leaves enough points to fit a mixture to."""
    (count, size), gains = positions.shape, gain(after, before)
    least = min(_GUIDES_PER_DIMENSION * size / count, _TEMPERED_ESS)
    if Weights.of(after).ess_share < least:
        enough_live = Weights.of(np.where(gains > -np.inf, before, -np.inf)).ess_share >= least
        after = before + _power(before, gains, least) * gains if enough_live else before
    return Guide(positions, Weights.of(after).shares)


def _next_step(log_weights: np.ndarray, gains: np.ndarray, remaining: float) -> float:
    if Weights.of(log_weights + remaining * gains).ess_share >= _LAST_STEP_ESS:
        return remaining
    return remaining * _power(log_weights, remaining * gains, _TEMPERED_ESS)


def _power(log_weights: np.ndarray, gains: np.ndarray, least_ess: float) -> float:
    """The largest that keeps the ESS. It is sought on the log scale, as a vague prior can make gains vast."""
    low, high = -600.0, 0.0
    for _ in range(16):
        middle = (low + high) / 2
        keeps_ess = Weights.of(log_weights + np.exp(middle) * gains).ess_share >= least_ess
        low, high = (middle, high) if keeps_ess else (low, middle)
    return float(np.exp(low))


def _with_new_evidence(cloud: Cloud, log_importance: np.ndarray) -> Cloud:
    """The independent proposals are an importance sample of the evidence, free of all earlier moves' error.

    Whether to use it must not turn on its own spread, or the cloud's. A sample that has missed its large
    weights looks the most precise, so choosing the smaller error would favour estimates that are too low.
    """
    sample = Weights.of(log_importance)
    variance = max(1 / sample.ess_share - 1, 0) / len(log_importance)
    log_weights = np.full_like(cloud.log_weights, sample.log_mean)
    return replace(cloud, log_weights=log_weights, banked_variance=variance)
