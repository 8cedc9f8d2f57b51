"""`forecast`: the predictive distribution of the states and observations after the data.

Each posterior draw starts from its own draw of x_T, so the uncertainty in the parameters and in the
last state both carry forward.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pmc_smc.analysis.draws import DrawBatch, Draws, select_terms
from pmc_smc.analysis.future import Future, futures, require_fitted_past
from pmc_smc.analysis.paths import Paths
from pmc_smc.analysis.results import Results, require_room
from pmc_smc.analysis.trace import with_groups
from pmc_smc.filters.choice import require_count
from pmc_smc.filters.simulation.dynamics import Dynamics
from pmc_smc.filters.simulation.simulate import run_onwards
from pmc_smc.filters.simulation.strays import CheckedDynamics
from pmc_smc.machine.progress import progress
from pmc_smc.variables.labels import Labels

# Each step of a batch is a call from Python, so batches must not shrink as the forecast grows.
_FEWEST_MOVED_AT_ONCE = 256


def forecast(
    idata: xr.DataTree,
    steps: int,
    *,
    covariates: Mapping[str, Any] | pd.DataFrame | None = None,
    times: Any = None,
    do: Mapping[str, Any] | None = None,
    var_names: str | Sequence[str] | None = None,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """A copy of the trace with the group `predictions`: `<name>` and `<name>_state` for `steps` more rows.

    Each draw is one future, from p(x_T+1.., y_T+1.. | y_1..y_T). The labels continue the data's index.

    Parameters
    ----------
    covariates
        The future rows of every covariate, as values or as an expression of model variables. For a
        covariate that is computed from `pm.Data`, the future rows of those data serve instead.
        Labelled rows and columns are matched by label.
    times
        The future rows' times or labels, where they should not keep the data's usual spacing.
    do
        A scenario: values or expressions for model variables or `pm.Data`, by name. They act only after the
        last row. Under one `random_seed`, scenarios share their last states and their noise.
    var_names
        The state-space variables to forecast. The default is all of them.
    """
    require_count(steps, "steps")
    terms, draws = select_terms(model, var_names), Draws.of_trace(idata)
    terms = [term.drawing_lags() for term in terms]
    require_room(2 * draws.count * steps, draws.count, steps)
    require_fitted_past(idata, terms)
    ahead, rng, predictions = (
        futures(terms, steps, covariates, times, do),
        np.random.default_rng(random_seed),
        {},
    )
    with progress("Forecasting", draws.count * len(terms), progressbar) as advance:
        ends = Paths(draws, rng, advance, last_row_only=True)
        for term, future in zip(terms, ahead, strict=True):
            labels = Labels.of(term, len(terms) > 1).at(future.index)
            results = Results(future, draws, labels, with_observations=True)
            dynamics = CheckedDynamics(
                future.spec, np.random.default_rng(rng.integers(2**63)), "the forecast"
            )
            draws.require_valid(term)
            last = np.empty((draws.count, len(term.observed), 1, term.spec.description.layout.size))
            ends.fill(term, last)
            size = max(draws.batch_size(term, steps), _FEWEST_MOVED_AT_ONCE // len(term.observed))
            for batch in draws.batches(future, size):
                _continue(last[batch.span, :, 0], future, batch, dynamics, results)
            predictions[term.name] = results.labelled_observations()
            predictions |= results.labelled_states()
    return with_groups(idata, {"predictions": predictions})


def _continue(
    last: np.ndarray, future: Future, batch: DrawBatch, dynamics: Dynamics, results: Results
) -> None:
    """Simulate a batch onwards from its `last` states, (draw, series, state)."""
    tables = batch.tables(future.spec.data_table(future.observed, batch.times))
    paths = results.states[batch.span].transpose(3, 2, 0, 1)
    drawn = run_onwards(dynamics, last.transpose(2, 0, 1), tables, paths)
    results.observations[batch.span], results.quantities[batch.span] = (
        d.transpose(2, 3, 1, 0) for d in drawn
    )
