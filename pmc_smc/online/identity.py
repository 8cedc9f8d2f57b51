"""Tell whether a checkpoint belongs to a model, by what the model means and not by how it is compiled.

Names and shapes must agree. So must its densities at some stored points, and, because a transition need
not have a density, the distribution of some simulated states. None of these changes between releases.
"""

from dataclasses import replace

import numpy as np
import xarray as xr
from scipy import stats

from pmc_smc.filters.simulation.dynamics import Dynamics, SimulationTables
from pmc_smc.machine.sampler import Sampler
from pmc_smc.online.population.cloud import systematic
from pmc_smc.online.population.learning import LearnerState
from pmc_smc.online.problem import Problem
from pmc_smc.online.states import draw_states
from pmc_smc.online.stream import model_rows
from pmc_smc.symbolic.expr import Source

_PROBES, _SIMULATIONS = 16, 4_000
_FALSE_ALARM = 1e-12


def outline(problem: Problem) -> dict[str, object]:
    description = problem.spec.description
    return {
        "series": [problem.term.name, problem.n_series, description.n_observed],
        "variables": {name: list(shape) for name, shape in problem.parameters.columns.shapes.items()},
        "states": [list(description.layout.names or ()), description.layout.size],
        "covariates": [[name, known.size] for name, known in description.covariates.items()],
        "substeps": problem.spec.max_dt or problem.spec.substeps,
        "exact": not problem.spec.belief.is_noisy,
        "integrated": int(problem.method.kind.integrates),
    }


def take_probes(problem: Problem, state: LearnerState) -> xr.Dataset:
    rng = np.random.default_rng(0)
    chosen = systematic(state.cloud.weights.shares, _PROBES, rng)
    states = np.nan_to_num(draw_states(problem, state.cloud, chosen, rng)[:, 0].T)  # NaN while still diffuse.
    moved = Dynamics(problem.spec.description, rng).move(states, _tables(problem, state, chosen), -1)
    probes = xr.Dataset(
        {"member": ("probe", chosen), "state": (("row", "probe"), states), "moved": (("row", "probe"), moved)}
    )
    return probes.assign(_measure(problem, state, probes))


def find_difference(problem: Problem, state: LearnerState, probes: xr.Dataset) -> str | None:
    """What tells the model from the one that `probes` were taken of, if anything does."""
    for name, (dims, values) in _measure(problem, state, probes).items():
        if name not in probes:
            continue
        stored = probes[name].values
        if "simulation" in dims:
            pairs = zip(_rounded(values), _rounded(stored), strict=True)
            same = all(stats.ks_2samp(*pair, method="asymp").pvalue > _FALSE_ALARM for pair in pairs)
        else:
            same = np.allclose(values, stored, rtol=1e-6, atol=1e-6, equal_nan=True)
        if not same:
            return name.removeprefix("log_").replace("_", " ")
    own = model_rows(problem)
    if len(shared := state.rows.numbers[state.rows.numbers < len(own)]):
        gaps = np.abs(own["observed"][shared] - state.rows["observed"][: len(shared)])
        if np.any(gaps > 1e-6 * np.abs(own["observed"][shared])):
            return "observed data"
    return None


def _rounded(values: np.ndarray) -> np.ndarray:
    """So that a state without noise is equal to itself on another processor."""
    fractions, exponents = np.frexp(np.nan_to_num(values))
    return np.ldexp(fractions.round(6), exponents)


def _tables(problem: Problem, state: LearnerState, members: np.ndarray) -> SimulationTables:
    """For the last row of the first series, with ones for whatever is missing."""
    description, rows = problem.spec.description, state.rows
    observed = np.ones(description.n_observed)
    covariates = np.ones(sum(known.size for known in description.covariates.values()))
    if len(rows):
        observed, covariates = np.nan_to_num(rows["observed"][-1, 0], nan=1.0), rows["covariates"][-1, 0]
    panel = np.tile(observed, (problem.n_series, 1, 1))
    data = problem.spec.data_table(panel, np.array([0.0, problem.spec.max_dt or 1.0]))[0]
    return SimulationTables(state.cloud.members.parameters[members, 0].T, data, covariates[:, None])


def _measure(
    problem: Problem, state: LearnerState, probes: xr.Dataset
) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    description, rng = problem.spec.description, np.random.default_rng(0)
    members, states, moved = (probes[name].values for name in ("member", "state", "moved"))
    tables = _tables(problem, state, members)
    read = tables.reader(states, -1)

    def read_move(source: Source, column: int) -> np.ndarray:
        return moved[column] if source is Source.OTHER else read(source, column)

    densities = {
        "log_prior": state.cloud.members.log_prior[members],
        "log_other_terms": state.cloud.members.log_others[members],
    }
    for name in ("log_observation", "log_transition"):
        if (density := getattr(description, name)) is not None:
            densities[name] = Sampler([density])(read_move, (_PROBES,), rng)[0]
    if problem.statistics:
        held = state.cloud.members.take(members)
        densities["sufficient_statistics"] = problem.statistics.loglik(
            held.parameters, problem.sums(held.filters)
        )
    # All at the first probe, so that the spread between probes hides nothing.
    first = replace(tables, parameters=tables.parameters[:, 0]).reader(states[:, 0], -1)
    draws = {
        name: Sampler(getattr(description, name).values)(first, (_SIMULATIONS,), rng)
        for name in ("initial", "transition")
    }
    return {name: (("probe",), values) for name, values in densities.items()} | {
        f"{name}_distribution": (("row", "simulation"), values) for name, values in draws.items()
    }
