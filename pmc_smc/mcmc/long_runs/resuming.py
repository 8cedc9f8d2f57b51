"""`resume`: more draws for a trace, with no new warm-up."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations
from pymc.stats.convergence import SamplerWarning, log_warnings, run_convergence_checks
from pymc.step_methods.compound import flat_statname, flatten_steps

from pmc_smc.filters.choice import require_count
from pmc_smc.mcmc.long_runs.relay import Relay, build_steps
from pmc_smc.mcmc.long_runs.snapshots import PLATFORM, Snapshot, Tree
from pmc_smc.mcmc.long_runs.stored import StoredDraws, open_trace
from pmc_smc.mcmc.panel.chain import chain_for
from pmc_smc.mcmc.pmh import PMH

_SAME_MODEL = "Give the model that made the trace, with the same data, or call pm.sample again."
_ROUNDING = 1e-6
_NOISE = 20.0  # The most by which two runs of a usable filter differ.
_ARVIZ_NAMES = {
    "model_logp": "lp",
    "mean_tree_accept": "acceptance_rate",
    "depth": "tree_depth",
    "tree_size": "n_steps",
}


def resume(
    trace: Any,
    draws: int | None = None,
    *,
    model: pm.Model | None = None,
    step: Any = None,
    random_seed: Any = None,
    progressbar: bool = True,
    compute_convergence_checks: bool = True,
    **options: Any,
) -> xr.DataTree:
    """The trace with more draws in each chain, and no new warm-up. They equal those of an unbroken run.

    Groups that were computed from the shorter posterior, such as `states`, are left out. Other keywords,
    such as `cores`, are those of `pm.sample`.

    Parameters
    ----------
    trace
        The result of `pm.sample`, or the path of its netCDF file or Zarr store; these are not changed. Or a
        `ZarrTrace`, its store or its path, even if the run was killed; the new draws are written into it.
    draws
        How many to add to the longest chain; the others catch up. None finishes a run that was cut short.
    step
        Step methods that need arguments to be built again. PyMC's own are rebuilt from the trace.
    random_seed
        By default, or given the seed that began the run, each chain continues its own random stream.
    """
    model = pm.modelcontext(model)
    if draws is not None:
        require_count(draws, "draws")
    if fixed := sorted(
        options.keys() & {"tune", "chains", "initvals", "var_names", "idata_kwargs", "callback"}
    ):
        raise TypeError(f"resume goes on as the run began, so it takes no {fixed}. Leave that out.")
    stored = open_trace(trace)
    run, planned = stored.run, max(snapshot.stop for snapshot in stored.snapshots)
    stop = planned if draws is None else max(run.tune, *stored.ends) + draws
    stop = max(stop, *stored.ends)
    _require_same_variables(model, stored, run.steps)
    given = [] if step is None else step if isinstance(step, Sequence) else [step]
    root = build_steps(run.steps, model, [each for one in given for each in flatten_steps(one)])
    for snapshot in stored.snapshots:
        _require_same_densities(flatten_steps(root), snapshot)

    reseed = random_seed is not None and not np.array_equal(random_seed, run.entropy)
    relay = Relay(root, stored.snapshots, stored.ends, stop, reseed)
    stored.grow(stop - stored.offset, {value.name for value in model.unobserved_value_vars})
    copier, began = _Copier(relay, stored), time.monotonic()
    if stop > min(stored.ends):
        logger = logging.getLogger("pymc.sampling.mcmc")
        logger.addFilter(_is_not_about_length)
        try:
            pm.sample(
                stop - relay.first,
                tune=0,
                chains=len(stored.ends),
                step=relay,
                model=model,
                random_seed=int(np.random.default_rng(random_seed).integers(2**63)),
                progressbar=progressbar,
                compute_convergence_checks=False,
                callback=copier,
                **options,
            )
        finally:
            logger.removeFilter(_is_not_about_length)
            copier.finish()
    result = stored.result(time.monotonic() - began)
    if compute_convergence_checks and not options.get("quiet"):
        log_warnings(run_convergence_checks(result, model))
    return result


def _is_not_about_length(record: logging.LogRecord) -> bool:
    """PyMC counts the draws that are repeated, and not those that were stored."""
    return not record.getMessage().startswith(("Only ", "Sampling "))


class _Copier:
    """The callback that moves new draws from PyMC's arrays into the trace."""

    def __init__(self, relay: Relay, stored: StoredDraws) -> None:
        self._relay, self._stored, self._traces = relay, stored, dict[int, Any]()
        self._copied = np.maximum(stored.ends, stored.offset).tolist()
        self._reached = self._copied.copy()

    def __call__(self, trace: Any, draw: Any) -> None:
        self._traces[draw.chain] = trace
        reached = self._reached[draw.chain] = self._relay.first + draw.draw_idx + 1
        if (reached - self._stored.offset) % self._stored.draws_per_write == 0:
            self._copy(draw.chain)

    def finish(self) -> None:
        for chain in self._traces:
            self._copy(chain)

    def _copy(self, chain: int) -> None:
        trace, first, stop = self._traces[chain], self._copied[chain], self._reached[chain]
        if stop <= first:
            return
        rows = slice(first - self._relay.first, stop - self._relay.first)
        values = {name: trace.get_values(name)[rows] for name in trace.varnames}
        stats = {"in_warmup": np.arange(first, stop) < self._stored.run.tune}
        for index, dtypes in enumerate(self._relay.stats_dtypes):
            for name, dtype in dtypes.items():
                own, flat = trace.get_sampler_stats(name, index)[rows], flat_statname(index, name)
                stats |= _warning_columns(flat, own) if dtype is SamplerWarning else {flat: own}
                stats[_ARVIZ_NAMES.get(name, name)] = trace.get_sampler_stats(name, burn=rows.start)[
                    : len(own)
                ]
        groups = {"posterior": values, "unconstrained_posterior": values, "sample_stats": stats}
        self._stored.write(chain, first, stop, groups)
        self._copied[chain] = stop


def _warning_columns(name: str, warnings: np.ndarray) -> dict[str, np.ndarray]:
    """As a ZarrTrace stores them."""
    rows = [
        (w.kind.value, w.message, w.level, -1 if w.step is None else w.step) if w else (0, "", "", -1)
        for w in warnings
    ]
    columns = zip(("type", "message", "level", "step"), zip(*rows, strict=True), strict=True)
    return {f"{name}_{part}": np.array(column) for part, column in columns}


def _moved(steps: Tree) -> set[str]:
    return set().union(*map(_moved, steps)) if isinstance(steps, list) else set(steps[1])


def _require_same_variables(model: pm.Model, stored: StoredDraws, steps: Tree) -> None:
    point = model.initial_point()
    if unlike := sorted(_moved(steps) ^ point.keys()):
        raise ValueError(f"The trace and the model do not both have {unlike}. {_SAME_MODEL}")
    for name, value in stored.snapshots[0].point.items():
        if np.shape(value) != point[name].shape:
            raise ValueError(
                f"{name!r} has shape {np.shape(value)} in the trace and {point[name].shape} in the model. "
                f"{_SAME_MODEL}"
            )
    for group, data in (
        ("observed_data", find_observations(model)),
        ("constant_data", find_constants(model)),
    ):
        for name in data.keys() & set(stored.tree.children.get(group, ())):
            now, then = (np.ma.filled(np.ravel(v), np.nan) for v in (data[name], stored.tree[group][name]))
            if not np.array_equal(now, then, equal_nan=True):
                raise ValueError(f"The model's data {name!r} differ from the trace's. {_SAME_MODEL}")


def _require_same_densities(steps: list[Any], snapshot: Snapshot) -> None:
    """A prior or a transition that has changed shows in the densities at the snapshot's point."""
    if snapshot.densities is None or snapshot.run is None:
        return
    step: PMH = steps[snapshot.next_step - 1]
    chain = chain_for(step.target, step.target.flatten(snapshot.point))
    chain.seeds[:] = step.target.flatten_seeds(snapshot.point)
    chain.settle()
    tolerances = _ROUNDING, _ROUNDING if snapshot.run.platform == PLATFORM else _NOISE
    now = chain.output[0], chain.record["loglik"]
    for part, found, stored, tolerance in zip(
        ("log prior", "log-likelihood"), now, snapshot.densities, tolerances, strict=True
    ):
        if not np.isclose(found, stored, rtol=1e-12, atol=tolerance):
            raise ValueError(
                f"Where a chain stopped, the model's {part} is {found:.6f} but the trace's is "
                f"{stored:.6f}. {_SAME_MODEL}"
            )
