"""Lend a chain the cores that `pm.sample` leaves idle, if its filters would repay them."""

import os
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import pymc as pm

from pmc_smc.machine.particles.crew import assisted
from pmc_smc.mcmc.chain import Chain
from pmc_smc.model.pymc_hooks import locals_of

_SHORTEST_RUN = 2e6  # Nanoseconds. Starting and ending a thread for a draw takes a tenth of that.


def cores_per_chain() -> int | None:
    """`cores`, or else `blas_cores`, over the chains that run at once. None outside `pm.sample`."""
    cores = locals_of(pm.sample).get("num_blas_cores_per_worker")
    return cores and min(cores, os.process_cpu_count() or 1)


def lent(cores: int, chain: Chain) -> AbstractContextManager[None]:
    if cores < 2 or chain.run_costs.sum() < _SHORTEST_RUN:
        return nullcontext()
    tables = (loaded.jobs for loaded in {loaded for loaded, _ in chain.filters})
    slices = (int(np.max(jobs["width"] // jobs["fewest_in_slice"])) for jobs in tables)
    return assisted(min(cores, max(slices, default=1)))
