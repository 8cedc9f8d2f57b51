"""A trace's draws, in memory or in the store of a `ZarrTrace`: where each chain ends, and writing more."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from pymc.util import drop_warning_stat

from pmc_smc.mcmc.long_runs.encoding import decode
from pmc_smc.mcmc.long_runs.gathering import GROUP, gathered, stats_named, texts_of, with_texts
from pmc_smc.mcmc.long_runs.relay import unstarted
from pmc_smc.mcmc.long_runs.snapshots import STAT, Snapshot

GROWING = ("posterior", "unconstrained_posterior", "sample_stats")
_PROGRESS = "_sampling_state"  # The group in which a ZarrTrace counts its draws.
_TOO_EARLY = (
    "The run ended before it stored what a chain needs to go on. Call pm.sample again. With a smaller "
    "`draws_per_chunk`, a ZarrTrace stores its draws sooner."
)


def open_trace(trace: Any) -> StoredDraws:
    if isinstance(trace, xr.DataTree):
        return StoredDraws(trace)
    source = trace.root.store if hasattr(trace, "draws_per_chunk") else trace
    if isinstance(source, str | os.PathLike):
        if not Path(source).exists():
            raise FileNotFoundError(
                f"There is no trace at {str(source)!r}. Give a netCDF file or a Zarr store."
            )
        if Path(source).is_file():
            return StoredDraws(xr.load_datatree(source))
    elif not hasattr(source, "supports_writes"):
        raise TypeError(
            f"The trace is a {type(trace).__name__}. Give the result of pm.sample(), a ZarrTrace, a Zarr "
            "store, or a path."
        )
    tree = xr.open_datatree(source, engine="zarr", consolidated=False)
    return ZarrDraws(tree, source) if _PROGRESS in tree.children else StoredDraws(tree.load())


class StoredDraws:
    """Draws are numbered from the first tuning draw, and draw n lies at place n - `offset`.

    Chain c holds the draws before `ends[c]`, and goes on from `snapshots[c]`, which is a full one.
    """

    draws_per_write = np.inf

    def __init__(self, tree: xr.DataTree) -> None:
        self.tree, groups = tree, tree.children
        is_trace = {"posterior", "sample_stats"} <= set(groups)
        if is_trace and not {"chain", "draw"} <= set(tree["sample_stats"].dims):
            raise ValueError(
                "The trace needs both `chain` and `draw`. Select with lists, as in .sel(chain=[0])."
            )
        if not is_trace or not (texts := texts_of(tree)):
            raise ValueError(
                f"The trace lacks the group {GROUP!r}, which holds the sampler's tuning: it is not the whole "
                "result of pm.sample with PMH, or comes from a release that could not resume. Call pm.sample "
                "again, with `initvals` from its last draw."
            )
        written = [{text: decode(text) for text in own.split()} for own in texts]
        runs = [snapshot.run for own in written for snapshot in own.values() if snapshot.run]
        if not runs:
            raise ValueError(_TOO_EARLY)
        if len({(repr(run.steps), run.tune) for run in runs}) > 1:
            raise ValueError("The trace joins chains of unlike runs. Resume each run, and join the results.")
        self.run, stats = runs[0], tree["sample_stats"].to_dataset()
        self.labels, logliks = stats["draw"].to_numpy(), _values(stats, "pmh_loglik")
        self._unlabelled = self.run.tune * (_PROGRESS not in groups or "warmup_posterior" in groups)
        self.offset = self._unlabelled + int(self.labels[-1]) + 1 - len(self.labels)
        if _PROGRESS in groups:  # A chunk counts only once all its variables are written.
            self.ends = tree[_PROGRESS]["draw_idx"].to_numpy().tolist()
        else:  # An interrupted ZarrTrace has NaN where it has no draws.
            self.ends = (self.offset + np.isfinite(logliks).any(axis=2).sum(axis=1)).tolist()
        written = [
            {text: each for text, each in own.items() if each.draw < end or not each.next_step}
            for own, end in zip(written, self.ends, strict=True)
        ]
        self._texts, self._reached = list(map(list, written)), self.ends.copy()
        self.snapshots = [_latest(chain, written) for chain in range(len(written))]
        self._require_own_labels(logliks, written)

    def _require_own_labels(self, logliks: np.ndarray, written: list[dict[str, Snapshot]]) -> None:
        """Under other labels, a chain might repeat draws that it already holds."""
        places = {label + self._unlabelled: place for place, label in enumerate(self.labels.tolist())}
        for own, snapshots in zip(logliks, written, strict=True):
            for each in snapshots.values():
                if each.densities and each.draw in places and each.densities[1] not in own[places[each.draw]]:
                    raise ValueError(
                        "The trace's draws have been renumbered. Resume the trace as pm.sample gave it, or "
                        "a selection of it that keeps the labels."
                    )

    def grow(self, length: int, recorded: set[str]) -> None:
        """Make room for `length` draws a chain. Variables that are not `recorded` would have gaps, so go."""
        self.arrays: dict[str, dict[Any, Any]] = {}
        for group in filter(self.tree.children.__contains__, GROWING):
            self.arrays[group] = {}
            for name, old in self.tree[group].data_vars.items():
                if group == "sample_stats" or name in recorded:
                    values = old.transpose("chain", "draw", ...).to_numpy()[:, :length]
                    new = self.arrays[group][name] = np.zeros(
                        (len(values), length, *values.shape[2:]), values.dtype
                    )
                    new[:, : values.shape[1]] = values

    def write(
        self, chain: int, first: int, stop: int, values: Mapping[str, Mapping[str, np.ndarray]]
    ) -> None:
        """Store the draws `first` to `stop` - 1. `values` has them for each group, by name."""
        places = slice(first - self.offset, stop - self.offset)
        for group, arrays in self.arrays.items():
            for name in arrays.keys() & values[group].keys():
                arrays[name][chain, places] = values[group][name].reshape(-1, *arrays[name].shape[2:])
        self._texts[chain] += filter(None, values["sample_stats"][STAT].ravel().tolist())
        self._reached[chain] = stop

    def result(self, seconds: float) -> xr.DataTree:
        """The draws that all chains have. Groups that were computed from the shorter posterior go."""
        first, stop = self.run.tune - self._unlabelled, max(min(self._reached) - self.offset, 0)
        added = self.labels[-1] + 1 + np.arange(max(0, stop - len(self.labels)))
        labels, groups = np.append(self.labels, added)[first:stop] - first, {}
        for group, node in self.tree.children.items():
            old = node.to_dataset()
            if group in self.arrays:
                variables = {
                    name: (
                        old[name].transpose("chain", "draw", ...).dims,
                        new[:, first:stop],
                        old[name].attrs,
                    )
                    for name, new in self.arrays[group].items()
                }
                attrs = old.attrs | {"sampling_time": old.attrs.get("sampling_time", 0.0) + seconds}
                groups[group] = xr.Dataset(variables, {**old.drop_dims("draw").coords, "draw": labels}, attrs)
            elif group != _PROGRESS and ("draw" not in old.dims or group.startswith(("warmup_", "prior"))):
                groups[group] = old
        tree = xr.DataTree.from_dict({"/": self.tree.to_dataset(), **groups})
        return with_texts(tree, list(map(" ".join, self._texts)))


class ZarrDraws(StoredDraws):
    """New draws go into the store a chunk at a time, so a resumed run may be killed in its turn."""

    def __init__(self, tree: xr.DataTree, store: Any) -> None:
        import zarr

        super().__init__(tree)
        self._root: Any = zarr.open_group(store, mode="r+", use_consolidated=False)
        self.draws_per_write = tree["sample_stats"]["in_warmup"].encoding["chunks"][1]

    def grow(self, length: int, recorded: set[str]) -> None:
        import zarr

        self.arrays = {}
        for group in filter(self.tree.children.__contains__, GROWING):
            self.arrays[group] = {name: self._root[group][name] for name in self.tree[group].data_vars}
            for array in self.arrays[group].values():
                array.resize((array.shape[0], length, *array.shape[2:]))
            labels = self._root[group]["draw"]
            labels.resize((length,))
            labels[:] = np.arange(length)
        with warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning):
            zarr.consolidate_metadata(self._root.store)  # It repeats each array's shape, for xarray.

    def write(
        self, chain: int, first: int, stop: int, values: Mapping[str, Mapping[str, np.ndarray]]
    ) -> None:
        super().write(chain, first, stop, values)
        self._root[_PROGRESS]["draw_idx"][chain] = stop

    def result(self, seconds: float) -> xr.DataTree:
        from pymc.backends.zarr import ZarrTrace

        reopened = ZarrTrace()  # Given the store, it would erase it.
        reopened.root = self._root
        reopened.sampling_time += seconds
        return gathered(drop_warning_stat(reopened.to_inferencedata()))


def _values(stats: xr.Dataset, name: str) -> np.ndarray:
    """A stat, as (chain, draw, step method)."""
    columns = (stats[key].transpose("chain", "draw", ...).to_numpy() for key in stats_named(stats, name))
    return np.concatenate([column.reshape(*column.shape[:2], -1) for column in columns], axis=2)


def _latest(chain: int, written: list[dict[str, Snapshot]]) -> Snapshot:
    """The last snapshot, filled in from the last full one. With none, another chain's start gives its own."""
    own = sorted(written[chain].values(), key=lambda each: (each.draw, each.next_step))
    if full := [each for each in own if each.run]:
        states = [fitted | moving for fitted, moving in zip(full[-1].states, own[-1].states, strict=True)]
        return replace(own[-1], states=states, run=full[-1].run)
    for other, snapshots in enumerate(written):
        for each in snapshots.values():
            if not each.next_step:
                return unstarted(each, chain - other)
    raise ValueError(_TOO_EARLY)
