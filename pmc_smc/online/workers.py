"""Where a batch of filters runs: here, on threads, or on a Dask cluster. The result is the same.

A task carries all that it needs and workers keep nothing, so Dask can repeat a lost one anywhere.
"""

import functools
import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import config

from pmc_smc.machine.particles.particle_filter import NANOSECONDS_PER_CALL
from pmc_smc.online.population.cloud_filter import FilterBatch

# In nanoseconds of work. Less than this is done sooner than it is handed over.
_WORTH_A_THREAD, _WORTH_A_CLUSTER, _WORTH_A_BYTE = 3e5, 5e6, 10
_TASKS_PER_THREAD = 2


@functools.cache
def _pool(size: int, process: int) -> ThreadPoolExecutor:
    """One for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(size, "pmc_smc")


def _split(count: int, ways: int, shortest: float, longest: float) -> Iterator[slice]:
    """Each piece is a `ways`-th of what is left, so that the threads finish together."""
    first = 0
    while first < count:
        length = math.ceil(min(max((count - first) / ways, shortest), longest))
        yield slice(first, first := first + length)


@dataclass(frozen=True)
class Workers:
    cores: int | None = None
    client: Any = None

    def run(self, batch: FilterBatch) -> tuple[np.ndarray, np.ndarray]:
        """As `batch.run()`."""
        (filters, logliks), cost = batch.empty_results(), batch.cost()
        traffic = filters.nbytes * (1 if batch.filters is None else 2)
        if self.client is not None and cost > max(_WORTH_A_CLUSTER, _WORTH_A_BYTE * traffic):
            self._on_cluster(batch, filters, logliks)
        else:
            self._on_threads(batch, cost, filters, logliks)
        return filters, logliks

    def _on_threads(self, batch: FilterBatch, cost: float, filters: np.ndarray, logliks: np.ndarray) -> None:
        cores, count = self.cores or config.NUMBA_DEFAULT_NUM_THREADS, len(filters)
        threads = max(1, min(int(cost / _WORTH_A_THREAD), cores))
        if threads == 1 and cost < NANOSECONDS_PER_CALL:
            return batch.run_into(filters, logliks)
        shortest, longest = (count * work / cost for work in (_WORTH_A_THREAD, NANOSECONDS_PER_CALL / 2))
        pending = deque(_split(count, 2 * threads - 1, shortest, longest))

        def take() -> slice | None:
            with suppress(IndexError):
                return pending.popleft()
            return None

        def work() -> None:
            while members := take():
                batch.piece(members).run_into(filters[members], logliks[members])

        try:
            helpers = [_pool(cores - 1, os.getpid()).submit(work) for _ in range(threads - 1)]
            work()
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        finally:
            pending.clear()  # After Ctrl-C the other threads stop too.

    def _on_cluster(self, batch: FilterBatch, filters: np.ndarray, logliks: np.ndarray) -> None:
        length = len(filters) / (_TASKS_PER_THREAD * max(1, sum(self.client.nthreads().values())))
        pieces = list(_split(len(filters), 1, length, length))
        futures = self.client.map(FilterBatch.run, [batch.piece(members) for members in pieces], pure=False)
        try:
            for members, results in zip(pieces, self.client.gather(futures), strict=True):
                filters[members], logliks[members] = results
        except KeyboardInterrupt:
            self.client.cancel(futures)
            raise
