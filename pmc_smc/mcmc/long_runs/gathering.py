"""Move the snapshots of a finished trace from its sample stats to a group of their own, one text a chain.

Among the stats, text would break reductions such as `max`, and xarray reads it from netCDF with every draw as
wide as the longest. In their own group the snapshots also outlast any selection of draws.
"""

from typing import Any

import numpy as np
import xarray as xr

from pmc_smc.mcmc.long_runs.snapshots import STAT

GROUP = "sampler_state"


def stats_named(stats: Any, name: str) -> list[str]:
    """A ZarrTrace has a stat for each step method, with a prefix."""
    return [key for key in stats.data_vars if key.split("__")[-1] == name]


def texts_of(trace: xr.DataTree) -> list[str]:
    """Each chain's snapshots, parted by spaces."""
    if GROUP in trace.children:
        return list(map(str, trace[GROUP]["snapshots"].to_numpy()))
    groups = [trace[name] for name in ("warmup_sample_stats", "sample_stats") if name in trace.children]
    columns = [
        group[key].transpose("chain", ...).to_numpy() for group in groups for key in stats_named(group, STAT)
    ]
    return [
        " ".join(filter(None, (text for column in chain for text in column.ravel().tolist())))
        for chain in zip(*columns, strict=True)
    ]


def with_texts(trace: xr.DataTree, texts: list[str]) -> xr.DataTree:
    groups = {"/": trace.to_dataset()} | {name: node.to_dataset() for name, node in trace.children.items()}
    for name in groups.keys() & {"warmup_sample_stats", "sample_stats"}:
        groups[name] = groups[name].drop_vars(stats_named(groups[name], STAT))
    chains = {"chain": groups["sample_stats"]["chain"]}
    groups[GROUP] = xr.Dataset({"snapshots": ("chain", np.array(texts, object))}, chains)
    return xr.DataTree.from_dict(groups)


def gathered(trace: Any) -> Any:
    """Any other result of `pm.sample` is left as it is."""
    texts = texts_of(trace) if isinstance(trace, xr.DataTree) else []
    return with_texts(trace, texts) if texts else trace
