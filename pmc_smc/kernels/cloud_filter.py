"""The Python side of the cloud loop: a batch of filters over a window of time, as a value that can travel.

Noise is keyed by the member's number and the step's number from the start of the series. So the result
does not depend on how a batch is split, or on where a window begins.
"""

import functools
import pickle
import threading
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pmc_smc.kernels.cloud_loop import advance_filters
from pmc_smc.kernels.particle_filter import LoopSettings, ParticleFilter, row_addresses
from pmc_smc.kernels.program import Program
from pmc_smc.kernels.simd.emit import WIDTH, padded
from pmc_smc.kernels.simd.expr import Source
from pmc_smc.kernels.simd.routine import run_routine


class FilterParts(NamedTuple):
    """Views of filters at rest. Each has the leading axes of the rows that it was cut from."""

    states: np.ndarray  # (..., state, particle)
    log_weights: np.ndarray  # (..., particle)
    settled_loglik: np.ndarray
    loglik: np.ndarray

    def joined(self) -> np.ndarray:
        states = self.states.reshape(*self.loglik.shape, -1)
        ends = np.stack([self.settled_loglik, self.loglik], axis=-1)
        return np.concatenate([states, self.log_weights, ends], axis=-1)


@dataclass(frozen=True)
class Window:
    """Column tables, as (series or 1, column, step), whose step 0 is step `origin` of the series."""

    data: np.ndarray
    covariates: np.ndarray
    origin: int


class CloudFilter:
    """One program, with a workspace for each thread that runs it."""

    def __init__(self, program: Program, settings: LoopSettings) -> None:
        self.program, self.settings, self._local = program, settings, threading.local()
        self.step_cost = functools.cache(lambda n_particles: float(self.workspace().cost(n_particles)))
        self._n_columns = max(program.n_data, program.columns(Source.DATA))

    def __reduce__(self) -> tuple:
        return _revive, (self._pickled,)

    @functools.cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps((self.program, self.settings))

    def workspace(self) -> ParticleFilter:
        if not hasattr(self._local, "filter"):
            data, covariates = np.ones((1, self.program.n_data, 2)), np.zeros((1, 0, 2))
            self._local.filter = ParticleFilter(self.program, self.settings, data, covariates)
        return self._local.filter

    def row_length(self, n_particles: int) -> int:
        return (self.program.n_states + 1) * n_particles + 2

    def parts(self, filters: np.ndarray) -> FilterParts:
        n_states = self.program.n_states
        rows = filters[..., :-2].reshape(*filters.shape[:-1], n_states + 1, -1)
        return FilterParts(
            rows[..., :n_states, :], rows[..., n_states, :], filters[..., -2], filters[..., -1]
        )

    def window(self, data: np.ndarray, covariates: np.ndarray, origin: int) -> Window:
        """`data` with the columns that the program derives from it, and room for spare lanes."""
        n_series, n_raw, n_steps = data.shape
        table = np.zeros((n_series, self._n_columns, padded(n_steps) + WIDTH))
        table[:, :n_raw, :n_steps] = data
        frame = np.zeros((len(Source), 2), np.int64)
        for address in row_addresses(table):
            frame[Source.DATA] = address, table.shape[2]
            run_routine(self.program.addresses["tabulate"], frame.ctypes.data, 0, n_steps)
        return Window(table, np.ascontiguousarray(covariates), origin)


@functools.lru_cache(maxsize=8)
def _revive(pickled: bytes) -> CloudFilter:
    """A worker process loads a program once, however many batches carry it."""
    return CloudFilter(*pickle.loads(pickled))


@dataclass(frozen=True)
class Batch:
    """Filters to run from `steps[0]`, pausing at each later entry. From step 0, `filters` is None."""

    engine: CloudFilter
    window: Window
    steps: np.ndarray
    n_particles: int
    key: int
    parameters: np.ndarray  # (member, series, column)
    filters: np.ndarray | None
    first_member: int = 0

    def piece(self, members: slice) -> "Batch":
        filters = None if self.filters is None else self.filters[members]
        return replace(self, parameters=self.parameters[members], filters=filters, first_member=members.start)

    def cost(self) -> float:
        """Rough nanoseconds."""
        n_members, n_series, _ = self.parameters.shape
        per_step = self.engine.step_cost(self.n_particles)
        return float(n_members * n_series * (self.steps[-1] - self.steps[0] + 1) * per_step)

    def empty_results(self) -> tuple[np.ndarray, np.ndarray]:
        shape = (*self.parameters.shape[:2], self.engine.row_length(self.n_particles))
        return np.empty(shape), np.zeros((shape[0], len(self.steps) - 1))

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        """The filters afterwards, and their log-likelihoods over all series as (member, pause)."""
        results = self.empty_results()
        self.run_into(*results)
        return results

    def run_into(self, filters: np.ndarray, logliks: np.ndarray) -> None:
        job, window = self.engine.workspace(), self.window
        job.set_particles(self.n_particles)
        tables = np.empty((len(window.data), 2), np.int64)
        for i, (source, table) in enumerate(
            {Source.DATA: window.data, Source.COVARIATE: window.covariates}.items()
        ):
            tables[:, i], job.frames[0, source, 1] = row_addresses(table) - 8 * window.origin, table.shape[2]
        before = filters if self.filters is None else self.filters
        arrays = np.ascontiguousarray(self.parameters), before, filters, logliks
        advance_filters(
            job.addresses[0], job.advance.address, tables, self.steps, self.key, self.first_member, *arrays
        )
