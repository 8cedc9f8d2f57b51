"""`most_likely_states`: the one path that maximises p(x_1..x_T | y_1..y_T)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pmc_smc.analysis.draws import DrawBatch, Draws, is_point, select_terms
from pmc_smc.filters.beliefs.systems import Systems
from pmc_smc.filters.simulation.dynamics import Dynamics
from pmc_smc.machine.progress import Advance, progress
from pmc_smc.variables.labels import Labels, labelled_quantities
from pmc_smc.variables.terms import Term


def most_likely_states(
    point: Mapping[str, Any],
    *,
    var_names: str | Sequence[str] | None = None,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """The most likely whole path of the states at a point, in `<name>_state`.

    For a hidden Markov model this is the Viterbi path, which need not pass through each row's most likely
    state. For a linear Gaussian model it is the smoothed mean. Derived quantities follow the path.
    """
    if not is_point(point):
        raise TypeError(
            "most_likely_states takes one point, not a trace. "
            'Give one, such as trace.posterior.to_dataset().mean(["chain", "draw"]).'
        )
    terms, rng, arrays = select_terms(model, var_names), np.random.default_rng(random_seed), {}
    with progress("Decoding", sum(len(term.observed) for term in terms), progressbar) as advance:
        for term in terms:
            spec, labels, (batch,) = term.spec, Labels.of(term, len(terms) > 1), Draws(point).batches(term)
            data = spec.data_table(term.observed, batch.times)
            paths = _decoded(term, batch, data, advance)
            arrays[f"{term.name}_state"] = labels.array(paths, labels.state)
            states, steps = paths.T[:, :, None].astype(float), np.s_[spec.substeps :: spec.substeps]
            quantities = Dynamics(spec.description, rng).derive(states, batch.tables(data), steps)
            arrays |= labelled_quantities(term, labels, quantities.transpose(2, 3, 1, 0))
    return xr.Dataset(arrays)


def _decoded(term: Term, batch: DrawBatch, data: np.ndarray, advance: Advance) -> np.ndarray:
    """As (series, row, state)."""
    spec, paths = term.spec, []
    if reason := spec.derived.objection("exact"):
        raise ValueError(f"The most likely path of {term.name!r} {reason}. Use sample_states for its paths.")
    systems = Systems(spec.derived.analysis("exact"), data, batch.parameters, batch.covariates)
    for series, rows in enumerate(term.observed):
        n_observed = 1 + int(np.flatnonzero(~np.isnan(rows).all(axis=1)).max(initial=0))
        path = systems.belief.most_likely(systems.arguments(0, series), spec.substeps, n_observed)
        if path is None:
            raise ValueError(
                f"No path of {term.name!r} can give its data{f' in series {series}' * spec.is_panel}. "
                "Check the point; filter_states names the row at which the likelihood falls to zero."
            )
        paths.append(path.reshape(len(rows), -1))
        advance(1)
    return np.array(paths)
