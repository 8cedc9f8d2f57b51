"""A trace's draws, in memory or in the store of a `ZarrTrace`: where each chain ends, and writing more."""

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from pymc.util import drop_warning_stat

from pmc_smc.mcmc.long_runs.encoding import decode
from pmc_smc.mcmc.long_runs.relay import unstarted
from pmc_smc.mcmc.long_runs.snapshots import STAT, Snapshot

GROWING = ("posterior", "unconstrained_posterior", "sample_stats")
_PROGRESS = "_sampling_state"  # The group in which a ZarrTrace counts its draws.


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
    """Draws are numbered from the first tuning draw. Chain c holds those before `ends[c]`, and draw n of it
    lies at place n - `offsets[c]`. It goes on from `snapshots[c]`, which is a full one.
    """

    draws_per_write = np.inf

    def __init__(self, tree: xr.DataTree) -> None:
        self.tree, groups = tree, tree.children
        if not {"posterior", "sample_stats"} <= set(groups) or not _columns(tree["sample_stats"], STAT):
            raise ValueError(
                f"The trace has no sample stat {STAT!r}, which holds the sampler's tuning: it was not made "
                "by PMH, or by a release that could not resume. Call pm.sample again, with `initvals` from "
                "its last draw."
            )
        stats = tree["sample_stats"].to_dataset()
        if not {"chain", "draw"} <= set(stats.dims):
            raise ValueError(
                "The trace needs both `chain` and `draw`. Select with lists, as in .sel(chain=[0])."
            )
        self.labels = stats["draw"].to_numpy()
        self.holds_warmup = _PROGRESS in groups and "warmup_posterior" not in groups
        self._tune = int(tree[_PROGRESS]["tuning_steps"]) if _PROGRESS in groups else 0
        if _PROGRESS in groups:  # A chunk counts only once all its variables are written.
            lengths = tree[_PROGRESS]["draw_idx"].to_numpy() - self._tune * (not self.holds_warmup)
        else:
            counts = _columns(stats, "pmh_n_particles")[0]
            lengths = (counts.reshape(*counts.shape[:2], -1)[..., 0] > 0).sum(axis=1)
        self.lengths = np.maximum(lengths, 0)
        self._find_snapshots(stats)

    def _find_snapshots(self, stats: xr.Dataset) -> None:
        texts = np.concatenate([c.reshape(*c.shape[:2], -1) for c in _columns(stats, STAT)], axis=2)
        written = [_written(own[:length]) for own, length in zip(texts, self.lengths, strict=True)]
        self.snapshots, self.ends, self.offsets = list[Snapshot](), list[int](), list[int]()
        for chain, (own, length) in enumerate(zip(written, self.lengths.tolist(), strict=True)):
            if found := _latest(own):
                place, snapshot = found
                end = snapshot.draw + 1 + int(self.labels[length - 1] - self.labels[place])
                offset = end - length
            elif not length and (start := self._start(chain, written)):
                snapshot, end = start, 0
                offset = 0 if self.holds_warmup else start.run.tune  # type: ignore[union-attr]
            elif length:
                raise ValueError(
                    "The trace has lost the draws that hold the sampler's tuning, which are the first and "
                    "the last. Resume the whole trace, and select from the result."
                )
            else:
                raise ValueError(
                    "The run ended before it stored what a chain needs to go on. Call pm.sample again. With "
                    "a smaller `draws_per_chunk`, a ZarrTrace stores its draws sooner."
                )
            self.snapshots.append(snapshot)
            self.ends.append(end)
            self.offsets.append(offset)

    def _start(self, chain: int, written: list[list[tuple[int, str]]]) -> Snapshot | None:
        """For a chain that has stored nothing, from another chain's first snapshot."""
        if "warmup_sample_stats" in self.tree.children:
            columns = _columns(self.tree["warmup_sample_stats"], STAT)
            written = [_written(own) for own in np.stack(columns, axis=2)]
        for other in sorted(range(len(written)), key=lambda other: other != chain):
            if written[other] and not (first := decode(written[other][0][1])).next_step:
                return unstarted(first, chain - other)
        return None

    def grow(self, length: int, recorded: set[str]) -> None:
        """Make room for `length` draws a chain. Variables that are not `recorded` would have gaps, so go."""
        self.arrays: dict[str, dict[str, Any]] = {}
        for group in filter(self.tree.children.__contains__, GROWING):
            self.arrays[group] = {}
            for name, old in self.tree[group].data_vars.items():
                if group == "sample_stats" or name in recorded:
                    values = old.transpose("chain", "draw", ...).to_numpy()[:, :length]
                    dtype = np.dtypes.StringDType() if str(name).endswith(STAT) else values.dtype
                    new = self.arrays[group][name] = np.zeros((len(values), length, *values.shape[2:]), dtype)
                    new[:, : values.shape[1]] = values

    def write(
        self, chain: int, first: int, stop: int, values: Mapping[str, Mapping[str, np.ndarray]]
    ) -> None:
        """Store the draws `first` to `stop` - 1. `values` has them for each group, by name."""
        places = slice(first - self.offsets[chain], stop - self.offsets[chain])
        for group, arrays in self.arrays.items():
            for name in arrays.keys() & values[group].keys():
                arrays[name][chain, places] = values[group][name].reshape(-1, *arrays[name].shape[2:])
        self.lengths[chain] = places.stop

    def result(self, seconds: float) -> xr.DataTree:
        """The draws that all chains have. Groups that were computed from the shorter posterior go."""
        first, stop = self._tune * self.holds_warmup, max(self.lengths.min(), 0)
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
        return xr.DataTree.from_dict({"/": self.tree.to_dataset(), **groups})


class ZarrDraws(StoredDraws):
    """New draws go into the store a chunk at a time, so a resumed run may be killed in its turn."""

    def __init__(self, tree: xr.DataTree, store: Any) -> None:
        import zarr

        super().__init__(tree)
        self._root: Any = zarr.open_group(store, mode="r+", use_consolidated=False)
        self.draws_per_write = self._root["sample_stats/in_warmup"].chunks[1]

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
        return drop_warning_stat(reopened.to_inferencedata())


def _columns(stats: Any, name: str) -> list[np.ndarray]:
    """A stat, as (chain, draw, ...). A ZarrTrace has one for each step method, with a prefix."""
    found = [stats[key] for key in stats.data_vars if key.split("__")[-1] == name]
    return [column.transpose("chain", "draw", ..., missing_dims="ignore").to_numpy() for column in found]


def _written(texts: np.ndarray) -> list[tuple[int, str]]:
    """The snapshots among (draw, step method), with their places."""
    return [(place, text) for (place, _), text in np.ndenumerate(texts) if isinstance(text, str) and text]


def _latest(written: list[tuple[int, str]]) -> tuple[int, Snapshot] | None:
    """The last snapshot and its place, filled in from the last full one."""
    snapshots: Iterator[Snapshot] = (decode(text) for _, text in reversed(written))
    last = next(snapshots, None)
    full = last if last is None or last.run else next((each for each in snapshots if each.run), None)
    if last is None or full is None:
        return None
    states = [fitted | moving for fitted, moving in zip(full.states, last.states, strict=True)]
    return written[-1][0], replace(last, states=states, run=full.run)
