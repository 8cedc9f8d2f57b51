"""Room for a path and its observations in every posterior draw."""

import math

import numpy as np
import xarray as xr

from pmc_smc.analysis.draws import DrawBatch, Draws
from pmc_smc.analysis.trace import SAMPLE_DIMS
from pmc_smc.filters.simulation.dynamics import Dynamics, SimulationTables
from pmc_smc.machine.limits import require_memory
from pmc_smc.variables.labels import Axes, Labels, labelled_quantities
from pmc_smc.variables.terms import Term

_VALUES_AT_ONCE = 2**20


class Results:
    """`states`, `observations` and `quantities` are (draw, series, row, flat), filled a batch at a time."""

    def __init__(self, term: Term, draws: Draws, labels: Labels, with_observations: bool) -> None:
        assert draws.posterior is not None
        self._term, self._description, self._labels = term, term.spec.description, labels
        self._samples = {dim: draws.posterior[dim].values for dim in SAMPLE_DIMS}
        shape = (draws.count, len(term.observed), len(labels.index))
        sizes = (
            self._description.layout.size,
            self._description.n_observed * with_observations,
            self._description.quantity_layout.size,
        )
        require_room(math.prod(shape) * sum(sizes), draws.count, shape[2])
        self.states, self.observations, self.quantities = (np.empty((*shape, size)) for size in sizes)

    def fill_from_states(
        self, batch: DrawBatch, dynamics: Dynamics, tables: SimulationTables, substeps: int
    ) -> None:
        """Whatever is wanted at each of the batch's states, which must be filled already."""
        states = self.states[batch.span].transpose(3, 2, 0, 1)
        for out, draw in ((self.observations, dynamics.observe), (self.quantities, dynamics.derive)):
            if out.size:
                out[batch.span] = draw(states, tables, np.s_[substeps::substeps]).transpose(2, 3, 1, 0)

    def labelled_states(self) -> dict[str, xr.DataArray]:
        """With the derived quantities, by their names in a trace."""
        states = self._labelled(self.states, self._labels.state, all(self._description.layout.integer))
        quantities = labelled_quantities(self._term, self._labels, self.quantities, self._samples)
        return {f"{self._term.name}_state": states} | quantities

    def labelled_observations(self) -> xr.DataArray:
        return self._labelled(self.observations, self._labels.observation, all(self._description.counted))

    def _labelled(self, values: np.ndarray, axes: Axes, are_counts: bool) -> xr.DataArray:
        return self._labels.array(_as_integers(values) if are_counts else values, axes, self._samples)


def require_room(n_values: int, n_draws: int, n_rows: int) -> None:
    require_memory(8 * n_values, f"Storing {n_draws:,} paths of {n_rows:,} rows")


def _as_integers(values: np.ndarray) -> np.ndarray:
    """The same memory as integers, unless some value is NaN or too large for one."""
    if not -(2**62) < values.min() <= values.max() < 2**62:
        return values
    integers = values.view(np.int64)
    for first in range(0, values.size, _VALUES_AT_ONCE):
        piece = slice(first, first + _VALUES_AT_ONCE)
        integers.reshape(-1)[piece] = values.reshape(-1)[piece].copy()
    return integers
