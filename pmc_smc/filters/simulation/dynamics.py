"""Move given states, and draw their observations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmc_smc.exact.kalman_states import draw_noise
from pmc_smc.machine.sampler import Sampler
from pmc_smc.model.description import Description
from pmc_smc.symbolic.expr import Source


@dataclass(frozen=True)
class SimulationTables:
    """Each has its columns first. `data` and `covariates` have their steps second, with step 0 for x_0."""

    parameters: np.ndarray
    data: np.ndarray
    covariates: np.ndarray

    def reader(self, states: np.ndarray, steps: Any) -> Callable[[Source, Any], Any]:
        """The leaves at `steps`. They must broadcast against `states[0]`."""
        columns = {
            Source.STATE: states,
            Source.PARAMETER: self.parameters,
            Source.DATA: self.data[:, steps],
            Source.COVARIATE: self.covariates[:, steps],
        }
        return lambda source, column: columns[source][column]


class LinearSampler:
    """A `Sampler` of N(slope x + intercept, covariance), by the names of a model's `matrices`."""

    def __init__(self, model: Description, slope: str | None, intercept: str, covariance: str) -> None:
        self._matrices, self._names = model.matrices or {}, (slope, intercept, covariance)

    def __call__(
        self, read: Callable[[Source, Any], Any], shape: tuple[int, ...], rng: np.random.Generator
    ) -> np.ndarray:
        def array(name: str) -> np.ndarray:
            whole = self._matrices[name]
            columns = np.moveaxis(read(whole.source, whole.columns), 0, -1)
            return columns.reshape(*columns.shape[:-1], *whole.shape)

        slope, intercept, covariance = self._names
        mean, covariances = array(intercept), array(covariance)
        if slope:
            mean = mean + np.matvec(array(slope), np.moveaxis(read(Source.STATE, np.s_[:]), 0, -1))
        return np.moveaxis(mean + draw_noise(covariances, shape, rng), -1, 0)


class Dynamics:
    """States come as (state, ...), and results as (state, ...) or (component, ...)."""

    def __init__(self, description: Description, rng: np.random.Generator) -> None:
        self.description, self.rng = description, rng
        self._derive = Sampler(description.quantities.values if description.quantities else ())
        self._move: Sampler | LinearSampler
        self._observe: Sampler | LinearSampler | None
        if description.matrices:
            self._move = LinearSampler(description, "A", "c", "Q")
            self._observe = LinearSampler(description, "C", "d", "R")
        else:
            self._move = Sampler(description.transition.values)
            self._observe = Sampler(description.observation.values) if description.observation else None

    def start(self, model: Description, tables: SimulationTables, shape: tuple[int, ...]) -> np.ndarray:
        """x_0 of this `model`, or of its twin that carries the lags."""
        initial = LinearSampler(model, None, "m0", "P0") if model.matrices else Sampler(model.initial.values)
        return initial(tables.reader(np.empty(0), 0), shape, self.rng)

    def move(self, states: np.ndarray, tables: SimulationTables, steps: Any) -> np.ndarray:
        """One sub-step, into `steps`."""
        return self._move(tables.reader(states, steps), states.shape[1:], self.rng)

    def derive(self, states: np.ndarray, tables: SimulationTables, steps: Any) -> np.ndarray:
        """The quantities of `derived=`, laid out flat."""
        if not self.description.quantities:
            return np.empty((0, *states.shape[1:]))
        return self._derive(tables.reader(states, steps), states.shape[1:], self.rng)

    def observe(self, states: np.ndarray, tables: SimulationTables, steps: Any) -> np.ndarray:
        read, shape = tables.reader(states, steps), states.shape[1:]
        if self._observe:
            return self._observe(read, shape, self.rng)
        # PyTensor refuses the states of dead particles, where compiled code gives NaN.
        alive = np.isfinite(states).all(axis=0)
        draws = np.full((self.description.n_observed, *shape), np.nan)
        if alive.any():
            draws[:, alive] = self.description.draw_observation(
                lambda source, column: np.broadcast_to(read(source, column), shape)[alive],
                int(alive.sum()),
                self.rng,
            ).T
        return draws
