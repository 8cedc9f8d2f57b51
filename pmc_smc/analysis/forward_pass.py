"""Run a filter at one draw, and report what it knows at each time.

The three distributions at row t are "predicted", p(x_t | y_1..y_{t-1}); "forecast", p(y_t | y_1..y_{t-1});
and "filtered", p(x_t | y_1..y_t).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pmc_smc.analysis.draws import Draws
from pmc_smc.analysis.marginals import Normal, WeightedPoints
from pmc_smc.exact.forward import forward_filter
from pmc_smc.exact.kalman_states import kalman_filter
from pmc_smc.filters.choice import Choice, Method
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.simulation.dynamics import Dynamics, Tables
from pmc_smc.filters.spec import Inputs, Spec
from pmc_smc.filters.tuning import choose_once, pilot_at_point
from pmc_smc.machine.particles.particle_filter import ParticleFilter, Recording
from pmc_smc.model.structure import FiniteSystem
from pmc_smc.variables.terms import Term

type Report = Callable[[str, int, WeightedPoints | Normal], None]
"""Takes the name of a distribution, the first row that it covers, and its values over some rows."""

type System = Callable[[int], dict[str, np.ndarray]]

_PARTICLES_AT_A_POINT, _PARTICLES_FOR_A_DRAW, _MOST_GROWTH = 4_000, 500, 64
_ROWS_REMEMBERED = 100  # A filter forgets, so only the noise of so many rows adds up in its states.
_VALUES_AT_ONCE = 2**16


@dataclass(frozen=True)
class Course:
    """How a run went, row by row. From a row that no particle explains, `loglik` is -inf."""

    loglik: np.ndarray  # log p(y_t | y_1..y_{t-1})
    ess: np.ndarray  # Of the weights after y_t; NaN for an exact filter.
    resampled: np.ndarray  # On the way to x_t.
    parents: np.ndarray  # The effective number of particles that resampling then kept.


def usual_count(draws: Draws) -> int:
    return _PARTICLES_AT_A_POINT if draws.count == 1 else _PARTICLES_FOR_A_DRAW


def describing_filter(
    term: Term, draws: Draws, rng: np.random.Generator, **options: Any
) -> tuple[Spec, Choice]:
    """A sound filter whose particles describe the filtering distribution, which steered ones hardly cover."""
    spec, count = term.spec_with(**options), usual_count(draws)
    if all(method.kind.is_steered for method in spec.methods()):
        fixed = spec.options.n_particles and max(count, spec.options.n_particles)
        spec = replace(spec, options=replace(spec.options, filter="auto", n_particles=fixed))
    methods = [method for method in spec.methods() if not method.kind.is_steered]
    if spec.options.filter == "exact":
        return spec, Choice(methods[0], spec.options.n_particles or count)
    inputs = next(draws.batches(term, 1)).inputs(0)
    estimator = Estimator(spec, term.observed, inputs.times)
    pilot = pilot_at_point(estimator, inputs, rng, load=min(1, _ROWS_REMEMBERED / estimator.n_rows))
    choices = choose_once(replace(pilot, most=_MOST_GROWTH * count), methods)
    needed = max(choice.n_particles for choice in choices)
    return spec, Choice(choices[0].method, spec.options.n_particles or max(count, needed))


def each_draw(term: Term, spec: Spec, draws: Draws, rng: np.random.Generator) -> Iterator[ForwardPass]:
    estimator, dynamics = None, Dynamics(spec.description, rng)
    for batch in draws.batches(term):
        estimator = estimator or Estimator(spec, term.observed, batch.times)
        exact = batch.exact_values(spec, estimator.data) if spec.options.filter == "exact" else None
        for draw in range(len(batch)):
            yield ForwardPass(
                estimator, dynamics, batch.inputs(draw), partial(exact.arguments, draw) if exact else None
            )


class ForwardPass:
    """The filters at one draw. Under the exact filter, `system` gives its arguments for a series."""

    def __init__(
        self, estimator: Estimator, dynamics: Dynamics, inputs: Inputs, system: System | None
    ) -> None:
        self.estimator, self.spec, self.inputs = estimator, estimator.spec, inputs
        self.dynamics, self._system = dynamics, system
        self._loaded: dict[Method, ParticleFilter] = {}

    def run(self, series: int, choice: Choice, report: Report | None = None) -> Course:
        """A fresh run. An exact filter takes from `choice` only the number of observations to draw."""
        if self._system:
            by_step = self._exact(self._system(series), series, choice.n_particles, report)
            loglik = by_step.reshape(-1, self.spec.substeps).sum(axis=1)
            unknown = np.full(len(loglik), np.nan)
            return Course(loglik, unknown, np.zeros(len(loglik), bool), unknown)
        # Loading and sizing a filter touch every series, so they are not repeated for each one.
        if choice.method not in self._loaded:
            self._loaded[choice.method] = self.estimator.filter(choice.method, self.inputs)
        loaded = self._loaded[choice.method]
        if loaded.jobs["n_particles"][series] != choice.n_particles:
            loaded.set_particles(choice.n_particles)
        loaded.seeds[series] = self.dynamics.rng.random()
        return self._particles(loaded, series, choice.n_particles, report)

    def _tables(self, series: int) -> Tables:
        """For states that end in the axes (row, particle)."""
        data, inputs = self.estimator.data, self.inputs
        return Tables(
            inputs.parameters[series], data[series, ..., None], inputs.covariates[series, ..., None]
        )

    def _rows_at_once(self, n_particles: int) -> int:
        return max(
            1, _VALUES_AT_ONCE // (n_particles * self.spec.description.layout.size * self.spec.substeps)
        )

    def _particles(
        self, loaded: ParticleFilter, series: int, n_particles: int, report: Report | None
    ) -> Course:
        substeps, steps = self.spec.substeps, []
        for part in loaded.record(series, self._rows_at_once(n_particles) * substeps):
            steps.append((part.loglik, part.ess, part.resampled, _effective_parents(part.ancestors)))
            if report:
                self._report_particles(part, series, report)
        total, ess, resampled, parents = (np.concatenate(column)[1:] for column in zip(*steps, strict=True))
        total, ess = total[substeps - 1 :: substeps], ess[substeps - 1 :: substeps]
        with np.errstate(invalid="ignore"):
            loglik = np.where(total > -np.inf, np.diff(total, prepend=0), -np.inf)
        return Course(
            loglik,
            ess,
            resampled.reshape(-1, substeps).any(axis=1),
            parents.reshape(-1, substeps).min(axis=1),
        )

    def _report_particles(self, part: Recording, series: int, report: Report) -> None:
        """`part` starts at the time of an observation or of x_0. Each such time predicts the next row."""
        substeps, time = self.spec.substeps, part.first_step // self.spec.substeps
        states, log_weights = part.states[::substeps].swapaxes(0, 1), part.log_weights[::substeps]
        weights = np.exp(log_weights - np.nan_to_num(log_weights.max(axis=1, keepdims=True)))
        skipped = int(time == 0)
        report("filtered", time + skipped - 1, WeightedPoints(states[:, skipped:], weights[skipped:]))
        count, tables = min(len(weights), self.estimator.n_rows - time), self._tables(series)
        if count:
            states, weights, before = states[:, :count], weights[:count], (time + np.arange(count)) * substeps
            for substep in range(1, substeps + 1):
                states = self.dynamics.move(states, tables, before + substep)
            report("predicted", time, WeightedPoints(states, weights))
            report(
                "forecast",
                time,
                WeightedPoints(self.dynamics.observe(states, tables, before + substeps), weights),
            )

    def _exact(
        self, system: dict[str, np.ndarray], series: int, n_draws: int, report: Report | None
    ) -> np.ndarray:
        rows = np.s_[self.spec.substeps - 1 :: self.spec.substeps]
        if isinstance(self.spec.derived.exact, FiniteSystem):
            finite = forward_filter(**system)
            if report:
                self._report_finite(finite.predicted[rows], finite.filtered[rows], series, n_draws, report)
            return finite.loglik
        result = kalman_filter(**system)
        if report:
            for name in ("predicted", "filtered", "forecast"):
                report(name, 0, Normal(*(moment[rows].T for moment in getattr(result, name))))
        return result.loglik

    def _report_finite(
        self, predicted: np.ndarray, filtered: np.ndarray, series: int, n_draws: int, report: Report
    ) -> None:
        values = np.arange(predicted.shape[1], dtype=float)
        for name, chances in (("predicted", predicted), ("filtered", filtered)):
            report(name, 0, WeightedPoints(np.broadcast_to(values, (1, *chances.shape)), chances))
        copies, length = -(-n_draws // len(values)), self._rows_at_once(n_draws)
        for first in range(0, len(predicted), length):
            weights = np.repeat(predicted[first : first + length], copies, axis=1)
            states = np.broadcast_to(np.repeat(values, copies), (1, *weights.shape))
            steps = (first + 1 + np.arange(len(weights))) * self.spec.substeps
            report(
                "forecast",
                first,
                WeightedPoints(self.dynamics.observe(states, self._tables(series), steps), weights),
            )


def _effective_parents(ancestors: np.ndarray) -> np.ndarray:
    n_steps, n = ancestors.shape
    offspring = np.bincount((ancestors + n * np.arange(n_steps)[:, None]).ravel(), minlength=n_steps * n)
    return n * n / (offspring * offspring).reshape(n_steps, n).sum(axis=1)
