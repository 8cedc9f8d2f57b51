"""A learner's state as labelled arrays: the posterior, its history, the filtered state and forecasts."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmc_smc.filters.simulation.dynamics import Dynamics, SimulationTables
from pmc_smc.filters.simulation.simulate import run_onwards
from pmc_smc.filters.simulation.strays import CheckedDynamics
from pmc_smc.online.history import QUANTILES, STATISTICS, SUMMARIES, by_name
from pmc_smc.online.parameters import Columns
from pmc_smc.online.population.cloud import Cloud, systematic
from pmc_smc.online.population.learning import LearnerState, Learning
from pmc_smc.online.states import draw_states, state_moments
from pmc_smc.online.table import RowStore
from pmc_smc.online.timing import index_of
from pmc_smc.online.tracks import turned
from pmc_smc.variables.labels import TIME_DIM, Axes, labelled_quantities

DEFAULT_DRAWS = 2_000
_CHAINS = 4
_DRAWING, _FORECASTING, _DERIVING, _PLACING, _CHOOSING = 1, 2, 3, 5, 6


@dataclass(frozen=True)
class Report:
    learning: Learning
    state: LearnerState

    def turned(self, number: int) -> Report:
        """That of another of the model's state-space variables."""
        if number == self.learning.problem.number:
            return self
        problem, state = turned(self.learning.problem, self.state, number)
        return Report(self.learning.of(problem), state)

    @cached_property
    def _cloud(self) -> Cloud:
        cloud = self.state.cloud
        return self.learning.reported(cloud, self.learning.generator(cloud.n_rows, _PLACING))

    @cached_property
    def _draws(self) -> tuple[np.ndarray, np.ndarray]:
        """Members, and a state of each. Copies stay side by side, where an ESS sees them."""
        problem, cloud = self.learning.problem, self._cloud
        self.learning.require_valid_draws(cloud, self.state.rows, cloud.n_rows)
        count = len(cloud.log_weights) if problem.size else DEFAULT_DRAWS
        chosen = systematic(cloud.weights.shares, count, self.learning.generator(cloud.n_rows, _CHOOSING))
        return chosen, draw_states(problem, cloud, chosen, self._generator(_DRAWING))

    def _generator(self, purpose: int) -> np.random.Generator:
        """Of this state-space variable alone."""
        number = self.learning.problem.number
        return self.learning.generator(self.state.cloud.n_rows, purpose).spawn(number + 1)[number]

    @property
    def _samples(self) -> Axes:
        return {"chain": np.arange(_CHAINS), "draw": np.arange(len(self._draws[0]) // _CHAINS)}

    def _variables(
        self, columns: Columns, matrix: np.ndarray, first: Axes, attrs: dict | None = None
    ) -> xr.Dataset:
        """Model variables, under the model's own dims."""
        model, variables = self.learning.problem.model, {}
        coords = dict(first)
        for name, values in columns.split(matrix.reshape(*map(len, first.values()), columns.size)).items():
            given = model.named_vars_to_dims.get(name) or [None] * len(columns.shapes[name])
            dims = [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(given)]
            for dim, length in zip(dims, columns.shapes[name], strict=True):
                coords[dim] = list(model.coords.get(dim) or range(length))
            variables[name] = ((*first, *dims), values.copy(), attrs)
        return xr.Dataset(variables, coords)

    def _over(
        self, index: pd.Index, values: np.ndarray, last: Axes, first: Mapping[str, Any], whole: Any = (False,)
    ) -> xr.DataArray:
        """`whole` says which components are integers."""
        values = values.astype(int) if all(whole) and np.all(np.abs(values) < 2**62) else values.copy()
        return self.learning.problem.labels.at(index).array(values, last, first)

    @property
    def _now(self) -> pd.Index:
        rows = self.state.rows
        return index_of(rows, len(rows) - 1) if len(rows) else pd.Index(self.learning.problem.times[:1])

    def tree(self) -> xr.DataTree:
        problem, (chosen, states), rows = self.learning.problem, self._draws, self.state.rows
        reported, labels, name = problem.parameters.reported, problem.labels, problem.term.name
        posterior = self._variables(
            reported.columns, reported(self._cloud.members.position[chosen]), self._samples
        )
        posterior.attrs = {
            "inference_library": "pmc_smc",
            "method": self.learning.settings.method,
            "approximate": int(self.learning.settings.method != "smc2"),
            "log_evidence": self.state.cloud.weights.log_mean,
            "log_evidence_error": self.state.cloud.evidence_error,
        }
        current = self._over(
            self._now, states, labels.state, self._samples, problem.spec.description.layout.integer
        )
        groups = {"posterior": posterior, "states": xr.Dataset({f"{name}_state": current})}
        if len(rows) and problem.spec.description.quantities:
            dynamics = Dynamics(problem.spec.description, self._generator(_DERIVING))
            tables, last = self._tables(rows, len(rows) - 1), states.transpose(2, 0, 1)[:, None]
            groups["states"].update(self._quantities(self._now, dynamics.derive(last, tables, np.s_[-1:])))
        if len(rows):
            recent = rows.between("observed", rows.unbroken_from).swapaxes(0, 1)
            observed = self._over(index_of(rows, rows.unbroken_from), recent, labels.observation, {})
            groups["observed_data"] = xr.Dataset({name: observed})
        if len(self.state.history) and not problem.number:
            groups |= {
                f"history{path.rstrip('/')}": group for path, group in self.history().to_dict().items()
            }
        return xr.DataTree.from_dict(groups)

    def history(self) -> xr.DataTree:
        problem, history = self.learning.problem, by_name(self.state.history)
        if not history:
            raise ValueError("The learner has no history before its first row. Call `update` first.")
        # The rows of several variables have no one clock, so they are numbered in the order that they came.
        dim, levels = (
            self._untaken("step" if problem.others else problem.labels.time),
            self._untaken("quantile"),
        )
        time = {
            dim: self.state.history.numbers + 1 if problem.others else index_of(self.state.rows).to_numpy()
        }
        groups = {"/": xr.Dataset({name: (dim, history[name].copy()) for name in STATISTICS}, time)}
        for name in SUMMARIES:
            first = time | ({levels: QUANTILES} if name == "quantiles" else {})
            groups[name] = self._variables(
                problem.parameters.tracked.columns, history[name], first, {TIME_DIM: dim}
            )
        return xr.DataTree.from_dict(groups)

    def _untaken(self, dim: str) -> str:
        """A name for an axis of the history. It gains the series' name if a variable or its dim has it."""
        problem = self.learning.problem
        names = problem.parameters.tracked.columns.shapes
        taken = set(names).union(*(problem.model.named_vars_to_dims.get(name) or () for name in names))
        while dim in taken:
            dim = f"{problem.term.name}_{dim}"
        return dim

    def filtered_state(self) -> xr.Dataset:
        labels = self.learning.problem.labels
        moments = zip(
            ("filtered_mean", "filtered_sd"),
            state_moments(self.learning.problem, self.state.cloud),
            strict=True,
        )
        return xr.Dataset(
            {name: self._over(self._now, values, labels.state, {}) for name, values in moments}
        ).squeeze(labels.time)

    def forecast(self, rows: RowStore) -> xr.Dataset:
        """Over those of `rows` that the cloud has not seen."""
        problem, cloud, states = self.learning.problem, self.state.cloud, self._draws[1]
        description, labels = problem.declared.description, problem.labels
        if description.diffuse and np.isnan(states).any():
            raise ValueError(
                "The rows so far do not determine the diffuse start. Call `update` with more first."
            )
        dynamics = CheckedDynamics(problem.declared, self._generator(_FORECASTING), "the forecast")
        tables = self._tables(rows, cloud.n_rows)
        states = states.transpose(2, 0, 1)
        paths = np.empty((description.layout.size, len(rows) - cloud.n_rows, *states.shape[1:]))
        observed, quantities = run_onwards(dynamics, states, tables, paths)
        index, name = index_of(rows, cloud.n_rows), problem.term.name
        parts = {
            name: (observed, labels.observation, description.counted),
            f"{name}_state": (paths, labels.state, description.layout.integer),
        }
        return xr.Dataset(
            {
                key: self._over(index, values.transpose(2, 3, 1, 0), last, self._samples, whole)
                for key, (values, last, whole) in parts.items()
            }
            | self._quantities(index, quantities)
        )

    def _tables(self, rows: RowStore, first: int) -> SimulationTables:
        """For the drawn members, over the rows from `first` on."""
        over_steps = self.learning.problem.tables(rows, first, len(rows))
        parameters = self._cloud.members.parameters[self._draws[0]]
        return SimulationTables(
            parameters.transpose(2, 0, 1), *(t.transpose(1, 2, 0)[:, :, None] for t in over_steps)
        )

    def _quantities(self, index: pd.Index, values: np.ndarray) -> dict[str, xr.DataArray]:
        problem = self.learning.problem
        return labelled_quantities(
            problem.term, problem.labels.at(index), values.transpose(2, 3, 1, 0), self._samples
        )
