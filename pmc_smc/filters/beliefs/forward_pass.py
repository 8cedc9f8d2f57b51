"""Run a filter at one draw, and report what it knows at each time.

The three distributions at row t are "predicted", p(x_t | y_1..y_{t-1}); "forecast", p(y_t | y_1..y_{t-1});
and "filtered", p(x_t | y_1..y_t).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from pmc_smc.filters.beliefs.belief import Belief
from pmc_smc.filters.beliefs.exact import ExactBelief
from pmc_smc.filters.beliefs.marginals import Normal, WeightedPoints
from pmc_smc.filters.beliefs.series import Batch
from pmc_smc.filters.beliefs.systems import Systems
from pmc_smc.filters.choice import Choice, Method
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.simulation.dynamics import Dynamics, SimulationTables
from pmc_smc.filters.spec import Inputs
from pmc_smc.machine.particles.particle_filter import ParticleFilter, Recording

type Report = Callable[[str, int, WeightedPoints | Normal], None]
"""Takes the name of a distribution, the first row that it covers, and its values over some rows."""

_VALUES_AT_ONCE = 2**16


@dataclass(frozen=True)
class Course:
    """How a run went, row by row. From a row that no particle explains, `loglik` is -inf."""

    loglik: np.ndarray  # log p(y_t | y_1..y_{t-1})
    ess: np.ndarray  # Of the weights after y_t; NaN for an exact filter.
    resampled: np.ndarray  # On the way to x_t.
    parents: np.ndarray  # The effective number of particles that resampling then kept.


def forward_passes(estimator: Estimator, dynamics: Dynamics, batch: Batch) -> Iterator[ForwardPass]:
    """One for each draw of the batch."""
    belief, draws = estimator.spec.belief, range(len(batch.parameters))
    if not isinstance(belief, ExactBelief):
        return (ForwardPass(estimator, dynamics, batch.inputs(draw)) for draw in draws)
    systems = Systems(belief, estimator.data, batch.parameters, batch.covariates)
    return (_ExactPass(estimator, dynamics, batch.inputs(draw), systems, draw) for draw in draws)


class ForwardPass:
    """The particle filters at one draw."""

    def __init__(self, estimator: Estimator, dynamics: Dynamics, inputs: Inputs) -> None:
        self.estimator, self.spec, self.inputs, self.dynamics = estimator, estimator.spec, inputs, dynamics
        self._loaded: dict[Method, ParticleFilter] = {}

    def run(self, series: int, choice: Choice, report: Report | None = None) -> Course:
        """A fresh run."""
        # Loading and sizing a filter touch every series, so they are not repeated for each one.
        if choice.method not in self._loaded:
            self._loaded[choice.method] = self.estimator.filter(choice.method, self.inputs)
        loaded = self._loaded[choice.method]
        if loaded.jobs["n_particles"][series] != choice.n_particles:
            loaded.set_particles(choice.n_particles)
        loaded.seeds[series] = self.dynamics.rng.random()
        return self._particles(loaded, series, choice, report)

    def tables(self, series: int) -> SimulationTables:
        """For states that end in the axes (row, particle)."""
        data, inputs = self.estimator.data, self.inputs
        return SimulationTables(
            inputs.parameters[series], data[series, ..., None], inputs.covariates[series, ..., None]
        )

    def _rows_at_once(self, n_particles: int) -> int:
        return max(
            1, _VALUES_AT_ONCE // (n_particles * self.spec.description.layout.size * self.spec.substeps)
        )

    def _particles(
        self, loaded: ParticleFilter, series: int, choice: Choice, report: Report | None
    ) -> Course:
        substeps, steps = self.spec.substeps, []
        for part in loaded.record(series, self._rows_at_once(choice.n_particles) * substeps):
            steps.append((part.loglik, part.ess, part.resampled, _effective_parents(part.ancestors)))
            if report:
                self._report_particles(part, self.spec.belief_of(choice.method), series, report)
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

    def _report_particles(self, part: Recording, belief: Belief, series: int, report: Report) -> None:
        """`part` starts at the time of an observation or of x_0. Each such time predicts the next row."""
        substeps, time = self.spec.substeps, part.first_step // self.spec.substeps
        states = belief.points(part.states[::substeps].mT, self.dynamics.rng).transpose(2, 0, 1)
        log_weights = part.log_weights[::substeps]
        weights = np.exp(log_weights - np.nan_to_num(log_weights.max(axis=1, keepdims=True)))
        skipped = int(time == 0)
        report("filtered", time + skipped - 1, WeightedPoints(states[:, skipped:], weights[skipped:]))
        count, tables = min(len(weights), self.estimator.n_rows - time), self.tables(series)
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


class _ExactPass(ForwardPass):
    def __init__(
        self, estimator: Estimator, dynamics: Dynamics, inputs: Inputs, systems: Systems, draw: int
    ) -> None:
        super().__init__(estimator, dynamics, inputs)
        self._belief, self._arrays = systems.belief, partial(systems.arguments, draw)

    def run(self, series: int, choice: Choice, report: Report | None = None) -> Course:
        """Of `choice`, only the count matters: so many observations are drawn for a table's forecast."""
        substeps = self.spec.substeps
        by_step, marginals = self._belief.forward(self._arrays(series), np.s_[substeps - 1 :: substeps])
        if report:
            for name, marginal in marginals.items():
                report(name, 0, marginal)
            if isinstance(predicted := marginals["predicted"], WeightedPoints):
                self._report_forecast(predicted, series, choice.n_particles, report)
        loglik = by_step.reshape(-1, substeps).sum(axis=1)
        unknown = np.full(len(loglik), np.nan)
        return Course(loglik, unknown, np.zeros(len(loglik), bool), unknown)

    def _report_forecast(self, predicted: WeightedPoints, series: int, n_draws: int, report: Report) -> None:
        copies, length = -(-n_draws // predicted.weights.shape[1]), self._rows_at_once(n_draws)
        for first in range(0, len(predicted.weights), length):
            weights = np.repeat(predicted.weights[first : first + length], copies, axis=1)
            states = np.repeat(predicted.values[:, first : first + length], copies, axis=2)
            steps = (first + 1 + np.arange(len(weights))) * self.spec.substeps
            report(
                "forecast",
                first,
                WeightedPoints(self.dynamics.observe(states, self.tables(series), steps), weights),
            )


def _effective_parents(ancestors: np.ndarray) -> np.ndarray:
    n_steps, n = ancestors.shape
    offspring = np.bincount((ancestors + n * np.arange(n_steps)[:, None]).ravel(), minlength=n_steps * n)
    return n * n / (offspring * offspring).reshape(n_steps, n).sum(axis=1)
