"""`simulate`: states and observations over the model's own rows, with no regard to its data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pmc_smc.analysis.draws import Draws, select_terms
from pmc_smc.analysis.prediction.future import futures
from pmc_smc.analysis.prediction.onwards import Onwards
from pmc_smc.analysis.prediction.stretch import Stretch
from pmc_smc.analysis.sources import parameters_to_simulate
from pmc_smc.analysis.trace import with_groups
from pmc_smc.filters.simulation.simulate import require_proper_start
from pmc_smc.machine.progress import progress
from pmc_smc.variables.new_rows import RowReader


def simulate(
    point_or_trace: Mapping[str, Any] | xr.DataTree | None = None,
    *,
    draws: int | None = None,
    do: Mapping[str, Any] | None = None,
    var_names: str | Sequence[str] | None = None,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """A trace whose group `predictions` has `<name>` and `<name>_state`, drawn from `initial` onwards.

    The rows, times and covariates are the model's own, and it need have no data. The group `posterior` holds
    the parameters of each draw, wherever they came from.

    Parameters
    ----------
    point_or_trace
        A dict of the parameters' values, a trace, or the result of `pm.sample_prior_predictive`. The default
        is to draw from the prior.
    draws
        How many series to draw. The default is one for each draw of a trace, and otherwise 1,000.
    do
        A scenario, as in `forecast`, which acts from the start. Under one `random_seed`, scenarios share
        their parameters and their noise.
    var_names
        The state-space variables to simulate. The default is all of them.
    """
    terms, rng = select_terms(model, var_names, unobserved=True), np.random.default_rng(random_seed)
    for term in terms:
        require_proper_start(term.spec.description)
    scenarios = futures([Stretch(RowReader(term), 0, term.observed.shape[1]) for term in terms], None, do)
    trace = parameters_to_simulate(point_or_trace, draws, terms, rng)
    kept, predictions = Draws(trace), dict[str, xr.DataArray]()
    with progress("Simulating", kept.count * len(terms), progressbar) as advance:
        for scenario in scenarios:
            predictions |= Onwards(scenario, kept, len(terms) > 1, rng, "the simulation").run(advance)
    return with_groups(trace, {"predictions": predictions})
