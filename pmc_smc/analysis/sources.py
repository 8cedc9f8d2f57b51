"""A point, a trace or the prior, as a trace that has the draws that are asked for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pmc_smc.analysis.draws import is_point
from pmc_smc.analysis.results import require_room
from pmc_smc.analysis.trace import SAMPLE_DIMS, has_group, posterior_of
from pmc_smc.filters.choice import require_count
from pmc_smc.model.graphs import evaluate_once
from pmc_smc.variables.labels import Labels
from pmc_smc.variables.terms import INTERPRETED, Term, is_seed, is_state_space

USUAL_DRAWS = 1_000  # As in one chain of `pm.sample`.


def as_trace(source: Any, draws: int | None, terms: Sequence[Term], steps: int | None = None) -> Any:
    """A point is repeated `draws` times. Of a trace, so many evenly spaced draws make one chain.

    They are for paths of so many `steps`, or else over the data's rows.
    """
    _require_feasible(draws, terms, steps)
    if is_point(source):
        return _with_data(_repeated(source, draws or USUAL_DRAWS, terms), terms)
    posterior = posterior_of(source)
    if draws is None:
        return source
    n_chains, length = (posterior.sizes[dim] for dim in SAMPLE_DIMS)
    chain, draw = np.divmod((2 * np.arange(draws) + 1) * n_chains * length // (2 * draws), length)
    places = {
        "chain": xr.DataArray([chain], dims=SAMPLE_DIMS),
        "draw": xr.DataArray([draw], dims=SAMPLE_DIMS),
    }
    groups = {"posterior": posterior}
    if has_group(source, "posterior"):
        groups = {name: group.to_dataset() for name, group in source.children.items()}
    kept = {name: group for name, group in groups.items() if "draw" not in group.dims}
    for name, group in groups.items():
        if all(np.array_equal(group.coords.get(dim, ()), posterior[dim]) for dim in SAMPLE_DIMS):
            kept[name] = _numbered(group.drop_vars(SAMPLE_DIMS).isel(places))
    return xr.DataTree.from_dict({"posterior": posterior.isel(places)} | kept)


def parameters_to_simulate(
    source: Any, draws: int | None, terms: Sequence[Term], rng: np.random.Generator
) -> Any:
    """As `as_trace`, but the prior serves too: the model's if there is no `source`, or a trace's."""
    if source is None:
        return _from_prior(draws, terms, rng)
    if has_group(source, "prior") and not has_group(source, "posterior"):
        source = _with_data(source["prior"].to_dataset(), terms)
    return as_trace(source, draws, terms)


def _require_feasible(draws: int | None, terms: Sequence[Term], steps: int | None = None) -> None:
    if draws is not None:
        require_count(draws, "draws")
        n_series, n_rows, _ = terms[0].observed.shape
        require_room(draws * n_series * (steps or n_rows), draws, steps or n_rows)


def _from_prior(draws: int | None, terms: Sequence[Term], rng: np.random.Generator) -> xr.DataTree:
    """Draws of the model's free variables, in the place of a posterior."""
    _require_feasible(draws, terms)
    model, draws = terms[0].model.root, draws or USUAL_DRAWS
    read = {parent for term in terms for parent in term.parents}
    free = [rv for rv in model.free_RVs if rv in read or not (is_seed(rv) or is_state_space(rv))]
    values = pm.draw(free, draws, random_seed=rng, mode=INTERPRETED) if free else []
    arrays = {rv.name: np.asarray(x if draws > 1 else [x]) for rv, x in zip(free, values, strict=True)}
    return _with_data(_as_posterior(arrays, draws, model), terms)


def _repeated(point: Mapping[str, Any], count: int, terms: Sequence[Term]) -> xr.Dataset:
    model = terms[0].model.root
    for term in terms:
        term.inputs_at(point)  # It refuses a point that is incomplete or misshapen.
    for data in model.data_vars:
        if data.name in point and not np.array_equal(point[data.name], evaluate_once(data)):
            raise ValueError(
                f"`point` changes the data {data.name!r}. Give that in `do`, or use pm.set_data."
            )
    names = [rv.name for rv in model.free_RVs if rv.name in point and not is_seed(rv)]
    if blank := [name for name in names if np.isnan(np.asarray(point[name], float)).any()]:
        raise ValueError(f"`point` holds NaN in {blank[0]!r}. Give numbers.")
    arrays = {name: np.broadcast_to(point[name], (count, *np.shape(point[name]))) for name in names}
    return _as_posterior(arrays, count, model)


def _as_posterior(arrays: Mapping[str, np.ndarray], count: int, model: pm.Model) -> xr.Dataset:
    posterior = xr.Dataset(coords={"chain": [0], "draw": np.arange(count)})
    for name, values in arrays.items():
        given = model.named_vars_to_dims.get(name) or [None] * (values.ndim - 1)
        dims = [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(given)]
        coords = {dim: list(model.coords[dim]) for dim in dims if model.coords.get(dim) is not None}
        posterior[name] = xr.DataArray(values[None], coords, (*SAMPLE_DIMS, *dims))
    return posterior


def _numbered(draws: xr.Dataset) -> xr.Dataset:
    return draws.assign_coords({dim: np.arange(draws.sizes[dim]) for dim in SAMPLE_DIMS})


def _with_data(posterior: xr.Dataset, terms: Sequence[Term]) -> xr.DataTree:
    """Plots show the data beside what is drawn."""
    data = {}
    for term in terms:
        labels = Labels.of(term, len(terms) > 1)
        data[term.name] = labels.array(term.observed, labels.observation)
    return xr.DataTree.from_dict({"posterior": posterior, "observed_data": xr.Dataset(data)})
