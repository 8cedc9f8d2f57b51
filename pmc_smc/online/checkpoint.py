"""A learner's state as a netCDF file of named arrays. docs/online.md gives the layout.

Every release reads every earlier version. A change of layout raises `VERSION` and keeps a reader for the old.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pmc_smc.filters.beliefs.belief import Integrates
from pmc_smc.online.approximate.methods import problem_for
from pmc_smc.online.history import QUANTILES, SUMMARIES, by_name, from_names
from pmc_smc.online.identity import find_difference, outline, take_probes
from pmc_smc.online.parameters import Columns
from pmc_smc.online.population.cloud import Cloud, Members
from pmc_smc.online.population.cloud_filter import FilterParts
from pmc_smc.online.population.learning import Settings, State
from pmc_smc.online.problem import Problem
from pmc_smc.online.table import Rows, RowStore

FORMAT, VERSION = "pmc_smc.SMC2", 2

_CLOUD_ATTRIBUTES = ("banked_variance", "n_fitted", "started_at", "drawn_ess", "exact_rows")
_DIMS = {
    "states": ("member", "series", "state", "particle"),
    "log_weights": ("member", "series", "particle"),
    "settled_loglik": ("member", "series"),
    "loglik": ("member", "series"),
    "observed": ("row", "series", "component"),
    "covariates": ("row", "covariate_series", "covariate"),
    "mean": ("row", "column"),
    "sd": ("row", "column"),
    "quantiles": ("row", "quantile", "column"),
}


def save(path: Path, problem: Problem, settings: Settings, state: State) -> None:
    cloud, members = state.cloud, state.cloud.members
    positions = {
        name: (("member", *(f"{name}_dim_{axis}" for axis in range(values.ndim - 1))), values)
        for name, values in problem.parameters.columns.split(members.position).items()
    }
    filters = problem.parts(members.filters)._asdict()
    tree = xr.DataTree.from_dict(
        {
            "cloud": xr.Dataset(
                {"log_weight": ("member", cloud.log_weights), "loglik": ("member", members.loglik)}
            ),
            "position": xr.Dataset(positions),
            "filters": xr.Dataset({name: (_DIMS[name], values) for name, values in filters.items()}),
            "rows": _as_dataset({name: state.rows[name] for name in state.rows.buffers}),
            "thinning": xr.Dataset({"sparse": ("old_row", state.rows.sparse), "dropped": state.rows.dropped}),
            "history": _as_dataset(by_name(state.history)).assign_coords(quantile=QUANTILES),
            "probes": take_probes(problem, state),
        }
    )
    tree.attrs = {
        "format": FORMAT,
        "version": VERSION,
        "model": json.dumps(outline(problem)),
        "tracked": json.dumps(problem.parameters.tracked.columns.shapes),
        **{name: getattr(cloud, name) for name in _CLOUD_ATTRIBUTES},
        "checksum": _checksum(tree),
        **vars(settings),
    }
    content = _aside(lambda: tree.to_netcdf(engine="h5netcdf"))
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(path: Path, model: pm.Model | None) -> tuple[Problem, Settings, State]:
    tree = _read(path)
    if tree.attrs["version"] == 1:
        _upgrade_version_1(tree)
    settings = Settings(
        tree.attrs["method"], *(int(tree.attrs[name]) for name in ("max_particles", "seed", "draws"))
    )
    stored = json.loads(tree.attrs["model"])
    problem = problem_for(settings.method, model, Integrates(stored["integrated"]))
    sparse, dropped = tree["thinning"]["sparse"].values, tree["thinning"]["dropped"].item()
    rows = RowStore(_as_arrays(tree["rows"]), tree["rows"].sizes.get("row", 0) + dropped, sparse, dropped)
    if problem.spec.description.lags and stored["states"] != outline(problem)["states"]:
        problem = problem.carrying()
    for part, own in outline(problem).items():
        if stored[part] != own:
            raise _another_model(path, f"{part} ({stored[part]} there, {own} here)")
    log_weights, loglik = (tree["cloud"][name].values for name in ("log_weight", "loglik"))
    columns = problem.parameters.columns
    position = columns.join([tree["position"][name].values for name in columns.shapes], log_weights.shape)
    filters = FilterParts(*(tree["filters"][name].values for name in FilterParts._fields))
    members = Members(position, *problem.inputs(position), filters.joined(), loglik, loglik)
    attributes = {name: np.asarray(tree.attrs[name]).item() for name in _CLOUD_ATTRIBUTES}
    cloud = Cloud(members, log_weights, filters.states.shape[-1], len(rows), **attributes)
    state = State(cloud, rows, replace(rows, buffers=_history(tree, problem)))
    if difference := find_difference(problem, state, tree["probes"].to_dataset()):
        raise _another_model(path, difference)
    return problem, settings, state


def _upgrade_version_1(tree: Any) -> None:
    """It had every row, a member for each draw, and one approximate method, which began after 128 rows."""
    has_begun = tree.attrs["method"] == "liu-west" and tree["rows"].sizes.get("row", 0) >= 128
    model = json.loads(tree.attrs["model"])
    tree.attrs["model"] = json.dumps({"integrated": Integrates.ALL * model["exact"]} | model)
    tree.attrs |= {"draws": tree["cloud"].sizes["member"], "exact_rows": 128 * has_begun, "drawn_ess": 1.0}
    tree["thinning"] = xr.Dataset({"sparse": ("old_row", np.zeros(0, int)), "dropped": 0})


def _aside[T](work: Callable[[], T]) -> T:
    """Run on another thread. On this one, h5py's many finalisers would often swallow Ctrl-C."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(work).result()
    finally:
        pool.shutdown(wait=False)


def _read(path: Path) -> Any:
    damaged = ValueError(f"{path} is cut short, damaged or not a netCDF file. Load an earlier checkpoint.")
    content = path.read_bytes()
    try:
        tree = _aside(lambda: xr.load_datatree(content, engine="h5netcdf", decode_timedelta=True))
    except (OSError, ValueError, KeyError, RuntimeError, TypeError) as error:
        raise damaged from error
    if tree.attrs.get("format") != FORMAT:
        raise ValueError(f"{path} is not a checkpoint of SMC2. Give a file that SMC2.save wrote.")
    if tree.attrs["version"] > VERSION:
        raise ValueError(
            f"{path} has checkpoint version {tree.attrs['version']}, which is newer than this release reads "
            f"({VERSION}). Upgrade pmc_smc."
        )
    if tree.attrs["checksum"] != _checksum(tree):
        raise damaged
    return tree


def _checksum(tree: Any) -> str:
    """Of the floating-point arrays, in the order of their paths."""
    arrays = {
        f"{group}/{name}": v.values for group, node in tree.children.items() for name, v in node.items()
    }
    digest = hashlib.sha256()
    for _, values in sorted(arrays.items()):
        if values.dtype.kind == "f":
            digest.update(np.where(np.isnan(values), 0, values).astype("<f8").tobytes())
    return digest.hexdigest()


def _another_model(path: Path, difference: str) -> ValueError:
    return ValueError(
        f"{path} is the checkpoint of another model, which differs in its {difference}. "
        "Give the model that it was saved from, or start a new learner."
    )


def _as_dataset(rows: Rows) -> xr.Dataset:
    return xr.Dataset(
        {name: (_DIMS.get(name, ("row", "series")[: values.ndim]), values) for name, values in rows.items()}
    )


def _as_arrays(group: Any) -> Rows:
    return {name: array.values for name, array in group.data_vars.items()}


def _history(tree: xr.DataTree, problem: Problem) -> Rows:
    """A Deterministic may have been added or dropped since. A new one has no past."""
    history = _as_arrays(tree["history"])
    if not history:
        return {}
    columns = problem.parameters.tracked.columns
    stored = Columns({name: tuple(shape) for name, shape in json.loads(tree.attrs["tracked"]).items()})
    for name in SUMMARIES:
        parts, leading = stored.split(history[name]), history[name].shape[:-1]
        blank = np.full(leading, np.nan)
        history[name] = columns.join([parts.get(key, blank) for key in columns.shapes], leading)
    return from_names(history)
