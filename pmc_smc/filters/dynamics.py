"""Move given states, and draw their observations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmc_smc.machine.sampler import Sampler
from pmc_smc.model.description import Description
from pmc_smc.symbolic.expr import Source


@dataclass(frozen=True)
class Tables:
    """Each has its columns first. `data` and `covariates` have their steps second, with step 0 for x_0."""

    parameters: np.ndarray
    data: np.ndarray
    covariates: np.ndarray

    def reader(self, states: np.ndarray, steps: Any) -> Callable[[Source, int], Any]:
        """The leaves at `steps`. They must broadcast against `states[0]`."""
        columns = {
            Source.STATE: states,
            Source.PARAMETER: self.parameters,
            Source.DATA: self.data[:, steps],
            Source.COVARIATE: self.covariates[:, steps],
        }
        return lambda source, column: columns[source][column]


class Dynamics:
    """States come as (state, ...), and results as (state, ...) or (component, ...)."""

    def __init__(self, description: Description, rng: np.random.Generator) -> None:
        self.description, self.rng = description, rng
        self._move = Sampler(description.transition.values)
        self._observe = description.observation and Sampler(description.observation.values)

    def move(self, states: np.ndarray, tables: Tables, steps: Any) -> np.ndarray:
        """One sub-step, into `steps`."""
        return self._move(tables.reader(states, steps), states.shape[1:], self.rng)

    def observe(self, states: np.ndarray, tables: Tables, steps: Any) -> np.ndarray:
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
