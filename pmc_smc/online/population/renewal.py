"""Renew a cloud whose ESS has fallen, and keep its filters quiet.

Noise that is large in one corner of the posterior is worse than slow. That corner's likelihood then lies in
rare, lucky runs, which the cloud lacks, so its evidence is too low and the error does not show it.

The cure is more state particles, or a fitted filter. Such a filter needs all its rows in
advance, so it covers those that have arrived, and the ordinary filter carries on from its last particles.
No move can propose that pair, so each later renewal starts afresh by importance sampling.
"""

import warnings
from dataclasses import replace

import numpy as np

from pmc_smc.filters.choice import Choice
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.measure import Gauge
from pmc_smc.filters.spec import Inputs
from pmc_smc.filters.tuning import Pilot, particles_for
from pmc_smc.online.population.cloud import Cloud, gain, systematic
from pmc_smc.online.population.moves import Effort, Moved, Mover, earlier_posterior, guide_between

_FAIR_ACCEPTANCE, _LOW_ACCEPTANCE, _STUCK_ACCEPTANCE = 0.6, 0.25, 0.05
_AIMED_NOISE, _AIMED_FITTED_NOISE = 0.4, 0.15  # Variances of the log-likelihood. Twice as much is too much.
_LARGEST_GROWTH = 4
_RESCUE_FACTOR = 8  # More particles, tried once when no filter explains a row.
_NOISE_PROBES, _SAFETY_PROBES, _FIRST_FITTED = 64, 14, 32
_LARGEST_GAP = 5.0  # Rare, hopeless runs are simply rejected, so they count no more than this.
_RERUN_SHARE = 3  # How much more a restart may cost than the rows since the last one.


def renew(mover: Mover, before: Cloud, after: Cloud, most: int) -> Moved | None:
    """`after` is one row on from `before`. Filters may grow to `most` particles. None if all fail."""
    guide, count = guide_between(before, after), before.n_particles
    if before.n_fitted:
        has_doubled = after.n_rows.bit_length() > before.started_at.bit_length()
        if not has_doubled or _is_safe(_fitted(mover), guide, before.n_fitted):
            mover, count = _fitted(mover), before.n_fitted
        moved = mover.restart(guide, count)
    else:
        moved = mover.bridge(replace(after, log_weights=before.log_weights), earlier_posterior)
    if moved is None and count < most:
        moved = mover.restart(guide, min(_RESCUE_FACTOR * count, most))
    if moved is None:
        return None
    cloud, effort = moved
    if not mover.problem.exact:
        mover, cloud, effort = _quietened(mover, guide, moved, most)
    if effort.acceptance_rate < _STUCK_ACCEPTANCE:
        at_limit = cloud.n_particles >= most and not mover.problem.exact
        warnings.warn(
            f"SMC2 accepted under {_STUCK_ACCEPTANCE:.0%} of its moves, so its posterior may be wrong. Raise "
            f"`{'max_particles' if at_limit else 'draws'}`, or check the data for values that the model "
            "cannot explain.",
            RuntimeWarning,
            stacklevel=6,
        )
    return _handed_over(mover, before, cloud, most) if _is_fitted(mover) else cloud, effort


def _quietened(mover: Mover, guide: Cloud, moved: Moved, most: int) -> tuple[Mover, Cloud, Effort]:
    """Start afresh with better filters, for as long as their noise is what stops the moves."""
    (cloud, effort), enough = moved, _FAIR_ACCEPTANCE
    while effort.acceptance_rate < enough:
        # A cloud that could not move may have collapsed, so the one before it is the safer guide.
        guide = guide if effort.acceptance_rate < 2 * _STUCK_ACCEPTANCE else cloud
        better, count = _quieter(mover, guide, cloud.n_particles, most)
        if (better is mover and count <= cloud.n_particles) or not (again := better.restart(guide, count)):
            break
        mover, cloud, effort = better, again[0], replace(again[1], sweeps=effort.sweeps + again[1].sweeps)
        enough = _LOW_ACCEPTANCE  # Noise that one outlying row makes falls too slowly to chase.
    return mover, cloud, effort


def _fitted(mover: Mover) -> Mover:
    return replace(mover, method=mover.problem.fitted_method or mover.method)


def _is_fitted(mover: Mover) -> bool:
    return mover.method == mover.problem.fitted_method


def _cost(mover: Mover, n_particles: int) -> float:
    return mover.problem.engine(mover.method).step_cost(n_particles)


def _needed(mover: Mover, guide: Cloud, count: int) -> int:
    """The particles for the aimed noise, from the mean gap between two runs with `count` of them.

    A median would be blind to a noisy corner.
    """
    positions = guide.members.position[systematic(guide.weights.shares, _NOISE_PROBES, mover.rng)]
    first, second = np.split(mover.evaluate(np.tile(positions, (2, 1)), count).loglik, 2)
    noise = np.pi / 4 * np.minimum(np.abs(gain(first, second)), _LARGEST_GAP).mean() ** 2
    aim = _AIMED_FITTED_NOISE if _is_fitted(mover) else _AIMED_NOISE
    return count if noise < 2 * aim else max(2 * count, particles_for(noise, count, mover.method, aim))


def _quieter(mover: Mover, guide: Cloud, count: int, most: int) -> tuple[Mover, int]:
    """The cheapest safe way to the aimed noise. The same `mover` and `count` if they are near it."""
    needed = _needed(mover, guide, count)
    if needed > count and mover.problem.fitted_method and not _is_fitted(mover):
        fitted = _fitted(mover)
        few = _needed(fitted, guide, min(_FIRST_FITTED, most))
        if _cost(fitted, few) < _cost(mover, needed) and _is_safe(fitted, guide, few := min(few, most)):
            return fitted, few
    return mover, min(needed, _LARGEST_GROWTH * count, most)


def _is_safe(mover: Mover, guide: Cloud, count: int) -> bool:
    """Whether the fitted filter passes the tests that PMH sets it, against missing a mode of the states."""
    problem, rows, n_rows = mover.problem, mover.rows, mover.n_rows
    times, covariates = problem.clock(rows, 0, n_rows), problem.tables(rows, 0, n_rows)[1]
    estimator = Estimator(problem.spec, rows["observed"][:n_rows].swapaxes(0, 1), times)
    probes = guide.members.parameters[systematic(guide.weights.shares, _SAFETY_PROBES, mover.rng)]
    pilot = Pilot(
        Gauge(estimator, [Inputs(parameters, covariates, times) for parameters in probes], mover.rng)
    )
    choices = [Choice(mover.method, count)] * problem.n_series
    return mover.method in pilot.suitable(problem.spec.methods()) and not pilot.shortfall(choices)


def _handed_over(mover: Mover, before: Cloud, cloud: Cloud, most: int) -> Cloud:
    """A cloud of fitted filters, with its particles copied for the ordinary filter.

    That filter's noise brings the next restart on, so it gets more particles while restarts are the cost.
    """
    ordinary, count = replace(mover, method=mover.problem.method), cloud.n_particles
    since = (cloud.n_rows - before.started_at) * _cost(ordinary, before.n_particles)
    wanted = before.n_particles * (2 if cloud.n_rows * _cost(mover, count) > _RERUN_SHARE * since else 1)
    copies = max(1, min(wanted, most) // count)
    parts = mover.problem.parts(cloud.members.filters)
    parts = parts._replace(
        states=np.tile(parts.states, copies), log_weights=np.tile(parts.log_weights, copies)
    )
    members = replace(cloud.members, filters=parts.joined())
    return replace(
        cloud, members=members, n_particles=copies * count, n_fitted=count, started_at=cloud.n_rows
    )
