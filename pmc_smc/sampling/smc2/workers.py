"""Where a batch of filters runs: here, on threads, or on a Dask cluster. The result is the same.

A task carries all that it needs and workers keep nothing, so Dask can repeat a lost one anywhere.
"""

import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import config

from pmc_smc.kernels.cloud_filter import Batch
from pmc_smc.kernels.particle_filter import NANOSECONDS_PER_CALL

# In nanoseconds of work. Less than this is done sooner than it is handed over.
_WORTH_A_THREAD, _WORTH_A_CLUSTER, _WORTH_A_BYTE = 1e5, 5e6, 10
_TASKS_PER_THREAD = 2


@functools.cache
def _pool(size: int, process: int) -> ThreadPoolExecutor:
    """One for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(size, "pmc_smc")


def _split(count: int, pieces: int) -> list[slice]:
    length = math.ceil(count / pieces)
    return [slice(first, first + length) for first in range(0, count, length)]


@dataclass(frozen=True)
class Workers:
    cores: int | None = None
    client: Any = None

    def run(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """As `batch.run()`."""
        (filters, logliks), cost = batch.empty_results(), batch.cost()
        traffic = filters.nbytes * (1 if batch.filters is None else 2)
        if self.client is not None and cost > max(_WORTH_A_CLUSTER, _WORTH_A_BYTE * traffic):
            self._on_cluster(batch, filters, logliks)
        elif len(filters):
            self._on_threads(batch, cost, filters, logliks)
        return filters, logliks

    def _on_threads(self, batch: Batch, cost: float, filters: np.ndarray, logliks: np.ndarray) -> None:
        def run(members: slice) -> None:
            batch.piece(members).run_into(filters[members], logliks[members])

        cores = self.cores or config.NUMBA_DEFAULT_NUM_THREADS
        threads = max(1, min(int(cost / _WORTH_A_THREAD), cores))
        pieces = _split(len(filters), threads * math.ceil(4 * cost / threads / NANOSECONDS_PER_CALL))
        list((map if threads == 1 else _pool(cores, os.getpid()).map)(run, pieces))

    def _on_cluster(self, batch: Batch, filters: np.ndarray, logliks: np.ndarray) -> None:
        pieces = _split(len(filters), _TASKS_PER_THREAD * max(1, sum(self.client.nthreads().values())))
        futures = self.client.map(Batch.run, [batch.piece(members) for members in pieces], pure=False)
        for members, results in zip(pieces, self.client.gather(futures), strict=True):
            filters[members], logliks[members] = results
