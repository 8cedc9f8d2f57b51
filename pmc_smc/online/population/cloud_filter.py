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

from pmc_smc.machine.particles.particle_filter import LoopSettings, ParticleFilter
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.emit import WIDTH
from pmc_smc.machine.simd.routine import FRAME_LENGTH
from pmc_smc.online.population.cloud_loop import MARGINS, advance_filters, tabulate
from pmc_smc.symbolic.expr import Source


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
    """Column tables, as (series or 1, column, step) with margins, whose steps count from `origin`."""

    data: np.ndarray
    covariates: np.ndarray
    origin: int


class CloudFilter:
    """One program, with a workspace for each thread that runs it."""

    def __init__(self, program: Program, settings: LoopSettings) -> None:
        self.program, self.settings, self._local = program, settings, threading.local()
        self.step_cost = functools.cache(lambda n_particles: float(self._new_filter().cost(n_particles)))
        self._n_columns = max(program.n_data, program.columns(Source.DATA))
        self.n_twist_columns = program.columns(Source.TWIST)

    def __reduce__(self) -> tuple:
        return _revive, (self._pickled,)

    @functools.cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps((self.program, self.settings))

    def _new_filter(self) -> ParticleFilter:
        """On one step of dummy data. A batch points it at a window."""
        data, covariates = np.ones((1, self.program.n_data, 2)), np.zeros((1, 0, 2))
        return ParticleFilter(self.program, self.settings, data, covariates)

    def workspace(self, n_particles: int) -> ParticleFilter:
        count, job = getattr(self._local, "held", (0, None))
        if job is None or count != n_particles:
            job = self._new_filter()
            job.set_particles(n_particles)
            self._local.held = n_particles, job  # Last, so that Ctrl-C cannot leave it half set.
        return job

    def row_length(self, n_particles: int) -> int:
        return (self.program.n_states + 1) * n_particles + 2

    def parts(self, filters: np.ndarray) -> FilterParts:
        n_states = self.program.n_states
        rows = filters[..., :-2].reshape(*filters.shape[:-1], n_states + 1, -1)
        return FilterParts(
            rows[..., :n_states, :], rows[..., n_states, :], filters[..., -2], filters[..., -1]
        )

    def window(self, data: np.ndarray, covariates: np.ndarray, origin: int) -> Window:
        """`data` gains the columns that the program derives from it."""
        data = _with_margins(data, self._n_columns)
        tabulate(self.program.addresses["tabulate"], np.zeros(FRAME_LENGTH, np.int64), data)
        return Window(data, _with_margins(covariates, covariates.shape[1]), origin)


def _with_margins(table: np.ndarray, n_columns: int) -> np.ndarray:
    wider = np.zeros((len(table), n_columns, table.shape[2] + MARGINS))
    wider[:, : table.shape[1], WIDTH : WIDTH - MARGINS] = table
    return wider


@functools.lru_cache(maxsize=8)
def _revive(pickled: bytes) -> CloudFilter:
    """A worker process loads a program once, however many batches carry it."""
    return CloudFilter(*pickle.loads(pickled))


@dataclass(frozen=True)
class FilterBatch:
    """Filters to run from `steps[0]`, pausing at each later entry. From step 0, `filters` is None."""

    engine: CloudFilter
    window: Window
    steps: np.ndarray
    n_particles: int
    key: int
    parameters: np.ndarray  # (member, series, column)
    filters: np.ndarray | None
    first_member: int = 0

    def piece(self, members: slice) -> FilterBatch:
        filters = None if self.filters is None else self.filters[members]
        return replace(self, parameters=self.parameters[members], filters=filters, first_member=members.start)

    def cost(self) -> float:
        """Rough nanoseconds."""
        n_members, n_series, _ = self.parameters.shape
        per_step = self.engine.step_cost(self.n_particles)
        return n_members * n_series * int(self.steps[-1] - self.steps[0] + 1) * per_step

    def empty_results(self) -> tuple[np.ndarray, np.ndarray]:
        shape = (*self.parameters.shape[:2], self.engine.row_length(self.n_particles))
        return np.empty(shape), np.zeros((shape[0], len(self.steps) - 1))

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        """The filters afterwards, and their log-likelihoods over all series as (member, pause)."""
        results = self.empty_results()
        self.run_into(*results)
        return results

    def run_into(self, filters: np.ndarray, logliks: np.ndarray) -> None:
        engine, window = self.engine, self.window
        job = engine.workspace(self.n_particles)
        twist = np.zeros((1, engine.n_twist_columns, window.data.shape[2]))
        tables = window.data, window.covariates, twist, window.origin
        before = filters if self.filters is None else self.filters
        arrays = np.ascontiguousarray(self.parameters), before, filters, logliks
        advance_filters(
            job.addresses[0], job.advance.address, *tables, self.steps, self.key, self.first_member, *arrays
        )
        for state in engine.program.logged_states:
            logs = engine.parts(filters).states[..., state, :]
            with np.errstate(over="ignore"):
                np.exp(logs, out=logs)
