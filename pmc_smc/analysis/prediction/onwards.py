"""Run every draw over a stretch of rows, for `forecast` and `simulate`.

Each step takes the same noise whatever the parameters are, and nearly every draw rises with its noise. Runs
from one seed therefore have common random numbers: path by path, they differ by their scenarios alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pmc_smc.analysis.draws import DrawBatch, Draws
from pmc_smc.analysis.prediction.future import Future
from pmc_smc.analysis.results import Results
from pmc_smc.filters.simulation.dynamics import SimulationTables
from pmc_smc.filters.simulation.simulate import run_onwards, simulate_steps
from pmc_smc.filters.simulation.strays import CheckedDynamics
from pmc_smc.machine.progress import Advance
from pmc_smc.symbolic.expr import Source
from pmc_smc.variables.labels import Labels

ROWS_BEFORE = "rows_before"  # The attribute that says how many of the data's rows a prediction follows.
# Each step of a batch is a call from Python, so batches must not shrink as the forecast grows.
_MOVED_AT_ONCE, _VALUES_AT_ONCE = (256, 2_048), 2**23
# Where each path has so many steps to itself, those calls cost more than compiling a loop over the steps.
_STEPS_WORTH_A_LOOP = 1_000


class Onwards:
    """`rows` names the stretch in messages."""

    def __init__(
        self, future: Future, draws: Draws, among_several: bool, rng: np.random.Generator, rows: str
    ) -> None:
        self.future, self.draws, stretch = future, draws, future.stretch
        labels = Labels.of(stretch.reader.term, among_several).at(stretch.index)
        self.results = Results(future, draws, labels, with_observations=True)
        self.dynamics = CheckedDynamics(future.spec, np.random.default_rng(rng.integers(2**63)), rows)

    def run(
        self,
        advance: Advance,
        first: np.ndarray | None = None,
        baseline: Future | None = None,
        delay: int = 0,
    ) -> dict[str, xr.DataArray]:
        """From the `first` states, (draw, series, state), or `initial`. The `baseline` has `delay` rows."""
        future, results, stretch = self.future, self.results, self.future.stretch
        size = self._batch_size()
        data = future.spec.data_table(future.observed, stretch.grid)
        before = self.draws.batches(baseline or future, size)
        for batch in self.draws.batches(future, size):
            tables = batch.tables(data)
            if delay:
                tables = _Delayed(
                    **vars(tables), before=next(before).tables(data), step=delay * future.spec.substeps
                )
            if first is None and self._run_long_paths(batch):
                results.fill_from_states(batch, self.dynamics, tables, future.spec.substeps)
            else:
                self._run_together(batch, tables, first)
            advance(len(batch))
        np.copyto(results.observations[:, :, : stretch.n_own], np.nan, where=stretch.absent[..., None])
        arrays = {future.name: results.labelled_observations()} | results.labelled_states()
        return {name: array.assign_attrs({ROWS_BEFORE: stretch.first}) for name, array in arrays.items()}

    def _batch_size(self) -> int:
        spec, (n_series, n_rows, n_observed) = self.future.spec, self.future.observed.shape
        covariates = sum(covariate.size for covariate in spec.description.covariates.values())
        values = n_rows * (spec.substeps * covariates + spec.description.layout.size + n_observed)
        return max(1, int(np.clip(_VALUES_AT_ONCE // values, *_MOVED_AT_ONCE)) // n_series)

    def _run_together(self, batch: DrawBatch, tables: SimulationTables, first: np.ndarray | None) -> None:
        results = self.results
        if first is None:
            states = self.dynamics.start(
                self.future.at_the_start.description, tables, batch.parameters.shape[:2]
            )
        else:
            states = first[batch.span].transpose(2, 0, 1)
        drawn = run_onwards(self.dynamics, states, tables, results.states[batch.span].transpose(3, 2, 0, 1))
        results.observations[batch.span], results.quantities[batch.span] = (
            d.transpose(2, 3, 1, 0) for d in drawn
        )

    def _run_long_paths(self, batch: DrawBatch) -> bool:
        """Fill in the states of a few long paths, if they are such. An invalid one is left to be named."""
        spec, out = self.future.spec, self.results.states[batch.span]
        n_paths, model = self.draws.count * out.shape[1], spec.description
        if model.matrices or model.lags or out.shape[2] * spec.substeps < _STEPS_WORTH_A_LOOP * n_paths:
            return False
        for draw in range(len(batch)):
            steps, _ = simulate_steps(spec, batch.inputs(draw), 1, self.dynamics.rng)
            out[draw] = steps[:, spec.substeps :: spec.substeps, : model.layout.size, 0]
        return not np.isnan(out).any()


@dataclass(frozen=True)
class _Delayed(SimulationTables):
    """Tables that take the place of those `before` only after `step`."""

    before: SimulationTables
    step: int

    def reader(self, states: np.ndarray, steps: Any) -> Callable[[Source, Any], Any]:
        old, new = self.before.reader(states, steps), super().reader(states, steps)
        if not isinstance(steps, slice):
            return new if steps > self.step else old
        is_later = np.arange(self.data.shape[1])[steps, None, None] > self.step

        def read(source: Source, column: Any) -> Any:
            options = [each(source, column) for each in (new, old)]
            if source is Source.PARAMETER:  # They have no axis for the steps.
                options = [np.expand_dims(option, -3) for option in options]
            return options[0] if np.array_equal(*options) else np.where(is_later, *options)

        return read
