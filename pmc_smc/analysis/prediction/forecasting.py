"""`forecast`: the predictive distribution of the states and observations after a row.

Each posterior draw starts from its own draw of the state at that row, given all the data, so the uncertainty
in the parameters and in the state both carry forward. A scenario changes only what comes after.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pmc_smc.analysis.draws import Draws, is_point, select_terms
from pmc_smc.analysis.paths import Paths
from pmc_smc.analysis.prediction.future import futures, require_fitted_past
from pmc_smc.analysis.prediction.onwards import Onwards
from pmc_smc.analysis.prediction.stretch import Stretch
from pmc_smc.analysis.results import require_room
from pmc_smc.analysis.sources import as_trace
from pmc_smc.analysis.trace import with_groups
from pmc_smc.filters.choice import require_count
from pmc_smc.machine.progress import progress
from pmc_smc.variables.new_rows import RowReader


def forecast(
    idata: xr.DataTree | Mapping[str, Any],
    steps: int,
    *,
    covariates: Mapping[str, Any] | pd.DataFrame | None = None,
    times: Any = None,
    do: Mapping[str, Any] | None = None,
    start: Any = None,
    draws: int | None = None,
    var_names: str | Sequence[str] | None = None,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """A copy of the trace with the group `predictions`: `<name>` and `<name>_state` for `steps` more rows.

    Each draw is one future, from p(x_T+1.., y_T+1.. | y_1..y_T). The labels continue the data's index.

    Parameters
    ----------
    idata
        A trace, or a point: a dict of the parameters' values.
    covariates
        The future rows of every covariate, as values or as an expression of model variables. For a
        covariate that is computed from `pm.Data`, the future rows of those data serve instead.
        Labelled rows and columns are matched by label.
    times
        The future rows' times or labels, where they should not keep the data's usual spacing.
    do
        A scenario: values or expressions for model variables or `pm.Data`, by name. They act only after
        `start`. Under one `random_seed`, scenarios share their first states and their noise.
    start
        A row's label; the last row by default. From an earlier row, the `steps` rows that follow it are drawn
        again, from its smoothed state and with the model's own covariates. A row of the forecast delays `do`.
    draws
        How many futures to draw. The default is one for each draw of a trace, and 1,000 at a point.
    var_names
        The state-space variables to forecast. The default is all of them.
    """
    require_count(steps, "steps")
    terms = [term.drawing_lags() for term in select_terms(model, var_names)]
    at_a_point = is_point(idata)
    kept = Draws(idata := as_trace(idata, draws, terms, steps))
    require_room(2 * kept.count * steps, kept.count, steps)
    require_fitted_past(idata, terms)
    stretches, delays = zip(
        *(Stretch.after(start, RowReader(term), steps, times) for term in terms), strict=True
    )
    scenarios = futures(stretches, covariates, do)
    baselines = futures(stretches, covariates, None) if any(delays) else scenarios
    rng, predictions = np.random.default_rng(random_seed), dict[str, xr.DataArray]()
    with progress("Forecasting", 2 * kept.count * len(terms), progressbar) as advance:
        paths = Paths(kept, rng, advance)
        for term, scenario, baseline, delay in zip(terms, scenarios, baselines, delays, strict=True):
            onwards = Onwards(scenario, kept, len(terms) > 1, rng, "the forecast")
            kept.require_valid(term)
            first = np.empty((kept.count, len(term.observed), 1, term.spec.description.layout.size))
            if at_a_point and scenario.stretch.first == term.observed.shape[1]:
                paths.fill_last_at_a_point(term, first)
            else:
                paths.fill(term, first, scenario.stretch.first - 1)
            predictions |= onwards.run(advance, first[:, :, 0], baseline, delay)
    return with_groups(idata, {"predictions": predictions})
