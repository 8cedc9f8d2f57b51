"""The rows that no filter reaches: where the data ask for states that the particles do not come near."""

from collections.abc import Sequence

import numpy as np

from pmc_smc.filters.choice import Choice
from pmc_smc.filters.dynamics import Dynamics, Tables
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.programs.surviving import has_additive_noise, n_absorbed
from pmc_smc.filters.spec import Inputs
from pmc_smc.machine.particles.particle_filter import Recording
from pmc_smc.symbolic.expr import evaluate

_RUNS, _ROWS_NAMED = 4, 4
_VALUES_AT_ONCE = 2**20
_PARTICLES_SEEN = 32
_FAR = 20.0  # A fall in log density that no chance explains.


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
    shown = ", ".join(estimator.spec.describe_row(series, row) for row in np.sort(rows[:_ROWS_NAMED]))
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


def require_near(
    estimator: Estimator, inputs: Inputs, choices: list[Choice], rng: np.random.Generator
) -> None:
    """Refuse rows at which every particle gives the same, far too low, density, though the state is random.

    The move that they need is then too rare for any particle to make, and no run shows any noise.
    """
    description, substeps = estimator.spec.description, estimator.spec.substeps
    if has_additive_noise(description):
        return
    steps = np.s_[substeps::substeps]
    for series, choice in enumerate(choices):
        parts = _recorded(estimator, inputs, choice, series, rng.random())
        states = np.concatenate([part.states for part in parts]).swapaxes(0, 1)
        covariates = inputs.covariates[series % len(inputs.covariates)]
        tables = Tables(inputs.parameters[series], estimator.data[series, ..., None], covariates[..., None])

        def log_g(at: np.ndarray, tables: Tables = tables) -> np.ndarray:
            (density,) = evaluate([description.log_observation], tables.reader(at[:, steps], steps))
            return np.broadcast_to(density, at[0, steps].shape)

        with np.errstate(invalid="ignore"):
            own = log_g(states)
            is_far = (np.ptp(own, axis=1) == 0) & (own[:, 0] < -_FAR)
            if not is_far.any() or not description.observation:
                continue
            data = tables.data.repeat(states.shape[2], axis=2)
            drawn = Dynamics(description, rng).observe(states[:, steps], tables, steps)
            data[-2 * len(drawn) : -len(drawn), steps] = drawn
            usual = np.median(log_g(states, Tables(tables.parameters, data, tables.covariates)), axis=1)
            is_far &= (own[:, 0] < usual - _FAR) & (log_g(2 * states + 1)[:, 0] > own[:, 0] + 1)
        (stuck,) = evaluate([n_absorbed(description)], tables.reader(states[:, :-1], np.s_[1:]))
        if is_far.any() and np.min(stuck) < len(states):
            raise OutOfReach(
                f"No filter reaches the data at {_named(estimator, series, np.flatnonzero(is_far))}: all "
                f"{choice.n_particles:,} particles are stuck in one state, far from them. Check those data, "
                "or make the move that leads there less rare.",
                choices,
            )
