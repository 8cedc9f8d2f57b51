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
from pmc_smc.online.population.learning import LearnerState, Settings
from pmc_smc.online.population.probes import Probes
from pmc_smc.online.problem import Problem, Track, terms_of
from pmc_smc.online.table import Rows, RowStore
from pmc_smc.online.timing import on_local_clock
from pmc_smc.online.tracks import following, turned
from pmc_smc.variables.terms import Term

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


def save(path: Path, problem: Problem, settings: Settings, state: LearnerState) -> None:
    cloud, members = state.cloud, state.cloud.members
    positions = {
        name: (("member", *(f"{name}_dim_{axis}" for axis in range(values.ndim - 1))), values)
        for name, values in problem.parameters.columns.split(members.position).items()
    }
    groups = {
        "cloud": xr.Dataset(
            {"log_weight": ("member", cloud.log_weights), "loglik": ("member", members.loglik)}
        ),
        "position": xr.Dataset(positions),
        "history": _as_dataset(by_name(state.history)).assign_coords(quantile=QUANTILES),
    }
    if cloud.probes:
        groups["cloud"]["first_root"] = ("coordinate", "direction"), cloud.probes.first_root
    outlines = {}
    for number in range(1 + len(problem.others)):
        own, held = turned(problem, state, number)
        filters, rows = own.parts(held.cloud.members.filters)._asdict(), held.rows
        parts = {
            "filters": xr.Dataset({name: (_DIMS[name], values) for name, values in filters.items()}),
            "rows": _as_dataset({name: rows[name] for name in rows.buffers}),
            "thinning": xr.Dataset({"sparse": ("old_row", rows.sparse), "dropped": rows.dropped}),
            "probes": take_probes(own, held),
        }
        groups |= {_numbered(name, number): part for name, part in parts.items()}
        outlines[_numbered("model", number)] = json.dumps(outline(own))
    tree = xr.DataTree.from_dict(groups)
    tree.attrs = {
        "format": FORMAT,
        "version": VERSION,
        **outlines,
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


def load(path: Path, model: pm.Model | None) -> tuple[Problem, Settings, LearnerState]:
    tree = _read(path)
    if tree.attrs["version"] == 1:
        _upgrade_version_1(tree)
    settings = Settings(
        tree.attrs["method"], *(int(tree.attrs[name]) for name in ("max_particles", "seed", "draws"))
    )
    terms, count = terms_of(model), sum(name.startswith("filters") for name in tree.children)
    if len(terms) != count:
        raise _another_model(path, f"number of state-space variables ({count} there, {len(terms)} here)")
    tracks, filters = zip(*(_track(path, tree, terms, number) for number in range(count)), strict=True)
    problem, rows = following(tracks[0].problem, tracks[1:]), tracks[0].rows
    log_weights, loglik = (tree["cloud"][name].values for name in ("log_weight", "loglik"))
    columns = problem.parameters.columns
    position = columns.join([tree["position"][name].values for name in columns.shapes], log_weights.shape)
    members = replace(
        Members.of(position, problem.inputs(position), filters[0], list(filters[1:])), loglik=loglik
    )
    attributes = {name: np.asarray(tree.attrs[name]).item() for name in _CLOUD_ATTRIBUTES}
    cloud = Cloud(members, log_weights, tracks[0].n_particles, len(rows), **attributes)
    if "first_root" in tree["cloud"]:
        cloud = replace(cloud, probes=Probes.of(position, tree["cloud/first_root"].values, problem.inputs))
    history = replace(
        rows, buffers=_history(tree, problem), length=tree["history"].sizes.get("row", 0) + rows.dropped
    )
    state = LearnerState(cloud, rows, history)
    for number in range(count):
        probes = tree[_numbered("probes", number)].to_dataset()
        if difference := find_difference(*turned(problem, state, number), probes):
            raise _another_model(path, difference)
    return problem, settings, state


def _numbered(name: str, number: int) -> str:
    """Of a group or attribute that each state-space variable has."""
    return f"{name}_{number}" if number else name


def _track(path: Path, tree: Any, terms: list[Term], number: int) -> tuple[Track, np.ndarray]:
    """One state-space variable, and its filters."""
    stored = json.loads(tree.attrs[_numbered("model", number)])
    problem = problem_for(tree.attrs["method"], terms, number, Integrates(stored["integrated"]))
    if problem.spec.description.lags and stored["states"] != outline(problem)["states"]:
        problem = problem.carrying()
    for part, own in outline(problem).items():
        if stored[part] != own:
            raise _another_model(path, f"{part} ({stored[part]} there, {own} here)")
    kept, thinning, held = (tree[_numbered(name, number)] for name in ("rows", "thinning", "filters"))
    dropped = thinning["dropped"].item()
    rows = RowStore(_as_arrays(kept), kept.sizes.get("row", 0) + dropped, thinning["sparse"].values, dropped)
    rows = on_local_clock(problem, rows)
    problem = problem.suited_to(rows, rows.first_runnable)
    for knots in problem.spec.layout.knots.values() if len(rows) else ():
        knots.require_cover(problem.clock(rows, rows.first_runnable, len(rows)))
    filters = FilterParts(*(held[name].values for name in FilterParts._fields))
    return Track(problem, rows, filters.states.shape[-1]), filters.joined()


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
