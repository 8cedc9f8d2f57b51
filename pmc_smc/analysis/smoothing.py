"""`sample_states`: the smoothing distribution, p(x_1..x_T | y_1..y_T), with the parameters integrated out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pmc_smc.analysis.draws import Draws, select_terms
from pmc_smc.analysis.paths import Paths
from pmc_smc.analysis.results import Results
from pmc_smc.analysis.sources import as_trace
from pmc_smc.analysis.trace import has_group, with_groups
from pmc_smc.filters.simulation.strays import CheckedDynamics
from pmc_smc.machine.progress import progress
from pmc_smc.variables.labels import Labels


def sample_states(
    idata: xr.DataTree | Mapping[str, Any],
    *,
    draws: int | None = None,
    var_names: str | Sequence[str] | None = None,
    posterior_predictive: bool = False,
    client: Any = None,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """A copy of the trace with the group `states`: in `<name>_state`, one smoothed path for each draw.

    A draw's path and parameters together follow their joint posterior, given all the data.

    Parameters
    ----------
    idata
        A trace, or a point: a dict of the parameters' values.
    draws
        How many paths to draw. The default is one for each draw of a trace, and 1,000 at a point.
    var_names
        The state-space variables to treat. The default is all of them.
    posterior_predictive
        Also draw an observation at each state of each path, into the group `posterior_predictive`.
    client
        A Dask client, to share the draws among its workers. It does not change the result.
    """
    terms = select_terms(model, var_names)
    kept = Draws(idata := as_trace(idata, draws, terms))
    rng, states, replicates = np.random.default_rng(random_seed), dict[str, xr.DataArray](), {}
    with progress("Sampling states", kept.count * len(terms), progressbar) as advance:
        paths = Paths(kept, rng, advance, client=client)
        for term in terms:
            if (lags := term.spec.description.lags) and (
                posterior_predictive or term.spec.description.quantities or lags.in_moves.any()
            ):
                term = term.drawing_lags()
            spec = term.spec
            results = Results(term, kept, Labels.of(term, len(terms) > 1), posterior_predictive)
            dynamics = CheckedDynamics(spec, np.random.default_rng(rng.integers(2**63)), term.name)
            kept.require_valid(term)
            paths.fill(term, results.states)
            if posterior_predictive or spec.description.quantities:
                for batch in kept.batches(term):
                    tables = batch.tables(spec.data_table(term.observed, batch.times))
                    results.fill_from_states(batch, dynamics, tables, spec.substeps)
            states |= results.labelled_states()
            if posterior_predictive:
                replicates[term.name] = _like_observed(results.labelled_observations(), term.name, idata)
    groups = {"states": states} | ({"posterior_predictive": replicates} if replicates else {})
    return with_groups(idata, groups)


def _like_observed(replicates: xr.DataArray, name: str, idata: xr.DataTree) -> xr.DataArray:
    """ArviZ's predictive checks match replicates to the data by dimension and label."""
    if not has_group(idata, "observed_data") or name not in idata["observed_data"]:
        return replicates
    observed = idata["observed_data"][name]
    if observed.shape != replicates.shape[2:]:
        return replicates
    coords = {"chain": replicates["chain"], "draw": replicates["draw"], **observed.coords}
    return xr.DataArray(replicates.values, coords, ("chain", "draw", *observed.dims))
