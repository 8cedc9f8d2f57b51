"""`sample_on_cluster`: the chains of `pm.sample`, one a task, on a Dask cluster."""

import logging
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from logging.handlers import BufferingHandler
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import xarray as xr
from pymc.stats.convergence import log_warnings, run_convergence_checks

from pmc_smc.filters.choice import require_count
from pmc_smc.machine.progress import progress
from pmc_smc.variables.terms import is_seed

# Warning filters, log handlers and PyTensor's settings belong to the whole process.
_ONE_CHAIN_AT_A_TIME = threading.Lock()
_SECONDS_BETWEEN_CHECKS = 0.5


def sample_on_cluster(
    client: Any,
    draws: int = 1_000,
    *,
    chains: int = 4,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    compute_convergence_checks: bool = True,
    **options: Any,
) -> xr.DataTree:
    """Run `chains` chains on a Dask `client`, and merge them into one trace.

    The result for a seed does not depend on the number of workers. A worker process runs one chain at a
    time, so give each one thread. Other keywords, such as `tune`, are those of `pm.sample`, and
    `initvals` may be a list with one entry a chain. The trace is built in memory, so `trace` is refused.
    """
    require_count(chains, "chains")
    if not hasattr(client, "submit"):
        raise TypeError(f"The first argument is a {type(client).__name__}. Give a dask.distributed Client.")
    if options.get("trace") is not None or not options.get("return_inferencedata", True):
        raise ValueError(
            "Chains on a cluster run apart and are merged into one DataTree, so they can share no `trace` "
            "backend. Leave out `trace` and `return_inferencedata`, and store the result with its `to_zarr`."
        )
    starts = options.pop("initvals", None)
    starts = [starts] * chains if starts is None or isinstance(starts, Mapping) else list(starts)
    if len(starts) != chains:
        raise ValueError(f"`initvals` has {len(starts)} entries for {chains} chains. Give one a chain.")
    from distributed import Event, as_completed

    model = pm.modelcontext(model)
    options |= {"draws": draws, "chains": 1, "cores": 1, "progressbar": False}
    # As bytes, so that each chain gets a model of its own, and `step` and `initvals` refer to that model.
    job = cloudpickle.dumps((options | {"model": model, "compute_convergence_checks": False}, starts))
    seeds = np.random.default_rng(random_seed).integers(2**30, size=chains).tolist()
    abandoned = Event(client=client)
    futures = client.map(_run_chain, range(chains), seeds, job=job, event_name=abandoned.name, pure=False)
    try:
        with progress("Sampling chains", chains, progressbar) as advance:
            for future in as_completed(futures):
                future.result()  # Fail as soon as one chain does.
                advance(1)
        traces, remarks = zip(*client.gather(futures), strict=True)
    except BaseException:
        client.cancel(futures)
        abandoned.set()  # Dask cannot stop a task that has begun.
        raise
    for remark in dict.fromkeys(remark for each in remarks for remark in each):
        warnings.warn(remark, RuntimeWarning, stacklevel=2)
    merged = xr.map_over_datasets(_join_chains, *traces)
    if compute_convergence_checks:
        log_warnings(run_convergence_checks(merged, model))
    return merged


def _run_chain(chain: int, seed: int, job: bytes, event_name: str) -> tuple[xr.DataTree, list[str]]:
    """One chain, and what PyMC would have warned of."""
    logger, handler = logging.getLogger("pymc"), BufferingHandler(capacity=1_000)
    handler.setLevel(logging.WARNING)
    with _ONE_CHAIN_AT_A_TIME:
        options, starts = cloudpickle.loads(job)
        # A callback would keep PyMC from handing an exact model to an outside sampler.
        if any(map(is_seed, options["model"].free_RVs)):
            options["callback"] = _until_set(event_name, options.get("callback"))
        logger.addHandler(handler)
        try:
            trace = pm.sample(random_seed=seed, initvals=starts[chain], **options)
        finally:
            logger.removeHandler(handler)
    return trace, [record.getMessage() for record in handler.buffer]


def _until_set(event_name: str, callback: Callable[..., None] | None) -> Callable[..., None]:
    """`callback`, which also ends the chain once the named Dask event is set."""
    from distributed import Event

    event, due = Event(event_name), 0.0

    def check(**arguments: Any) -> None:
        nonlocal due
        if time.monotonic() >= due:
            if event.is_set():
                raise CancelledError
            due = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        if callback:
            callback(**arguments)

    return check


def _join_chains(*groups: xr.Dataset) -> xr.Dataset:
    if "chain" not in groups[0].dims:
        return groups[0]
    joined = xr.concat(groups, "chain", data_vars="minimal", coords="minimal", compat="override")
    return joined.assign_coords(chain=np.arange(len(groups)))
