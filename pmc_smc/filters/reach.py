"""The rows that no filter reaches: where the data ask for states that the particles do not come near."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from pmc_smc.filters.choice import Choice, Method
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.programs.surviving import far_move
from pmc_smc.filters.simulation.dynamics import SimulationTables
from pmc_smc.filters.spec import Inputs
from pmc_smc.machine.particles.particle_filter import Recording
from pmc_smc.machine.sampler import Sampler
from pmc_smc.symbolic.calculus import depends_on
from pmc_smc.symbolic.evaluation import evaluate
from pmc_smc.symbolic.expr import Expr, Source

_RUNS, _ROWS_NAMED = 4, 4
_VALUES_AT_ONCE = 2**20
_PARTICLES_SEEN = 32
_FLAT, _FAR = 1.0, 20.0  # Gaps in log density: one that hardly tells particles apart, and one past chance.
_LONGEST_LEAD = 4  # Steps.


class OutOfReach(ValueError):
    """No filter can estimate the likelihood."""

    def __init__(self, message: str, best: Sequence[Choice] = (), is_local: bool = True) -> None:
        super().__init__(message)
        self.best = list(best)  # The filters that came nearest.
        self.is_local = is_local  # Whether a few rows are the cause.


def _recorded(
    estimator: Estimator, inputs: Inputs, choice: Choice, series: int, seed: float
) -> list[Recording]:
    """One run, with an even sample of its particles."""
    seeds, choices = np.full((estimator.n_series, estimator.n_blocks), seed), [choice] * estimator.n_series
    seeds[:, :-1] *= np.linspace(0, 1, estimator.n_blocks - 1, endpoint=False)
    steps = max(1, _VALUES_AT_ONCE // (choice.n_particles * estimator.spec.description.layout.size))
    kept = np.s_[..., :: -(-choice.n_particles // _PARTICLES_SEEN)]
    return [
        Recording(
            p.first_step,
            p.loglik,
            p.ess,
            p.resampled,
            *(a[kept].copy() for a in (p.states, p.log_weights, p.ancestors)),
        )
        for p in estimator.loaded(inputs, seeds, choices)[series].record(series, steps)
    ]


def _named(estimator: Estimator, series: int, rows: np.ndarray) -> str:
    number = estimator.numbers[series]
    shown = ", ".join(estimator.spec.describe_row(number, row) for row in np.sort(rows[:_ROWS_NAMED]))
    return shown + f" and {len(rows) - _ROWS_NAMED} more" * (len(rows) > _ROWS_NAMED)


def too_noisy(
    estimator: Estimator,
    inputs: Inputs,
    choice: Choice,
    series: int,
    best: list[Choice],
    rng: np.random.Generator,
) -> OutOfReach:
    """The error for a robust filter that fails with as many particles as tuning may give it."""
    runs = [_recorded(estimator, inputs, choice, series, rng.random()) for _ in range(_RUNS)]
    totals = np.array([np.concatenate([part.loglik for part in run]) for run in runs])
    with np.errstate(invalid="ignore"):
        increments = np.diff(totals[:, :: estimator.spec.substeps])
        failures = np.isneginf(increments).mean(axis=0)
        variances = np.ma.masked_invalid(increments).var(axis=0, ddof=1).filled(0) + _FAR * failures
    worst = np.argsort(-variances)[:_ROWS_NAMED]
    worst = worst[variances[worst] >= variances.max() / _FAR]
    rows, tried = _named(estimator, series, worst), f"{choice.n_particles:,} particles"
    if variances[worst].sum() > variances.sum() / 2:
        return OutOfReach(
            f"No filter reaches the data at {rows}: of {tried}, too few come near, so the likelihood cannot "
            "be estimated. Check those data, or give the moves or the observation heavier tails.",
            best,
        )
    return OutOfReach(
        f"No filter is quiet enough: with {tried} the log-likelihood has an sd of about "
        f"{np.sqrt(variances.sum()):.1f}, from many rows and most from {rows}. Give the observation more "
        "noise, fit fewer rows or states, or set `n_particles` higher and expect a long run.",
        best,
        is_local=False,
    )


def outdone(choices: list[Choice], referee: Method, missed: float) -> OutOfReach:
    """The error for a filter that the user chose, where another finds far more likelihood."""
    own = choices[0]
    return OutOfReach(
        f"With {own.n_particles:,} particles the {own.method.filter} filter misses about {missed:.0f} of the "
        f'log-likelihood that the {referee.filter} filter finds. Leave `filter` at "auto".',
        choices,
    )


def require_near(
    estimator: Estimator, inputs: Inputs, choices: list[Choice], rng: np.random.Generator
) -> None:
    """Refuse rows at which all particles give about the same density, and a rare move would give far more.

    No particle makes that move, so no run shows any noise.
    """
    description, substeps = estimator.spec.description, estimator.spec.substeps
    if not depends_on(description.transition.values, {Source.UNIFORM}):  # Normal noise makes no leaps.
        return
    if not estimator.spec.belief_of(choices[0].method).has_states:  # A table holds every move.
        return
    moves = [Sampler(far_move(description.transition.values, side)) for side in (-1, 1)]
    for series, choice in enumerate(choices):
        parts = _recorded(estimator, inputs, choice, series, rng.random())
        particles = np.concatenate([part.states for part in parts]).mT
        states = estimator.spec.belief_of(choice.method).points(particles, rng).transpose(2, 0, 1)
        covariates = inputs.covariates[series % len(inputs.covariates)]
        tables = SimulationTables(
            inputs.parameters[series], estimator.data[series, ..., None], covariates[..., None]
        )
        steps = substeps * np.arange(1, estimator.n_rows + 1)
        with np.errstate(invalid="ignore"):
            (own,) = _evaluated([description.log_observation], tables, states[:, steps], steps)
            is_flat = (np.ptp(own, axis=1) < _FLAT) & (own.max(axis=1) < -_FAR)
        steps, own, is_far = steps[is_flat], own[is_flat].max(axis=1), np.zeros(is_flat.sum(), bool)
        if not len(steps):
            continue
        # A move may take a step for each state to reach the one that is observed.
        for move, lead in itertools.product(moves, range(1, 1 + min(len(states), _LONGEST_LEAD))):
            moved = states[:, np.maximum(steps - lead, 0)]
            for before in reversed(range(lead)):
                moved = move(tables.reader(moved, np.maximum(steps - before, 1)), moved.shape[1:], rng)
            (reached,) = _evaluated([description.log_observation], tables, moved, steps)
            is_far |= (reached > own[:, None] + _FAR).any(axis=1)
        if is_far.any():
            rows = _named(estimator, series, np.flatnonzero(is_flat)[is_far])
            raise OutOfReach(
                f"No filter reaches the data at {rows}: "
                f"none of {choice.n_particles:,} particles makes the rare move that leads there. Check "
                "those data, or make that move less rare.",
                choices,
            )


def _evaluated(
    expressions: Iterable[Expr], tables: SimulationTables, states: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """As (expression, step, particle)."""
    values = evaluate(expressions, tables.reader(states, steps))
    return np.array([np.broadcast_to(value, states.shape[1:]) for value in values])
