"""Draw states and observations from a model, through the filter loop with nothing to weigh."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pmc_smc.filters.simulation.dynamics import Dynamics, SimulationTables
from pmc_smc.filters.simulation.strays import warn_of_invalid_path
from pmc_smc.filters.spec import Inputs, Spec
from pmc_smc.machine.particles.particle_filter import LoopSettings, ParticleFilter
from pmc_smc.model.description import Description
from pmc_smc.symbolic.expr import Source


def simulate_steps(
    spec: Spec, inputs: Inputs, n_paths: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The simulator's rows as (series, step, row, path), and the table of data columns that it read."""
    n_series = len(inputs.parameters)
    simulator, data = _simulator(spec, inputs)
    simulator.set_particles(n_paths)
    simulator.parameters[:], simulator.covariates[:] = inputs.parameters, inputs.covariates
    simulator.seeds[:, 0] = rng.random(n_series)
    return np.stack([next(simulator.record(series)).states for series in range(n_series)]), data


def _simulator(spec: Spec, inputs: Inputs) -> tuple[ParticleFilter, np.ndarray]:
    """Predictive sampling asks for the same one at every draw, and building it costs more than a run."""
    n_series, n_rows = len(inputs.parameters), inputs.times.shape[-1] - 1
    key = (threading.get_ident(), n_series, inputs.times.tobytes())
    kept_key, kept = spec.scratch.get("simulator", (None, None))
    if kept_key == key:
        return kept
    data = spec.data_table(np.full((n_series, n_rows, spec.description.n_observed), np.nan), inputs.times)
    never_resample = LoopSettings(ess_threshold=0.0, check_every=data.shape[2])
    made = ParticleFilter(spec.derived.simulator, never_resample, data, inputs.covariates), data
    spec.scratch["simulator"] = key, made
    return made


def simulate_observations(spec: Spec, inputs: Inputs, rng: np.random.Generator) -> np.ndarray:
    """One draw of each series, as (series, row, component)."""
    description, observed_steps = spec.description, slice(spec.substeps, None, spec.substeps)
    require_proper_start(description)
    if description.matrices or (description.lags and description.observation is None):
        return _row_by_row(spec, inputs, rng)
    paths, data = simulate_steps(spec, inputs, 1, rng)
    rows = paths[:, observed_steps, :, 0]
    for series in np.flatnonzero(np.isnan(rows).any(axis=(1, 2)))[:1]:
        covariates = inputs.covariates[series % len(inputs.covariates)]
        warn_of_invalid_path(
            spec, paths[series, ..., 0], SimulationTables(inputs.parameters[series], data[series], covariates)
        )
    if description.observation is not None:
        return rows[..., description.layout.size :][..., : description.n_observed]
    tables = {
        Source.STATE: rows.transpose(0, 2, 1),
        Source.PARAMETER: inputs.parameters[..., None],
        Source.DATA: data[..., observed_steps],
        Source.COVARIATE: inputs.covariates[..., observed_steps],
    }

    def read(source: Source, column: int) -> np.ndarray:
        return np.broadcast_to(tables[source][:, column], rows.shape[:2]).ravel()

    draws = description.draw_observation(read, rows.shape[0] * rows.shape[1], rng)
    return draws.reshape(*rows.shape[:2], -1)


def require_proper_start(model: Description) -> None:
    if model.diffuse:
        raise ValueError(
            "A series with a diffuse start has no distribution to draw from. Give the start a normal one, or "
            "use sample_states(posterior_predictive=True) and forecast, which condition on the data."
        )


def _row_by_row(spec: Spec, inputs: Inputs, rng: np.random.Generator) -> np.ndarray:
    """For a model in whole matrices, or lags of an observation that only PyTensor can draw."""
    model, n_series, n_rows = spec.description, len(inputs.parameters), inputs.times.shape[-1] - 1
    if (presample := spec.presample) and model.lags:
        rows = inputs.parameters[:, model.lags.presample.column :]
        presample = replace(presample, rows=rows.reshape(n_series, *model.lags.leaves.shape))
    data = spec.data_table(np.full((n_series, n_rows, model.n_observed), np.nan), inputs.times, presample)
    tables = SimulationTables(
        inputs.parameters.T, data.transpose(1, 2, 0), inputs.covariates.transpose(1, 2, 0)
    )
    dynamics = Dynamics(model, rng)
    start = dynamics.start(model, tables, (n_series,))
    return run_onwards(dynamics, start, tables, np.empty((len(start), n_rows, n_series)))[0].T


def run_onwards(
    dynamics: Dynamics, states: np.ndarray, tables: SimulationTables, paths: np.ndarray
) -> list[np.ndarray]:
    """Fill `paths`, (state, row, ...), from `states`, and return their observations and quantities.

    The first lags are those that the states carry, or else those in the tables.
    """
    model, (size, n_rows) = dynamics.description, paths.shape[:2]
    substeps, states, carried = (tables.data.shape[1] - 1) // n_rows, states[:size], states[size:]
    if lags := model.lags:
        window = np.ones((*lags.kept.shape, *states.shape[1:]))
        if len(carried):
            window[lags.kept] = carried
        else:
            window[:-1] = tables.data[lags.first_column :, 0].reshape(
                *lags.leaves.shape, *tables.data.shape[2:]
            )
        tables = fed = _Fed(
            tables.parameters, tables.data, tables.covariates, tables, lags.first_column, window[:-1]
        )
    drawn, at_rows = [], (dynamics.observe, dynamics.derive)
    for row in range(n_rows):
        for step in range(row * substeps + 1, (row + 1) * substeps + 1):
            paths[:, row] = states = dynamics.move(states, tables, step)
        if lags:
            drawn.append([draw(states, tables, step) for draw in at_rows])
            shifted = np.concatenate([drawn[-1][0][None], fed.lags[:-1]])
            np.copyto(fed.lags, shifted, where=tables.data[lags.first_column - 1, step] > 0)
    if lags:
        return [np.stack(rows, axis=1) for rows in zip(*drawn, strict=True)]
    return [draw(paths, tables, np.s_[substeps::substeps]) for draw in at_rows]


@dataclass(frozen=True)
class _Fed(SimulationTables):
    """Tables in which each path has its own `lags`, as (lag, component, ...)."""

    unfed: SimulationTables
    first_column: int
    lags: np.ndarray

    def reader(self, states: np.ndarray, steps: Any) -> Callable[[Source, Any], Any]:
        read, lags = self.unfed.reader(states, steps), self.lags.reshape(-1, *self.lags.shape[2:])

        def fed(source: Source, column: int) -> Any:
            is_lag = source is Source.DATA and column >= self.first_column
            return lags[column - self.first_column] if is_lag else read(source, column)

        return fed
