"""Renew a cloud whose ESS has fallen, and keep its filters sound.

Noise that is large in one corner of the posterior is worse than slow. That corner's likelihood then lies in
rare, lucky runs, which the cloud lacks, so its evidence is too low and the error does not show it.

The cure is more state particles, or a fitted filter. Such a filter covers the rows that have arrived, and the
ordinary filter carries on from its last particles. No move can propose that pair, so each later renewal
starts afresh by importance sampling.

Filters are judged when moves are seldom accepted, and after a surprise: a row far less likely than any
before it. Filters that have all lost the state agree with one another, so a surprise is their only sign.
"""

import math
import warnings
from dataclasses import replace

from pmc_smc.filters.choice import Choice
from pmc_smc.online.population.cloud import Cloud, resampled
from pmc_smc.online.population.filter_choice import CloudFilterChooser
from pmc_smc.online.population.moves import Effort, Moved, Mover, earlier_posterior, guide_between
from pmc_smc.online.population.proposer import Guide

_FAIR_ACCEPTANCE, _LOW_ACCEPTANCE, _STUCK_ACCEPTANCE = 0.6, 0.25, 0.05
_RESCUE_FACTOR = 8  # More particles, tried once when no filter explains a row.
_RERUN_SHARE = 3  # How much more a restart may cost than the rows since the last one.
_CLEAR_GAP = 3.0  # Between two estimates of the evidence, in standard errors.

# A renewal is repeated if it has multiplied the evidence's error by this much, and left it as large as that
# of an importance sample with this ESS. A few members then carry a region that the proposals hardly cover.
_ERROR_JUMP, _UNEVEN_ESS, _MOST_REPEATS = 2.0, 0.25, 3

# With no free variables. Every filter's variance grows with the rows, and so does what is tolerated of the
# log evidence. Checks wait until the rows have grown by a share, so a row takes constant time on average.
_TOLERATED_VARIANCE, _ROWS_TO_DOUBLE_IT, _GROWTH_BETWEEN_CHECKS = 1 / 16, 50, 1.1


def renew(mover: Mover, before: Cloud, after: Cloud, most: int, is_surprise: bool) -> Moved | None:
    """`after` is one row on from `before`. Filters may grow to `most` particles. None if all fail."""
    guide, ordinary = guide_between(before, after), Choice(mover.method, before.n_particles)
    if before.n_fitted:
        mover, moved = _refitted(mover, guide, before, after, most, is_surprise)
    elif is_surprise:
        moved = mover.restart(guide, ordinary.n_particles)
    elif not (moved := mover.top_up(after, guide)):
        moved = mover.bridge(replace(after, log_weights=before.log_weights), earlier_posterior)
    if moved is None and (count := min(_RESCUE_FACTOR * ordinary.n_particles, most)) > ordinary.n_particles:
        mover = replace(mover, method=ordinary.method)
        moved = mover.restart(guide, count)
    if moved is None:
        return None
    if mover.problem.spec.belief.is_noisy:
        mover, moved = _with_sound_filters(mover, guide, moved, most, is_surprise)
    cloud, effort = _evened(mover, before, moved)
    if effort.acceptance_rate < _STUCK_ACCEPTANCE:
        at_limit = cloud.n_particles >= most and mover.problem.spec.belief.is_noisy
        warnings.warn(
            f"SMC2 accepted under {_STUCK_ACCEPTANCE:.0%} of its moves, so its posterior may be wrong. Raise "
            f"`{'max_particles' if at_limit else 'draws'}`, or check the data for values that the model "
            "cannot explain.",
            RuntimeWarning,
            stacklevel=6,
        )
    return _handed_over(mover, before, cloud, most), effort


def refilter(mover: Mover, before: Cloud, after: Cloud, most: int, is_surprise: bool) -> Moved:
    """As `renew`, for a model with no free variables, whose filters are run again only if they fail."""
    allowance = 1 + after.n_rows / _ROWS_TO_DOUBLE_IT
    is_noisy = after.evidence_error**2 > allowance * _TOLERATED_VARIANCE
    if not (is_surprise or (is_noisy and after.n_rows > _GROWTH_BETWEEN_CHECKS * before.started_at)):
        return resampled(after, mover.rng), Effort()
    chooser = CloudFilterChooser(mover, Guide.of(after), most, allowance)
    choice = first = Choice(mover.method, after.n_particles)
    while (better := chooser.improved(choice, is_suspect=True)) != choice:
        choice = better
    chooser.require_reach(choice)
    mover = replace(mover, method=choice.method)
    members = mover.evaluate(after.members.position, choice.n_particles)
    cloud = Cloud(members, members.log_posterior, choice.n_particles, after.n_rows)
    is_better = cloud.weights.ess_share > 0 and (choice != first or _is_below(after, cloud))
    cloud = _handed_over(mover, before, cloud, most) if is_better else resampled(after, mover.rng)
    return replace(cloud, started_at=after.n_rows), Effort(sweeps=1)


def _is_below(cloud: Cloud, other: Cloud) -> bool:
    gap = other.weights.log_mean - cloud.weights.log_mean
    return gap > _CLEAR_GAP * math.hypot(cloud.evidence_error, other.evidence_error)


def _refitted(
    mover: Mover, guide: Guide, before: Cloud, after: Cloud, most: int, is_surprise: bool
) -> tuple[Mover, Moved | None]:
    """A restart on the fitted filter, or on the ordinary one if that has become the only sound one.

    The audit is repeated as the rows double, and whenever the ordinary filter has found more in the new rows.
    """
    fitted = replace(mover, method=mover.problem.fitted_method or mover.method)
    moved = fitted.restart(guide, before.n_fitted)
    has_doubled = after.n_rows.bit_length() > before.started_at.bit_length()
    is_due = is_surprise or has_doubled or (moved and _is_below(moved[0], after))
    if is_due and not CloudFilterChooser(mover, guide, most).is_sound(Choice(fitted.method, before.n_fitted)):
        return mover, mover.restart(guide, before.n_particles)
    return fitted, moved


def _with_sound_filters(
    mover: Mover, guide: Guide, moved: Moved, most: int, is_suspect: bool
) -> tuple[Mover, Moved]:
    """Start afresh with better filters, for as long as they are what stops the moves."""
    (cloud, effort), enough = moved, _FAIR_ACCEPTANCE
    while is_suspect or (effort.sweeps > 1 and effort.acceptance_rate < enough):
        # A cloud that could not move may have collapsed, so the one before it is the safer guide.
        is_stuck, current = (
            effort.acceptance_rate < 2 * _STUCK_ACCEPTANCE,
            Choice(mover.method, cloud.n_particles),
        )
        guide = guide if is_stuck else Guide.of(cloud)
        better = CloudFilterChooser(mover, guide, most).improved(current, is_suspect)
        if (is_stuck or is_suspect) and better.method == current.method:
            CloudFilterChooser(mover, Guide.of(cloud), most).require_reach(current, is_stuck)
        changed = replace(mover, method=better.method)
        if better == current or not (again := changed.restart(guide, better.n_particles)):
            break
        mover, (cloud, effort) = changed, _after(effort, again)
        enough, is_suspect = _LOW_ACCEPTANCE, False  # Noise from one outlying row falls too slowly to chase.
    return mover, (cloud, effort)


def _evened(mover: Mover, before: Cloud, moved: Moved) -> Moved:
    """Start afresh from proposals that cover what the renewal has found, if it found that by luck."""
    cloud, effort = moved
    uneven = math.sqrt((1 / _UNEVEN_ESS - 1) / len(cloud.log_weights))
    for _ in range(_MOST_REPEATS):
        if cloud.evidence_error <= max(uneven, _ERROR_JUMP * before.evidence_error):
            break
        if not (again := mover.restart(effort.sample or Guide.of(cloud), cloud.n_particles)):
            break
        cloud, effort = _after(effort, again)
    return cloud, effort


def _after(effort: Effort, again: Moved) -> Moved:
    return again[0], replace(again[1], sweeps=effort.sweeps + again[1].sweeps)


def _handed_over(mover: Mover, before: Cloud, cloud: Cloud, most: int) -> Cloud:
    """The cloud, with the particles of fitted filters copied for the ordinary filter.

    That filter's noise brings the next restart on, so it gets more particles while restarts are the cost.
    """
    problem, count = mover.problem, cloud.n_particles
    if mover.method == problem.method:
        return cloud
    since = (cloud.n_rows - before.started_at) * problem.engine(problem.method).step_cost(before.n_particles)
    rerun = cloud.n_rows * problem.engine(mover.method).step_cost(count)
    copies = max(1, min(before.n_particles * (2 if rerun > _RERUN_SHARE * since else 1), most) // count)
    return replace(problem.with_copies(cloud, copies), n_fitted=count, started_at=cloud.n_rows)
