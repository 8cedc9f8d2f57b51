"""How noisy a filter's log-likelihood estimate is, where its weights collapse, and what it costs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pmc_smc.analysis.draws import Draws
from pmc_smc.analysis.forward_pass import each_draw
from pmc_smc.filters.beliefs.forward_pass import Course
from pmc_smc.filters.beliefs.series import particle_spec
from pmc_smc.filters.choice import Choice, require_count
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.reach import OutOfReach
from pmc_smc.filters.spec import UNTUNED_PARTICLES, Spec
from pmc_smc.filters.tuning import choose_at_point
from pmc_smc.machine.program import Steering
from pmc_smc.machine.progress import Advance, progress
from pmc_smc.variables.terms import Term


@dataclass(frozen=True)
class NoiseReport:
    """Repeated runs of one variable's filters at some draws."""

    choices: list[Choice]  # For each series, the smallest filter that a draw used.
    variance: np.ndarray  # (draw, series), among the runs that did not fail.
    support: np.ndarray  # (series, row): the mean effective share of particles that carry the estimate.
    failures: np.ndarray  # (series, row): the share of runs that first gave -inf there.


def measure_noise(
    term: Term,
    draws: Draws,
    replicates: int,
    rng: np.random.Generator,
    advance: Advance = lambda _: None,
    n_particles: int | None = None,
) -> NoiseReport:
    """With each draw's own filter, or the one that tuning would choose; at `n_particles` if given."""
    seeds, shape, used = draws.seeds(term), term.observed.shape[:2], list[list[Choice]]()
    estimates = np.empty((draws.count, shape[0], replicates))
    support, survivors, failures = np.zeros((3, *shape))
    for draw, forward in enumerate(each_draw(term, term.spec, draws, rng)):
        if seeds is not None:
            used.append([term.spec.choice(seed) for seed in seeds[draw, :, 0]])
        elif not used:
            try:
                used.append(choose_at_point(forward.estimator, forward.inputs, rng))
            except OutOfReach as error:  # The diagnosis will name the rows, on fewer particles.
                used.append([Choice(c.method, min(c.n_particles, UNTUNED_PARTICLES)) for c in error.best])
        for series, replicate in np.ndindex(estimates.shape[1:]):
            own = used[-1][series]
            choice = Choice(own.method, n_particles or own.n_particles)
            course = forward.run(series, choice)
            alive, estimates[draw, series, replicate] = course.loglik > -np.inf, course.loglik.sum()
            support[series] += np.where(alive, _support(course, choice, term.spec), 0)
            survivors[series] += alive
            failures[series, np.argmin(alive)] += not alive.all()
        advance(1)
    smallest = [min(each, key=lambda choice: choice.n_particles) for each in zip(*used, strict=True)]
    support /= np.where(survivors > 0, survivors, np.nan)
    return NoiseReport(smallest, _variance(estimates), support, failures / (draws.count * replicates))


def _support(course: Course, choice: Choice, spec: Spec) -> np.ndarray:
    """A filter that looks ahead shows its trouble when it resamples, not in the weights that follow."""
    program = spec.derived.program(choice.method.filter)
    if "look" not in program.routines or program.steering is Steering.STRATA:
        return course.ess / choice.n_particles
    is_fitted = bool(choice.method.kind.fits)
    return (course.parents if is_fitted else np.minimum(course.ess, course.parents)) / choice.n_particles


def _variance(estimates: np.ndarray) -> np.ndarray:
    """Along the last axis, of the finite values; infinite where there are fewer than two."""
    return np.ma.masked_invalid(estimates).var(axis=-1, ddof=1).filled(np.inf)


def noise_and_cost(
    term: Term,
    draws: Draws,
    filters: Sequence[str] | None,
    counts: Sequence[int],
    replicates: int,
    random_seed: Any,
    progressbar: bool,
) -> xr.Dataset:
    """`loglik_sd` and CPU `milliseconds` for a run, by filter and particle count, at the first draw."""
    for count in counts:
        require_count(count, "n_particles")
    require_replicates(replicates)
    specs = (
        [particle_spec(term.spec)] if filters is None else [term.spec_with(filter=name) for name in filters]
    )
    if not all(spec.belief.is_noisy for spec in specs):
        raise ValueError("The exact filter has no particles and no noise. Name only particle filters.")
    methods = {str(method): (spec, method) for spec in specs for method in spec.methods()}
    rng, inputs = np.random.default_rng(random_seed), next(draws.batches(term)).inputs(0)
    sds, costs = np.empty((2, len(methods), len(counts)))
    with progress("Running filters", len(methods) * sum(counts), progressbar) as advance:
        for i, (spec, method) in enumerate(methods.values()):
            estimator = Estimator(spec, term.observed, inputs.times)
            for j, count in enumerate(counts):
                choices = [Choice(method, count)] * estimator.n_series
                estimator.replicate(inputs, choices, 1, rng)  # Compiles and allocates, off the clock.
                start = time.thread_time()
                estimates = estimator.replicate(inputs, choices, replicates, rng)
                costs[i, j] = 1e3 * (time.thread_time() - start) / replicates
                sds[i, j] = np.sqrt(_variance(estimates.T).sum())
                advance(count)
    dims = ("filter", "n_particles")
    coords = {"filter": list(methods), "n_particles": list(counts)}
    return xr.Dataset({"loglik_sd": (dims, sds), "milliseconds": (dims, costs)}, coords)


def require_replicates(replicates: int) -> None:
    require_count(replicates, "replicates")
    if replicates < 2:
        raise ValueError("One run cannot show how noisy a filter is. Give replicates of at least 2.")
