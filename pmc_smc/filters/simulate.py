"""Draw states and observations from a model, through the filter loop with nothing to weigh."""

import threading

import numpy as np

from pmc_smc.filters.dynamics import Dynamics, LinearSampler, Tables
from pmc_smc.filters.spec import Inputs, Spec
from pmc_smc.machine.particles.particle_filter import LoopSettings, ParticleFilter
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
    if description.diffuse:
        raise ValueError(
            "A series with a diffuse start has no distribution to draw from. Give the start a normal one, or "
            "use sample_states(posterior_predictive=True) and forecast, which condition on the data."
        )
    if description.matrices:
        return _by_matrices(spec, inputs, rng)
    paths, data = simulate_steps(spec, inputs, 1, rng)
    rows = paths[:, observed_steps, :, 0]
    if description.observation is not None:
        return rows[..., description.layout.size :]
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


def _by_matrices(spec: Spec, inputs: Inputs, rng: np.random.Generator) -> np.ndarray:
    dynamics, covariates = Dynamics(spec.description, rng), inputs.covariates.transpose(1, 2, 0)
    tables, rows = Tables(inputs.parameters.T, covariates[:0], covariates), []
    start = LinearSampler(spec.description, None, "m0", "P0")
    states = start(tables.reader(np.empty(0), 0), (len(inputs.parameters),), rng)
    for step in range(1, covariates.shape[1]):
        states = dynamics.move(states, tables, step)
        if step % spec.substeps == 0:
            rows.append(dynamics.observe(states, tables, step))
    return np.transpose(rows, (2, 0, 1))
