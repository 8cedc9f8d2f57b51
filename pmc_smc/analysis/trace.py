"""Read the groups of a trace, and add to them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import xarray as xr

SAMPLE_DIMS = ("chain", "draw")


def group_of(trace: Any, group: str, cure: str = "Give the result of pm.sample().") -> xr.Dataset:
    if not has_group(trace, group):
        raise ValueError(f"The trace has no group {group!r}. {cure}")
    return trace[group].to_dataset()


def has_group(trace: Any, group: str) -> bool:
    return isinstance(trace, xr.DataTree) and group in trace.children


def posterior_of(trace: Any) -> xr.Dataset:
    """The posterior of a trace, or a Dataset of draws as it is."""
    posterior = trace.to_dataset() if isinstance(trace, xr.DataTree) and trace.is_leaf else trace
    if not isinstance(posterior, xr.Dataset):
        posterior = group_of(trace, "posterior")
    if not all(posterior.sizes.get(dim) for dim in SAMPLE_DIMS):
        raise ValueError(
            "The posterior needs both `chain` and `draw`. Select with lists, as in .sel(chain=[0])."
        )
    return posterior


def parameters_of(trace: Any) -> xr.Dataset:
    """The posterior without the filters' seeds."""
    posterior = posterior_of(trace)
    seeds = [name for name in map(str, posterior.data_vars) if name.endswith("_seed")]
    if has_group(trace, "observed_data"):
        seeds = [name for name in seeds if name.removesuffix("_seed") in trace["observed_data"]]
    return posterior.drop_vars(seeds)


def with_groups(trace: Any, groups: Mapping[str, Mapping[str, xr.DataArray]]) -> xr.DataTree:
    """A new tree that shares the trace's arrays and has these variables too, in place of any namesakes."""
    is_tree = has_group(trace, "posterior")
    extended = trace.copy() if is_tree else xr.DataTree.from_dict({"posterior": posterior_of(trace)})
    for name, variables in groups.items():
        added = xr.Dataset(variables)
        if name in extended.children:
            kept = {key: old for key, old in extended[name].data_vars.items() if key not in variables}
            with suppress(ValueError):  # Variables on other coordinates belong to an earlier request.
                added = xr.merge([xr.Dataset(kept), added], join="exact", compat="equals")
        extended[name] = xr.DataTree(added)
    return extended
