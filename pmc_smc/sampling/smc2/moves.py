"""Bring a cloud to the posterior by tempering, resampling and particle Metropolis-Hastings.

Write the posterior as base x gain. The cloud passes through base x gain^power, by the largest steps in power
that keep its ESS up. A member is a parameter value together with its filter, so this is exact for any
number of state particles. Three bases serve:

    the prior                       at the start, to take in the other terms of the model
    the posterior one row earlier   for a new observation, which usually needs one step
    a mixture fitted to the cloud   to start afresh with more state particles
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pmc_smc.kernels.cloud_filter import Batch, Window
from pmc_smc.kernels.limits import require_memory
from pmc_smc.sampling.smc2.cloud import Cloud, Members, Weights, gain, resampled
from pmc_smc.sampling.smc2.problem import Problem
from pmc_smc.sampling.smc2.proposer import Proposer, draw_from, fit
from pmc_smc.sampling.smc2.table import Table
from pmc_smc.sampling.smc2.workers import Workers

type Base = Callable[[Members], np.ndarray]

_LAST_STEP_ESS, _TEMPERED_ESS = 0.3, 0.4
_MOST_STAGES = 200
_ENOUGH_JUMPS = 2.5  # An independent draw from the posterior jumps by 2.
_NOISE_PROBES, _LARGEST_GAP = 128, 6.0
_MEDIAN_GAP = 0.954  # Between two standard normals.
_TRUSTED_ESS = 0.1


@dataclass(frozen=True)
class Effort:
    sweeps: int = 0
    acceptance_rate: float = np.nan  # Of the last move.


def prior(members: Members) -> np.ndarray:
    return members.log_prior


def earlier_posterior(members: Members) -> np.ndarray:
    return members.log_prior + members.log_others + members.loglik_before


@dataclass(frozen=True)
class Mover:
    """Works on the posterior given the first `n_rows` of `rows`."""

    problem: Problem
    workers: Workers
    rows: Table
    n_rows: int
    rng: np.random.Generator

    @cached_property
    def _window(self) -> Window:
        return self.problem.window(self.rows, 0, self.n_rows)

    def evaluate(self, positions: np.ndarray, n_particles: int) -> Members:
        """Members at `positions`, each with a new filter run from the start."""
        problem = self.problem
        n_bytes = 8 * len(positions) * problem.n_series * problem.engine.row_length(n_particles)
        require_memory(4 * n_bytes, f"A cloud of {len(positions):,} filters with {n_particles:,} particles")
        log_prior, log_others, parameters = problem.inputs(positions)
        pauses = 1 + problem.spec.substeps * np.array([max(self.n_rows - 1, 0), self.n_rows])
        key = int(self.rng.integers(2**63))
        batch = Batch(problem.engine, self._window, np.append(0, pauses), n_particles, key, parameters, None)
        filters, logliks = self.workers.run(batch)
        return Members(positions, log_prior, log_others, parameters, filters, logliks[:, 1], logliks[:, 0])

    def start(self, count: int, n_particles: int) -> Cloud:
        """Draws of the prior."""
        positions = self.problem.parameters.draw(count, self.rng)
        allowed = np.isfinite(positions).all(axis=1)
        members = self.evaluate(np.where(allowed[:, None], positions, 0.0), n_particles)
        return Cloud(members, np.where(allowed, 0.0, -np.inf), n_particles, self.n_rows)

    def restart(self, guide: Cloud, n_particles: int) -> tuple[Cloud, Effort] | None:
        """A new cloud, and with it a new estimate of the evidence. `guide` only says where to look."""
        mixture = fit(guide.members.position, Weights.of(guide.log_weights).shares)
        members = self.evaluate(draw_from(mixture, len(guide.log_weights), self.rng), n_particles)
        cloud = Cloud(members, np.zeros(len(guide.log_weights)), n_particles, self.n_rows)
        return self.bridge(cloud, lambda members: mixture.logpdf(members.position))

    def bridge(self, cloud: Cloud, base: Base) -> tuple[Cloud, Effort] | None:
        """From a cloud that is weighted for `base`. None if the posterior rules out every member."""
        remaining, effort = 1.0, Effort()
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

    def _move(self, cloud: Cloud, base: Base, remaining: float) -> tuple[Cloud, Effort]:
        """Resample, then sweep until the members have moved about as far as new draws would."""

        def log_target(members: Members) -> np.ndarray:
            if remaining == 0:
                return members.log_posterior
            log_base = base(members)
            return log_base + max(1 - remaining, 1e-300) * gain(members.log_posterior, log_base)

        proposer, rng, count = Proposer.of(cloud), self.rng, len(cloud.log_weights)
        cloud = resampled(cloud, rng)
        members, walk_share, jumps = cloud.members, 0.1, 0.0
        rates, importance = list[float](), list[np.ndarray]()
        while jumps < _ENOUGH_JUMPS and len(rates) < 6 + 3 * self.problem.size:
            walks = rng.random(count) < walk_share
            positions = np.where(
                walks[:, None], proposer.walk(members.position, rng), proposer.independent(count, rng)
            )
            proposed = self.evaluate(positions, cloud.n_particles)
            log_weights = log_target(proposed) - np.where(walks, 0, proposer.logpdf(positions))
            held = log_target(members) - np.where(walks, 0, proposer.logpdf(members.position))
            accepted = log_weights > held - rng.standard_exponential(count)
            # One long jump out of a tail does not excuse the others.
            jumped = np.minimum(proposer.jumps(positions - members.position), 10) * accepted
            members.put(accepted, proposed.take(accepted))
            walked, leapt = (jumped[kind].sum() / (kind.sum() + 1) + 1e-9 for kind in (walks, ~walks))
            walk_share = float(np.clip(walked**2 / (walked**2 + leapt**2), 0.05, 0.9))
            jumps += jumped.mean()
            rates.append(accepted.mean())
            importance.append(log_weights[~walks])
        if remaining == 0:
            cloud = _with_better_evidence(cloud, np.concatenate(importance))
        return cloud, Effort(len(rates), float(np.mean(rates)))

    def noise(self, cloud: Cloud) -> float:
        """The variance of the log-likelihood estimate, from a median: rare, hopeless runs do little harm."""
        positions = self.rng.choice(cloud.members.position, _NOISE_PROBES)
        first, second = (self.evaluate(positions, cloud.n_particles).loglik for _ in range(2))
        return float((min(np.median(np.abs(gain(first, second))), _LARGEST_GAP) / _MEDIAN_GAP) ** 2)


def _next_step(log_weights: np.ndarray, gains: np.ndarray, remaining: float) -> float:
    """The rise in power. It is sought on the log scale, because a vague prior can make gains vast."""
    if Weights.of(log_weights + remaining * gains).ess_share >= _LAST_STEP_ESS:
        return remaining
    low, high = -600.0, 0.0
    for _ in range(16):
        middle = (low + high) / 2
        keeps_ess = Weights.of(log_weights + remaining * np.exp(middle) * gains).ess_share >= _TEMPERED_ESS
        low, high = (middle, high) if keeps_ess else (low, middle)
    return remaining * float(np.exp(low))


def _with_better_evidence(cloud: Cloud, log_importance: np.ndarray) -> Cloud:
    """The independent proposals are an importance sample of the evidence, free of all earlier moves' error.

    Their estimate replaces the cloud's own where its weights are even and its variance is lower.
    """
    if len(log_importance) < len(cloud.log_weights):
        return cloud
    sample, held = Weights.of(log_importance), Weights.of(cloud.log_weights)
    if sample.ess_share < _TRUSTED_ESS:
        return cloud
    variance = float(1 / sample.ess_share - 1) / len(log_importance)
    if variance >= cloud.banked_variance + held.group_variance:
        return cloud
    return replace(
        cloud, log_weights=np.full_like(cloud.log_weights, sample.log_mean), banked_variance=variance
    )
