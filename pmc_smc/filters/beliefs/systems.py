"""The exact filters' matrices as numbers, for use outside a PyTensor graph."""

import math
from collections.abc import Callable

import numpy as np

from pmc_smc.filters.beliefs.exact import ExactBelief
from pmc_smc.machine.limits import require_memory
from pmc_smc.model.description import FIRST_OBSERVED_COLUMN, Whole
from pmc_smc.model.structure import AT_THE_START, LinearSystem
from pmc_smc.symbolic.evaluation import evaluate
from pmc_smc.symbolic.expr import Source


class Systems:
    """The systems of many draws and series at once, since Python visits each entry of each matrix.

    `parameters` is (draw, series, column), `covariates` (draw, series or 1, column, step) and `data`
    (series, column, step).
    """

    def __init__(
        self, belief: ExactBelief, data: np.ndarray, parameters: np.ndarray, covariates: np.ndarray
    ) -> None:
        self.belief = belief
        tables = {
            Source.PARAMETER: parameters[..., None],
            Source.DATA: data[None, ..., 1:],
            Source.COVARIATE: covariates[..., 1:],
        }
        self._arrays = {}
        if isinstance(belief.system, LinearSystem):
            size = belief.model.n_observed
            values, seen, _ = np.split(
                tables[Source.DATA][:, :, FIRST_OBSERVED_COLUMN:], [size, 2 * size], axis=2
            )
            self._arrays["y"] = np.where(seen, values, np.nan).swapaxes(2, 3)
        for name, entries in vars(belief.system).items():
            if isinstance(entries, Whole):
                columns = tables[entries.source][:, :, entries.columns].swapaxes(2, 3)
                array = columns.reshape(*columns.shape[:3], *entries.shape)
            else:
                array = _evaluated(entries, lambda source, column: tables[source][:, :, column])
            self._arrays[name] = array[:, :, 0] if name in AT_THE_START else array

    def arguments(self, draw: int, series: int) -> dict[str, np.ndarray]:
        """Those of `kalman_filter` or `forward_filter`, with a row for each sub-step."""
        return {name: _at(_at(array, draw), series) for name, array in self._arrays.items()}

    def logliks(self, draw: int) -> np.ndarray:
        """The log-likelihood of each series."""
        return self.belief.kernel()(*(_at(array, draw) for array in self._arrays.values()), False)[0]


def _evaluated(entries: np.ndarray, read: Callable[[Source, int], np.ndarray]) -> np.ndarray:
    """An array of expressions as (draw, series, step, *shape), where an axis that it ignores has length 1."""
    flat = entries.ravel()
    varying = [position for position, entry in enumerate(flat) if entry.op != "constant"]
    columns = evaluate(flat[varying], read)
    leading = np.broadcast_shapes((1, 1, 1), *{column.shape for column in columns})
    require_memory(8 * math.prod(leading) * flat.size, f"An array of shape {entries.shape} at every step")
    array = np.empty((*leading, flat.size))
    array[:] = [entry.value if entry.op == "constant" else 0.0 for entry in flat]
    for position, column in zip(varying, columns, strict=True):
        array[..., position] = column
    return array.reshape(*leading, *entries.shape)


def _at(array: np.ndarray, index: int) -> np.ndarray:
    return array[0 if len(array) == 1 else index]
